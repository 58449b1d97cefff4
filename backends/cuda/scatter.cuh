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

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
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
  static constexpr bool kSingle = std::is_same_v<Real, float>;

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
    if constexpr (kSingle) return __float_as_uint(term) & 0x7fffffffu;
    return __double2hiint(term) & 0x7fffffffu;
  }

  // Where a term is not finite, the finite ones do not matter. The limbs then count the terms that
  // are +inf or NaN in the first limb's low half, and those that are -inf or NaN in its high half.
  __device__ __forceinline__ Limbs encode(Real term, unsigned bound) const {
    if (bound >= kInfinite) {
      return {!(term < Real(INFINITY)) + (int64_t{!(term > -Real(INFINITY))} << 32)};
    }
    const Real scaled = term * power_of_two(2 * kBias - exponent(bound)) * unit_;
    if constexpr (kSingle) {
      return {__float2ll_rn(scaled)};
    } else {
      return {__double2ll_rn(scaled), __double2ll_rn((scaled - rint(scaled)) * unit_)};
    }
  }

  __device__ __forceinline__ Real decode(Limbs total, unsigned bound) const {
    if (bound >= kInfinite) {
      const bool above = unsigned(total[0]) != 0, below = total[0] >> 32 != 0;
      return Real(above ? INFINITY : 0) - Real(below ? INFINITY : 0);
    }
    const Real step = power_of_two(2 * kBias - exponent(magnitude(unit_)));
    Real sum = static_cast<Real>(total[0]);
    if constexpr (!kSingle) sum += static_cast<Real>(total[1]) * step;
    return sum * step * power_of_two(exponent(bound));
  }

 private:
  static constexpr int kBias = kSingle ? 127 : 1023, kShift = kSingle ? 23 : 20;
  static constexpr unsigned kInfinite = (2u * kBias + 1) << kShift;

  // Biased, and such that both the power and its inverse are normal. Terms are below 4 times it.
  static __device__ __forceinline__ int exponent(unsigned bound) {
    return min(max(int(bound >> kShift), 1), 2 * kBias - 1);
  }

  static __device__ __forceinline__ Real power_of_two(int biased) {
    if constexpr (kSingle) return __int_as_float(biased << kShift);
    return __hiloint2double(biased << kShift, 0);
  }

  Real unit_;
};

// What a kernel adds to. See `scatter`.
template <class Real>
struct Accumulator {
  enum class Pass { only, measure, add };

  Pass pass;
  bool hopper;
  Real* sums;
  unsigned* bounds;
  unsigned long long* limbs;
  FixedPoint<Real> fixed;

  // The kernel will run again, so it may leave its other results for then.
  PYOPS_INLINE bool measuring() const { return pass == Pass::measure; }

  // Adds to consecutive sums. `index` is a multiple of kCount, which is a power of two.
  template <int kCount>
  __device__ __forceinline__ void add(int64_t index, const Pack<Real, kCount>& terms) const {
    if (pass == Pass::only) return atomic_add(sums + index, terms, hopper);
    // While measuring, a stale bound is too low, and costs only an atomic that was not needed.
    const auto bound = load_pack<kCount>(bounds + index);
    for (int i = 0; i < kCount; ++i) {
      if (measuring()) {
        const unsigned magnitude = fixed.magnitude(terms[i]);
        if (magnitude > bound[i]) atomicMax(bounds + index + i, magnitude);
      } else {
        const auto encoded = fixed.encode(terms[i], bound[i]);
        for (int k = 0; k < fixed.kLimbs; ++k) {
          atomicAdd(limbs + (index + i) * fixed.kLimbs + k, encoded[k]);
        }
      }
    }
  }

  __device__ __forceinline__ void add(int64_t index, Real term) const {
    add(index, Pack<Real, 1>{term});
  }
};

template <class Real>
__global__ void decode_sums(Accumulator<Real> from, int64_t count) {
  const int64_t i = thread_index();
  if (i >= count) return;
  const auto* totals = reinterpret_cast<const typename FixedPoint<Real>::Limbs*>(from.limbs);
  from.sums[i] = from.fixed.decode(totals[i], from.bounds[i]);
}

// Overwrites `count` sums with what the kernels that queue(accumulator) launches add to them. None
// receives more than `terms` terms. If `deterministic`, it is called twice and must add the same
// terms both times, and the workspace is 12 bytes for each float and 20 for each double.
template <class Real, class Queue>
void scatter(const Context& context, Real* sums, int64_t count, bool deterministic, int64_t terms,
             Queue&& queue) {
  using Pass = typename Accumulator<Real>::Pass;
  Accumulator<Real> accumulator{Pass::only, device_of(context).hopper, sums};
  if (!deterministic) {
    submit(context, Clear{sums, count * sizeof(Real)});
    return queue(accumulator);
  }
  const int64_t limbs = round_up(count * FixedPoint<Real>::kLimbs, 4);
  const int64_t words = limbs + divide_up(count, 2);
  const Workspace<unsigned long long> memory(context, words);
  submit(context, Clear{memory.get(), words * sizeof(unsigned long long)});
  accumulator.limbs = memory.get();
  accumulator.bounds = reinterpret_cast<unsigned*>(memory.get() + limbs);
  accumulator.fixed = FixedPoint<Real>(terms);
  for (const Pass pass : {Pass::measure, Pass::add}) {
    accumulator.pass = pass;
    queue(accumulator);
  }
  launch(context, decode_sums<Real>, cover(count), accumulator, count);
}

}  // namespace pyops::cuda
