// One point of deformable attention, for every backend. V is a lane type of sampling.hpp.
#pragma once

#include "ops/sampling.hpp"

namespace pyops {

// The taps are numbered   0 1   and a discrete point lies on tap 0, which alone counts.
//                         2 3
template <class V>
class AttentionPoint {
  using Pair = Taps<Mode::linear, V>;

 public:
  static constexpr int kTaps = 4;
  using Mask = typename Pair::Mask;
  using Index = typename Pair::Index;

  struct Gradients {
    V x, y, weight;
  };

  // `width` and `height` are the level's.
  template <class Real>
  PYOPS_INLINE AttentionPoint(Real width, Real height, bool discrete, V x, V y)
      : width_(to_index(width)) {
    point_.axis[0] = locate(width, discrete, x);
    point_.axis[1] = locate(height, discrete, y);
  }

  PYOPS_INLINE Index column(int tap) const { return point_.axis[0].index[tap % 2]; }
  PYOPS_INLINE Index line(int tap) const { return point_.axis[1].index[tap / 2]; }
  // Within the level. It is a pixel only where `inside`.
  PYOPS_INLINE Index pixel(int tap) const { return line(tap) * width_ + column(tap); }

  PYOPS_INLINE Mask inside(int tap) const {
    return point_.axis[0].inside[tap % 2] & point_.axis[1].inside[tap / 2];
  }

  // Whether the tap adds to the sample, and so to its pixel's gradient.
  PYOPS_INLINE Mask counts(int tap) const { return inside(tap) & (share(tap) != V(0)); }

  // What multiplies the tap's pixel. If the tap does not count, it must multiply 0 instead, since
  // it is NaN for an undefined point.
  PYOPS_INLINE V factor(int tap, V weight) const {
    return share(tap) * select(point_.undefined(), V(NAN), weight);
  }

  // `products` are those of the row's upstream gradient with each tap inside.
  PYOPS_INLINE Gradients pull_back(const V (&products)[kTaps], V weight) const {
    const auto& [x, y] = point_.axis;
    const V start = select(point_.undefined(), V(NAN), V(0));
    Gradients sum{start, start, start};
    for (int tap = 0; tap < kTaps; ++tap) {
      const V product = select(inside(tap), products[tap], V(0));
      sum.x = sum.x + weighted(x.slope[tap % 2] * y.weight[tap / 2], product);
      sum.y = sum.y + weighted(x.weight[tap % 2] * y.slope[tap / 2], product);
      sum.weight = sum.weight + weighted(share(tap), product);
    }
    return {sum.x * weight, sum.y * weight, sum.weight};
  }

 private:
  template <class Real>
  static PYOPS_INLINE Pair locate(Real size, bool discrete, V location) {
    V position = unfused_product(location, V(size)) + V(discrete ? Real(0.5) : Real(-0.5));
    if (discrete) {
      position = select(position != position, position, floor(clip(position, V(0), V(size - 1))));
    }
    Pair taps;
    taps.locate(Axis<Real>{.size = size, .scale = 1, .padding = Padding::constant}, position, V(0));
    taps.weigh(taps.weight[1], taps.weight[0], V(size));  // Slopes are by the location.
    return taps;
  }

  PYOPS_INLINE V share(int tap) const {
    return point_.axis[0].weight[tap % 2] * point_.axis[1].weight[tap / 2];
  }

  Point<2, Mode::linear, V> point_;
  Index width_;
};

}  // namespace pyops
