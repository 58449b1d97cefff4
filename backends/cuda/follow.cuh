// A short kernel that starts while the one before it still runs, which hides the time to launch it.
//
// Cards before sm_90 run the two one after the other.
#pragma once

#include "cuda/launch.cuh"

namespace pyops::cuda {

// Once every block has called this, a follower may start.
__device__ __forceinline__ void admit_follower() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A follower calls this before it touches memory. It returns when the kernel before has finished.
__device__ __forceinline__ void await_leader() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// As `launch`, for a grid along x without dynamic shared memory.
template <class... Parameters>
void launch_follower(const Context& context, void (*kernel)(Parameters...), const Grid& grid,
                     std::type_identity_t<Parameters>... arguments) {
  if (!device_of(context).hopper || grid.blocks > INT32_MAX) {
    return launch(context, kernel, grid, arguments...);
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .stream = stream_of(context),
                                  .attrs = &early,
                                  .numAttrs = 1};
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers),
        "launch a kernel");
}

}  // namespace pyops::cuda
