// A moving point of grid_sample or of warp, and its taps.
//
// Only the linear mode has code of its own. The others, and doubles, share one stencil whose rank
// and side are learnt as the kernel runs, which keeps the kernels few.
#pragma once

#include <optional>

#include "cuda/sampling/picture.cuh"
#include "ops/motion.hpp"

namespace pyops::cuda::tangent {

using namespace sampling;

// Of a floating array.
template <class Real>
__device__ __forceinline__ Real read_element(const Array& array, int64_t offset) {
  Real value;
  switch_floating(array.dtype, [&]<class T>(T) { value = widen(fetch(array.as<T>() + offset)); });
  return value;
}

template <class Real>
__device__ __forceinline__ void write_element(const Array& array, int64_t offset, Real value) {
  switch_floating(array.dtype, [&]<class T>(T) { array.as<T>()[offset] = narrow<T>(value); });
}

// All points of a call: a kernel argument. Real is the type of coordinates and of sums.
template <class Real>
struct Field {
  // A grid and its direction, or matrices and theirs. A matrix is f64, and takes pixels to pixels.
  Array coordinates, direction;
  int64_t coordinate_stride, direction_stride;  // from one image to the next
  std::optional<Geometry<double>> geometry;     // of matrices
  Axis<Real> axis[3];
  int dims;
  Mode mode;
  Real fill;
  Divisor<int64_t> width, height;  // of the output

  template <class Sampler>
  explicit Field(const Sampler& call)
      : axis{call.template axis<Real>(0), call.template axis<Real>(1), call.template axis<Real>(2)},
        dims(call.dims),
        mode(call.mode),
        fill(Real(call.fill)),
        width(call.size[0]),
        height(call.size[1]) {}

  template <class Number>
  __device__ __forceinline__ void find_pixel(int64_t point, Number (&pixel)[3]) const {
    const auto [row, x] = width.divide(point);
    const auto [z, y] = height.divide(row);
    pixel[0] = x, pixel[1] = y, pixel[2] = z;
  }
};

// Where a matrix puts a point, as Geometry and Motion want to know it.
template <int kDims>
struct MatrixPoint {
  double pixel[3], position[kDims], inverse = 1;

  template <class Real>
  __device__ __forceinline__ MatrixPoint(const Field<Real>& field, int64_t image, int64_t point) {
    const double* matrix =
        field.coordinates.template as<double>() + image * field.coordinate_stride;
    field.find_pixel(point, pixel);
    for (int a = 0; a < kDims; ++a)
      position[a] = row_product<kDims>(matrix + a * (kDims + 1), pixel);
    if (!field.geometry->projective) return;
    const double divisor = row_product<kDims>(matrix + kDims * (kDims + 1), pixel);
    for (double& along : position) along = projected(along, divisor);
    inverse = divisor == 0 ? 0 : 1 / divisor;
  }

  template <class Real>
  __device__ __forceinline__ Motion<kDims, double> motion(const Field<Real>& field,
                                                          int64_t image) const {
    const Array& given = field.direction;
    double direction[(kDims + 1) * (kDims + 1)] = {};
#pragma unroll
    for (int e = 0; e < (kDims + 1) * (kDims + 1); ++e) {
      const int64_t at = image * field.direction_stride + e;
      if (e >= (kDims + field.geometry->projective) * (kDims + 1)) break;
      direction[e] = given.dtype == DType::f32 ? given.as<float>()[at] : given.as<double>()[at];
    }
    return {*field.geometry, direction, pixel, position, inverse};
  }
};

template <class Real>
struct Place {
  Real coordinate[3], origin[3], velocity[3];
};

template <int kDims, class Real>
__device__ __noinline__ Place<Real> place_by_matrix(const Field<Real>& field, int64_t image,
                                                    int64_t point) {
  const MatrixPoint<kDims> at(field, image, point);
  const auto motion = at.motion(field, image);
  Place<Real> place{};
  for (int a = 0; a < kDims; ++a) {
    const SplitPosition<Real, double> split(at.position[a]);
    place.coordinate[a] = split.rest, place.origin[a] = split.whole;
    place.velocity[a] = motion.velocity[a];
  }
  return place;
}

template <class Real>
__device__ __forceinline__ Place<Real> place_of(const Field<Real>& field, int dims, int64_t image,
                                                int64_t point) {
  if (field.geometry) {
    return dims == 2 ? place_by_matrix<2>(field, image, point)
                     : place_by_matrix<3>(field, image, point);
  }
  Place<Real> place{};
  if (field.axis[0].displaced) field.find_pixel(point, place.origin);
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    if (a == dims) break;
    const int64_t at = point * dims + a;
    place.coordinate[a] =
        read_element<Real>(field.coordinates, image * field.coordinate_stride + at);
    place.velocity[a] = read_element<Real>(field.direction, image * field.direction_stride + at);
  }
  return place;
}

// The total weight of an axis's taps that lie inside the image.
template <class Real>
struct Coverage {
  Factor<Real> inside;
  bool undefined;
};

template <class Real, int kRoom>
struct MovingTaps {
  IndexOf<Real> index[kRoom];  // negative outside
  Factor<Real> factor[kRoom];

  template <Mode kMode>
  __device__ __forceinline__ Coverage<Real> locate(const Axis<Real>& axis, const Place<Real>& place,
                                                   int a) {
    Taps<kMode, Real> taps;
    taps.locate(axis, place.coordinate[a], place.origin[a]);
    for (int k = 0; k < taps.kCount; ++k) {
      index[k] = taps.inside[k] ? taps.index[k] : -1;
      factor[k] = Factor<Real>::of_tap(taps, k, place.velocity[a]);
    }
    return {Factor<Real>::of_inside(taps, place.velocity[a]), taps.undefined};
  }
};

// Stands for any rank and any mode.
inline constexpr int kAnyKind = 0;

// kLinearDims is the rank of a linear stencil, or kAnyKind.
template <class Real, int kLinearDims>
class MovingPoint {
  static constexpr bool kKnown = kLinearDims != kAnyKind;
  static constexpr int kUnrolled = kKnown ? 2 : 1;
  using AxisTaps = MovingTaps<Real, taps_of(kKnown ? Mode::linear : Mode::quintic)>;

 public:
  __device__ __forceinline__ MovingPoint(const Field<Real>& field, int64_t image, int64_t point)
      : dims(kKnown ? kLinearDims : field.dims), side_(kKnown ? 2 : taps_of(field.mode)) {
    const Place<Real> place = place_of(field, dims, image, point);
    TapWeight<Real> inside;
    bool undefined = false;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      if (a == dims) break;
      Coverage<Real> taps;
      if constexpr (kKnown) {
        taps = axis_[a].template locate<Mode::linear>(field.axis[a], place, a);
      } else {
        taps = locate_any(field, place, a, axis_[a]);
      }
      inside = inside.times(a, taps.inside);
      undefined |= taps.undefined;
    }
    background = {.weight = {}};
    if (field.fill != 0) background = inside.background(field.fill);
    if (undefined) background = {{NAN, NAN}, {{NAN, NAN}, {NAN, NAN}, {NAN, NAN}}};
  }

  // Calls visit(weight, offset) for each tap inside. offset(image) gives its place in a plane.
  template <class Visit>
  __device__ __forceinline__ void each_tap(const Visit& visit) const {
#pragma unroll kUnrolled
    for (int k = 0; k < (dims == 3 ? side_ : 1); ++k) {
      const auto z = dims == 3 ? axis_[2].index[k] : 0;
      TapWeight<Real> slice;
      if (dims == 3) slice = slice.times(2, axis_[2].factor[k]);
#pragma unroll kUnrolled
      for (int j = 0; j < side_; ++j) {
        const auto y = axis_[1].index[j];
        const TapWeight<Real> row = slice.times(1, axis_[1].factor[j]);
#pragma unroll kUnrolled
        for (int i = 0; i < side_; ++i) {
          const auto x = axis_[0].index[i];
          if ((x | y | z) < 0) continue;
          visit(row.times(0, axis_[0].factor[i]), [&](const Image& image) {
            return x * image.stride[0] + y * image.stride[1] + z * image.stride[2];
          });
        }
      }
    }
  }

  const int dims;
  TapWeight<Real> background;

 private:
  // Compiled once, and not for each axis of each kernel.
  static __device__ __noinline__ Coverage<Real> locate_any(const Field<Real>& field,
                                                           const Place<Real>& place, int a,
                                                           AxisTaps& taps) {
    const Axis<Real>& axis = field.axis[a];
    if (field.mode == Mode::linear) return taps.template locate<Mode::linear>(axis, place, a);
    if (field.mode == Mode::cubic) return taps.template locate<Mode::cubic>(axis, place, a);
    return taps.template locate<Mode::quintic>(axis, place, a);
  }

  const int side_;
  AxisTaps axis_[3];
};

}  // namespace pyops::cuda::tangent
