// Makes a kernel for one of PyTorch's operators from a function that has the operator's arguments.
// The kernel counts what the function serves, and passes everything else to the stock kernel.
#pragma once

#include <atomic>
#include <type_traits>
#include <utility>

#include "run.hpp"
#include "stack.hpp"

namespace pyops::bridge {

// The results in the operator's order, or the reason why the call is left to the stock kernel.
struct Answer {
  Answer(Results results) : results(std::move(results)) {}
  Answer(const char* reason) : reason(reason) {}

  Results results;
  const char* reason = nullptr;
};

struct Replacement {
  const char* name;
  Kernel kernel;
  std::atomic<int64_t> served = 0;
  char stock[96] = "";
};

std::span<Replacement* const> replacements();

// Consumes the arguments, and leaves the results on the stack or throws the stock kernel's error.
void call_stock(const Replacement& replacement, Slot* stack, std::uint64_t result_count);

template <class... Parameters>
bool try_to_serve(Answer (*serve)(Parameters...), Slot* stack, std::uint64_t result_count) {
  return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
    Answer answer = Results();
    const pyops_status status = attempt(
        [&] { answer = serve(Boxed<std::remove_cvref_t<Parameters>>::read(stack[kAt])...); });
    if (answer.reason) last_failure() = {PYOPS_OK, text(answer.reason)};
    if (answer.reason || status != PYOPS_OK) return false;
    (Boxed<std::remove_cvref_t<Parameters>>::free(stack[kAt]), ...);
    for (std::uint64_t i = 0; i < result_count; ++i) {
      stack[i] = to_slot(std::move(answer.results[i]));
    }
    return true;
  }(std::index_sequence_for<Parameters...>());
}

// A kernel gets no state from the dispatcher, so each function has a variable of its own.
template <auto kServe>
Replacement* replace(const char* name) {
  static Replacement self{name, [](Slot* stack, std::uint64_t, std::uint64_t result_count) {
                            if (try_to_serve(kServe, stack, result_count)) {
                              self.served.fetch_add(1, std::memory_order_relaxed);
                            } else {
                              call_stock(self, stack, result_count);
                            }
                          }};
  return &self;
}

}  // namespace pyops::bridge
