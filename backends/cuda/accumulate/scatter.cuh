// Sums in global memory, to which many threads add: floats, or if they must be reproducible, the
// integers of fixed_point.cuh.
#pragma once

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

// Adds to a sum in global memory. Each is one predicated instruction.
__device__ __forceinline__ void atomic_add_if(bool wanted, float* sum, float term) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p red.global.add.f32 [%0], %1; }" ::"l"(sum),
               "f"(term), "r"(int{wanted}));
}

__device__ __forceinline__ void atomic_add_if(bool wanted, double* sum, double term) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p red.global.add.f64 [%0], %1; }" ::"l"(sum),
               "d"(term), "r"(int{wanted}));
}

// Calls action(pointer) with one image of `sums`, which are floats or doubles. A float sum of n
// like terms is off by about n / 10^8 of itself, so long sums are doubles.
template <class Action>
__device__ __forceinline__ void with_sums(const Image& sums, int image, const Action& action) {
  const int64_t first = image * sums.batch_stride;
  sums.dtype == DType::f32 ? action(sums.as<float>() + first) : action(sums.as<double>() + first);
}

// What a kernel adds to. See `scatter`.
template <class Real>
struct Accumulator {
  enum class Pass { only, measure, add };

  Pass pass = Pass::only;
  bool last = true;  // or the kernel will run again, and may leave its other results for then
  Real* sums;
  unsigned long long* limbs;
  FixedPoint<Real> fixed;

  // Until it is decoded, a sum's own place holds its bound.
  __device__ __forceinline__ unsigned& bound(int64_t index) const {
    return *reinterpret_cast<unsigned*>(sums + index);
  }

  __device__ __forceinline__ void add(int64_t index, Real term) const {
    if (pass == Pass::only) return atomic_add(sums + index, Pack<Real, 1>{term}, false);
    if (pass == Pass::add) return add_exactly(index, term, bound(index));
    // A stale bound is too low, and costs only an atomic that was not needed.
    if (fixed.magnitude(term) > bound(index)) raise_bound(index, term);
  }

  // The two passes of `add`, for a kernel that cannot afford to wait for each bound.
  __device__ __forceinline__ void raise_bound(int64_t index, Real term) const {
    atomicMax(&bound(index), fixed.magnitude(term));
  }
  __device__ __forceinline__ void add_exactly(int64_t index, Real term, unsigned known) const {
    const auto encoded = fixed.encode(term, known);
    for (int k = 0; k < fixed.kLimbs; ++k) atomicAdd(limbs + index * fixed.kLimbs + k, encoded[k]);
  }
};

template <class Real>
__global__ void decode_sums(Accumulator<Real> from, int64_t count) {
  const int64_t i = thread_index();
  if (i >= count) return;
  const auto* totals = reinterpret_cast<const typename FixedPoint<Real>::Limbs*>(from.limbs);
  from.sums[i] = from.fixed.decode(totals[i], from.bound(i));
}

// Overwrites `count` sums with what the kernels that queue(accumulator) launches add to them. None
// receives more than `terms` terms. If `deterministic`, it is called twice, and must add the same
// terms both times.
template <class Real, class Queue>
void scatter(const Context& context, Real* sums, int64_t count, bool deterministic, int64_t terms,
             Queue&& queue) {
  using Pass = typename Accumulator<Real>::Pass;
  submit(context, Clear{sums, count * sizeof(Real)});
  if (!deterministic) return queue({.sums = sums});

  const Workspace<unsigned long long> limbs(context, count * FixedPoint<Real>::kLimbs);
  submit(context, Clear{limbs.get(), count * sizeof(typename FixedPoint<Real>::Limbs)});
  queue({Pass::measure, false, sums});
  const Accumulator<Real> accumulator{Pass::add, true, sums, limbs.get(), FixedPoint<Real>(terms)};
  queue(accumulator);
  launch(context, decode_sums<Real>, cover(count), accumulator, count);
}

}  // namespace pyops::cuda
