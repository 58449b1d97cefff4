// The tables of a call (ops/resize_table.hpp), worked out on the device and stored there.
#pragma once

#include "cuda/ops/resize/passes.hpp"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda::resizing {

// One axis. Its targets come in groups, which share a span of sources:
//
//   weights[(k * groups + group) * group_size + i]   of source k of the span, for target i
//
// So neighbouring groups read neighbouring weights. Those of sources that a target lacks are 0.
struct StoredTable {
  struct alignas(16) Sources {
    int64_t first, count;
  };

  Sources* sources;
  void* weights;
  int64_t groups;

  template <class Real, int kGroupSize = 1>
  __device__ __forceinline__ const Pack<Real, kGroupSize>* weights_of(int64_t group) const {
    return static_cast<const Pack<Real, kGroupSize>*>(weights) + group;
  }
};

// Queues the kernels that fill them in. The kernel that reads them is their dependent.
class StoredTables {
 public:
  // Groups have one target along x and z.
  StoredTables(const Context& context, const Problem& problem, int rows_per_group);

  StoredTable axis[3];

 private:
  Workspace<char> memory_;
};

}  // namespace pyops::cuda::resizing
