// Moves images and weights between the caller's layout and type, and the kernels'. T is the type of
// the sums. The caller's type is looked up at each call, so nothing else depends on it.
#pragma once

#include <type_traits>

#include "cpu/deform_conv/blocking.hpp"
#include "cpu/matrix.hpp"

namespace pyops::cpu::deform {

struct Span {
  int64_t first, count;

  int64_t end() const { return first + count; }
  // The `index`th of the pieces of `size` that cover this span.
  Span piece(int64_t index, int64_t size) const {
    return {first + index * size, std::min(size, count - index * size)};
  }
  // The `index`th of `shares` nearly equal pieces.
  Span share(int64_t index, int64_t shares) const {
    const int64_t size = count / shares, longer = count % shares;
    return {first + index * size + std::min(index, longer), size + (index < longer)};
  }
};

// Lays out buffers of T in one block of workspace, each on cache lines of its own.
template <class T>
struct Arena {
  int64_t size = 0;

  // Returns the buffer's offset.
  int64_t reserve(int64_t count) {
    return std::exchange(size, size + round_up(count, 64 / sizeof(T)));
  }
};

// Packed planes that hold some `pixels` of an image. Each begins with a spare pixel that stands for
// all those outside the image: it reads as zeros, and what is added to it is dropped.
template <class T>
struct Planes {
  T* data;
  Span pixels;
  int64_t first_plane;

  // The elements that one unit of pitch takes.
  static int64_t length(int64_t pixels) { return round_up(pixels + 1, kLanes<T>); }

  T* of(const Segment& segment) const {
    return data + (segment.plane - first_plane) * length(pixels.count);
  }
  T* at(const Segment& segment, int64_t pixel) const {
    return of(segment) + (pixel - pixels.first + 1) * segment.pitch;
  }
};

// Some channels and pixels of one image of a batch.
struct Region {
  int64_t image;
  Span channels, pixels;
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

// The matrices have a row for each pixel and a column for each channel.
template <class T>
void read_region(const Image& image, const Region& region, Matrix<T> values);
template <class T>
void write_region(const Image& image, const Region& region, Matrix<const T> values);

// Fills some `pixels` of a slab's planes, and the spare pixel along with the first ones.
template <class T>
void pack_planes(const Image& input, int64_t image, const Slab& slab, Span pixels,
                 const Planes<T>& planes);

// A slab's weights have a row for each filter of a group, in the order and with the pitch of its
// columns. Packing takes the rows of some `filters`.
template <class T>
void pack_weights(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                  Span filters, T* packed);
template <class T>
void unpack_weights(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                    const T* packed, T* weights);

}  // namespace pyops::cpu::deform
