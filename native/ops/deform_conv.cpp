#include "ops/deform_conv.hpp"
#include "ops/checks.hpp"
#include "ops/operators.hpp"

using namespace pyops;

namespace {

using Options = pyops_deform_conv_options;

// What the two passes share.
struct Convolution : Pass {
  Tensor& input = argument("input");
  Tensor& offset = argument("offset");
  Tensor& weight = argument("weight");
  Tensor& bias = argument("bias", Need::optional);
  Tensor& mask = argument("mask", Need::optional);
  Options options{};
  Tensor expected;  // the forward pass's result
  DeformLayer geometry{};

  const char* forward_name() const override {
    return options.dims == 3 ? "deform_conv3d" : "deform_conv2d";
  }

  void read(NamedOptions& named) override {
    const int dims = options.dims = named.dims("stride");
    named.per_axis("stride", dims, options.stride, 1);
    named.per_axis("padding", dims, options.padding, 0);
    named.per_axis("dilation", dims, options.dilation, 1);
    options.allow_tf32 = named.flag("allow_tf32");
    if (const std::optional<int64_t> step = named.optional_integer("im2col_step")) {
      require(*step > 0, "im2col_step must be positive or None, got ", *step);
      options.im2col_step = *step;
    }
  }

  void check() override {
    expect_dims(options.dims);
    require(options.im2col_step >= 0, "im2col_step must be positive, got ", options.im2col_step);
    geometry.dims = options.dims;
    geometry.im2col_step = options.im2col_step;
    geometry.allow_tf32 = options.allow_tf32;
    check_weight();
    check_offset();
    if (bias) bias.expect_shape({geometry.filters});
    for (const Tensor* tensor : {&input, &offset, &weight, &bias, &mask}) tensor->expect_floating();
  }

  // `dtype` is the one in which the kernels take the input, the weight and the mask.
  DeformLayer layer(Call& call, DType dtype) const {
    DeformLayer layer = geometry;
    layer.input = call.image(input, dtype, Form::linear);
    int64_t longest = 0;
    for (int a = 0; a < layer.dims; ++a) {
      longest = std::max(longest, layer.input.size[a] + layer.window[a].padding);
    }
    layer.coordinate = coordinate_dtype(layer.input, offset.dtype, longest);
    layer.offset = call.array(offset, storage_dtype(offset.dtype, dtype, layer.coordinate));
    layer.mask = call.array(mask, dtype);
    layer.weight = call.array(weight, dtype);
    return layer;
  }

 private:
  // Works out the groups, the windows and the result.
  void check_weight() {
    const int dims = options.dims;
    input.expect_images(dims);
    const int64_t channels = input.shape[1];
    require(channels > 0, "input must have at least one channel, got shape ", input.shape);
    require(weight.rank() == dims + 2 && weight.shape.from(1).product() > 0,
            "weight must have shape (F, C / groups, ", dims == 2 ? "" : "kd, ", "kh, kw), got ",
            weight.shape);
    require(channels % weight.shape[1] == 0, "weight's second axis must divide input's ", channels,
            " channels, got shape ", weight.shape);
    geometry.groups = channels / weight.shape[1];
    geometry.filters = weight.shape[0];
    require(geometry.filters % geometry.groups == 0, "weight's filters must divide into ",
            geometry.groups, " groups, got shape ", weight.shape);

    read_windows(geometry.window, dims, &weight.shape[2], options.stride, options.padding,
                 options.dilation);
    Dims size = input.shape.from(2);
    for (int a = 0; a < dims; ++a) {
      const Window& window = geometry.window[a];
      const int64_t padded = size[dims - 1 - a] + 2 * window.padding;
      require(padded >= window.span(), "weight's dilated kernel must fit in the padded input, but ",
              "spans ", window.span(), " of ", padded, " pixels on axis ", dims + 1 - a);
      size[dims - 1 - a] = (padded - window.span()) / window.stride + 1;
    }
    expected = Tensor::dense("the result", input.dtype,
                             Dims{input.shape[0], geometry.filters} + size, input.order());
    std::ranges::copy(expected.image().size, geometry.size);
  }

  // Works out the offset groups.
  void check_offset() {
    const int64_t taps = geometry.taps(), per_group = geometry.dims * taps;
    const Dims size = expected.shape.from(2);
    require(
        offset.rank() == input.rank() && offset.shape[1] > 0 && offset.shape[1] % per_group == 0,
        "offset must have shape ", Dims{input.shape[0], per_group} + size,
        ", or a multiple of those channels for offset groups, got ", offset.shape);
    const int64_t groups = geometry.offset_groups = offset.shape[1] / per_group;
    require(input.shape[1] % groups == 0, "offset's groups must divide input's ", input.shape[1],
            " channels, got ", groups, " from shape ", offset.shape);
    offset.expect_shape(Dims{input.shape[0], groups * per_group} + size);
    if (mask) mask.expect_shape(Dims{input.shape[0], groups * taps} + size);
  }
};

struct Forward : Convolution {
  Tensor& output = result();

  void check() override {
    Convolution::check();
    output = expected;
  }

  void compute(Call& call) override {
    if (output.empty()) return;
    const DType dtype = input.dtype;
    call.run(DeformConv{layer(call, dtype), call.array(bias, dtype),
                        call.result_image(output, dtype, input.order())});
  }
};

struct Backward : Convolution {
  Tensor& grad_output = upstream();
  Tensor& grad_input = gradient(input, Layout::like_argument);
  Tensor& grad_offset = gradient(offset, Layout::contiguous);
  Tensor& grad_weight = gradient(weight, Layout::contiguous);
  Tensor& grad_bias = gradient(bias, Layout::contiguous);
  Tensor& grad_mask = gradient(mask, Layout::contiguous);

  void read(NamedOptions& named) override {
    Convolution::read(named);
    options.deterministic = named.flag("deterministic");
  }

  void check() override {
    Convolution::check();
    grad_output.expect_shape(expected.shape);
    grad_output.expect_floating();
  }

  void compute(Call& call) override {
    if (grad_output.empty()) return call.clear(results());
    const DType dtype = backward_dtype(input.dtype);
    DeformConvBackward request{layer(call, dtype)};
    request.deterministic = options.deterministic;
    request.grad_output = call.image(grad_output, dtype, Form::flat);
    request.grad_input = call.result_image(grad_input, dtype, input.order());
    request.grad_offset = call.result_array(grad_offset, request.offset.dtype);
    request.grad_mask =
        call.result_array(grad_mask, grad_mask.dtype == dtype ? dtype : sum_dtype(dtype));
    request.grad_weight = call.result_array(grad_weight, sum_dtype(dtype));
    request.grad_bias = call.result_array(grad_bias, sum_dtype(dtype));
    call.run(request);
  }
};

}  // namespace

constinit const Operator pyops::kDeformConv = make_operator<Forward, Backward>("deform_conv");

pyops_status pyops_deform_conv_layout(const Options* options, const pyops_tensor* input,
                                      const pyops_tensor* offset, const pyops_tensor* weight,
                                      const pyops_tensor* bias, const pyops_tensor* mask,
                                      pyops_layout* output) {
  return query_layout<Forward>(options, {input, offset, weight, bias, mask}, output);
}

pyops_status pyops_deform_conv(const pyops_context* context, const Options* options,
                               const pyops_tensor* input, const pyops_tensor* offset,
                               const pyops_tensor* weight, const pyops_tensor* bias,
                               const pyops_tensor* mask, const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input, offset, weight, bias, mask}, {output});
}

pyops_status pyops_deform_conv_backward(
    const pyops_context* context, const Options* options, const pyops_tensor* grad_output,
    const pyops_tensor* input, const pyops_tensor* offset, const pyops_tensor* weight,
    const pyops_tensor* bias, const pyops_tensor* mask, const pyops_tensor* grad_input,
    const pyops_tensor* grad_offset, const pyops_tensor* grad_weight, const pyops_tensor* grad_bias,
    const pyops_tensor* grad_mask) {
  return run_once<Backward>(context, options, {grad_output, input, offset, weight, bias, mask},
                            {grad_input, grad_offset, grad_weight, grad_bias, grad_mask});
}
