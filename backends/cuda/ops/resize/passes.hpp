// The kernels of resize, among which dispatch.cpp chooses.
#pragma once

#include "cuda/runtime/device.hpp"
#include "ops/resize_table.hpp"

namespace pyops::cuda::resizing {

// Either pass, or one step of it. The images may differ in dtype, but sum in the same one.
struct Problem {
  Image source;  // linear
  Image target;  // dense
  ResizeTable table[3];
  int64_t lanes;  // The elements of a pixel, in both. Channels-last, a plane is a whole image.

  int64_t planes_per_image() const { return source.channels / lanes; }
  int64_t planes() const { return source.batch * planes_per_image(); }
};

void copy_nearest(const Context&, const Problem&);

// Returns false, with nothing queued, if the dtypes differ, a block cannot hold the sources of its
// targets, or their numbers pass 32 bits.
bool resize_in_tiles(const Context&, const Problem&);

// Takes any problem. Several threads share each sum along `long_axis`, if that pays.
void gather(const Context&, const Problem&, int long_axis);

// For floating images with two taps on every axis, these need no tables. The gradient returns
// false, with nothing queued, for images that it is not made for.
void resize_two_taps(const Context&, const Resize&);
bool resize_two_taps(const Context&, const ResizeBackward&);
// The same, for the images that those two pass on.
void resize_by_elements(const Context&, const Resize&);
bool resize_by_elements(const Context&, const ResizeBackward&);

}  // namespace pyops::cuda::resizing
