// resize and upsample are two faces of the same passes, which differ in their options.
#include <cmath>

#include "ops/axes.hpp"
#include "ops/axis.hpp"
#include "ops/checks.hpp"
#include "ops/named_axes.hpp"
#include "ops/operators.hpp"
#include "ops/spline_resize.hpp"

using namespace pyops;

namespace {

using Rule = pyops_resize_options;

constexpr pyops_choice kModes[] = {{"bilinear", PYOPS_MODE_LINEAR},
                                   {"nearest", PYOPS_MODE_NEAREST},
                                   {"nearest-exact", PYOPS_MODE_NEAREST_EXACT},
                                   {"area", PYOPS_MODE_AREA},
                                   {"bicubic", PYOPS_MODE_CUBIC},
                                   {"lanczos", PYOPS_MODE_LANCZOS},
                                   {"spline", PYOPS_MODE_SPLINE},
                                   {"linear", PYOPS_MODE_LINEAR},
                                   {"trilinear", PYOPS_MODE_LINEAR},
                                   {"cubic", PYOPS_MODE_CUBIC}};

// The options that may set the size, as PYOPS_RESIZE_*.
constexpr const char* kSizeNames[] = {"size", "scale_factor", "scales"};

Filter filter_of(int32_t mode) {
  switch (mode) {
    case PYOPS_MODE_LINEAR:
      return Filter::linear;
    case PYOPS_MODE_NEAREST:
      return Filter::nearest;
    case PYOPS_MODE_NEAREST_EXACT:
      return Filter::nearest_exact;
    case PYOPS_MODE_AREA:
      return Filter::area;
    case PYOPS_MODE_CUBIC:
      return Filter::cubic;
    case PYOPS_MODE_LANCZOS:
      return Filter::lanczos;
    case PYOPS_MODE_SPLINE:
      return Filter::spline;
  }
  fail(PYOPS_ERROR_VALUE, "mode must be a PYOPS_MODE_* value, got ", mode);
}

bool is_nearest(const Rule& rule) {
  return rule.mode == PYOPS_MODE_NEAREST || rule.mode == PYOPS_MODE_NEAREST_EXACT;
}

// The output's spatial size. `size` is used unless the rule gives a scale.
Dims resized(const Rule& rule, const Dims& input_size, Dims size) {
  require(rule.resize >= 0 && rule.resize <= PYOPS_RESIZE_SCALES,
          "resize must be a PYOPS_RESIZE_* value, got ", rule.resize);
  if (rule.resize == PYOPS_RESIZE_SIZE) {
    require(std::ranges::min(size) >= 1, "size must be at least 1 on every axis, got ", size);
    return size;
  }
  const char* name = kSizeNames[rule.resize];
  for (int i = 0; i < rule.dims; ++i) {
    const double scale = rule.scale[i];
    const int64_t length = input_size[i];
    require(std::isfinite(scale) && scale > 0, name, " must be finite and positive, got ", scale);
    const double scaled = rule.resize == PYOPS_RESIZE_SCALES
                              ? static_cast<float>(length) * static_cast<float>(scale)
                              : static_cast<double>(length) * scale;
    require(scaled >= 1 && scaled <= kMaxElements, name, " must give a size from 1 to 2^48, but ",
            scale, " on an axis of ", length, " gives ", std::floor(scaled));
    size[i] = static_cast<int64_t>(scaled);
  }
  return size;
}

// The special cases are those of PyTorch's interpolate.
ResizeAxis make_axis(const Rule& rule, int64_t input, int64_t output, double scale) {
  const Filter filter = filter_of(rule.mode);
  const bool antialias = rule.antialias && !is_nearest(rule) && filter != Filter::area;
  const double in = input, out = output;
  const bool by_size = rule.resize == PYOPS_RESIZE_SIZE || filter == Filter::area ||
                       (filter == Filter::nearest && output == 2 * input);
  double step = by_size ? in / out : 1 / scale;
  if (rule.align_corners) step = out > 1 ? (in - 1) / (out - 1) : 0;
  if (filter == Filter::spline) {
    return {input, output, step, rule.align_corners ? 0 : (step - 1) / 2, filter};
  }

  const bool keeps_its_step = filter == Filter::cubic && !antialias && input > 1;
  if (input == output && (step == 1 || !keeps_its_step)) return {input, output};
  const bool from_corner = (rule.align_corners && !antialias) || filter == Filter::nearest;
  // A triangle that is not widened, cut at the edges and renormalised, is the two taps.
  const bool two_taps = filter == Filter::linear && step <= 1;
  return {input, output, step, from_corner ? 0 : (step - 1) / 2, filter, antialias && !two_taps};
}

// `from` and `to` are the request's images, in the direction of the pass.
template <class Request>
void run_request(Call& call, const ResizeAxis (&axis)[3], const Tensor& source,
                 const Tensor& target, Image Request::* from, Image Request::* to) {
  if (target.empty() || std::ranges::all_of(axis, &ResizeAxis::copies)) {
    return call.run_copy(source, target);
  }
  Request request{{axis[0], axis[1], axis[2]}};
  const ResizedImages images = images_to_resize(call, request.axis, source, target);
  request.*from = images.source, request.*to = images.target;
  call.run(request);
}

// What all the passes share.
struct Resizing : Pass {
  Rule rule{};
  NamedAxes axes;
  ResizeAxis axis[3];

  // Reads the first `ways` of kSizeNames, with `dims` values each. A backward pass has no `size`:
  // without a scale, it takes that of grad_output.
  template <class Options>
  static void read_size(NamedOptions& named, Options& options, int dims, int ways, bool forward) {
    int count = 0;
    Text names;
    for (int way = forward ? 0 : 1; way < ways; ++way) {
      const bool given = way == PYOPS_RESIZE_SIZE
                             ? named.optional_per_axis(kSizeNames[way], dims, options.output_size)
                             : named.optional_per_axis(kSizeNames[way], dims, options.scale);
      if (!given) continue;
      names << (count++ ? " and " : "") << kSizeNames[way];
      options.resize = way;
    }
    require(count == 1 || (count == 0 && !forward), "exactly one of ",
            ways == 2 ? "size and scale_factor" : "size, scale_factor and scales",
            " must set the size, got ", count ? names.c_str() : "none");
  }

  void make_axes(const Dims& input_size, const Dims& output_size) {
    for (int a = 0, i = rule.dims - 1; i >= 0; ++a, --i) {
      axis[a] = make_axis(rule, input_size[i], output_size[i], rule.scale[i]);
    }
  }

  SplineResize spline() const {
    return {std::span(axis, rule.dims), rule.order ? rule.order : kDefaultSplineOrder,
            !rule.prefiltered, rule.align_corners ? Extension::mirror : Extension::reflect};
  }
};

struct AsResize : Resizing {
  pyops_resize_options options{};
  bool any_dims = false;  // whether the options have one value for all axes

  const char* forward_name() const override { return "resize"; }

  void read_options(NamedOptions& named, bool forward) {
    options.mode = named.choice("mode", kModes);
    options.align_corners = named.flag("align_corners");
    options.antialias = named.flag("antialias", true);
    axes.read(named);
    const std::optional<int> listed = named.length(named.length("size") ? "size" : "scale_factor");
    any_dims = !listed, options.dims = listed.value_or(3);
    require(options.dims >= 1 && options.dims <= 3, named.length("size") ? "size" : "scale_factor",
            " must be one number, or one for each of 1 to 3 spatial axes, got a list of ",
            options.dims);
    const int64_t order = named.optional_integer("order").value_or(kDefaultSplineOrder);
    options.prefiltered = !named.optional_flag("prefilter").value_or(true);
    read_size(named, options, options.dims, 2, forward);
    expect_spline_order(order);
    options.order = static_cast<int32_t>(order);
  }

  // Sets `rule`.
  void check_image(const Tensor& image) {
    rule = options;
    rule.dims = axes.check(image, 1);
    require(any_dims || rule.dims == options.dims, "the size or scale is for ", options.dims,
            " spatial axes, but ", image.name, " of shape ", image.shape, " has ", rule.dims,
            axes.advice());
    const Filter filter = filter_of(rule.mode);
    const bool spline = filter == Filter::spline;
    require(!rule.align_corners || filter == Filter::linear || filter == Filter::cubic || spline,
            "align_corners is for the linear, cubic and spline modes alone");
    if (rule.order) expect_spline_order(rule.order);
    require(spline || !rule.order || rule.order == kDefaultSplineOrder,
            "order is for mode='spline' alone, got ", rule.order);
  }

  void check_dtype(const Tensor& input) const {
    if (is_interpolable(input.dtype) || is_nearest(rule)) return;
    fail(PYOPS_ERROR_TYPE, "input must be floating or an 8- or 16-bit integer, got ", input.dtype,
         "; only the modes 'nearest' and 'nearest-exact' take any dtype");
  }
};

struct AsUpsample : Resizing {
  pyops_upsample_options options{};

  const char* forward_name() const override {
    return options.dims == 3 ? "upsample_trilinear" : "upsample_bilinear";
  }

  void read_options(NamedOptions& named, bool forward) {
    options.dims = named.dims("size");
    options.align_corners = named.flag("align_corners", true);
    read_size(named, options, options.dims, 3, forward);
  }

  void check_image(const Tensor& image) {
    expect_dims(options.dims);
    image.expect_images(options.dims);
    rule = {sizeof rule, options.dims, options.resize, PYOPS_MODE_LINEAR, options.align_corners};
    std::ranges::copy(options.output_size, rule.output_size);
    std::ranges::copy(options.scale, rule.scale);
  }

  void check_dtype(const Tensor& input) const { input.expect_floating(); }
};

template <class Face>
struct Forward : Face {
  using Face::axes, Face::rule;
  Tensor& input = this->argument("input");
  Tensor& output = this->result();

  void read(NamedOptions& named) override { this->read_options(named, true); }

  void check() override {
    this->check_image(input);
    this->check_dtype(input);
    const Dims shape = axes.batched(input).shape;
    const Dims size = resized(rule, shape.from(2), Dims(rule.output_size, rule.dims));
    output = axes.dense("the result", input.dtype, shape.slice(0, 2) + size, input);
    this->make_axes(shape.from(2), size);
  }

  Use use() const override { return is_nearest(rule) ? Use::moves : Use::computes; }

  void compute(Call& call) override {
    const Tensor from = as_image(axes.batched(input)), to = as_image(axes.batched(output));
    if (rule.mode != PYOPS_MODE_SPLINE) return run_resize(call, this->axis, from, to);
    this->spline().forward(call, from, to, input.dtype == DType::f64 ? DType::f64 : DType::f32);
  }
};

template <class Face>
struct Backward : Face {
  using Face::axes, Face::rule;
  Tensor& grad_output = this->upstream();
  Tensor& grad_input = this->result("input");
  Dims input_shape;

  void read(NamedOptions& named) override {
    this->read_options(named, false);
    input_shape = named.integers("input_shape");
  }

  void check() override {
    this->check_image(grad_output);
    grad_output.expect_floating();
    const Tensor input = Tensor::dense("input_shape", grad_output.dtype, input_shape);
    require(input.rank() == grad_output.rank(), "input_shape must have ", grad_output.rank(),
            " axes, as grad_output has, got ", input_shape);
    this->check_image(input);
    const Dims shape = axes.batched(input).shape;
    const Dims size = resized(rule, shape.from(2), axes.batched(grad_output).shape.from(2));
    const Dims expected =
        axes.dense("grad_output", input.dtype, shape.slice(0, 2) + size, input).shape;
    require(grad_output.shape == expected, "grad_output must have shape ", expected,
            " for input_shape ", input_shape, ", got ", grad_output.shape);
    grad_input = axes.dense(input.name, input.dtype, shape, grad_output);
    this->make_axes(shape.from(2), size);
  }

  void compute(Call& call) override {
    const Tensor from = as_image(axes.batched(grad_output));
    const Tensor to = as_image(axes.batched(grad_input));
    if (rule.mode != PYOPS_MODE_SPLINE) return run_resize_backward(call, this->axis, from, to);
    this->spline().backward(call, from, to);
  }
};

}  // namespace

void pyops::run_resize(Call& call, const ResizeAxis (&axis)[3], const Tensor& input,
                       const Tensor& output) {
  run_request(call, axis, input, output, &Resize::input, &Resize::output);
}

void pyops::run_resize_backward(Call& call, const ResizeAxis (&axis)[3], const Tensor& grad_output,
                                const Tensor& grad_input) {
  run_request(call, axis, grad_output, grad_input, &ResizeBackward::grad_output,
              &ResizeBackward::grad_input);
}

constinit const Operator pyops::kResize =
    make_operator<Forward<AsResize>, Backward<AsResize>>("resize");
constinit const Operator pyops::kUpsample =
    make_operator<Forward<AsUpsample>, Backward<AsUpsample>>("upsample");

pyops_status pyops_resize_layout(const pyops_resize_options* options, const pyops_tensor* input,
                                 pyops_layout* output) {
  return query_layout<Forward<AsResize>>(options, {input}, output);
}

pyops_status pyops_resize(const pyops_context* context, const pyops_resize_options* options,
                          const pyops_tensor* input, const pyops_tensor* output) {
  return run_once<Forward<AsResize>>(context, options, {input}, {output});
}

pyops_status pyops_resize_backward(const pyops_context* context,
                                   const pyops_resize_options* options,
                                   const pyops_tensor* grad_output,
                                   const pyops_tensor* grad_input) {
  return run_once<Backward<AsResize>>(context, options, {grad_output}, {grad_input});
}

pyops_status pyops_upsample_layout(const pyops_upsample_options* options, const pyops_tensor* input,
                                   pyops_layout* output) {
  return query_layout<Forward<AsUpsample>>(options, {input}, output);
}

pyops_status pyops_upsample(const pyops_context* context, const pyops_upsample_options* options,
                            const pyops_tensor* input, const pyops_tensor* output) {
  return run_once<Forward<AsUpsample>>(context, options, {input}, {output});
}

pyops_status pyops_upsample_backward(const pyops_context* context,
                                     const pyops_upsample_options* options,
                                     const pyops_tensor* grad_output,
                                     const pyops_tensor* grad_input) {
  return run_once<Backward<AsUpsample>>(context, options, {grad_output}, {grad_input});
}
