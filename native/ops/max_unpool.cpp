#include "ops/checks.hpp"
#include "runtime/call.hpp"

using namespace pyops;

namespace {

using Options = pyops_max_unpool_options;

Dims requested_size(const Options& options, const Tensor& input) {
  const int dims = options.dims, length = options.output_size_length;
  require(length == dims || length == input.rank(), "output_size must have ", dims, " or ",
          input.rank(), " values, got ", length);
  const Dims given(options.output_size, length);
  const Dims leading = input.shape.slice(0, length - dims), size = given.from(leading.rank);
  require(leading + size == given, "output_size must begin with input's ", leading, ", got ",
          given);
  require(std::ranges::min(size) >= 1, "output_size must be at least 1 on every spatial axis, got ",
          given);
  return size;
}

Dims implied_size(int dims, const Tensor& input, std::span<const Window, 3> windows) {
  Dims size = input.shape.from(input.rank() - dims);
  for (int a = 0, i = dims - 1; i >= 0; ++a, --i) {
    const Window& window = windows[a];
    const __int128 length =
        __int128{size[i] - 1} * window.stride + window.kernel - 2 * window.padding;
    require(length >= 1 && length <= kMaxElements, "kernel_size ", window.kernel, ", stride ",
            window.stride, " and padding ", window.padding,
            " must give a size from 1 to 2^48 for input's axis of ", size[i]);
    size[i] = static_cast<int64_t>(length);
  }
  return size;
}

// Checks the arguments, fills in the windows, and returns the result's description.
Tensor unpooled(const Options& options, const Tensor& input, const Tensor& indices,
                std::span<Window, 3> windows) {
  expect_planes(input, options.dims);
  indices.expect_shape(input.shape);
  expect_poolable(input);
  expect_indices(indices);
  read_windows(windows, options.dims, options.kernel_size, options.stride, options.padding,
               nullptr);
  return planes_like(input, options.output_size_length != 0
                                ? requested_size(options, input)
                                : implied_size(options.dims, input, windows));
}

const char* forward_name(const Options* options) {
  return name_by_dims(options, "max_unpool2d", "max_unpool3d");
}

}  // namespace

pyops_status pyops_max_unpool_layout(const Options* options, const pyops_tensor* input,
                                     const pyops_tensor* indices, pyops_layout* output) {
  return guarded(forward_name(options), [&] {
    Window windows[3];
    unpooled(spatial(options), Tensor::required("input", input),
             Tensor::required("indices", indices), windows)
        .describe(output);
  });
}

pyops_status pyops_max_unpool(const pyops_context* context, const Options* options,
                              const pyops_tensor* input_in, const pyops_tensor* indices_in,
                              const pyops_tensor* output_in) {
  return guarded(forward_name(options), [&] {
    const int dims = spatial(options).dims;
    const Tensor input = Tensor::required("input", input_in);
    const Tensor indices = Tensor::required("indices", indices_in);
    const Tensor output = Tensor::required("out", output_in);
    MaxUnpool request;
    output.expect_like(unpooled(*options, input, indices, request.window));
    Call call(context, {&input, &indices}, {&output});
    if (input.empty()) return call.clear({&output});

    const Order order = batched(input, dims).order();
    request.input = call.image(batched(input, dims), input.dtype, Form::flat, order);
    request.indices = call.image(batched(indices, dims), indices.dtype, Form::flat, order);
    request.output = call.result_image(batched(output, dims), order);
    request.check_indices = !options->skip_bad_indices;
    request.deterministic = options->deterministic;
    call.run(request);
  });
}

pyops_status pyops_max_unpool_backward(const pyops_context* context, const Options* options,
                                       const pyops_tensor* grad_output_in,
                                       const pyops_tensor* indices_in,
                                       const pyops_tensor* grad_input_in) {
  return guarded(name_by_dims(options, "max_unpool2d_backward", "max_unpool3d_backward"), [&] {
    const int dims = spatial(options).dims;
    const Tensor grad_output = Tensor::required("grad_output", grad_output_in);
    const Tensor indices = Tensor::required("indices", indices_in);
    const Tensor grad_input = Tensor::required("out", grad_input_in);
    expect_planes(grad_output, dims);
    const Tensor planes = batched(grad_output, dims);
    planes.expect_images(dims);
    const Dims leading = grad_output.shape.slice(0, grad_output.rank() - dims);
    require(indices.rank() == grad_output.rank() && indices.shape.slice(0, leading.rank) == leading,
            "indices must have grad_output's leading axes ", leading, " and ", dims,
            " more, got shape ", indices.shape);
    expect_poolable(grad_output);
    expect_indices(indices);
    grad_input.expect_like(Tensor::dense("the result", grad_output.dtype, indices.shape));
    Call call(context, {&grad_output, &indices}, {&grad_input});
    if (grad_input.empty()) return;

    const Order order = planes.order();
    call.run(MaxUnpoolBackward{call.image(planes, planes.dtype, Form::flat, order),
                               call.image(batched(indices, dims), indices.dtype, Form::flat, order),
                               call.result_image(batched(grad_input, dims), order),
                               !options->skip_bad_indices});
  });
}
