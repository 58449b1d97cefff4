// What a lane type V offers beside its operators, for float and double. A SIMD class has the same.
#pragma once

#include <cmath>
#include <limits>

#include "runtime/portable.hpp"

namespace pyops {

template <class T>
PYOPS_INLINE T select(bool mask, T yes, T no) {
  return mask ? yes : no;
}
PYOPS_INLINE int32_t to_index(float whole) { return static_cast<int32_t>(whole); }
PYOPS_INLINE int64_t to_index(double whole) { return static_cast<int64_t>(whole); }

// A NaN becomes `low`.
template <class T>
  requires std::is_floating_point_v<T>
PYOPS_INLINE T clip(T value, T low, T high) {
#ifdef __CUDA_ARCH__
  return fmin(fmax(value, low), high);
#else
  const T raised = value > low ? value : low;
  return raised < high ? raised : high;
#endif
}

// A product that is never fused into a following sum. Host code is built without contraction.
template <class T>
PYOPS_INLINE T unfused_product(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>)
    return __fmul_rn(a, b);
  else if constexpr (std::is_same_v<T, double>)
    return __dmul_rn(a, b);
  else
#endif
    return a * b;
}

using std::fabs;
using std::floor;
using std::rint;
using std::trunc;

// One term of a sum over taps, where a weight of 0 adds nothing. See Point for when to use it.
template <class V>
PYOPS_INLINE V weighted(V weight, V value) {
  return select(weight != V(0), weight * value, V(0));
}

}  // namespace pyops
