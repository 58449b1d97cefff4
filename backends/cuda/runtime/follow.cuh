// A kernel that starts while the one before it still runs, which hides the time to launch it.
//
// Cards before sm_90 run the two one after the other.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace pyops::cuda {

// Once every block has called this, a follower may start.
__device__ __forceinline__ void admit_follower() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the kernel before has finished. Every thread of a follower calls this, and before it
// touches memory, unless it knows what that kernel does.
__device__ __forceinline__ void await_leader() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class... Parameters>
void launch_follower(const Context& context, void (*kernel)(Parameters...), Grid grid,
                     std::type_identity_t<Parameters>... arguments) {
  grid.follows = true;
  launch(context, kernel, grid, arguments...);
}

}  // namespace pyops::cuda
