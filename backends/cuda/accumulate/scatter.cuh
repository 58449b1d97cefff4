// Sums to which many threads add.
//
// Floating additions round, so their result depends on the order in which threads arrive. Integer
// ones do not. A reproducible sum therefore takes two passes over its terms: the first finds the
// largest, and the second adds them as integers on that scale. Each sum has a scale of its own, so
// a small gradient keeps its precision next to a huge one.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda {

// Adds to global memory that is aligned as the pack is. With `hopper`, which is Device::hopper,
// four floats take one instruction. Subnormal floats count as 0.
template <class Real, int kCount>
__device__ __forceinline__ void atomic_add(Real* sums, const Pack<Real, kCount>& terms,
                                           bool hopper) {
  if constexpr (kHopperCode && std::is_same_v<Real, float> && kCount % 4 == 0) {
    if (hopper) {
      for (int i = 0; i < kCount; i += 4) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + i), "f"(terms[i]),
                     "f"(terms[i + 1]), "f"(terms[i + 2]), "f"(terms[i + 3]));
      }
      return;
    }
  }
  __builtin_assume(__isGlobal(sums));
  for (int i = 0; i < kCount; ++i) atomicAdd(sums + i, terms[i]);
}

// Turns the terms of a sum into integers, and their total back.
template <class Real>
class FixedPoint {
  using Word = TopWord<Real>;
  static constexpr bool kSingle = Word::kSingle;

 public:
  // A double has too many digits to share one limb with the room for carries.
  static constexpr int kLimbs = kSingle ? 1 : 2;
  using Limbs = Pack<long long, kLimbs>;

  FixedPoint() = default;
  // For sums of at most `terms` terms.
  PYOPS_INLINE explicit FixedPoint(int64_t terms)
      : unit_(static_cast<Real>(int64_t{1} << (60 - std::bit_width(uint64_t(terms))))) {}

  // A sum's `bound` is the largest magnitude among its terms.
  static __device__ __forceinline__ unsigned magnitude(Real term) {
    return Word::of(term) & INT32_MAX;
  }

  // Where a term is not finite, the finite ones do not matter. The limbs then count the terms that
  // are +inf or NaN in the first limb's low half, and those that are -inf or NaN in its high half.
  __device__ __forceinline__ Limbs encode(Real term, unsigned bound) const {
    if (bound >= Word::kInfinite) {
      return {!(term < Real(INFINITY)) + (int64_t{!(term > -Real(INFINITY))} << 32)};
    }
    const Real scaled = term * Word::power_of_two(2 * Word::kBias - exponent(bound)) * unit_;
    if constexpr (kSingle) {
      return {__float2ll_rn(scaled)};
    } else {
      return {__double2ll_rn(scaled), __double2ll_rn((scaled - rint(scaled)) * unit_)};
    }
  }

  __device__ __forceinline__ Real decode(Limbs total, unsigned bound) const {
    if (bound >= Word::kInfinite) {
      const bool above = unsigned(total[0]) != 0, below = total[0] >> 32 != 0;
      return Real(above ? INFINITY : 0) - Real(below ? INFINITY : 0);
    }
    const Real step = Word::power_of_two(2 * Word::kBias - exponent(magnitude(unit_)));
    Real sum = static_cast<Real>(total[0]);
    if constexpr (!kSingle) sum += static_cast<Real>(total[1]) * step;
    return sum * step * Word::power_of_two(exponent(bound));
  }

 private:
  // Biased, and such that both the power and its inverse are normal. Terms are below 4 times it.
  static __device__ __forceinline__ int exponent(unsigned bound) {
    return min(max(int(bound >> Word::kShift), 1), 2 * Word::kBias - 1);
  }

  Real unit_;
};

// What a kernel adds to. See `scatter`.
template <class Real>
struct Accumulator {
  enum class Pass { only, measure, add };

  Pass pass = Pass::only;
  bool last = true;  // or the kernel will run again, and may leave its other results for then
  Real* sums;
  int64_t first, count;  // of the sums that have limbs
  unsigned long long* limbs;
  FixedPoint<Real> fixed;

  // Until it is decoded, a sum's own place holds its bound.
  __device__ __forceinline__ unsigned& bound(int64_t index) const {
    return *reinterpret_cast<unsigned*>(sums + index);
  }

  __device__ __forceinline__ void add(int64_t index, Real term) const {
    if (pass == Pass::only) return atomic_add(sums + index, Pack<Real, 1>{term}, false);
    if (pass == Pass::measure) {
      // A stale bound is too low, and costs only an atomic that was not needed.
      const unsigned magnitude = fixed.magnitude(term);
      if (magnitude > bound(index)) atomicMax(&bound(index), magnitude);
    } else if (uint64_t(index - first) < uint64_t(count)) {
      const auto encoded = fixed.encode(term, bound(index));
      for (int k = 0; k < fixed.kLimbs; ++k) {
        atomicAdd(limbs + (index - first) * fixed.kLimbs + k, encoded[k]);
      }
    }
  }
};

template <class Real>
__global__ void decode_sums(Accumulator<Real> from) {
  const int64_t i = thread_index();
  if (i >= from.count) return;
  const auto* totals = reinterpret_cast<const typename FixedPoint<Real>::Limbs*>(from.limbs);
  from.sums[from.first + i] = from.fixed.decode(totals[i], from.bound(from.first + i));
}

// Overwrites `count` sums with what the kernels that queue(accumulator) launches add to them. None
// receives more than `terms` terms. If `deterministic`, it must add the same terms each time: once
// to be measured, and then once for as many sums as the workspace has limbs for.
template <class Real, class Queue>
void scatter(const Context& context, Real* sums, int64_t count, bool deterministic, int64_t terms,
             Queue&& queue) {
  using Pass = typename Accumulator<Real>::Pass;
  using Limbs = typename FixedPoint<Real>::Limbs;
  submit(context, Clear{sums, count * sizeof(Real)});
  if (!deterministic) return queue({.sums = sums});

  const int64_t at_once = items_at_once(count, sizeof(Limbs), context.spare_bytes);
  const Workspace<unsigned long long> limbs(context, at_once * FixedPoint<Real>::kLimbs);
  queue({Pass::measure, false, sums});
  for (int64_t first = 0; first < count; first += at_once) {
    const Accumulator<Real> accumulator{
        Pass::add,   first + at_once >= count, sums, first, std::min(at_once, count - first),
        limbs.get(), FixedPoint<Real>(terms)};
    submit(context, Clear{limbs.get(), accumulator.count * sizeof(Limbs)});
    queue(accumulator);
    launch(context, decode_sums<Real>, cover(accumulator.count), accumulator);
  }
}

}  // namespace pyops::cuda
