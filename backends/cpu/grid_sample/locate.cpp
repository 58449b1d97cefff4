// Most vectors of points are far from every edge, where all paddings agree, and take a dozen
// instructions an axis. The others go through the whole of ops/sampling.hpp.
#include "cpu/grid_sample/locate.hpp"

#include <algorithm>

#include "cpu/grid_sample/pixels.hpp"

namespace pyops::cpu::grid {
namespace {

// Counts through the pixels of the output, which are the origins of displacements.
template <class Coord, int kDims>
class Cursor {
  using V = Vec<Coord>;

 public:
  Cursor(const int64_t* size, int64_t point) : size_(size) {
    for (int a = 0; a < kDims && point; point /= size[a++]) at_[a] = point % size[a];
  }

  PYOPS_INLINE void next(V (&position)[kDims]) {
    if (at_[0] + V::kSize < size_[0]) {
      for (int a = 0; a < kDims; ++a) position[a] = V(Coord(at_[a]));
      position[0] += V::iota();
      at_[0] += V::kSize;
      return;
    }
    for (int lane = 0; lane < V::kSize;) {
      const int run = static_cast<int>(std::min<int64_t>(V::kSize - lane, size_[0] - at_[0]));
      for (int a = 0; a < kDims; ++a) {
        const V value = a ? V(Coord(at_[a])) : V(Coord(at_[0] - lane)) + V::iota();
        position[a] = select(V::first(lane), position[a], value);
      }
      lane += run, at_[0] += run;
      for (int a = 0; a + 1 < kDims && at_[a] == size_[a]; ++a) at_[a] = 0, ++at_[a + 1];
    }
  }

 private:
  const int64_t* size_;
  int64_t at_[kDims] = {};
};

// Locates one vector of coordinates. If they are wider than the sums, that is half a group.
template <class G, class Coord>
class VectorLocator {
  using V = Vec<Coord>;
  using Index = typename V::Index;
  using Offset = typename Index::Lane;
  using AxisTaps = Taps<G::kMode, V>;
  static constexpr int kDims = G::kDims, kSide = G::kSide;

 public:
  struct Input {
    V coordinate[kDims], origin[kDims];
  };

  explicit VectorLocator(const Locator& locator) : locator_(locator), slopes_(locator.slopes) {
    const Padding padding = locator.sampler.padding;
    // Exactly on the first pixel, the paddings that clip have no slope.
    lowest_ = slopes_ && (padding == Padding::border || padding == Padding::reflection);
    for (int a = 0; a < kDims; ++a) {
      axes_[a] = std::get<std::array<Axis<Coord>, 3>>(locator.axes)[a];
      strides_[a] = static_cast<Offset>(locator.footprint.stride[a]);
    }
  }

  // Succeeds if no tap is beyond an edge.
  PYOPS_INLINE bool place_interior(const Input& input, G& group, int lane) const {
    Index origin = 0;
    typename V::Mask interior;
    unroll<kDims>([&](auto a) __attribute__((always_inline)) {
      Axis<Coord> plain = axes_[a];
      plain.padding = Padding::constant;
      AxisTaps taps;
      taps.locate(plain, input.coordinate[a], input.origin[a]);
      // An undefined point has been clipped to beyond the low edge.
      const auto inside =
          (taps.index[0] >= lowest_) & (taps.index[0] <= Offset(plain.size) - kSide);
      interior = a == 0 ? inside : interior & inside;
      origin += taps.index[0] * strides_[a];
      store_axis(taps.weight, taps.slope, group, a, lane);
    });
    origin.store(group.origin + lane);
    Index(G::kAllTouched).store(group.flags + lane);
    V(0).store(group.background + lane);
    for (int a = 0; a < kDims && slopes_; ++a) V(0).store(group.background_slope[a] + lane);
    return all(interior);
  }

  // Appends the pieces beyond a seam at `end`, and returns the new end.
  [[gnu::noinline]] G* place_anywhere(Input input, G& group, int lane, G* end) const {
    Point<kDims, G::kMode, V> point;
    Slots slots[2][kDims];  // before and after the seam
    int seams = 0;
    for (int a = 0; a < kDims; ++a) {
      AxisTaps& taps = point.axis[a];
      taps.locate(axes_[a], input.coordinate[a], input.origin[a]);
      const bool wraps = axes_[a].padding == Padding::wrap;
      Index least = taps.index[0];
      for (int k = 1; k < kSide; ++k) least = min(least, taps.index[k]);
      const Index start = max(min(wraps ? taps.index[0] : least, Offset(axes_[a].size) - kSide), 0);
      slots[0][a] = fill_slots(taps, a, start, start + kSide);
      if (wraps && any(least < start)) {
        slots[1][a] = fill_slots(taps, a, 0, start);
        seams |= 1 << a;
      }
    }

    const GridSampler& sampler = locator_.sampler;
    const Coord fill = static_cast<Coord>(sampler.fill);
    group.whole = false;
    store_piece(slots, 0, select(point.undefined(), Index(G::kUndefined), Index(0)), group, lane);
    point.background(fill, static_cast<Coord>(sampler.nan)).store(group.background + lane);
    for (int a = 0; a < kDims && slopes_; ++a) {
      point.background_slope(a, fill).store(group.background_slope[a] + lane);
    }
    for (int piece = seams; piece; piece = (piece - 1) & seams) {
      *end = G{.first = group.first, .count = group.count, .adds = true};
      store_piece(slots, piece, 0, *end++, lane);
    }
    return end;
  }

 private:
  // One axis of a block.
  struct Slots {
    Index start, flags;
    V weight[kSide], slope[kSide];
  };

  // Takes the taps from `start` up to `stop`. Padding can send several of them to one slot.
  PYOPS_INLINE Slots fill_slots(const AxisTaps& taps, int axis, Index start, Index stop) const {
    Slots slots{start, 0};
    for (int k = 0; k < kSide; ++k) {
      const Index slot = select(taps.inside[k] & (taps.index[k] < stop), taps.index[k] - start, -1);
      for (int s = 0; s < kSide; ++s) {
        const auto here = slot == s;
        slots.flags = select(here, slots.flags | G::flag(axis, s), slots.flags);
        slots.weight[s] = select(here, slots.weight[s] + taps.weight[k], slots.weight[s]);
        slots.slope[s] = select(here, slots.slope[s] + taps.slope[k], slots.slope[s]);
      }
    }
    return slots;
  }

  // Bit a of `piece` chooses the side of the seam on axis a.
  PYOPS_INLINE void store_piece(const Slots (&slots)[2][kDims], int piece, Index flags, G& group,
                                int lane) const {
    Index origin = 0;
    for (int a = 0; a < kDims; ++a) {
      const Slots& chosen = slots[piece >> a & 1][a];
      origin += chosen.start * strides_[a];
      flags = flags | chosen.flags;
      store_axis(chosen.weight, chosen.slope, group, a, lane);
    }
    origin.store(group.origin + lane);
    flags.store(group.flags + lane);
  }

  PYOPS_INLINE void store_axis(const V (&weight)[kSide], const V (&slope)[kSide], G& group,
                               int axis, int lane) const {
    for (int k = 0; k < kSide; ++k) weight[k].store(group.weight[axis][k] + lane);
    for (int k = 0; k < kSide && slopes_; ++k) slope[k].store(group.slope[axis][k] + lane);
  }

  const Locator& locator_;
  bool slopes_;
  Offset lowest_, strides_[kDims];
  Axis<Coord> axes_[kDims];
};

template <class G, class Coord>
G* locate_in(const Locator& locator, const Tile& tile, G* end) {
  using V = Vec<Coord>;
  constexpr int kDims = G::kDims;
  const GridSampler& sampler = locator.sampler;
  const int64_t offset = tile.batch * sampler.grid_batch_stride + tile.first * kDims;
  const int values = tile.count * kDims;

  alignas(kVectorBytes) Coord widened[kLargestTile * kDims];
  const Coord* grid = widened;
  if (sampler.grid.dtype == dtype_of<Coord>()) {
    grid = sampler.grid.as<Coord>() + offset;
  } else {
    read_pixels(Strip{sampler.grid, 1, 1}.from(offset), Pixels<Coord>{widened, 1, 1, values});
  }

  const VectorLocator<G, Coord> vector(locator);
  const bool displacement = sampler.displacement;
  Cursor<Coord, kDims> cursor(sampler.size, displacement ? tile.first : 0);
  typename VectorLocator<G, Coord>::Input input{};
  for (int first = 0, count = tile.count; first < count; first += G::kPoints) {
    G& group = *end++;
    group.first = first, group.count = std::min(G::kPoints, count - first);
    group.whole = true, group.adds = false;
    for (int lane = 0; lane < G::kPoints; lane += V::kSize) {
      const int at = (first + lane) * kDims;
      if (at + V::kSize * kDims <= values) [[likely]] {
        for (int a = 0; a < kDims; ++a) input.coordinate[a] = V::load(grid + at + a * V::kSize);
        deinterleave(input.coordinate);
      } else {
        for (int a = 0; a < kDims; ++a) {
          const int from = std::min(at + a * V::kSize, values);
          input.coordinate[a] = V::load(grid + from, std::min(values - from, V::kSize));
        }
        deinterleave(input.coordinate);
        // Spare lanes repeat the last point, so that they reach no other pixel and no edge.
        for (int a = 0; a < kDims; ++a) {
          const V last = grid[values - kDims + a];
          input.coordinate[a] = select(V::first(count - first - lane), input.coordinate[a], last);
        }
      }
      if (displacement) cursor.next(input.origin);
      if (!vector.place_interior(input, group, lane))
        end = vector.place_anywhere(input, group, lane, end);
    }
  }
  return end;
}

}  // namespace

Footprint::Footprint(const Image& image, int dims, int side) {
  for (int a = 0; a < 3; ++a) {
    stride[a] = image.size[a] > 1 ? image.stride[a] : 0;
    for (int k = 0; k < 4; ++k) slot[a][k] = std::min<int64_t>(k, image.size[a] - 1) * stride[a];
  }
  int taps = 0;
  for (int z = 0; z < (dims == 3 ? side : 1); ++z) {
    for (int y = 0; y < side; ++y) {
      for (int x = 0; x < side; ++x) tap[taps++] = slot[0][x] + slot[1][y] + slot[2][z];
    }
  }
  span = *std::max_element(tap, tap + taps);
}

Locator::Locator(const GridSampler& sampler, const Image& image, bool slopes)
    : sampler(sampler), footprint(image, sampler.dims, taps_of(sampler.mode)), slopes(slopes) {
  for (int a = 0; a < sampler.dims; ++a) {
    std::get<0>(axes)[a] = sampler.axis<float>(a);
    std::get<1>(axes)[a] = sampler.axis<double>(a);
  }
}

template <class G>
int Locator::locate(const Tile& tile, G* groups) const {
  if (sampler.coordinate == DType::f64) return locate_in<G, double>(*this, tile, groups) - groups;
  return locate_in<G, typename G::Real>(*this, tile, groups) - groups;
}

template int Locator::locate(const Tile&, Group<float, 2, Mode::nearest>*) const;
template int Locator::locate(const Tile&, Group<float, 2, Mode::linear>*) const;
template int Locator::locate(const Tile&, Group<float, 2, Mode::cubic>*) const;
template int Locator::locate(const Tile&, Group<float, 3, Mode::nearest>*) const;
template int Locator::locate(const Tile&, Group<float, 3, Mode::linear>*) const;
template int Locator::locate(const Tile&, Group<float, 3, Mode::cubic>*) const;
template int Locator::locate(const Tile&, Group<double, 2, Mode::nearest>*) const;
template int Locator::locate(const Tile&, Group<double, 2, Mode::linear>*) const;
template int Locator::locate(const Tile&, Group<double, 2, Mode::cubic>*) const;
template int Locator::locate(const Tile&, Group<double, 3, Mode::nearest>*) const;
template int Locator::locate(const Tile&, Group<double, 3, Mode::linear>*) const;
template int Locator::locate(const Tile&, Group<double, 3, Mode::cubic>*) const;

}  // namespace pyops::cpu::grid
