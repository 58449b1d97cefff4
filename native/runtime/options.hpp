// Options by name, as pyops_plan_create receives them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/tensor.hpp"

namespace pyops {

// A pass asks for each of its options in turn. What it asked for is kept, so the same code both
// reads the options and describes them.
class NamedOptions {
 public:
  // A 64-bit integer is `value + remainder`.
  struct Number {
    double value;
    int64_t remainder;
  };

  explicit NamedOptions(std::span<const pyops_option> given = {});

  // These have a default: `otherwise`, 0, or the first choice.
  bool flag(const char* name, bool otherwise = false);
  Number number(const char* name);
  int32_t choice(const char* name, std::span<const pyops_choice> choices);
  void per_axis(const char* name, int dims, int64_t* values, int64_t otherwise);
  Dims integers(const char* name);
  std::vector<int64_t> list(const char* name);  // of any length

  // These may be missing.
  std::optional<bool> optional_flag(const char* name);
  std::optional<int64_t> optional_integer(const char* name);
  std::optional<int32_t> optional_choice(const char* name, std::span<const pyops_choice> choices);
  std::optional<Dims> optional_integers(const char* name);
  std::optional<std::vector<int64_t>> optional_list(const char* name);
  std::optional<std::vector<Number>> optional_numbers(const char* name);
  bool optional_per_axis(const char* name, int dims, int64_t* values);
  bool optional_per_axis(const char* name, int dims, double* values);

  // The length of an option that is given as a list.
  std::optional<int> length(const char* name) const;

  // The option "dims", which is 2 or 3. It defaults to the length of the list `per_axis`, or to 2.
  int dims(const char* per_axis);

  // Fails if an option was given that nothing has asked for.
  void expect_no_others() const;

  std::span<const pyops_parameter> parameters() const { return {asked_, asked_count_}; }

 private:
  const pyops_option* find(const char* name) const;
  const pyops_option* ask(const pyops_parameter& parameter);

  std::span<const pyops_option> given_;
  pyops_parameter asked_[PYOPS_MAX_PARAMETERS];
  std::size_t asked_count_ = 0;
};

}  // namespace pyops
