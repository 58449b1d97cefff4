#include "abi.hpp"

#include <dlfcn.h>

#include <cstring>
#include <string>
#include <utility>

#include "tensors.hpp"

namespace pyops::bridge {

const Abi* pytorch = nullptr;

Abi::Symbol Abi::find(const char* name) const { return {dlsym(library_, name)}; }

Abi::Symbol Abi::need(const char* name) const {
  const Symbol symbol = find(name);
  if (!symbol.address) fail(PYOPS_ERROR_BACKEND, "this build of PyTorch lacks ", name);
  return symbol;
}

Failure& last_failure() {
  thread_local Failure failure;
  return failure;
}

void* register_kernel(const char* name, const char* dispatch_key, Kernel kernel) {
  const std::string space(name, std::strcspn(name, ":"));
  void* library;
  check(pytorch->open_library(space.c_str(), dispatch_key, "pyops", 0, &library), "open a library");
  if (pytorch->add_kernel(library, name, kernel, kAbiVersion)) {
    pytorch->delete_library(library);
    fail(PYOPS_ERROR_BACKEND, "PyTorch could not register a kernel for ", name);
  }
  return library;
}

}  // namespace pyops::bridge

using namespace pyops;
using namespace pyops::bridge;

pyops_status pyops_torch_open(const char* path) {
  return attempt([&] {
    void* const library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) fail(PYOPS_ERROR_BACKEND, path, " is not loaded");
    pytorch = new Abi(library);
    learn_dtypes();
  });
}

pyops_status pyops_torch_take_failure(const char** message) {
  *message = last_failure().message.c_str();
  return std::exchange(last_failure().status, PYOPS_OK);
}
