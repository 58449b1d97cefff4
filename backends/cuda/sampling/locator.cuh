// From coordinates to stencils.
//
// With few channels, locating a point takes more instructions than sampling it. So every point is
// first located as if the image had no edges, and then its warp takes the shortest of three ways:
//
//   inner   All points lie away from the edges, where every padding agrees. It is done.
//   trim    `constant` only drops the taps outside, and `border` only moves them to the edge.
//   repeat  Anything else is located again, by the full rules of native/ops/sampling.hpp.
#pragma once

#include "cuda/sampling/stencil.cuh"
#include "cuda/sampling/tiling.cuh"

namespace pyops::cuda::sampling {

// The axes of an image, and what lies outside them.
template <class Real>
class Domain {
  using Index = IndexOf<Real>;

 public:
  // The axes have one padding and one kind of coordinates. `fill` and `nan` are as in Point.
  PYOPS_INLINE Domain(const Axis<Real> (&axes)[3], Mode mode, Real fill, Real nan)
      : fill(fill), nan(nan), displaced_(axes[0].displaced), margin_(int(axes[0].margin)) {
    for (int a = 0; a < 3; ++a) {
      axis_[a] = axes[a];
      inner_places_[a] = std::max<Index>(to_index(axes[a].size) - taps_of(mode), 0);
      last_[a] = to_index(axes[a].size) - 1;
      const bool trims = axes[a].padding == Padding::constant || axes[a].padding == Padding::border;
      trimmed_below_[a] = trims ? kFarPosition<Real> / std::max<Real>(axes[a].scale, 1) : 0;
      if (axes[a].rounds_last) inner_places_[a] = 0, trimmed_below_[a] = 0;
    }
  }

  // The whole warp calls this. A point that is not live gets no tap.
  template <class K>
  __device__ __forceinline__ Stencil<Real, K> locate(
      const Spot<Real>& spot, const Coordinates<Real, K::kDims>& coordinates) const {
    return locate<K>(spot, coordinates, displaced_ != 0);
  }

  // The same, if the kind of coordinates is known.
  template <class K, bool kDisplaced>
  __device__ __forceinline__ Stencil<Real, K> locate_as(
      const Spot<Real>& spot, const Coordinates<Real, K::kDims>& coordinates) const {
    return locate<K>(spot, coordinates, std::bool_constant<kDisplaced>{});
  }

  Real fill, nan;

 private:
  template <class K>
  __device__ __forceinline__ Axis<Real> axis_for(int a) const {
    Axis<Real> axis = axis_[a];
    if (!K::kSplines) axis.order = 0, axis.margin = 0;
    return axis;
  }

  // `displaced` is a bool or a std::bool_constant.
  template <class K, class Flag>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Real>& spot,
                                                     const Coordinates<Real, K::kDims>& coordinates,
                                                     Flag displaced) const {
    Point<K::kDims, K::kMode, Real> point;
    Stencil<Real, K> stencil{};
    Real fractions[K::kDims];
    const auto try_inner = [&]<bool kDisplaced>() {
      bool inner = true;
#pragma unroll
      for (int a = 0; a < K::kDims; ++a) {
        const auto [pixel, fraction] =
            locate_inside<kDisplaced>(point.axis[a], axis_for<K>(a), coordinates[a], spot.origin[a],
                                      K::kSplines ? margin_ : 0);
        inner &= OffsetOf<Real>(pixel) - K::kBefore - 1 < inner_places_[a];
        // A margin moves the pixel of a NaN into the image.
        if constexpr (K::kSplines && !kDisplaced) inner &= !isnan(fraction);
        fractions[a] = fraction;
        for (int k = 0; k < K::kSide; ++k) {
          stencil.index[a][k] = (spot.live ? pixel : -K::kSide) + (k - K::kBefore);
        }
      }
      return __all_sync(kAllLanes, inner | !spot.live);
    };
    stencil.inner =
        displaced ? try_inner.template operator()<true>() : try_inner.template operator()<false>();
    if (!stencil.inner) pad(spot, coordinates, displaced, fractions, point, stencil);
    for (int a = 0; a < K::kDims; ++a) {
      for (int k = 0; k < K::kSide; ++k) {
        stencil.weight[a][k] = point.axis[a].weight[k];
        stencil.slope[a][k] = point.axis[a].slope[k];
      }
    }
    return stencil;
  }

  struct Position {
    Index pixel;  // It saturates. That of a NaN is not positive, but for a margin.
    Real fraction;
  };

  // Weighs the taps as if there were no edges.
  template <bool kDisplaced, Mode kMode>
  static __device__ __forceinline__ Position locate_inside(Taps<kMode, Real>& taps,
                                                           const Axis<Real>& axis, Real coordinate,
                                                           Real origin, int margin) {
    if constexpr (kDisplaced) {
      const Displacement<Real> split(coordinate);
      taps.weigh(split.t, split.u, 1, axis.order);
      return {whole<kMode>(kMode == Mode::nearest ? taps.untied(axis, split.coarse_position(origin))
                                                  : taps.with_margin(axis, split.whole + origin)),
              split.t};
    } else {
      const Real position = taps.position_of(axis, coordinate);
      const Index pixel = whole<kMode>(taps.untied(axis, position));
      const Real t = position - Real(pixel);
      taps.weigh(t, 1 - t, axis.scale, axis.order);
      // Far positions wrap around, but not into the image.
      return {taps.kWide ? Index(OffsetOf<Real>(pixel) + margin) : pixel, t};
    }
  }

  template <Mode kMode>
  static __device__ __forceinline__ Index whole(Real position) {
    if constexpr (sizeof(Real) == 4) {
      return kMode == Mode::nearest ? __float2int_rn(position) : __float2int_rd(position);
    } else {
      return kMode == Mode::nearest ? __double2ll_rn(position) : __double2ll_rd(position);
    }
  }

  template <class K, class Flag>
  __device__ __forceinline__ void pad(const Spot<Real>& spot,
                                      const Coordinates<Real, K::kDims>& coordinates,
                                      Flag displaced, const Real (&fractions)[K::kDims],
                                      Point<K::kDims, K::kMode, Real>& point,
                                      Stencil<Real, K>& stencil) const {
    bool trims = true;
    for (int a = 0; a < K::kDims; ++a) trims &= fabs(coordinates[a]) < trimmed_below_[a];
    const auto repeat = [&](auto locate_taps) {
#pragma unroll
      for (int a = 0; a < K::kDims; ++a) {
        auto& taps = point.axis[a];
        taps = locate_taps(axis_for<K>(a), coordinates[a], spot.origin[a]);
        for (int k = 0; k < K::kSide; ++k)
          stencil.index[a][k] = taps.inside[k] ? taps.index[k] : -1;
      }
    };
    if (__all_sync(kAllLanes, trims | !spot.live)) {
      if (axis_[0].padding == Padding::border) {
#pragma unroll
        for (int a = 0; a < K::kDims; ++a) {
          move_to_edge<K>(a, fractions[a], point.axis[a], stencil.index[a]);
        }
      }
      for (auto& taps : point.axis) taps.undefined = false;
    } else if (K::kSide <= 2 && !displaced && axis_[0].padding == Padding::reflection &&
               !(sizeof(Real) == 8 && axis_[0].rounds_last)) {
      // For so few taps, a call would cost as much again.
      repeat([](Axis<Real> axis, Real at, Real) {
        axis.padding = Padding::reflection, axis.displaced = axis.rounds_last = false;
        Taps<K::kMode, Real> taps;
        taps.locate(axis, at, Real(0));
        return taps;
      });
    } else {
      repeat([](Axis<Real> axis, Real at, Real origin) {
        return any_padding<K::kMode>(axis, at, origin);
      });
    }

    for (int a = 0; a < K::kDims; ++a) {
      for (int k = 0; k < K::kSide; ++k) {
        Index& index = stencil.index[a][k];
        point.axis[a].inside[k] = (OffsetOf<Real>(index) <= OffsetOf<Real>(last_[a])) & spot.live;
        if (!point.axis[a].inside[k]) index = -1;
      }
    }
    stencil.background = point.background(fill, nan);
    for (int a = 0; a < K::kDims; ++a)
      stencil.background_slope[a] = point.background_slope(a, fill, nan);
  }

  // What Taps::locate does under `border`. It clips the position of one or two taps to the image.
  // More taps are clipped one by one, and their position only where all of them lie outside.
  template <class K>
  __device__ __forceinline__ void move_to_edge(int a, Real fraction, Taps<K::kMode, Real>& taps,
                                               Index (&index)[K::kSide]) const {
    constexpr int kBeyond = K::kSide > 2 ? K::kSide / 2 + 1 : 0;
    const Index own = index[K::kBefore];
    const bool clipped = own < -kBeyond + (fraction == 0) || own >= last_[a] + kBeyond;
    if (clipped) taps.weigh(0, 1, 0, axis_for<K>(a).order);
    for (Index& pixel : index) pixel = min(max(pixel, Index{0}), last_[a]);
    if constexpr (K::kSide == 2) index[1] = index[0] + 1;
  }

  // Compiled once, and not into every kernel.
  template <Mode kMode>
  static __device__ __noinline__ Taps<kMode, Real> any_padding(Axis<Real> axis, Real at,
                                                               Real origin) {
    Taps<kMode, Real> taps;
    taps.locate(axis, at, origin);
    return taps;
  }

  // Apart from the axes' own flag, which the compiler would keep in a register for any_padding.
  int displaced_;
  int margin_;
  Axis<Real> axis_[3];
  // An inner point's first tap is at one of this many pixels, from pixel 1 on. Pixel 0 is left out,
  // since a padding that clips gives position 0 no slope.
  OffsetOf<Real> inner_places_[3];
  Index last_[3];
  // The size of the coordinates whose points can be trimmed, or 0. It leaves out NaN, and what is
  // so far away that its position has no fraction.
  Real trimmed_below_[3];
};

// The points of a source, as sources.cuh describes one, in a domain. T is the image's type.
template <class Source>
struct Locator {
  using Real = typename Source::Real;

  Source source;
  Domain<Real> domain;

  template <class T, class K>
  __device__ __forceinline__ auto load(const Spot<Real>& spot) const {
    return source.template load<T, K>(spot);
  }

  // The whole warp calls these.
  template <class T, class K, class Loaded>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Real>& spot,
                                                     const Loaded& loaded) const {
    return domain.template locate<K>(spot, source.template coordinates<T>(spot, loaded));
  }

  template <class T, class K>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Real>& spot) const {
    return locate<T, K>(spot, load<T, K>(spot));
  }

  // Calls visit(spot, stencil) for each of the thread's points, with the next one on its way.
  // With kWholeWarp, that includes those that are not live.
  template <class T, class K, bool kWholeWarp = false, class Visit>
  __device__ __forceinline__ void each_point(const Tiling<Real>& tiling, Spot<Real> next,
                                             const Visit& visit) const {
    auto ahead = load<T, K>(next);
#pragma unroll 1
    for (int left = tiling.rounds - 1; left >= 0; --left) {
      const auto spot = next;
      const auto loaded = ahead;
      next = tiling.template after<K::kDims>(spot);
      next.live &= left > 0;
      ahead = load<T, K>(next);
      const auto stencil = locate<T, K>(spot, loaded);
      if (kWholeWarp || spot.live) visit(spot, stencil);
    }
  }
};

}  // namespace pyops::cuda::sampling
