// What lets one header serve host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PYOPS_INLINE __host__ __device__ __forceinline__
#else
#define PYOPS_INLINE inline __attribute__((always_inline))
#endif

namespace pyops {

using std::int32_t;
using std::int64_t;
using std::uint64_t;

// For a >= 0 and b > 0.
PYOPS_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
PYOPS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace pyops
