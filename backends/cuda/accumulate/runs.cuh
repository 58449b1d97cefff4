// Neighbouring lanes whose terms fall on the same pixel, as in nearest sampling.
//
// Atomics on one address wait for each other. Where a grid magnifies its input, or has too few
// digits to tell pixels apart, such a run of lanes therefore sums its terms and adds them once.
#pragma once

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
  template <class T, int kCount>
  __device__ __forceinline__ void gather(T (&terms)[kCount]) const {
    gather(terms, [](T a, T b) { return a + b; });
  }

  // The same with another operation than the sum.
  template <class T, int kCount, class Combine>
  __device__ __forceinline__ void gather(T (&terms)[kCount], const Combine& combine) const {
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

// The same for the warps of a block that each fall on one pixel as a whole. Fewer additions keep
// more of a long sum's digits. The whole block calls every function.
template <int kThreads>
class Piles {
  static constexpr int kWarps = kThreads / kWarp;

 public:
  // `pixel` is null for a warp that has several.
  __device__ __forceinline__ void find(const void* pixel) {
    __shared__ const void* pixels[kWarps];
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) pixels[threadIdx.x / kWarp] = pixel;
    any = __syncthreads_or(pixel != nullptr);
    if (any) sharers_ = __ballot_sync(kAllLanes, pixel && lane < kWarps && pixels[lane] == pixel);
  }

  __device__ __forceinline__ bool leads() const {
    return (sharers_ & ((1u << threadIdx.x / kWarp) - 1)) == 0;
  }

  // Sums the terms of lane 0 over the warps of a pile, and leaves the totals with each such lane.
  template <int kCount>
  __device__ __forceinline__ void gather(float (&terms)[kCount]) const {
    if (!any) return;
    __shared__ float shared[kWarps][kCount];
    const bool takes_part = sharers_ && threadIdx.x % kWarp == 0;
    __syncthreads();
    for (int i = 0; i < kCount && takes_part; ++i) {
      shared[threadIdx.x / kWarp][i] = terms[i], terms[i] = 0;
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned rest = takes_part ? sharers_ : 0; rest; rest &= rest - 1) {
      for (int i = 0; i < kCount; ++i) terms[i] += shared[__ffs(rest) - 1][i];
    }
  }

  bool any = false;  // in the whole block

 private:
  unsigned sharers_ = 0;  // the warps of this one's pile
};

}  // namespace pyops::cuda
