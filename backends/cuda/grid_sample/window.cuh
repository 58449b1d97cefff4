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

__device__ __forceinline__ void add_global(float* sum, float term) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(term));
}

// For up to kPlanes channels at a time. The whole block calls every function.
template <class K, int kThreads, int kPlanes>
class Window {
  static constexpr int kDims = K::kDims, kWarps = kThreads / kWarp;
  // Of a plane. Past about as many pixels as taps, scanning the window costs more than it saves.
  static constexpr int kSlots = kThreads * (K::kTaps > 4 ? 16 : 4);
  using Points = Stencil<float, K>;

 public:
  struct Memory {
    float sums[kPlanes][kSlots];
    int extremes[2 * kDims][kWarps];
  };

  // Frames the block's taps and clears the sums. Fails if the taps are too far apart.
  __device__ __forceinline__ bool open(Memory& memory, const Points& stencil) {
    constexpr unsigned kFar = 1 << 29;
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int a = 0; a < kDims; ++a) {
      unsigned low = kFar;
      int high = -1;
      for (const int index : stencil.index[a]) low = min(low, unsigned(index)), high = max(high, index);
      const int negated_low = warp_max(-int(low)), warp_high = warp_max(high);
      if (lane == 0) {
        memory.extremes[2 * a][threadIdx.x / kWarp] = negated_low;
        memory.extremes[2 * a + 1][threadIdx.x / kWarp] = warp_high;
      }
    }
    __syncthreads();
    float pixels = 1;
#pragma unroll
    for (int a = 0; a < kDims; ++a) {
      low_[a] = -warp_max(memory.extremes[2 * a][lane % kWarps]);
      size_[a] = max(0, warp_max(memory.extremes[2 * a + 1][lane % kWarps]) - low_[a] + 1);
      pixels *= size_[a];
    }
    if (pixels > kSlots || pixels == 0) return false;

    copy_bits_ = min(5, max(0, __clz(int(pixels) - 1) - __clz(kThreads - 1)));
    slots_ = ((int(pixels) << copy_bits_) + kWarp - 1) & -kWarp;
#pragma unroll 1
    for (int slot = 4 * threadIdx.x; slot < slots_; slot += 4 * kThreads) {
      for (auto& plane : memory.sums) store_pack(plane + slot, Pack<float, 4>{});
    }
    return true;
  }

  template <int kCount>
  __device__ __forceinline__ void add(Memory& memory, const Points& stencil, const float (&grad)[kCount]) const {
    const int row = size_[0] << copy_bits_, stride[3] = {1 << copy_bits_, row, row * size_[1]};
    unsigned origin = threadIdx.x & (stride[0] - 1);  // the slot of pixel 0, were it in the window
    for (int a = 0; a < kDims; ++a) origin -= low_[a] * unsigned(stride[a]);
    __syncthreads();
    stencil.each_tap([&](auto tap, float weight) {
      const unsigned slot = origin + stencil.offset(tap, stride);
#pragma unroll
      for (int c = 0; c < kCount; ++c) atomicAdd(&memory.sums[c][slot], weight * grad[c]);
    });
    __syncthreads();
  }

  // Moves the sums to the channels from `totals[plane]` on, which have the strides of `image`.
  template <int kCount>
  __device__ __forceinline__ void flush(Memory& memory, float* totals, unsigned plane, const Image& image) const {
    const float per_row = __fdividef(1, size_[0]), per_slice = __fdividef(1, size_[1]);
    for (int a = 0; a < kDims; ++a) plane += low_[a] * unsigned(image.stride[a]);
    const bool first_copy = (threadIdx.x & ((1 << copy_bits_) - 1)) == 0;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots_; slot += kThreads) {
      float values[kCount];
      bool any = false;
      for (int c = 0; c < kCount; ++c) values[c] = memory.sums[c][slot], any |= values[c] != 0;
      if (!__any_sync(kAllLanes, any)) continue;
#pragma unroll 1
      for (int bit = 0; bit < copy_bits_; ++bit) {
        for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, 1 << bit);
      }
      // Small quotients are exact in float, half a step away from a whole number.
      const int pixel = slot >> copy_bits_, line = (pixel + 0.5f) * per_row;
      const int z = kDims == 3 ? int((line + 0.5f) * per_slice) : 0;
      unsigned offset = plane + (pixel - line * size_[0]) * unsigned(image.stride[0]) +
                        (line - z * size_[1]) * unsigned(image.stride[1]) + z * unsigned(image.stride[2]);
      for (int c = 0; c < kCount; ++c, offset += unsigned(image.channel_stride)) {
        memory.sums[c][slot] = 0;
        if (first_copy && values[c] != 0) add_global(totals + int(offset), values[c]);
      }
    }
  }

 private:
  int low_[kDims], size_[kDims], copy_bits_, slots_;
};

}  // namespace pyops::cuda::grid
