// What every function of the C ABI does first and last.
#pragma once

#include <cstring>

#include "runtime/float_mode.hpp"
#include "runtime/session.hpp"

namespace pyops {

// Stores "name: message" for pyops_last_error().
pyops_status report(const char* name, const Failure& failure) noexcept;

// Runs the body of a C function, and turns whatever it throws into a status.
template <class Body>
pyops_status guarded(const char* name, Body&& body) noexcept {
  const DefaultFloatMode mode;
  Failure failure;
  failure.capture(body);
  return failure.status == PYOPS_OK ? PYOPS_OK : report(name, failure);
}

// The first field of a struct that may be shorter than its type. Were it read as a member, the
// compiler could fetch the next one in the same load.
inline std::uint32_t stated_size(const void* pointer) {
  std::uint32_t size;
  std::memcpy(&size, pointer, sizeof size);
  return size;
}

// A struct that begins with its size. Once one grows, its earlier sizes must be accepted here too.
template <class Struct>
Struct& sized(const char* name, Struct* pointer) {
  require(pointer, name, " must not be null");
  const std::uint32_t size = stated_size(pointer);
  require(size == sizeof(Struct), name, "->size must be ", sizeof(Struct), ", got ", size);
  return *pointer;
}

// For options that have `dims`.
template <class Options>
const Options& spatial(const Options* options) {
  const int dims = sized("options", options).dims;
  require(dims == 2 || dims == 3, "dims must be 2 or 3, got ", dims);
  return *options;
}

// The name for messages, which is needed before the options are checked.
template <class Options>
const char* name_by_dims(const Options* options, const char* in_2d, const char* in_3d) {
  return options && stated_size(options) == sizeof(Options) && options->dims == 3 ? in_3d : in_2d;
}

// The caller's context with its defaults filled in. `home` is where the data lives, which decides
// for PYOPS_BACKEND_AUTO.
pyops_context resolve(const pyops_context* context, pyops_device home = {PYOPS_DEVICE_CPU, 0});

// The device of a resolved context.
pyops_device device_of(const pyops_context& context);

// Loads the backend of a resolved context.
Context open_context(const pyops_context& context);

}  // namespace pyops
