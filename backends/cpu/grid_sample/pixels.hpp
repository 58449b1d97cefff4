// Moves runs of pixels between the caller's arrays and buffers that kernels can read in vectors.
#pragma once

#include "runtime/image.hpp"

namespace pyops::cpu::grid {

// Consecutive pixels or points of an array. One of the strides is 1.
struct Strip {
  Array array;
  int64_t channel_stride, pixel_stride;

  Strip from(int64_t offset) const {
    Strip rest = *this;
    rest.array.data = array.as<char>() + offset * size_of(array.dtype);
    return rest;
  }
};

// Starts at a channel and a pixel of one flat image.
inline Strip strip_of(const Image& image, int64_t batch, int64_t channel, int64_t pixel) {
  return Strip{image, image.channel_stride, image.stride[0]}.from(
      batch * image.batch_stride + channel * image.channel_stride + pixel * image.stride[0]);
}

// `count` pixels, channels-last and `pitch` elements apart. For a channels-first strip, the pitch
// is 1, 4 or a multiple of the vector width. Unless it is the last, a spare vector follows the
// pixels.
template <class Real>
struct Pixels {
  Real* data;
  int channels, pitch;
  int64_t count;
};

// Clears what lies between a pixel's channels and the next pixel.
template <class Real>
void read_pixels(const Strip& source, const Pixels<Real>& pixels);

template <class Real>
void write_pixels(const Pixels<Real>& pixels, const Strip& destination);

}  // namespace pyops::cpu::grid
