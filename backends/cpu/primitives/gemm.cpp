// A tile of the result stays in registers for the whole depth. Each step loads one row of `b` and
// broadcasts one column of `a`, so `a` may have any strides and is never packed.
#include "cpu/primitives/gemm.hpp"

#include "cpu/primitives/prefetch.hpp"

namespace pyops::cpu {
namespace {

// Narrower tiles need more rows to keep two pipes of latency 4 busy.
constexpr int kNarrowTileRows = 8;
// Few enough lines that the core does not run out of room for its misses.
constexpr int kLookaheadBytes = 12 * kCacheLine;

[[gnu::noinline]] void advance(Lookahead& next) {
  const int64_t bytes = next.row_bytes + kCacheLine;  // A row need not be aligned.
  for (int64_t asked = 0; next.rows > 0 && asked < kLookaheadBytes; asked += bytes) {
    for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch(next.base, next.offset + i);
    next.offset += next.stride, --next.rows;
  }
}

template <bool kLanewise, int kRows, int kVectors, class T>
[[gnu::noinline]] void multiply_tile(const Product<T>& product, int64_t row, int64_t vector) {
  using V = Vec<T>;
  Matrix<const T> a = product.a.from(row, 0), b = product.b.from(0, vector);
  const int64_t b_stride = kLanewise ? b.column_stride : kLanes<T>;
  V sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = T(0);
  // Each tile asks for its share of the next strip, so that the whole of it is in L2 on time.
  constexpr bool kFetches = !kLanewise && kRows == kTileRows && kVectors == kTileVectors;
  const int64_t pace =
      kFetches && product.next_b ? divide_up(kVectors * kLanes<T> * kRows, product.rows) : 0;
  const T* next = pace ? product.next_b : b.data;
  int64_t ahead = row / kRows * pace * product.depth;
  int64_t steps = product.depth;
  do {
    if constexpr (kFetches) prefetch<2>(next, ahead), ahead += pace;
    V right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = V::load(b.data + v * b_stride);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const V left = kLanewise ? V::load(a.at(r, 0)) : V(*a.at(r, 0));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(left, right[v], sums[r][v]);
    }
    a.data += a.column_stride, b.data += b.row_stride;
  } while (--steps);

  const Matrix<T> c = product.c.from(row, vector);
  const bool add = product.add;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    (add ? V::load(c.at(r, v)) + sums[r][v] : sums[r][v]).store(c.at(r, v));
  }
}

// Covers the rows from `row` on with tiles of kRows, and what is left with lower ones.
template <bool kLanewise, int kRows, int kVectors, class T>
void multiply_rows(const Product<T>& product, int64_t row, int64_t vector) {
  for (; row + kRows <= product.rows; row += kRows) {
    if (product.lookahead) advance(*product.lookahead);
    multiply_tile<kLanewise, kRows, kVectors>(product, row, vector);
  }
  if constexpr (kRows > 1) {
    // float64 is rare, and does not repay the time to compile every height.
    constexpr int kLower = sizeof(T) == 8 ? 1 : std::bit_floor(kRows - 1u);
    multiply_rows<kLanewise, kLower, kVectors>(product, row, vector);
  }
}

template <bool kLanewise, int kVectors = kTileVectors, class T>
void multiply_strip(const Product<T>& product, int64_t vector, int64_t vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_strip<kLanewise, kVectors - 1>(product, vector, vectors);
    }
  }
  constexpr int kRows = kVectors == kTileVectors ? kTileRows : kNarrowTileRows;
  multiply_rows<kLanewise, kRows, kVectors>(product, 0, vector);
}

// Strips of `b` are of even width, as a narrow one is bound by its loads.
template <bool kLanewise, class T>
void multiply_strips(const Product<T>& product) {
  int64_t vector = 0;
  for (int64_t strips = divide_up(product.vectors, kTileVectors); strips > 0; --strips) {
    const int64_t vectors = divide_up(product.vectors - vector, strips);
    multiply_strip<kLanewise>(product, vector, vectors);
    vector += vectors;
  }
}

}  // namespace

template <class T>
void multiply(const Product<T>& product) {
  multiply_strips<false>(product);
}

template <class T>
void multiply_lanewise(const Product<T>& product) {
  multiply_strips<true>(product);
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);
template void multiply_lanewise(const Product<float>&);
template void multiply_lanewise(const Product<double>&);

}  // namespace pyops::cpu
