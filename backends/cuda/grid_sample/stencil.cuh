// From a point's coordinates to its taps, and from the taps to a sample or its slopes.
#pragma once

#include "cuda/grid_sample/elements.cuh"
#include "cuda/grid_sample/tiling.cuh"

namespace pyops::cuda::grid {

template <class Real>
using IndexOf = decltype(to_index(Real()));

// A kind of interpolation.
template <int kDimsOf, Mode kModeOf>
struct Kind {
  static constexpr int kDims = kDimsOf;
  static constexpr Mode kMode = kModeOf;
  static constexpr int kSide = taps_of(kMode);
  static constexpr int kSlices = kDims == 3 ? kSide : 1;
  static constexpr int kTaps = kSide * kSide * kSlices;
  // 64 unrolled taps would cost more in registers and compile time than they gain.
  static constexpr int kUnrolledSlices = kTaps > 16 ? 1 : kSlices;
};

// Calls action(Kind{}) for the call's mode, which is among kModes.
template <Mode... kModes, class Action>
void with_kind(const GridSampler& call, const Action& action) {
  const auto choose = [&](auto flat, auto solid) {
    if (call.mode == flat.kMode) call.dims == 2 ? action(flat) : action(solid);
  };
  (choose(Kind<2, kModes>{}, Kind<3, kModes>{}), ...);
}

template <class Real, class K>
struct Stencil {
  using Index = IndexOf<Real>;
  static constexpr int kDims = K::kDims, kSide = K::kSide;

  Index index[kDims][kSide];  // -1 outside
  Real weight[kDims][kSide], slope[kDims][kSide];
  Real background, background_slope[kDims];
  bool inner;  // throughout the warp, taps are inside and consecutive

  struct Tap {
    int x, y, z;  // its place in the stencil
  };

  // Calls visit(y, z) for each row of taps.
  template <class Visit>
  static __device__ __forceinline__ void each_row(const Visit& visit) {
#pragma unroll K::kUnrolledSlices
    for (int z = 0; z < K::kSlices; ++z) {
#pragma unroll
      for (int y = 0; y < kSide; ++y) visit(y, z);
    }
  }

  __device__ __forceinline__ bool inside(Tap tap) const {
    return (index[0][tap.x] | index[1][tap.y] | (kDims == 3 ? index[kDims - 1][tap.z] : 0)) >= 0;
  }

  template <class Stride>
  __device__ __forceinline__ Index offset(Tap tap, const Stride (&stride)[3]) const {
    const Index slice = kDims == 3 ? index[kDims - 1][tap.z] * Index(stride[2]) : 0;
    return index[0][tap.x] * Index(stride[0]) + (index[1][tap.y] * Index(stride[1]) + slice);
  }

  __device__ __forceinline__ Real row_weight(int y, int z) const {
    return kDims == 3 ? weight[1][y] * weight[kDims - 1][z] : weight[1][y];
  }

  // Calls visit(Tap, weight) for each tap inside.
  template <class Visit>
  __device__ __forceinline__ void each_tap(const Visit& visit) const {
    each_row([&](int y, int z) {
#pragma unroll
      for (int x = 0; x < kSide; ++x) {
        if (inside({x, y, z})) visit(Tap{x, y, z}, weight[0][x] * row_weight(y, z));
      }
    });
  }

  // value(Tap) is 0 for a tap outside, here and below.
  template <class Value>
  __device__ __forceinline__ Real sample(const Value& value) const {
    Real sum = background;
    each_row([&](int y, int z) {
      Real row = weight[0][0] * value(Tap{0, y, z});
#pragma unroll
      for (int x = 1; x < kSide; ++x) row = fma(weight[0][x], value(Tap{x, y, z}), row);
      sum = fma(row_weight(y, z), row, sum);
    });
    return sum;
  }

  // Slopes are linear in the pixels, so value(Tap) may be a sum over channels of upstream times
  // pixel. `upstream` is then the sum of the former.
  template <class Value>
  __device__ __forceinline__ void add_slopes(Real upstream, const Value& value,
                                             Real (&sums)[kDims]) const {
    for (int a = 0; a < kDims; ++a) sums[a] = fma(upstream, background_slope[a], sums[a]);
    each_row([&](int y, int z) {
      Real level = 0, rise = 0;
#pragma unroll
      for (int x = 0; x < kSide; ++x) {
        const Real pixel = value(Tap{x, y, z});
        level = fma(weight[0][x], pixel, level), rise = fma(slope[0][x], pixel, rise);
      }
      sums[0] = fma(row_weight(y, z), rise, sums[0]);
      sums[1] = fma(kDims == 3 ? slope[1][y] * weight[kDims - 1][z] : slope[1][y], level, sums[1]);
      if constexpr (kDims == 3) sums[2] = fma(weight[1][y] * slope[2][z], level, sums[2]);
    });
  }

  // Another lane's stencil. Shuffles are never optimised away, hence the choice of parts.
  template <bool kSlopes>
  __device__ __forceinline__ Stencil of_lane(int lane) const {
    const auto take = [&](auto own) { return __shfl_sync(kAllLanes, own, lane); };
    Stencil other;
    if constexpr (!kSlopes) other.background = take(background);
    for (int a = 0; a < kDims; ++a) {
      if constexpr (kSlopes) other.background_slope[a] = take(background_slope[a]);
      for (int k = 0; k < kSide; ++k) {
        other.index[a][k] = take(index[a][k]);
        const bool complement = K::kMode == Mode::linear && k == 1;
        other.weight[a][kSide - 1 - k] =
            complement ? 1 - other.weight[a][1] : take(weight[a][kSide - 1 - k]);
        if constexpr (kSlopes) other.slope[a][k] = complement ? -other.slope[a][0] : take(slope[a][k]);
      }
    }
    return other;
  }
};

// The grid, and the options that turn it into stencils.
template <class Real>
struct Locator {
  using Index = IndexOf<Real>;

  explicit Locator(const GridSampler& call)
      : grid(call.grid),
        grid_bytes(size_of(call.grid.dtype)),
        batch_stride(call.grid_batch_stride),
        displacement(call.displacement),
        fill(call.fill),
        nan(call.nan) {
    for (int a = 0; a < 3; ++a) axis[a] = call.axis<Real>(a), size[a] = call.input.size[a];
  }

  template <int kDims>
  __device__ __forceinline__ void prefetch_point(const Spot<Index>& spot) const {
    prefetch(grid.as<char>() + offset<kDims>(spot) * grid_bytes);
  }

  // The whole warp calls this. Lanes that are not `live` get no tap.
  template <class K>
  __device__ __forceinline__ Stencil<Real, K> locate(const Spot<Index>& spot, bool live) const {
    constexpr int kDims = K::kDims;
    Real coordinate[kDims] = {};
    if (live) {
      switch_floating(grid.dtype, [&]<class T>(T) {
        const T* source = grid.as<T>() + offset<kDims>(spot);
        for (int a = 0; a < kDims; ++a) coordinate[a] = widen(fetch(source + a));
      });
    }
    Real origin[kDims] = {};
    if (displacement) {
      for (int a = 0; a < kDims; ++a) origin[a] = spot.at[a];
    }

    // Away from the edges all paddings agree, and most of the work of locating falls away.
    Point<kDims, K::kMode, Real> point;
    Stencil<Real, K> stencil{};
    bool inner = live;
    for (int a = 0; a < kDims; ++a) {
      Axis<Real> unpadded = axis[a];
      unpadded.padding = Padding::constant;
      point.axis[a].locate(unpadded, coordinate[a], origin[a]);
      const Index first = point.axis[a].index[0];
      inner &= (first > 0) & (first <= size[a] - K::kSide);
      for (int k = 0; k < K::kSide; ++k) stencil.index[a][k] = first + k;
    }
    stencil.inner = __all_sync(kAllLanes, inner);
    if (!stencil.inner) {
      for (int a = 0; a < kDims; ++a) {
        auto& taps = point.axis[a];
        taps.locate(axis[a], coordinate[a], origin[a]);
        for (int k = 0; k < K::kSide; ++k) {
          stencil.index[a][k] = taps.inside[k] && live ? taps.index[k] : -1;
        }
      }
      stencil.background = point.background(fill, nan);
      for (int a = 0; a < kDims; ++a) stencil.background_slope[a] = point.background_slope(a, fill);
    }
    for (int a = 0; a < kDims; ++a) {
      for (int k = 0; k < K::kSide; ++k) {
        stencil.weight[a][k] = point.axis[a].weight[k];
        stencil.slope[a][k] = point.axis[a].slope[k];
      }
    }
    return stencil;
  }

  Axis<Real> axis[3];
  Index size[3];
  Array grid;
  int grid_bytes;
  int64_t batch_stride;
  bool displacement;
  Real fill, nan;

 private:
  template <int kDims>
  __device__ __forceinline__ int64_t offset(const Spot<Index>& spot) const {
    return spot.image * batch_stride + int64_t{spot.point} * kDims;
  }
};

// Calls visit(spot, live, stencil) for each of the thread's points.
template <class K, class Real, class Visit>
__device__ __forceinline__ void each_point(const Locator<Real>& locator,
                                           const Tiling<IndexOf<Real>>& tiling,
                                           const Visit& visit) {
  auto next = tiling.first();
#pragma unroll 1
  for (int round = 1; round <= tiling.rounds; ++round) {
    const auto spot = next;
    tiling.advance(next);
    if (round < tiling.rounds && tiling.holds(next)) locator.template prefetch_point<K::kDims>(next);
    const bool live = tiling.holds(spot);
    visit(spot, live, locator.template locate<K>(spot, live));
  }
}

// Reads the taps of one channel. With kInner, those of a row share one address.
template <bool kInner, class Real, class K, class T>
__device__ __forceinline__ Real read_tap(const Stencil<Real, K>& stencil,
                                         typename Stencil<Real, K>::Tap tap, const Image& input,
                                         Cursor<T> plane, bool wanted) {
  if constexpr (kInner) {
    return (plane + stencil.offset({0, tap.y, tap.z}, input.stride) + tap.x).template read<Real>(wanted);
  } else {
    return (plane + stencil.offset(tap, input.stride)).template read<Real>(wanted && stencil.inside(tap));
  }
}

// Calls action(kInner), a std::bool_constant, for read_tap.
template <class T, class Real, class K, class Action>
__device__ __forceinline__ void with_access(const Stencil<Real, K>& stencil, const Image& input,
                                            const Action& action) {
  if constexpr (sizeof(Real) == 4 && !std::is_same_v<T, Any>) {
    if (stencil.inner && input.stride[0] == 1) return action(std::true_type{});
  }
  action(std::false_type{});
}

// The channels whose loads are in flight together: enough for sixteen taps.
template <class T, class K>
inline constexpr int kTogether = K::kDims == 2 && K::kSide <= 2 && !std::is_same_v<T, Any> ? 4 : 1;

}  // namespace pyops::cuda::grid
