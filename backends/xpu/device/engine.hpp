// The matrix engine, which multiplies integers.
//
// An operand v becomes round-half-even(v * levels / max). Products are summed in float64 for int31
// and in int64 otherwise, and scaled by max_a * max_b / levels^2. A non-finite operand becomes 0,
// and every result that it enters is NaN.
#pragma once

#include "xpu/device/card.hpp"

namespace pyops::xpu {

// A matrix seen as `lanes` vectors along the axis that is summed over.
struct Operand {
  Global<float> data;
  int64_t lanes, lane_stride, depth_stride;
  Global<float> max;  // its largest finite magnitude, or that of each lane
  bool max_per_lane = false;
};

// result[i, j] = sum over depth of a[i, :] * b[j, :], plus bias[i] if there is one.
struct Product {
  Operand a, b;
  int64_t depth;
  Global<float> result;
  int64_t a_stride, b_stride;  // of the result
  bool accumulate = false;     // add to the result rather than overwrite it
  Global<float> bias = {};
  // Optional, and laid out as the result: what earlier additions rounded away. It joins this one.
  Global<float> rests = {};
};

void multiply(Launch& launch, const Product& product);

}  // namespace pyops::xpu
