#include "runtime/pass.hpp"

#include <cassert>
#include <cstring>

namespace pyops {

Tensor& Pass::argument(const char* name, Need need) {
  assert(end_ < PYOPS_MAX_OPERANDS);
  needs_[end_] = need;
  arguments_[end_].name = name;
  return arguments_[end_++];
}

Tensor& Pass::upstream() {
  first_ = 0;
  arguments_[0].name = "grad_output";
  return arguments_[0];
}

Tensor& Pass::result(const char* name, const char* label, Need need) {
  assert(result_count_ < PYOPS_MAX_OPERANDS && std::strlen(label) < sizeof Result::label);
  Result& about = about_[result_count_] = {{name, need == Need::optional}};
  std::strcpy(about.label, label);
  return results_[result_count_++];
}

Tensor& Pass::gradient(const Tensor& argument, Layout layout) {
  Result& about = about_[result_count_];
  Tensor& tensor =
      result(argument.name, text("out['", argument.name, "']").c_str(), Need::optional);
  about.argument = &argument, about.layout = layout;
  return tensor;
}

void Pass::list_operands(pyops_pass_info& info) const {
  info.argument_count = end_ - first_;
  for (int i = first_; i < end_; ++i) {
    info.arguments[i - first_] = {arguments_[i].name, needs_[i] == Need::optional};
  }
  info.result_count = static_cast<int32_t>(result_count_);
  for (std::size_t i = 0; i < result_count_; ++i) info.results[i] = about_[i].operand;
}

void Pass::plan(const pyops_tensor* const* given) {
  require(given, "arguments must not be null");
  for (int i = first_; i < end_; ++i) {
    const auto parse = needs_[i] == Need::optional ? Tensor::optional : Tensor::required;
    arguments_[i] = parse(arguments_[i].name, given[i - first_]);
  }
  check();
  for (std::size_t i = 0; i < result_count_; ++i) {
    const Tensor* argument = about_[i].argument;
    if (!argument || !*argument) {
      layouts_[i] = argument ? *argument : results_[i];
    } else {
      const bool like = about_[i].layout == Layout::like_argument;
      layouts_[i] = Tensor::dense(argument->name, argument->dtype, argument->shape,
                                  like ? argument->order() : Order::channels_first);
    }
  }
}

void Pass::move_arguments(void* const* data) {
  require(data, "data must not be null");
  for (Tensor& argument : arguments()) {
    if (argument) argument.data = static_cast<char*>(*data);
    ++data;
  }
}

void Pass::run(const pyops_context* context, const pyops_tensor* const* given) {
  require(given, "results must not be null");
  for (std::size_t i = 0; i < result_count_; ++i) {
    const auto parse = about_[i].operand.optional ? Tensor::optional : Tensor::required;
    results_[i] = parse(about_[i].label, given[i]);
    results_[i].expect_like(layouts_[i]);
  }
  Call call(context, arguments(), results(), use());
  if (std::ranges::any_of(results(), &Tensor::present)) compute(call);
}

// grad_output is narrowed only to float32, and only if no wanted gradient is wider. In a half type
// it could overflow or vanish where the gradient itself would not.
DType Pass::backward_dtype(DType forward) const {
  const DType given = arguments_[0].dtype;
  if (given == forward || !is_floating(forward)) return forward;
  const auto is_double = [](const Tensor& tensor) { return tensor && tensor.dtype == DType::f64; };
  if (given == DType::f64 && std::ranges::any_of(results(), is_double)) return DType::f64;
  return sum_dtype(forward);
}

}  // namespace pyops
