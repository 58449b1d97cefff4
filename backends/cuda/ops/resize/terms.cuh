// How the kernels of resize add a term, and where they keep terms in shared memory.
#pragma once

#include "runtime/portable.hpp"

namespace pyops::cuda {

// sum + weight * value, where a weight of 0 adds nothing even to a value that is not finite. With
// kFinite, the caller knows that all values are.
template <bool kFinite = false, class Real>
__device__ __forceinline__ void add_term(Real& sum, Real weight, Real value) {
  if (kFinite || weight != 0) sum = fma(weight, value, sum);
}

// A spare slot after every eight keeps lanes that are 2, 4 or 8 slots apart in different banks.
template <class Index>
PYOPS_INLINE Index padded_slot(Index slot) {
  return slot + (slot >> 3);
}

}  // namespace pyops::cuda
