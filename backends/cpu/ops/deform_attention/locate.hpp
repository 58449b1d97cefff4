// From locations to taps, with a SIMD lane for each of several rows.
//
// The same point of every row lies on the same level, so its sizes are scalars. The kernels that
// follow turn the lanes the other way, along a head's channels.
#pragma once

#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"
#include "ops/attention_point.hpp"
#include "ops/deform_attention.hpp"

namespace pyops::cpu::attention {

// At most a vector's lanes of rows, `step` apart.
struct Rows {
  int64_t first, step;
  int count;

  PYOPS_INLINE int64_t operator[](int lane) const { return first + lane * step; }
};

// The value of the row's image and head at pixel 0.
template <class T>
PYOPS_INLINE const T* head_of(const Attention& request, int64_t row) {
  return request.value.as<T>() + row / (request.queries * request.heads) * request.batch_stride +
         row % request.heads * request.head_stride;
}

// Element `column` of each of the rows, in an array with `columns` to a row.
template <class Real>
PYOPS_INLINE Vec<Real> gather_column(const Array& array, int64_t columns, int64_t column,
                                     const Rows& rows) {
  using V = Vec<Real>;
  using Index = typename V::Index;
  const auto from = [&](const auto* data) {
    const Index offsets = Index::iota() * Index(rows.step * columns);
    return V::gather(data + rows.first * columns + column, offsets, V::first(rows.count));
  };
  if constexpr (std::is_same_v<Real, float>) {
    if (array.dtype == DType::f16) return from(array.as<Half>());
    if (array.dtype == DType::bf16) return from(array.as<BFloat16>());
  }
  return from(array.as<Real>());
}

// Point k of each of the rows, which lies on `level`.
template <class Real>
PYOPS_INLINE AttentionPoint<Vec<Real>> locate(const Attention& request, const AttentionLevel& level,
                                              int64_t k, const Rows& rows) {
  return {Real(level.width), Real(level.height), request.discrete,
          gather_column<Real>(request.locations, 2 * request.points, 2 * k, rows),
          gather_column<Real>(request.locations, 2 * request.points, 2 * k + 1, rows)};
}

// The taps of a run of points, for each of the rows.
template <class Real>
struct TapTable {
  // The sum over a full table is still a short one.
  static constexpr int kPoints = 64, kCapacity = kPoints * AttentionPoint<Real>::kTaps;

  // Lists at most kPoints points, which may span levels from `level` on. Returns the last one's.
  const AttentionLevel* fill(const Attention& request, const AttentionLevel* level, Range points,
                             const Rows& rows);

  int count;
  // Among the pixels of all levels, or -1 for a tap that does not count.
  alignas(kVectorBytes) typename Vec<Real>::Index::Lane pixel[kCapacity][kLanes<Real>];
  alignas(kVectorBytes) Real factor[kCapacity][kLanes<Real>];
};

// The most vectors of channels that a kernel keeps in registers.
inline constexpr int kHeldVectors = 4;

// Calls body(channel, vectors) for runs of whole vectors, with `vectors` a compile-time constant,
// and then body(channel, vectors, lanes) for one that is not whole.
template <class Real, class Body>
PYOPS_INLINE void for_each_run(int64_t channels, const Body& body) {
  constexpr int kWidth = kLanes<Real>;
  int64_t c = 0;
  const auto runs_of = [&]<int kVectors>() __attribute__((always_inline)) {
    for (; c + kVectors * kWidth <= channels; c += kVectors * kWidth) {
      body(c, std::integral_constant<int, kVectors>{});
    }
  };
  runs_of.template operator()<kHeldVectors>();
  runs_of.template operator()<2>();
  runs_of.template operator()<1>();
  if (c < channels) body(c, std::integral_constant<int, 1>{}, static_cast<int>(channels - c));
}

}  // namespace pyops::cpu::attention
