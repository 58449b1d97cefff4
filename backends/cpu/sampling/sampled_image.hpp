// The image that kernels read: the input, or a channels-last copy of a few of its images at a time.
#pragma once

#include "cpu/sampling/locator.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::sampling {

// A channels-last image, for a kernel that takes one point at a time.
template <class T>
struct PixelView {
  const T* image;
  int64_t last_safe_origin, ahead;
};

class SampledImage {
 public:
  SampledImage(const Context& context, const Sampler& sampler);

  const Image& image() const { return image_; }
  // The channels that are staged at a time.
  int chunk() const { return chunk_; }

  // Makes images available from `batch` on, and returns how many.
  int64_t load(int64_t batch);

  const char* bytes(int64_t batch) const {
    return image_.as<char>() + (batch - first_) * image_.batch_stride * size_of(image_.dtype);
  }
  template <class T>
  const T* data(int64_t batch) const {
    return reinterpret_cast<const T*>(bytes(batch));
  }

  // The largest origin whose pixels end within the image when they are read in units of `lanes`.
  int64_t last_safe_origin(const Footprint& footprint, int lanes) const;

  // Whether a tile with these origins can be read as quads (fetch.hpp).
  bool has_quads(const Footprint& footprint, Range origins) const;

  // From a block to the pixels that a smooth field reaches a few rows of points later. If the
  // origins are scattered there is no telling, and it is 0.
  int64_t lookahead(const Footprint& footprint, Range origins) const;

  template <class T, class Real>
  PixelView<T> pixels(const Footprint& footprint, const Located<Real>& tile) const {
    return {data<T>(tile.batch), last_safe_origin(footprint, kLanes<Real>),
            lookahead(footprint, tile.origins)};
  }

 private:
  const Image& input_;
  Image image_;
  Workspace<char> copy_;
  int64_t first_ = 0, round_;
  int chunk_;
};

}  // namespace pyops::cpu::sampling
