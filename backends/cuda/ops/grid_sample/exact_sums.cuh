// Sums in shared memory whose result does not depend on the order of their terms.
//
// A block goes over the terms twice: `measure` finds each sum's largest, and `add` adds them as
// integers on that scale. So a small sum keeps its precision next to a huge one. The scale gives a
// term more digits than it has as a float, and yet leaves the integer room for several terms, so
// that a term nearly always costs one native atomic. The rare overflow is counted apart.
#pragma once

#include <cmath>

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/primitives/element.cuh"

namespace pyops::cuda::grid {

template <class Real>
class ExactSums {
  static constexpr bool kSingle = sizeof(Real) == 4;
  using Integer = std::conditional_t<kSingle, int, long long>;
  using Word = TopWord<Real>;

 public:
  static constexpr int kSlotBytes = sizeof(Integer) + 2 * sizeof(int);

  __device__ __forceinline__ ExactSums(void* memory, int slots)
      : integers_(static_cast<Integer*>(memory)),
        overflows_(reinterpret_cast<int*>(integers_ + slots)),
        bounds_(overflows_ + slots) {}

  // `slot` is a multiple of kCount.
  template <int kCount = 1>
  __device__ __forceinline__ void reset(int slot) const {
    Pack<int, kCount> least;
    for (int& bound : least.at) bound = 1 << Word::kShift;
    store_pack(integers_ + slot, Pack<Integer, kCount>{});
    store_pack(overflows_ + slot, Pack<int, kCount>{});
    store_pack(bounds_ + slot, least);
  }

  __device__ __forceinline__ void measure(int slot, Real term) const {
    atomicMax(bounds_ + slot, Word::of(fabs(term)));
  }

  // Beside a term that is not finite, these add 0.
  template <int kCount>
  __device__ __forceinline__ void add_finite(const int (&slots)[kCount],
                                             const Real (&terms)[kCount]) const {
    Integer addends[kCount], wraps[kCount], any = 0;
    for (int i = 0; i < kCount; ++i) {
      const Real scaled =
          terms[i] * Word::number(~bounds_[slots[i]] & Word::kInfinite) * (kScale / 2);
      addends[i] = kSingle ? __float2int_rn(scaled) : __double2ll_rn(scaled);
    }
    for (int i = 0; i < kCount; ++i)
      any |= wraps[i] = add_wrapping(integers_ + slots[i], addends[i]);
    if (any >= 0) return;
    for (int i = 0; i < kCount; ++i)
      atomicAdd(overflows_ + slots[i], wraps[i] >= 0 ? 0 : addends[i] < 0 ? -1 : 1);
  }

  // For any term. Once one is not finite, the integer holds two flags.
  __device__ __forceinline__ void add(int slot, Real term) const {
    if (isfinite(term)) return add_finite({slot}, {term});
    atomicOr(integers_ + slot, Integer(!(term < 0) + 2 * !(term > 0)));
  }

  __device__ __forceinline__ Real total(int slot) const {
    const int exponent = bounds_[slot] & Word::kInfinite;
    const Integer integer = integers_[slot];
    if (exponent == Word::kInfinite)
      return Real(integer & 1 ? INFINITY : 0) - Real(integer & 2 ? INFINITY : 0);
    const Real sum = fma(Real(overflows_[slot]), Real(kSingle ? 0x1p32 : 0x1p64), Real(integer));
    return sum * (1 / kScale) * Word::number(exponent);
  }

 private:
  // The largest term becomes an integer between this and twice this.
  static constexpr Real kScale = kSingle ? 0x1p26 : 0x1p58;

  Integer* integers_;
  int *overflows_, *bounds_;  // a bound is the top word of the largest magnitude
};

}  // namespace pyops::cuda::grid
