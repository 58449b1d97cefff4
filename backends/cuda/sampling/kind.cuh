// The kinds of interpolation for which kernels are compiled, and how such kernels are tuned.
//
// This folder holds what every operator that samples an image at points shares:
//
//   tiling.cuh    which points a thread takes
//   pairs.cuh     the same for points and channels, where channels are consecutive
//   sources.cuh   where their coordinates come from
//   locator.cuh   from coordinates to a stencil, by the rules of native/ops/sampling.hpp
//   stencil.cuh   from a stencil and picture.cuh's pixels to a sample, or to its slopes
//   slopes.cuh    from those and an upstream gradient to the coordinates' gradient
//   window.cuh    from a stencil and an upstream gradient to the image's gradient
//   tap_sums.cuh  the same for any stencil, tap by tap
//   density.hpp   how many taps a pixel gets, by which the host chooses among kernels
//
// "Warp" means 32 threads here. Points that move an image without tearing it are called smooth.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/runtime/launch.cuh"
#include "ops/sampling.hpp"

namespace pyops::cuda::sampling {

// Coordinates are Real, float or double. That sets the width of indices and of offsets too.
template <class Real>
using IndexOf = decltype(to_index(Real()));
// Offsets are unsigned, so that their sums may wrap on the way.
template <class Real>
using OffsetOf = std::make_unsigned_t<IndexOf<Real>>;

// An image's type, if the kernel learns it as it runs. Rare types share such a kernel.
struct Any {};

template <int kDimsOf, Mode kModeOf, bool kSplinesOf = (taps_of(kModeOf) > 2)>
struct Kind {
  static constexpr int kDims = kDimsOf;
  static constexpr Mode kMode = kModeOf;
  static constexpr bool kSplines = kSplinesOf;  // whether it serves B-splines too
  static constexpr int kSide = taps_of(kMode);
  static constexpr int kBefore = (kSide - 1) / 2;  // taps, left of the position's own pixel
  static constexpr int kSlices = kDims == 3 ? kSide : 1;
  static constexpr int kTaps = kSide * kSide * kSlices;
  // Unrolling 64 taps would cost more in registers and compile time than they gain.
  static constexpr int kUnrolledSlices = kTaps > 16 ? 1 : kSlices;
  static constexpr int kUnrolledRows = kSide > 4 ? 1 : kSide;
  // The pixels that a tile reads grow with its longest side, and faster in a volume.
  static constexpr int kTileWidth = kDims == 2 ? kWarp : kWarp / 2;
};

// Calls action(Kind{}) for `mode`, which is among kModes.
template <Mode... kModes, class Action>
void with_kind(int dims, Mode mode, const Action& action) {
  const auto choose = [&](auto flat, auto solid) {
    if (mode == flat.kMode) dims == 2 ? action(flat) : action(solid);
  };
  (choose(Kind<2, kModes>{}, Kind<3, kModes>{}), ...);
}

// Calls action(T{}, Real{}) with the types of the kernel for a floating image, or for any image if
// coordinates are double. Rare combinations share a kernel, which spares compile time.
template <class K, class Action>
void with_floating_kernel(DType image, DType coordinate, const Action& action) {
  if (coordinate == DType::f64) {
    action(Any{}, double{});
  } else if constexpr (K::kTaps > 16) {
    image == DType::f32 ? action(float{}, float{}) : action(Any{}, float{});
  } else {
    with_type<float, Half, BFloat16>(image, [&](auto type) { action(type, float{}); });
  }
}

// ---- Kernels in which each thread takes whole points ----

inline constexpr int kPointThreads = 256;
inline constexpr int kMostResidentBlocks = kResidentThreads / kPointThreads;

// The channels whose loads are in flight together. Four taps alone would leave memory idle.
template <class T, class Real, class K>
inline constexpr int kTogether =
    K::kTaps <= 4 && sizeof(Real) == 4 && !std::is_same_v<T, Any> ? 3 : 1;

// What a kernel computes: samples, slopes, or the image's gradient through a Window or by tiles.
enum class Work { samples, slopes, window, tiles };

// The blocks that must fit a multiprocessor, which sets a kernel's registers. The compiler would
// use more, and leave too few warps to hide memory.
template <class Real, class K>
constexpr int resident_blocks(Work work) {
  // clang-format off
  constexpr int kBlocks[6][2][4] = {
      // for each Work, with float coordinates and with double ones
      {{8, 8, 6, 5}, {2, 2, 2, 2}},  // 1 tap
      {{5, 5, 4, 5}, {3, 3, 2, 2}},  // 4 taps
      {{5, 4, 4, 4}, {2, 2, 2, 1}},  // 8
      {{4, 3, 3, 4}, {2, 2, 2, 2}},  // 16
      {{3, 2, 2, 2}, {2, 2, 2, 2}},  // 64
      {{2, 2, 2, 2}, {2, 2, 2, 2}},  // 36 or 216
  };
  // clang-format on
  constexpr int kRow = K::kMode == Mode::quintic
                           ? 5
                           : (K::kTaps > 1) + (K::kTaps > 4) + (K::kTaps > 8) + (K::kTaps > 16);
  return std::min(kBlocks[kRow][sizeof(Real) == 8][int(work)], int{kMostResidentBlocks});
}

// Calls visit(count) for groups of kCount channels, and then for each that is left over. `count` is
// a std::integral_constant.
template <int kCount, class Index, class Visit>
__device__ __forceinline__ void each_group(Index channels, const Visit& visit) {
#pragma unroll 1
  for (; channels >= kCount; channels -= kCount) visit(std::integral_constant<int, kCount>{});
  if constexpr (kCount > 1) each_group<1>(channels, visit);
}

}  // namespace pyops::cuda::sampling
