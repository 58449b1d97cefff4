// The derivatives of grid_sample and warp along a direction, as backends receive them.
//
// A `direction` has the shape of the grid or the matrix, and sets its points in motion. A Tangent
// request is for the rate at which the samples then change. A Second request is for the gradients
// of that, which are also the rates at which the ordinary gradients change. Every other derivative
// up to the second is an ordinary request with other arguments.
//
// The image is floating, and the mode is not `nearest`. Sums follow the rules of Point, with the
// rates of change in the place of weights and slopes. motion.hpp works those out.
#pragma once

#include "ops/grid_sample.hpp"
#include "ops/warp.hpp"

namespace pyops {

// (batch, points, dims), in the type of the input's sums.
struct GridDirection : Array {
  int64_t batch_stride;  // 0 if the batch shares it
};

struct GridSampleTangent : GridSample {
  GridDirection direction;
};

struct GridSampleSecond : GridSampleBackward {
  GridDirection direction;

  GridSampleSecond select(int64_t first, int64_t count) const {
    GridSampleSecond some{GridSampleBackward::select(first, count), direction};
    some.direction.data =
        direction.as<char>() + first * direction.batch_stride * size_of(direction.dtype);
    return some;
  }
};

// `direction` has the shape and the dtype of `matrix`, and `frames` is not set.
struct WarpTangent : Warp {
  Array direction;
};

struct WarpSecond : WarpBackward {
  Array direction;
};

}  // namespace pyops
