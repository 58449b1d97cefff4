// The C functions that describe, plan and run any pass by its name.
#include <string_view>

#include "ops/operators.hpp"
#include "runtime/arena.hpp"

using namespace pyops;

struct pyops_plan {
  std::unique_ptr<Pass> pass;
  Arena arena;
};

namespace {

std::unique_ptr<Pass> make_pass(const char* name) {
  require(name, "the pass's name must not be null");
  constexpr std::string_view kBackward = "_backward";
  std::string_view stem = name;
  const bool backward = stem.ends_with(kBackward);
  if (backward) stem.remove_suffix(kBackward.size());
  for (const Operator* known : kOperators) {
    const auto make = backward ? known->backward : known->forward;
    if (stem == known->name && make) return make();
  }
  fail(PYOPS_ERROR_VALUE, "there is no pass '", name, "'");
}

}  // namespace

pyops_status pyops_describe_pass(const char* name, pyops_pass_info* given) {
  return guarded("describe_pass", [&] {
    pyops_pass_info info{};
    const std::unique_ptr<Pass> pass = make_pass(name);
    pass->list_operands(info);
    NamedOptions none;
    Failure().capture([&] { pass->read(none); });  // It may refuse to have no options at all.
    info.parameter_count = static_cast<int32_t>(none.parameters().size());
    std::ranges::copy(none.parameters(), info.parameters);
    fill_sized("info", given, info);
  });
}

pyops_status pyops_plan_create(const char* name, const pyops_option* options, int32_t option_count,
                               const pyops_tensor* const* arguments, pyops_layout* layouts,
                               pyops_plan** plan) {
  std::unique_ptr<pyops_plan> made;
  const pyops_status found = guarded("plan_create", [&] {
    require(plan, "plan must not be null");
    *plan = nullptr;
    require(option_count == 0 || (option_count > 0 && options), "options must hold ", option_count);
    made.reset(new pyops_plan{make_pass(name)});
  });
  if (found != PYOPS_OK) return found;

  Pass& pass = *made->pass;
  return guarded(pass, [&] {
    NamedOptions named({options, static_cast<std::size_t>(option_count)});
    pass.read(named);
    named.expect_no_others();
    pass.plan(arguments);
    for (const Tensor& layout : pass.layouts()) {
      if (layouts) layout.describe(layouts++);
    }
    *plan = made.release();
  });
}

pyops_status pyops_plan_run(pyops_plan* plan, const pyops_context* given, void* const* data,
                            const pyops_tensor* const* results, void* workspace,
                            size_t workspace_bytes) {
  if (!plan) return guarded("plan_run", [] { fail(PYOPS_ERROR_VALUE, "plan must not be null"); });
  return guarded(*plan->pass, [&] {
    pyops_context context = given ? sized("context", given) : pyops_context{sizeof context};
    const bool allocates = context.allocate && context.release;
    require(allocates || !workspace, "a block of workspace needs allocate and release too");
    if (allocates) context = plan->arena.serve(context, workspace, workspace_bytes);
    plan->pass->move_arguments(data);
    plan->pass->run(&context, results);
  });
}

size_t pyops_plan_workspace(const pyops_plan* plan) { return plan ? plan->arena.peak() : 0; }

void pyops_plan_destroy(pyops_plan* plan) { delete plan; }
