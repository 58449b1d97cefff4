// What the tiled kernels of both directions share: the interpolation rule, and a block's place.
//
// A block takes a band of rows of one slice, in a tile of columns. A column is a pixel, or with
// channels last one channel (a lane) of a pixel. Where rows are short, the same rows of several
// planes lie side by side as further columns. All threads thus walk down the same rows with the
// same weights, and none of them branches alone.
#pragma once

#include <algorithm>

#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/resize.hpp"

namespace pyops::cuda::two_taps {

// With fewer rows, a narrow image is so small that any kernel takes just the time of its launch.
inline constexpr int kThinRows = 2048;

inline constexpr int kColumns = 4;  // of one thread

// ResizeAxis in 32 bits, at a third of the instructions. That matters, since a block moves no data
// until its set-up is done.
struct Axis {
  struct Taps {
    int first, second;
    float weight[2];

    // The weights for the input `first`, and for the one after it.
    __device__ __forceinline__ float own() const { return first == second ? 1 : weight[0]; }
    __device__ __forceinline__ float next() const { return first == second ? 0 : weight[1]; }
  };

  Axis(const ResizeAxis& axis)
      : input(axis.input),
        output(axis.output),
        start_(axis.start * kUnit),
        step_(axis.step * kUnit),
        scale_(1 / axis.step),
        origin_(-axis.start / axis.step) {}

  PYOPS_INLINE bool copies() const { return input == output; }

  // An output with one source, at a whole position or the far edge, reads it as two halves.
  __device__ __forceinline__ Taps taps(int o) const {
    const uint64_t fixed = __double2ull_rn(fma(static_cast<double>(o), step_, start_));
    const int first = min(static_cast<int>(fixed >> 32), input - 1);
    const unsigned fraction = fixed;
    const bool single = copies() || first == input - 1 || fraction == 0;
    constexpr unsigned kHalf = 1u << 31;
    constexpr float kStep = 1 / kUnit;
    const unsigned t = single ? kHalf : fraction;
    return {first, first + !single, {-t * kStep, t * kStep}};
  }

  // The first output whose first tap is i or later. The rule itself corrects the estimate.
  __device__ __forceinline__ int begin(int i) const {
    if (i <= 0 || i >= input) return i <= 0 ? 0 : output;
    if (copies()) return i;
    int o = min(__double2uint_rd(fma(static_cast<double>(i), scale_, origin_)), output);
#pragma unroll 1
    while (o < output && taps(o).first < i) ++o;
    return o;
  }

  // No earlier output touches input i, or a later one.
  __device__ __forceinline__ int first_touching(int i) const { return begin(i - !copies()); }

  // The same, past the outputs that lie exactly on the input before.
  __device__ __forceinline__ int first_weighing(int i) const {
    int o = first_touching(i);
#pragma unroll 1
    while (o < output && taps(o).second < i) ++o;
    return o;
  }

  int input, output;

 private:
  static constexpr double kUnit = 0x1p32;  // positions have 32 bits on either side of the point
  double start_, step_, scale_, origin_;
};

// Whether the tiled kernels can count through both images. `read` has the strides.
inline bool fits_tiling(const Image& read, const Image& written) {
  const auto fits = [](const Image& image) {
    const int64_t lanes = image.channels_last() ? image.channels : 1;
    return std::max({image.size[0] * lanes, image.size[1], image.size[2],
                     image.batch * image.channels}) < kNarrowLimit;
  };
  return read.dtype != DType::f64 && fits(read) && fits(written) &&
         std::abs(read.stride[0]) * read.size[0] < kNarrowLimit;
}

struct Tiling {
  struct Place {
    int first_lane, tile, slice, band, first_plane;
  };
  struct Column {
    int plane, x, lane;
  };

  // Many channels are cut into chunks, so that a tile has enough pixels beside those at its edges.
  Tiling(const Image& read, bool channels_last, int chunk)
      : channels(channels_last ? read.channels : 1),
        planes(read.batch * read.channels / channels),
        lanes(channels <= chunk * 3 / 2 ? channels : chunk),
        chunks(divide_up(channels, lanes.value)),
        image_planes(read.channels / channels),
        batch_stride(read.batch_stride),
        channel_stride(read.channel_stride) {}

  int64_t blocks_per_band() const {
    return int64_t{chunks.value} * tiles.value * slices.value * divide_up(planes, block_planes);
  }

  // Blocks that read the same memory follow each other.
  __device__ __forceinline__ Place place(int block) const {
    const auto [rest, chunk] = chunks.divide(block);
    const auto [row, tile] = tiles.divide(rest);
    const auto [stack, slice] = slices.divide(row);
    const auto [group, band] = bands.divide(stack);
    return {chunk * lanes.value, tile, slice, band, group * block_planes};
  }

  // Where a block's `number`th column lies, with `pitch` of them to a plane, which start at
  // `first`.
  __device__ __forceinline__ Column column(int number, const Divisor<int32_t>& pitch,
                                           int first = 0) const {
    const auto [plane, along] = pitch.divide(number);
    const auto [x, lane] = lanes.divide(first + along);
    return {plane, x, lane};
  }

  // Whether a column lies in the block's planes and channels.
  __device__ __forceinline__ bool holds(const Place& place, const Column& column) const {
    return column.plane < min(block_planes, planes - place.first_plane) &&
           column.lane < channels - place.first_lane;
  }

  // In the image that is read.
  __device__ __forceinline__ int64_t plane_offset(int plane) const {
    const auto [image, channel] = image_planes.divide(plane);
    return image * batch_stride + channel * channel_stride;
  }

  int channels;  // that are interleaved
  int planes, block_planes = 1;
  Divisor<int32_t> lanes, chunks, tiles, slices, bands, image_planes;
  int64_t batch_stride, channel_stride;
};

// The number in its block of a thread's jth column. Without packs, a warp still takes neighbours.
template <bool kPacked>
__device__ __forceinline__ int column_number(int j) {
  return kPacked ? threadIdx.x * kColumns + j
                 : threadIdx.x / kWarp * (kWarp * kColumns) + j * kWarp + threadIdx.x % kWarp;
}

}  // namespace pyops::cuda::two_taps
