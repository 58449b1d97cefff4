// The order in which the tiled kernels visit points and columns. See plan.hpp for the terms.
//
// Both orders serve the L1 cache. Points go down strips of the output, so a tile is a compact patch
// and only an image's last tile has gaps. Columns take 64 channels through all the taps before
// moving on, so consecutive units read the same pixels.
#pragma once

#include <algorithm>

#include "cuda/deform_conv/passes.hpp"
#include "cuda/deform_conv/product.cuh"

namespace pyops::cuda::deform {

inline constexpr int kStripWidth = 16;  // a sector of half-precision offsets or results

// A table that is walked in bands of 2^shift columns, each from top to bottom.
class Bands {
 public:
  Bands(int64_t rows, int64_t columns, int64_t width)
      : count(rows * columns),
        shift_(std::countr_zero(uint64_t(width))),
        full_bands_(columns / width),
        band_(rows * width),
        last_width_(std::max<int64_t>(columns % width, 1)) {}

  struct Place {
    int row, column;
  };

  __device__ __forceinline__ Place place(int index) const {
    const auto [band, rest] = band_.divide(index);
    const int row = band < full_bands_ ? rest >> shift_ : last_width_.quotient(rest);
    return {row, (band << shift_) + rest - row * width(band)};
  }

  __device__ __forceinline__ int index(Place place) const {
    const int band = place.column >> shift_;
    return band * band_.value + place.row * width(band) + place.column - (band << shift_);
  }

  int count;

 private:
  __device__ __forceinline__ int width(int band) const {
    return band < full_bands_ ? 1 << shift_ : last_width_.value;
  }

  int shift_, full_bands_;
  Divisor<int> band_, last_width_;
};

struct alignas(16) OutputPoint {
  int index;      // in row-major order, or -1 past the end of the image
  int origin[3];  // the position of its first tap
};

struct alignas(8) Slot {
  int channel;     // the span's first, among all padded channels
  int count;       // of padded channels: 0 past the end of the group
  int start;       // the span's first channel within its segment
  int segment;     // counted through all groups
  int span;        // the same
  int tap;         // of the kernel
  int offset_tap;  // among the taps of all offset groups
  int shift[3];    // from the position of a point's first tap
};

struct Tiling {
  Tiling(const DeformLayer& layer, const TiledLayer& tiled)
      : layer(layer),
        plan(tiled.plan),
        image(tiled.image),
        image_stride(tiled.image_stride),
        pixel_stride(tiled.pixel_stride),
        row_stride(pixel_stride * layer.input.size[0]),
        run_shift(std::countr_zero(uint64_t(plan.run))),
        slots_per_unit(plan.slots_per_unit()),
        band_spans(std::min<int>(slots_per_unit, std::bit_ceil(uint64_t(plan.spans)))),
        taps(layer.taps()),
        points(layer.size[1] * layer.size[2], layer.size[0], kStripWidth),
        slots(taps, plan.spans, slots_per_unit),
        width(layer.input.size[0]),
        height(layer.size[1]),
        kernel_width(layer.window[0].kernel),
        kernel_height(layer.window[1].kernel),
        spans_per_segment(plan.spans_per_segment),
        spans_per_offset_group(plan.spans_per_offset_group) {}

  __device__ __forceinline__ OutputPoint point(int index) const {
    const auto [row, x] = points.place(index);
    const auto [z, y] = height.divide(row);
    const auto origin = [&](int a, int at) {
      return at * int(layer.window[a].stride) - int(layer.window[a].padding);
    };
    if (index >= points.count) return {-1};
    return {row * int(layer.size[0]) + x, {origin(0, x), origin(1, y), origin(2, z)}};
  }

  __device__ __forceinline__ Slot slot(int group, int index) const {
    if (index >= slots.count) return {};
    const auto [tap, column] = slots.place(index);
    const int span = group * int(plan.spans) + column;
    const auto [segment, part] = spans_per_segment.divide(span);
    const auto [tap_row, x] = kernel_width.divide(tap);
    const auto [z, y] = kernel_height.divide(tap_row);
    const int start = part << run_shift, padded = plan.padded_segment;
    const auto shift = [&](int a, int at) { return at * int(layer.window[a].dilation); };
    return {.channel = segment * padded + start,
            .count = min(int(plan.run), padded - start),
            .start = start,
            .segment = segment,
            .span = span,
            .tap = tap,
            .offset_tap = spans_per_offset_group.quotient(span) * taps + tap,
            .shift = {shift(0, x), shift(1, y), shift(2, z)}};
  }

  // The index of a column's weight within a filter, or -1 if the column is padding.
  __device__ __forceinline__ int weight_index(int column) const {
    const Slot at = slot(0, column >> run_shift);
    const int channel = at.start + (column & (int(plan.run) - 1));
    if (at.count == 0 || channel >= plan.segment) return -1;
    return (at.segment * int(plan.segment) + channel) * taps + at.tap;
  }

  __host__ __device__ __forceinline__ bool volume() const { return layer.dims == 3; }

  DeformLayer layer;
  Plan plan;
  const void* image;
  int64_t image_stride;
  int pixel_stride;
  int64_t row_stride;
  int run_shift, slots_per_unit;
  int band_spans;  // a power of two that covers the spans in one band of slots
  int taps;
  Bands points;         // rows of the output, by x
  Bands slots;          // taps, by the spans of a group
  Divisor<int> width;   // of the input
  Divisor<int> height;  // of the output
  Divisor<int> kernel_width, kernel_height, spans_per_segment, spans_per_offset_group;
};

// A piece of the upstream gradient: consecutive filters of one point, and zeros after `count`.
template <class T>
__device__ __forceinline__ Pack<T, kPackCount<T>> load_filters(const T* first, int64_t stride,
                                                               int count) {
  constexpr int kCount = kPackCount<T>;
  if (stride == 1 && count >= kCount && is_aligned(first)) return fetch_pack<kCount>(first);
  Pack<T, kCount> filters;
  for (int f = 0; f < kCount; ++f) filters[f] = f < count ? fetch(first + f * stride) : T{};
  return filters;
}

// Calls action(T{}, bool_constant<kHopper>{}).
template <class Action>
void with_tiled_types(const Context& context, DType dtype, Action&& action) {
  with_type<float, Half, BFloat16>(dtype, [&](auto element) {
    if (device_of(context).hopper) return action(element, std::true_type{});
    action(element, std::false_type{});
  });
}

}  // namespace pyops::cuda::deform
