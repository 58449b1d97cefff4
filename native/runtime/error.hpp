// Failures are exceptions inside a module, and plain values where they cross its boundary.
#pragma once

#include <cstdio>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

#include "pyops.h"

namespace pyops {

class Error : public std::runtime_error {
 public:
  Error(pyops_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  pyops_status status;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

// The message leaves out the operator's name: the C entry point puts it in front.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(pyops_status status, const Parts&... parts) {
  throw Error(status, text(parts...));
}

// Fails with PYOPS_ERROR_VALUE unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(PYOPS_ERROR_VALUE, parts...);
}

// Holds its message in place, so that running out of memory can be reported too.
struct Failure {
  pyops_status status = PYOPS_OK;
  char message[768];

  void set(pyops_status cause, const char* what) noexcept {
    status = cause;
    std::snprintf(message, sizeof message, "%s", what);
  }

  template <class Action>
  void capture(Action&& action) noexcept {
    try {
      action();
    } catch (const Error& error) {
      set(error.status, error.what());
    } catch (const std::bad_alloc&) {
      set(PYOPS_ERROR_MEMORY, "out of host memory");
    } catch (const std::exception& error) {
      set(PYOPS_ERROR_BACKEND, error.what());
    }
  }

  void rethrow() const {
    if (status != PYOPS_OK) throw Error(status, message);
  }
};

}  // namespace pyops
