// The tables of a call (ops/resize_table.hpp), worked out on the device and stored there.
#pragma once

#include <limits>

#include "cuda/ops/resize/passes.hpp"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda::resizing {

// One axis. Its targets come in groups, which share a span of sources:
//
//   weights[(k * groups + group) * group_size + i]   of source k of the span, for target i
//
// So neighbouring groups read neighbouring weights. Those of sources that a target lacks are 0.
struct StoredTable {
  struct alignas(16) Sources {
    int64_t first, count;
  };

  Sources* sources;
  void* weights;
  int64_t groups;

  template <class Real, int kGroupSize = 1>
  __device__ __forceinline__ const Pack<Real, kGroupSize>* weights_of(int64_t group) const {
    return static_cast<const Pack<Real, kGroupSize>*>(weights) + group;
  }
};

// Queues the kernels that fill them in. The kernel that reads them is their dependent.
class StoredTables {
 public:
  // Groups have one target along x and z.
  StoredTables(const Context& context, const Problem& problem, int rows_per_group);

  StoredTable axis[3];

 private:
  Workspace<char> memory_;
};

// Calls action(to) with the array's elements, as one of the types that sum in Real.
template <class Real, class Action>
__device__ __forceinline__ void with_elements(const Array& array, const Action& action) {
  if constexpr (std::is_same_v<Real, double>) {
    action(array.as<double>());
  } else {
    if (array.dtype == DType::f32) return action(array.as<float>());
    if (array.dtype == DType::u8) return action(array.as<std::uint8_t>());
    if (array.dtype == DType::f16) return action(array.as<Half>());
    if (array.dtype == DType::bf16) return action(array.as<BFloat16>());
    if (array.dtype == DType::u16) return action(array.as<std::uint16_t>());
    if (array.dtype == DType::i16) return action(array.as<std::int16_t>());
    action(array.as<std::int8_t>());
  }
}

// Integers are rounded to even, and saturate.
template <class T, class Real>
__device__ __forceinline__ void put(T* target, Real value) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    *target = min(max(__float2int_rn(value), int{Limits::min()}), int{Limits::max()});
  } else {
    *target = narrow<T>(value);
  }
}

// sum + weight * value, unless the weight is 0 and the value could be NaN or infinite.
template <bool kFinite = false, class Real>
__device__ __forceinline__ void add_term(Real& sum, Real weight, Real value) {
  if (kFinite || weight != 0) sum = fma(weight, value, sum);
}

}  // namespace pyops::cuda::resizing
