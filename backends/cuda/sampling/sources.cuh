// Where the coordinates of points come from.
//
// A source is a kernel argument with
//
//   Real                        the type of its coordinates
//   load<T, K>(spot)            starts to read what a point needs, and does not wait for it
//   coordinates<T>(spot, data)  gives x, y and z from that
//
// where T is the image's type. The two steps let a kernel have the next point on its way.
#pragma once

#include <array>

#include "cuda/sampling/picture.cuh"
#include "cuda/sampling/tiling.cuh"

namespace pyops::cuda::sampling {

// An array (batch, points, dims) of positions or of displacements. Beside float coordinates, it has
// the image's type or is float.
template <class RealOf>
class GridSource {
 public:
  using Real = RealOf;

  // Coordinates stay bits, since converting them would wait for the load.
  using Bits = OffsetOf<Real>;
  template <int kDims>
  struct Loaded {
    Bits at[kDims];
  };

  // `batch_stride` counts points, and is 0 if all images share the grid. `plane_stride` is
  // GridSampler's.
  GridSource(const Array& grid, int64_t batch_stride, int64_t plane_stride)
      : grid_(grid), batch_stride_(batch_stride), plane_stride_(plane_stride) {}

  template <class T, class K>
  __device__ __forceinline__ Loaded<K::kDims> load(const Spot<Real>& spot) const {
    constexpr int kDims = K::kDims;
    Loaded<kDims> loaded{};
    const auto read = [&]<class G>(G) {
      const auto* points = reinterpret_cast<const std::array<G, kDims>*>(grid_.data);
      const G* source = shifted(points, spot.image * batch_stride_ + spot.point)->data();
      const bool planes = K::kSplines && plane_stride_ != 0;
      if (planes) source -= int64_t{spot.point} * (kDims - 1);
      for (int a = 0; a < kDims; ++a, source += planes ? plane_stride_ : 1) {
        if (spot.live) loaded.at[a] = fetch_once(source);
      }
    };
    if (is_double()) {
      read(Bits{});
    } else {
      is_half<T>() ? read(std::uint16_t{}) : read(unsigned{});
    }
    return loaded;
  }

  template <class T, int kDims>
  __device__ __forceinline__ Coordinates<Real, kDims> coordinates(
      const Spot<Real>&, const Loaded<kDims>& loaded) const {
    Coordinates<Real, kDims> coordinates;
    for (int a = 0; a < kDims; ++a) coordinates[a] = decode<T>(loaded.at[a]);
    return coordinates;
  }

 private:
  __device__ __forceinline__ bool is_double() const {
    return sizeof(Real) == 8 && grid_.dtype == DType::f64;
  }

  // Unless it is double.
  template <class T>
  __device__ __forceinline__ bool is_half() const {
    return (sizeof(Real) == 8 || kIsHalf<T> || std::is_same_v<T, Any>) && grid_.dtype != DType::f32;
  }

  template <class T>
  __device__ __forceinline__ Real decode(Bits bits) const {
    if (is_double()) return reinterpret<Real>(bits);
    if (!is_half<T>()) return __uint_as_float(bits);
    const bool brain =
        sizeof(Real) == 4 && kIsHalf<T> ? std::is_same_v<T, BFloat16> : grid_.dtype == DType::bf16;
    return brain ? widen(BFloat16{std::uint16_t(bits)}) : widen(Half{std::uint16_t(bits)});
  }

  Array grid_;
  OffsetOf<Real> batch_stride_;
  int64_t plane_stride_;
};

}  // namespace pyops::cuda::sampling
