// Software prefetch, for streams that the processor's own prefetcher is slow to pick up.
#pragma once

#include <cstdint>

#include "runtime/portable.hpp"

namespace pyops::cpu {

inline constexpr int kCacheLine = 64;

// Asks for the cache line `ahead` elements past `base`. It need not lie in any array.
// With a `kLevel` of 2, it goes no further than the L2 cache.
template <int kLevel = 1, class T>
PYOPS_INLINE void prefetch(const T* base, int64_t ahead) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - kLevel);
  asm volatile("");  // Or gcc drops calls of a function that does nothing but prefetch.
}

}  // namespace pyops::cpu
