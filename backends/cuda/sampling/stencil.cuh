// A point's taps, and the way from them to a sample or its slopes.
#pragma once

#include "cuda/sampling/picture.cuh"

namespace pyops::cuda::sampling {

template <class Real, class K>
struct Stencil {
  using Index = IndexOf<Real>;
  using Offset = OffsetOf<Real>;
  static constexpr int kDims = K::kDims, kSide = K::kSide;

  Index index[kDims][kSide];  // negative outside
  Real weight[kDims][kSide], slope[kDims][kSide];
  Real background, background_slope[kDims];
  bool inner;  // for every live point of the warp, taps are inside and consecutive

  struct Tap {
    int x, y, z;  // its place in the stencil
  };

  // Calls visit(y, z) for each row of taps.
  template <int kUnrolledSlices = K::kUnrolledSlices, class Visit>
  static __device__ __forceinline__ void each_row(const Visit& visit) {
#pragma unroll kUnrolledSlices
    for (int z = 0; z < K::kSlices; ++z) {
#pragma unroll K::kUnrolledRows
      for (int y = 0; y < kSide; ++y) visit(y, z);
    }
  }

  // The value for slice z. Where slices are a loop, indexing by z would move the whole stencil out
  // of registers.
  template <class Value>
  static __device__ __forceinline__ Value of_slice(const Value (&values)[kDims][kSide], int z) {
    const auto& slices = values[kDims - 1];
    if (kSide != 4) return slices[z];
    Value value = slices[0];
#pragma unroll
    for (int k = 1; k < kSide; ++k) value = z == k ? slices[k] : value;
    return value;
  }

  __device__ __forceinline__ bool inside(Tap tap) const {
    return (index[0][tap.x] | index[1][tap.y] | (kDims == 3 ? of_slice(index, tap.z) : 0)) >= 0;
  }

  // Whether any tap is inside.
  __device__ __forceinline__ bool touches() const {
    bool touches = true;
    for (const auto& axis : index) {
      Index most = -1;
      for (const Index pixel : axis) most = max(most, pixel);
      touches &= most >= 0;
    }
    return touches;
  }

  // The stencil without its taps of weight 0. They must add nothing to a sample or to their pixel's
  // gradient, even if the other factor is not finite. Slopes do need them.
  __device__ __forceinline__ Stencil pruned() const {
    Stencil rest = *this;
    for (int a = 0; a < kDims; ++a) {
      for (int k = 0; k < kSide; ++k) rest.index[a][k] = weight[a][k] != 0 ? index[a][k] : -1;
    }
    rest.inner = false;
    return rest;
  }

  // The stencil with one tap for each pixel, where a padding has sent several to the same one.
  __device__ __forceinline__ Stencil merged() const {
    Stencil rest = *this;
    for (int a = 0; a < kDims; ++a) {
      for (int k = kSide - 1; k > 0; --k) {
        for (int other = 0; other < k; ++other) {
          if (rest.index[a][k] != rest.index[a][other]) continue;
          rest.weight[a][other] += rest.weight[a][k], rest.index[a][k] = -1;
        }
      }
    }
    return rest;
  }

  template <class Stride>
  __device__ __forceinline__ Offset offset(Tap tap, const Stride (&stride)[3]) const {
    const Offset slice = kDims == 3 ? of_slice(index, tap.z) * Offset(stride[2]) : 0;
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
    return kDims == 3 ? weight[1][y] * of_slice(weight, z) : weight[1][y];
  }

  // Calls visit(Tap, weight) for each tap inside whose weight is not 0.
  template <class Visit>
  __device__ __forceinline__ void each_tap(const Visit& visit) const {
    each_row([&](int y, int z) {
#pragma unroll
      for (int x = 0; x < kSide; ++x) {
        const Real tap_weight = weight[0][x] * row_weight(y, z);
        if (inside({x, y, z}) && tap_weight != 0) visit(Tap{x, y, z}, tap_weight);
      }
    });
  }

  // value(Tap) is 0 for a tap outside, here and below. Inner taps take so few instructions that
  // all are unrolled.
  template <bool kInner = false, class Value>
  __device__ __forceinline__ Real sample(const Value& value) const {
    Real sum = background;
    each_row<kInner ? K::kSlices : K::kUnrolledSlices>([&](int y, int z) {
      Real row = weight[0][0] * value(Tap{0, y, z});
#pragma unroll
      for (int x = 1; x < kSide; ++x) row = fma(weight[0][x], value(Tap{x, y, z}), row);
      sum = fma(row_weight(y, z), row, sum);
    });
    return sum;
  }

  // Slopes are linear in the pixels, so value(Tap) may be a sum over channels of upstream times
  // pixel. `upstream` is then the sum of the former. Unless kHoles, a value that is not finite
  // turns slopes into NaN that do not depend on it.
  template <bool kHoles, class Value>
  __device__ __forceinline__ void add_slopes(Real upstream, const Value& value,
                                             Real (&sums)[kDims]) const {
    const auto add = [](Real& sum, Real factor, Real term) {
      if (!kHoles || factor != 0) sum = fma(factor, term, sum);
    };
    for (int a = 0; a < kDims; ++a) sums[a] = fma(upstream, background_slope[a], sums[a]);
    each_row([&](int y, int z) {
      Real level = 0, rise = 0;
#pragma unroll
      for (int x = 0; x < kSide; ++x) {
        const Real pixel = value(Tap{x, y, z});
        add(level, weight[0][x], pixel), add(rise, slope[0][x], pixel);
      }
      add(sums[0], row_weight(y, z), rise);
      add(sums[1], kDims == 3 ? slope[1][y] * of_slice(weight, z) : slope[1][y], level);
      if constexpr (kDims == 3) add(sums[2], weight[1][y] * of_slice(slope, z), level);
    });
  }

  // Another lane's stencil, for samples or for kSlopes. The compiler keeps shuffles whose results
  // are unused, so only the parts that are needed are fetched.
  template <bool kSlopes>
  __device__ __forceinline__ Stencil of_lane(int lane) const {
    const auto take = [&](auto own) { return __shfl_sync(kAllLanes, own, lane); };
    Stencil other;
    if constexpr (!kSlopes) other.background = take(background);
    for (int a = 0; a < kDims; ++a) {
      if constexpr (kSlopes) other.background_slope[a] = take(background_slope[a]);
      for (int k = 0; k < kSide; ++k) {
        other.index[a][k] = take(index[a][k]);
        other.weight[a][k] = take(weight[a][k]);
        const bool opposite = K::kMode == Mode::linear && k == 1;
        if constexpr (kSlopes)
          other.slope[a][k] = opposite ? -other.slope[a][0] : take(slope[a][k]);
      }
    }
    return other;
  }
};

// For with_access, in a kernel that only samples.
inline constexpr int kMostSampledTaps = 64;

// Calls action(stencil, kInner), with a std::bool_constant for Stencil::read.
//
// An inner stencil of up to kMostTaps taps is first tried with kInner, where the action may use
// plain products. But a hole in the image, a pixel that is not finite, gives NaN even under a
// weight of 0. So the action returns whether it got a NaN, and is then called again without kInner.
template <class T, int kMostTaps = 16, class Real, class K, class Action>
__device__ __forceinline__ void with_access(Stencil<Real, K> stencil, const Image& input,
                                            const Action& action) {
  if constexpr (sizeof(Real) == 4 && !std::is_same_v<T, Any> && K::kTaps <= kMostTaps &&
                K::kSide <= 4) {
    if (stencil.inner && int(input.stride[0]) == 1) {
      if (!action(stencil, std::true_type{})) return;
      // Worked out again, these take no registers in the meantime.
      for (int a = 0; a < K::kDims; ++a) {
        for (int k = 1; k < K::kSide; ++k) stencil.index[a][k] = stencil.index[a][0] + k;
        stencil.background_slope[a] = 0;
      }
    }
  }
  action(stencil, std::false_type{});
}

}  // namespace pyops::cuda::sampling
