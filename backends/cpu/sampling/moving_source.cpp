#include "cpu/sampling/moving_source.hpp"

#include "ops/motion.hpp"

namespace pyops::cpu::sampling {
namespace {

// A group at rest, and what sets it in motion.
template <class Real>
struct MovingGroup {
  using V = Vec<Real>;

  const Locator& locator;
  const Group<Real>& group;
  const Group<Real>* curved;  // has the curvatures as its slopes, unless they are 0 or not needed
  V velocity[3];

  PYOPS_INLINE V curvature(int a, int slot) const { return curved ? curved->slope[a][slot] : V(0); }

  PYOPS_INLINE void write_piece(int axis, Group<Real>& piece) const {
    const Footprint& footprint = locator.footprint;
    std::copy_n(group.origin, V::kSize, piece.origin);
    piece.first = group.first, piece.count = group.count;
    piece.whole = false, piece.adds = group.adds || axis > 0;
    // A kernel that finds a NaN under a weight of 0 would start the sum again, and lose the pieces
    // before. It skips the slots that are flagged from the start.
    auto flags = group.flags;
    for (int a = 0; a < footprint.dims; ++a) {
      for (int slot = 0; slot < footprint.side; ++slot) {
        const auto factor = Factor<V>::of(group.weight[a][slot], group.slope[a][slot],
                                          curvature(a, slot), velocity[a]);
        const V weight = piece.weight[a][slot] =
            a == axis ? factor.weight.change : factor.weight.value;
        if (locator.slopes)
          piece.slope[a][slot] = a == axis ? factor.slope.change : factor.slope.value;
        flags = select(weight == 0, flags | untouched(a, slot), flags);
      }
    }
    piece.flags = flags, piece.background = 0;
  }

  // Only `constant` has a fill value, and under it each tap inside has a slot to itself.
  [[gnu::noinline]] TapWeight<V> weight_inside() const {
    TapWeight<V> inside;
    for (int a = 0; a < locator.footprint.dims; ++a) {
      V weight = 0, slope = 0, bend = 0;
      int slots = 0;
      for (int slot = 0; slot < locator.footprint.side; ++slot) {
        weight += group.weight[a][slot], slope += group.slope[a][slot], bend += curvature(a, slot);
        slots |= untouched(a, slot);
      }
      const auto cut = (group.flags & slots) != 0;
      inside = inside.times(a, Factor<V>::of(select(cut, weight, V(1)), select(cut, slope, V(0)),
                                             select(cut, bend, V(0)), velocity[a]));
    }
    return inside;
  }

  // The first piece has it for all.
  PYOPS_INLINE void write_background(Group<Real>& piece) const {
    const Real fill = static_cast<Real>(locator.sampler.fill);
    const auto outside =
        fill != 0 && !group.whole ? weight_inside().background(fill) : TapWeight<V>{};
    const auto undefined = (group.flags & kUndefined) != 0;
    piece.background = select(undefined, V(Real(NAN)), outside.weight.change);
    for (int a = 0; a < 3 && locator.slopes; ++a) {
      piece.background_slope[a] = select(undefined, V(Real(NAN)), outside.slope[a].change);
    }
  }
};

}  // namespace

template <class Real>
Located<Real> MovingSource::locate_pieces(const Locator& locator, const Tile& tile,
                                          Group<Real>* groups) const {
  const int dims = locator.sampler.dims;
  const int64_t room = locator.capacity<Real>(tile.count) / copies;
  Locator resting = locator;
  resting.slopes = true;
  const Located<Real> located = at_rest_.locate(resting, tile, groups + dims * room);
  resting.curvatures = locator.slopes && locator.sampler.mode != Mode::linear;
  Group<Real>* const curved = groups + (dims + 1) * room;
  if (resting.curvatures) at_rest_.locate(resting, tile, curved);

  Velocities<Real> velocities;
  find_velocities(tile, velocities);
  for (int a = 0; a < dims; ++a) Vec<Real>(0).store(velocities.along[a] + tile.count);

  Group<Real>* end = groups;
  for (std::size_t i = 0; i < located.groups.size(); ++i, end += dims) {
    const Group<Real>& group = located.groups[i];
    MovingGroup<Real> moving{locator, group, resting.curvatures ? curved + i : nullptr};
    for (int a = 0; a < dims; ++a) {
      moving.velocity[a] = Vec<Real>::load(velocities.along[a] + group.first);
    }
    for (int a = 0; a < dims; ++a) moving.write_piece(a, end[a]);
    if (!group.adds) moving.write_background(*end);
  }
  return {tile, {groups, end}, located.origins};
}

Located<float> MovingSource::locate(const Locator& locator, const Tile& tile,
                                    Group<float>* groups) const {
  return locate_pieces(locator, tile, groups);
}

Located<double> MovingSource::locate(const Locator& locator, const Tile& tile,
                                     Group<double>* groups) const {
  return locate_pieces(locator, tile, groups);
}

}  // namespace pyops::cpu::sampling
