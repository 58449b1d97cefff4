// One axis of a resize as a banded matrix, whose transpose is the backward pass. This is all that
// kernels know of filters: a further kind of table needs a radius, a span and a weight here.
//
// Either way, a *target* is a weighted sum of consecutive *sources*, and neither end of that span
// decreases from one target to the next. A weight within a span may be 0, and then adds nothing,
// even if its source is not finite.
#pragma once

#include <cmath>

#include "ops/bspline.hpp"
#include "ops/resize.hpp"

namespace pyops {

struct Span {
  int64_t begin, end;

  PYOPS_INLINE int64_t size() const { return end - begin; }
};

// What one output sums.
class ResizeRow {
 public:
  PYOPS_INLINE ResizeRow(const ResizeAxis& axis, int64_t output) : axis_(axis) {
    if (axis.has_two_taps()) {
      const ResizeTaps<double> taps = axis.taps<double>(output);
      inputs = {taps.index[0], taps.index[1] + 1};
      fraction_ = inputs.size() == 2 ? taps.weight[1] : 0;
    } else if (axis.is_nearest()) {
      const int64_t input = nearest_input(axis, output);
      inputs = {input, input + 1};
    } else if (axis.filter == Filter::area) {
      inputs = {bin_edge(output, false), bin_edge(output + 1, true)};
    } else {
      position_ = axis.start + static_cast<double>(output) * axis.step;
      if (axis.filter == Filter::spline) position_ = within(axis, position_);
      per_pixel_ = 1 / stretch(axis);
      const double reach = radius(axis);
      inputs = {clip(std::floor(position_ - reach) + 1),
                clip(std::ceil(position_ + reach) - 1) + 1};
    }
  }

  // Of one of `inputs`. If the axis is_normalized(), it is still to be divided by their total.
  PYOPS_INLINE double weight(int64_t input) const {
    if (axis_.has_two_taps()) return input == inputs.begin ? 1 - fraction_ : fraction_;
    if (axis_.is_nearest()) return 1;
    if (axis_.filter == Filter::area) return 1 / static_cast<double>(inputs.size());
    if (axis_.filter == Filter::spline) {
      if (axis_.order == 1) return spline_weight<2>(input);
      return spline_taps(axis_.order) == 4 ? spline_weight<4>(input) : spline_weight<6>(input);
    }
    double sum = kernel(input);
    if (axis_.antialias) return sum;
    // Taps outside read the pixel at the edge.
    for (int past = 1; input == 0 && past <= kWidestRadius; ++past) sum += kernel(-past);
    for (int past = 1; input == axis_.input - 1 && past <= kWidestRadius; ++past) {
      sum += kernel(input + past);
    }
    return sum;
  }

  PYOPS_INLINE double total() const {
    double sum = 0;
    for (int64_t input = inputs.begin; input < inputs.end; ++input) sum += weight(input);
    return sum;
  }

  static PYOPS_INLINE bool is_normalized(const ResizeAxis& axis) {
    return axis.antialias || axis.filter == Filter::lanczos;
  }

  // No input further than this from an output's position is in its span.
  static PYOPS_INLINE double radius(const ResizeAxis& axis) {
    if (axis.filter == Filter::area) return (axis.step + 1) / 2;
    if (axis.filter == Filter::spline) return (axis.order + 1) / 2.0;
    const int lobes = axis.filter == Filter::lanczos ? 3 : axis.filter == Filter::cubic ? 2 : 1;
    return lobes * stretch(axis);
  }

  // The product is float32, as PyTorch's is, on every axis short enough for that to hold.
  static PYOPS_INLINE int64_t nearest_input(const ResizeAxis& axis, int64_t output) {
    if (axis.copies()) return output;
    if (axis.filter == Filter::rounded) {
      const double position = unfused_product(output + axis.lead, axis.step) + axis.start;
      return static_cast<int64_t>(within(axis, position) + 0.5);
    }
    constexpr int64_t kLongest = 1 << 22;
    const float half = axis.filter == Filter::nearest_exact ? 0.5f : 0;
    const int64_t input =
        axis.input <= kLongest && axis.output <= kLongest
            ? static_cast<int>((static_cast<int>(output) + half) * static_cast<float>(axis.step))
            : static_cast<int64_t>((static_cast<double>(output) + half) * axis.step *
                                   (1 + 0x1p-51));
    return input < axis.input ? input : axis.input - 1;
  }

  Span inputs;

 private:
  static constexpr int kWidestRadius = 3;

  static PYOPS_INLINE double stretch(const ResizeAxis& axis) {
    return axis.antialias && axis.step > 1 ? axis.step : 1;
  }

  // Past its ends, an axis repeats its edge. Splines above order 1 are given inputs for every tap.
  static PYOPS_INLINE double within(const ResizeAxis& axis, double position) {
    return pyops::clip<double>(position, 0, axis.input - 1);
  }

  PYOPS_INLINE int64_t clip(double input) const {
    return input < 0 ? 0 : input < axis_.input ? static_cast<int64_t>(input) : axis_.input - 1;
  }

  // edge * input / output, rounded down or up. The product may pass 2^64, but what is left of it
  // after a close guess does not.
  PYOPS_INLINE int64_t bin_edge(int64_t edge, bool up) const {
    const auto guess = static_cast<int64_t>(static_cast<double>(edge) * axis_.step + 0.5);
    const auto left = int64_t(uint64_t(edge) * axis_.input - uint64_t(guess) * axis_.output);
    return up ? guess + (left > 0) : guess - (left < 0);
  }

  PYOPS_INLINE double kernel(int64_t input) const {
    const double x = std::fabs(static_cast<double>(input) - position_) * per_pixel_;
    // Every kernel is 0 at the other whole distances, which may be off by a few roundings.
    const auto whole = static_cast<double>(static_cast<int64_t>(x + 0.5));
    if (std::fabs(x - whole) <= 0x1p-49 * (std::fabs(position_) * per_pixel_ + 1))
      return whole == 0;
    if (axis_.filter == Filter::linear) return x < 1 ? 1 - x : 0;
    if (axis_.filter == Filter::cubic) return keys(x, axis_.antialias ? -0.5 : -0.75);
    return lanczos(x);
  }

  static PYOPS_INLINE double keys(double x, double a) {
    if (x < 1) return (x - 1) * (((a + 2) * x - 1) * x - 1);
    return x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
  }

  template <int kTaps>
  PYOPS_INLINE double spline_weight(int64_t input) const {
    const double left = std::floor(position_), t = position_ - left;
    const int64_t tap = input - static_cast<int64_t>(left) + kTaps / 2 - 1;
    double weights[kTaps] = {1 - t, t};
    if constexpr (kTaps > 2) bspline_weights<kTaps, 0>(axis_.order, t, 1 - t, weights);
    double weight = 0;
    for (int k = 0; k < kTaps; ++k) weight = k == tap ? weights[k] : weight;
    return weight;
  }

  // sinc(x) sinc(x / 3), with one sine: sin 3t = (3 - 4 sin^2 t) sin t.
  static PYOPS_INLINE double lanczos(double x) {
    if (x >= 3) return 0;
    constexpr double kThirdOfPi = 1.0471975511965976;
    const double angle = kThirdOfPi * x, sine = std::sin(angle);
    return (1 - 4 * sine * sine / 3) * (sine * sine) / (angle * angle);
  }

  const ResizeAxis& axis_;
  double position_ = 0, per_pixel_ = 1, fraction_ = 0;
};

// An axis in one direction: from inputs to outputs, or `backward`.
struct ResizeTable {
  ResizeAxis axis;
  bool backward = false;

  PYOPS_INLINE int64_t targets() const { return backward ? axis.input : axis.output; }
  PYOPS_INLINE int64_t sources() const { return backward ? axis.output : axis.input; }

  PYOPS_INLINE ResizeRow row(int64_t output) const { return {axis, output}; }
  PYOPS_INLINE bool is_normalized() const { return ResizeRow::is_normalized(axis); }

  // What some consecutive targets sum. Backward, that may be nothing.
  PYOPS_INLINE Span sources_of(Span targets) const {
    if (!backward) return {row(targets.begin).inputs.begin, row(targets.end - 1).inputs.end};
    return {first_output(&Span::end, targets.begin + 1), first_output(&Span::begin, targets.end)};
  }

  // A bound on that, for any `count` of them.
  PYOPS_INLINE int64_t most_sources(int64_t count = 1) const {
    if (axis.copies()) return count < sources() ? count : sources();
    const double width = 2 * ResizeRow::radius(axis), gaps = static_cast<double>(count - 1);
    const double most = (backward ? (gaps + width) / axis.step : gaps * axis.step + width) + 2;
    return most < static_cast<double>(sources()) ? static_cast<int64_t>(most) : sources();
  }

  // Whether most sources are read by no target.
  PYOPS_INLINE bool is_sparse() const { return sources() > 3 * most_sources() / 2 * targets(); }

 private:
  // The first output whose inputs have that end of their span at or past `input`.
  PYOPS_INLINE int64_t first_output(int64_t Span::* side, int64_t input) const {
    const double margin = ResizeRow::radius(axis) + 2;
    int64_t low = 0, high = axis.output;
    if (axis.step > 0)
      low = output_at(input - margin), high = output_at(input + margin + axis.step);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      row(middle).inputs.*side < input ? low = middle + 1 : high = middle;
    }
    return low;
  }

  PYOPS_INLINE int64_t output_at(double position) const {
    const double output = (position - axis.start) / axis.step;
    return output < 0 ? 0 : output < axis.output ? static_cast<int64_t>(output) : axis.output;
  }
};

// The types of a resize that does not only move its elements.
template <class Action>
void with_resized_type(DType dtype, Action&& action) {
  with_type<float, double, Half, BFloat16, std::uint8_t, std::int8_t, std::uint16_t, std::int16_t>(
      dtype, action);
}

}  // namespace pyops
