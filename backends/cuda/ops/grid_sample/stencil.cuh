// A point's taps, and the way from them to a sample or its slopes.
#pragma once

#include "cuda/ops/grid_sample/elements.cuh"

namespace pyops::cuda::grid {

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
  // The pixels that a tile reads grow with its longest side, and faster in a volume.
  static constexpr int kTileWidth = kDims == 2 ? kWarp : kWarp / 2;
};

// Calls action(Kind{}) for the call's mode, which is among kModes.
template <Mode... kModes, class Action>
void with_kind(const GridSampler& call, const Action& action) {
  const auto choose = [&](auto flat, auto solid) {
    if (call.mode == flat.kMode) call.dims == 2 ? action(flat) : action(solid);
  };
  (choose(Kind<2, kModes>{}, Kind<3, kModes>{}), ...);
}

// Calls action(T{}, Real{}) with the types of the kernel for a floating image, or for any image if
// coordinates are double. Rare combinations share a kernel, which spares compile time.
template <class K, class Action>
void with_floating_kernel(const GridSampler& call, const Action& action) {
  const DType dtype = call.input.dtype;
  if (call.coordinate == DType::f64) {
    if constexpr (K::kMode == Mode::linear) {
      if (dtype == DType::f64) return action(double{}, double{});
    }
    action(Any{}, double{});
  } else if constexpr (K::kTaps > 16) {
    dtype == DType::f32 ? action(float{}, float{}) : action(Any{}, float{});
  } else {
    with_type<float, Half, BFloat16>(dtype, [&](auto type) { action(type, float{}); });
  }
}

template <class Real, class K>
struct Stencil {
  using Index = IndexOf<Real>;
  using Offset = std::make_unsigned_t<Index>;
  static constexpr int kDims = K::kDims, kSide = K::kSide;

  Index index[kDims][kSide];  // negative outside
  Real weight[kDims][kSide], slope[kDims][kSide];
  Real background, background_slope[kDims];
  bool inner;  // for every live point of the warp, taps are inside and consecutive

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
  __device__ __forceinline__ Offset offset(Tap tap, const Stride (&stride)[3]) const {
    const Offset slice = kDims == 3 ? index[kDims - 1][tap.z] * Offset(stride[2]) : 0;
    return index[0][tap.x] * Offset(stride[0]) + (index[1][tap.y] * Offset(stride[1]) + slice);
  }

  // The pixel at a tap of the plane that starts at `plane`. kInner needs `inner`, a live point and
  // consecutive pixels. The taps of a row then share one address.
  template <bool kInner, class T>
  __device__ __forceinline__ Real read(Tap tap, const Picture<T, Real>& picture, Offset plane,
                                       const int64_t (&stride)[3]) const {
    if constexpr (kInner) {
      const Offset corner = offset({}, stride), slice = kDims == 3 ? tap.z * Offset(stride[2]) : 0;
      return picture.read(plane + corner + (tap.y * Offset(stride[1]) + slice), tap.x);
    } else {
      return picture.read_if(inside(tap), plane + offset(tap, stride));
    }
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
        if constexpr (kSlopes)
          other.slope[a][k] = complement ? -other.slope[a][0] : take(slope[a][k]);
      }
    }
    return other;
  }
};

// Calls action(kInner), a std::bool_constant, for Stencil::read.
template <class T, class Real, class K, class Action>
__device__ __forceinline__ void with_access(const Stencil<Real, K>& stencil, const Image& input,
                                            const Action& action) {
  if constexpr (sizeof(Real) == 4 && !std::is_same_v<T, Any> && K::kTaps <= 16) {
    if (stencil.inner && int(input.stride[0]) == 1) return action(std::true_type{});
  }
  action(std::false_type{});
}

// The channels whose loads are in flight together. Four taps alone would leave memory idle.
template <class T, class Real, class K>
inline constexpr int kTogether =
    K::kTaps <= 4 && sizeof(Real) == 4 && !std::is_same_v<T, Any> ? 3 : 1;

// Of a block in which each thread takes whole points.
inline constexpr int kPointThreads = 256;
inline constexpr int kMostResidentBlocks = kResidentThreads / kPointThreads;

// The blocks that must fit, which sets a kernel's registers. The compiler would use more, and leave
// too few warps to hide memory.
template <class Real, class K>
constexpr int resident_blocks() {
  if (sizeof(Real) == 8 || K::kTaps > 16) return 2;
  return std::min(K::kTaps <= 8 ? 5 : 4, int{kMostResidentBlocks});
}

// The same for kernels that add to the input's gradient, which keep each tap's place as well.
template <class Real, class K>
constexpr int resident_sum_blocks() {
  return resident_blocks<Real, K>() - (K::kTaps == 8);
}

// Calls visit(count), a std::integral_constant, until `channels` are used up.
template <int kCount, class Index, class Visit>
__device__ __forceinline__ void each_group(Index channels, const Visit& visit) {
#pragma unroll 1
  for (; channels >= kCount; channels -= kCount) visit(std::integral_constant<int, kCount>{});
  if constexpr (kCount > 1) each_group<1>(channels, visit);
}

}  // namespace pyops::cuda::grid
