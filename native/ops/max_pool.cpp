#include "ops/checks.hpp"
#include "runtime/call.hpp"

using namespace pyops;

namespace {

using Options = pyops_max_pool_options;

int64_t count_windows(const Window& window, int64_t size, bool ceil_mode) {
  const int64_t room =
      size + 2 * window.padding - window.span() + (ceil_mode ? window.stride - 1 : 0);
  if (room < 0) return 0;
  const int64_t count = room / window.stride + 1;
  // Rounding up adds no window that would start beyond the input.
  return ceil_mode && window.position(count - 1, 0) >= size ? count - 1 : count;
}

bool every_window_reads_input(const Window& window, int64_t size, int64_t count) {
  if (window.position(0, window.kernel - 1) < 0 || window.position(count - 1, 0) >= size) {
    return false;
  }
  if (window.dilation <= size) return true;
  // The taps of a window that starts in the padding may step over the whole input. Their first
  // position from 0 on has only `size` good values, so after that many windows it repeats.
  for (int64_t o = 0; o < count && o <= size && window.position(o, 0) < 0; ++o) {
    const int64_t remainder = window.position(o, 0) % window.dilation;
    if (remainder != 0 && remainder + window.dilation >= size) return false;
  }
  return true;
}

// Checks the input, fills in the windows, and returns the result's description.
Tensor pooled(const Options& options, const Tensor& input, std::span<Window, 3> windows) {
  const int dims = options.dims;
  expect_planes(input, dims);
  read_windows(windows, dims, options.kernel_size, options.stride, options.padding,
               options.dilation);
  const Dims plane = input.shape.from(input.rank() - dims);
  require(plane.product() > 0, input.name, " must have no empty spatial axis, got ", input.shape);
  Dims size = plane;
  for (int a = 0, i = dims - 1; i >= 0; ++a, --i) {
    const Window& window = windows[a];
    size[i] = count_windows(window, plane[i], options.ceil_mode);
    require(size[i] > 0 && every_window_reads_input(window, plane[i], size[i]),
            "every window must hold an element of ", input.name, " ", input.shape,
            ", which fails with kernel_size ", window.kernel, ", stride ", window.stride,
            ", padding ", window.padding, " and dilation ", window.dilation);
  }
  return planes_like(input, size);
}

const char* forward_name(const Options* options) {
  return name_by_dims(options, "max_pool2d", "max_pool3d");
}

}  // namespace

pyops_status pyops_max_pool_layout(const Options* options, const pyops_tensor* input_in,
                                   pyops_layout* output) {
  return guarded(forward_name(options), [&] {
    const Tensor input = Tensor::required("input", input_in);
    expect_poolable(input);
    Window windows[3];
    pooled(spatial(options), input, windows).describe(output);
  });
}

pyops_status pyops_max_pool(const pyops_context* context, const Options* options,
                            const pyops_tensor* input_in, const pyops_tensor* output_in,
                            const pyops_tensor* indices_in) {
  return guarded(forward_name(options), [&] {
    const int dims = spatial(options).dims;
    const Tensor input = Tensor::required("input", input_in);
    const Tensor output = Tensor::required("out", output_in);
    const Tensor indices = Tensor::optional("out[1]", indices_in);
    expect_poolable(input);
    MaxPool request;
    output.expect_like(pooled(*options, input, request.window));
    indices.expect_like(Tensor::dense("indices", DType::i64, output.shape));
    Call call(context, {&input}, {&output, &indices});
    if (output.empty()) return;

    const Order order = batched(input, dims).order();
    request.input = call.image(batched(input, dims), input.dtype, Form::flat, order);
    request.output = call.result_image(batched(output, dims), order);
    request.indices = call.result_image(batched(indices, dims), order);
    call.run(request);
  });
}

pyops_status pyops_max_pool_backward(const pyops_context* context, const Options* options,
                                     const pyops_tensor* grad_output_in,
                                     const pyops_tensor* indices_in,
                                     const pyops_tensor* grad_input_in) {
  return guarded(name_by_dims(options, "max_pool2d_backward", "max_pool3d_backward"), [&] {
    const int dims = spatial(options).dims;
    const Tensor grad_output = Tensor::required("grad_output", grad_output_in);
    const Tensor indices = Tensor::required("indices", indices_in);
    const Tensor grad_input = Tensor::required("out", grad_input_in);
    expect_poolable(grad_output);
    expect_indices(indices);
    const Tensor input = Tensor::dense("input_shape", grad_output.dtype, grad_input.shape);
    MaxPoolBackward request;
    const Dims shape = pooled(*options, input, request.window).shape;
    require(grad_output.shape == shape, "grad_output must have shape ", shape, " for input_shape ",
            input.shape, ", got ", grad_output.shape);
    indices.expect_shape(shape);
    grad_input.expect_like(input);
    Call call(context, {&grad_output, &indices}, {&grad_input});
    if (grad_input.empty()) return;

    const Order order = batched(grad_output, dims).order();
    request.grad_output = call.image(batched(grad_output, dims), input.dtype, Form::flat, order);
    request.indices = call.image(batched(indices, dims), indices.dtype, Form::flat, order);
    request.grad_input = call.result_image(batched(grad_input, dims), order);
    request.check_indices = !options->skip_bad_indices;
    call.run(request);
  });
}
