// Weighted sums of whole rows: the only code here that touches the images, and converts their type.
#pragma once

#include "cpu/ops/resize/band.hpp"
#include "cpu/ops/resize/lines.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/primitives/stream.hpp"

namespace pyops::cpu::resize {

// A row of the source: one contiguous run, or one for each pixel if there are gaps between them.
struct RowShape {
  int64_t runs, run_length, run_stride;
};

// The rows of the source that make one line: those of a few y, in each of a few z.
template <class T>
struct SourceRows {
  using Real = SumType<T>;
  using V = Vec<Real>;
  // Vectors that share a weight.
  static constexpr int kUnroll = 4;

  const T* first;
  Terms<Real> y, z;
  int64_t y_stride, z_stride;
  int64_t ahead;  // to the rows of a later line, which are prefetched

  // `carried` is a spare line, needed for more than kShortSum rows.
  PYOPS_INLINE void sum(const RowShape& shape, Real* line, Real* carried) const {
    if (y.count * z.count > kShortSum) [[unlikely]] {
      return SourceRows(*this).sum_with_carries(RowShape(shape), line, carried);
    }
    sum_few(shape, line);
  }

  PYOPS_INLINE void sum_few(const RowShape& shape, Real* line) const {
    int64_t j = 0;
    do {
      rows_from(j).add(shape, j > 0, line);
    } while ((j += kMostRows) < y.count);
  }

  // Makes `count` lines from consecutive rows alone, in each of one or two z, and ignores `y`.
  // That covers most enlarging, where a short line would spend more on the loops of sum() than on
  // its elements.
  PYOPS_INLINE void blend(int64_t length, int64_t count, Lines<Real> lines) const {
    const bool two = z.count == 2;
    const V near = z.weights[0], far = z.weights[two];
    for (int64_t j = 0; j < count; ++j) {
      const T* row = first + j * y_stride;
      Real* line = lines[j];
      const auto step = [&](int64_t x, auto... tail) __attribute__((always_inline)) {
        prefetch(row + x, ahead + two * z_stride);  // The near slice was the far one before.
        const V value = near * V::load(row + x, tail...);
        (two ? fma(far, V::load(row + z_stride + x, tail...), value) : value).store(line + x);
      };
      for_each_vector<V::kSize>(length, step);
    }
  }

 private:
  PYOPS_INLINE SourceRows rows_from(int64_t j) const {
    SourceRows part = *this;
    part.first += j * y_stride;
    part.y = {0, std::min(kMostRows, y.count - j), y.weights + j};
    if (y.count > kMostRows) part.ahead = kMostRows * y_stride;
    return part;
  }

  [[gnu::noinline]] void sum_with_carries(const RowShape& shape, Real* line, Real* carried) const {
    constexpr int64_t kRowsPerCarry = kShortSum / 2, kMostSlices = kRowsPerCarry / kMostRows;
    const int64_t length = shape.runs * shape.run_length;
    int64_t pending = 0, carries = 0;
    for (int64_t k = 0; k < z.count; k += kMostSlices) {
      for (int64_t j = 0; j < y.count; j += kMostRows) {
        if (pending >= kRowsPerCarry) carry(line, carried, length, carries++ == 0), pending = 0;
        SourceRows part = rows_from(j);
        part.first += k * z_stride;
        part.z = {0, std::min(kMostSlices, z.count - k), z.weights + k};
        part.add(shape, k > 0 || j > 0, line);
        pending += part.y.count * part.z.count;
      }
    }
    if (carries > 0) add_carried(line, carried, length);
  }

  // A run's last vector spills over into the next run, but leaves what that holds unchanged.
  PYOPS_INLINE void add(const RowShape& shape, bool onto_line, Real* line) const {
    const int64_t length = shape.run_length, bulk = length - length % (kUnroll * V::kSize);
    for (int64_t run = 0; run < shape.runs; ++run, line += length) {
      const T* source = first + run * shape.run_stride;
      for (int64_t x = 0; x < bulk; x += kUnroll * V::kSize) {
        add_vectors<kUnroll>(source + x, onto_line, line + x);
      }
      for_each_vector<V::kSize>(
          length - bulk, [&](int64_t x, auto... tail) __attribute__((always_inline)) {
            add_vectors<1>(source + bulk + x, onto_line, line + bulk + x, tail...);
          });
    }
  }

  template <int kVectors>
  PYOPS_INLINE void add_vectors(const T* source, bool onto_line, Real* line, auto... tail) const {
    V total[kVectors];
    unroll<kVectors>([&](int i) { total[i] = onto_line ? V::load(line + i * V::kSize) : V(0); });
    for (int64_t k = 0; k < z.count; ++k) {
      for (int64_t j = 0; j < y.count; ++j) {
        const T* row = source + k * z_stride + j * y_stride;
        const Real product = z.weights[k] * y.weights[j];
        if (!std::is_integral_v<T> && product == 0) continue;
        const V weight = product;
        unroll<kVectors>([&](int i) {
          if (i * V::kSize * sizeof(T) % kCacheLine == 0) prefetch(row + i * V::kSize, ahead);
          total[i] = fma(weight, V::load(row + i * V::kSize, tail...), total[i]);
        });
      }
    }
    unroll<kVectors>([&](int i) { total[i].store(line + i * V::kSize); });
  }
};

// Enough for every table whose targets outnumber its sources.
inline constexpr int kMostLinesInRow = 8;

// Writes the rows of the result.
template <class T>
class TargetRows {
  using Real = SumType<T>;
  using V = Vec<Real>;
  // A shorter row that does not fill whole cache lines has too few of them to stream.
  static constexpr int64_t kLongRowBytes = 1024;
  static constexpr int64_t kPrefetchBytes = 4096;

 public:
  TargetRows(const Image& image, int64_t length) : length_(length), large_(is_streamed(image)) {
    const int64_t bytes = length * sizeof(T);
    const bool aligned = (reinterpret_cast<std::uintptr_t>(image.data) | bytes) % kCacheLine == 0;
    streamed_ = large_ && (aligned || bytes >= kLongRowBytes);
  }

  // The sum of some lines, of which line(k) gives the k-th. There are at most kMostLinesInRow.
  template <class Line>
  PYOPS_INLINE void blend(const Terms<Real>& terms, bool has_zeros, const Line& line,
                          T* row) const {
    if (terms.count == 2 && !has_zeros) {
      const V a = terms.weights[0], b = terms.weights[1];
      const Real *first = line(0), *second = line(1);
      return write(row, [&](int64_t x, auto...) {
        return fma(b, V::load(second + x), a * V::load(first + x));
      });
    }
    if (terms.count == 1 && !has_zeros) return scale(terms.weights[0], line(0), row);
    Real weights[kMostLinesInRow];
    const Real* lines[kMostLinesInRow];
    int count = 0;
    for (int k = 0; k < terms.count; ++k) {
      weights[count] = terms.weights[k], lines[count] = line(k);
      count += terms.weights[k] != 0;
    }
    TargetRows(*this).blend_many(weights, lines, count, row);
  }

  PYOPS_INLINE void scale(V weight, const Real* line, T* row) const {
    write(row, [&](int64_t x, auto...) { return weight * V::load(line + x); });
  }

 private:
  [[gnu::noinline]] void blend_many(const Real* weights, const Real* const* lines, int count,
                                    T* row) const {
    if (count == 0) return void(std::fill_n(row, length_, T{}));
    if (count == 4) {  // a cubic
      const V a = weights[0], b = weights[1], c = weights[2], d = weights[3];
      const Real *p = lines[0], *q = lines[1], *r = lines[2], *s = lines[3];
      return write(row, [&](int64_t x, auto...) {
        const V half = fma(b, V::load(q + x), a * V::load(p + x));
        return fma(d, V::load(s + x), fma(c, V::load(r + x), half));
      });
    }
    write(row, [&](int64_t x, auto...) {
      V sum = weights[0] * V::load(lines[0] + x);
      for (int k = 1; k < count; ++k) sum = fma(weights[k], V::load(lines[k] + x), sum);
      return sum;
    });
  }

  // value(x) is the vector from x on. Unless it streams, the last vector overlaps the one before
  // it, since masked stores are slow on many processors.
  template <class Value>
  PYOPS_INLINE void write(T* row, const Value& value) const {
    if constexpr (sizeof(T) > 1) {  // A quarter of a register streams slowly.
      if (streamed_) return stream_run<V>(row, length_, value);
    }
    const int64_t last = length_ - V::kSize;
    if (last < 0) return value(0).store(row, static_cast<int>(length_));
    for (int64_t x = 0; x < last; x += V::kSize) {
      if (large_) prefetch(row + x, kPrefetchBytes / sizeof(T));
      value(x).store(row + x);
    }
    if (large_) prefetch(row + last, kPrefetchBytes / sizeof(T));
    value(last).store(row + last);
  }

  int64_t length_;
  bool large_, streamed_;
};

}  // namespace pyops::cpu::resize
