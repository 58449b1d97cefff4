// Matrix products on operands that are in cache. Callers choose the blocks and the threads.
#pragma once

#include "cpu/primitives/matrix.hpp"
#include "cpu/primitives/simd.hpp"

namespace pyops::cpu {

// The register tile leaves room for one row of `b` and an element of `a`.
inline constexpr int kTileVectors = kVectorRegisters / 8, kTileRows = 6;

// Rows of memory that will be needed soon. The caches have little to do during a product, so it
// asks for a few of these before each register tile.
struct Lookahead {
  const char* base = nullptr;
  int64_t rows = 0, row_bytes = 0, stride = 0, offset = 0;
};

// c = a b, or c += a b. A column of `b` and `c` is a whole vector, and their column strides lead
// from one vector to the next. In a lanewise product the elements of `a` are vectors too, so that
// each lane multiplies matrices of its own.
template <class T>
struct Product {
  Matrix<const T> a, b;
  Matrix<T> c;
  int64_t rows, depth, vectors;
  bool add;
  Lookahead* lookahead;  // optional
  // Optional: the `b` of the next product, if this one's is a single contiguous strip of its size.
  const T* next_b;
};

// The vectors of a row of `b` are adjacent. An element's bits depend on the depth alone, and not on
// the tile that it falls in.
template <class T>
void multiply(const Product<T>& product);

template <class T>
void multiply_lanewise(const Product<T>& product);

}  // namespace pyops::cpu
