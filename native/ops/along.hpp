// A pass of grid_sample or warp with one more argument, the direction of ops/tangent.hpp.
#pragma once

#include "ops/tangent.hpp"
#include "runtime/pass.hpp"

namespace pyops {

template <class Base>
struct Along : Base {
  Tensor& direction = this->argument("direction");

  // The grid or the matrix.
  virtual const Tensor& points() const = 0;

  void check() override {
    Base::check();
    this->input.expect_floating();
    points().expect_floating();
    direction.expect_shape(points().shape);
    direction.expect_floating();
  }
};

}  // namespace pyops
