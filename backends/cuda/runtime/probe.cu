// Finds out which of the build's targets the driver loads, from a kernel that is never launched.
#include <algorithm>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/hopper.cuh"

namespace pyops::cuda {
namespace {

// The attributes of sm_90 and sm_90a code are alike, so the launch bound tells them apart.
constexpr int kHopperMark = 64, kGenericMark = 32;
__global__ void __launch_bounds__(kHopperCode ? kHopperMark : kGenericMark) probe() {}

}  // namespace

bool runs_hopper_code() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe), "load the kernels");
  return attributes.maxThreadsPerBlock == kHopperMark;
}

int oldest_arch() { return std::min({__CUDA_ARCH_LIST__}) / 10; }

}  // namespace pyops::cuda
