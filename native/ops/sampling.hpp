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
// A displacement is in pixels from an origin, which is a whole pixel. A convolution's offset is
// one.
enum class Coords { normalized, pixel, displacement };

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

// One term of a sum over taps, where a weight of 0 adds nothing. See Point for when to use it.
template <class V>
PYOPS_INLINE V weighted(V weight, V value) {
  return select(weight != V(0), weight * value, V(0));
}

// ---- One axis ----

template <class Real>
struct Axis {
  Real size;
  Real before, scale, after;  // position = (coordinate + before) * scale + after
  Real mirror;                // the lower mirror of `reflection`: 0 or -0.5
  Real period, frequency;     // of `reflection` or `wrap`, and its inverse
  Padding padding;
  bool displaced;  // coordinates are displacements
  bool ties_up;    // under `nearest`, a half goes up before any padding, and not to even after it
};

// The defaults describe a convolution's offsets.
template <class Real>
PYOPS_INLINE Axis<Real> make_axis(int64_t length, Padding padding = Padding::constant,
                                  Coords coords = Coords::displacement, bool align_corners = false,
                                  bool ties_up = false) {
  const bool normalized = coords == Coords::normalized;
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
          padding,
          coords == Coords::displacement,
          ties_up};
}

// A displacement in whole pixels and a fraction. Adding the origin to `whole` alone is exact, where
// adding it to the displacement would round the fraction away: floats near 4096 are 5e-4 apart.
template <class V>
struct Displacement {
  V whole;  // the floor
  // The distances from the pixels on the left and on the right. Each is rounded on its own, so that
  // -1e-10 has a `u` of 1e-10 although its `t` is 1. They are finite if the displacement is.
  V t, u;

  explicit PYOPS_INLINE Displacement(V displacement)
      : whole(floor(displacement)), t(displacement - whole), u((whole + V(1)) - displacement) {}

  // The fraction as 0, 1/4, 1/2 or 3/4, on the same side of every whole and half pixel as `t`.
  PYOPS_INLINE V quarter() const {
    return select(t > V(0), select(t < u, V(0.25), select(u < t, V(0.75), V(0.5))), V(0));
  }

  // A position that needs no rounding, and that is floored, rounded to even, clipped and mirrored
  // to the same pixel as the true one.
  PYOPS_INLINE V coarse_position(V origin) const { return (whole + origin) + quarter(); }
};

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

  // Before padding, for a coordinate that is no displacement.
  template <class Real>
  static PYOPS_INLINE V position_of(const Axis<Real>& axis, V coordinate) {
    return unfused_product(coordinate + V(axis.before), V(axis.scale)) + V(axis.after);
  }

  // Before padding. Adding a half instead would round the number just below 0.5 up too.
  template <class Real>
  static PYOPS_INLINE V untied(const Axis<Real>& axis, V position) {
    if (kMode != Mode::nearest || !axis.ties_up) return position;
    const V even = rint(position);
    return select(position - even == V(0.5), even + V(1), even);
  }

  // `origin` is read only if the axis is `displaced`.
  template <class Real>
  PYOPS_INLINE void locate(const Axis<Real>& axis, V coordinate, V origin) {
    if (kMode != Mode::nearest && axis.displaced && axis.padding == Padding::constant) {
      return locate_unpadded(axis, coordinate, origin);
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
      position = clip(position, V(-far<Real>()), V(far<Real>()));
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
    V t = position - first, u = V(1) - t;
    if (kMode != Mode::nearest && axis.displaced) {
      // The padding has kept the coarse fraction, mirrored it, or clipped it away.
      const Displacement<V> split(coordinate);
      const auto whole = t == V(0), kept = t == split.quarter();
      u = select(whole, u, select(kept, split.u, split.t));
      t = select(whole, t, select(kept, split.t, split.u));
    }
    weigh(t, u, rate);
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

  // `t` and `u` are the distances from the pixels on the left and on the right, and `rate` is the
  // slope of `t` by the coordinate. Each weight has one of them as a factor, and is 0 only with it.
  PYOPS_INLINE void weigh(V t, V u, V rate) {
    if constexpr (kMode == Mode::nearest) {
      weight[0] = V(1), slope[0] = V(0);
    } else if constexpr (kMode == Mode::linear) {
      weight[0] = u, weight[1] = t;
      slope[0] = -rate, slope[1] = rate;
    } else {  // Keys' kernel with a = -0.75
      const V outer = V(-0.75) * t * u;
      weight[0] = outer * u;
      weight[1] = ((V(1) - V(1.25) * t) * t + V(1)) * u;
      weight[2] = ((V(1) - V(1.25) * u) * u + V(1)) * t;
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
  // From here on, every number is whole.
  template <class Real>
  static PYOPS_INLINE constexpr Real far() {
    return sizeof(Real) == 4 ? Real(0x1p24) : Real(0x1p52);
  }

  // A displacement under `constant`, which moves no tap and so needs no coarse position.
  template <class Real>
  PYOPS_INLINE void locate_unpadded(const Axis<Real>& axis, V displacement, V origin) {
    const V last = V(axis.size - 1);
    const Displacement<V> split(clip(displacement, V(-far<Real>()), V(far<Real>())));
    const V first = clip(split.whole + origin, V(-3), last + V(3));
    undefined = displacement != displacement;
    weigh(split.t, split.u, V(1));
    for (int k = 0; k < kCount; ++k) {
      const int step = k - (kMode == Mode::cubic);
      const V pixel = step == 0 ? first : first + V(Real(step));
      inside[k] = (pixel >= V(0)) & (pixel <= last);  // NaN has been clipped to far below
      index[k] = to_index(pixel);
    }
  }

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

  template <class Real>
  PYOPS_INLINE V background_slope(int a, Real fill) const {
    V outside = V(0);
    if (fill != 0) outside = weighted(-inside_product(a), V(fill));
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
};

}  // namespace pyops
