// The steps that all sums in fixed point share. Integer additions do not round, so such a sum does
// not depend on the order of its terms.
#pragma once

#include <type_traits>

namespace pyops::cuda {

// A sum with this has a whole number in its low bits.
inline constexpr float kWhole = 0x1.8p23f;

// The 32 bits with a number's sign, exponent and leading digits. As integers, those of magnitudes
// have the magnitudes' order.
template <class Real>
struct TopWord {
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  static constexpr int kBias = kSingle ? 127 : 1023, kShift = kSingle ? 23 : 20;
  static constexpr int kInfinite = (2 * kBias + 1) << kShift;  // and the exponent's mask

  static __device__ __forceinline__ int of(Real value) {
    return kSingle ? __float_as_int(value) : __double2hiint(value);
  }

  static __device__ __forceinline__ Real number(int word) {
    if constexpr (kSingle) return __int_as_float(word);
    return __hiloint2double(word, 0);
  }

  static __device__ __forceinline__ Real power_of_two(int biased) {
    return number(biased << kShift);
  }
};

// Adds atomically, and returns a negative number if the signed sum wrapped.
template <class Integer>
__device__ __forceinline__ Integer add_wrapping(Integer* sum, Integer addend) {
  using Unsigned = std::make_unsigned_t<Integer>;
  const Unsigned before = atomicAdd(reinterpret_cast<Unsigned*>(sum), Unsigned(addend));
  const Unsigned after = before + addend;
  return (before ^ after) & (addend ^ after);
}

}  // namespace pyops::cuda
