// What the passes that take a grid share: those of grid_sample and of splat.
#pragma once

#include "ops/grid_sample.hpp"
#include "ops/image_rules.hpp"
#include "runtime/pass.hpp"

namespace pyops {

inline constexpr pyops_choice kGridPaddings[] = {{"zeros", PYOPS_PADDING_ZEROS},
                                                 {"border", PYOPS_PADDING_BORDER},
                                                 {"reflection", PYOPS_PADDING_REFLECTION},
                                                 {"constant", PYOPS_PADDING_CONSTANT},
                                                 {"wrap", PYOPS_PADDING_WRAP}};
inline constexpr pyops_choice kGridCoords[] = {{"normalized", PYOPS_COORDS_NORMALIZED},
                                               {"pixel", PYOPS_COORDS_PIXEL},
                                               {"displacement", PYOPS_COORDS_DISPLACEMENT}};

struct GridPass : Pass {
  Tensor& input = argument("input");
  Tensor& grid = argument("grid");
  ImageRules rules;
  Tensor samples;  // describes the image that has a pixel for each point

  int dims() const { return input.rank() - 2; }
  int64_t batch() const { return samples.shape[0]; }

  // The first checks: of the option `coords`, which is kept, and of the input's rank.
  void check_input(int32_t coords);

  // `source` is the image as the kernels take it. With `take_planes`, a grid that has a plane for
  // each axis is passed on as it lies.
  GridSampler sampler(Call& call, const Image& source, bool take_planes = false) const;

  // Runs a GridSampleBackward or a GridSampleSecond. It writes the grid's gradient to `grad`,
  // unless that is absent.
  template <class Request>
  void run_backward(Call& call, Request request, const Tensor& grad) const;

 private:
  int32_t coords_;
};

}  // namespace pyops
