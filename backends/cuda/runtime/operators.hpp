// The requests that the CUDA backend serves. All but Describe and Trim run with their device
// current.
#pragma once

#include "runtime/backend.hpp"

namespace pyops::cuda {

void run(const Context&, const Describe&);
void run(const Context&, const Allocate&);
void run(const Context&, const Release&);
void run(const Context&, const Transfer&);
void run(const Context&, const Synchronize&);
void run(const Context&, const Trim&);
void run(const Context&, const Clear&);
void run(const Context&, const Copy&);
void run(const Context&, const Sum&);
void run(const Context&, const GridSample&);
void run(const Context&, const GridSampleBackward&);
void run(const Context&, const GridSampleTangent&);
void run(const Context&, const GridSampleSecond&);
void run(const Context&, const Warp&);
void run(const Context&, const WarpBackward&);
void run(const Context&, const WarpTangent&);
void run(const Context&, const WarpSecond&);
void run(const Context&, const DeformAttention&);
void run(const Context&, const DeformAttentionBackward&);
void run(const Context&, const DeformConv&);
void run(const Context&, const DeformConvBackward&);
void run(const Context&, const Resize&);
void run(const Context&, const ResizeBackward&);
void run(const Context&, const SplineFilter&);
void run(const Context&, const MaxPool&);
void run(const Context&, const MaxPoolBackward&);
void run(const Context&, const MaxUnpool&);
void run(const Context&, const MaxUnpoolBackward&);
void run(const Context&, const Cross&);
void run(const Context&, const CrossBackward&);

}  // namespace pyops::cuda
