// Reading and writing the elements of an image, of a known type or of Any.
#pragma once

#include <limits>

#include "cuda/primitives/streaming.cuh"
#include "cuda/sampling/kind.cuh"

namespace pyops::cuda::sampling {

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

// An offset is unsigned only so that its partial sums may wrap. The total is a signed number.
template <class T>
__device__ __forceinline__ T* shifted(T* global, unsigned offset) {
  return cuda::shifted(global, int(offset));
}

template <class T>
__device__ __forceinline__ T* shifted(T* global, uint64_t offset) {
  return global + int64_t(offset);
}

// One image of a batch. It is read through the read-only path, so a dependent kernel must not read
// what its primary wrote.
template <class T, class Real>
class Picture {
 public:
  using Index = IndexOf<Real>;
  using Offset = OffsetOf<Real>;

  __device__ __forceinline__ Picture(const Image& image, Index number)
      : array_(image), base_(image.data), start_(number * image.batch_stride) {
    if constexpr (!std::is_same_v<T, Any>) array_.data = image.as<T>() + start_;
  }

  // `beside` is a small constant, which becomes part of the instruction.
  __device__ __forceinline__ Real read(Offset offset, int beside = 0) const {
    if constexpr (std::is_same_v<T, Any>) {
      return read_any(array_, start_ + Index(offset) + beside);
    } else {
      return widen(fetch(shifted(array_.as<T>(), offset) + beside));
    }
  }

  // Starts an element on its way to L2.
  __device__ __forceinline__ void prefetch(Offset offset) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(shifted(array_.as<T>(), offset)));
  }

  // Reads nothing unless `wanted`, and then gives 0.
  __device__ __forceinline__ Real read_if(bool wanted, Offset offset) const {
    if constexpr (std::is_same_v<T, Any>) {
      return wanted ? read(offset) : 0;
    } else {
      return widen(wanted ? fetch(shifted(array_.as<T>(), offset)) : T{});
    }
  }

  __device__ __forceinline__ void write(Offset offset, Real sample) const {
    if constexpr (std::is_same_v<T, Any>) {
      write_any(array_, start_ + Index(offset), sample);
    } else {
      *shifted(array_.as<T>(), offset) = to_element<T>(sample);
    }
  }

  // The same for a sample of kind K. A spline's output may have a narrower type than T, which is
  // that of its coefficients.
  template <class K>
  __device__ __forceinline__ void write_sample(Offset offset, Real sample) const {
    if constexpr (K::kSplines && std::is_same_v<T, float>) {
      if (array_.dtype != DType::f32)
        return write_any({base_, array_.dtype}, start_ + Index(offset), sample);
    }
    write(offset, sample);
  }

 private:
  static __device__ __noinline__ Real read_any(Array array, int64_t offset) {
    Real value;
    switch_interpolated(array.dtype,
                        [&]<class S>(S) { value = widen(fetch(array.as<S>() + offset)); });
    return value;
  }

  static __device__ __noinline__ void write_any(Array array, int64_t offset, Real sample) {
    switch_interpolated(array.dtype,
                        [&]<class S>(S) { array.as<S>()[offset] = to_element<S>(sample); });
  }

  Array array_;
  void* base_;
  int64_t start_;  // from `base_`
};

}  // namespace pyops::cuda::sampling
