// What the samples and the coordinates' gradient share: both read the image at every point, and
// their points are independent. Threads take tiles of points, locate each once, and run over the
// channels.
#pragma once

#include <functional>

#include "cpu/sampling/locator.hpp"
#include "cpu/sampling/sampled_image.hpp"

namespace pyops::cpu::sampling {

// Values that a kernel with channels in its lanes holds at a time: they stay in the L1 cache.
inline constexpr int kStagedValues = 4096;

// Calls kernel(tile, scratch) for every tile, with `vectors` of scratch for each of its groups.
template <class Real>
void sweep(const Context& context, const Locator& locator, SampledImage& sampled, int vectors,
           const std::function<void(const Located<Real>&, Vec<Real>*)>& kernel);

}  // namespace pyops::cpu::sampling
