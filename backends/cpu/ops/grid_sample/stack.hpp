// A batch of 2-D images with few points each, as one stack (see Sampler), so that their points
// share tiles and vectors.
#pragma once

#include "ops/grid_sample.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {

class Stack {
 public:
  static bool suits(const GridSampler& request);

  Stack(const Context& context, const GridSampler& request);

  // The request's sampler, with a batch of 1.
  const GridSampler& sampler() const { return sampler_; }

  // The samples or their gradient, stacked and flat. Where the caller's layout is not that, these
  // go through a copy, and deliver() completes the output.
  Image output(const Image& output);
  void deliver(const Image& output) const;
  Image upstream(const Image& grad_output);

 private:
  const Context& context_;
  GridSampler sampler_;
  Workspace<char> grid_, samples_;
  Image packed_;  // not stacked
};

}  // namespace pyops::cpu
