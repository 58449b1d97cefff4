// The interpolation rule read backwards: which outputs touch an input.
//
// Segment i is the run of outputs whose first tap is input i. An input thus receives the first
// weights of its own segment, and the second weights of the one before.
#pragma once

#include <cmath>

#include "ops/resize.hpp"

namespace pyops::cuda::two_taps {

// An output's weights, for the input of its segment and for the next.
template <class Real>
struct Shares {
  int64_t segment;
  Real own, next;
};

struct Segments : ResizeAxis {
  Segments(const ResizeAxis& axis) : ResizeAxis(axis), scale(copies() ? 1 : 1 / step) {}

  template <class Real>
  __device__ __forceinline__ Shares<Real> shares(int64_t o) const {
    const ResizeTaps<Real> t = taps<Real>(o);
    const bool spills = t.index[0] != t.index[1];
    return {t.index[0], spills ? t.weight[0] : Real(1), spills ? t.weight[1] : Real(0)};
  }

  // Where segment i begins. The estimate is corrected by the rule itself, so the two always agree.
  PYOPS_INLINE int64_t begin(int64_t i) const {
    if (i <= 0 || i >= input) return i <= 0 ? 0 : output;
    if (copies()) return i;
    const double estimate = (static_cast<double>(i) - start) * scale;
    auto o = static_cast<int64_t>(fmin(fmax(estimate, 0.0), static_cast<double>(output)));
    while (o < output && taps<float>(o).index[0] < i) ++o;
    return o;
  }

  // A bound on the outputs in `count` consecutive segments.
  int64_t most_outputs(int64_t count) const {
    // The segments at the ends also hold the positions that lie outside the input.
    const double excess =
        fmax(begin(1) - scale, 0.0) + fmax(output - begin(input - 1) - scale, 0.0);
    return static_cast<int64_t>(fmin(count * scale + excess + 3, static_cast<double>(output)));
  }

  double scale;  // outputs for each input; infinite if there is one output and a step of 0
};

}  // namespace pyops::cuda::two_taps
