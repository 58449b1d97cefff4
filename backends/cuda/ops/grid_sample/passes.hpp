// The kernels of grid_sample, among which dispatch.cpp chooses.
//
// In a request that reaches them, `coordinate` is f32 only if 32-bit numbers count its points.
// Where a backward kernel adds to grad_input, that is zeroed sums.
#pragma once

#include "cuda/runtime/device.hpp"
#include "ops/grid_sample.hpp"

namespace pyops::cuda::grid {

inline constexpr int kQuad = 4;  // the channels that a thread of a backward kernel takes at a time

// Zeroed sums for the corners of the input's gradient, or null. See corners.cuh.
struct CornerSums {
  static constexpr int kCorners = 8;
  static constexpr int kSpacing = 4;  // a sector each, since atomics on one wait for each other

  double* sums = nullptr;
  int64_t channels;
  int copies = 1;  // a power of two, among which blocks are dealt out for the same reason

  // Bit a of `corner` is set at the far end of axis a.
  PYOPS_INLINE double* at(int64_t image, int64_t channel, int corner, int copy) const {
    return sums + (((image * channels + channel) * copies + copy) * kCorners + corner) * kSpacing;
  }
};

// Adds them to float sums.
void add_corners(const Context&, const CornerSums&, const Image& sums);

// A thread for each point. Any layout and type.
void copy_nearest(const Context&, const GridSample&);
void sample_points(const Context&, const GridSample&);
// The input's gradient needs f32 coordinates and at most four taps a side. Its sums are floats or
// doubles.
void differentiate_points(const Context&, const GridSampleBackward&, const CornerSums&);

// The same with f64 coordinates, if suits_doubles. sample_doubles does not serve Mode::nearest.
bool suits_doubles(const GridSampler&);
void sample_doubles(const Context&, const GridSample&);
void differentiate_doubles(const Context&, const GridSampleBackward&);
// For a 2-D image, these touch only the pixels under the taps: the first clears their float sums,
// and the second copies them to grad_input.
void clear_taps(const Context&, const GridSampleBackward&, const Image& sums);
void deliver_taps(const Context&, const GridSampleBackward&, const Image& sums);

// For f32 coordinates, at most 16 taps, and floating images with consecutive channels.
void sample_channels(const Context&, const GridSample&);

// Several threads for each point, and f32 coordinates. In the input and the float sums, a pixel's
// channels are consecutive and aligned, and padded to whole packs (forward), or with zeros to
// quads.
void sample_teams(const Context&, const GridSample&);
// `transposed`, unless null, receives the upstream gradient in that form too.
void differentiate_teams(const Context&, const GridSampleBackward&, const CornerSums&,
                         const Image& transposed);

// These overwrite the input's gradient, in its own type and with the same bits on every run. The
// first three leave the grid's gradient alone.
void sum_tiles(const Context&, const GridSampleBackward&);
// For Mode::quintic, which the others do not serve. Doubles keep their bits only if
// `deterministic`.
void sum_quintic(const Context&, const GridSampleBackward&);
// For nearest sampling with f32 coordinates, and gradients whose elements 32 bits can count.
void sum_nearest(const Context&, const GridSampleBackward&);
inline constexpr int kNearestSumBytes = 12;  // of its workspace, for each element
// For f32 coordinates, and images that are not shared and have at most kFewTaps taps each.
void differentiate_few_points(const Context&, const GridSampleBackward&);
inline constexpr int kFewTaps = 1024;

}  // namespace pyops::cuda::grid
