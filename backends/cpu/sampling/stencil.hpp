// Located points: the pixels that they touch, and with which weights.
//
// A point becomes a block of 1, 2, 4 or 6 slots a side that lies wholly inside the image, with one
// weight for each slot of each axis. Near an edge the block stays inside and the weights move to
// the slots that the padding names. So kernels know nothing of paddings, coordinate types or edges:
// they take one offset a point, and may read its whole block.
#pragma once

#include "cpu/primitives/simd.hpp"
#include "runtime/image.hpp"

namespace pyops::cpu::sampling {

// The longest side of a block, which is a quintic's.
inline constexpr int kLongestSide = 6;

// A point's flags. One says that it leaves a slot untouched, so most points have none.
constexpr int untouched(int axis, int slot) { return 1 << (kLongestSide * axis + slot); }
inline constexpr int kUndefined = untouched(3, 0);

// Blocks that interpolate have a multiple of this many taps.
inline constexpr int kTapBatch = 4;

// Where a block's slots are, in elements from its origin.
struct Footprint {
  struct Tap {
    int64_t offset;
    int flags;  // any of which leaves it untouched
    std::uint8_t slot[3];
  };

  int dims, side, taps;
  int64_t stride[3];
  int64_t slot[3][kLongestSide];  // by axis; those that a short axis lacks repeat its last pixel
  int64_t span;                   // the largest offset
  Tap tap[kLongestSide * kLongestSide * kLongestSide];  // with x running fastest

  Footprint(const Image& image, int dims, int side);
};

// What a tap of that weight may multiply: 0 times a NaN or an infinity would be NaN.
template <class V>
PYOPS_INLINE V needed(V weight, V value) {
  return select(weight != V(0), value, V(0));
}

// The blocks of one vector of consecutive points. `Real` is the type of the sums.
template <class Real>
struct Group {
  using V = Vec<Real>;
  using Flags = typename V::Index;
  static constexpr int kPoints = V::kSize;

  int64_t origin[kPoints];
  int first, count;  // within the tile; the other lanes hold valid blocks too
  bool whole;        // no point has a flag, and the background is 0
  // A block that wraps around the image is cut at the seam. Each further piece is a group that
  // follows, and whose results add to this one's.
  bool adds;
  Flags flags;
  V background;
  V weight[3][kLongestSide];                      // by axis and slot; 0 where that is not touched
  V slope[3][kLongestSide], background_slope[3];  // set only on request
  V spare;  // An odd number of vectors spreads each member over the sets of the cache.

  PYOPS_INLINE V tap_weight(const Footprint& footprint, int tap) const {
    const auto& slot = footprint.tap[tap].slot;
    const V area = weight[0][slot[0]] * weight[1][slot[1]];
    return footprint.dims == 3 ? area * weight[2][slot[2]] : area;
  }
};

}  // namespace pyops::cpu::sampling
