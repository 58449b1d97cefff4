// Interpolation weights and padding rules, for every backend.
//
// The lane type V is float, double, or a SIMD class that has the operators and the functions of
// "Scalar lanes" below. float goes with 32-bit indices and double with 64-bit ones. A position is
// the same bits on every backend, so that all of them choose the same taps.
//
// Everything is inlined, so the parts of a Point that a kernel does not read cost nothing.
#pragma once

#include <cmath>
#include <limits>

#include "pyops.h"
#include "runtime/portable.hpp"

namespace pyops {

enum class Mode {
  linear = PYOPS_MODE_LINEAR,
  nearest = PYOPS_MODE_NEAREST,
  cubic = PYOPS_MODE_CUBIC
};
// `zeros` is `constant` with a fill of 0.
enum class Padding { constant, border, reflection, wrap };

PYOPS_INLINE constexpr int taps_of(Mode mode) {
  return mode == Mode::nearest ? 1 : mode == Mode::linear ? 2 : 4;
}

// The longest axis for which float positions keep this file's index arithmetic exact.
inline constexpr int64_t kLongestFloatAxis = 1 << 21;

// ---- Scalar lanes ----

template <class T>
PYOPS_INLINE T select(bool mask, T yes, T no) {
  return mask ? yes : no;
}
PYOPS_INLINE int32_t to_index(float whole) { return static_cast<int32_t>(whole); }
PYOPS_INLINE int64_t to_index(double whole) { return static_cast<int64_t>(whole); }

// A NaN becomes `low`.
template <class T>
  requires std::is_floating_point_v<T>
PYOPS_INLINE T clip(T value, T low, T high) {
#ifdef __CUDA_ARCH__
  return fmin(fmax(value, low), high);
#else
  const T raised = value > low ? value : low;
  return raised < high ? raised : high;
#endif
}

// A product that is never fused into a following sum. Host code is built without contraction.
template <class T>
PYOPS_INLINE T unfused_product(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>)
    return __fmul_rn(a, b);
  else if constexpr (std::is_same_v<T, double>)
    return __dmul_rn(a, b);
  else
#endif
    return a * b;
}

using std::fabs;
using std::floor;
using std::rint;
using std::trunc;

// ---- One axis ----

template <class Real>
struct Axis {
  Real size;
  Real before, scale, after;  // position = (coordinate + before) * scale + after
  Real mirror;                // the lower mirror of `reflection`: 0 or -0.5
  Real period, frequency;     // of `reflection` or `wrap`, and its inverse
  Padding padding;
};

// The defaults describe pixel coordinates with nothing outside.
template <class Real>
PYOPS_INLINE Axis<Real> make_axis(int64_t length, Padding padding = Padding::constant,
                                  bool normalized = false, bool align_corners = false) {
  const Real size = static_cast<Real>(length), span = align_corners ? size - 1 : size;
  const Real mirror = align_corners ? Real(0) : Real(-0.5);
  const Real period = padding == Padding::wrap ? size : 2 * span;
  return {size,
          Real(normalized ? 1 : 0),
          normalized ? span / 2 : 1,
          normalized ? mirror : 0,
          mirror,
          period,
          period > 0 ? 1 / period : 0,
          padding};
}

// The pixels that a position reads along one axis, from left to right.
template <Mode kMode, class V>
struct Taps {
  static constexpr int kCount = taps_of(kMode);
  using Mask = decltype(V() < V());
  using Index = decltype(to_index(V()));

  Index index[kCount];  // within [-4, size + 4], and a pixel only where `inside`
  Mask inside[kCount];
  V weight[kCount];
  V slope[kCount];  // of the weight, by the coordinate
  Mask undefined;   // the coordinate names no position; no tap is inside

  // Before padding. `origin` is a whole number of pixels that is added to it.
  template <class Real>
  static PYOPS_INLINE V position_of(const Axis<Real>& axis, V coordinate, V origin) {
    return unfused_product(coordinate + V(axis.before), V(axis.scale)) + (origin + V(axis.after));
  }

  template <class Real>
  PYOPS_INLINE void locate(const Axis<Real>& axis, V coordinate, V origin) {
    const V infinity = V(Real(INFINITY)), last = V(axis.size - 1);
    V position = position_of(axis, coordinate, origin);
    if (axis.scale == 0) position = select(fabs(coordinate) == infinity, coordinate, position);
    V rate = V(axis.scale);

    if (axis.padding == Padding::constant || axis.padding == Padding::border) {
      undefined = coordinate != coordinate;
    } else {
      undefined = !(fabs(coordinate) < infinity);
      const V far = V(sizeof(Real) == 4 ? Real(0x1p24) : Real(0x1p52));
      position = clip(position, -far, far);
      if (axis.padding == Padding::reflection) {
        // The second fold removes what the first one's quotient lost to rounding.
        position = fold(axis, fold(axis, position));
        if constexpr (kMode != Mode::cubic) {
          const auto mirrored = (position < V(axis.mirror)) | (position > last - V(axis.mirror));
          rate = select(mirrored, -rate, rate);
          position = reflect(axis, position);
        }
      }
    }

    const bool clipped = axis.padding == Padding::border || axis.padding == Padding::reflection;
    if (clipped && kMode != Mode::cubic) {
      rate = select((position > V(0)) & (position < last), rate, V(0));
      position = clip(position, V(0), last);
    } else if (axis.padding == Padding::constant || axis.padding == Padding::border) {
      // From here outwards, every tap is beyond the edge.
      const V low = V(-3), high = last + V(3);
      if constexpr (kMode == Mode::cubic) {
        rate = select((position > low) & (position < high), rate, V(0));
      }
      position = clip(position, low, high);
    }

    V first = kMode == Mode::nearest ? rint(position) : floor(position);
    weigh(position - first, rate);
    if (axis.padding == Padding::wrap) {
      first = first - trunc(first * V(axis.frequency)) * V(axis.period);
    }
    for (int k = 0; k < kCount; ++k) {
      V pixel = k == (kMode == Mode::cubic) ? first : first + V(Real(k - (kMode == Mode::cubic)));
      if (axis.padding == Padding::wrap) {
        pixel = pixel - floor((pixel + V(0.5)) * V(axis.frequency)) * V(axis.period);
      } else if (kMode == Mode::cubic && clipped) {
        // On an axis of two pixels, a tap can be two mirrors away.
        if (axis.padding == Padding::reflection) pixel = reflect(axis, reflect(axis, pixel));
        pixel = clip(pixel, V(0), last);
      }
      inside[k] = (pixel >= V(0)) & (pixel <= last) & !undefined;
      index[k] = to_index(pixel);
    }
  }

  // `t` is the distance from the pixel on the left, and `rate` its slope by the coordinate.
  PYOPS_INLINE void weigh(V t, V rate) {
    const V u = V(1) - t;
    if constexpr (kMode == Mode::nearest) {
      weight[0] = V(1), slope[0] = V(0);
    } else if constexpr (kMode == Mode::linear) {
      weight[0] = u, weight[1] = t;
      slope[0] = -rate, slope[1] = rate;
    } else {  // Keys' kernel with a = -0.75
      const V outer = V(-0.75) * t * u;
      weight[0] = outer * u;
      weight[1] = (V(1.25) * t - V(2.25)) * t * t + V(1);
      weight[2] = (V(1.25) * u - V(2.25)) * u * u + V(1);
      weight[3] = outer * t;
      slope[0] = (V(2.25) * t - V(0.75)) * u * rate;
      slope[1] = (V(3.75) * t - V(4.5)) * t * rate;
      slope[2] = (V(4.5) - V(3.75) * u) * u * rate;
      slope[3] = (V(0.75) - V(2.25) * u) * t * rate;
    }
  }

  // The sum of `values` over the taps inside, but exactly `whole` if all of them are.
  PYOPS_INLINE V sum_inside(const V (&values)[kCount], V whole) const {
    V sum = V(0);
    for (int k = 0; k < kCount; ++k) sum = sum + select(inside[k], values[k], V(0));
    return select(inside[0] & inside[kCount - 1], whole, sum);
  }

 private:
  // Moves a position by whole periods, to within half a period of the lower mirror.
  template <class Real>
  static PYOPS_INLINE V fold(const Axis<Real>& axis, V position) {
    return position - rint((position - V(axis.mirror)) * V(axis.frequency)) * V(axis.period);
  }

  template <class Real>
  static PYOPS_INLINE V reflect(const Axis<Real>& axis, V position) {
    const Real low = axis.mirror, high = axis.size - 1 - low;
    position = select(position < V(low), V(2 * low) - position, position);
    return select(position > V(high), V(2 * high) - position, position);
  }
};

// ---- One point ----

// A tap is inside if it is so on every axis, and its weight is the product of theirs. Then
//
//   sample       = background(fill, nan)     + sum over taps inside of weight * pixel
//   d sample / d = background_slope(a, fill) + sum over taps inside of slope * pixel
//
// where `slope` takes the place of axis a's weight. A tap outside must not be read, not even to be
// multiplied by 0.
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
    if (fill != 0) outside = weighted(fill, V(1) - inside_product(-1));
    return select(undefined(), V(nan), outside);
  }

  template <class Real>
  PYOPS_INLINE V background_slope(int a, Real fill) const {
    V outside = V(0);
    if (fill != 0) outside = weighted(fill, -inside_product(a));
    return select(undefined(), V(Real(NAN)), outside);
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

  // A NaN or infinite fill stays out of the points that give it no weight.
  template <class Real>
  static PYOPS_INLINE V weighted(Real fill, V weight) {
    return select(weight != V(0), V(fill) * weight, V(0));
  }
};

}  // namespace pyops
