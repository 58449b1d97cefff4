// The C functions that describe a backend and manage memory on its device.
#include "runtime/entry.hpp"
#include "runtime/loader.hpp"

using namespace pyops;

namespace {

template <class Request>
void send(const pyops_context* context, const Request& request) {
  submit(open_context(resolve(context)), request);
}

}  // namespace

pyops_status pyops_describe_backend(const pyops_context* given, pyops_backend_info* info) {
  return guarded("backend_info", [&] {
    sized("info", info) = {sizeof *info};
    const pyops_context context = resolve(given);
    try {
      submit(Context{&load_backend(context.backend, context.cpu_isa), context.device},
             Describe{info});
      info->available = 1;
    } catch (const Error& error) {
      if (error.status != PYOPS_ERROR_BACKEND) throw;
      std::snprintf(info->reason, sizeof info->reason, "%s", error.what());
    }
  });
}

pyops_status pyops_malloc(const pyops_context* context, size_t bytes, void** memory) {
  return guarded("malloc", [&] {
    require(memory, "memory must not be null");
    *memory = nullptr;
    const Context opened = open_context(resolve(context));
    if (bytes > kMaxAllocation) fail(PYOPS_ERROR_MEMORY, "could not allocate ", bytes, " bytes");
    if (bytes > 0) submit(opened, Allocate{bytes, false, memory});
  });
}

pyops_status pyops_free(const pyops_context* context, void* memory) {
  return guarded("free", [&] {
    if (memory) send(context, Release{memory});
  });
}

pyops_status pyops_synchronize(const pyops_context* context) {
  return guarded("synchronize", [&] { send(context, Synchronize{}); });
}
