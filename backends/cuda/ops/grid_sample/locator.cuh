// From the grid to stencils.
//
// With few channels, locating a point takes more instructions than sampling it. So a warp whose
// points all lie away from the edges, where every padding agrees, skips the padding rules.
#pragma once

#include <array>

#include "cuda/ops/grid_sample/stencil.cuh"

namespace pyops::cuda::grid {

// A point's coordinates as they were loaded. Converting them would wait for the load.
template <class Real, int kDims>
struct Loaded {
  std::conditional_t<sizeof(Real) == 4, unsigned, double> at[kDims];
};

// T is the image's type. Beside float coordinates, the grid has that type or is float.
template <class Real>
class Locator {
  using Index = IndexOf<Real>;

 public:
  explicit Locator(const GridSampler& call)
      : fill(call.fill),
        nan(call.nan),
        grid_(call.grid),
        batch_stride_(call.grid_batch_stride / call.dims) {
    for (int a = 0; a < 3; ++a) {
      axis_[a] = call.axis<Real>(a);
      inner_places_[a] = std::max<int64_t>(call.input.size[a] - taps_of(call.mode), 0);
    }
  }

  template <class T, int kDims>
  __device__ __forceinline__ Loaded<Real, kDims> load(const Spot<Real>& spot) const {
    Loaded<Real, kDims> loaded{};
    const auto read = [&]<class G>(G, auto keep) {
      const auto* points = reinterpret_cast<const std::array<G, kDims>*>(grid_.data);
      const G* source = shifted(points, spot.image * batch_stride_ + spot.point)->data();
      for (int a = 0; a < kDims; ++a) {
        if (spot.live) loaded.at[a] = keep(fetch_once(source + a));
      }
    };
    if constexpr (sizeof(Real) == 8) {
      switch_floating(grid_.dtype,
                      [&](auto type) { read(type, [](auto value) { return widen(value); }); });
    } else {
      const auto bits = [](unsigned value) { return value; };
      is_half<T>() ? read(std::uint16_t{}, bits) : read(unsigned{}, bits);
    }
    return loaded;
  }

  // The whole warp calls this. A point that is not live gets no tap.
  template <class T, class K>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Real>& spot,
                                                     const Loaded<Real, K::kDims>& loaded) const {
    constexpr int kDims = K::kDims, kBefore = K::kMode == Mode::cubic;
    Real coordinate[kDims];
    Point<kDims, K::kMode, Real> point;
    Stencil<Real, K> stencil{};
    bool inner = true;
    for (int a = 0; a < kDims; ++a) {
      coordinate[a] = decode<T>(loaded.at[a]);
      Index pixel;
      if (axis_[a].displaced) {
        const Displacement<Real> split(coordinate[a]);
        pixel = whole<K::kMode>(K::kMode == Mode::nearest ? split.coarse_position(spot.origin[a])
                                                          : split.whole + spot.origin[a]);
        point.axis[a].weigh(split.t, split.u, Real(1));
      } else {
        const Real position = point.axis[a].position_of(axis_[a], coordinate[a]);
        pixel = whole<K::kMode>(position);
        const Real t = position - Real(pixel);
        point.axis[a].weigh(t, 1 - t, axis_[a].scale);
      }
      inner &= std::make_unsigned_t<Index>(pixel) - kBefore - 1 < inner_places_[a];
      for (int k = 0; k < K::kSide; ++k) {
        stencil.index[a][k] = (spot.live ? pixel : -K::kSide) + (k - kBefore);
      }
    }
    stencil.inner = __all_sync(kAllLanes, inner | !spot.live);
    if (!stencil.inner) {
      const auto pad = [&](auto locate_taps) {
        for (int a = 0; a < kDims; ++a) {
          auto& taps = point.axis[a];
          taps = locate_taps(axis_[a], coordinate[a], spot.origin[a]);
          for (int k = 0; k < K::kSide; ++k) {
            stencil.index[a][k] = taps.inside[k] & spot.live ? taps.index[k] : -1;
          }
        }
        stencil.background = point.background(fill, nan);
        for (int a = 0; a < kDims; ++a)
          stencil.background_slope[a] = point.background_slope(a, fill);
      };
      const Padding padding = axis_[0].padding;
      if (sizeof(Real) == 4 && (padding == Padding::constant || padding == Padding::border)) {
        pad([&](Axis<Real> axis, Real at, Real origin) {
          axis.padding = padding == Padding::border ? Padding::border : Padding::constant;
          Taps<K::kMode, Real> taps;
          taps.locate(axis, at, origin);
          return taps;
        });
      } else {
        pad([](Axis<Real> axis, Real at, Real origin) {
          return any_padding<K::kMode>(axis, at, origin);
        });
      }
    }
    for (int a = 0; a < kDims; ++a) {
      for (int k = 0; k < K::kSide; ++k) {
        stencil.weight[a][k] = point.axis[a].weight[k];
        stencil.slope[a][k] = point.axis[a].slope[k];
      }
    }
    return stencil;
  }

  template <class T, class K>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Real>& spot) const {
    return locate<T, K>(spot, load<T, K::kDims>(spot));
  }

  Real fill, nan;

 private:
  template <class T>
  __device__ __forceinline__ bool is_half() const {
    return (kIsHalf<T> || std::is_same_v<T, Any>) && grid_.dtype != DType::f32;
  }

  template <class T>
  __device__ __forceinline__ Real decode(double value) const {
    return value;
  }

  template <class T>
  __device__ __forceinline__ Real decode(unsigned bits) const {
    if (!is_half<T>()) return __uint_as_float(bits);
    const bool brain = kIsHalf<T> ? std::is_same_v<T, BFloat16> : grid_.dtype == DType::bf16;
    return brain ? widen(BFloat16{std::uint16_t(bits)}) : widen(Half{std::uint16_t(bits)});
  }

  // These conversions saturate, and turn NaN into a number that is not positive.
  template <Mode kMode>
  static __device__ __forceinline__ Index whole(Real position) {
    if constexpr (sizeof(Real) == 4) {
      return kMode == Mode::nearest ? __float2int_rn(position) : __float2int_rd(position);
    } else {
      return kMode == Mode::nearest ? __double2ll_rn(position) : __double2ll_rd(position);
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

  Axis<Real> axis_[3];
  // The first tap can be at this many pixels from pixel 1 on. At 0, a clipped slope differs.
  std::make_unsigned_t<Index> inner_places_[3];
  Array grid_;
  std::make_unsigned_t<Index> batch_stride_;  // in points
};

// Calls visit(spot, stencil) for each of the thread's points, with the next one on its way.
template <class T, class K, class Real, class Visit>
__device__ __forceinline__ void each_point(const Locator<Real>& locator, const Tiling<Real>& tiling,
                                           Spot<Real> next, const Visit& visit) {
  auto ahead = locator.template load<T, K::kDims>(next);
#pragma unroll 1
  for (int left = tiling.rounds - 1; left >= 0; --left) {
    const auto spot = next;
    const auto loaded = ahead;
    next = tiling.template after<K::kDims>(spot);
    next.live &= left > 0;
    ahead = locator.template load<T, K::kDims>(next);
    const auto stencil = locator.template locate<T, K>(spot, loaded);
    if (spot.live) visit(spot, stencil);
  }
}

}  // namespace pyops::cuda::grid
