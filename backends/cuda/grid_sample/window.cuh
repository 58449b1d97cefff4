// The part of the input's gradient that a block's points reach, kept in shared memory.
//
// Global atomics are bound by the sectors that they touch, and the taps of a smooth warp touch each
// sector many times. Summed here first, a pixel costs one atomic. Where many points share a few
// pixels, lanes add to separate copies of the window, so that they do not wait for each other.
#pragma once

#include "cuda/grid_sample/stencil.cuh"

namespace pyops::cuda::grid {

__device__ __forceinline__ int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int step = kWarp / 2; step; step /= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
#endif
}

// For kPlanes channels at a time. The whole block calls every function but `add`.
template <class K, int kThreads, int kPlanes>
class Window {
  static constexpr int kDims = K::kDims, kWarps = kThreads / kWarp;
  // Of a plane. Past as many pixels as taps, scanning the window would cost more than it saves.
  static constexpr int kSlots = kThreads * (K::kTaps > 4 ? 2 : 1) * std::min(K::kTaps, 8);
  using Points = Stencil<float, K>;

 public:
  struct Memory {
    float sums[kPlanes][kSlots];
    int extremes[2 * kDims][kWarps];
  };

  explicit __device__ Window(Memory& memory) : memory_(memory) {}

  // Frames the block's taps and clears the sums. Fails if the taps are too far apart.
  __device__ __forceinline__ bool open(const Points& stencil) {
    constexpr int kNone = -(1 << 29);
    const int lane = threadIdx.x % kWarp;
    for (int a = 0; a < kDims; ++a) {
      unsigned low = -kNone;
      int high = kNone;
      for (const int index : stencil.index[a]) low = min(low, unsigned(index)), high = max(high, index);
      const int negated_low = warp_max(-int(low)), warp_high = warp_max(high);
      if (lane == 0) {
        memory_.extremes[2 * a][threadIdx.x / kWarp] = negated_low;
        memory_.extremes[2 * a + 1][threadIdx.x / kWarp] = warp_high;
      }
    }
    __syncthreads();
    float pixels = 1;
    for (int a = 0; a < kDims; ++a) {
      low_[a] = -warp_max(memory_.extremes[2 * a][lane % kWarps]);
      size_[a] = max(0, warp_max(memory_.extremes[2 * a + 1][lane % kWarps]) - low_[a] + 1);
      pixels *= size_[a];
    }
    if (pixels > kSlots || pixels == 0) return false;

    copy_bits_ = min(5, max(0, __clz(int(pixels) - 1) - __clz(kThreads - 1)));
    slots_ = ((int(pixels) << copy_bits_) + kWarp - 1) & -kWarp;
    origin_ = lane & ((1 << copy_bits_) - 1);
    for (int a = 0, stride = 1 << copy_bits_; a < kDims; stride *= size_[a++]) {
      stride_[a] = stride, origin_ -= low_[a] * unsigned(stride);
    }
#pragma unroll 1
    for (int slot = 4 * threadIdx.x; slot < slots_; slot += 4 * kThreads) {
      for (auto& plane : memory_.sums) store_pack(plane + slot, Pack<float, 4>{});
    }
    return true;
  }

  // A barrier must separate this from `open` and from `flush`.
  __device__ __forceinline__ void add(const Points& stencil, typename Points::Tap tap, int plane,
                                      float term) const {
    atomicAdd(memory_.sums[plane] + (origin_ + stencil.offset(tap, stride_)), term);
  }

  // Moves `planes` channels to `sums`, which has the strides of `image`.
  __device__ __forceinline__ void flush(float* sums, const Image& image, int planes) const {
    const float per_row = __fdividef(1, size_[0]), per_slice = __fdividef(1, size_[1]);
    for (int a = 0; a < kDims; ++a) sums += low_[a] * int(image.stride[a]);
    const bool first_copy = threadIdx.x % (1 << copy_bits_) == 0;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots_; slot += kThreads) {
      float values[kPlanes];
      bool any = false;
      for (int c = 0; c < kPlanes; ++c) {
        values[c] = memory_.sums[c][slot];
        any |= values[c] != 0;
      }
      if (!__any_sync(kAllLanes, any)) continue;
#pragma unroll 1
      for (int bit = 0; bit < copy_bits_; ++bit) {
        for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, 1 << bit);
      }
      // Small quotients are exact in float, half a step away from a whole number.
      const int pixel = slot >> copy_bits_, line = (pixel + 0.5f) * per_row;
      const int z = kDims == 3 ? int((line + 0.5f) * per_slice) : 0;
      float* sum = sums + ((pixel - line * size_[0]) * int(image.stride[0]) +
                           (line - z * size_[1]) * int(image.stride[1]) + z * int(image.stride[2]));
      for (int c = 0; c < kPlanes; ++c, sum += image.channel_stride) {
        memory_.sums[c][slot] = 0;
        if (first_copy && c < planes && values[c] != 0) add_global(sum, values[c]);
      }
    }
  }

  static __device__ __forceinline__ void add_global(float* sum, float term) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(term));
  }

 private:
  Memory& memory_;
  int low_[kDims], size_[kDims], stride_[3] = {};
  int copy_bits_, slots_;
  unsigned origin_;  // the slot of pixel 0, were the window that large
};

}  // namespace pyops::cuda::grid
