// Matrices as the source of coordinates for the shared sampling code.
//
// A thread's points form a column: they differ along the last axis alone. So it keeps the sum over
// the other axes, and loads nothing for a point.
#pragma once

#include "cuda/ops/warp/track.cuh"
#include "cuda/sampling/locator.cuh"

namespace pyops::cuda::warp {

using namespace sampling;

template <class Real>
struct MatrixLocator {
  Matrices matrices;
  Domain<Real> domain;
  bool as_scipy;

  explicit MatrixLocator(const Warper& call)
      : matrices(call),
        domain({call.axis<Real>(0), call.axis<Real>(1), call.axis<Real>(2)}, call.mode,
               Real(call.fill), Real(call.nan)),
        as_scipy(call.as_scipy) {}
};

template <class Real, class K>
struct Located {
  Stencil<Real, K> stencil;
  Real position[K::kDims];
  double divisor;
};

template <class Real, class K>
class Column {
  static constexpr int kDims = K::kDims, kLast = kDims - 1;
  // SciPy's order 0 has double coordinates, and with float ones its order 1 goes to linear.cu.
  static constexpr bool kMayBeScipy = K::kSplines || sizeof(Real) == 8;

 public:
  // Its first point is at `spot`. The tiling comes from tiling_of().
  __device__ __forceinline__ Column(const MatrixLocator<Real>& locator, const Spot<Real>& spot)
      : locator_(locator), matrix_(locator.matrices.of(spot.live ? spot.image : 0)) {
    const double pixel[3] = {spot.origin[0], spot.origin[1]};
    for (int a = 0; a < kDims; ++a) {
      double row[kDims + 1];
      for (int b = 0; b <= kDims; ++b) row[b] = fetch(matrix_ + a * (kDims + 1) + b);
      start_[a] = row_product<kDims, kLast>(row, pixel), step_[a] = row[kLast];
    }
  }

  // The whole warp calls these.
  __device__ __forceinline__ Located<Real, K> locate(Spot<Real> spot) const {
    const double pixel[3] = {spot.origin[0], spot.origin[1], kDims == 3 ? spot.origin[2] : 0};
    Located<Real, K> point;
    double at[kDims];
    for (int a = 0; a < kDims; ++a) at[a] = start_[a] + unfused_product(step_[a], pixel[kLast]);
    if (kMayBeScipy && locator_.as_scipy) {
      for (int a = 0; a < kDims; ++a)
        at[a] = scipy_row_product<kDims>(matrix_ + a * (kDims + 1), pixel);
    }
    point.divisor = 1;
    if (locator_.matrices.projective) {
      point.divisor = row_product<kDims>(matrix_ + kDims * (kDims + 1), pixel);
      for (double& position : at) position = Matrices::project(position, point.divisor);
    }
    Coordinates<Real, kDims> rests;
    bool near = true;
    for (int a = 0; a < kDims; ++a) {
      const double whole = rint(at[a]);
      spot.origin[a] = whole, rests[a] = at[a] - whole;
      near &= fabs(spot.origin[a]) < kFarPosition<Real>;
    }
    if (!near) {  // Clipping doubles takes many instructions, and seldom changes them.
      for (int a = 0; a < kDims; ++a) {
        const SplitPosition<Real, double> split(at[a]);
        spot.origin[a] = split.whole, rests[a] = split.rest;
      }
    }
    for (int a = 0; a < kDims; ++a) point.position[a] = spot.origin[a] + rests[a];
    point.stencil = locator_.domain.template locate_as<K, true>(spot, rests);
    return point;
  }

  // Calls visit(spot, located) for each of the thread's points.
  template <class Visit>
  __device__ __forceinline__ void each_point(const Tiling<Real>& tiling, Spot<Real> spot,
                                             const Visit& visit) const {
#pragma unroll 1
    for (int left = tiling.rounds; left > 0; --left, spot = tiling.template after<kDims>(spot)) {
      const auto located = locate(spot);
      if (spot.live) visit(spot, located);
    }
  }

 private:
  const MatrixLocator<Real>& locator_;
  const double* matrix_;
  double start_[kDims], step_[kDims];
};

inline Output output_of(const Warper& call) {
  return {call.input.batch, call.input.channels, {call.size[0], call.size[1], call.size[2]}};
}

// A thread takes up to `most_rounds` points, as long as the card stays full. Tiles are about
// square, since their points may lie at any angle.
template <class Real>
Tiling<Real> tiling_of(const Context& context, const Warper& call, int most_rounds,
                       int width = kWarp / 2, int threads = kPointThreads) {
  const int64_t waves = call.input.batch * call.points() / device_of(context).resident_threads;
  const int rounds = call.size[call.dims - 1] > 1 ? std::clamp<int64_t>(waves, 1, most_rounds) : 1;
  return {output_of(call), threads, width, rounds};
}

// A column holds more registers than the coordinates of a grid do.
template <class Real, class K>
inline constexpr int kResidentBlocks = std::min(resident_blocks<Real, K>(Work::slopes), 4);

// Kernels are compiled for float32 images, and for Any. That one locates a point once, and then
// calls action(T{}) to sample it: with the image's own type if that is common, and else with Any.
// More types are common in a kernel that only `kSamples`.
template <class T, class Real, class K, bool kSamples, class Action>
__device__ __forceinline__ void with_element(DType dtype, const Action& action) {
  if constexpr (std::is_same_v<T, Any> && sizeof(Real) == 8 &&
                (K::kMode == Mode::linear || (kSamples && K::kMode == Mode::cubic))) {
    if (dtype == DType::f64) return action(double{});
  } else if constexpr (std::is_same_v<T, Any> && sizeof(Real) == 4 && K::kTaps <= 16) {
    if (dtype == DType::f16) return action(Half{});
    if (dtype == DType::bf16) return action(BFloat16{});
  }
  action(T{});
}

// Calls action(T{}, Real{}, K{}) with the types of the kernel that interpolates for a request.
template <class Action>
void with_kernel(const Warper& call, const Action& action) {
  with_kind<Mode::linear, Mode::cubic, Mode::quintic>(call.dims, call.mode, [&](auto kind) {
    if (call.coordinate == DType::f64) return action(Any{}, double{}, kind);
    if (call.input.dtype == DType::f32) return action(float{}, float{}, kind);
    action(Any{}, float{}, kind);
  });
}

}  // namespace pyops::cuda::warp
