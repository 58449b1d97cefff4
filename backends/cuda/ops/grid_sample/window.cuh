// The part of the input's gradient that a block's points reach, kept in shared memory.
//
// Global atomics are bound by the sectors that they touch, and the taps of a smooth warp touch each
// sector many times. Summed here first, a pixel costs one of them. Only integer atomics are native
// in shared memory, so terms are added in fixed point, on the scale of the block's largest gradient
// and with as much headroom as its most crowded pixel needs. Where many points share a few pixels,
// lanes add to separate copies of the window, so that they do not wait for each other.
#pragma once

#include "cuda/ops/grid_sample/stencil.cuh"

namespace pyops::cuda::grid {

__device__ __forceinline__ void add_global_if(bool wanted, float* sum, float term) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p red.global.add.f32 [%0], %1; }" ::"l"(sum),
               "f"(term), "r"(int{wanted}));
}

template <class K>
__device__ __forceinline__ void scatter_point(const Stencil<float, K>& stencil, float grad,
                                              float* totals, unsigned plane,
                                              const int64_t (&stride)[3]) {
  stencil.each_row([&](int y, int z) {
    for (int x = 0; x < K::kSide; ++x) {
      add_global_if(stencil.inside({x, y, z}),
                    shifted(totals, plane + stencil.offset({x, y, z}, stride)),
                    stencil.weight[0][x] * stencil.row_weight(y, z) * grad);
    }
  });
}

// For up to kPlanes channels at a time. The whole block calls every function.
template <class K, int kThreads, int kPlanes>
class Window {
  static constexpr int kDims = K::kDims;
  // Of a plane. Past about as many pixels as taps, scanning the window costs more than it saves.
  static constexpr int kSlots = kThreads * (K::kTaps > 4 ? 16 : 4);
  static constexpr int kCells = 2 * kThreads;
  // A gradient this many bits below the block's largest goes straight to memory, as a float.
  static constexpr int kFaint = 11;
  static constexpr int kLeast = 30;  // So does one with a biased exponent this low.
  using Points = Stencil<float, K>;

 public:
  struct Memory {
    int sums[kPlanes][kSlots];
    // The rest starts as zeros, and rises by atomics.
    int crowds[kCells];  // points, by a hash of their first pixel
    int frame[8];        // kFar - low and high + 1 of each axis, and the largest crowd
    int peaks[2][4];     // of the gradients' magnitudes; the two take turns
  };

  explicit __device__ Window(Memory& memory) : memory_(memory) {
    for (int i = threadIdx.x; i < kCells; i += kThreads) memory.crowds[i] = 0;
    if (threadIdx.x < 8)
      memory.frame[threadIdx.x] = memory.peaks[threadIdx.x / 4][threadIdx.x % 4] = 0;
    __syncthreads();
  }

  // Frames the block's taps and clears the sums. Fails if the taps are too far apart.
  __device__ __forceinline__ bool open(const Points& stencil) {
    constexpr unsigned kFar = 1 << 29;
    unsigned low[kDims], cell = 0;
    int high[kDims], extremes[2 * kDims + 1];
    touches_ = true;
    for (int a = kDims - 1; a >= 0; --a) {
      low[a] = kFar, high[a] = -1;
      for (const int index : stencil.index[a])
        low[a] = min(low[a], unsigned(index)), high[a] = max(high[a], index);
      touches_ &= high[a] >= 0, cell = cell * 23 + low[a];
    }
    for (int a = 0; a < kDims; ++a) {
      extremes[2 * a] = warp_max(kFar - low[a]), extremes[2 * a + 1] = warp_max(high[a] + 1);
    }
    extremes[2 * kDims] = warp_max(touches_ ? atomicAdd(memory_.crowds + cell % kCells, 1) : 0);
    if (threadIdx.x % kWarp == 0) {
      for (int i = 0; i <= 2 * kDims; ++i) raise(memory_.frame + i, extremes[i]);
    }
    __syncthreads();
    const auto frame = load_pack<8>(memory_.frame);
    float pixels = 1;
    for (int a = 0; a < kDims; ++a) {
      low_[a] = kFar - frame[2 * a], size_[a] = max(0, frame[2 * a + 1] - low_[a]);
      pixels *= size_[a];
    }
    if (pixels > kSlots || pixels == 0) return false;

    // A point's weights on one pixel add up to less than 2.
    headroom_ = 33 - __clz(min((frame[2 * kDims] + 1) * K::kTaps, kThreads) - 1);
    copy_bits_ = min(5, max(0, __clz(int(pixels) - 1) - __clz(kThreads - 1)));
    slots_ = ((int(pixels) << copy_bits_) + kWarp - 1) & -kWarp;
#pragma unroll 1
    for (int slot = 4 * threadIdx.x; slot < slots_; slot += 4 * kThreads) {
      for (auto& plane : memory_.sums) store_pack(plane + slot, Pack<int, 4>{});
    }

    // A tap outside adds 0 to the first pixel, which costs less than a branch.
    for (int a = 0, stride = 1 << copy_bits_; a < kDims; stride *= size_[a++]) {
      for (int k = 0; k < K::kSide; ++k) {
        const bool inside = stencil.index[a][k] >= 0;
        steps_[a][k] = inside ? (stencil.index[a][k] - low_[a]) * stride : 0;
        if (a == 0) steps_[a][k] += threadIdx.x & (stride - 1);
        stencil_.index[a][k] = stencil.index[a][k];
        stencil_.weight[a][k] = inside ? stencil.weight[a][k] : 0;
      }
    }
    return true;
  }

  // Adds the gradients to the channels from `totals[plane]` on, which have the strides of `image`.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&grads)[kCount], float* totals, unsigned plane,
                                      const Image& image) {
    int* peaks = memory_.peaks[turn_];
    turn_ ^= 1;
    for (int c = 0; c < kCount; ++c) {
      const int peak = warp_max(__float_as_int(fabsf(grads[c])));
      if (threadIdx.x % kWarp == 0) raise(peaks + c, peak);
    }
    __syncthreads();
    if (threadIdx.x < kPlanes) memory_.peaks[turn_][threadIdx.x] = 0;
    float units[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      // Biased exponents.
      const int peak = peaks[c] >> 23, unit = max(peak + headroom_ - 30, 1);
      units[c] = __int_as_float(unit << 23);
      const float scaled = grads[c] * __int_as_float((254 - unit) << 23);
      if (!touches_ || grads[c] == 0) continue;
      if (__float_as_int(fabsf(grads[c])) >> 23 <= max(peak - kFaint, kLeast) || peak == 255) {
        // The empty statement keeps this rare case's addresses from being worked out in advance.
        Points stencil = stencil_;
        for (auto& axis : stencil.index)
          for (int& index : axis) asm volatile("" : "+r"(index));
        scatter_point(stencil, grads[c], totals, plane + c * unsigned(image.channel_stride),
                      image.stride);
        continue;
      }
      Points::each_row([&](int y, int z) {
        const float row = scaled * stencil_.row_weight(y, z);
        int* sums = memory_.sums[c] + steps_[1][y] + (kDims == 3 ? steps_[kDims - 1][z] : 0);
        for (int x = 0; x < K::kSide; ++x)
          atomicAdd(sums + steps_[0][x], __float2int_rn(row * stencil_.weight[0][x]));
      });
    }
    __syncthreads();
    flush(units, totals, plane, image);
  }

 private:
  // For one lane. The compiler would gather the warp's values first.
  static __device__ __forceinline__ void raise(int* shared, int value) {
    asm volatile("red.shared.max.s32 [%0], %1;" ::"r"(unsigned(__cvta_generic_to_shared(shared))),
                 "r"(value)
                 : "memory");
  }

  template <int kCount>
  __device__ __forceinline__ void flush(const float (&units)[kCount], float* totals, unsigned plane,
                                        const Image& image) const {
    const float per_row = __fdividef(1, size_[0]), per_slice = __fdividef(1, size_[1]);
    for (int a = 0; a < kDims; ++a) plane += low_[a] * unsigned(image.stride[a]);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots_; slot += kThreads) {
      int sums[kCount], any = 0;
      for (int c = 0; c < kCount; ++c) any |= sums[c] = memory_.sums[c][slot];
      if (!__any_sync(kAllLanes, any)) continue;
      for (int c = 0; c < kCount; ++c) memory_.sums[c][slot] = 0;
#pragma unroll 1
      for (int step = 1; step < 1 << copy_bits_; step *= 2) {
        for (int& sum : sums) {
          const int other = __shfl_down_sync(kAllLanes, sum, step);
          sum = slot & step ? 0 : sum + other;
        }
      }
      // Small quotients are exact in float, half a step away from a whole number.
      const int pixel = slot >> copy_bits_, line = (pixel + 0.5f) * per_row;
      const int z = kDims == 3 ? int((line + 0.5f) * per_slice) : 0;
      unsigned offset = plane + (pixel - line * size_[0]) * unsigned(image.stride[0]) +
                        (line - z * size_[1]) * unsigned(image.stride[1]) +
                        z * unsigned(image.stride[2]);
      for (int c = 0; c < kCount; ++c, offset += unsigned(image.channel_stride)) {
        add_global_if(sums[c] != 0, shifted(totals, offset), sums[c] * units[c]);
      }
    }
  }

  Memory& memory_;
  int low_[kDims], size_[kDims], copy_bits_, slots_, headroom_, turn_ = 0;
  int steps_[kDims][K::kSide];
  Points stencil_;
  bool touches_;
};

}  // namespace pyops::cuda::grid
