// Most vectors of points are far from every edge, where all paddings agree, and take a dozen
// instructions an axis. The others go through the whole of ops/sampling.hpp.
#include "cpu/grid_sample/locate.hpp"

#include <algorithm>

#include "cpu/grid_sample/pixels.hpp"
#include "cpu/prefetch.hpp"

namespace pyops::cpu::grid {
namespace {

// A call with much work in few points has smaller tiles, down to a cache line of each plane, until
// there are enough for a large team.
constexpr int64_t kWantedTiles = 64, kSmallestTile = 16, kLeastTileValues = 8192;
// About what the memory system delivers to a core in the time of one miss.
constexpr int64_t kPrefetchBytes = 2048;

// Counts through the pixels of the output, which are the origins of displacements.
template <class Coord>
class Cursor {
  using V = Vec<Coord>;

 public:
  Cursor(const int64_t* size, int64_t point) : size_(size) {
    for (int a = 0; a < 3 && point; point /= size[a++]) at_[a] = point % size[a];
  }

  PYOPS_INLINE void next(V (&position)[3]) {
    if (at_[0] + V::kSize < size_[0]) {
      for (int a = 0; a < 3; ++a) position[a] = V(Coord(at_[a]));
      position[0] += V::iota();
      at_[0] += V::kSize;
      return;
    }
    for (int lane = 0; lane < V::kSize;) {
      const int run = static_cast<int>(std::min<int64_t>(V::kSize - lane, size_[0] - at_[0]));
      for (int a = 0; a < 3; ++a) {
        const V value = a ? V(Coord(at_[a])) : V(Coord(at_[0] - lane)) + V::iota();
        position[a] = select(V::first(lane), position[a], value);
      }
      lane += run, at_[0] += run;
      for (int a = 0; a < 2 && at_[a] == size_[a]; ++a) at_[a] = 0, ++at_[a + 1];
    }
  }

 private:
  const int64_t* size_;
  int64_t at_[3] = {};
};

// Locates one vector of coordinates. If they are wider than the sums, that is half a group.
template <class Real, class Coord, Mode kMode>
class VectorLocator {
  using G = Group<Real>;
  using V = Vec<Coord>;
  using Index = typename V::Index;
  using Offset = typename Index::Lane;
  using AxisTaps = Taps<kMode, V>;
  static constexpr int kSide = taps_of(kMode);

 public:
  struct Input {
    V coordinate[3], origin[3];
  };

  // The least and the greatest origin in each lane.
  struct Extent {
    Index low = std::numeric_limits<Offset>::max(), high = std::numeric_limits<Offset>::min();

    PYOPS_INLINE void include(Index origin) { low = min(low, origin), high = max(high, origin); }
  };

  explicit VectorLocator(const Locator& locator)
      : sampler_(locator.sampler),
        axes_(std::get<std::array<Axis<Coord>, 3>>(locator.axes)),
        dims_(sampler_.dims),
        slopes_(locator.slopes) {
    const Padding padding = sampler_.padding;
    // Exactly on the first pixel, the paddings that clip have no slope.
    lowest_ = slopes_ && (padding == Padding::border || padding == Padding::reflection);
    for (int a = 0; a < 3; ++a) {
      highest_[a] = static_cast<Offset>(sampler_.input.size[a] - kSide);
      strides_[a] = static_cast<Offset>(locator.footprint.stride[a]);
    }
  }

  // Succeeds if no tap is beyond an edge.
  PYOPS_INLINE bool place_interior(const Input& input, G& group, int lane, Extent& extent) const {
    Index origin = 0;
    typename V::Mask interior;
    unroll<3>([&](auto a) __attribute__((always_inline)) {
      if (a == 2 && dims_ == 2) return;
      Axis<Coord> plain = axes_[a];
      plain.padding = Padding::constant;
      AxisTaps taps;
      taps.locate(plain, input.coordinate[a], input.origin[a]);
      // An undefined point has been clipped to beyond the low edge.
      const auto inside = (taps.index[0] >= lowest_) & (taps.index[0] <= highest_[a]);
      interior = a == 0 ? inside : interior & inside;
      origin += taps.index[0] * strides_[a];
      store_axis(taps.weight, taps.slope, group, a, lane);
      if (slopes_) store(V(0), group.background_slope[a], lane);
    });
    if (!all(interior)) return false;
    extent.include(origin);
    origin.store(group.origin + lane);
    store(Index(0), group.flags, lane);
    store(V(0), group.background, lane);
    return true;
  }

  // Appends the pieces beyond a seam at `end`, and returns the new end.
  [[gnu::noinline]] G* place_anywhere(const Input& input, G& group, int lane, G* end,
                                      Extent& extent) const {
    const bool wraps = sampler_.padding == Padding::wrap, fills = sampler_.fill != 0;
    Point<3, kMode, V> point;  // kept for the rare cases alone
    Index starts[3], origin = 0, flags = 0;
    auto undefined = V::first(0);
    int seams = 0;
#pragma GCC unroll 1
    for (int a = 0; a < dims_; ++a) {
      AxisTaps taps;
      taps.locate(axes_[a], input.coordinate[a], input.origin[a]);
      Index least = taps.index[0];
      for (int k = 1; k < kSide; ++k) least = min(least, taps.index[k]);
      const Index start = max(min(wraps ? taps.index[0] : least, highest_[a]), 0);
      flags = flags | fill_slots(taps, a, start, start + kSide, group, lane);
      origin += start * strides_[a];
      undefined = undefined | taps.undefined;
      if (wraps && any(least < start)) seams |= 1 << a;
      if (wraps || fills) point.axis[a] = taps, starts[a] = start;
    }
    group.whole = false;
    extent.include(origin);
    origin.store(group.origin + lane);
    store(select(undefined, flags | kUndefined, flags), group.flags, lane);
    if (fills) {
      store_fill(point, group, lane);
    } else {
      store(select(undefined, V(Coord(sampler_.nan)), V(0)), group.background, lane);
      for (int a = 0; a < 3 && slopes_; ++a) {
        store(select(undefined, V(Coord(NAN)), V(0)), group.background_slope[a], lane);
      }
    }
    for (int sides = seams; sides; sides = (sides - 1) & seams) {
      extent.include(store_piece(point, starts, sides, start_piece(group, *end++), lane));
      if (V::kSize < G::kPoints) extent.include(0);
    }
    return end;
  }

 private:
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

  [[gnu::noinline]] void store_fill(Point<3, kMode, V>& point, G& group, int lane) const {
    if (dims_ == 2) {  // A third axis that is inside everywhere changes nothing.
      AxisTaps& taps = point.axis[2];
      taps.undefined = V::first(0);
      for (int k = 0; k < kSide; ++k) taps.inside[k] = !taps.undefined, taps.weight[k] = 0;
    }
    const Coord fill = static_cast<Coord>(sampler_.fill);
    store(point.background(fill, static_cast<Coord>(sampler_.nan)), group.background, lane);
    const int sloped = slopes_ ? dims_ : 0;
#pragma GCC unroll 1
    for (int a = 0; a < sloped; ++a) {
      store(point.background_slope(a, fill), group.background_slope[a], lane);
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

  const GridSampler& sampler_;
  const std::array<Axis<Coord>, 3> axes_;
  const int dims_;
  const bool slopes_;
  Offset lowest_, highest_[3], strides_[3];
};

template <int kDims, class Coord>
PYOPS_INLINE void load_points(const Coord* grid, Vec<Coord> (&coordinates)[3]) {
  Vec<Coord> values[kDims];
  unroll<kDims>([&](int a) {
    if (a * kVectorBytes % kCacheLine == 0) {
      prefetch(grid + a * kLanes<Coord>, kPrefetchBytes / sizeof(Coord));
    }
    values[a] = Vec<Coord>::load(grid + a * kLanes<Coord>);
  });
  deinterleave(values);
  unroll<kDims>([&](int a) { coordinates[a] = values[a]; });
}

template <class Real, class Coord, Mode kMode>
Located<Real> locate_in(const Locator& locator, const Tile& tile, Group<Real>* const groups) {
  using Vector = VectorLocator<Real, Coord, kMode>;
  constexpr int kPoints = kLanes<Real>;
  const GridSampler& sampler = locator.sampler;
  const int dims = sampler.dims, count = tile.count;
  const int64_t offset = tile.batch * sampler.grid_batch_stride + tile.first * dims;

  alignas(kVectorBytes) Coord widened[kLargestTile * 3], last[kPoints * 3];
  const Coord* grid = widened;
  if (sampler.grid.dtype == dtype_of<Coord>()) {
    grid = sampler.grid.as<Coord>() + offset;
  } else {
    read_pixels(Strip{sampler.grid, 1, 1}.from(offset), Pixels<Coord>{widened, 1, 1, count * dims});
  }
  // Spare lanes repeat the last point, so that they reach no other pixel and no edge.
  if (const int rest = count % kPoints) {
    std::copy_n(grid + (count - rest) * dims, rest * dims, last);
    for (int a = 0; a < dims; ++a) {
      for (int p = rest; p < kPoints; ++p) last[p * dims + a] = grid[(count - 1) * dims + a];
    }
  }

  const Vector vector(locator);
  const bool displacement = sampler.displacement;
  Cursor<Coord> cursor(sampler.size, displacement ? tile.first : 0);
  typename Vector::Input input{};
  typename Vector::Extent extent, edges;
  Group<Real>* end = groups;
  for (int first = 0; first < count; first += kPoints) {
    Group<Real>& group = *end++;
    group.first = first, group.count = std::min(kPoints, count - first);
    group.whole = true, group.adds = false;
    const Coord* points = first + kPoints <= count ? grid + first * dims : last;
#pragma GCC unroll 1
    for (int lane = 0; lane < kPoints; lane += kLanes<Coord>) {
      dims == 2 ? load_points<2>(points + 2 * lane, input.coordinate)
                : load_points<3>(points + 3 * lane, input.coordinate);
      if (displacement) cursor.next(input.origin);
      if (!vector.place_interior(input, group, lane, extent)) [[unlikely]] {
        // A copy, so that the loop may keep its own in registers.
        end = vector.place_anywhere(typename Vector::Input(input), group, lane, end, edges);
      }
    }
  }
  const int64_t low = reduce_min(min(extent.low, edges.low));
  return {tile, {groups, end}, {low, reduce_max(max(extent.high, edges.high)) + int64_t{1}}};
}

template <class Real, class Coord>
auto* locate_function(Mode mode) {
  return mode == Mode::linear  ? locate_in<Real, Coord, Mode::linear>
         : mode == Mode::cubic ? locate_in<Real, Coord, Mode::cubic>
                               : locate_in<Real, Coord, Mode::nearest>;
}

}  // namespace

Footprint::Footprint(const Image& image, int dims, int side)
    : dims(dims), side(side), taps(0), span(0) {
  for (int a = 0; a < 3; ++a) {
    stride[a] = image.size[a] > 1 ? image.stride[a] : 0;
    for (int k = 0; k < 4; ++k) slot[a][k] = std::min<int64_t>(k, image.size[a] - 1) * stride[a];
  }
  for (std::uint8_t z = 0; z < (dims == 3 ? side : 1); ++z) {
    for (std::uint8_t y = 0; y < side; ++y) {
      for (std::uint8_t x = 0; x < side; ++x) {
        const int64_t offset = slot[0][x] + slot[1][y] + slot[2][z];
        tap[taps++] = {offset, untouched(0, x) | untouched(1, y) | untouched(2, z), {x, y, z}};
        span = std::max(span, offset);
      }
    }
  }
}

Tiling::Tiling(const GridSampler& sampler) : points(sampler.points()), tile_points(kLargestTile) {
  const Image& input = sampler.input;
  while (tile_points > kSmallestTile && tile_points * input.channels >= 2 * kLeastTileValues &&
         input.batch * divide_up(points, tile_points) < kWantedTiles) {
    tile_points /= 2;
  }
  per_grid = divide_up(points, tile_points);
  tile_points = std::min(tile_points, points);
}

Locator::Locator(const GridSampler& sampler, const Image& image, bool slopes)
    : sampler(sampler), footprint(image, sampler.dims, taps_of(sampler.mode)), slopes(slopes) {
  for (int a = 0; a < sampler.dims; ++a) {
    std::get<0>(axes)[a] = sampler.axis<float>(a);
    std::get<1>(axes)[a] = sampler.axis<double>(a);
  }
}

template <class Real>
Located<Real> Locator::locate(const Tile& tile, Group<Real>* groups) const {
  const auto function = sampler.coordinate == DType::f64
                            ? locate_function<Real, double>(sampler.mode)
                            : locate_function<Real, Real>(sampler.mode);
  return function(*this, tile, groups);
}

template Located<float> Locator::locate(const Tile&, Group<float>*) const;
template Located<double> Locator::locate(const Tile&, Group<double>*) const;

}  // namespace pyops::cpu::grid
