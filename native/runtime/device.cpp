// The C functions that describe a backend, and manage its devices and their memory.
#include <cstdio>

#include "runtime/entry.hpp"
#include "runtime/loader.hpp"

using namespace pyops;

namespace {

template <class Request>
void send(const pyops_context* context, const Request& request) {
  submit(Session(open_context(resolve(context))), request);
}

template <class Request>
void send_to_card(int32_t device, const Request& request) {
  const pyops_context context{sizeof context, PYOPS_BACKEND_XPU, device};
  send(&context, request);
}

}  // namespace

pyops_status pyops_describe_backend(const pyops_context* given, pyops_backend_info* out) {
  return guarded("backend_info", [&] {
    pyops_backend_info info{};
    const pyops_context context = resolve(given);
    try {
      submit(Session({&load_backend(context.backend, context.cpu_isa), context.device}),
             Describe{&info});
      info.available = 1;
    } catch (const Error& error) {
      if (error.status != PYOPS_ERROR_BACKEND) throw;
      std::snprintf(info.reason, sizeof info.reason, "%s", error.what());
    }
    fill_sized("info", out, info);
  });
}

pyops_status pyops_malloc(const pyops_context* context, size_t bytes, void** memory) {
  return guarded("malloc", [&] {
    require(memory, "memory must not be null");
    *memory = nullptr;
    const Session opened(open_context(resolve(context)));
    if (bytes > kMaxAllocation) fail(PYOPS_ERROR_MEMORY, "could not allocate ", bytes, " bytes");
    if (bytes > 0) submit(opened, Allocate{bytes, false, memory});
  });
}

pyops_status pyops_free(const pyops_context* context, void* memory) {
  return guarded("free", [&] {
    if (memory) send(context, Release{memory});
  });
}

pyops_status pyops_release_memory() {
  return guarded("release_memory", [] {
    for (const Backend* backend : loaded_backends()) {
      if (backend && backend->Entry<Trim>::serve) submit(Session({backend}), Trim{});
    }
  });
}

pyops_status pyops_synchronize(const pyops_context* context) {
  return guarded("synchronize", [&] { send(context, Synchronize{}); });
}

pyops_status pyops_synchronize_device(const pyops_context* context) {
  return guarded("synchronize", [&] { send(context, Synchronize{.every_stream = true}); });
}

pyops_status pyops_xpu_open(const pyops_xpu_options* options, int32_t* device) {
  return guarded("xpu", [&] {
    require(device, "device must not be null");
    const pyops_xpu_options whole = sized("options", options);
    send_to_card(0, OpenCard{&whole, device});
  });
}

pyops_status pyops_xpu_close(int32_t device) {
  return guarded("xpu", [&] { send_to_card(device, CloseCard{}); });
}

pyops_status pyops_xpu_read(int32_t device, pyops_xpu_report* report, pyops_xpu_event* events,
                            int64_t capacity) {
  return guarded("xpu", [&] {
    require(capacity == 0 || (capacity > 0 && events), "events must have room for ", capacity);
    pyops_xpu_report whole = sized("report", report);
    send_to_card(device, ReadCard{&whole, events, capacity});
    fill_sized("report", report, whole);
  });
}
