// The reproducible sums of fixed_point.cuh, in shared memory.
//
// A block goes over the terms twice, with a barrier in between: `measure`, and then `add`. Only
// 32-bit atomics are native there, so a float's term and the room for carries share one word:
//
//   kMostTerms    the largest term has    and overflow
//   0 (any)       27 bits                 is rare, and counted in a third word
//   256           23 bits                 cannot happen
#pragma once

#include "cuda/accumulate/fixed_point.cuh"

namespace pyops::cuda {

template <class Real, int kMostTerms = 0>
class SharedSums {
  static constexpr bool kSingle = sizeof(Real) == 4;
  using Integer = std::conditional_t<kSingle, int, long long>;
  static constexpr bool kOverflows = kMostTerms == 0;

 public:
  static constexpr int kSlotBytes = sizeof(Integer) + (1 + kOverflows) * sizeof(int);

  __device__ __forceinline__ SharedSums(void* memory, int slots)
      : integers_(static_cast<Integer*>(memory)),
        overflows_(reinterpret_cast<int*>(integers_ + slots)),
        bounds_(overflows_ + kOverflows * slots) {}

  // `slot` is a multiple of kCount.
  template <int kCount = 1>
  __device__ __forceinline__ void reset(int slot) const {
    Pack<int, kCount> least;
    for (int& bound : least.at) bound = Scale<Real>::kLeastBound;
    store_pack(integers_ + slot, Pack<Integer, kCount>{});
    if constexpr (kOverflows) store_pack(overflows_ + slot, Pack<int, kCount>{});
    store_pack(bounds_ + slot, least);
  }

  // With kMostTerms, one factor of a size must go through this, since so many terms would just
  // overflow if they all rounded up to a power of two.
  static __device__ __forceinline__ float overstated(float factor) {
    return __fmul_rz(fabsf(factor), 1 + 0x1p-20f);
  }

  // `size` is a term's magnitude. A product of magnitudes takes no instruction to clear its sign.
  __device__ __forceinline__ void measure(int slot, Real size) const {
    atomicMax(bounds_ + slot, TopWord<Real>::of(size));
  }

  // Several at once, so that their accesses overlap. A term that is not finite adds 0.
  template <int kCount>
  __device__ __forceinline__ void add_finite(const int (&slots)[kCount],
                                             const Real (&terms)[kCount]) const {
    Integer addends[kCount], wraps[kCount], any = 0;
    for (int i = 0; i < kCount; ++i) {
      const Real scaled = Scale<Real>(bounds_[slots[i]]).reduce(terms[i]) * kUnit;
      addends[i] = kSingle ? __float2int_rn(scaled) : __double2ll_rn(scaled);
    }
    for (int i = 0; i < kCount; ++i)
      any |= wraps[i] = add_wrapping(integers_ + slots[i], addends[i]);
    if constexpr (kOverflows) {
      if (any >= 0) return;
      for (int i = 0; i < kCount; ++i)
        atomicAdd(overflows_ + slots[i], wraps[i] >= 0 ? 0 : addends[i] < 0 ? -1 : 1);
    }
  }

  // Once a term is not finite, the integer's two low bits are the sum's Infinities.
  __device__ __forceinline__ void add_infinities(int slot, Real term) const {
    const auto [positive, negative] = Infinities::of(term);
    atomicOr(reinterpret_cast<int*>(integers_ + slot), positive + 2 * negative);
  }

  __device__ __forceinline__ void add(int slot, Real term) const {
    isfinite(term) ? add_finite({slot}, {term}) : add_infinities(slot, term);
  }

  // Whether the slot is as `reset` left it. Only with kMostTerms.
  __device__ __forceinline__ bool vacant(int slot) const {
    return (integers_[slot] | (bounds_[slot] ^ Scale<Real>::kLeastBound)) == 0;
  }

  __device__ __forceinline__ Real total(int slot) const {
    const Scale<Real> scale(bounds_[slot]);
    const Integer integer = integers_[slot];
    if (!scale.finite()) return Infinities{bool(integer & 1), bool(integer & 2)}.sum();
    Real sum = integer;
    if constexpr (kOverflows) sum = fma(Real(overflows_[slot]), 2 * kRange, sum);
    return scale.restore(sum * (1 / kUnit));
  }

 private:
  static constexpr Real kRange = kSingle ? 0x1p31 : 0x1p63;  // of the integer
  // Terms are below 4 of these. Without a limit on their number, 16 of the largest fit.
  static constexpr Real kUnit = kRange / 4 / (kOverflows ? 16 : kMostTerms);

  // Returns a negative number if the signed sum wrapped.
  static __device__ __forceinline__ Integer add_wrapping(Integer* sum, Integer addend) {
    if constexpr (!kSingle && !kOverflows) {
      // The words need not agree until all terms are in, so each takes an atomic of its own.
      unsigned* const words = reinterpret_cast<unsigned*>(sum);
      const unsigned low = addend, carry = atomicAdd(words, low) + low < low;
      atomicAdd(words + 1, unsigned(addend >> 32) + carry);
      return 0;
    }
    using Unsigned = std::make_unsigned_t<Integer>;
    const Unsigned before = atomicAdd(reinterpret_cast<Unsigned*>(sum), Unsigned(addend));
    const Unsigned after = before + addend;
    return (before ^ after) & (addend ^ after);
  }

  Integer* integers_;
  int *overflows_, *bounds_;
};

}  // namespace pyops::cuda
