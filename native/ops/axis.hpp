// The rules by which coordinates become positions along one axis of an image.
#pragma once

#include "ops/lanes.hpp"
#include "pyops.h"

namespace pyops {

// How many taps a position has. `cubic` is Keys' kernel or a B-spline of order 2 or 3, and
// `quintic` a B-spline of order 4 or 5.
enum class Mode {
  linear = PYOPS_MODE_LINEAR,
  nearest = PYOPS_MODE_NEAREST,
  cubic = PYOPS_MODE_CUBIC,
  quintic
};
// `zeros` is `constant` with a fill of 0. The last two are those of scipy_edges.hpp.
enum class Padding { constant, border, reflection, wrap, strict, overlap };
// A displacement, such as a convolution's offset, counts pixels from an origin on a whole pixel.
enum class Coords { normalized, pixel, displacement };

PYOPS_INLINE constexpr int taps_of(Mode mode) {
  return mode == Mode::nearest ? 1 : mode == Mode::linear ? 2 : mode == Mode::cubic ? 4 : 6;
}

// The longest axis for which float positions keep the index arithmetic exact.
inline constexpr int64_t kLongestFloatAxis = 1 << 21;

// Beyond this many pixels, a Real has no fraction.
template <class Real>
inline constexpr Real kFarPosition = sizeof(Real) == 4 ? 0x1p24 : 0x1p52;

template <class Real>
struct Axis {
  Real size;                  // with the margins
  Real before, scale, after;  // position = (coordinate + before) * scale + after
  Real mirror;                // the lower mirror of `reflection`: 0 or -0.5
  Real period, frequency;     // of a padding that repeats, and its inverse
  // A spline's coefficients may go on for this many pixels beyond each edge, under `constant` and
  // `border`. Positions do not count them, and indices do.
  Real margin;
  Padding padding;
  bool displaced;  // coordinates are displacements
  // `nearest` rounds halves up and then pads. Otherwise it pads and then rounds halves to even.
  bool ties_up;
  bool rounds_last;   // under `nearest`, and in double alone: as scipy_edges.hpp describes
  std::int8_t order;  // of a B-spline, or 0
};

// `length` is without the margins. The defaults describe a convolution's offsets.
template <class Real>
PYOPS_INLINE Axis<Real> make_axis(int64_t length, Padding padding = Padding::constant,
                                  Coords coords = Coords::displacement, bool align_corners = false,
                                  int margin = 0) {
  const bool normalized = coords == Coords::normalized;
  const Real size = static_cast<Real>(length), span = align_corners ? size - 1 : size;
  const Real mirror = align_corners ? Real(0) : Real(-0.5);
  const Real period = padding == Padding::wrap      ? size
                      : padding == Padding::overlap ? size - 1
                                                    : 2 * span;
  return {.size = size + Real(2 * margin),
          .before = Real(normalized ? 1 : 0),
          .scale = normalized ? span / 2 : 1,
          .after = normalized ? mirror : 0,
          .mirror = mirror,
          .period = period,
          .frequency = period > 0 ? 1 / period : 0,
          .margin = Real(margin),
          .padding = padding,
          .displaced = coords == Coords::displacement};
}

// Reflects a position that is below the lower mirror, and then one that is above the upper mirror.
template <class Real, class V>
PYOPS_INLINE V reflect(const Axis<Real>& axis, V position) {
  const Real low = axis.mirror, high = axis.size - 1 - low;
  position = select(position < V(low), V(2 * low) - position, position);
  return select(position > V(high), V(2 * high) - position, position);
}

// The two steps that bring a whole pixel into the first period. The first leaves it within a few
// periods, where the second one's quotient is exact.
template <class Real, class V>
PYOPS_INLINE V wrap_roughly(const Axis<Real>& axis, V pixel) {
  return pixel - trunc(pixel * V(axis.frequency)) * V(axis.period);
}
template <class Real, class V>
PYOPS_INLINE V wrap_exactly(const Axis<Real>& axis, V pixel) {
  return pixel - floor((pixel + V(0.5)) * V(axis.frequency)) * V(axis.period);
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

}  // namespace pyops
