// Spreads the points of a warp and their channels over its lanes.
//
// Where a pixel's channels are consecutive, a lane that walks its own point's channels touches
// another sector than each of its neighbours. Here neighbouring lanes take neighbouring channels.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace pyops::cuda::sampling {

// With fewer, the shuffles cost more than they save.
inline constexpr int kFewestPairedChannels = 4;

struct Pair {
  int lane, channel;  // the lane that has the point

  // The pointer that the point's lane passes as `own`. The whole warp calls this.
  template <class T>
  __device__ __forceinline__ T* take(T* own) const {
    return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), lane));
  }
};

// The whole warp calls finish(start(Pair)) for every point and channel, in runs of kRun channels.
// It starts a few pairs before it finishes any, so that their loads overlap.
template <int kRun, class Start, class Finish>
__device__ __forceinline__ void each_pair(int channels, const Start& start, const Finish& finish) {
  static_assert(kRun <= kWarp);
  constexpr int kBatch = 4;
  constexpr int kFractionBits = 16;  // of `inverse`, which then divides numbers below 1024 exactly
#pragma unroll 1
  for (int first = 0; first < channels; first += kRun) {
    const int run = min(channels - first, kRun), inverse = (1 << kFractionBits) / run + 1;
#pragma unroll 1
    for (int round = 0; round < run; round += kBatch) {
      decltype(start(Pair{})) started[kBatch] = {};
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int number = (round + k) * kWarp + threadIdx.x % kWarp;
        const int lane = number * inverse >> kFractionBits;
        if (round + k < run) started[k] = start(Pair{lane, first + number - lane * run});
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (round + k < run) finish(started[k]);
      }
    }
  }
}

}  // namespace pyops::cuda::sampling
