// Moves runs of pixels between the caller's arrays and buffers that kernels can read in vectors.
#pragma once

#include "cpu/primitives/stream.hpp"
#include "runtime/image.hpp"

namespace pyops::cpu::sampling {

// Consecutive pixels or points of an array. One of the strides is 1.
struct Strip {
  Array array;
  int64_t channel_stride, pixel_stride;
  bool streamed = false;  // when it is written

  Strip from(int64_t offset) const {
    Strip rest = *this;
    rest.array.data = array.as<char>() + offset * size_of(array.dtype);
    return rest;
  }
  Strip from(int64_t channel, int64_t pixel) const {
    return from(channel * channel_stride + pixel * pixel_stride);
  }
};

// Starts at a pixel of one flat image.
inline Strip strip_of(const Image& image, int64_t batch, int64_t pixel) {
  return Strip{image, image.channel_stride, image.stride[0], is_streamed(image)}.from(
      batch * image.batch_stride + pixel * image.stride[0]);
}

// The lanes of a pixel that has few channels.
inline constexpr int kQuad = 4;

// `count` pixels, channels-last and `pitch` elements apart. The pitch is 1, kQuad or a multiple of
// the vector width. A spare vector follows pixels that do not fill their last one.
template <class Real>
struct Pixels {
  Real* data;
  int channels, pitch;
  int64_t count;
};

// Clears what lies between a pixel's channels and the next pixel, and prefetches the next pixels.
// A strip whose sums are not Real must be contiguous.
template <class Real>
void read_pixels(const Strip& source, const Pixels<Real>& pixels);

template <class Real>
void write_pixels(const Pixels<Real>& pixels, const Strip& destination);

}  // namespace pyops::cpu::sampling
