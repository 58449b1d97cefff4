// The first step of every pass: from coordinates to the pixels that they touch.
//
// A point becomes a block of 1, 2 or 4 slots a side that lies wholly inside the image, with one
// weight for each slot of each axis. Near an edge the block stays inside and the weights move to
// the slots that the padding names. So kernels know nothing of paddings, coordinate types or edges:
// they take one offset a point, and may read its whole block.
#pragma once

#include <array>
#include <tuple>

#include "cpu/simd.hpp"
#include "ops/grid_sample.hpp"

namespace pyops::cpu::grid {

// Where a block's slots are, in elements from its origin.
struct Footprint {
  int64_t stride[3];
  int64_t slot[3][4];  // by axis; those that a short axis lacks repeat its last pixel
  int64_t tap[64];     // the sums over the axes, with x running fastest
  int64_t span;        // the largest of them

  Footprint(const Image& image, int dims, int side);
};

// The blocks of one vector of consecutive points. `Real` is the type of the sums.
template <class Sum, int kDimensions, Mode kInterpolation>
struct alignas(kVectorBytes) Group {
  using Real = Sum;
  using V = Vec<Real>;
  using Flags = typename V::Index;
  static constexpr Mode kMode = kInterpolation;
  static constexpr int kDims = kDimensions, kSide = taps_of(kMode), kPoints = V::kSize;
  static constexpr int kTaps = kSide * kSide * (kDims == 3 ? kSide : 1);
  static constexpr int kAllTouched = (1 << kDims * kSide) - 1, kUndefined = kAllTouched + 1;

  int64_t origin[kPoints];
  Real weight[kDims][kSide][kPoints];  // 0 where the slot is not touched
  typename Flags::Lane flags[kPoints];
  Real background[kPoints];
  int first, count;  // within the tile; the other lanes hold valid blocks too
  bool whole;        // every slot is touched, and the background is 0
  // A block that wraps around the image is cut at the seam. Each further piece is a group that
  // follows, and whose results add to this one's.
  bool adds;
  // Set only on request.
  alignas(kVectorBytes) Real slope[kDims][kSide][kPoints];
  Real background_slope[kDims][kPoints];

  // The flag that says that a slot is touched, and those that a tap needs.
  static constexpr int flag(int axis, int slot) { return 1 << (axis * kSide + slot); }
  static constexpr int tap_flags(int tap) {
    int flags = 0;
    for (int a = 0; a < kDims; ++a, tap /= kSide) flags |= flag(a, tap % kSide);
    return flags;
  }

  // Zero in the lanes that do not touch the slot: a weight of 0 would let a NaN through.
  PYOPS_INLINE V keep_touched(V value, int axis, int slot) const {
    return select((Flags::load(flags) & flag(axis, slot)) != 0, value, V(0));
  }

  PYOPS_INLINE void multiply_weights(Real (&products)[kTaps][kPoints]) const {
    for (int row = 0; row < kTaps / kSide; ++row) {
      V outer = V::load(weight[1][row % kSide]);
      if constexpr (kDims == 3) outer *= V::load(weight[2][row / kSide]);
      for (int x = 0; x < kSide; ++x)
        (outer * V::load(weight[0][x])).store(products[row * kSide + x]);
    }
  }
};

// Calls action(std::type_identity<G>) with the Group that serves a call in one of kModes.
template <class Real, Mode... kModes, class Action>
void with_group(const GridSampler& sampler, const Action& action) {
  const auto with_mode = [&]<Mode kMode>(std::integral_constant<Mode, kMode>) {
    if (sampler.mode != kMode) return;
    if (sampler.dims == 2) return action(std::type_identity<Group<Real, 2, kMode>>{});
    action(std::type_identity<Group<Real, 3, kMode>>{});
  };
  (with_mode(std::integral_constant<Mode, kModes>{}), ...);
}

// The most points that are located at a time.
inline constexpr int kLargestTile = 1024;

// A run of consecutive points of one grid.
struct Tile {
  int64_t batch, first;
  int count;
};

struct Locator {
  const GridSampler& sampler;
  Footprint footprint;
  bool slopes;
  std::tuple<std::array<Axis<float>, 3>, std::array<Axis<double>, 3>> axes;

  // Origins are offsets into `image`, which has the input's size.
  Locator(const GridSampler& sampler, const Image& image, bool slopes);

  // The most groups that `points` points can make.
  template <class G>
  int64_t capacity(int64_t points) const {
    return divide_up(points, G::kPoints) << (sampler.padding == Padding::wrap ? G::kDims : 0);
  }

  // Returns how many groups it wrote.
  template <class G>
  int locate(const Tile& tile, G* groups) const;
};

}  // namespace pyops::cpu::grid
