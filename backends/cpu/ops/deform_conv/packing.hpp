// Moves images and weights between the caller's layout and type, and the kernels'. T is the type of
// the sums. The caller's type is looked up at each call, so nothing else depends on it.
#pragma once

#include <type_traits>

#include "cpu/ops/deform_conv/blocking.hpp"
#include "cpu/primitives/matrix.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/range.hpp"

namespace pyops::cpu::deform {

// Packed planes that hold some `pixels` of an image. Each begins with a spare pixel that stands for
// all those outside the image: it reads as zeros, and what is added to it is dropped.
template <class T>
struct PackedPlanes {
  T* data;
  Range pixels;
  int64_t first_plane;

  // The elements that one unit of pitch takes.
  static int64_t length(int64_t pixels) { return round_up(pixels + 1, kLanes<T>); }

  T* of(const Segment& segment) const {
    return data + (segment.plane - first_plane) * length(pixels.size());
  }
  T* at(const Segment& segment, int64_t pixel) const {
    return of(segment) + (pixel - pixels.begin + 1) * segment.pitch;
  }
};

// Some channels and pixels of one image of a batch.
struct Region {
  int64_t image;
  Range channels, pixels;
};

// For the vector at `column` of a lanewise slab: the first filter that reads each lane, counted
// from `origin`. Lanes past the slab's end repeat the last one.
template <class T>
struct LaneFilters {
  LaneFilters(const Blocking& blocking, const Slab& slab, int64_t column, int64_t origin)
      : count(std::min<int64_t>(kLanes<T>, slab.width - column)) {
    for (int i = 0; i < kLanes<T>; ++i) {
      const int64_t channel = slab.channel + column + std::min(i, count - 1);
      filter[i] = channel / blocking.group_channels * blocking.group_filters - origin;
    }
  }

  int count;
  int64_t filter[kLanes<T>];
};

// Calls action(S{}) with the type of an array whose sums are T.
template <class T, class Action>
void with_storage(DType dtype, const Action& action) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::f16) return action(Half{});
    if (dtype == DType::bf16) return action(BFloat16{});
  }
  action(T{});
}

// Calls action(pointer) with an element of a floating array of any type.
template <class Action>
PYOPS_INLINE void with_element(const Array& array, int64_t index, const Action& action) {
  if (array.dtype == DType::f32) return action(array.as<float>() + index);
  if (array.dtype == DType::f64) return action(array.as<double>() + index);
  if (array.dtype == DType::f16) return action(array.as<Half>() + index);
  action(array.as<BFloat16>() + index);
}

// The matrices have a row for each pixel and a column for each channel.
template <class T>
void read_region(const Image& image, const Region& region, Matrix<T> values);
template <class T>
void write_region(const Image& image, const Region& region, Matrix<const T> values);

// Some rows of an array of offsets or masks, or of their gradients, at the points of a tile.
struct Rows {
  Array array;  // null if there are none
  int64_t first, stride, rows, points;

  // Prefetches `point` in every row. The rows are too many for the hardware to follow.
  PYOPS_INLINE void prefetch_at(int64_t point) const {
    const int64_t bytes = size_of(array.dtype);
    for (int64_t r = 0; array && r < rows; ++r) {
      prefetch(array.as<char>(), (first + r * stride + point) * bytes);
    }
  }
};

// Reading pads each row with zeros, to whole vectors of float32.
template <class T>
void read_rows(const Rows& rows, Matrix<T> values);
template <class T>
void write_rows(const Rows& rows, Matrix<const T> values);

// Fills some `pixels` of a slab's planes, and the spare pixel along with the first ones.
template <class T>
void pack_planes(const Image& input, int64_t image, const Slab& slab, Range pixels,
                 const PackedPlanes<T>& planes);

// A slab's weights have a row for each filter of a group, in the order and with the pitch of its
// columns. Packing takes the rows of some `filters`.
template <class T>
void pack_weights(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                  Range filters, T* packed);
template <class T>
void unpack_weights(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                    const T* packed, T* weights);

}  // namespace pyops::cpu::deform
