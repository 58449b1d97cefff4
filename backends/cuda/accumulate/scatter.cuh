// Sums in global memory, to which many threads add: floats, or if they must be reproducible, the
// integers of fixed_point.cuh.
#pragma once

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda {

// Adds to a sum in global memory, in one predicated instruction.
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
  bool last = true;  // if not, the kernel will run again, and can skip its other results for now
  Real* sums;
  unsigned long long* limbs;
  FixedPoint<Real> fixed;

  // Until it is decoded, a sum's own place holds its bound.
  __device__ __forceinline__ unsigned& bound(int64_t index) const {
    return *reinterpret_cast<unsigned*>(sums + index);
  }

  __device__ __forceinline__ void add(int64_t index, Real term) const {
    if (pass == Pass::only) {
      __builtin_assume(__isGlobal(sums + index));
      return void(atomicAdd(sums + index, term));
    }
    if (pass == Pass::add) return add_exactly(index, term, bound(index));
    // A stale bound is too low, and costs only an atomic that was not needed.
    if (fixed.magnitude(term) > bound(index)) raise_bound(index, term);
  }

  // The same as a call, for a kernel that would otherwise hold many copies of `add`.
  __device__ __noinline__ void add_by_call(int64_t index, Real term) const { add(index, term); }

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

// Overwrites `count` sums. queue(accumulator) launches the kernels that add to them, at most
// `terms` terms to each. If `deterministic`, it is called twice, and must add the same terms both
// times.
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
