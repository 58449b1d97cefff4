#include "xpu/ops/sampler.hpp"

#include "xpu/device/total.hpp"

namespace pyops::xpu {
namespace {

Image moved_to(void* address, Image image) {
  image.data = address;
  return image;
}

Pullback parts_of(const TapWeight<float>& tap, bool moving) {
  Pullback parts{moving ? tap.weight.change : tap.weight.value};
  for (int a = 0; a < 3; ++a) {
    parts.slope[a] = moving ? tap.slope[a].change : tap.slope[a].value;
    parts.resting_slope[a] = tap.slope[a].value;
  }
  return parts;
}

}  // namespace

ScatterTarget::ScatterTarget(Card& card, const Image& gradient)
    : memory_(card.memory, gradient ? gradient.elements() : 0),
      sums(card, gradient),
      rests(card, moved_to(memory_.address(), gradient)) {}

void ScatterTarget::clear_rests(Launch& launch) const {
  launch.on_cores(rests.elements(), [&](Core& core) {
    const auto zeros = core.local<float>(kTile);
    core.share_tiles(1, rests.elements(), kTile, [&](Piece piece) {
      zeros.fill(piece.count, 0);
      core.write(rests.start + piece.first, zeros, piece.count);
    });
  });
}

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
      taps_(core.local<AxisTap>(taps_of(options.mode) * options.dims)),
      pixels_(core.local<float>(kTile)),
      rests_(core.local<float>(kTile)) {}

template <int kDims, Mode kMode>
void Sampler::locate_as(const float (&coordinate)[3], const Pixel& origin, const float* velocity) {
  constexpr int kSide = taps_of(kMode);
  Point<kDims, kMode, float> point{};
  for (int a = 0; a < kDims; ++a) {
    point.axis[a].locate(options_.axis[a], coordinate[a], static_cast<float>(origin.at[a]));
  }
  undefined_ = point.undefined();
  background_.value = point.background(options_.fill, options_.nan);
  for (int a = 0; a < kDims; ++a)
    background_.slope[a] = point.background_slope(a, options_.fill, options_.nan);

  moving_ = velocity;
  TapWeight<float> inside;
  for (int a = 0; a < kDims; ++a) {
    const auto& axis = point.axis[a];
    const float speed = moving_ ? velocity[a] : 0;
    inside = inside.times(a, Factor<float>::of_inside(axis, speed));
    counts_[a] = 0;
    for (int k = 0; k < kSide; ++k) {
      if (axis.inside[k])
        taps_[a * kSide + counts_[a]++] = {axis.index[k], Factor<float>::of_tap(axis, k, speed)};
    }
  }
  count_ = counts_[0] * counts_[1] * counts_[2];
  if (moving_ && !undefined_) background_ = parts_of(inside.background(options_.fill), true);
}

Sampler::Tap Sampler::tap_at(int number) const {
  Pixel pixel{};
  TapWeight<float> weight;
  for (int a = 0; a < options_.dims; number /= counts_[a++]) {
    const AxisTap along = taps_[a * taps_of(options_.mode) + number % counts_[a]];
    pixel.at[a] = along.index, weight = weight.times(a, along.factor);
  }
  return {parts_of(weight, moving_), pixel};
}

void Sampler::locate(const float (&coordinate)[3], const Pixel& origin, const float* velocity) {
  const auto in_mode = [&]<Mode kMode>() {
    options_.dims == 2 ? locate_as<2, kMode>(coordinate, origin, velocity)
                       : locate_as<3, kMode>(coordinate, origin, velocity);
  };
  switch (options_.mode) {
    case Mode::linear:
      return in_mode.operator()<Mode::linear>();
    case Mode::nearest:
      return in_mode.operator()<Mode::nearest>();
    case Mode::cubic:
      return in_mode.operator()<Mode::cubic>();
    case Mode::quintic:
      return in_mode.operator()<Mode::quintic>();
  }
}

void Sampler::sample(const Planes<float>& input, const Run& run, Local<float> result) {
  result.fill(run.count, background_.value);
  for (int t = 0; t < count_; ++t) {
    const Tap tap = tap_at(t);
    if (tap.value == 0) continue;
    core_.read(pixels_, input.at(run.image, run.first, tap.pixel), run.count, input.channel_stride);
    for (int64_t c = 0; c < run.count; ++c) result[c] += tap.value * pixels_[c];
  }
}

void Sampler::pull_back(const Planes<float>& input, const Run& run, Local<float> upstream,
                        Pullback& sum) {
  const auto add = [&](float amount, const Pullback& unit) {
    sum.value += weighted(unit.value, amount);
    for (int a = 0; a < options_.dims; ++a) {
      sum.slope[a] += weighted(unit.slope[a], amount);
      sum.resting_slope[a] += weighted(unit.resting_slope[a], amount);
    }
  };
  if (undefined_ || options_.fill != 0) {
    float total = 0;
    for (int64_t c = 0; c < run.count; ++c) total += upstream[c];
    add(total, background_);
  }
  for (int t = 0; t < count_; ++t) {
    const Tap tap = tap_at(t);
    core_.read(pixels_, input.at(run.image, run.first, tap.pixel), run.count, input.channel_stride);
    float product = 0;
    for (int64_t c = 0; c < run.count; ++c) product += upstream[c] * pixels_[c];
    add(product, tap);
  }
}

void Sampler::scatter(const ScatterTarget& grad, const Run& run, Local<float> upstream) {
  for (int t = 0; t < count_; ++t) {
    const Tap tap = tap_at(t);
    if (tap.value == 0) continue;
    const auto sums = grad.sums.at(run.image, run.first, tap.pixel);
    const auto rests = grad.rests.at(run.image, run.first, tap.pixel);
    const int64_t stride = grad.sums.channel_stride;
    core_.read(pixels_, sums, run.count, stride);
    core_.read(rests_, rests, run.count, stride);
    for (int64_t c = 0; c < run.count; ++c) {
      add_compensated(pixels_[c], rests_[c], tap.value * upstream[c]);
    }
    core_.write(sums, pixels_, run.count, stride);
    core_.write(rests, rests_, run.count, stride);
  }
}

}  // namespace pyops::xpu
