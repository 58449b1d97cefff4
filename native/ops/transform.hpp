// From a warp's matrices to positions, and from the positions' gradient back, for every backend.
//
// Positions are worked out in double, in one order and with no fused products, so that backends
// choose the same taps. Each is then split into a whole pixel and a displacement, both of which a
// float holds to well under 1e-6 of a pixel, wherever in the image they are.
#pragma once

#include <array>

#include "ops/warp.hpp"

namespace pyops {

inline constexpr int kMostEntries = 16;  // of a matrix

// The coordinates in which a matrix sees an image: pixel = centre + radius * coordinate.
template <class Real>
struct Units {
  Real centre[3], radius[3];
  Real step[3];  // 1 / radius. Where corners are aligned, a lone pixel has the coordinate 0.

  Units(const Warper& call, const std::array<int64_t, 3>& size) {
    for (int a = 0; a < 3; ++a) {
      centre[a] = call.normalized ? Real(size[a] - 1) / 2 : 0;
      radius[a] = call.normalized ? Real(size[a] - call.align_corners) / 2 : 1;
      step[a] = radius[a] == 0 ? 0 : 1 / radius[a];
    }
  }

  PYOPS_INLINE Real coordinate(int a, Real pixel) const { return (pixel - centre[a]) * step[a]; }
};

template <class Real>
struct Geometry {
  int dims;
  bool projective, normalized;
  Units<Real> input, output;

  explicit Geometry(const Warper& call)
      : dims(call.dims),
        projective(call.projective),
        normalized(call.normalized),
        input(call, {call.length(0), call.length(1), call.length(2)}),
        output(call, std::to_array(call.size)) {}

  // Makes a matrix take pixels to pixels. Its divisor keeps its value at every point. The identity,
  // flips and quarter turns come out exact.
  template <class Number>
  PYOPS_INLINE void to_pixels(Number* matrix) const {
    to_pixels(matrix, dims, projective);
  }

  // The same, for a caller that has these two as constants.
  template <class Number>
  PYOPS_INLINE void to_pixels(Number* matrix, int dims, bool projective) const {
    if (!normalized) return;
    const auto times = [](Number a, Real b) { return unfused_product(a, Number(b)); };
    for (int r = 0; r < dims + projective; ++r) {
      Number* row = matrix + r * (dims + 1);
      const Real radius = r < dims ? input.radius[r] : 1;
      row[dims] = times(row[dims], radius);
      for (int b = 0; b < dims; ++b) {
        row[b] = output.radius[b] == 0 ? times(row[b], 0)
                                       : times(row[b], radius) / Number(output.radius[b]);
        row[dims] = row[dims] - times(row[b], output.centre[b]);
      }
    }
    for (int a = 0; a < dims; ++a) {
      for (int b = projective ? 0 : dims; b <= dims; ++b) {
        const Number divisor = projective ? matrix[dims * (dims + 1) + b] : Number(1);
        matrix[a * (dims + 1) + b] = matrix[a * (dims + 1) + b] + times(divisor, input.centre[a]);
      }
    }
  }

  // A point adds by_row[r] times its coordinate b in the output to the gradient of entry (r, b),
  // and by_row[r] to that of the row's last entry. `slopes` is the gradient of its `position`, and
  // `inverse` that of its divisor, or 0 if the divisor is.
  template <int kDims>
  PYOPS_INLINE void pull_back(const Real (&slopes)[kDims], const Real (&position)[kDims],
                              Real inverse, Real (&by_row)[kDims + 1]) const {
    by_row[kDims] = 0;
    for (int a = 0; a < kDims; ++a) {
      by_row[a] = slopes[a] * input.radius[a];
      if (!projective) continue;
      by_row[a] = weighted(by_row[a], inverse);
      by_row[kDims] -= weighted(slopes[a], (position[a] - input.centre[a]) * inverse);
    }
  }
};

// A row of a matrix in pixels, times an output pixel. With fewer than kDims axes, it is the sum so
// far.
template <int kDims, int kAxes = kDims, class V, class Number>
PYOPS_INLINE V row_product(const Number* row, const V (&pixel)[3]) {
  V sum = V(row[kDims]);
  for (int b = 0; b < kAxes; ++b) sum = sum + unfused_product(V(row[b]), pixel[b]);
  return sum;
}

// The same in SciPy's order, with x last. The last bit decides whether a point on an edge is
// inside.
template <int kDims, class V, class Number>
PYOPS_INLINE V scipy_row_product(const Number* row, const V (&pixel)[3]) {
  V sum = V(row[kDims]);
  for (int b = kDims - 1; b >= 0; --b) sum = sum + unfused_product(V(row[b]), pixel[b]);
  return sum;
}

// A divisor of 0 gives a position that is far away, on the numerator's side.
template <class V>
PYOPS_INLINE V projected(V numerator, V divisor) {
  const V far = V(kFarPosition<double>);
  const V side = select(numerator < V(0), -far, select(numerator >= V(0), far, numerator));
  return select(divisor == V(0), side, numerator / divisor);
}

// For coordinates of the type Real. V has double lanes.
template <class Real, class V>
struct SplitPosition {
  V whole, rest;  // `rest` is finite if the position is

  explicit PYOPS_INLINE SplitPosition(V position) {
    const V near = clip(position, V(-kFarPosition<Real>), V(kFarPosition<Real>));
    whole = rint(near);
    rest = select(fabs(position) < V(INFINITY), near - whole, position);
  }
};

}  // namespace pyops
