#include <cmath>

#include "ops/checks.hpp"
#include "ops/operators.hpp"

using namespace pyops;

namespace {

using Options = pyops_upsample_options;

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

// What the two passes share.
struct Resizing : Pass {
  Options options{};

  const char* forward_name() const override {
    return options.dims == 3 ? "upsample_trilinear" : "upsample_bilinear";
  }

  void check() override {
    expect_dims(options.dims);
    require(options.resize >= 0 && options.resize <= PYOPS_RESIZE_SCALES,
            "resize must be a PYOPS_RESIZE_* value, got ", options.resize);
  }

  // A backward pass has no `size`: without a scale, it takes that of grad_output.
  void read_size_rule(NamedOptions& named, bool takes_size) {
    const int dims = options.dims = named.dims("size");
    options.align_corners = named.flag("align_corners", true);
    constexpr const char* kNames[] = {"size", "scale_factor", "scales"};  // as PYOPS_RESIZE_*
    const bool given[] = {
        takes_size && named.optional_per_axis(kNames[0], dims, options.output_size),
        named.optional_per_axis(kNames[1], dims, options.scale),
        named.optional_per_axis(kNames[2], dims, options.scale)};
    int count = 0;
    Text names;
    for (int rule = 0; rule <= PYOPS_RESIZE_SCALES; ++rule) {
      if (!given[rule]) continue;
      names << (count++ ? " and " : "") << kNames[rule];
      options.resize = rule;
    }
    require(count == 1 || (count == 0 && !takes_size),
            "exactly one of size, scale_factor and scales must set the size, got ",
            count ? names.c_str() : "none");
  }
};

struct Forward : Resizing {
  Tensor& input = argument("input");
  Tensor& output = result();

  void read(NamedOptions& named) override { read_size_rule(named, true); }

  void check() override {
    Resizing::check();
    input.expect_images(options.dims);
    input.expect_floating();
    const Dims size = resized(options, input, Dims(options.output_size, options.dims));
    output =
        Tensor::dense("the result", input.dtype, input.shape.slice(0, 2) + size, input.order());
  }

  void compute(Call& call) override {
    if (output.empty() || output.shape == input.shape) return call.run_copy(input, output);
    auto request = make_request<Upsample>(options, input, output);
    request.input = call.image(input, input.dtype, Form::linear);
    request.output = call.result_image(output, input.dtype, input.order());
    call.run(request);
  }
};

struct Backward : Resizing {
  Tensor& grad_output = upstream();
  Tensor& grad_input = result("input");
  Dims input_shape;

  void read(NamedOptions& named) override {
    read_size_rule(named, false);
    input_shape = named.integers("input_shape");
  }

  void check() override {
    Resizing::check();
    grad_output.expect_images(options.dims);
    grad_output.expect_floating();
    const Tensor input = Tensor::dense("input_shape", grad_output.dtype, input_shape);
    input.expect_images(options.dims);
    const Dims shape = input_shape.slice(0, 2) + resized(options, input, grad_output.shape.from(2));
    require(grad_output.shape == shape, "grad_output must have shape ", shape, " for input_shape ",
            input_shape, ", got ", grad_output.shape);
    grad_input = Tensor::dense(input.name, input.dtype, input_shape, grad_output.order());
  }

  void compute(Call& call) override {
    if (grad_input.empty() || input_shape == grad_output.shape) {
      return call.run_copy(grad_output, grad_input);
    }
    auto request = make_request<UpsampleBackward>(options, grad_input, grad_output);
    request.grad_output = call.image(grad_output, grad_output.dtype, Form::linear);
    request.grad_input = call.result_image(grad_input, grad_output.dtype, grad_output.order());
    call.run(request);
  }
};

}  // namespace

constinit const Operator pyops::kUpsample = make_operator<Forward, Backward>("upsample");

pyops_status pyops_upsample_layout(const Options* options, const pyops_tensor* input,
                                   pyops_layout* output) {
  return query_layout<Forward>(options, {input}, output);
}

pyops_status pyops_upsample(const pyops_context* context, const Options* options,
                            const pyops_tensor* input, const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input}, {output});
}

pyops_status pyops_upsample_backward(const pyops_context* context, const Options* options,
                                     const pyops_tensor* grad_output,
                                     const pyops_tensor* grad_input) {
  return run_once<Backward>(context, options, {grad_output}, {grad_input});
}
