#include "ops/checks.hpp"
#include "runtime/call.hpp"

using namespace pyops;

namespace {

using Options = pyops_deform_conv_options;

// The checked arguments of either pass.
struct Arguments {
  Tensor input, offset, weight, bias, mask, expected;
  DeformLayer geometry{};

  Arguments(const Options* options_in, const pyops_tensor* input_in, const pyops_tensor* offset_in,
            const pyops_tensor* weight_in, const pyops_tensor* bias_in, const pyops_tensor* mask_in)
      : input(Tensor::required("input", input_in)),
        offset(Tensor::required("offset", offset_in)),
        weight(Tensor::required("weight", weight_in)),
        bias(Tensor::optional("bias", bias_in)),
        mask(Tensor::optional("mask", mask_in)) {
    const Options& options = spatial(options_in);
    require(options.im2col_step >= 0, "im2col_step must be positive, got ", options.im2col_step);
    geometry.dims = options.dims;
    geometry.im2col_step = options.im2col_step;
    geometry.allow_tf32 = options.allow_tf32;
    check_weight(options);
    check_offset();
    if (bias) bias.expect_shape({geometry.filters});
    for (const Tensor* tensor : {&input, &offset, &weight, &bias, &mask}) tensor->expect_floating();
  }

  DeformLayer layer(Call& call) const {
    DeformLayer layer = geometry;
    layer.input = call.image(input, input.dtype, Form::linear);
    int64_t longest = 0;
    for (int a = 0; a < layer.dims; ++a) {
      longest = std::max(longest, layer.input.size[a] + layer.window[a].padding);
    }
    layer.coordinate = coordinate_dtype(layer.input, offset.dtype, longest);
    layer.offset = call.array(offset, storage_dtype(offset.dtype, input.dtype, layer.coordinate));
    layer.mask = call.array(mask, input.dtype);
    layer.weight = call.array(weight, input.dtype);
    return layer;
  }

 private:
  // Works out the groups, the windows and the result.
  void check_weight(const Options& options) {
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

const char* forward_name(const Options* options) {
  return name_by_dims(options, "deform_conv2d", "deform_conv3d");
}

}  // namespace

pyops_status pyops_deform_conv_layout(const Options* options, const pyops_tensor* input,
                                      const pyops_tensor* offset, const pyops_tensor* weight,
                                      const pyops_tensor* bias, const pyops_tensor* mask,
                                      pyops_layout* output) {
  return guarded(forward_name(options), [&] {
    Arguments(options, input, offset, weight, bias, mask).expected.describe(output);
  });
}

pyops_status pyops_deform_conv(const pyops_context* context, const Options* options,
                               const pyops_tensor* input, const pyops_tensor* offset,
                               const pyops_tensor* weight, const pyops_tensor* bias,
                               const pyops_tensor* mask, const pyops_tensor* output_in) {
  return guarded(forward_name(options), [&] {
    const Arguments given(options, input, offset, weight, bias, mask);
    const Tensor output = Tensor::required("out", output_in);
    output.expect_like(given.expected);
    Call call(context, {&given.input, &given.offset, &given.weight, &given.bias, &given.mask},
              {&output});
    if (output.empty()) return;
    call.run(DeformConv{given.layer(call), call.array(given.bias, output.dtype),
                        call.result_image(output, given.input.order())});
  });
}

pyops_status pyops_deform_conv_backward(
    const pyops_context* context, const Options* options, const pyops_tensor* grad_output_in,
    const pyops_tensor* input, const pyops_tensor* offset, const pyops_tensor* weight,
    const pyops_tensor* bias, const pyops_tensor* mask, const pyops_tensor* grad_input_in,
    const pyops_tensor* grad_offset_in, const pyops_tensor* grad_weight_in,
    const pyops_tensor* grad_bias_in, const pyops_tensor* grad_mask_in) {
  return guarded(name_by_dims(options, "deform_conv2d_backward", "deform_conv3d_backward"), [&] {
    const Arguments given(options, input, offset, weight, bias, mask);
    const Tensor grad_output = Tensor::required("grad_output", grad_output_in);
    const Tensor grad_input = Tensor::optional("out['input']", grad_input_in);
    const Tensor grad_offset = Tensor::optional("out['offset']", grad_offset_in);
    const Tensor grad_weight = Tensor::optional("out['weight']", grad_weight_in);
    const Tensor grad_bias = Tensor::optional("out['bias']", grad_bias_in);
    const Tensor grad_mask = Tensor::optional("out['mask']", grad_mask_in);
    grad_output.expect_shape(given.expected.shape);
    grad_output.expect_floating();
    grad_input.expect_like(given.input);
    grad_offset.expect_like(given.offset);
    grad_weight.expect_like(given.weight);
    grad_bias.expect_like(given.bias);
    grad_mask.expect_like(given.mask);
    const Call::Tensors grads = {&grad_input, &grad_offset, &grad_weight, &grad_bias, &grad_mask};
    Call call(context,
              {&given.input, &given.offset, &given.weight, &given.bias, &given.mask, &grad_output},
              grads);
    if (grad_output.empty()) return call.clear(grads);
    if (std::ranges::none_of(grads, &Tensor::present)) return;

    const DType dtype = given.input.dtype;
    DeformConvBackward request{given.layer(call)};
    request.deterministic = options->deterministic;
    request.grad_output = call.image(grad_output, dtype, Form::flat);
    request.grad_input = call.result_image(grad_input, given.input.order());
    request.grad_offset = call.result_array(grad_offset, request.offset.dtype);
    request.grad_mask =
        call.result_array(grad_mask, grad_mask.dtype == dtype ? dtype : sum_dtype(dtype));
    request.grad_weight = call.result_array(grad_weight, sum_dtype(dtype));
    request.grad_bias = call.result_array(grad_bias, sum_dtype(dtype));
    call.run(request);
  });
}
