// Rows in scratch memory, in the type of the sums, which the steps of a resize hand to each other.
#pragma once

#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "runtime/carver.hpp"

namespace pyops::cpu::resize {

// Of the source, that are read at a time. More would be more streams than the caches keep apart.
inline constexpr int64_t kMostRows = 8;

// Lines are aligned, and each is followed by kSlack vectors that may be read and written.
template <class Real>
struct Lines {
  static constexpr int kSlack = 4;

  Real* data;
  int64_t pitch;

  PYOPS_INLINE Real* operator[](int64_t line) const { return data + line * pitch; }

  // An odd number of cache lines spreads a column over all the sets of a cache.
  static int64_t pitch_for(int64_t elements) {
    constexpr int64_t kUnit = kCacheLine / sizeof(Real);
    return (divide_up(elements + kSlack * kLanes<Real>, kUnit) | 1) * kUnit;
  }

  static Lines take(int64_t elements, int64_t count, Carver& carver) {
    const int64_t pitch = pitch_for(elements);
    return {carver.take<Real>(count * pitch), pitch};
  }
};

}  // namespace pyops::cpu::resize
