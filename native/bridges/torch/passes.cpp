// The one kernel behind all of pyops.torch's own operators. It knows no pass: a recipe names it.
#include <stdexcept>

#include "run.hpp"
#include "stack.hpp"

using namespace pyops;
using namespace pyops::bridge;

namespace {

using Argument = Boxed<std::optional<View>>;

void run_pass(Slot* stack, std::uint64_t slots, std::uint64_t result_count) {
  const auto& recipe = *reinterpret_cast<const pyops_torch_recipe*>(stack[0]);
  const std::span<const Slot> tensors(stack + 1, slots - 1);
  Results results;
  const pyops_status status = attempt([&] {
    View views[PYOPS_MAX_OPERANDS];
    Arguments arguments{};
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (const auto view = Argument::read(tensors[i])) arguments[i] = &(views[i] = *view);
    }
    results = run(recipe, arguments);
  });
  for (const Slot tensor : tensors) Argument::free(tensor);
  if (status != PYOPS_OK) throw std::runtime_error(last_failure().message.c_str());
  for (std::uint64_t i = 0; i < result_count; ++i) stack[i] = to_slot(std::move(results[i]));
}

}  // namespace

pyops_status pyops_torch_serve_pass(const char* name, const char* dispatch_key) {
  return attempt([&] { register_kernel(name, dispatch_key, run_pass); });
}
