#include <cmath>

#include "runtime/call.hpp"

using namespace pyops;

namespace {

using Options = pyops_upsample_options;

const Options& checked(const Options* options) {
  const int resize = spatial(options).resize;
  require(resize >= 0 && resize <= PYOPS_RESIZE_SCALES,
          "resize must be a PYOPS_RESIZE_* value, got ", resize);
  return *options;
}

// The output's spatial size. `size` is used unless the options give a scale.
Dims resized(const Options& options, const Tensor& input, Dims size) {
  if (options.resize == PYOPS_RESIZE_SIZE) {
    require(std::ranges::min(size) >= 1, "size must be at least 1 on every axis, got ", size);
    return size;
  }
  const bool single = options.resize == PYOPS_RESIZE_SCALES;
  const char* name = single ? "scales" : "scale_factor";
  for (int i = 0; i < options.dims; ++i) {
    const double scale = options.scale[i];
    const int64_t length = input.shape[2 + i];
    require(std::isfinite(scale) && scale > 0, name, " must be finite and positive, got ", scale);
    const double scaled = single ? static_cast<float>(length) * static_cast<float>(scale)
                                 : static_cast<double>(length) * scale;
    require(scaled >= 1 && scaled <= kMaxElements, name, " must give a size from 1 to 2^48, but ",
            scale, " on an axis of ", length, " gives ", std::floor(scaled));
    size[i] = static_cast<int64_t>(scaled);
  }
  return size;
}

template <class Request>
Request make_request(const Options& options, const Tensor& input, const Tensor& output) {
  Request request{options.dims};
  for (int a = 0, i = options.dims - 1; i >= 0; ++a, --i) {
    ResizeAxis& axis = request.axis[a] = {input.shape[2 + i], output.shape[2 + i]};
    if (axis.copies()) continue;
    const double in = axis.input, out = axis.output, scale = options.scale[i];
    if (options.align_corners) {
      axis.step = out > 1 ? (in - 1) / (out - 1) : 0;
    } else {
      axis.step = options.resize == PYOPS_RESIZE_SIZE ? in / out : 1 / scale;
      axis.start = (axis.step - 1) / 2;
    }
  }
  return request;
}

Tensor forward_result(const Options& options, const Tensor& input) {
  input.expect_images(options.dims);
  input.expect_floating();
  const Dims size = resized(options, input, Dims(options.output_size, options.dims));
  return Tensor::dense("the result", input.dtype, input.shape.slice(0, 2) + size, input.order());
}

const char* forward_name(const Options* options) {
  return name_by_dims(options, "upsample_bilinear", "upsample_trilinear");
}

}  // namespace

pyops_status pyops_upsample_layout(const Options* options, const pyops_tensor* input,
                                   pyops_layout* output) {
  return guarded(forward_name(options), [&] {
    forward_result(checked(options), Tensor::required("input", input)).describe(output);
  });
}

pyops_status pyops_upsample(const pyops_context* context, const Options* options,
                            const pyops_tensor* input_in, const pyops_tensor* output_in) {
  return guarded(forward_name(options), [&] {
    const Tensor input = Tensor::required("input", input_in);
    const Tensor output = Tensor::required("out", output_in);
    output.expect_like(forward_result(checked(options), input));
    Call call(context, {&input}, {&output});
    if (output.empty() || output.shape == input.shape) return call.run_copy(input, output);

    auto request = make_request<Upsample>(*options, input, output);
    request.input = call.image(input, input.dtype, Form::linear);
    request.output = call.result_image(output, input.order());
    call.run(request);
  });
}

pyops_status pyops_upsample_backward(const pyops_context* context, const Options* options,
                                     const pyops_tensor* grad_output_in,
                                     const pyops_tensor* grad_input_in) {
  const char* name =
      name_by_dims(options, "upsample_bilinear_backward", "upsample_trilinear_backward");
  return guarded(name, [&] {
    const int dims = checked(options).dims;
    const Tensor grad_output = Tensor::required("grad_output", grad_output_in);
    const Tensor grad_input = Tensor::required("out", grad_input_in);
    grad_output.expect_images(dims);
    grad_output.expect_floating();
    const Tensor input = Tensor::dense("input_shape", grad_output.dtype, grad_input.shape);
    input.expect_images(dims);
    const Dims shape =
        input.shape.slice(0, 2) + resized(*options, input, grad_output.shape.from(2));
    require(grad_output.shape == shape, "grad_output must have shape ", shape, " for input_shape ",
            input.shape, ", got ", grad_output.shape);
    grad_input.expect_like(input);
    Call call(context, {&grad_output}, {&grad_input});
    if (input.empty() || input.shape == shape) return call.run_copy(grad_output, grad_input);

    auto request = make_request<UpsampleBackward>(*options, input, grad_output);
    request.grad_output = call.image(grad_output, grad_output.dtype, Form::linear);
    request.grad_input = call.result_image(grad_input, grad_output.order());
    call.run(request);
  });
}
