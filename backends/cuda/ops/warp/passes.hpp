// The kernels of warp, among which dispatch.cu chooses.
//
// In a request that reaches them, `matrix` is f64 and takes pixels to pixels, whatever `normalized`
// says. `coordinate` is f32 only if 32-bit numbers count its points.
#pragma once

#include "cuda/runtime/device.hpp"
#include "ops/warp.hpp"

namespace pyops::cuda::warp {

void sample_frames(const Context&, const Warp&);    // for a request that has `frames`
void sample_linearly(const Context&, const Warp&);  // for `linear` with f32 coordinates
void sample_points(const Context&, const Warp&);    // for all others

// Each overwrites its gradient. The matrix's has the same bits on every run.
void find_input_gradient(const Context&, const WarpBackward&);
void find_matrix_gradient(const Context&, const WarpBackward&);

}  // namespace pyops::cuda::warp
