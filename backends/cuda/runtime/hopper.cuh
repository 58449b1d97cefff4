// For the files that use instructions which only Hopper has. The others run the code that was
// written for Ampere on it.
#pragma once

#ifdef PYOPS_SHARES_AMPERE_PTX
#error "This file uses Hopper's instructions, so backends/cuda/meson.build must list it with those."
#endif

namespace pyops::cuda {

// True in the device code for sm_90a alone. What it guards may run only if Device::hopper.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHopperCode = true;
#else
inline constexpr bool kHopperCode = false;
#endif

}  // namespace pyops::cuda
