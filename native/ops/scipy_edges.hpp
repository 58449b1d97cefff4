// The rules of scipy.ndimage that none of grid_sample's paddings has. Coordinates count pixels.
//
// Two of its modes know no position outside the outer centres, and mirror the taps about those:
//
//   strict    its `constant`: such a position reads the fill alone, with no blending
//   overlap   its `wrap`: the first and the last centre coincide, so the period is size - 1
#pragma once

#include "ops/axis.hpp"

namespace pyops {

// A position under `strict` or `overlap`. Only its whole part moves, so the fraction stays exact.
template <class V>
struct PositionWithin {
  V whole, t, u;  // as in Displacement. `whole` is a pixel even if the position is not `found`.
  decltype(V() < V()) found, undefined;

  template <class Real>
  PYOPS_INLINE PositionWithin(const Axis<Real>& axis, V displacement, V origin) {
    const V last = V(axis.size - 1), far = V(kFarPosition<Real>);
    const Displacement<V> split(clip(displacement, -far, far));
    whole = split.whole + origin, t = split.t, u = split.u;
    const auto below = whole < V(0);
    const auto above = select(t > V(0), whole + V(1), whole) > last;
    if (axis.padding == Padding::strict) {
      undefined = displacement != displacement, found = !(below | above);
    } else {
      found = fabs(displacement) < V(Real(INFINITY)), undefined = !found;
      // A whole number of periods is the last pixel from below, and the first one from above.
      const V wrapped = wrap_exactly(axis, wrap_roughly(axis, whole));
      const auto seam = below & (wrapped == V(0)) & (t == V(0));
      whole = select(seam, last, select(below | above, wrapped, whole));
      if (axis.period == 0) t = V(0), u = V(1);
    }
    whole = clip(whole, V(0), last);
  }
};

// The pixel of SciPy's order 0, under any padding. It pads a position first, and then takes
// floor(position + 0.5). Ties turn on the last bit, so these are its steps, in double as there.
template <class V>
struct RoundedPosition {
  V pixel;  // within the image even if it is not `found`
  decltype(V() < V()) found, undefined;

  PYOPS_INLINE RoundedPosition(const Axis<double>& axis, V position) {
    const V last = V(axis.size - 1), far = V(kFarPosition<double>);
    const bool repeats = axis.padding == Padding::reflection || axis.padding == Padding::wrap ||
                         axis.padding == Padding::overlap;
    undefined = repeats ? !(fabs(position) < V(INFINITY)) : position != position;
    found = !undefined;
    position = clip(position, -far, far);
    const auto outside = (position < V(0)) | (position > last);
    if (repeats && axis.period > 0) position = select(outside, folded(axis, position), position);
    pixel = floor(position + V(0.5));

    if (axis.padding == Padding::strict) found = !outside;
    if (axis.padding == Padding::constant) found = (pixel >= V(0)) & (pixel <= last);
    if (axis.padding == Padding::wrap) pixel = select(pixel > last, V(0), pixel);
    if (axis.padding == Padding::reflection) pixel = reflect(axis, pixel);
    pixel = clip(pixel, V(0), last);
  }

 private:
  // Brings a position to less than a pixel beyond the outer centres.
  static PYOPS_INLINE V folded(const Axis<double>& axis, V position) {
    const V period = V(axis.period), distance = fabs(position);
    const V rest = distance - unfused_product(trunc(distance / period), period);
    const auto below = position < V(0);
    if (axis.padding != Padding::reflection) return select(below, period - rest, rest);
    const V shift = V(2 * axis.mirror);
    return select(below, select(rest > V(axis.period / 2), period - rest, rest + shift),
                  select(rest >= V(axis.size), (period - rest) + shift, rest));
  }
};

}  // namespace pyops
