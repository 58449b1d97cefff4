#include "runtime/error.hpp"

#include <new>

namespace pyops {

const char* Error::what() const noexcept { return message_.c_str(); }

void throw_error(pyops_status status, const Text& message) { throw Error(status, message); }

void Failure::record(const std::exception& error) noexcept {
  if (dynamic_cast<const std::bad_alloc*>(&error)) {
    status = PYOPS_ERROR_MEMORY;
    message = text("out of host memory");
    return;
  }
  const auto* known = dynamic_cast<const Error*>(&error);
  status = known ? known->status : PYOPS_ERROR_BACKEND;
  message = text(error.what());
}

}  // namespace pyops
