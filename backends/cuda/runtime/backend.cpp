// The module's entry point.
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/variables.hpp"

namespace pyops::cuda {

struct Run {
  // Selecting a card claims some of its memory, which a description must not do.
  void operator()(const Context& context, const Describe& request) const { run(context, request); }

  // For the same reason, Trim selects only the cards that are in use already.
  void operator()(const Context& context, const Trim& request) const { run(context, request); }

  // Once the process is exiting and CUDA has shut down, the memory is gone anyway.
  void operator()(const Context& context, const Release& request) const {
    int current;
    if (!variables().dry_run && cudaGetDevice(&current) == cudaErrorCudartUnloading) return;
    const DeviceGuard guard(context.device);
    run(context, request);
  }

  // The pointer's type keeps a request from being served by the overload for its base class.
  template <class Request>
    requires requires { static_cast<void (*)(const Context&, const Request&)>(run); }
  void operator()(const Context& context, const Request& request) const {
    const DeviceGuard guard(context.device);
    run(context, request);
  }
};

}  // namespace pyops::cuda

const pyops::Backend* pyops_backend(int version) {
  return pyops::export_backend<pyops::cuda::Run>(version);
}
