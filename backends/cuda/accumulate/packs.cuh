// Atomic additions of whole packs to global memory.
#pragma once

#include "cuda/primitives/element.cuh"
#include "cuda/runtime/hopper.cuh"

namespace pyops::cuda {

// `sums` is aligned as the pack is. With `hopper`, which is Device::hopper, four floats take one
// instruction. Subnormal floats count as 0.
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

// The same, but returns the sums as it found them.
__device__ __forceinline__ Pack<float, 4> fetch_and_add(float* sums, const Pack<float, 4>& terms,
                                                        bool hopper) {
  Pack<float, 4> found;
  if constexpr (kHopperCode) {
    if (hopper) {
      asm volatile("atom.global.add.v4.f32 {%0, %1, %2, %3}, [%4], {%5, %6, %7, %8};"
                   : "=f"(found[0]), "=f"(found[1]), "=f"(found[2]), "=f"(found[3])
                   : "l"(sums), "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3]));
      return found;
    }
  }
  __builtin_assume(__isGlobal(sums));
  for (int i = 0; i < 4; ++i) found[i] = atomicAdd(sums + i, terms[i]);
  return found;
}

}  // namespace pyops::cuda
