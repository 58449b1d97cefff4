// What every function of the C ABI does first and last.
#pragma once

#include <cstring>

#include "runtime/float_mode.hpp"
#include "runtime/session.hpp"

namespace pyops {

// Stores "name: message" for pyops_last_error().
pyops_status report(const char* name, const Failure& failure) noexcept;

// Runs the body of a C function, and turns whatever it throws into a status. `subject` is the name
// that the message begins with, or what Text writes as that name.
template <class Subject, class Body>
pyops_status guarded(const Subject& subject, Body&& body) noexcept {
  const DefaultFloatMode mode;
  Failure failure;
  failure.capture(body);
  return failure.status == PYOPS_OK ? PYOPS_OK : report(text(subject).c_str(), failure);
}

// The size that a caller's struct begins with. It may be that of an earlier release, which is a
// multiple of the struct's alignment and so ends between two fields.
template <class Struct>
std::uint32_t stated_size(const char* name, const Struct* pointer) {
  require(pointer, name, " must not be null");
  std::uint32_t size;  // Were it read as a member, the next one could be fetched in the same load.
  std::memcpy(&size, pointer, sizeof size);
  require(size > 0 && size <= sizeof(Struct) && size % alignof(Struct) == 0, name,
          "->size must be ", sizeof(Struct), " or an earlier size of the struct, got ", size);
  return size;
}

// A whole copy of a caller's struct, with zeros for the fields that it lacks.
template <class Struct>
Struct sized(const char* name, const Struct* pointer) {
  Struct whole{};
  std::memcpy(&whole, pointer, stated_size(name, pointer));
  whole.size = sizeof whole;
  return whole;
}

// Writes the fields that a caller's struct has.
template <class Struct>
void fill_sized(const char* name, Struct* pointer, Struct whole) {
  whole.size = stated_size(name, pointer);
  std::memcpy(pointer, &whole, whole.size);
}

// The caller's context with its defaults filled in. `home` is where the data lives, which decides
// for PYOPS_BACKEND_AUTO.
pyops_context resolve(const pyops_context* context, pyops_device home = {PYOPS_DEVICE_CPU, 0});

// The device of a resolved context.
pyops_device device_of(const pyops_context& context);

// Loads the backend of a resolved context.
Context open_context(const pyops_context& context);

}  // namespace pyops
