// A request as the kernels see it: its levels, the order of its queries, and its points.
#pragma once

#include "cuda/ops/deform_attention/passes.hpp"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/attention_point.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda::attention {

template <class Real>
using IndexOf = typename AttentionPoint<Real>::Index;

inline constexpr int kTaps = AttentionPoint<float>::kTaps;

// Calls action(pointer) with the elements of an array that holds Reals or, beside floats, halves.
// This one branch spares every kernel an instance for each combination of types.
template <class Real, class Action>
__device__ __forceinline__ auto with_elements(const Array& array, const Action& action) {
  if constexpr (std::is_same_v<Real, float>) {
    if (array.dtype == DType::f16) return action(array.as<Half>());
    if (array.dtype == DType::bf16) return action(array.as<BFloat16>());
  }
  return action(array.as<Real>());
}

// Elements of such an array as they lie in memory. Nothing waits for them until they are widened.
template <class Real, int kCount>
class Fetched {
 public:
  __device__ __forceinline__ Fetched(const Array& array, int64_t index) {
    if (sizeof(Real) == 4 && is_half(array.dtype)) {
      bits_[0] = fetch(reinterpret_cast<const Halves*>(array.as<Half>() + index));
    } else {
      bits_ = reinterpret<Bits>(fetch_pack<kCount>(array.as<Real>() + index));
    }
  }

  __device__ __forceinline__ Pack<Real, kCount> widened(const Array& array) const {
    auto wide = reinterpret<Pack<Real, kCount>>(bits_);
    if constexpr (sizeof(Real) == 4) {
      const auto halves = widen(reinterpret<Pack<Half, kCount>>(Halves(bits_[0])));
      const auto bfloats = widen(reinterpret<Pack<BFloat16, kCount>>(Halves(bits_[0])));
      for (int i = 0; i < kCount; ++i) {
        wide[i] = select(array.dtype == DType::f16, halves[i], wide[i]);
        wide[i] = select(array.dtype == DType::bf16, bfloats[i], wide[i]);
      }
    }
    return wide;
  }

 private:
  using Halves = Word<sizeof(Half) * kCount>;
  using Bits = Pack<std::uint32_t, sizeof(Real) / 4 * kCount>;
  Bits bits_{};
};

// global + count * bytes. The compiler would multiply in 64 bits, in five instructions for one.
template <class T, class Index>
__device__ __forceinline__ T* stepped(T* global, Index count, Index bytes) {
  auto address = reinterpret_cast<std::uintptr_t>(global);
  if constexpr (sizeof(Index) == 4) {
    asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;"
        "  mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high;"
        "  mov.b64 %0, {low, high}; }"
        : "+l"(address)
        : "r"(count), "r"(bytes));
  } else {
    address += count * bytes;
  }
  return reinterpret_cast<T*>(address);
}

template <class Real>
struct alignas(16) Level {
  IndexOf<Real> width, height, first_pixel;
  IndexOf<Real> end_point;  // past its last one
};

// A point as the caller gave it.
template <class Real>
struct Given {
  Fetched<Real, 2> location;
  Fetched<Real, 1> weight;
};

template <class Real>
struct Layer {
  using Index = IndexOf<Real>;
  // Up to this many levels travel with the kernel's arguments.
  static constexpr int kNearLevels = 8;
  static constexpr int kStripLines = 8;

  __device__ __forceinline__ Level<Real> level(Index number) const {
    return far_levels ? far_levels[number] : near_levels[number];
  }

  // Where there is a query for each pixel, each tends to look around its own. Queries are then
  // taken in strips of lines, a column at a time, so that any run of visits is a compact patch
  // whose points share most of their pixels:
  //
  //   0 4 8 .
  //   1 5 9 .      The order of the visits to a strip's queries, if it had four lines.
  //   2 6 . .
  //   3 7 . .
  __device__ __forceinline__ Index query_at(Index visit) const {
    using Unsigned = std::make_unsigned_t<Index>;
    if (queries != pixels) return visit;
    Level<Real> own = level(0);
    for (Index l = 1; visit >= own.first_pixel + own.width * own.height; ++l) own = level(l);
    const Unsigned within = visit - own.first_pixel, width = own.width;
    const Unsigned top = within / kStripLines / width * kStripLines, rest = within - top * width;
    Unsigned lines = kStripLines, column = rest / kStripLines;
    if (top + lines > own.height) lines = own.height - top, column = rest / lines;
    return own.first_pixel + (top + rest - column * lines) * width + column;
  }

  __device__ __forceinline__ int64_t row_of(int64_t image, Index query, Index head) const {
    return (image * queries + query) * heads + head;
  }

  // `place` counts the points of all rows.
  __device__ __forceinline__ Given<Real> given(int64_t place) const {
    return {{locations, 2 * place}, {weights, place}};
  }

  __device__ __forceinline__ AttentionPoint<Real> locate(const Level<Real>& on,
                                                         const Given<Real>& point) const {
    const auto location = point.location.widened(locations);
    return {Real(on.width), Real(on.height), discrete, location[0], location[1]};
  }

  __device__ __forceinline__ Real weight(const Given<Real>& point) const {
    return point.weight.widened(weights)[0];
  }

  Level<Real> near_levels[kNearLevels];
  const Level<Real>* far_levels;  // all of them, if there are more
  Index queries, heads, channels, pixels, points;
  Array locations, weights;
  bool discrete;
};

// Owns the memory that a Layer may point to.
template <class Real>
class HeldLayer {
 public:
  HeldLayer(const Context& context, const Attention& request);

  Layer<Real> layer{};

 private:
  Workspace<Level<Real>> far_levels_;
};

}  // namespace pyops::cuda::attention
