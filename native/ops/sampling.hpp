// Interpolation weights and padding rules, for every backend.
//
// The lane type V is float, double, or a SIMD class, as lanes.hpp describes. float goes with 32-bit
// indices and double with 64-bit ones. A position is the same bits on every backend, so that all of
// them choose the same taps.
//
// Everything is inlined, so the parts of a Point that a kernel does not read cost nothing.
#pragma once

#include "ops/axis.hpp"
#include "ops/bspline.hpp"
#include "ops/scipy_edges.hpp"

namespace pyops {

// ---- One axis ----

// The pixels that a position reads along one axis, from left to right.
template <Mode kMode, class V>
struct Taps {
  static constexpr int kCount = taps_of(kMode);
  static constexpr int kBefore = (kCount - 1) / 2;  // taps, left of the position's own pixel
  static constexpr bool kWide = kCount > 2;         // each tap is padded, and not the position
  using Mask = decltype(V() < V());
  using Index = decltype(to_index(V()));

  Index index[kCount];  // within [-6, size + 6], and a pixel only where `inside`
  Mask inside[kCount];
  V weight[kCount];
  V slope[kCount], curvature[kCount];  // the weight's two derivatives by the coordinate
  Mask undefined;                      // the coordinate names no position; no tap is inside

  // Before padding, for a coordinate that is no displacement.
  template <class Real>
  static PYOPS_INLINE V position_of(const Axis<Real>& axis, V coordinate) {
    return unfused_product(coordinate + V(axis.before), V(axis.scale)) + V(axis.after);
  }

  // Rounds a position for `nearest` if ties go up. floor(position + 0.5) would also round up the
  // number just below 0.5.
  template <class Real>
  static PYOPS_INLINE V untied(const Axis<Real>& axis, V position) {
    if (kMode != Mode::nearest || !axis.ties_up) return position;
    const V even = rint(position);
    return select(position - even == V(0.5), even + V(1), even);
  }

  // `origin` is read only if the axis is `displaced`.
  template <class Real>
  PYOPS_INLINE void locate(const Axis<Real>& axis, V coordinate, V origin) {
    if constexpr (kMode != Mode::nearest) {
      if (axis.displaced && axis.padding == Padding::constant) {
        return locate_unpadded(axis, coordinate, origin);
      }
      if (axis.padding > Padding::wrap) return locate_within(axis, coordinate, origin);
    } else if constexpr (sizeof(Real) == 8) {
      if (axis.rounds_last) return locate_rounded(axis, coordinate, origin);
    }
    const V infinity = V(Real(INFINITY)), last = V(axis.size - 1);
    V position = axis.displaced ? Displacement<V>(coordinate).coarse_position(origin)
                                : position_of(axis, coordinate);
    if (axis.scale == 0) position = select(fabs(coordinate) == infinity, coordinate, position);
    position = untied(axis, position);
    V rate = V(axis.scale);

    if (axis.padding == Padding::constant || axis.padding == Padding::border) {
      undefined = coordinate != coordinate;
    } else {
      undefined = !(fabs(coordinate) < infinity);
      position = clip(position, V(-kFarPosition<Real>), V(kFarPosition<Real>));
      if (axis.padding == Padding::reflection) {
        // The second fold removes what the first one's quotient lost to rounding.
        position = fold(axis, fold(axis, position));
        if constexpr (!kWide) {
          const auto mirrored = (position < V(axis.mirror)) | (position > last - V(axis.mirror));
          rate = select(mirrored, -rate, rate);
          position = reflect(axis, position);
        }
      }
    }

    const bool clipped = axis.padding == Padding::border || axis.padding == Padding::reflection;
    if (clipped && !kWide) {
      rate = select((position > V(0)) & (position < last), rate, V(0));
      position = clip(position, V(0), last);
    } else if (axis.padding == Padding::constant || axis.padding == Padding::border) {
      // From here outwards, every tap is beyond the edge.
      const V low = V(-kReach - margin_of(axis)), high = last + V(kReach - margin_of(axis));
      if constexpr (kWide) rate = select((position > low) & (position < high), rate, V(0));
      position = clip(position, low, high);
    }

    V first = kMode == Mode::nearest ? rint(position) : floor(position);
    V t = position - first, u = V(1) - t;
    if (kMode != Mode::nearest && axis.displaced) {
      // The padding has kept the coarse fraction, mirrored it, or clipped it away.
      const Displacement<V> split(coordinate);
      const auto whole = t == V(0), kept = t == split.quarter();
      u = select(whole, u, select(kept, split.u, split.t));
      t = select(whole, t, select(kept, split.t, split.u));
    }
    weigh(t, u, rate, axis.order);
    first = with_margin(axis, first);
    if (axis.padding == Padding::wrap) first = wrap_roughly(axis, first);
    for (int k = 0; k < kCount; ++k) {
      V pixel = k == kBefore ? first : first + V(Real(k - kBefore));
      if (axis.padding == Padding::wrap) {
        pixel = wrap_exactly(axis, pixel);
      } else if (kWide && clipped) {
        // On an axis of two pixels, a tap can be two mirrors away.
        if (axis.padding == Padding::reflection) pixel = reflect(axis, reflect(axis, pixel));
        pixel = clip(pixel, V(0), last);
      }
      inside[k] = (pixel >= V(0)) & (pixel <= last) & !undefined;
      index[k] = to_index(pixel);
    }
  }

  // `t` and `u` are the distances from the pixels on the left and on the right, and `rate` is the
  // slope of `t` by the coordinate. `order` is the axis's.
  PYOPS_INLINE void weigh(V t, V u, V rate, int order = 0) {
    if constexpr (kMode == Mode::nearest) {
      weight[0] = V(1), slope[0] = curvature[0] = V(0);
    } else if constexpr (kMode == Mode::linear) {
      weight[0] = u, weight[1] = t;
      slope[0] = -rate, slope[1] = rate;
      curvature[0] = curvature[1] = V(0);
    } else if (kMode == Mode::quintic || order != 0) {
      bspline_weights<kCount, 0>(order, t, u, weight);
      bspline_weights<kCount, 1>(order, t, u, slope);
      bspline_weights<kCount, 2>(order, t, u, curvature);
      for (V& value : slope) value = value * rate;
      for (V& value : curvature) value = value * (rate * rate);
    } else {
      // Keys' kernel with a = -0.75, factored so that a weight is 0 only where t or u is.
      const V outer = V(-0.75) * t * u;
      weight[0] = outer * u;
      weight[1] = ((V(1) - V(1.25) * t) * t + V(1)) * u;
      weight[2] = ((V(1) - V(1.25) * u) * u + V(1)) * t;
      weight[3] = outer * t;
      slope[0] = (V(2.25) * t - V(0.75)) * u * rate;
      slope[1] = (V(3.75) * t - V(4.5)) * t * rate;
      slope[2] = (V(4.5) - V(3.75) * u) * u * rate;
      slope[3] = (V(0.75) - V(2.25) * u) * t * rate;
      curvature[0] = (V(3) - V(4.5) * t) * (rate * rate);
      curvature[1] = (V(7.5) * t - V(4.5)) * (rate * rate);
      curvature[2] = (V(7.5) * u - V(4.5)) * (rate * rate);
      curvature[3] = (V(3) - V(4.5) * u) * (rate * rate);
    }
  }

  // From a pixel as positions count it to its index.
  template <class Real>
  static PYOPS_INLINE V with_margin(const Axis<Real>& axis, V pixel) {
    return kWide ? pixel + V(axis.margin) : pixel;
  }

  // The sum of `values` over the taps inside, but exactly `whole` if all of them are.
  PYOPS_INLINE V sum_inside(const V (&values)[kCount], V whole) const {
    V sum = V(0);
    for (int k = 0; k < kCount; ++k) sum = sum + select(inside[k], values[k], V(0));
    return select(inside[0] & inside[kCount - 1], whole, sum);
  }

 private:
  static constexpr int kReach = kCount > 4 ? 4 : 3;  // further than any tap is from its position

  template <class Real>
  static PYOPS_INLINE Real margin_of(const Axis<Real>& axis) {
    return kWide ? axis.margin : 0;
  }

  // A displacement under `constant`, which moves no tap and so needs no coarse position.
  template <class Real>
  PYOPS_INLINE void locate_unpadded(const Axis<Real>& axis, V displacement, V origin) {
    const V last = V(axis.size - 1);
    const Displacement<V> split(clip(displacement, V(-kFarPosition<Real>), V(kFarPosition<Real>)));
    const V first = clip(with_margin(axis, split.whole + origin), V(-kReach), last + V(kReach));
    undefined = displacement != displacement;
    weigh(split.t, split.u, V(1), axis.order);
    for (int k = 0; k < kCount; ++k) {
      const V pixel = k == kBefore ? first : first + V(Real(k - kBefore));
      inside[k] = (pixel >= V(0)) & (pixel <= last);  // NaN has been clipped to far below
      index[k] = to_index(pixel);
    }
  }

  template <class Real>
  PYOPS_INLINE void locate_within(const Axis<Real>& axis, V coordinate, V origin) {
    const V last = V(axis.size - 1);
    const PositionWithin<V> position(axis, coordinate, axis.displaced ? origin : V(0));
    undefined = position.undefined;
    weigh(position.t, position.u, V(1), axis.order);
    for (int k = 0; k < kCount; ++k) {
      V pixel = position.whole + V(Real(k - kBefore));
      if constexpr (kWide) pixel = clip(reflect(axis, reflect(axis, pixel)), V(0), last);
      inside[k] = (pixel <= last) & position.found;
      index[k] = to_index(pixel);
    }
  }

  PYOPS_INLINE void locate_rounded(const Axis<double>& axis, V coordinate, V origin) {
    const RoundedPosition<V> position(axis, axis.displaced ? origin + coordinate : coordinate);
    undefined = position.undefined, inside[0] = position.found, index[0] = to_index(position.pixel);
    weigh(V(0), V(1), V(0));
  }

  // Moves a position by whole periods, to within half a period of the lower mirror.
  template <class Real>
  static PYOPS_INLINE V fold(const Axis<Real>& axis, V position) {
    return position - rint((position - V(axis.mirror)) * V(axis.frequency)) * V(axis.period);
  }
};

// ---- One point ----

// A tap is inside if it is so on every axis, and its weight is the product of theirs. Then
//
//   sample       = background(fill, nan)          + sum over taps inside of weight * pixel
//   d sample / d = background_slope(a, fill, nan) + sum over taps inside of slope * pixel
//
// where `slope` takes the place of axis a's weight. A tap outside must not be read, not even to be
// multiplied by 0.
//
// A tap whose weight is exactly 0 adds nothing, even if its pixel is NaN or infinite:
//
// - The same holds for `slope` in the second sum. At a whole position, the slope along x needs the
//   next pixel of the row and nothing of the next row. One that needs such a pixel is not finite.
// - Backward, such a tap adds nothing to its pixel's gradient, even if the upstream value is not
//   finite. The gradient of that point's own coordinates may then be NaN.
// - Only these weights count. A mask, a filter or an upstream value of 0 is an ordinary factor.
//
// 0 times such a value is NaN, so a kernel may use plain products, and repeat a sum with `weighted`
// only if it came out NaN. A scatter looks at the upstream value instead.
template <int kDims, Mode kMode, class V>
struct Point {
  Taps<kMode, V> axis[kDims];  // x, y, z

  PYOPS_INLINE auto undefined() const {
    auto any = axis[0].undefined;
    for (int a = 1; a < kDims; ++a) any = any | axis[a].undefined;
    return any;
  }

  // What the taps outside contribute, or `nan` for a point that is undefined.
  template <class Real>
  PYOPS_INLINE V background(Real fill, Real nan) const {
    V outside = V(0);
    if (fill != 0) outside = weighted(V(1) - inside_product(-1), V(fill));
    return select(undefined(), V(nan), outside);
  }

  // At an undefined point, it is 0 if `nan` is a number.
  template <class Real>
  PYOPS_INLINE V background_slope(int a, Real fill, Real nan) const {
    V outside = V(0);
    if (fill != 0) outside = weighted(-inside_product(a), V(fill));
    return select(undefined(), V(nan - nan), outside);
  }

 private:
  // The total weight of the taps inside, or its slope along `sloped`.
  PYOPS_INLINE V inside_product(int sloped) const {
    V product = V(1);
    for (int a = 0; a < kDims; ++a) {
      product = product * (a == sloped ? axis[a].sum_inside(axis[a].slope, V(0))
                                       : axis[a].sum_inside(axis[a].weight, V(1)));
    }
    return product;
  }
};

}  // namespace pyops
