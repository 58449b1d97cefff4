// From one vector of coordinates to its blocks, in three ways of rising cost.
//
// Most vectors are far from every edge, where all paddings agree, and take a dozen instructions an
// axis. The others go through the whole of ops/sampling.hpp, and seams and fill values add to that.
#pragma once

#include "cpu/sampling/locator.hpp"

namespace pyops::cpu::sampling {

// Of a vector of points, by axis. Only displacements have origins, which are whole pixels.
template <class Coord>
struct Coordinates {
  Vec<Coord> coordinate[3], origin[3];
};

// What a loop over points is compiled for, so that it has no choices to make about it. The `usual`
// call has 2-D positions and wants no slopes.
enum class Known { nothing, positions, displacements, usual };

// If the coordinates are wider than the sums, a vector is half a group.
template <class Real, class Coord, Mode kMode>
class VectorLocator {
  using G = Group<Real>;
  using V = Vec<Coord>;
  using Index = typename V::Index;
  using Offset = typename Index::Lane;
  using Input = Coordinates<Coord>;
  using AxisTaps = Taps<kMode, V>;
  static constexpr int kSide = taps_of(kMode);

 public:
  // The least and the greatest origin in each lane.
  struct Extent {
    Index low = std::numeric_limits<Offset>::max(), high = std::numeric_limits<Offset>::min();

    PYOPS_INLINE void include(Index origin) { low = min(low, origin), high = max(high, origin); }
  };

  explicit VectorLocator(const Locator& locator)
      : sampler_(locator.sampler),
        axes_(std::get<std::array<Axis<Coord>, 3>>(locator.axes)),
        dims_(sampler_.dims),
        slopes_(locator.slopes),
        curvatures_(locator.curvatures) {
    const Padding padding = sampler_.padding;
    clips_ =
        (padding == Padding::border || padding == Padding::reflection) && !axes_[0].rounds_last;
    // Exactly on the first pixel, the paddings that clip have no slope.
    lowest_ = slopes_ && clips_;
    // These have no interior.
    if (axes_[0].rounds_last || curvatures_) lowest_ = std::numeric_limits<Offset>::max();
    for (int a = 0; a < 3; ++a) {
      highest_[a] = static_cast<Offset>(sampler_.input.size[a] - kSide);
      strides_[a] = static_cast<Offset>(locator.footprint.stride[a]);
    }
  }

  // The most that is known of this call.
  Known known() const {
    if (sampler_.displaced()) return Known::displacements;
    const bool usual = dims_ == 2 && !slopes_ && axes_[0].scale != 0 && axes_[1].scale != 0;
    return usual ? Known::usual : Known::positions;
  }

  // Succeeds if no tap is beyond an edge. kKnown is known().
  template <Known kKnown>
  PYOPS_INLINE bool place_interior(const Input& input, G& group, int lane, Extent& extent) const {
    constexpr bool kUsual = kKnown == Known::usual;
    if (kUsual && slopes_) __builtin_unreachable();
    Index origin = 0;
    auto interior = V::first(0);
#pragma GCC unroll 3
    for (int a = 0; a < (kUsual ? 2 : 3); ++a) {
      if (a == 2 && dims_ == 2) break;
      Axis<Coord> plain = axes_[a];
      if (kUsual && plain.scale == 0) __builtin_unreachable();
      plain.displaced = kKnown == Known::displacements;
      if (plain.displaced) plain.scale = 1;
      plain.padding = Padding::constant, plain.rounds_last = false;
      AxisTaps taps;
      taps.locate(plain, input.coordinate[a], input.origin[a]);
      // An undefined point has been clipped to beyond the low edge.
      const auto inside = (taps.index[0] >= lowest_) & (taps.index[0] <= highest_[a]);
      interior = a == 0 ? inside : interior & inside;
      origin += taps.index[0] * strides_[a];
      store_axis(taps.weight, taps.slope, group, a, lane);
      if (slopes_) store(V(0), group.background_slope[a], lane);
    }
    if (!all(interior)) return false;
    extent.include(origin);
    origin.store(group.origin + lane);
    store(Index(0), group.flags, lane);
    store(V(0), group.background, lane);
    return true;
  }

  // Whether there is no seam, no fill value and no call for curvatures.
  bool has_plain_edges() const {
    return sampler_.padding != Padding::wrap && sampler_.fill == 0 && !curvatures_;
  }

  // Needs has_plain_edges().
  PYOPS_INLINE void place_at_edge(const Input& input, G& group, int lane, Extent& extent) const {
    Placed placed;
    if constexpr (AxisTaps::kWide) {  // An axis is then too long for unrolling to gain anything.
#pragma GCC unroll 1
      for (int a = 0; a < dims_; ++a) {
        const AxisTaps taps = locate_unwrapped(input, a);
        const Index start = start_near(least_of(taps), a);
        placed.add(taps, start * strides_[a],
                   fill_slots(taps, a, start, start + kSide, group, lane));
      }
    } else {
#pragma GCC unroll 3
      for (int a = 0; a < 3; ++a) {
        if (a == 2 && dims_ == 2) break;
        AxisTaps taps = locate_unwrapped(input, a);
        if (clips_ && !any(taps.undefined)) {
          placed.origin += fill_clipped(taps, a, group, lane) * strides_[a];
        } else {
          const Index start = start_near(taps.index[0], a);
          placed.add(taps, start * strides_[a], fill_adjacent(taps, a, group, lane));
        }
      }
    }
    store_placed(placed, group, lane, extent);
    store_no_fill(placed, group, lane);
  }

  // For any point. Appends the pieces beyond a seam at `end`, and returns the new end.
  PYOPS_INLINE G* place_anywhere(const Input& input, G& group, int lane, G* end,
                                 Extent& extent) const {
    const bool wraps = sampler_.padding == Padding::wrap, fills = sampler_.fill != 0;
    Point<3, kMode, V> point;
    Index starts[3];
    Placed placed;
    int seams = 0;
#pragma GCC unroll 1
    for (int a = 0; a < dims_; ++a) {
      AxisTaps& taps = point.axis[a];
      taps.locate(axes_[a], input.coordinate[a], input.origin[a]);
      if (AxisTaps::kWide && curvatures_) std::copy_n(taps.curvature, kSide, taps.slope);
      const Index least = least_of(taps);
      const Index start = starts[a] = start_near(wraps ? taps.index[0] : least, a);
      placed.add(taps, start * strides_[a], fill_slots(taps, a, start, start + kSide, group, lane));
      if (wraps && any(least < start)) seams |= 1 << a;
    }
    store_placed(placed, group, lane, extent);
    fills ? store_fill(point, group, lane) : store_no_fill(placed, group, lane);
    for (int sides = seams; sides; sides = (sides - 1) & seams) {
      extent.include(store_piece(point, starts, sides, start_piece(group, *end++), lane));
      if (V::kSize < G::kPoints) extent.include(0);
    }
    return end;
  }

 private:
  // What the axes so far come to.
  struct Placed {
    Index origin = 0, flags = 0;
    typename V::Mask undefined = V::first(0);

    PYOPS_INLINE void add(const AxisTaps& taps, Index offset, Index axis_flags) {
      origin += offset, flags = flags | axis_flags, undefined = undefined | taps.undefined;
    }
  };

  PYOPS_INLINE AxisTaps locate_unwrapped(const Input& input, int axis) const {
    if (axes_[axis].padding == Padding::wrap) __builtin_unreachable();
    AxisTaps taps;
    taps.locate(axes_[axis], input.coordinate[axis], input.origin[axis]);
    return taps;
  }

  static PYOPS_INLINE Index least_of(const AxisTaps& taps) {
    Index least = taps.index[0];
    for (int k = 1; k < kSide; ++k) least = min(least, taps.index[k]);
    return least;
  }

  // Keeps the block inside the image.
  PYOPS_INLINE Index start_near(Index pixel, int axis) const {
    return max(min(pixel, highest_[axis]), 0);
  }

  static PYOPS_INLINE void store_placed(const Placed& placed, G& group, int lane, Extent& extent) {
    const Index flags = placed.flags | select(placed.undefined, Index(kUndefined), 0);
    extent.include(placed.origin);
    placed.origin.store(group.origin + lane);
    store(flags, group.flags, lane);
    group.whole &= all(flags == 0);
  }

  PYOPS_INLINE void store_no_fill(const Placed& placed, G& group, int lane) const {
    store(select(placed.undefined, V(Coord(sampler_.nan)), V(0)), group.background, lane);
    for (int a = 0; a < 3 && slopes_; ++a) {
      store(select(placed.undefined, V(Coord(sampler_.nan - sampler_.nan)), V(0)),
            group.background_slope[a], lane);
    }
  }

  // Takes the taps from `start` up to `stop`, and returns their flags. Padding can send several of
  // them to one slot.
  PYOPS_INLINE Index fill_slots(const AxisTaps& taps, int axis, Index start, Index stop, G& group,
                                int lane) const {
    Index slot[kSide], flags = 0;
    V weights[kSide], slopes[kSide];
    for (int k = 0; k < kSide; ++k) {
      slot[k] = select(taps.inside[k] & (taps.index[k] < stop), taps.index[k] - start, -1);
    }
    for (int s = 0; s < kSide; ++s) {
      Index flag = untouched(axis, s);
      weights[s] = slopes[s] = 0;
      for (int k = 0; k < kSide; ++k) {
        const auto here = slot[k] == s;
        flag = select(here, 0, flag);
        weights[s] = select(here, k ? weights[s] + taps.weight[k] : taps.weight[k], weights[s]);
        slopes[s] = select(here, k ? slopes[s] + taps.slope[k] : taps.slope[k], slopes[s]);
      }
      flags = flags | flag;
    }
    store_axis(weights, slopes, group, axis, lane);
    return flags;
  }

  // The same for one tap, or two adjacent ones. If their block had to move, at most one of them is
  // inside, and it has the other's slot.
  PYOPS_INLINE Index fill_adjacent(const AxisTaps& taps, int axis, G& group, int lane) const {
    const auto stayed =
        (taps.index[0] > -1) & (taps.index[0] < std::max<Offset>(highest_[axis], 0) + 1);
    const auto in_slot = [&](int s, const auto& of_tap) __attribute__((always_inline)) {
      return kSide == 1 ? of_tap(0) : select(stayed, of_tap(s), of_tap(kSide - 1 - s));
    };
    Index flags = 0;
    V weights[kSide], slopes[kSide];
    for (int s = 0; s < kSide; ++s) {
      weights[s] = in_slot(s, [&](int k) { return select(taps.inside[k], taps.weight[k], V(0)); });
      slopes[s] = in_slot(s, [&](int k) { return select(taps.inside[k], taps.slope[k], V(0)); });
      flags = flags | (in_slot(s, [&](int k) { return select(taps.inside[k], 0, Index(-1)); }) &
                       untouched(axis, s));
    }
    store_axis(weights, slopes, group, axis, lane);
    return flags;
  }

  // The same for a position that has been clipped to the image, which needs no flags. Its block
  // moves only if it is on the last pixel, where it has no slope. Returns the start.
  PYOPS_INLINE Index fill_clipped(AxisTaps& taps, int axis, G& group, int lane) const {
    Index start = taps.index[0];
    if constexpr (kSide == 2) {
      const Index highest = std::max<Offset>(highest_[axis], 0);
      const V moved = select(start > highest, V(1), V(0));
      taps.weight[0] = taps.weight[0] - moved, taps.weight[1] += moved;
      start = min(start, highest);
    }
    store_axis(taps.weight, taps.slope, group, axis, lane);
    return start;
  }

  [[gnu::noinline]] void store_fill(Point<3, kMode, V>& point, G& group, int lane) const {
    if (dims_ == 2) {  // A third axis that is inside everywhere changes nothing.
      AxisTaps& taps = point.axis[2];
      taps.undefined = V::first(0);
      for (int k = 0; k < kSide; ++k) taps.inside[k] = !taps.undefined, taps.weight[k] = 0;
    }
    const Coord fill = static_cast<Coord>(sampler_.fill), nan = static_cast<Coord>(sampler_.nan);
    store(point.background(fill, nan), group.background, lane);
    const int sloped = slopes_ ? dims_ : 0;
#pragma GCC unroll 1
    for (int a = 0; a < sloped; ++a) {
      store(point.background_slope(a, fill, nan), group.background_slope[a], lane);
    }
  }

  static G& start_piece(const G& group, G& piece) {
    // Of half a group, the other half touches nothing.
    if constexpr (V::kSize < G::kPoints) piece = G{.flags = kUndefined - 1};
    piece.first = group.first, piece.count = group.count, piece.whole = false, piece.adds = true;
    return piece;
  }

  // Bit a of `sides` chooses the far side of the seam on axis a. Returns the origins.
  [[gnu::noinline]] Index store_piece(const Point<3, kMode, V>& point, const Index (&starts)[3],
                                      int sides, G& piece, int lane) const {
    Index origin = 0, flags = 0;
#pragma GCC unroll 1
    for (int a = 0; a < dims_; ++a) {
      const bool far = sides >> a & 1;
      const Index start = far ? Index(0) : starts[a], stop = far ? starts[a] : start + kSide;
      flags = flags | fill_slots(point.axis[a], a, start, stop, piece, lane);
      origin += start * strides_[a];
    }
    origin.store(piece.origin + lane);
    store(flags, piece.flags, lane);
    return origin;
  }

  PYOPS_INLINE void store_axis(const V (&weight)[kSide], const V (&slope)[kSide], G& group,
                               int axis, int lane) const {
    for (int k = 0; k < kSide; ++k) store(weight[k], group.weight[axis][k], lane);
    for (int k = 0; k < kSide && slopes_; ++k) store(slope[k], group.slope[axis][k], lane);
  }

  template <class From, class To>
  static PYOPS_INLINE void store(Vec<From> value, Vec<To>& member, int lane) {
    value.store(reinterpret_cast<To*>(&member.raw) + lane);
  }

  const Sampler& sampler_;
  const std::array<Axis<Coord>, 3> axes_;
  const int dims_;
  const bool slopes_, curvatures_;
  bool clips_;
  Offset lowest_, highest_[3], strides_[3];
};

}  // namespace pyops::cpu::sampling
