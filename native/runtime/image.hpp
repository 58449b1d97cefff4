// The checked views that kernels receive.
#pragma once

#include "runtime/dtype.hpp"

namespace pyops {

// Contiguous values whose shape the operator's arguments imply. Null when absent or unwanted.
struct Array {
  void* data = nullptr;
  DType dtype = DType::f32;

  template <class T>
  PYOPS_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  PYOPS_INLINE explicit operator bool() const { return data != nullptr; }
};

// A batch of 2-D or 3-D images. Spatial axes are in the order x, y, z, and a 2-D image has one z.
// No size is 0. `data` is aligned to its element only. Strides count elements. Each operator says
// which of these its images are:
//
//   any      strides are arbitrary, zero and negative included.
//   linear   either stride[0] == 1, or channels_last() holds. Other strides are arbitrary.
//   flat     linear, and pixel p of a plane, in row-major order, is at p * stride[0].
//   dense    flat and without gaps: exactly (N,C,D,H,W), or (N,D,H,W,C) if channels_last().
//
// Results are always dense.
struct Image : Array {
  int64_t batch = 0, channels = 0, size[3] = {};
  int64_t batch_stride = 0, channel_stride = 0, stride[3] = {};

  PYOPS_INLINE int64_t pixels() const { return size[0] * size[1] * size[2]; }
  PYOPS_INLINE int64_t elements() const { return batch * channels * pixels(); }
  // An image that could count as either, with one channel or one pixel, is not channels-last.
  PYOPS_INLINE bool channels_last() const {
    return channel_stride == 1 && channels > 1 && pixels() > 1;
  }

  // `count` images of the batch, from `first` on.
  Image select(int64_t first, int64_t count) const {
    Image some = *this;
    if (data) some.data = as<char>() + first * batch_stride * size_of(dtype), some.batch = count;
    return some;
  }

  // The largest distance between two elements of one image of the batch.
  int64_t reach() const {
    const auto along = [](int64_t n, int64_t step) { return (n - 1) * (step < 0 ? -step : step); };
    return along(channels, channel_stride) + along(size[0], stride[0]) + along(size[1], stride[1]) +
           along(size[2], stride[2]);
  }
};

}  // namespace pyops
