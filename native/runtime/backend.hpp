// The table through which libpyops calls a backend module. It is private, and may change freely.
//
// A request is a plain struct of checked arguments. A backend serves one by defining
// `void run(const Context&, const Request&)`, and reports a failure by throwing an Error.
#pragma once

#include <cstddef>

#include "ops/copy.hpp"
#include "runtime/cards.hpp"
#include "runtime/error.hpp"

namespace pyops {

// Fills in threads, instruction_set and devices. Fails with the reason if the backend cannot run.
struct Describe {
  pyops_backend_info* info;
};
// At least one byte, aligned for the device's widest access. Workspace is released within the call.
struct Allocate {
  std::size_t bytes;
  bool workspace;
  void** memory;
};
inline constexpr std::size_t kMaxAllocation = std::size_t{1} << 56;
struct Release {
  void* memory;
};
// The host memory is free for use on return.
struct Transfer {
  const void* source;
  void* destination;
  std::size_t bytes;
  bool to_device;
};
struct Synchronize {
  bool every_stream = false;
};
// Optional: gives back the memory that the backend keeps for later calls, on all of its devices.
struct Trim {};
// Optional: fails if the device lacks the type of one of the caller's tensors. It comes before any
// conversion. Values that are not `computed` with are only moved or compared.
struct Admit {
  const char* name;
  DType dtype;
  bool computed;
};
// Optional, and never fails: a call begins or ends.
struct Boundary {
  bool begins;
};

// The operators' requests are defined in ops/, where a change of one recompiles little.
struct Cross;
struct CrossBackward;
struct DeformAttention;
struct DeformAttentionBackward;
struct DeformConv;
struct DeformConvBackward;
struct GridSample;
struct GridSampleBackward;
struct GridSampleSecond;
struct GridSampleTangent;
struct MaxPool;
struct MaxPoolBackward;
struct MaxUnpool;
struct MaxUnpoolBackward;
struct Resize;
struct ResizeBackward;
struct SplineFilter;
struct Warp;
struct WarpBackward;
struct WarpSecond;
struct WarpTangent;

struct Backend;

struct Context {
  const Backend* backend;
  int device;
  void* stream;
  // The caller's source of workspace, if any. Kernels reach it through Workspace.
  void* (*allocate)(void*, std::size_t);
  void (*release)(void*, void*);
  void* allocator;
  // A guide to how much more workspace the call should hold at once, which Workspace counts down.
  // It decides how many images go at a time, and never which kernel runs. It may be negative.
  mutable int64_t spare_bytes;
};

template <class Request>
struct Entry {
  void (*serve)(const Context&, const Request&, Failure&) noexcept = nullptr;
};

template <class... Requests>
struct Table : Entry<Requests>... {
  // `Run` is a function object that forwards to a backend's overloads. Missing ones stay null.
  template <class Run>
  void bind() {
    (bind<Run, Requests>(), ...);
  }

 private:
  template <class Run, class Request>
  void bind() {
    if constexpr (std::is_invocable_v<Run, const Context&, const Request&>) {
      Entry<Request>::serve = [](const Context& context, const Request& request,
                                 Failure& failure) noexcept {
        failure.capture([&] { Run{}(context, request); });
      };
    }
  }
};

struct Backend : Table<Describe, Allocate, Release, Transfer, Synchronize, Trim, Admit, Boundary,
                       OpenCard, CloseCard, ReadCard, Copy, Sum, Clear, GridSample,
                       GridSampleBackward, DeformConv, DeformConvBackward, Resize, ResizeBackward,
                       MaxPool, MaxPoolBackward, MaxUnpool, MaxUnpoolBackward, Cross, CrossBackward,
                       DeformAttention, DeformAttentionBackward, Warp, WarpBackward, SplineFilter,
                       GridSampleTangent, GridSampleSecond, WarpTangent, WarpSecond> {};

// Has the context's backend serve a request.
template <class Request>
void submit(const Context& context, const Request& request) {
  const Entry<Request>& entry = *context.backend;
  if (!entry.serve) fail(PYOPS_ERROR_UNSUPPORTED, "this backend does not have the operator");
  Failure failure;
  entry.serve(context, request, failure);
  failure.rethrow();
}

// Raise this when a request changes, so that a stale module is refused.
inline constexpr int kBackendVersion = 8;

// The body of a module's pyops_backend().
template <class Run>
const Backend* export_backend(int version) {
  static const Backend backend = [] {
    Backend table;
    table.bind<Run>();
    return table;
  }();
  return version == kBackendVersion ? &backend : nullptr;
}

}  // namespace pyops

// A module's only export. Returns null unless it was built for `version`.
extern "C" __attribute__((visibility("default"))) const pyops::Backend* pyops_backend(int version);
