// Turns a segment's plane into the columns of a tile of points, and their gradient back.
#pragma once

#include "cpu/ops/deform_conv/packing.hpp"
#include "cpu/primitives/carries.hpp"

namespace pyops::cpu::deform {

// A multiple of every vector width and of every height of the register tile. A tile's columns take
// about a quarter of an L2 cache.
inline constexpr int kTilePoints = 96;

// Consecutive points of one image of the output.
struct Tile {
  Tile(const DeformLayer& layer, int64_t image, Range points);

  int64_t image;
  Range points;
  alignas(kCacheLine) double origin[3][kTilePoints];  // the position of each point's first tap
};

// The gradients of one offset group of one image, laid out as its offsets and its mask.
struct OffsetGradients {
  Array offset, mask;
  bool add;  // to what earlier segments of the group left there
};

// What to do with a segment. Whatever is null is left out.
template <class T>
struct Sweep {
  // If the input is sparse, `data` is instead scratch space of patch_size().
  PackedPlanes<T> input;
  T* columns;  // a row for each point
  const T* grad_columns;
  PackedPlanes<T> grad_input;  // of the same pixels as `input`
  PixelCarries<T> carries;     // of the segment's plane of `grad_input`
  OffsetGradients grad;
};

template <class T>
int64_t patch_size(const DeformLayer& layer, const Blocking& blocking);

// A slab's segments go in order, since one may write its padding over the columns of the next.
template <class T>
void sweep_segment(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                   const Segment& segment, const Tile& tile, const Sweep<T>& sweep);

}  // namespace pyops::cpu::deform
