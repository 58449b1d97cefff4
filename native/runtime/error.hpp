// Failures are exceptions inside a module, and plain values where they cross its boundary.
#pragma once

#include <exception>

#include "pyops.h"
#include "runtime/text.hpp"

namespace pyops {

class Error : public std::exception {
 public:
  Error(pyops_status status, const Text& message) : status(status), message_(message) {}
  const char* what() const noexcept override;

  pyops_status status;

 private:
  Text message_;
};

[[noreturn]] void throw_error(pyops_status status, const Text& message);

// The message leaves out the operator's name: the C entry point puts it in front.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(pyops_status status, const Parts&... parts) {
  throw_error(status, text(parts...));
}

// Fails with PYOPS_ERROR_VALUE unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(PYOPS_ERROR_VALUE, parts...);
}

struct Failure {
  pyops_status status = PYOPS_OK;
  Text message;

  template <class Action>
  void capture(Action&& action) noexcept {
    try {
      action();
    } catch (const std::exception& error) {
      record(error);
    }
  }

  void rethrow() const {
    if (status != PYOPS_OK) throw_error(status, message);
  }

 private:
  void record(const std::exception& error) noexcept;
};

}  // namespace pyops
