// Scalar conversions of the half types on the host. Narrowing rounds to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/dtype.hpp"

namespace pyops {

inline float widen(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value.bits} << 16); }

inline float widen(Half value) {
  const std::uint32_t sign = std::uint32_t{value.bits & 0x8000u} << 16;
  const std::uint32_t shifted = std::uint32_t{value.bits & 0x7fffu} << 13;
  // The product corrects the exponent's bias, and normalises subnormals.
  const float finite = std::bit_cast<float>(shifted) * 0x1p112f;
  const std::uint32_t special = finite >= 65536.0f ? 0x7f800000u : 0;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(finite) | special | sign);
}

// Other types are as wide as their arithmetic.
template <class T>
T widen(T value) {
  return value;
}

template <class T, class From>
T narrow(From wide) {
  if constexpr (kIsHalf<T>) {
    const float value = static_cast<float>(wide);
    const auto bits = std::bit_cast<std::uint32_t>(value);
    if constexpr (std::is_same_v<T, BFloat16>) {
      const std::uint32_t rounded = bits + 0x7fffu + ((bits >> 16) & 1);
      return {static_cast<std::uint16_t>((value != value ? bits | 0x400000u : rounded) >> 16)};
    } else {
      const std::uint32_t magnitude = bits & 0x7fffffffu;
      std::uint32_t half;
      if (magnitude >= 0x47800000u) {
        half = value != value ? 0x7e00u : 0x7c00u;
      } else if (magnitude < 0x38800000u) {
        // Next to 0.5, float's spacing is that of a subnormal half, so the sum does the rounding.
        half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
      } else {
        half = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13) & 1)) >> 13;
      }
      return {static_cast<std::uint16_t>(half | ((bits >> 16) & 0x8000u))};
    }
  } else {
    return static_cast<T>(wide);
  }
}

}  // namespace pyops
