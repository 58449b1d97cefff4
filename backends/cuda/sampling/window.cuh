// Adds the terms of a block's points to an image's gradient, whose sums are floats or doubles.
//
// Global atomics cost by the sectors that they touch, and the taps of smooth points touch each
// sector many times. So they are summed first in a window, the box of pixels that the block
// reaches, in shared memory. A pixel then costs one global atomic. The window holds SharedSums:
// floating atomics in shared memory are loops, which take longer than those sums' two passes.
//
// A channel's slots:
//
//   | spare, one for each lane | row 0: pixel, pixel, ..., gap | row 1 | ...
//                                       `- copy, copy, ...
//
// Taps outside add to a spare slot, which costs less than a branch. Where many points share a few
// pixels, lanes add to separate copies, so that they do not wait for each other. Gaps give a column
// the same bank in all rows, so that the lanes of a slanted line of points do not meet in one.
#pragma once

#include "cuda/accumulate/scatter.cuh"
#include "cuda/accumulate/shared_sums.cuh"
#include "cuda/sampling/stencil.cuh"

namespace pyops::cuda::sampling {

// For points that are too scattered for a window. Their atomics cost a sector each, so two lanes
// add the neighbouring taps of one point together, and then those of the other. The whole warp
// calls this. gradient(channel) is this lane's own.
template <class K, class Gradient>
__device__ __forceinline__ void scatter_in_pairs(const Stencil<float, K>& own, const Image& totals,
                                                 int own_image, unsigned first_channel,
                                                 unsigned end, const Gradient& gradient) {
  const int lane = threadIdx.x % kWarp;
  const auto pruned = own.pruned();
#pragma unroll 1
  for (int owner = lane & ~1, left = 2; left > 0; ++owner, --left) {
    auto stencil = pruned.template of_lane<false>(owner);
    // Each lane takes every second column, which for an odd lane starts one further on.
    for (int x = 0; x < K::kSide && lane % 2; x += 2) {
      stencil.index[0][x] = stencil.index[0][x + 1];
      stencil.weight[0][x] = stencil.weight[0][x + 1];
    }
    const int image = __shfl_sync(kAllLanes, own_image, owner);
#pragma unroll 1
    for (unsigned channel = first_channel; channel < end; ++channel) {
      const float grad = __shfl_sync(kAllLanes, gradient(channel), owner);
      const unsigned plane = channel * unsigned(totals.channel_stride);
      with_sums(totals, image, [&](auto* sums) {
        stencil.each_row([&](int y, int z) {
          for (int x = 0; x < K::kSide; x += 2) {
            atomic_add_if(stencil.inside({x, y, z}),
                          shifted(sums, plane + stencil.offset({x, y, z}, totals.stride)),
                          grad * stencil.row_weight(y, z) * stencil.weight[0][x]);
          }
        });
      });
    }
  }
}

// The whole block calls every function.
template <class K, int kThreads>
class Window {
  static constexpr int kDims = K::kDims, kSide = K::kSide;
  using Points = Stencil<float, K>;
  using Sums = SharedSums<float, kThreads>;

 public:
  // The channels that share the work of finding slots. A volume's window leaves room for one.
  static constexpr int kChannels = kDims == 2 ? 3 : 1;

 private:
  // Past about as many pixels as taps, scanning the window costs more than it saves.
  static constexpr int kMostPixels = kThreads * (K::kTaps > 4 ? 16 : K::kTaps);
  // Each of several channels has 21 rows of two lines of banks, which makes 33 KB in all.
  static constexpr int kRoom = kChannels == 1 ? kMostPixels : 21 * 2 * kWarp;
  static constexpr int kChannelSlots = kWarp + kRoom, kSlots = kChannels * kChannelSlots;
  static constexpr int kOutside = -2 * kSlots;  // a step that leaves the slot negative
  static constexpr int kMostCopyBits = 5;       // a copy for each lane

  // A point's taps along an axis. The steps of all axes add up to a slot.
  struct AxisTaps {
    int step[kSide];
    float weight[kSide];

    // Loops go through the taps like this, since an index would move them out of registers.
    __device__ __forceinline__ void rotate(int by) {
      const AxisTaps before = *this;
      for (int k = 0; k < kSide; ++k)
        step[k] = before.step[(k + by) % kSide], weight[k] = before.weight[(k + by) % kSide];
    }
  };

  // The pixels that the taps reach along an axis, in a form that atomicMax builds up from zeros.
  struct Extent {
    static constexpr unsigned kFar = 1 << 29;  // beyond every pixel
    int lead;                                  // kFar - the first
    int end;                                   // the last + 1
  };

 public:
  struct alignas(kPackBytes) Memory {
    char sums[kSlots * Sums::kSlotBytes];
    Extent extents[4];  // whole packs
  };

  explicit __device__ Window(Memory& memory) : memory_(memory), sums_(memory.sums, kSlots) {
    if (threadIdx.x < kDims) memory.extents[threadIdx.x] = {};
    __syncthreads();
  }

  // Frames the block's taps, and clears the sums for `channels` in all. Fails if the taps are too
  // far apart.
  __device__ __forceinline__ bool open(const Points& located, int channels) {
    const Points stencil = located.inner ? located.pruned() : located.pruned().merged();
    const bool alone = channels < kChannels;  // one channel at a time, which has all the slots
    const int room = alone ? kSlots - kWarp : kRoom;
    const float pixels = frame(stencil);
    if (pixels > min(room, kMostPixels) || pixels == 0) return false;

    // There are as many copies as leave a thread one slot to flush.
    copy_bits_ = min(kMostCopyBits, max(0, __clz(int(pixels) - 1) - __clz(kThreads - 1)));
    count_ = ((int(pixels) << copy_bits_) + kWarp - 1) & -kWarp;
    gap_ = kDims == 2 && copy_bits_ == 0 && size_[0] > kWarp ? -size_[0] & (kWarp - 1) : 0;
    if (count_ + gap_ * size_[1] > room) gap_ = 0;
#pragma unroll 1
    for (int slot = 4 * threadIdx.x; slot < count_ + gap_ * size_[1]; slot += 4 * kThreads) {
      for (int c = 0; c < kChannels; ++c) {
        if (c == 0 || !alone) sums_.template reset<4>(c * kChannelSlots + kWarp + slot);
      }
    }

    for (int a = 0, stride = 1 << copy_bits_; a < kDims; stride = stride * size_[a++] + gap_) {
      for (int k = 0; k < kSide; ++k) {
        const bool inside = stencil.index[a][k] >= 0;
        axes_[a].step[k] = inside ? (stencil.index[a][k] - low_[a]) * stride : kOutside;
        if (a == 0) axes_[a].step[k] += kWarp + (threadIdx.x & (stride - 1));
        axes_[a].weight[k] = stencil.weight[a][k];
      }
    }
    return true;
  }

  // Adds kChannels gradients, or one, to an image of `totals`, from the offset `channel` on.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&grads)[kCount], const Image& totals, int image,
                                      unsigned channel) {
    float factors[kCount], undefined = 0;
    for (int c = 0; c < kCount; ++c) {
      factors[c] = Sums::overstated(grads[c]), undefined = fmaf(grads[c], 0, undefined);
    }
    __syncthreads();
    each_batch<true>(factors, [&](const auto& slots, const auto& terms) {
      for (int i = 0; const int slot : slots) sums_.measure(slot, terms[i++]);
    });
    __syncthreads();
    each_batch<false>(
        grads, [&](const auto& slots, const auto& terms) { sums_.add_finite(slots, terms); });
    if (isnan(undefined)) add_infinities(grads);
    __syncthreads();
    with_sums(totals, image, [&](auto* sums) { flush<kCount>(sums, channel, totals); });
  }

 private:
  // Calls visit(slots, terms) for a few of the point's terms at a time. With kSizes, the
  // weights lose their signs.
  template <bool kSizes, int kCount, class Visit>
  __device__ __forceinline__ void each_batch(const float (&grads)[kCount],
                                             const Visit& visit) const {
    constexpr int kRows = kCount == 1 && kSide == 2 ? 2 : 1;
    constexpr int kColumns = kCount > 1 && kSide > 2 ? 2 : kSide, kTaps = kRows * kColumns;
    // Unrolled, four rows would have their slots and terms worked out in advance, and spill them.
    constexpr int kUnrolledRows = kSide > 2 ? 1 : kSide;
    const auto factor = [](float weight) { return kSizes ? fabsf(weight) : weight; };
    const int spare = threadIdx.x % kWarp;
    AxisTaps rows = axes_[1], slices = axes_[kDims - 1];
#pragma unroll K::kUnrolledSlices
    for (int z = 0; z < K::kSlices; ++z, slices.rotate(1)) {
      const int slice = kDims == 3 ? slices.step[0] : 0;
      const float depth = kDims == 3 ? factor(slices.weight[0]) : 1;
#pragma unroll kUnrolledRows
      for (int top = 0; top < kSide; top += kRows, rows.rotate(kRows)) {
#pragma unroll
        for (int left = 0; left < kSide; left += kColumns) {
          int slots[kTaps * kCount];
          float terms[kTaps * kCount];
          for (int i = 0; i < kTaps * kCount; ++i) {
            const int c = i / kTaps, x = left + i % kColumns, y = i % kTaps / kColumns;
            slots[i] = max(axes_[0].step[x] + (rows.step[y] + slice), spare) + c * kChannelSlots;
            terms[i] = grads[c] * depth * factor(rows.weight[y]) * factor(axes_[0].weight[x]);
          }
          visit(slots, terms);
        }
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add_infinities(const float (&grads)[kCount]) const {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if (isfinite(grads[c])) continue;
      // Doubling leaves such a gradient as it is. It stops the compiler from keeping the terms of
      // the earlier pass in registers for this one.
      each_batch<false>({2 * grads[c]}, [&](const auto& slots, const auto& terms) {
        for (int i = 0; const int slot : slots)
          sums_.add_infinities(slot + c * kChannelSlots, terms[i++]);
      });
    }
  }

  // Finds the box around the block's taps, and returns its pixels.
  __device__ __forceinline__ float frame(const Points& stencil) {
    for (int a = 0; a < kDims; ++a) {
      unsigned first = Extent::kFar;
      int last = -1;
      for (const int index : stencil.index[a])
        first = min(first, unsigned(index)), last = max(last, index);
      // The compiler gathers a warp's values first.
      atomicMax(&memory_.extents[a].lead, Extent::kFar - first);
      atomicMax(&memory_.extents[a].end, last + 1);
    }
    __syncthreads();
    const auto extents = load_pack<kDims == 2 ? 2 : 4>(memory_.extents);
    float pixels = 1;
    for (int a = 0; a < kDims; ++a) {
      low_[a] = Extent::kFar - extents[a].lead, size_[a] = max(0, extents[a].end - low_[a]);
      pixels *= size_[a];
    }
    return pixels;
  }

  // Moves the sums to global memory, and resets them.
  template <int kCount, class Sum>
  __device__ __forceinline__ void flush(Sum* totals, unsigned corner, const Image& image) const {
    const float per_row = __fdividef(1, size_[0]), per_slice = __fdividef(1, size_[1]);
    for (int a = 0; a < kDims; ++a) corner += low_[a] * unsigned(image.stride[a]);
#pragma unroll 1
    for (int item = threadIdx.x; item < count_; item += kThreads) {
      // Small quotients are exact in float, half a step away from a whole number.
      const int pixel = item >> copy_bits_, line = (pixel + 0.5f) * per_row;
      const int slot = kWarp + item + line * gap_;
      float sums[kCount];
      bool used = false;
      for (int c = 0; c < kCount; ++c) used |= !sums_.vacant(slot + c * kChannelSlots);
      if (!__any_sync(kAllLanes, used)) continue;
      for (int c = 0; c < kCount; ++c) sums[c] = sums_.total(slot + c * kChannelSlots);
      for (int c = 0; c < kCount; ++c) sums_.reset(slot + c * kChannelSlots);
#pragma unroll 1
      for (int step = 1; step < 1 << copy_bits_; step *= 2) {
        for (float& sum : sums) {
          const float other = __shfl_down_sync(kAllLanes, sum, step);
          sum = item & step ? 0 : sum + other;
        }
      }
      const int z = kDims == 3 ? int((line + 0.5f) * per_slice) : 0;
      unsigned offset = corner + (pixel - line * size_[0]) * unsigned(image.stride[0]) +
                        (line - z * size_[1]) * unsigned(image.stride[1]) +
                        z * unsigned(image.stride[2]);
      for (int c = 0; c < kCount; ++c, offset += unsigned(image.channel_stride)) {
        atomic_add_if(sums[c] != 0, shifted(totals, offset), sums[c]);
      }
    }
  }

  Memory& memory_;
  Sums sums_;
  int low_[kDims], size_[kDims];
  int copy_bits_, gap_, count_;  // of the slots that are no gap, in whole warps
  AxisTaps axes_[kDims];
};

}  // namespace pyops::cuda::sampling
