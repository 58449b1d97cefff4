// Element types, as values and as C++ types.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "runtime/error.hpp"
#include "runtime/portable.hpp"

namespace pyops {

enum class DType : std::uint8_t {
  f16,
  bf16,
  f32,
  f64,
  c64,
  c128,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  boolean
};

struct DTypeInfo {
  const char* name;
  std::uint8_t code, bits;
};

inline constexpr DTypeInfo kDTypes[] = {
    {"float16", PYOPS_FLOAT, 16},     {"bfloat16", PYOPS_BFLOAT, 16},
    {"float32", PYOPS_FLOAT, 32},     {"float64", PYOPS_FLOAT, 64},
    {"complex64", PYOPS_COMPLEX, 64}, {"complex128", PYOPS_COMPLEX, 128},
    {"int8", PYOPS_INT, 8},           {"int16", PYOPS_INT, 16},
    {"int32", PYOPS_INT, 32},         {"int64", PYOPS_INT, 64},
    {"uint8", PYOPS_UINT, 8},         {"uint16", PYOPS_UINT, 16},
    {"uint32", PYOPS_UINT, 32},       {"uint64", PYOPS_UINT, 64},
    {"bool", PYOPS_BOOL, 8}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }
constexpr int size_of(DType dtype) { return info(dtype).bits / 8; }
constexpr bool is_floating(DType dtype) { return dtype <= DType::f64; }
constexpr bool is_complex(DType dtype) { return dtype == DType::c64 || dtype == DType::c128; }
constexpr bool is_half(DType dtype) { return dtype <= DType::bf16; }
// The type in which sums of floating `dtype` are kept.
constexpr DType sum_dtype(DType dtype) { return is_half(dtype) ? DType::f32 : dtype; }

inline Text& operator<<(Text& text, DType dtype) { return text << info(dtype).name; }

// Storage only: arithmetic on these happens in float.
struct Half {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

template <class Real>
struct Complex {
  Real real, imag;
};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The type in which samples of a T are summed.
template <class T>
using SumType = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType dtype_of() {
  using std::is_same_v;
  if constexpr (is_same_v<T, Half>)
    return DType::f16;
  else if constexpr (is_same_v<T, BFloat16>)
    return DType::bf16;
  else if constexpr (is_same_v<T, float>)
    return DType::f32;
  else if constexpr (is_same_v<T, double>)
    return DType::f64;
  else if constexpr (is_same_v<T, Complex<float>>)
    return DType::c64;
  else if constexpr (is_same_v<T, Complex<double>>)
    return DType::c128;
  else {
    const DType first = std::is_signed_v<T> ? DType::i8 : DType::u8;
    return DType(static_cast<int>(first) + std::countr_zero(sizeof(T)));
  }
}

// Calls action(T{}) with the one of Types that `dtype` names.
template <class... Types, class Action>
void with_type(DType dtype, Action&& action) {
  if (!((dtype == dtype_of<Types>() && (action(Types{}), true)) || ...)) {
    fail(PYOPS_ERROR_UNSUPPORTED, "this backend has no kernel for ", dtype);
  }
}

template <class Action>
void with_floating_type(DType dtype, Action&& action) {
  with_type<float, double, Half, BFloat16>(dtype, action);
}

// For kernels that only move values: the unsigned integer of the same size, at most 8 bytes.
constexpr DType bits_dtype(DType dtype) {
  return DType(static_cast<int>(DType::u8) + std::countr_zero(unsigned(size_of(dtype))));
}

}  // namespace pyops
