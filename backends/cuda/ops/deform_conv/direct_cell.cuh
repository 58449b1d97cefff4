// For the direct kernels: where a tap of a point samples, and how that cell makes up the sample.
#pragma once

#include "cuda/ops/deform_conv/slopes.cuh"
#include "cuda/primitives/element.cuh"
#include "ops/deform_conv.hpp"

namespace pyops::cuda::deform::direct {

// The 2 x 2 (x 2) pixels around a position. Corner c is at first + (c & 1, c >> 1 & 1, c >> 2).
template <class Real>
struct Cell {
  int64_t first[3];
  Real weight[3][2] = {{}, {}, {1, 0}};  // of the sides; NaN if the position is undefined
  unsigned inside;                       // bit c says that corner c is a pixel

  __device__ __forceinline__ Real plane_weight(int plane) const {
    return plane ? weight[2][1] : weight[2][0];
  }
};

template <class T, class Coordinate>
__device__ __forceinline__ Cell<SumType<T>> locate_as(const DeformLayer& layer, int64_t first,
                                                      int64_t points, const int64_t (&origin)[3]) {
  const bool volume = layer.dims == 3;
  Coordinate offset[3];
  const auto read = [&](const auto* x) {
    offset[0] = widen(fetch(x));
    offset[1] = widen(fetch(x - points));
    offset[2] = volume ? widen(fetch(x - points - points)) : 0;
  };
  const int64_t last = first + (layer.dims - 1) * points;
  if (layer.offset.dtype == dtype_of<Coordinate>()) {
    read(layer.offset.as<Coordinate>() + last);
  } else {
    read(layer.offset.as<T>() + last);
  }

  Cell<SumType<T>> cell{.inside = volume ? 0xffu : 0x0fu};
  bool undefined = false;
  const auto along = [&](int a, unsigned lower_corners) {
    Taps<Mode::linear, Coordinate> taps;
    taps.locate(make_axis<Coordinate>(layer.input.size[a]), offset[a], Coordinate(origin[a]));
    cell.first[a] = taps.index[0];
    for (int side = 0; side < 2; ++side) cell.weight[a][side] = taps.weight[side];
    if (!taps.inside[0]) cell.inside &= ~lower_corners;
    if (!taps.inside[1]) cell.inside &= lower_corners;
    undefined |= taps.undefined;
  };
  along(0, 0x55);
  along(1, 0x33);
  if (volume) along(2, 0x0f);
  if (undefined) cell.weight[0][0] = cell.weight[1][0] = cell.weight[2][0] = NAN;
  return cell;
}

// `first` is the index in layer.offset of the tap's first component, for an image of type T.
template <class T>
__device__ __forceinline__ Cell<SumType<T>> locate(const DeformLayer& layer, int64_t first,
                                                   int64_t points, const int64_t (&origin)[3]) {
  if constexpr (!std::is_same_v<T, double>) {
    if (layer.coordinate == DType::f32) return locate_as<T, float>(layer, first, points, origin);
  }
  return locate_as<T, double>(layer, first, points, origin);
}

template <class T>
__device__ __forceinline__ SumType<T> mask_at(const DeformLayer& layer, int64_t index) {
  return layer.mask ? widen(fetch(layer.mask.as<T>() + index)) : 1;
}

// Where the gradients of the offsets and of the mask go. Either may be null.
struct TapGradients {
  Array offset, mask;

  __host__ __device__ explicit operator bool() const { return offset || mask; }

  // `tap` counts through the batch and the offset groups. `slopes.along` includes the mask.
  template <class T>
  __device__ __forceinline__ void store(int64_t tap, int64_t point, int64_t points, int dims,
                                        const Slopes<SumType<T>>& slopes) const {
    const auto store_offset = [&]<class To>(To* x) {
      x += (tap * dims + dims - 1) * points + point;
      x[0] = narrow<To>(slopes.along[0]);
      x[-points] = narrow<To>(slopes.along[1]);
      if (dims == 3) x[-2 * points] = narrow<To>(slopes.along[2]);
    };
    if (offset) {
      if (offset.dtype == dtype_of<T>()) {
        store_offset(offset.as<T>());
      } else if (offset.dtype == DType::f32) {
        store_offset(offset.as<float>());
      } else {
        store_offset(offset.as<double>());
      }
    }
    if (!mask) return;
    if (mask.dtype == dtype_of<T>()) {
      mask.as<T>()[tap * points + point] = narrow<T>(slopes.value);
    } else {
      mask.as<float>()[tap * points + point] = slopes.value;
    }
  }
};

}  // namespace pyops::cuda::deform::direct
