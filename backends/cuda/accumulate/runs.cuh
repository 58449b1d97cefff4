// Neighbouring lanes whose points fall on the same pixel in nearest sampling.
//
// Atomics on one address wait for each other. Where a grid magnifies its input, or has too few
// digits to tell pixels apart, such a run of lanes therefore sums its terms and adds them once.
#pragma once

#include <functional>

#include "cuda/runtime/launch.cuh"

namespace pyops::cuda {

// The whole warp calls every function.
class Runs {
 public:
  // `pixel` is null for a point that has none.
  __device__ __forceinline__ explicit Runs(const void* pixel) {
    const int lane = threadIdx.x % kWarp;
    const auto own = reinterpret_cast<std::uintptr_t>(pixel);
    const bool starts = (__shfl_up_sync(kAllLanes, own, 1) != own) | (lane == 0) | !pixel;
    const unsigned ends = __ballot_sync(kAllLanes, starts) >> 1 | 1u << (kWarp - 1);
    leads = starts & (pixel != nullptr);
    rest_ = __ffs(ends >> lane) - 1, longest_rest_ = warp_max(rest_);
  }

  // Leaves the totals of a run with the lane that leads it.
  template <class T, int kCount, class Combine = std::plus<>>
  __device__ __forceinline__ void gather(T (&terms)[kCount], const Combine& combine = {}) const {
#pragma unroll 1
    for (int step = 1; step <= longest_rest_; step *= 2) {
      for (T& term : terms) {
        const T later = __shfl_down_sync(kAllLanes, term, step);
        if (step <= rest_) term = combine(term, later);
      }
    }
  }

  // The lanes of the longest run.
  __device__ __forceinline__ int longest() const { return longest_rest_ + 1; }

  bool leads;

 private:
  int rest_, longest_rest_;  // the lanes of a run that follow this one
};

}  // namespace pyops::cuda
