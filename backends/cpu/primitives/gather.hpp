// A vector from elements that lie anywhere. It takes plain loads, as the gather instruction is slow
// on many processors, and has no form for the half types.
#pragma once

#include "cpu/primitives/simd.hpp"

namespace pyops::cpu {

// Lane i is base[offsets[i]].
template <class V, class S, class Offset>
PYOPS_INLINE V load_each(const S* base, const Offset* offsets) {
  const auto* bits = reinterpret_cast<const typename V::template Bits<S>*>(base);
  return [&]<int... kI>(std::integer_sequence<int, kI...>) __attribute__((always_inline)) {
    return V::template decode<S>(typename V::template Stored<S>{bits[offsets[kI]]...});
  }(std::make_integer_sequence<int, V::kSize>{});
}

}  // namespace pyops::cpu
