// From coordinates to stencils.
//
// With few channels, locating a point takes more instructions than sampling it. So a warp whose
// points all lie away from the edges, where every padding agrees, skips the padding rules.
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
      : fill(fill), nan(nan), margin_(int(axes[0].margin)) {
    for (int a = 0; a < 3; ++a) {
      axis_[a] = axes[a];
      inner_places_[a] = std::max<Index>(to_index(axes[a].size) - taps_of(mode), 0);
      if (axes[a].rounds_last) inner_places_[a] = 0;
    }
  }

  // The whole warp calls this. A point that is not live gets no tap.
  template <class K>
  __device__ __forceinline__ Stencil<Real, K> locate(
      const Spot<Real>& spot, const Coordinates<Real, K::kDims>& coordinates) const {
    return locate<K>(spot, coordinates, axis_[0].displaced);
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

  // `displaced` is a bool or a std::bool_constant. Both kinds of coordinates share the code for the
  // padding, which is half of a typical kernel.
  template <class K, class Flag>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Real>& spot,
                                                     const Coordinates<Real, K::kDims>& coordinates,
                                                     Flag displaced) const {
    Point<K::kDims, K::kMode, Real> point;
    Stencil<Real, K> stencil{};
    const auto try_inner = [&]<bool kDisplaced>() {
      bool inner = true;
#pragma unroll
      for (int a = 0; a < K::kDims; ++a) {
        const Index pixel = locate_inside<kDisplaced>(point.axis[a], axis_for<K>(a), coordinates[a],
                                                      spot.origin[a], K::kSplines ? margin_ : 0);
        inner &= OffsetOf<Real>(pixel) - K::kBefore - 1 < inner_places_[a];
        for (int k = 0; k < K::kSide; ++k) {
          stencil.index[a][k] = (spot.live ? pixel : -K::kSide) + (k - K::kBefore);
        }
      }
      return __all_sync(kAllLanes, inner | !spot.live);
    };
    stencil.inner =
        displaced ? try_inner.template operator()<true>() : try_inner.template operator()<false>();
    if (!stencil.inner) pad(spot, coordinates, displaced, point, stencil);
    for (int a = 0; a < K::kDims; ++a) {
      for (int k = 0; k < K::kSide; ++k) {
        stencil.weight[a][k] = point.axis[a].weight[k];
        stencil.slope[a][k] = point.axis[a].slope[k];
      }
    }
    return stencil;
  }

  // Weighs the taps as if there were no edges, and returns the position's own pixel. That
  // saturates, and is not positive for a NaN.
  template <bool kDisplaced, Mode kMode>
  static __device__ __forceinline__ Index locate_inside(Taps<kMode, Real>& taps,
                                                        const Axis<Real>& axis, Real coordinate,
                                                        Real origin, int margin) {
    if constexpr (kDisplaced) {
      const Displacement<Real> split(coordinate);
      taps.weigh(split.t, split.u, 1, axis.order);
      return whole<kMode>(kMode == Mode::nearest ? taps.untied(axis, split.coarse_position(origin))
                                                 : taps.with_margin(axis, split.whole + origin));
    } else {
      const Real position = taps.position_of(axis, coordinate);
      const Index pixel = whole<kMode>(taps.untied(axis, position));
      const Real t = position - Real(pixel);
      taps.weigh(t, 1 - t, axis.scale, axis.order);
      // Far positions wrap around, but not into the image.
      return taps.kWide ? Index(OffsetOf<Real>(pixel) + margin) : pixel;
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
                                      Flag displaced, Point<K::kDims, K::kMode, Real>& point,
                                      Stencil<Real, K>& stencil) const {
    const auto pad_by = [&](auto locate_taps) {
#pragma unroll
      for (int a = 0; a < K::kDims; ++a) {
        auto& taps = point.axis[a];
        taps = locate_taps(axis_for<K>(a), coordinates[a], spot.origin[a]);
        for (int k = 0; k < K::kSide; ++k) {
          stencil.index[a][k] = taps.inside[k] & spot.live ? taps.index[k] : -1;
        }
      }
      stencil.background = point.background(fill, nan);
      for (int a = 0; a < K::kDims; ++a)
        stencil.background_slope[a] = point.background_slope(a, fill, nan);
    };
    // A call costs as much as locating one or two taps, so the common paddings are inlined.
    const bool is_short = K::kSide <= 2 && !displaced;
    const Padding padding = axis_[0].padding;
    const bool reflects = is_short && padding == Padding::reflection;
    const bool common = reflects || padding == Padding::constant || padding == Padding::border;
    if (common && (sizeof(Real) == 4 ? K::kSide <= 4 : is_short && !axis_[0].rounds_last)) {
      pad_by([&](Axis<Real> axis, Real at, Real origin) {
        axis.padding = padding == Padding::border ? Padding::border : Padding::constant;
        if (reflects) axis.padding = Padding::reflection;
        axis.displaced = sizeof(Real) == 4 && displaced, axis.rounds_last = false;
        Taps<K::kMode, Real> taps;
        taps.locate(axis, at, origin);
        return taps;
      });
    } else {
      pad_by([](Axis<Real> axis, Real at, Real origin) {
        return any_padding<K::kMode>(axis, at, origin);
      });
    }
  }

  // Compiled once, and not into every kernel.
  template <Mode kMode>
  static __device__ __noinline__ Taps<kMode, Real> any_padding(Axis<Real> axis, Real at,
                                                               Real origin) {
    Taps<kMode, Real> taps;
    taps.locate(axis, at, origin);
    return taps;
  }

  int margin_;
  Axis<Real> axis_[3];
  // An inner point's first tap is at one of this many pixels, from pixel 1 on. Pixel 0 is left out,
  // since a padding that clips gives position 0 no slope.
  OffsetOf<Real> inner_places_[3];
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
