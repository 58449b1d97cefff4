// A loop nest as a kernel walks it: by the number of an iteration.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "cuda/runtime/launch.cuh"

namespace pyops::cuda {

class Nest {
 public:
  struct Offsets {
    int64_t source = 0, destination = 0;
  };

  // The loops from `first` outwards, which may be none.
  explicit Nest(const Loops& loops, int first = 0) {
    for (int a = first; a < loops.rank; ++a) {
      add(loops.size[a], loops.source_stride[a], loops.destination_stride[a]);
    }
  }

  // Adds an outermost loop.
  void add(int64_t size, int64_t source_stride, int64_t destination_stride) {
    loops_[rank_++] = {size, std::min(size, kNarrowLimit), source_stride, destination_stride};
    count *= size;
    reach_ += (size - 1) * std::max(std::abs(source_stride), std::abs(destination_stride));
  }

  __device__ __forceinline__ Offsets offsets(int64_t iteration) const {
    Offsets sum;
#pragma unroll 1
    for (int a = 0; a < rank_; ++a) {
      const auto [outer, index] = loops_[a].size.divide(iteration);
      sum.source += index * loops_[a].source_stride;
      sum.destination += index * loops_[a].destination_stride;
      iteration = outer;
    }
    return sum;
  }

  // The same for several iterations `step` apart, whose numbers and offsets fit 32 bits.
  template <int kCount>
  __device__ __forceinline__ void offsets(int first, int step, int (&source)[kCount],
                                          int (&destination)[kCount]) const {
    int rest[kCount];
    for (int k = 0; k < kCount; ++k) rest[k] = first + k * step, source[k] = destination[k] = 0;
#pragma unroll 1
    for (int a = 0; a < rank_; ++a) {
      for (int k = 0; k < kCount; ++k) {
        const auto [outer, index] = loops_[a].narrow_size.divide(rest[k]);
        source[k] += index * unsigned(loops_[a].source_stride);
        destination[k] += index * unsigned(loops_[a].destination_stride);
        rest[k] = outer;
      }
    }
  }
  PYOPS_INLINE bool is_narrow() const { return count < kNarrowLimit && reach_ < kNarrowLimit; }

  // Whether it is one loop, and that one's stride.
  PYOPS_INLINE bool is_line() const { return rank_ == 1; }
  PYOPS_INLINE int64_t source_step() const { return loops_[0].source_stride; }

  int64_t count = 1;

 private:
  struct Loop {
    Divisor<int64_t> size;
    Divisor<int32_t> narrow_size;
    int64_t source_stride, destination_stride;
  };
  int rank_ = 0;
  int64_t reach_ = 0;
  Loop loops_[PYOPS_MAX_RANK + 1];  // one more for the units of an element
};

}  // namespace pyops::cuda
