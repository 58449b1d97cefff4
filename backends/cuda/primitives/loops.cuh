// A loop nest as a kernel walks it: by the number of an iteration.
#pragma once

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
    loops_[rank_++] = {size, source_stride, destination_stride};
    count *= size;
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

  int64_t count = 1;

 private:
  struct Loop {
    Divisor<int64_t> size;
    int64_t source_stride, destination_stride;
  };
  int rank_ = 0;
  Loop loops_[PYOPS_MAX_RANK + 1];  // one more for the units of an element
};

}  // namespace pyops::cuda
