// Loads of data that is read once, and their addresses.
//
// Marked as the first to leave L2, such data replaces itself there. Otherwise it pushes out what
// earlier kernels wrote, and a kernel that mostly reads has to wait for that to be written back.
#pragma once

#include "cuda/primitives/element.cuh"

namespace pyops::cuda {

// global + offset. Left to itself, the compiler takes a pointer apart to share its terms with
// others, and then spends five instructions on each address.
template <class T>
__device__ __forceinline__ T* shifted(T* global, int offset) {
  T* sum;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(sum) : "r"(offset), "n"(sizeof(T)), "l"(global));
  __builtin_assume(__isGlobal(sum));
  return sum;
}

class StreamReader {
 public:
  // With `once` false, this reads as fetch_pack does.
  __device__ __forceinline__ explicit StreamReader(bool once = true) {
#if __CUDA_ARCH__ >= 800
    if (once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy_));
    }
#endif
  }

  // A pack as raw words. If it is kept as halves, the compiler gives each its own register.
  template <int kCount, class T>
  __device__ __forceinline__ auto word(const T* source) const {
    Word<sizeof(T) * kCount> word;
#if __CUDA_ARCH__ >= 800
    read(word, source);
#else
    word = fetch(reinterpret_cast<const decltype(word)*>(source));
#endif
    return word;
  }

  template <class T>
  __device__ __forceinline__ T operator()(const T* source) const {
    return reinterpret<T>(word<1>(source));
  }

 private:
  __device__ __forceinline__ void read(std::uint16_t& w, const void* source) const {
    asm volatile("ld.global.nc.L2::cache_hint.u16 %0, [%1], %2;"
                 : "=h"(w)
                 : "l"(source), "l"(policy_));
  }
  __device__ __forceinline__ void read(std::uint32_t& w, const void* source) const {
    asm volatile("ld.global.nc.L2::cache_hint.b32 %0, [%1], %2;"
                 : "=r"(w)
                 : "l"(source), "l"(policy_));
  }
  __device__ __forceinline__ void read(uint2& w, const void* source) const {
    asm volatile("ld.global.nc.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(w.x), "=r"(w.y)
                 : "l"(source), "l"(policy_));
  }
  __device__ __forceinline__ void read(uint4& w, const void* source) const {
    asm volatile("ld.global.nc.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(source), "l"(policy_));
  }

  uint64_t policy_;
};

// Reads an element as a StreamReader does, but needs no registers for a cache policy.
template <class T>
__device__ __forceinline__ T fetch_once(const T* source) {
  return reinterpret<T>(__ldcs(reinterpret_cast<const Word<sizeof(T)>*>(source)));
}

}  // namespace pyops::cuda
