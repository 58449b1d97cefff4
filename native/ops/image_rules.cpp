#include "ops/image_rules.hpp"

#include "ops/axes.hpp"
#include "ops/checks.hpp"
#include "runtime/half.hpp"
#include "runtime/loops.hpp"

namespace pyops {
namespace {

using Options = ImageRules::Options;
using Number = NamedOptions::Number;

constexpr pyops_choice kModes[] = {
    {"bilinear", PYOPS_MODE_LINEAR},  {"linear", PYOPS_MODE_LINEAR},
    {"trilinear", PYOPS_MODE_LINEAR}, {"nearest", PYOPS_MODE_NEAREST},
    {"bicubic", PYOPS_MODE_CUBIC},    {"cubic", PYOPS_MODE_CUBIC},
    {"spline", PYOPS_MODE_SPLINE}};

// These follow the paddings of pyops.h, and only SciPy's words reach them.
enum { kStrict = PYOPS_PADDING_WRAP + 1, kOverlap, kMirror };

constexpr pyops_choice kScipyModes[] = {{"constant", kStrict},
                                        {"grid-constant", PYOPS_PADDING_CONSTANT},
                                        {"nearest", PYOPS_PADDING_BORDER},
                                        {"reflect", PYOPS_PADDING_REFLECTION},
                                        {"grid-mirror", PYOPS_PADDING_REFLECTION},
                                        {"mirror", kMirror},
                                        {"wrap", kOverlap},
                                        {"grid-wrap", PYOPS_PADDING_WRAP}};

// By padding_mode.
constexpr Padding kPaddings[] = {Padding::constant, Padding::border,    Padding::reflection,
                                 Padding::constant, Padding::wrap,      Padding::strict,
                                 Padding::overlap,  Padding::reflection};

void check_options(const Options& options, bool as_scipy) {
  require(
      (options.mode >= 0 && options.mode <= PYOPS_MODE_CUBIC) || options.mode == PYOPS_MODE_SPLINE,
      "mode must be PYOPS_MODE_LINEAR, PYOPS_MODE_NEAREST, PYOPS_MODE_CUBIC or PYOPS_MODE_SPLINE, "
      "got ",
      options.mode);
  require(as_scipy || (options.padding_mode >= 0 && options.padding_mode <= PYOPS_PADDING_WRAP),
          "padding_mode must be a PYOPS_PADDING_* value, got ", options.padding_mode);
  require(options.ties == PYOPS_TIES_EVEN || options.ties == PYOPS_TIES_UP,
          "ties must be a PYOPS_TIES_* value, got ", options.ties);
}

Extension extension_of(Padding padding, bool align_corners) {
  if (padding == Padding::constant) return Extension::fill;
  if (padding == Padding::border) return Extension::edge;
  if (padding == Padding::wrap) return Extension::wrap;
  return align_corners ? Extension::mirror : Extension::reflect;
}

// Whether SciPy gives the fill at a NaN coordinate. Otherwise the NaN reaches its weights.
bool scipy_fills_nan(int mode, Padding padding) {
  return mode == PYOPS_MODE_NEAREST || (padding != Padding::constant && padding != Padding::border);
}

void check_input_dtype(const Options& options, DType dtype) {
  if (is_complex(dtype)) {
    fail(PYOPS_ERROR_TYPE, "input must be floating, integer or bool, got ", dtype);
  }
  if (options.mode != PYOPS_MODE_NEAREST && !is_interpolable(dtype)) {
    fail(PYOPS_ERROR_TYPE, "input must be floating or an 8- or 16-bit integer to be interpolated, ",
         "got ", dtype, "; use mode='nearest' or convert it");
  }
}

// The fill value of an integer or bool image, in two's complement.
uint64_t integer_fill(Number number, DType dtype) {
  const bool is_signed = info(dtype).code == PYOPS_INT;
  const int bits = dtype == DType::boolean ? 1 : info(dtype).bits - is_signed;
  const __int128 limit = __int128{1} << bits;
  const double value = number.value;
  const bool whole = std::fabs(value) <= 0x1p64 && value == std::floor(value);
  const __int128 exact = whole ? static_cast<__int128>(value) + number.remainder : limit;
  require(exact >= (is_signed ? -limit : 0) && exact < limit,
          "fill_value must be a value that input's dtype ", dtype, " can hold, got ", value);
  return static_cast<uint64_t>(exact);
}

uint64_t floating_bits(double value, DType dtype) {
  switch (dtype) {
    case DType::f16:
      return narrow<Half>(value).bits;
    case DType::bf16:
      return narrow<BFloat16>(value).bits;
    case DType::f32:
      return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    default:
      return std::bit_cast<uint64_t>(value);
  }
}

// A run with no channels yet. Taps outside read the fill only under a `constant` padding. Undefined
// points give the fill too, for integers always and for floats if `fills_nan`.
FillRun run_from(int64_t first, Number number, bool constant, bool fills_nan, DType dtype) {
  const double fill = constant ? number.value : 0;
  if (is_floating(dtype)) {
    const double nan = fills_nan ? number.value : NAN;
    return {first, 0, fill, nan, floating_bits(fill, dtype), floating_bits(nan, dtype)};
  }
  const uint64_t bits = integer_fill(number, dtype);
  return {first, 0, fill, number.value, constant ? bits : 0, bits};
}

bool fill_alike(const FillRun& a, const FillRun& b) {
  return std::bit_cast<uint64_t>(a.fill) == std::bit_cast<uint64_t>(b.fill) &&
         a.nan_bits == b.nan_bits;
}

}  // namespace

void ImageRules::read(NamedOptions& named, const SamplingWords& words, Options& options) {
  options.mode = named.choice("mode", kModes);
  options.padding_mode = named.choice("padding_mode", words.paddings);
  options.align_corners = named.flag("align_corners");
  options.coords = named.choice("coords", words.coords);
  read_fill(named, options);
  options.ties = named.optional_choice("ties", words.ties).value_or(words.ties[0].value);
  read_spline(named, options);
}

void ImageRules::read_as_scipy(NamedOptions& named, Options& options) {
  as_scipy_ = true;
  options.mode = named.choice("mode", kModes);
  options.padding_mode = named.choice("padding_mode", kScipyModes);
  options.align_corners = options.padding_mode >= kStrict;
  options.coords = PYOPS_COORDS_PIXEL;
  read_fill(named, options);
  read_spline(named, options);
}

void ImageRules::read_fill(NamedOptions& named, Options& options) {
  const auto [value, remainder] = named.number("fill_value");
  options.fill_value = value, options.fill_remainder = remainder;
  listed_ = named.optional_numbers("fill_values");
}

void ImageRules::read_spline(NamedOptions& named, Options& options) {
  named_order_ = named.optional_integer("order");
  options.prefiltered = !named.optional_flag("prefilter").value_or(true);
}

void ImageRules::check_spline() {
  const int64_t order =
      named_order_.value_or(options_.order ? options_.order : kDefaultSplineOrder);
  if (!as_scipy_ || options_.mode == PYOPS_MODE_SPLINE) expect_spline_order(order);
  if (options_.mode != PYOPS_MODE_SPLINE) {
    require(order == kDefaultSplineOrder || as_scipy_, "order=", order, " needs mode='spline'");
    return;
  }
  order_ = static_cast<int>(order);
  if (!options_.prefiltered)
    prefilter_.emplace(order_, extension_of(padding_, options_.align_corners));
}

void ImageRules::check(const Options& options, const Tensor& input) {
  check_options(options_ = options, as_scipy_);
  padding_ = kPaddings[options.padding_mode];
  dims_ = input.rank() - 2;
  check_spline();
  check_input_dtype(options, input.dtype);
  const int64_t channels = input.shape[1];
  if (listed_ || options.fill_values) {
    const int64_t count = listed_ ? std::ssize(*listed_) : options.fill_count;
    require(count == channels, "fill_value must be one number, or one for each of the ", channels,
            " channels, got a list of ", count);
  }
  const bool constant =
      options.padding_mode == PYOPS_PADDING_CONSTANT || padding_ == Padding::strict;
  const bool fills_nan = as_scipy_ && scipy_fills_nan(options.mode, padding_);
  if (!listed_ && !options.fill_values) {
    runs_ = {run_from(0, {options.fill_value, options.fill_remainder}, constant, fills_nan,
                      input.dtype)};
    runs_[0].count = channels;
    return;
  }
  for (int64_t c = 0; c < channels; ++c) {
    const Number number = listed_ ? (*listed_)[c] : Number{options.fill_values[c], 0};
    const FillRun run = run_from(c, number, constant, fills_nan, input.dtype);
    if (c == 0 || !fill_alike(run, runs_.back())) runs_.push_back(run);
    ++runs_.back().count;
  }
}

// In a volume, the prefilter of order 4 or 5 amplifies the rounding of the gradient's sums by up to
// 400. That would cost the CPU's running float sums their fifth digit. Other backends' sums are
// exact or compensated.
DType ImageRules::gradient_dtype(const Call& call, DType dtype, const Tensor& grad_input) const {
  const bool on_cpu = grad_input.device.type == PYOPS_DEVICE_CPU && call.is_resident(grad_input);
  const bool amplified = prefilter_ && order_ >= 4 && dims_ == 3 && !is_half(grad_input.dtype);
  return grad_input && on_cpu && amplified ? DType::f64 : kernel_dtype(dtype);
}

Image ImageRules::source(Call& call, const Tensor& input, DType dtype, const Tensor& output) const {
  const int64_t points = output.shape[0] * output.shape.from(2).product();
  if (!prefilter_) return image_to_sample(call, input, dtype, points);
  std::vector<double> fills;
  for (const FillRun& run : runs_) {
    fills.insert(fills.end(), runs_.size() > 1 ? run.count : 1, run.fill);
  }
  return prefilter_->coefficients(call, input, dtype, fills).image();
}

Tensor ImageRules::source_gradient(Call& call, const Tensor& input, const Tensor& grad_input,
                                   DType dtype) const {
  return prefilter_ && grad_input ? prefilter_->allocate(call, input, dtype)
                                  : call.result(grad_input, dtype, input.order());
}

void ImageRules::carry_back(Call& call, const Tensor& gradient, const Tensor& grad_input) const {
  if (!prefilter_ || !grad_input) return;
  prefilter_->carry_back(call, gradient, grad_input);
  call.deliver();
}

ImageSampler ImageRules::sampler(const Image& source, const Tensor& output, DType points,
                                 int64_t longest) const {
  ImageSampler sampler{dims_, source};
  const int64_t batch = output.shape[0];
  if (source.batch != batch) sampler.input.batch = batch, sampler.input.batch_stride = 0;
  std::ranges::copy(output.image().size, sampler.size);
  sampler.mode = order_ == 0                ? static_cast<Mode>(options_.mode)
                 : spline_taps(order_) == 4 ? Mode::cubic
                                            : Mode::quintic;
  sampler.coordinate = as_scipy_ && sampler.mode == Mode::nearest
                           ? DType::f64
                           : coordinate_dtype(source, points, longest);
  sampler.padding = padding_;
  sampler.order = order_, sampler.margin = prefilter_ ? prefilter_->margin() : 0;
  sampler.as_scipy = as_scipy_;
  sampler.align_corners = options_.align_corners;
  sampler.ties_up = options_.ties == PYOPS_TIES_UP;
  sampler.fill = runs_[0].fill, sampler.nan = runs_[0].nan;
  return sampler;
}

// Some channels of a channels-last image may be in no form that kernels take.
Image ImageRules::upstream(Call& call, const Tensor& grad_output, DType dtype,
                           const Tensor& by_points) const {
  const bool split = runs_.size() > 1 && by_points;
  return call.image(grad_output, dtype, Form::flat,
                    split ? std::optional(Order::channels_first) : std::nullopt);
}

// Planes are written in place. Parts of pixels go through a dense image.
void ImageRules::in_runs(Call& call, const Image& output, const PerRun<Image>& write) const {
  if (runs_.size() == 1 || !output.channels_last()) {
    for (const FillRun& run : runs_) write(run, run.of(output));
    return;
  }
  const auto shape = [&](int64_t channels) {
    return Dims{output.batch, channels, output.size[2], output.size[1], output.size[0]};
  };
  const int64_t most = std::ranges::max(runs_, {}, &FillRun::count).count;
  const Tensor memory =
      call.allocate("the result", output.dtype, shape(most), Order::channels_last);
  for (const FillRun& run : runs_) {
    Image part =
        Tensor::dense(memory.name, output.dtype, shape(run.count), Order::channels_last).image();
    part.data = memory.data;
    write(run, part);
    call.run_part(image_copy(part, run.of(output)));
  }
}

void ImageRules::sum_runs(Call& call, const Tensor& total, DType dtype,
                          const PerRun<Tensor>& write) const {
  const Tensor shares = call.allocate(total.name, dtype, Dims{std::ssize(runs_)} + total.shape,
                                      Order::channels_first);
  Tensor share = shares;
  share.shape = shares.shape.from(1), share.strides = shares.strides.from(1);
  for (const FillRun& run : runs_) {
    write(run, share);
    share.data += share.bytes();
  }
  call.assign(shares, call.result(total, dtype).with_axis(0));
  call.deliver();
}

}  // namespace pyops
