// resize, and the upsample functions that are its two-tap case, as backends receive them.
// resize_table.hpp gives the weights.
#pragma once

#include "runtime/image.hpp"

namespace pyops {

enum class Filter : std::uint8_t {
  linear,
  cubic,
  lanczos,
  area,
  nearest,
  nearest_exact,
  rounded,  // the input nearest to the position, or to the right of a tie
  spline    // the B-spline of `order` 1 to 5, whose coefficients the inputs are
};

// output = weight[0] * input[index[0]] + weight[1] * input[index[1]]
template <class Real>
struct ResizeTaps {
  int64_t index[2];  // neither decreases from one output to the next; they differ by 0 or 1
  Real weight[2];
};

struct ResizeAxis {
  int64_t input = 1, output = 1;
  double step = 1, start = 0;  // output o lies at input position start + o * step
  Filter filter = Filter::linear;
  bool antialias = false;
  std::uint8_t order = 0;
  double lead = 0;  // `rounded` adds this to o before the product, which decides ties as in SciPy

  PYOPS_INLINE bool copies() const { return input == output && step == 1 && start == 0; }
  PYOPS_INLINE bool is_nearest() const {
    return filter == Filter::nearest || filter == Filter::nearest_exact ||
           filter == Filter::rounded;
  }
  PYOPS_INLINE bool has_two_taps() const { return filter == Filter::linear && !antialias; }

  // For an axis that has two taps.
  //
  // Positions are always worked out in double. An output that lies on an input, or beyond an edge,
  // reads that input as two halves. So no weight is 0, and a NaN or an infinity reaches only the
  // outputs that need it.
  template <class Real>
  PYOPS_INLINE ResizeTaps<Real> taps(int64_t o) const {
    if (copies()) return {{o, o}, {Real(0.5), Real(0.5)}};
    const double unclipped = start + static_cast<double>(o) * step;
    const double position = unclipped > 0 ? unclipped : 0;
    // A whole position can be off by a few roundings: 49 * (1 / 49.0) is below 1.
    const double rounding = 0x1p-50 * (position + 1);
    const int64_t left = static_cast<int64_t>(position + rounding);
    if (left >= input - 1) return {{input - 1, input - 1}, {Real(0.5), Real(0.5)}};
    const double t = position - static_cast<double>(left);
    if (t <= rounding) return {{left, left}, {Real(0.5), Real(0.5)}};
    return {{left, left + 1}, {static_cast<Real>(1 - t), static_cast<Real>(t)}};
  }
};

// At least one axis is not copied. Both images have one dtype: floating, an 8- or 16-bit integer,
// or any at all if the resize only `moves`.
struct Resize {
  ResizeAxis axis[3];
  Image input;   // linear
  Image output;  // channels-last if the input is, unless it has one pixel

  // Whether each output is a copy of one input.
  bool moves() const {
    const auto moves = [](const ResizeAxis& a) { return a.copies() || a.is_nearest(); };
    return moves(axis[0]) && moves(axis[1]) && moves(axis[2]);
  }
};

// Both images have one floating dtype.
struct ResizeBackward {
  ResizeAxis axis[3];
  Image grad_output;  // linear
  Image grad_input;   // channels-last if grad_output is, unless it has one pixel
};

}  // namespace pyops
