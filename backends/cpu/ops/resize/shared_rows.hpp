// Sums along y for a wide kernel, under which each row of the source counts for several lines.
//
// The rows go in segments within which no line begins or ends. A segment is loaded and converted
// once for four lines, and not once for each. Every line still adds its terms in their order, so
// the sums are those of rows.hpp.
#pragma once

#include "cpu/ops/resize/band.hpp"
#include "cpu/ops/resize/lines.hpp"

namespace pyops::cpu::resize {

template <class T>
struct SharedRows {
  using Real = SumType<T>;
  using V = Vec<Real>;
  static constexpr int kLines = 4;
  static constexpr int kUnroll = kVectorRegisters / (2 * kLines);

  const T* first;  // the band's first row, of `length` elements side by side
  int64_t stride, length;
  Real scale;   // of every weight
  Real* spare;  // a line that takes the place of those that a segment lacks

  // Whether a row counts for enough lines. No weight may be 0, unless every element is finite.
  static bool suits(const Band<Real>& band) {
    return band.most_terms * band.targets.size() >= (kLines - 1) * band.sources.size() &&
           (std::is_integral_v<T> || !band.has_zeros);
  }

  [[gnu::noinline]] void sum(const Terms<Real>* terms, int64_t count, Lines<Real> lines) const {
    for (int64_t i = 0; i < count; ++i) std::fill_n(lines[i], round_up(length, V::kSize), Real(0));
    std::fill_n(spare, round_up(length, V::kSize), Real(0));  // Subnormal leftovers would be slow.
    Range live;  // the lines that have begun, and not ended
    for (int64_t row = terms[0].first, end; row < terms[count - 1].end(); row = end) {
      while (live.end < count && terms[live.end].first <= row) ++live.end;
      while (terms[live.begin].end() <= row) ++live.begin;
      end = std::min(row + kMostRows, terms[live.begin].end());
      if (live.end < count) end = std::min(end, terms[live.end].first);
      for (int64_t line = live.begin; line < live.end; line += kLines) {
        Segment segment{first + row * stride, end - row};
        for (int i = 0; i < kLines; ++i) {
          const bool exists = line + i < live.end;
          segment.lines[i] = exists ? lines[line + i] : spare;
          if (!exists) continue;
#pragma GCC unroll 1
          for (int64_t j = 0; j < segment.rows; ++j) {
            segment.weights[j][i] =
                scale * terms[line + i].weights[row + j - terms[line + i].first];
          }
        }
        add(segment);
      }
    }
  }

 private:
  struct Segment {
    const T* top;
    int64_t rows;
    Real* lines[kLines];
    Real weights[kMostRows][kLines];
  };

  PYOPS_INLINE void add(const Segment& segment) const {
    const int64_t bulk = length - length % (kUnroll * V::kSize);
    for (int64_t x = 0; x < bulk; x += kUnroll * V::kSize) add_vectors<kUnroll>(segment, x);
    for_each_vector<V::kSize>(length - bulk,
                              [&](int64_t x, auto... tail) __attribute__((always_inline)) {
                                add_vectors<1>(segment, bulk + x, tail...);
                              });
  }

  template <int kVectors>
  PYOPS_INLINE void add_vectors(const Segment& segment, int64_t x, auto... tail) const {
    constexpr int kSums = kLines * kVectors;
    const auto place = [&](int s) { return segment.lines[s % kLines] + x + s / kLines * V::kSize; };
    V sums[kSums];
    unroll<kSums>([&](int s) { sums[s] = V::load(place(s)); });
    const T* row = segment.top + x;
#pragma GCC unroll 1
    for (int64_t j = 0; j < segment.rows; ++j, row += stride) {
      V values[kVectors];
      unroll<kVectors>([&](int i) {
        if (i * V::kSize * sizeof(T) % kCacheLine == 0)
          prefetch(row + i * V::kSize, segment.rows * stride);
        values[i] = V::load(row + i * V::kSize, tail...);
      });
      unroll<kSums>([&](int s) {
        sums[s] = fma(segment.weights[j][s % kLines], values[s / kLines], sums[s]);
      });
    }
    unroll<kSums>([&](int s) { sums[s].store(place(s)); });
  }
};

}  // namespace pyops::cpu::resize
