// Weighted sums of whole rows: the only code here that touches the images, and converts their type.
#pragma once

#include "cpu/prefetch.hpp"
#include "cpu/simd.hpp"
#include "cpu/upsample/band.hpp"

namespace pyops::cpu::upsample {

// A row of the source: one contiguous run, or one for each pixel if there are gaps between them.
struct RowShape {
  int64_t runs, run_length, run_stride;
};

// Sums rows of the source into a line, a few at a time, so that each is read from end to end.
template <class T>
class RowSum {
  using Real = SumType<T>;
  using V = Vec<Real>;
  // More would only be more streams for the prefetcher to follow.
  static constexpr int kGroup = 4;

 public:
  // The rows of the next line lie `ahead` elements further on.
  RowSum(const RowShape& shape, int64_t ahead, Real* line)
      : shape_(shape), ahead_(ahead), line_(line) {}

  PYOPS_INLINE void add(const T* row, Real weight) {
    rows_[count_] = row;
    weights_[count_] = weight;
    if (++count_ == kGroup) flush();
  }

  PYOPS_INLINE void finish() {
    if (count_ > 0)
      flush();
    else if (!started_)
      std::fill_n(line_, shape_.runs * shape_.run_length, Real(0));
  }

 private:
  PYOPS_INLINE void flush() {
    unroll<kGroup>([&]<class Less>(Less) {
      if (count_ == Less{} + 1) sum<Less{} + 1>();
    });
    count_ = 0;
    started_ = true;
  }

  template <int kRows>
  [[gnu::noinline]] void sum() const {
    const RowShape shape = shape_;
    const int64_t ahead = ahead_;
    const bool started = started_;
    const T* rows[kRows];
    V weights[kRows];
    unroll<kRows>([&](int k) { rows[k] = rows_[k], weights[k] = weights_[k]; });
    Real* line = line_;
    for (int64_t run = 0; run < shape.runs; ++run, line += shape.run_length) {
      const auto step = [&](int64_t x, auto... count) __attribute__((always_inline)) {
        V total = started ? V::load(line + x) : V(0);
        unroll<kRows>([&](int k) {
          const T* at = rows[k] + run * shape.run_stride + x;
          prefetch(at, ahead);
          total = fma(weights[k], V::load(at, count...), total);
        });
        total.store(line + x);
      };
      for_each_vector<V::kSize>(shape.run_length, step);
    }
  }

  const RowShape& shape_;
  int64_t ahead_;
  Real* line_;
  const T* rows_[kGroup];
  Real weights_[kGroup];
  int count_ = 0;
  bool started_ = false;
};

// Writes value(x), the vector from x on, to a row. The last vector overlaps the one before it,
// since masked stores are slow on many processors.
template <class T, class Value>
PYOPS_INLINE void write_row(T* row, int64_t length, const Value& value) {
  constexpr int kWidth = kLanes<SumType<T>>;
  const int64_t last = length - kWidth;
  if (last < 0) return value(0).store(row, static_cast<int>(length));
  for (int64_t x = 0; x < last; x += kWidth) value(x).store(row + x);
  value(last).store(row + last);
}

// Writes a row of the result from at most two lines.
template <class T, class Real>
PYOPS_INLINE void blend_lines(const Terms<Real>& terms, const Real* first, const Real* second,
                              T* row, int64_t length) {
  using V = Vec<Real>;
  if (terms.count == 2) {
    const V a = terms.weights[0], b = terms.weights[1];
    write_row(row, length,
              [&](int64_t x) { return fma(b, V::load(second + x), a * V::load(first + x)); });
  } else if (terms.count == 1) {
    const V a = terms.weights[0];
    write_row(row, length, [&](int64_t x) { return a * V::load(first + x); });
  } else {
    std::fill_n(row, length, T{});
  }
}

}  // namespace pyops::cpu::upsample
