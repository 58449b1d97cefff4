// Floating sums in global memory that keep their digits, however many terms they get.
//
// An atomic addition returns the sum that it found, which tells just what it rounded away. Those
// errors have a sum of their own, which is added at the end. Doubles would do as well, but have no
// 16-byte atomics.
#pragma once

#include "cuda/accumulate/packs.cuh"

namespace pyops::cuda {

// The true sum minus the float a + b, by Knuth's two-sum, or 0 if it is not finite.
__device__ __forceinline__ float rounding_error(float a, float b) {
  const float sum = __fadd_rn(a, b), from_b = __fsub_rn(sum, a), from_a = __fsub_rn(sum, from_b);
  const float error = __fsub_rn(a, from_a) + __fsub_rn(b, from_b);
  return isfinite(error) ? error : 0;
}

// Adds packs of four that are `stride` apart, as are their `errors`.
template <int kPacks>
__device__ __forceinline__ void add_compensated(float* sums, float* errors, int64_t stride,
                                                const Pack<Pack<float, 4>, kPacks>& terms,
                                                bool hopper) {
  Pack<float, 4> lost[kPacks];
  for (int k = 0; k < kPacks; ++k) lost[k] = fetch_and_add(sums + k * stride, terms[k], hopper);
  for (int k = 0; k < kPacks; ++k) {
    for (int i = 0; i < 4; ++i) lost[k][i] = rounding_error(lost[k][i], terms[k][i]);
    atomic_add(errors + k * stride, lost[k], hopper);
  }
}

}  // namespace pyops::cuda
