// Sums whose result does not depend on the order of their terms.
//
// Floating additions round, so their result depends on the order in which threads arrive. Integer
// ones do not. A reproducible sum therefore takes two passes over its terms: the first finds the
// largest, its bound, and the second adds them as integers on that scale. No two sums share a
// scale, so a small gradient keeps its digits next to a huge one.
//
// scatter.cuh keeps such sums in global memory, and shared_sums.cuh in shared memory.
#pragma once

#include <bit>
#include <cmath>
#include <type_traits>

#include "cuda/primitives/element.cuh"

namespace pyops::cuda {

// Adding this to a small float rounds it to a whole number, which then lies in the low bits.
inline constexpr float kWhole = 0x1.8p23f;

// The 32 bits with a number's sign, exponent and leading digits. Those of positive numbers compare
// as integers in the order of the numbers.
template <class Real>
struct TopWord {
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  static constexpr int kBias = kSingle ? 127 : 1023, kShift = kSingle ? 23 : 20;
  static constexpr int kInfinite = (2 * kBias + 1) << kShift;  // and the exponent's mask

  static __device__ __forceinline__ int of(Real value) {
    return kSingle ? __float_as_int(value) : __double2hiint(value);
  }

  static __device__ __forceinline__ Real number(int word) {
    if constexpr (kSingle) return __int_as_float(word);
    return __hiloint2double(word, 0);
  }
};

// The power of two by which the terms of one sum are divided.
template <class Real>
class Scale {
  using Word = TopWord<Real>;

 public:
  static constexpr int kLeastBound = 1 << Word::kShift;  // the smallest normal number

  // A sum's bound is the largest of these among its terms.
  static __device__ __forceinline__ int magnitude(Real term) { return Word::of(term) & INT32_MAX; }

  // `bound` is at least kLeastBound.
  __device__ __forceinline__ explicit Scale(int bound) : exponent_(bound & Word::kInfinite) {}

  // Whether every term is finite. If not, the finite ones do not matter.
  __device__ __forceinline__ bool finite() const { return exponent_ != Word::kInfinite; }

  // The term on this scale, where it is below 4 in size. On a scale that is not finite, a finite
  // term gives 0. Flipping the exponent's bits turns a power of two x into 2 / x.
  __device__ __forceinline__ Real reduce(Real term) const {
    return term * Word::number(exponent_ ^ Word::kInfinite);
  }

  // From a sum of reduced terms.
  __device__ __forceinline__ Real restore(Real sum) const {
    return sum * Real(0.5) * Word::number(exponent_);
  }

 private:
  int exponent_;
};

// The infinities among a sum's terms. A NaN counts as both.
struct Infinities {
  bool positive, negative;

  template <class Real>
  static __device__ __forceinline__ Infinities of(Real term) {
    return {!(term < Real(INFINITY)), !(term > -Real(INFINITY))};
  }

  // Of a sum whose bound is not finite.
  __device__ __forceinline__ float sum() const {
    return positive == negative ? NAN : positive ? INFINITY : -INFINITY;
  }
};

// Turns the terms of a sum into 64-bit integers that cannot overflow, and their total back.
template <class Real>
class FixedPoint {
  static constexpr bool kSingle = std::is_same_v<Real, float>;

 public:
  // A double has too many digits to share one limb with the room for carries.
  static constexpr int kLimbs = kSingle ? 1 : 2;
  using Limbs = Pack<long long, kLimbs>;

  FixedPoint() = default;
  // For sums of at most `terms` terms.
  PYOPS_INLINE explicit FixedPoint(int64_t terms)
      : unit_(static_cast<Real>(int64_t{1} << (60 - std::bit_width(uint64_t(terms))))),
        step_(1 / unit_) {}

  static __device__ __forceinline__ unsigned magnitude(Real term) {
    return Scale<Real>::magnitude(term);
  }

  // Where a term is not finite, the halves of the first limb count the infinities.
  __device__ __forceinline__ Limbs encode(Real term, unsigned bound) const {
    const Scale<Real> scale = scale_of(bound);
    if (!scale.finite()) {
      const auto [positive, negative] = Infinities::of(term);
      return {positive + (int64_t{negative} << 32)};
    }
    const Real scaled = scale.reduce(term) * unit_;
    if constexpr (kSingle) {
      return {__float2ll_rn(scaled)};
    } else {
      return {__double2ll_rn(scaled), __double2ll_rn((scaled - rint(scaled)) * unit_)};
    }
  }

  __device__ __forceinline__ Real decode(Limbs total, unsigned bound) const {
    const Scale<Real> scale = scale_of(bound);
    if (!scale.finite()) return Infinities{unsigned(total[0]) != 0, total[0] >> 32 != 0}.sum();
    Real sum = static_cast<Real>(total[0]);
    if constexpr (!kSingle) sum += static_cast<Real>(total[1]) * step_;
    return scale.restore(sum * step_);
  }

 private:
  static __device__ __forceinline__ Scale<Real> scale_of(unsigned bound) {
    return Scale<Real>(max(int(bound), Scale<Real>::kLeastBound));
  }

  Real unit_, step_;
};

}  // namespace pyops::cuda
