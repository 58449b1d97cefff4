// The derivatives of warp along a direction, for requests in the form of warp/passes.hpp.
#pragma once

#include "cuda/runtime/device.hpp"
#include "ops/tangent.hpp"

namespace pyops::cuda::tangent {

void find_tangent(const Context&, const WarpTangent&);
void find_gradients(const Context&, const WarpSecond&);

}  // namespace pyops::cuda::tangent
