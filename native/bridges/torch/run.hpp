// Runs any pass on PyTorch's tensors: on their device and the current stream, into new tensors.
#pragma once

#include <array>

#include "tensors.hpp"

namespace pyops::bridge {

// Both in the order of the pass. A missing argument, and a result that is not wanted, is null.
using Arguments = std::array<const pyops_tensor*, PYOPS_MAX_OPERANDS>;
using Results = std::array<Owned, PYOPS_MAX_OPERANDS>;

// Throws an Error if libpyops refuses the call or fails.
Results run(const pyops_torch_recipe& recipe, Arguments arguments);

// Whether the current stream of a tensor's device is being captured into a CUDA graph.
bool is_capturing(const View& tensor);

}  // namespace pyops::bridge
