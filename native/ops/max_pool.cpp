#include "ops/max_pool.hpp"
#include "ops/axes.hpp"
#include "ops/checks.hpp"
#include "ops/operators.hpp"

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

// What the two passes share.
struct Pooling : Pass {
  Options options{};
  Window windows[3];

  const char* forward_name() const override {
    return options.dims == 3 ? "max_pool3d" : "max_pool2d";
  }

  void read(NamedOptions& named) override {
    read_pooling(named, options);
    named.per_axis("dilation", options.dims, options.dilation, 1);
    options.ceil_mode = named.flag("ceil_mode");
  }
};

struct Forward : Pooling {
  Tensor& input = argument("input");
  Tensor& output = result();
  Tensor& indices = result("indices", "out[1]", Need::optional);

  void check() override {
    expect_dims(options.dims);
    expect_poolable(input);
    indices = output = pooled(options, input, windows);
    indices.dtype = DType::i64;
  }

  void compute(Call& call) override {
    if (output.empty()) return;
    const int dims = options.dims;
    const Tensor planes = batched(input, dims);
    const Order order = planes.order();
    MaxPool request;
    std::ranges::copy(windows, request.window);
    // Merging axes pays where one window covers a row. Otherwise a GPU reads a crop in place.
    const bool merges =
        planes.device.type != PYOPS_DEVICE_CUDA || output.shape[output.rank() - 1] == 1;
    request.input = call.image(planes, input.dtype, merges ? Form::flat : Form::linear, order);
    request.output = call.result_image(batched(output, dims), output.dtype, order);
    request.indices = call.result_image(batched(indices, dims), indices.dtype, order);
    if (merges)
      merge_window_axes(request.window, request.input, {&request.output, &request.indices});
    call.run(request);
  }
};

struct Backward : Pooling {
  Tensor& grad_output = upstream();
  Tensor& indices = argument("indices");
  Tensor& grad_input = result("input");
  Dims input_shape;

  void read(NamedOptions& named) override {
    Pooling::read(named);
    input_shape = named.integers("input_shape");
    options.skip_bad_indices = !named.flag("check_indices", true);
  }

  void check() override {
    expect_dims(options.dims);
    expect_poolable(grad_output);
    expect_indices(indices);
    const Tensor input = Tensor::dense("input_shape", grad_output.dtype, input_shape);
    const Dims shape = pooled(options, input, windows).shape;
    require(grad_output.shape == shape, "grad_output must have shape ", shape, " for input_shape ",
            input_shape, ", got ", grad_output.shape);
    indices.expect_shape(shape);
    grad_input = planes_like(grad_output, input_shape.from(input.rank() - options.dims));
  }

  void compute(Call& call) override {
    if (grad_input.empty()) return;
    const int dims = options.dims;
    const DType dtype = grad_output.dtype;
    const Order order = batched(grad_output, dims).order();
    MaxPoolBackward request;
    std::ranges::copy(windows, request.window);
    request.grad_output = call.image(batched(grad_output, dims), dtype, Form::flat, order);
    request.indices = call.image(batched(indices, dims), indices.dtype, Form::flat, order);
    request.grad_input = call.result_image(batched(grad_input, dims), dtype, order);
    request.check_indices = !options.skip_bad_indices;
    merge_window_axes(request.window, request.grad_input, {&request.grad_output, &request.indices});
    call.run(request);
  }
};

}  // namespace

constinit const Operator pyops::kMaxPool = make_operator<Forward, Backward>("max_pool");

pyops_status pyops_max_pool_layout(const Options* options, const pyops_tensor* input,
                                   pyops_layout* output) {
  return query_layout<Forward>(options, {input}, output);
}

pyops_status pyops_max_pool(const pyops_context* context, const Options* options,
                            const pyops_tensor* input, const pyops_tensor* output,
                            const pyops_tensor* indices) {
  return run_once<Forward>(context, options, {input}, {output, indices});
}

pyops_status pyops_max_pool_backward(const pyops_context* context, const Options* options,
                                     const pyops_tensor* grad_output, const pyops_tensor* indices,
                                     const pyops_tensor* grad_input) {
  return run_once<Backward>(context, options, {grad_output, indices}, {grad_input});
}
