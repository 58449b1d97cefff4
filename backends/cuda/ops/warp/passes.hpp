// The kernels of warp, among which dispatch.cu chooses.
//
// In a request that reaches them, `matrix` is f64 and takes pixels to pixels, whatever `normalized`
// says. `coordinate` is f32 only if 32-bit numbers count its points.
#pragma once

#include "cuda/runtime/device.hpp"
#include "ops/warp.hpp"

namespace pyops::cuda::warp {

// A thread for each point. Any layout and type.
void sample_points(const Context&, const Warp&);
// For a request that has `frames`.
void sample_frames(const Context&, const Warp&);

// Each overwrites its gradient. The matrix's has the same bits on every run.
void find_input_gradient(const Context&, const WarpBackward&);
void find_matrix_gradient(const Context&, const WarpBackward&);

}  // namespace pyops::cuda::warp
