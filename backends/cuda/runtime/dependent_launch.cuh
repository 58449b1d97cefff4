// Programmatic dependent launch: a kernel, the dependent, starts while the one before it on the
// stream, its primary, still runs. That hides the time to launch it.
//
// The read-only path is for memory that nothing writes while the kernel lives, and the compiler may
// move its loads above the wait. So a dependent reads with `load` and `load_pack`, never with
// `fetch` or through `const __restrict__`, whatever its primary may have written. If the primary is
// a dependent itself, that includes what the one before it wrote.
//
// Unless Device::hopper, the two run one after the other.
#pragma once

#include "cuda/runtime/hopper.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda {

// Once every block has called this, a dependent may start.
__device__ __forceinline__ void allow_dependent_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the primary has finished. Every thread of a dependent must call this, before it
// touches any memory that the primary may read or write.
__device__ __forceinline__ void wait_for_primary() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class... Parameters>
void launch_as_dependent(const Context& context, void (*kernel)(Parameters...), Grid grid,
                         std::type_identity_t<Parameters>... arguments) {
  grid.dependent = true;
  launch(context, kernel, grid, arguments...);
}

}  // namespace pyops::cuda
