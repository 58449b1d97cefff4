// Strided views of matrices, and copies between them on the calling thread.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"

namespace pyops::cpu {

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride = 1;

  PYOPS_INLINE T* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  PYOPS_INLINE Matrix from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  PYOPS_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
  PYOPS_INLINE operator Matrix<const T>() const { return {data, row_stride, column_stride}; }
};

// Converts between floating types. Both column strides are 1.
template <class From, class To>
void copy_rows(Matrix<const From> source, Matrix<To> destination, int64_t rows, int64_t columns) {
  using V = Vec<std::common_type_t<SumType<From>, SumType<To>>>;
  for (int64_t r = 0; r < rows; ++r) {
    const From* from = source.at(r, 0);
    To* to = destination.at(r, 0);
    for_each_vector<V::kSize>(columns, [&](int64_t c, auto... tail) {
      V::load(from + c, tail...).store(to + c, tail...);
    });
  }
}

// Transposes up to a vector's width of rows and columns in registers. The strides are as below.
template <class V, class From, class To>
PYOPS_INLINE void transpose_block(Matrix<const From> source, Matrix<To> destination, int rows,
                                  int columns) {
  V block[V::kSize];
#pragma GCC unroll 16
  for (int i = 0; i < V::kSize; ++i) {
    const From* column = source.data + std::min(i, columns - 1) * source.column_stride;
    block[i] = rows == V::kSize ? V::load(column) : V::load(column, rows);
  }
  transpose(block);
#pragma GCC unroll 16
  for (int i = 0; i < V::kSize; ++i) {
    To* row = destination.data + i * destination.row_stride;
    if (i < rows) columns == V::kSize ? block[i].store(row) : block[i].store(row, columns);
  }
}

// The lanes in which elements are transposed. Integers keep their bits, and so stand for any type.
template <class T>
using TransposedLane =
    std::conditional_t<std::is_integral_v<T>,
                       std::conditional_t<sizeof(T) == 8, uint64_t, std::uint32_t>, SumType<T>>;

// For a source with a row stride of 1, and a destination with a column stride of 1.
template <class From, class To>
PYOPS_INLINE void transpose_matrix(Matrix<const From> source, Matrix<To> destination, int64_t rows,
                                   int64_t columns) {
  using V = Vec<TransposedLane<From>>;
  constexpr int64_t kN = V::kSize;
  const int height = std::min(kN, rows), width = std::min(kN, columns);
  const auto block = [&](int64_t r, int64_t c) __attribute__((always_inline)) {
    // The last block of each side overlaps the one before it.
    r = std::min(r, rows - height), c = std::min(c, columns - width);
    const auto from = source.from(r, c);
    const auto to = destination.from(r, c);
    if (height == kN && width == kN) return transpose_block<V>(from, to, kN, kN);
    transpose_block<V>(from, to, height, width);
  };
  // The side with the wider stride is walked along its lines, as a few sequential streams.
  const bool down = std::abs(source.column_stride) > std::abs(destination.row_stride);
  for (int64_t outer = 0; outer < (down ? columns : rows); outer += kN) {
    for (int64_t inner = 0; inner < (down ? rows : columns); inner += kN) {
      block(down ? inner : outer, down ? outer : inner);
    }
  }
}

// Takes any strides, and is vectorised if each side has one of 1.
template <class From, class To>
[[gnu::noinline]] void copy_matrix(Matrix<const From> source, Matrix<To> destination, int64_t rows,
                                   int64_t columns) {
  if (destination.row_stride == 1 && (destination.column_stride != 1 || columns == 1)) {
    source = source.transposed(), destination = destination.transposed();
    std::swap(rows, columns);
  }
  if (destination.column_stride == 1 && source.column_stride == 1) {
    copy_rows(source, destination, rows, columns);
  } else if (destination.column_stride == 1 && source.row_stride == 1) {
    transpose_matrix(source, destination, rows, columns);
  } else {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) {
        *destination.at(r, c) = narrow<To>(widen(*source.at(r, c)));
      }
    }
  }
}

}  // namespace pyops::cpu
