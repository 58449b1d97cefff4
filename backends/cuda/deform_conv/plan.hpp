// How the tiled kernels cut up a layer.
//
// The column matrix of a group has a row for each output point, and a column for each channel and
// tap. It exists only 64 x 64 at a time, in one warpgroup (four warps).
//
//   segment  channels that share both their group and their offset group, padded to 16 bytes
//   span     up to `run` consecutive channels of a segment
//   slot     one span under one tap: `run` columns that are sampled at the same positions
//   unit     64 columns, which are 64 / run slots
//   tile     64 points of one image
#pragma once

#include "runtime/backend.hpp"

namespace pyops::cuda::deform {

inline constexpr int kTile = 64;  // the rows of one tensor-core instruction on Hopper
inline constexpr int kShortestRun = 8;

struct Plan {
  explicit Plan(const DeformLayer& layer);

  int64_t segment, padded_segment, segments;
  int64_t run;
  int64_t spans_per_segment, spans_per_offset_group;
  int64_t spans, units, filters;  // of a group

  PYOPS_INLINE int64_t padded_channels() const { return segments * padded_segment; }
  PYOPS_INLINE int64_t slots_per_unit() const { return kTile / run; }
};

// Whether the tiled kernels can serve a layer, and are the faster choice for it.
bool suits_tiles(const DeformLayer& layer, const Plan& plan);

// Whether they can read the layer's input where it is.
bool is_readable_in_place(const Image& input, const Plan& plan);

// Whether their workspace stays within twice the call's own arrays in float32, plus 64 MB. Only
// heavy padding breaks that.
bool fits_workspace(const DeformConv& op, const Plan& plan);
bool fits_workspace(const DeformConvBackward& op, const Plan& plan);

}  // namespace pyops::cuda::deform
