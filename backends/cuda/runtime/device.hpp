// The cards: what they offer, how they fail, and which of them is current.
#pragma once

#include <cuda_runtime_api.h>

#include "runtime/backend.hpp"

namespace pyops::cuda {

// Fails unless `status` is success. `action` completes the words "could not".
void check(cudaError_t status, const char* action);

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

bool is_capturing(const Context& context);

// All that a plan may depend on.
struct Device {
  int id;
  int multiprocessors;
  int64_t resident_threads;  // that the whole card runs at once
  int shared_bytes;          // the most that one block can have: 64 KB or more
  int64_t l2_bytes;
  // Whether to take the paths that need sm_90a code, and all of that card's shared memory.
  bool hopper;
  cudaMemPool_t pool;  // or null
};

// The context's device, which must be current. Only the first call asks the driver.
const Device& device_of(const Context& context);

// Calls `visit` for each device that device_of has returned. This does not start CUDA.
void each_device_in_use(void (*visit)(const Device&));

// Makes a device current for its lifetime, and then restores the thread's previous context.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  bool switched_ = false;
  void* previous_ = nullptr;  // a CUcontext
};

// Whether the driver chose the sm_90a code for the current device, out of the targets in the build.
bool runs_hopper_code();
// The lowest compute capability in the build, such as 75.
int oldest_arch();

// The shape of a launch. A kernel that may need over 65,535 blocks along an axis uses x for it.
struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;  // dynamic; with the static part, up to Device::shared_bytes
  int64_t blocks_y = 1, blocks_z = 1;
  bool dependent = false;  // see dependent_launch.cuh
};

// Use `launch`, which checks the arguments' types.
void launch_untyped(const Context& context, const void* kernel, const Grid& grid, void** arguments);

}  // namespace pyops::cuda
