#include "ops/max_unpool.hpp"
#include "ops/axes.hpp"
#include "ops/checks.hpp"
#include "ops/operators.hpp"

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

// What the two passes share.
struct Unpooling : Pass {
  Options options{};

  const char* forward_name() const override {
    return options.dims == 3 ? "max_unpool3d" : "max_unpool2d";
  }
};

struct Forward : Unpooling {
  Tensor& input = argument("input");
  Tensor& indices = argument("indices");
  Tensor& output = result();
  Window windows[3];

  void read(NamedOptions& named) override {
    read_pooling(named, options);
    options.skip_bad_indices = !named.flag("check_indices", true);
    options.deterministic = named.flag("deterministic");
    if (const std::optional<Dims> size = named.optional_integers("output_size")) {
      require(size->rank >= options.dims && size->rank <= options.dims + 2,
              "output_size must be the spatial size or the whole shape, got ", *size);
      std::ranges::copy(*size, options.output_size);
      options.output_size_length = size->rank;
    }
  }

  void check() override {
    expect_dims(options.dims);
    expect_planes(input, options.dims);
    indices.expect_shape(input.shape);
    expect_poolable(input);
    expect_indices(indices);
    read_windows(windows, options.dims, options.kernel_size, options.stride, options.padding,
                 nullptr);
    output = planes_like(input, options.output_size_length != 0
                                    ? requested_size(options, input)
                                    : implied_size(options.dims, input, windows));
  }

  void compute(Call& call) override {
    if (input.empty()) return call.clear(results());
    const int dims = options.dims;
    const Order order = batched(input, dims).order();
    MaxUnpool request;
    std::ranges::copy(windows, request.window);
    request.input = call.image(batched(input, dims), input.dtype, Form::flat, order);
    request.indices = call.image(batched(indices, dims), indices.dtype, Form::flat, order);
    request.output = call.result_image(batched(output, dims), input.dtype, order);
    request.check_indices = !options.skip_bad_indices;
    request.deterministic = options.deterministic;
    merge_window_axes(request.window, request.output, {&request.input, &request.indices});
    call.run(request);
  }
};

struct Backward : Unpooling {
  Tensor& grad_output = upstream();
  Tensor& indices = argument("indices");
  Tensor& grad_input = result("input");

  void read(NamedOptions& named) override {
    options.dims = named.dims("kernel_size");
    options.skip_bad_indices = !named.flag("check_indices", true);
  }

  void check() override {
    const int dims = options.dims;
    expect_dims(dims);
    expect_planes(grad_output, dims);
    batched(grad_output, dims).expect_images(dims);
    const Dims leading = grad_output.shape.slice(0, grad_output.rank() - dims);
    require(indices.rank() == grad_output.rank() && indices.shape.slice(0, leading.rank) == leading,
            "indices must have grad_output's leading axes ", leading, " and ", dims,
            " more, got shape ", indices.shape);
    expect_poolable(grad_output);
    expect_indices(indices);
    grad_input = planes_like(grad_output, indices.shape.from(leading.rank));
  }

  void compute(Call& call) override {
    if (grad_input.empty()) return;
    const int dims = options.dims;
    const Tensor planes = batched(grad_output, dims);
    const Order order = planes.order();
    call.run(MaxUnpoolBackward{call.image(planes, planes.dtype, Form::flat, order),
                               call.image(batched(indices, dims), indices.dtype, Form::flat, order),
                               call.result_image(batched(grad_input, dims), planes.dtype, order),
                               !options.skip_bad_indices});
  }
};

}  // namespace

constinit const Operator pyops::kMaxUnpool = make_operator<Forward, Backward>("max_unpool");

pyops_status pyops_max_unpool_layout(const Options* options, const pyops_tensor* input,
                                     const pyops_tensor* indices, pyops_layout* output) {
  return query_layout<Forward>(options, {input, indices}, output);
}

pyops_status pyops_max_unpool(const pyops_context* context, const Options* options,
                              const pyops_tensor* input, const pyops_tensor* indices,
                              const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input, indices}, {output});
}

pyops_status pyops_max_unpool_backward(const pyops_context* context, const Options* options,
                                       const pyops_tensor* grad_output, const pyops_tensor* indices,
                                       const pyops_tensor* grad_input) {
  return run_once<Backward>(context, options, {grad_output, indices}, {grad_input});
}
