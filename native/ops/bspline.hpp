// The weights of the B-splines of orders 2 to 5, and their derivatives, for any lane type.
//
// Two orders share a set of taps, so an even order always gives one outer tap a weight of 0:
//
//   orders 2 and 3         0     1  x  2     3
//   orders 4 and 5   0     1     2  x  3     4     5
//                                |-t-|u|
//
// Only the outer weights are polynomials. The two inner ones follow from them, because a B-spline
// reproduces constants and ramps.
#pragma once

#include "ops/lanes.hpp"

namespace pyops {

inline constexpr int kLowestSplineOrder = 2, kHighestSplineOrder = 5;

PYOPS_INLINE constexpr int spline_taps(int order) { return order <= 3 ? 4 : 6; }

// x^kPower / kPower!, whose derivative is the one of the next lower power.
template <int kPower, class V>
PYOPS_INLINE V taylor_term(V x) {
  static_assert(kPower >= 0 && kPower <= kHighestSplineOrder);
  constexpr double kFactor = 1.0 / (kPower == 5 ? 120 : kPower == 4 ? 24 : kPower == 3 ? 6 : 2);
  if constexpr (kPower < 2) {
    return kPower ? x : V(1);
  } else {
    V product = x * V(kFactor);
    for (int power = 1; power < kPower; ++power) product = product * x;
    return product;
  }
}

// The outermost weight on one side and the next one, or a derivative of theirs by `x`. That is the
// distance from the own pixel on the other side. At a knot, the right side's piece counts.
template <int kOrder, int kDerivative, bool kRight, class V>
PYOPS_INLINE void bspline_tail(V x, V& outermost, V& next) {
  constexpr int kPower = kOrder - kDerivative;
  if constexpr (kOrder % 2) {
    outermost = taylor_term<kPower>(x);
  } else {
    x = x - V(0.5);
    outermost = select(kRight ? x >= V(0) : x > V(0), taylor_term<kPower>(x), V(0));
  }
  next = taylor_term<kPower>(x + V(1)) - V(kOrder + 1) * outermost;
}

// `t` and `u` are the distances from the pixels on the left and on the right, and derivatives are
// by `t`. `order` must have kTaps.
template <int kTaps, int kDerivative, class V>
PYOPS_INLINE void bspline_weights(int order, V t, V u, V (&weights)[kTaps]) {
  static_assert((kTaps == 4 || kTaps == 6) && kDerivative <= 2);
  V left[2], right[2];  // from the outside in
  if (order % 2) {
    bspline_tail<kTaps - 1, kDerivative, false>(u, left[0], left[1]);
    bspline_tail<kTaps - 1, kDerivative, true>(t, right[0], right[1]);
  } else {
    bspline_tail<kTaps - 2, kDerivative, false>(u, left[0], left[1]);
    bspline_tail<kTaps - 2, kDerivative, true>(t, right[0], right[1]);
  }
  if constexpr (kDerivative == 1) left[0] = -left[0], left[1] = -left[1];
  if constexpr (kDerivative > 0) t = V(kDerivative == 1 ? 1 : 0), u = -t;

  weights[0] = left[0], weights[kTaps - 1] = right[0];
  if constexpr (kTaps == 4) {
    weights[1] = u + (right[0] - V(2) * left[0]);
    weights[2] = t + (left[0] - V(2) * right[0]);
  } else {
    weights[1] = left[1], weights[4] = right[1];
    weights[2] = u + ((V(2) * right[0] + right[1]) - (V(3) * left[0] + V(2) * left[1]));
    weights[3] = t + ((V(2) * left[0] + left[1]) - (V(3) * right[0] + V(2) * right[1]));
  }
}

}  // namespace pyops
