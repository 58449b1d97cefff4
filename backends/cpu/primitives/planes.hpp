// The images of a pooling or unpooling request, as planes of pixels.
//
// Channels-first, each channel of each image is a plane. Channels-last, a plane is a whole image,
// with all the channels to a pixel. The same loops then serve both layouts.
#pragma once

#include <atomic>
#include <limits>

#include "cpu/primitives/range.hpp"
#include "runtime/image.hpp"

namespace pyops::cpu {

// A band of a large result is made in scratch memory and streamed from there, if it fits the L2
// cache.
inline constexpr int64_t kStagedBytes = 768 << 10;

struct Planes {
  int64_t count, per_image, channels;

  // Of a request's large and small images. One of a single pixel does not show its layout.
  Planes(const Image& a, const Image& b) {
    const bool channels_last = a.channels_last() || b.channels_last();
    channels = channels_last ? a.channels : 1;
    per_image = channels_last ? 1 : a.channels;
    count = a.batch * per_image;
  }

  PYOPS_INLINE int64_t offset(const Image& image, int64_t plane) const {
    return plane / per_image * image.batch_stride + plane % per_image * image.channel_stride;
  }
  template <class T>
  PYOPS_INLINE T* start(const Image& image, int64_t plane) const {
    return image.as<T>() + offset(image, plane);
  }

  // From one pixel of a flat image to the next.
  PYOPS_INLINE int64_t pitch(const Image& image) const {
    return channels == 1 || image.pixels() == 1 ? channels : image.stride[0];
  }

  // From one plane to the next, if they are evenly spaced.
  int64_t spacing(const Image& image) const { return offset(image, 1); }
  bool are_evenly_spaced(const Image& image) const {
    return image.batch == 1 || image.batch_stride == per_image * spacing(image);
  }
  bool are_gapless(const Image& image) const {
    return pitch(image) == channels && are_evenly_spaced(image) &&
           (count == 1 || spacing(image) == image.pixels() * channels);
  }
};

// The outermost axis that is longer than 1. A slab is the pixels with one position along it, which
// are consecutive.
inline int slab_axis(const Image& image) {
  return image.size[2] > 1 ? 2 : image.size[1] > 1 ? 1 : 0;
}

// Collects bad indices from all threads. It keeps the least, so the message is always the same.
class BadIndex {
 public:
  [[gnu::cold]] void report(int64_t index) {
    found_ = true;
    for (int64_t least = least_; index < least && !least_.compare_exchange_weak(least, index);) {
    }
  }

  explicit operator bool() const { return found_; }
  int64_t value() const { return least_; }

 private:
  std::atomic<bool> found_ = false;
  std::atomic<int64_t> least_ = std::numeric_limits<int64_t>::max();
};

}  // namespace pyops::cpu
