// Launching kernels, and finding a thread's work.
#pragma once

#include <bit>
#include <type_traits>

#include "cuda/primitives/access.hpp"
#include "cuda/runtime/device.hpp"

namespace pyops::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

// The threads that a multiprocessor is sure to hold, for launch bounds.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
inline constexpr int kResidentThreads = 2048;
#else
inline constexpr int kResidentThreads = 1024;
#endif

// Queues a kernel on the context's stream. An empty grid does nothing.
template <class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), const Grid& grid,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_untyped(context, reinterpret_cast<const void*>(kernel), grid, pointers);
}

// At least one thread for each item.
inline Grid cover(int64_t items, int threads = 256) { return {divide_up(items, threads), threads}; }

__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Numbers that count backwards, for a pass that runs before or after an operator's main kernel. The
// main kernel goes through memory forwards. So a pass before it leaves in L2 what it reads first,
// and a pass after it finds there what it wrote last.
__device__ __forceinline__ int64_t block_from_end() { return gridDim.x - 1 - blockIdx.x; }
__device__ __forceinline__ int64_t thread_from_end() {
  return block_from_end() * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int step = kWarp / 2; step; step /= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
#endif
}

// Gives each lane the sum over its team: a run of `lanes` lanes, which is a power of two. The whole
// warp calls this.
template <class Real>
__device__ __forceinline__ Real team_sum(Real value, int lanes = kWarp) {
  for (int step = lanes / 2; step; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// Calls action(Int{}) with the integer type of a kernel's counters and offsets.
template <class Action>
void with_counter(bool narrow, const Action& action) {
  narrow ? action(int32_t{}) : action(int64_t{});
}

// The block's dynamic shared memory.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// Division by a positive number that is known before the launch, as a multiplication and a shift.
// Int is int32_t or int64_t, and dividends are not negative.
template <class Int>
class Divisor {
  using Unsigned = std::make_unsigned_t<Int>;

 public:
  struct Result {
    Int quotient, remainder;
  };

  Divisor(int64_t value = 1)
      : value(static_cast<Int>(value)), shift_(std::bit_width(static_cast<Unsigned>(value - 1))) {
    const __uint128_t excess = (__uint128_t{1} << shift_) - value;
    multiplier_ = static_cast<Unsigned>((excess << 8 * sizeof(Int)) / value + 1);
  }

  __device__ __forceinline__ Int quotient(Int dividend) const {
    const Unsigned n = dividend;
    if constexpr (sizeof(Int) == 4) {
      return (__umulhi(n, multiplier_) + n) >> shift_;
    } else {
      return (__umul64hi(n, multiplier_) + n) >> shift_;
    }
  }

  __device__ __forceinline__ Result divide(Int dividend) const {
    const Int whole = quotient(dividend);
    return {whole, dividend - whole * value};
  }

  Int value;

 private:
  int shift_;
  Unsigned multiplier_;
};

}  // namespace pyops::cuda
