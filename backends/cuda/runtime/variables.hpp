// The PYOPS_CUDA_* variables, which make the card at hand behave as a lesser one, or stand in for
// it.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

namespace pyops::cuda {

struct Variables {
  bool generic_path;                // PYOPS_CUDA_PATH
  bool pool;                        // PYOPS_CUDA_POOL
  std::optional<int> shared_bytes;  // PYOPS_CUDA_SHARED_KB
  // PYOPS_CUDA_DRY_RUN. Calls are planned for this card and their launches checked against it, but
  // CUDA is never started: nothing runs, and device memory is only addresses.
  std::optional<cudaDeviceProp> dry_run;
};

// They are read once. A bad value fails every call.
const Variables& variables();

}  // namespace pyops::cuda
