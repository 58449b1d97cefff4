// For the direct kernels: a layer's numbers, and the samples of one tap.
#pragma once

#include "cuda/ops/deform_conv/direct_cell.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda::deform::direct {

struct Shape {
  explicit Shape(const DeformLayer& layer)
      : points(layer.points()),
        width(layer.size[0]),
        height(layer.size[1]),
        taps(layer.taps()),
        kernel_width(layer.window[0].kernel),
        kernel_height(layer.window[1].kernel),
        channels(layer.input.channels / layer.groups),
        filters(layer.filters / layer.groups),
        offset_channels(layer.input.channels / layer.offset_groups),
        offset_groups(layer.offset_groups),
        items(layer.input.batch * layer.points()) {}

  Divisor<int64_t> points, width, height, taps, kernel_width, kernel_height;
  Divisor<int64_t> channels, filters;  // of a group
  Divisor<int64_t> offset_channels;    // of an offset group
  Divisor<int64_t> offset_groups;
  int64_t items;  // points in the batch
};

// One tap of one point, in one offset group.
template <class T>
struct Tap {
  using Real = SumType<T>;

  __device__ __forceinline__ Tap(const DeformLayer& layer, const Shape& shape, int64_t image,
                                 int64_t point, int64_t offset_group, int64_t tap)
      : index((image * layer.offset_groups + offset_group) * shape.taps.value + tap),
        mask(mask_at<T>(layer, index * shape.points.value + point)),
        planes(layer.dims - 1) {
    const auto [row, x] = shape.width.divide(point);
    const auto [z, y] = shape.height.divide(row);
    const auto [tap_row, tap_x] = shape.kernel_width.divide(tap);
    const auto [tap_z, tap_y] = shape.kernel_height.divide(tap_row);
    const Window* window = layer.window;
    const int64_t points = shape.points.value;
    cell = locate<T>(
        layer, index * layer.dims * points + point, points,
        {window[0].position(x, tap_x), window[1].position(y, tap_y), window[2].position(z, tap_z)});
  }

  // The offset of the first corner in an image with these strides.
  __device__ __forceinline__ int64_t origin(const int64_t (&stride)[3]) const {
    return cell.first[0] * stride[0] + cell.first[1] * stride[1] + cell.first[2] * stride[2];
  }

  __device__ __forceinline__ bool inside(int plane, int corner) const {
    return cell.inside >> (4 * plane + corner) & 1;
  }

  // `first` points at the first corner in the channel to sample.
  __device__ __forceinline__ Slopes<Real> sample(const T* first, const int64_t (&stride)[3]) const {
    Slopes<Real> slopes;
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane, first += stride[2]) {
      Real corner[4];
      for (int c = 0; c < 4; ++c) {
        const T* pixel = first + (c & 1) * stride[0] + (c >> 1) * stride[1];
        corner[c] = widen(inside(plane, c) ? fetch(pixel) : T{});
      }
      slopes.add_plane(plane, corner, cell.weight[0], cell.weight[1], cell.plane_weight(plane));
    }
    return slopes;
  }

  int64_t index;  // among the taps of all images and offset groups
  Real mask;
  int planes;
  Cell<Real> cell;
};

template <class T>
__device__ __forceinline__ const T* element(const Image& image, int64_t n, int64_t channel,
                                            int64_t offset) {
  return image.as<T>() + n * image.batch_stride + channel * image.channel_stride + offset;
}

}  // namespace pyops::cuda::deform::direct
