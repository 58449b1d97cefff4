// One thread's sums of any number of terms.
//
// A float that takes thousands of terms one after another loses digits, and most cards are slow at
// doubles. So terms are summed in short blocks, and only those in double.
#pragma once

#include <cstdint>

namespace pyops::cuda {

template <class Real, int kCount>
class LongSums {
 public:
  // add(item, Real* sums) adds an item's terms. Items go from `first` to below `end`, by `step`.
  template <int kUnrolled = 1, class Add>
  __device__ __forceinline__ void add_up(int64_t first, int64_t end, int64_t step, const Add& add) {
    constexpr int kBlockItems = 32;
#pragma unroll 1
    for (; first < end; first += kBlockItems * step) {
      const int64_t block_end = min(first + kBlockItems * step, end);
      Real block[kCount] = {};
#pragma unroll(kUnrolled)
      for (int64_t item = first; item < block_end; item += step) add(item, block);
      for (int i = 0; i < kCount; ++i) totals_[i] += block[i];
    }
  }

  __device__ __forceinline__ Real operator[](int i) const { return totals_[i]; }

 private:
  double totals_[kCount] = {};
};

}  // namespace pyops::cuda
