#include "replacement.hpp"

#include <cstdio>
#include <cstring>
#include <string>

// PyTorch's bindings turn an exception of this class into a Python one of the type that it names.
// The class is not part of the stable ABI. Exceptions are matched by name, so a release without it
// would raise a RuntimeError with the same message.
namespace torch {
struct PyTorchError : std::exception {
  virtual void* python_type() = 0;
};
}  // namespace torch

using namespace pyops;
using namespace pyops::bridge;

namespace {

struct StockError : torch::PyTorchError {
  void* python_type() override { return type; }
  const char* what() const noexcept override { return message.c_str(); }

  void* type = nullptr;
  std::string message;
};

thread_local StockError pending;

Replacement& find(const char* name) {
  for (Replacement* replacement : replacements()) {
    if (std::strcmp(replacement->name, name) == 0) return *replacement;
  }
  fail(PYOPS_ERROR_VALUE, "there is no kernel for ", name);
}

}  // namespace

void pyops::bridge::call_stock(const Replacement& replacement, Slot* stack,
                               std::uint64_t result_count) {
  check(pytorch->call(replacement.stock, "", stack, kAbiVersion), "call its own kernel");
  if (!pending.type) return;
  for (std::uint64_t i = 0; i < result_count; ++i) Boxed<View>::free(stack[i]);
  throw std::exchange(pending, {});
}

pyops_status pyops_torch_take_over(const char* name, const char* dispatch_key, const char* stock,
                                   void** registration) {
  return attempt([&] {
    Replacement& replacement = find(name);
    std::snprintf(replacement.stock, sizeof replacement.stock, "%s", stock);
    *registration = register_kernel(name, dispatch_key, replacement.kernel);
  });
}

void pyops_torch_give_back(void* registration) { pytorch->delete_library(registration); }

int64_t pyops_torch_take_count(const char* name) {
  int64_t count = 0;
  attempt([&] { count = find(name).served.exchange(0); });
  return count;
}

void pyops_torch_raise_later(void* type, const char* message) {
  pending.type = type;
  attempt([&] { pending.message = message; });
}
