#include "runtime/entry.hpp"

#include <algorithm>
#include <cstdio>
#include <iterator>

#include "build_facts.h"
#include "runtime/loader.hpp"

namespace pyops {
namespace {

thread_local char last_error[Text::kCapacity + 64];

// In the order of PYOPS_BACKEND_CPU, _CUDA and _XPU.
constexpr int kDeviceTypes[] = {PYOPS_DEVICE_CPU, PYOPS_DEVICE_CUDA, PYOPS_DEVICE_XPU};

int backend_of(pyops_device device) {
  const auto known = std::ranges::find(kDeviceTypes, device.type);
  require(known != std::end(kDeviceTypes),
          "tensors must be on a cpu, cuda or xpu device, got type ", device.type);
  return PYOPS_BACKEND_CPU + static_cast<int>(known - kDeviceTypes);
}

}  // namespace

pyops_status report(const char* name, const Failure& failure) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s: %s", name, failure.message.c_str());
  return failure.status;
}

pyops_context resolve(const pyops_context* given, pyops_device home) {
  pyops_context context = given ? sized("context", given) : pyops_context{};
  if (context.backend == PYOPS_BACKEND_AUTO) {
    context.backend = backend_of(home);
    context.device = home.id;
  }
  const char* name = backend_name(context.backend);
  require(context.device >= 0, "the ", name, " device must not be negative, got ", context.device);
  require(!context.allocate == !context.release, "allocate and release must be given together");
  return context;
}

pyops_device device_of(const pyops_context& context) {
  return {kDeviceTypes[context.backend - PYOPS_BACKEND_CPU], context.device};
}

Context open_context(const pyops_context& context) {
  try {
    return {&load_backend(context.backend, context.cpu_isa),
            context.device,
            context.stream,
            context.allocate,
            context.release,
            context.allocator};
  } catch (const Error& error) {
    if (error.status != PYOPS_ERROR_BACKEND) throw;
    fail(error.status, "the ", backend_name(context.backend),
         " backend is unavailable: ", error.what());
  }
}

}  // namespace pyops

int32_t pyops_abi_version() { return PYOPS_ABI_VERSION; }
const char* pyops_version() { return PYOPS_VERSION; }
const char* pyops_last_error() { return pyops::last_error; }
