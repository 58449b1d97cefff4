// The three things that are done at located points. Each runs on a team of its own.
//
// The two gradients are separate passes: one belongs to the points, and the other to the pixels.
#pragma once

#include <functional>

#include "cpu/sampling/locator.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::sampling {

// Each image is floating, or an 8- or 16-bit integer, which is summed in float, rounded to even and
// saturated. The output is channels-last if the input is and there are several points.
void interpolate(const Context& context, const Sampler& sampler, const Image& output);

// The sampler's `fill` and `nan` as exact elements of the image's type, in the low bytes.
struct FillBits {
  uint64_t fill, nan;
};

// The same under `nearest`, for any type of at most 8 bytes.
void copy_nearest(const Context& context, const Sampler& sampler, const Image& output,
                  FillBits bits);

// For each tile of the call, the pixels at which its blocks start. scatter() may need them, and
// find_slopes() mostly has them for free.
struct Reaches {
  Reaches() = default;  // if there is no use for them
  Reaches(const Context& context, const Sampler& sampler)
      : tiles(context, sampler.input.batch * Tiling(sampler).per_image) {}

  Workspace<Range> tiles;
  bool found = false;
};

// Receives the gradient of a tile's coordinates as (points, dims), in the type of the sums. It is
// called on any thread of the team, and must not throw.
using SlopeSink = std::function<void(const Tile&, const Array& slopes)>;

// `upstream` is the gradient of the samples: flat, in either layout, with the input's dtype.
void find_slopes(const Context& context, const Sampler& sampler, const Image& upstream,
                 const SlopeSink& sink, Reaches& reaches);

// Overwrites the image's gradient, and does not read the image. A `result` with a batch of 1
// receives the sum over the call's batch.
void scatter(const Context& context, const Sampler& sampler, const Image& upstream,
             const Image& result, Reaches& reaches);

// The way that scatter() takes under `nearest` if channels are few.
bool suits_scatter_nearest(const Sampler& sampler);
void scatter_nearest(const Context& context, const Sampler& sampler, const Image& upstream,
                     const Image& result, Reaches& reaches);

// scatter() for images with few points, each of `taps` taps. `upstream` and `result` are batches of
// separate images, even if the sampler is a stack.
bool suits_scatter_in_place(const Image& upstream, const Image& result, int taps);
void scatter_in_place(const Context& context, const Sampler& sampler, const Image& upstream,
                      const Image& result);

}  // namespace pyops::cpu::sampling
