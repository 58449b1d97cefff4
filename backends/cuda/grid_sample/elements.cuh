// Reading and writing samples. Rare types share one kernel, which learns the type as it runs.
#pragma once

#include <limits>

#include "cuda/element.cuh"
#include "runtime/image.hpp"

namespace pyops::cuda::grid {

// Any type that can be interpolated.
struct Any {};

// Integers are rounded to even, and saturate.
template <class T, class Real>
__device__ __forceinline__ T to_element(Real sample) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    const int whole = sizeof(Real) == 4 ? __float2int_rn(sample) : __double2int_rn(sample);
    return min(max(whole, int{Limits::min()}), int{Limits::max()});
  } else {
    return narrow<T>(sample);
  }
}

template <class Action>
__device__ __forceinline__ void switch_floating(DType dtype, const Action& action) {
  if (dtype == DType::f32) return action(float{});
  if (dtype == DType::f16) return action(Half{});
  if (dtype == DType::bf16) return action(BFloat16{});
  action(double{});
}

template <class Action>
__device__ __forceinline__ void switch_interpolated(DType dtype, const Action& action) {
  if (dtype <= DType::f64) return switch_floating(dtype, action);
  if (dtype == DType::u8) return action(std::uint8_t{});
  if (dtype == DType::u16) return action(std::uint16_t{});
  if (dtype == DType::i8) return action(std::int8_t{});
  action(std::int16_t{});
}

// A place in an array of T.
template <class T>
struct Cursor {
  T* data;

  __device__ __forceinline__ Cursor(const Array& array) : data(array.as<T>()) {}
  __device__ __forceinline__ Cursor operator+(int64_t offset) const {
    return Array{data + offset};
  }

  // Reads nothing unless `wanted`, and then gives 0.
  template <class Real>
  __device__ __forceinline__ Real read(bool wanted) const {
    return widen(wanted ? fetch(data) : T{});
  }

  template <class Real>
  __device__ __forceinline__ void write(Real sample) const {
    *data = to_element<T>(sample);
  }
};

template <class Real>
__device__ __noinline__ Real read_any(Array array, int64_t offset) {
  Real value;
  switch_interpolated(array.dtype, [&]<class T>(T) { value = widen(fetch(array.as<T>() + offset)); });
  return value;
}

template <>
struct Cursor<Any> {
  Array array;
  int64_t offset;

  __device__ __forceinline__ Cursor(const Array& array, int64_t offset = 0)
      : array(array), offset(offset) {}
  __device__ __forceinline__ Cursor operator+(int64_t more) const { return {array, offset + more}; }

  template <class Real>
  __device__ __forceinline__ Real read(bool wanted) const {
    return wanted ? read_any<Real>(array, offset) : 0;
  }

  template <class Real>
  __device__ __forceinline__ void write(Real sample) const {
    switch_interpolated(array.dtype,
                        [&]<class T>(T) { array.as<T>()[offset] = to_element<T>(sample); });
  }
};

}  // namespace pyops::cuda::grid
