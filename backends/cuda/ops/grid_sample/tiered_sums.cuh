// Sums in shared memory whose result does not depend on the order of their terms, for a block whose
// gradients are floats within 2^24 of each other. Where ExactSums takes two passes and three
// accesses for a term, this takes one of each.
//
// A sum has three integers, its tiers, each on a scale 2^8 finer than the one before. A gradient's
// terms go to the tier in which it has between 24 and 31 bits, so they are rounded no more coarsely
// than it was. A fourth integer counts the times that a tier wrapped.
#pragma once

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda::grid {

// The largest magnitude among some floats, and the smallest that is not 0.
class Span {
 public:
  __device__ __forceinline__ void include(float value) {
    const unsigned bits = __float_as_uint(fabsf(value));
    largest_ = max(largest_, bits), below_smallest_ = min(below_smallest_, bits - 1);
  }

  // Biased exponents.
  struct Exponents {
    int high, low;
  };

  // Over a block of kThreads, which meets in here.
  template <int kThreads>
  __device__ __forceinline__ Exponents of_block() const {
    constexpr int kWarps = kThreads / kWarp;
    __shared__ Pack<int, kWarps> highs, negated_lows;
    const int high = warp_max(largest_ >> 23), negated_low = warp_max(-(below_smallest_ >> 23));
    const int lane = threadIdx.x % kWarp;
    if (lane == 0)
      highs[threadIdx.x / kWarp] = high, negated_lows[threadIdx.x / kWarp] = negated_low;
    __syncthreads();
    return {warp_max(highs[lane % kWarps]), -warp_max(negated_lows[lane % kWarps])};
  }

 private:
  unsigned largest_ = 0, below_smallest_ = ~0u;
};

template <int kSlots>
class TieredSums {
  using Word = TopWord<float>;
  static constexpr int kTiers = 3, kTierBits = 8;
  static constexpr int kInfinite = Word::kInfinite >> Word::kShift;
  // The last tier's unit is this many bits below the largest gradient's leading one.
  static constexpr int kDepth = 30 + (kTiers - 1) * kTierBits;

 public:
  static constexpr int kBytes = (kTiers + 1) * kSlots * sizeof(int);
  // With more points, the count of wraps could wrap too.
  static constexpr unsigned kMostPoints = 1 << 14;

  // These sums are not usable.
  TieredSums() = default;
  __device__ __forceinline__ explicit TieredSums(Span::Exponents span) {
    const int top = max(span.high, kDepth + 1);
    top_ = top < kInfinite && top - span.low < kTiers * kTierBits ? top : 0;
  }

  __device__ __forceinline__ explicit operator bool() const { return top_ != 0; }

  // Four sums. `slot` is a multiple of that.
  static __device__ __forceinline__ void reset(int slot) {
    for (int word = 0; word <= kTiers; ++word) store_pack(&at(word, slot), Pack<int, 4>{});
  }

  struct Gradient {
    float scaled;
    int tier;
  };

  __device__ __forceinline__ Gradient place(float gradient) const {
    const unsigned below = top_ - (Word::of(fabsf(gradient)) >> Word::kShift);
    const int tier = min(below / kTierBits, kTiers - 1u);
    return {gradient * Word::power_of_two(2 * Word::kBias + 30 - top_ + tier * kTierBits), tier};
  }

  // No weight is beyond 1 in size.
  template <int kCount>
  static __device__ __forceinline__ void add(const int (&slots)[kCount],
                                             const float (&weights)[kCount], Gradient gradient) {
    int addends[kCount], wraps[kCount], any = 0;
    for (int i = 0; i < kCount; ++i) addends[i] = __float2int_rn(weights[i] * gradient.scaled);
    for (int i = 0; i < kCount; ++i) {
      any |= wraps[i] = add_wrapping(&at(gradient.tier, slots[i]), addends[i]);
    }
    if (any >= 0) return;
    const int wrap = 1 << (kTiers - 1 - gradient.tier) * kTierBits;
    for (int i = 0; i < kCount; ++i) {
      if (wraps[i] < 0) atomicAdd(&at(kTiers, slots[i]), addends[i] < 0 ? -wrap : wrap);
    }
  }

  __device__ __forceinline__ float total(int slot) const {
    int64_t sum = int64_t{at(kTiers, slot)} << 32;
    for (int tier = 0; tier < kTiers; ++tier) {
      sum += int64_t{at(tier, slot)} * (1 << (kTiers - 1 - tier) * kTierBits);
    }
    return float(sum) * Word::power_of_two(top_ - kDepth);
  }

 private:
  static __device__ __forceinline__ int& at(int word, int slot) {
    return shared_memory<int>()[word * kSlots + slot];
  }

  int top_ = 0;  // the largest gradient's biased exponent
};

}  // namespace pyops::cuda::grid
