// The descriptor of a forward or backward pass. Every way into the library goes through one.
//
// A pass is a class whose members name its tensors, in the order in which callers give them:
//
//   struct Forward : Pass {
//     Tensor& input = argument("input");
//     Tensor& output = result();
//     pyops_example_options options{};
//
//     void read(NamedOptions&) override;  // fills in `options`
//     void check() override;              // checks everything, and describes `output`
//     void compute(Call&) override;       // brings the tensors into form, and submits a request
//   };
//
// check() runs once. compute() may run many times, with other data and other results.
#pragma once

#include <memory>
#include <span>

#include "runtime/call.hpp"
#include "runtime/options.hpp"

namespace pyops {

class Pass {
 public:
  Pass() = default;
  Pass(const Pass&) = delete;
  virtual ~Pass() = default;

  // Must ask for all its options before it refuses a combination of them.
  virtual void read(NamedOptions& named) = 0;

  // Writes the function's name in the manual, for messages.
  friend Text& operator<<(Text& text, const Pass& pass) {
    return text << pass.forward_name() << (pass.first_ == 0 ? "_backward" : "");
  }
  void list_operands(pyops_pass_info& info) const;

  void plan(const pyops_tensor* const* arguments);
  // What plan() found that the results must look like.
  std::span<const Tensor> layouts() const { return {layouts_, result_count_}; }

  void move_arguments(void* const* data);
  void run(const pyops_context* context, const pyops_tensor* const* results);

 protected:
  enum class Need { required, optional };
  // The layout of a gradient: channels-last if its argument is, or always contiguous.
  enum class Layout { like_argument, contiguous };

  Tensor& argument(const char* name, Need need = Need::required);
  // grad_output, which makes the pass a backward one, and comes before all other arguments.
  Tensor& upstream();
  // `label` is its name in messages.
  Tensor& result(const char* name = "output", const char* label = "out",
                 Need need = Need::required);
  // An optional result with the shape and dtype of an argument.
  Tensor& gradient(const Tensor& argument, Layout layout);

  virtual const char* forward_name() const = 0;
  virtual void check() = 0;
  virtual Use use() const { return Use::moves; }
  // At least one result is wanted, though it may be empty.
  virtual void compute(Call& call) = 0;

  std::span<const Tensor> results() const { return {results_, result_count_}; }
  // The dtype in which a backward pass takes grad_output and the arguments that go with it, if the
  // forward pass works in `forward`.
  DType backward_dtype(DType forward) const;

 private:
  struct Result {
    pyops_operand operand;
    char label[32];
    const Tensor* argument;  // if it is a gradient
    Layout layout;
  };

  std::span<Tensor> arguments() { return {arguments_ + first_, arguments_ + end_}; }

  // Slot 0 is grad_output's.
  Tensor arguments_[PYOPS_MAX_OPERANDS];
  Need needs_[PYOPS_MAX_OPERANDS] = {};
  int first_ = 1, end_ = 1;

  Tensor results_[PYOPS_MAX_OPERANDS], layouts_[PYOPS_MAX_OPERANDS];
  Result about_[PYOPS_MAX_OPERANDS];
  std::size_t result_count_ = 0;
};

// The two passes of an operator. The second one's name ends in "_backward".
struct Operator {
  const char* name;
  std::unique_ptr<Pass> (*forward)();
  std::unique_ptr<Pass> (*backward)();
};

template <class Forward, class Backward>
constexpr Operator make_operator(const char* name) {
  return {name, []() -> std::unique_ptr<Pass> { return std::unique_ptr<Pass>(new Forward); },
          []() -> std::unique_ptr<Pass> { return std::unique_ptr<Pass>(new Backward); }};
}

// One that has no gradient.
template <class Forward>
constexpr Operator make_operator(const char* name) {
  return {name, []() -> std::unique_ptr<Pass> { return std::unique_ptr<Pass>(new Forward); }};
}

// ---- The bodies of an operator's own functions in pyops.h ----

using Descriptors = std::initializer_list<const pyops_tensor*>;

template <class P>
pyops_status query_layout(const decltype(P::options)* options, Descriptors arguments,
                          pyops_layout* output) {
  P pass;
  return guarded(pass, [&] {
    pass.options = sized("options", options);
    pass.plan(arguments.begin());
    pass.layouts()[0].describe(output);
  });
}

template <class P>
pyops_status run_once(const pyops_context* context, const decltype(P::options)* options,
                      Descriptors arguments, Descriptors results) {
  P pass;
  return guarded(pass, [&] {
    pass.options = sized("options", options);
    // In these functions it is the gradient that tells the shape of an input that is not passed.
    if constexpr (requires { pass.input_shape; }) {
      pass.input_shape = Tensor::required("out", *results.begin()).shape;
    }
    pass.plan(arguments.begin());
    pass.run(context, results.begin());
  });
}

}  // namespace pyops
