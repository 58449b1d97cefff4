// How the weights of a moving point change, and how a changing matrix moves its points, for every
// backend. V is a lane type, as in sampling.hpp.
#pragma once

#include "ops/transform.hpp"

namespace pyops {

// A number, and the rate at which it changes.
template <class V>
struct Dual {
  V value, change;

  friend PYOPS_INLINE Dual operator*(const Dual& a, const Dual& b) {
    return {a.value * b.value, a.change * b.value + a.value * b.change};
  }
};

// A tap's weight along one axis, and its slope.
template <class V>
struct Factor {
  Dual<V> weight, slope;

  // `velocity` is the coordinate's.
  static PYOPS_INLINE Factor of(V weight, V slope, V curvature, V velocity) {
    return {{weight, weighted(slope, velocity)}, {slope, weighted(curvature, velocity)}};
  }

  template <class AxisTaps>
  static PYOPS_INLINE Factor of_tap(const AxisTaps& taps, int k, V velocity) {
    return of(taps.weight[k], taps.slope[k], taps.curvature[k], velocity);
  }

  // Of all taps inside together. The fill value has the rest of the weight.
  template <class AxisTaps>
  static PYOPS_INLINE Factor of_inside(const AxisTaps& taps, V velocity) {
    return of(taps.sum_inside(taps.weight, V(1)), taps.sum_inside(taps.slope, V(0)),
              taps.sum_inside(taps.curvature, V(0)), velocity);
  }
};

// A tap's whole weight and its slopes, as the product of one factor for each axis.
template <class V>
struct TapWeight {
  Dual<V> weight{V(1), V(0)}, slope[3]{};

  PYOPS_INLINE TapWeight times(int axis, const Factor<V>& factor) const {
    TapWeight product{weight * factor.weight};
    for (int a = 0; a < 3; ++a) {
      product.slope[a] = a == axis ? weight * factor.slope : slope[a] * factor.weight;
    }
    return product;
  }

  // From the weight of all taps inside to Point's background and its slopes.
  PYOPS_INLINE TapWeight background(V fill) const {
    const auto filled = [&](V weight, V change) {
      return Dual<V>{weighted(weight, fill), weighted(change, fill)};
    };
    TapWeight outside{filled(V(1) - weight.value, -weight.change)};
    for (int a = 0; a < 3; ++a) outside.slope[a] = filled(-slope[a].value, -slope[a].change);
    return outside;
  }
};

// What a direction does to the point of one output pixel of a warp.
template <int kDims, class V>
struct Motion {
  V velocity[kDims];  // of the position, in pixels
  V dilation;         // the divisor's rate of change, relative to itself

  // `direction` has the units of the caller's matrix. `position` and `inverse` are as in
  // Geometry::pull_back, and count only if the matrix is projective.
  template <class Real>
  PYOPS_INLINE Motion(const Geometry<Real>& geometry, const Real* direction, const V (&pixel)[3],
                      const V (&position)[kDims], V inverse) {
    V own[3] = {};
    for (int b = 0; b < kDims; ++b) {
      own[b] = (pixel[b] - V(geometry.output.centre[b])) * V(geometry.output.step[b]);
    }
    const auto product = [&](int row) {
      return row_product<kDims>(direction + row * (kDims + 1), own);
    };
    dilation = geometry.projective ? product(kDims) * inverse : V(0);
    for (int a = 0; a < kDims; ++a) {
      velocity[a] = product(a) * V(geometry.input.radius[a]);
      if (!geometry.projective) continue;
      velocity[a] = velocity[a] * inverse - (position[a] - V(geometry.input.centre[a])) * dilation;
    }
  }

  // The rate at which Geometry::pull_back changes while `slopes` stay as they are. It is 0 unless
  // the matrix is projective.
  PYOPS_INLINE void pull_back_change(const Geometry<V>& geometry, const V (&slopes)[kDims],
                                     const V (&position)[kDims], V inverse,
                                     V (&by_row)[kDims + 1]) const {
    V shrunk[kDims];
    for (int a = 0; a < kDims; ++a) shrunk[a] = weighted(-dilation, slopes[a]);
    geometry.pull_back(shrunk, position, inverse, by_row);
    for (int a = 0; a < kDims; ++a) by_row[kDims] -= weighted(velocity[a] * inverse, slopes[a]);
  }
};

}  // namespace pyops
