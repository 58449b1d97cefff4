#include "xpu/ops/sampler.hpp"

namespace pyops::xpu {
namespace {

constexpr int power(int base, int exponent) {
  return exponent ? base * power(base, exponent - 1) : 1;
}

}  // namespace

void expect_float32_reach(DType coordinate) {
  if (coordinate != DType::f32) {
    raise(kNotImplemented,
          "the card's float32 coordinates reach at most 2^21 pixels on an axis, padding included, ",
          "and fewer than 2^31 elements in an image");
  }
}

Sampler::Sampler(Core& core, const SamplerOptions& options)
    : core_(core),
      options_(options),
      taps_(core.local<Tap>(power(taps_of(options.mode), options.dims))),
      pixels_(core.local<float>(kTile)) {}

template <int kDims, Mode kMode>
void Sampler::locate_as(const float (&coordinate)[3], const Pixel& origin) {
  constexpr int kSide = taps_of(kMode);
  Point<kDims, kMode, float> point;
  for (int a = 0; a < kDims; ++a) {
    point.axis[a].locate(options_.axis[a], coordinate[a], static_cast<float>(origin.at[a]));
  }
  undefined_ = point.undefined();
  background_.value = point.background(options_.fill, options_.nan);
  for (int a = 0; a < kDims; ++a) background_.slope[a] = point.background_slope(a, options_.fill);

  count_ = 0;
  for (int corner = 0; corner < power(kSide, kDims); ++corner) {
    Tap tap{{}, 1, {1, 1, 1}};
    bool inside = true;
    for (int a = 0, rest = corner; a < kDims; ++a, rest /= kSide) {
      const auto& axis = point.axis[a];
      const int k = rest % kSide;
      inside &= axis.inside[k];
      tap.pixel.at[a] = axis.index[k];
      tap.weight *= axis.weight[k];
      for (int b = 0; b < kDims; ++b) tap.slope[b] *= a == b ? axis.slope[k] : axis.weight[k];
    }
    if (inside) taps_[count_++] = tap;
  }
}

void Sampler::locate(const float (&coordinate)[3], const Pixel& origin) {
  const auto in_mode = [&]<Mode kMode>() {
    options_.dims == 2 ? locate_as<2, kMode>(coordinate, origin)
                       : locate_as<3, kMode>(coordinate, origin);
  };
  switch (options_.mode) {
    case Mode::linear:
      return in_mode.operator()<Mode::linear>();
    case Mode::nearest:
      return in_mode.operator()<Mode::nearest>();
    case Mode::cubic:
      return in_mode.operator()<Mode::cubic>();
  }
}

void Sampler::sample(const Planes<float>& input, const Run& run, Local<float> result) {
  result.fill(run.count, background_.value);
  for (int t = 0; t < count_; ++t) {
    const Tap tap = taps_[t];
    core_.read(pixels_, input.at(run.image, run.first, tap.pixel), run.count, input.channel_stride);
    for (int64_t c = 0; c < run.count; ++c) result[c] += tap.weight * pixels_[c];
  }
}

void Sampler::pull_back(const Planes<float>& input, const Run& run, Local<float> upstream,
                        Pullback& sum) {
  const auto add = [&](float amount, float weight, const float (&slope)[3]) {
    sum.value += amount * weight;
    for (int a = 0; a < options_.dims; ++a) sum.slope[a] += amount * slope[a];
  };
  if (undefined_ || options_.fill != 0) {
    float total = 0;
    for (int64_t c = 0; c < run.count; ++c) total += upstream[c];
    add(total, background_.value, background_.slope);
  }
  for (int t = 0; t < count_; ++t) {
    const Tap tap = taps_[t];
    core_.read(pixels_, input.at(run.image, run.first, tap.pixel), run.count, input.channel_stride);
    float product = 0;
    for (int64_t c = 0; c < run.count; ++c) product += upstream[c] * pixels_[c];
    add(product, tap.weight, tap.slope);
  }
}

void Sampler::scatter(const Planes<float>& grad, const Run& run, Local<float> upstream) {
  for (int t = 0; t < count_; ++t) {
    const Tap tap = taps_[t];
    const auto cells = grad.at(run.image, run.first, tap.pixel);
    core_.read(pixels_, cells, run.count, grad.channel_stride);
    for (int64_t c = 0; c < run.count; ++c) pixels_[c] += tap.weight * upstream[c];
    core_.write(cells, pixels_, run.count, grad.channel_stride);
  }
}

}  // namespace pyops::xpu
