#include "ops/image_rules.hpp"

#include "ops/axes.hpp"
#include "runtime/half.hpp"
#include "runtime/loops.hpp"

namespace pyops {
namespace {

using Options = ImageRules::Options;
using Number = NamedOptions::Number;

void check_options(const Options& options) {
  require(options.mode >= 0 && options.mode <= PYOPS_MODE_CUBIC,
          "mode must be PYOPS_MODE_LINEAR, PYOPS_MODE_NEAREST or PYOPS_MODE_CUBIC, got ",
          options.mode);
  require(options.padding_mode >= 0 && options.padding_mode <= PYOPS_PADDING_WRAP,
          "padding_mode must be a PYOPS_PADDING_* value, got ", options.padding_mode);
  require(options.ties == PYOPS_TIES_EVEN || options.ties == PYOPS_TIES_UP,
          "ties must be a PYOPS_TIES_* value, got ", options.ties);
}

void check_input_dtype(const Options& options, DType dtype) {
  if (is_complex(dtype)) {
    fail(PYOPS_ERROR_TYPE, "input must be floating, integer or bool, got ", dtype);
  }
  const bool interpolates = is_floating(dtype) || (dtype != DType::boolean && size_of(dtype) <= 2);
  if (options.mode != PYOPS_MODE_NEAREST && !interpolates) {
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

// Of no channels yet. Only `constant` reads the fill, and only integers have it stand for NaN.
FillRun run_from(int64_t first, Number number, bool constant, DType dtype) {
  const double fill = constant ? number.value : 0;
  if (is_floating(dtype)) {
    return {first, 0, fill, NAN, floating_bits(fill, dtype), floating_bits(NAN, dtype)};
  }
  const uint64_t bits = integer_fill(number, dtype);
  return {first, 0, fill, number.value, constant ? bits : 0, bits};
}

bool fill_alike(const FillRun& a, const FillRun& b) {
  return std::bit_cast<uint64_t>(a.fill) == std::bit_cast<uint64_t>(b.fill) &&
         a.nan_bits == b.nan_bits;
}

}  // namespace

void ImageRules::check(const Options& options, const Tensor& input) {
  check_options(options_ = options);
  check_input_dtype(options, input.dtype);
  const int64_t channels = input.shape[1];
  if (listed_ || options.fill_values) {
    const int64_t count = listed_ ? std::ssize(*listed_) : options.fill_count;
    require(count == channels, "fill_value must be one number, or one for each of the ", channels,
            " channels, got a list of ", count);
  }
  const bool constant = options.padding_mode == PYOPS_PADDING_CONSTANT;
  if (!listed_ && !options.fill_values) {
    runs_ = {run_from(0, {options.fill_value, options.fill_remainder}, constant, input.dtype)};
    runs_[0].count = channels;
    return;
  }
  for (int64_t c = 0; c < channels; ++c) {
    const Number number = listed_ ? (*listed_)[c] : Number{options.fill_values[c], 0};
    const FillRun run = run_from(c, number, constant, input.dtype);
    if (c == 0 || !fill_alike(run, runs_.back())) runs_.push_back(run);
    ++runs_.back().count;
  }
}

ImageSampler ImageRules::sampler(Call& call, const Tensor& input, DType dtype,
                                 const Tensor& output) const {
  constexpr Padding kPaddings[] = {Padding::constant, Padding::border, Padding::reflection,
                                   Padding::constant, Padding::wrap};
  const int64_t batch = output.shape[0], points = batch * output.shape.from(2).product();
  ImageSampler sampler{input.rank() - 2, image_to_sample(call, input, dtype, points)};
  if (input.shape[0] != batch) sampler.input.batch = batch, sampler.input.batch_stride = 0;
  std::ranges::copy(output.image().size, sampler.size);
  sampler.mode = static_cast<Mode>(options_.mode);
  sampler.padding = kPaddings[options_.padding_mode];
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
