// How both passes of deformable convolution cut a layer's channels.
//
// A *slab* is a run of channels whose columns, at all taps, make one operand of a matrix product. A
// *segment* is the part of a slab that shares its offsets. Each segment of an image is packed as a
// channels-last *plane* of its own, so that a corner of a sample is a few whole vectors.
#pragma once

#include <vector>

#include "cpu/primitives/range.hpp"
#include "ops/deform_conv.hpp"

namespace pyops::cpu::deform {

struct Segment {
  int64_t channel, width, offset_group;
  // The width as a plane stores it: 1, a power of two from kNarrowestVector up, or whole vectors.
  int64_t pitch;
  int64_t plane;  // the sum of the pitches before this one
  // In a row of columns, channel c at tap t is at column + t * tap_stride + (c - channel).
  int64_t column, tap_stride;

  Range channels() const { return {channel, channel + width}; }
};

// 128 bits of float32.
inline constexpr int kNarrowestVector = 4;

struct Slab {
  std::vector<Segment> segments;
  int64_t channel, width;
  Range filters;  // those that read its channels
  int64_t depth;  // the length of a row of columns
  int64_t pitch;  // from one such row to the next

  int64_t first_plane() const { return segments.front().plane; }
  int64_t end_plane() const { return segments.back().plane + segments.back().pitch; }
};

struct Blocking {
  // `lanes` is the width of a vector of sums, and `depth` what a slab should have.
  Blocking(const DeformLayer& layer, int64_t lanes, int64_t depth);

  int64_t group_channels, group_filters;
  // A group's filters would leave most of a vector empty. Products then keep one channel in each
  // lane, and a slab may hold many groups. Otherwise a slab lies within one group.
  bool lanewise;
  // Samples read so little of the input that it is not packed, and they fetch their own corners.
  bool sparse;
  bool wide;  // positions are float64, and offsets within a plane have 64 bits
  std::vector<Slab> slabs;
  int64_t largest_pitch = 0, most_planes = 0, most_filters = 0;  // of any slab

  int64_t planes() const { return slabs.back().end_plane(); }
};

// The element operations of the forward pass, for team_size().
int64_t work_of(const DeformLayer& layer, int64_t lanes);

inline int64_t weights_in(const DeformLayer& layer) {
  return layer.filters * (layer.input.channels / layer.groups) * layer.taps();
}

// The elements of a layer's arguments and of its output.
int64_t elements_of(const DeformLayer& layer);

}  // namespace pyops::cpu::deform
