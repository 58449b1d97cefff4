#include "runtime/options.hpp"

#include <cassert>
#include <cstring>

namespace pyops {
namespace {

// Most names differ in their first letter, and every new shape compares about a hundred of them.
bool same(const char* a, const char* b) { return *a == *b && std::strcmp(a, b) == 0; }

template <class T>
T element(const pyops_option& option, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(option.data) + index * sizeof value, sizeof value);
  return value;
}

int64_t integer_at(const pyops_option& option, int index) {
  require(option.type == PYOPS_INT || option.type == PYOPS_UINT, option.name,
          " must be given in integers");
  const int64_t value = element<int64_t>(option, index);
  require(option.type == PYOPS_INT || value >= 0, option.name, " must be below 2^63");
  return value;
}

double real_at(const pyops_option& option, int index) {
  require(option.type != PYOPS_WORD, option.name, " must be given in numbers");
  if (option.type == PYOPS_FLOAT) return element<double>(option, index);
  if (option.type == PYOPS_UINT) return static_cast<double>(element<uint64_t>(option, index));
  return static_cast<double>(element<int64_t>(option, index));
}

NamedOptions::Number number_at(const pyops_option& option, int index) {
  const double value = real_at(option, index);
  if (option.type == PYOPS_FLOAT) return {value, 0};
  const __int128 exact = option.type == PYOPS_UINT ? __int128{element<uint64_t>(option, index)}
                                                   : __int128{element<int64_t>(option, index)};
  return {value, static_cast<int64_t>(exact - static_cast<__int128>(value))};
}

const pyops_option& scalar(const pyops_option& option) {
  require(option.count == PYOPS_SCALAR, option.name, " must be one value, got a list");
  return option;
}

bool truth(const pyops_option& option) {
  const int64_t value = integer_at(scalar(option), 0);
  require(value == 0 || value == 1, option.name, " must be 0 or 1, got ", value);
  return value;
}

std::vector<int64_t> long_list(const pyops_option& option) {
  require(option.count != PYOPS_SCALAR, option.name, " must be a list of integers");
  std::vector<int64_t> list(option.count);
  for (int i = 0; i < option.count; ++i) list[i] = integer_at(option, i);
  return list;
}

Dims list_of_integers(const pyops_option& option) {
  require(option.count <= PYOPS_MAX_RANK, option.name, " must have at most ", int{PYOPS_MAX_RANK},
          " axes, got ", option.count);
  return {long_list(option).data(), option.count};
}

int32_t chosen(const pyops_option& option, std::span<const pyops_choice> choices) {
  require(scalar(option).type == PYOPS_WORD, option.name, " must be a word");
  const char* word = static_cast<const char*>(option.data);
  for (const pyops_choice& choice : choices) {
    if (same(choice.word, word)) return choice.value;
  }
  Text words;
  for (const pyops_choice& choice : choices) words << "'" << choice.word << "', ";
  fail(PYOPS_ERROR_VALUE, option.name, " must be one of ", words, "got '", word, "'");
}

template <class T>
bool spread(const pyops_option* option, int dims, T* values, T (*at)(const pyops_option&, int)) {
  if (!option) return false;
  const bool shared = option->count == PYOPS_SCALAR;
  require(shared || option->count == dims, option->name, " must be one number or ", dims,
          " of them, got a list of ", option->count);
  for (int axis = 0; axis < dims; ++axis) values[axis] = at(*option, shared ? 0 : axis);
  return true;
}

}  // namespace

NamedOptions::NamedOptions(std::span<const pyops_option> given) : given_(given) {
  for (const pyops_option& option : given) {
    require(option.name, "an option has a null name");
    require(find(option.name) == &option, option.name, " is given twice");
    const bool numeric =
        option.type == PYOPS_INT || option.type == PYOPS_UINT || option.type == PYOPS_FLOAT;
    require(numeric || option.type == PYOPS_WORD, option.name, " has the unknown type ",
            option.type);
    require(option.count >= PYOPS_SCALAR, option.name, " has a count of ", option.count);
    require(option.data || option.count == 0, option.name, " has null data");
  }
}

const pyops_option* NamedOptions::find(const char* name) const {
  for (const pyops_option& option : given_) {
    if (same(option.name, name)) return &option;
  }
  return nullptr;
}

const pyops_option* NamedOptions::ask(const pyops_parameter& parameter) {
  assert(asked_count_ < PYOPS_MAX_PARAMETERS);
  asked_[asked_count_++] = parameter;
  return find(parameter.name);
}

bool NamedOptions::flag(const char* name, bool otherwise) {
  const pyops_option* option = ask({name, PYOPS_KIND_FLAG});
  return option ? truth(*option) : otherwise;
}

std::optional<bool> NamedOptions::optional_flag(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_FLAG, true});
  return option ? std::optional(truth(*option)) : std::nullopt;
}

NamedOptions::Number NamedOptions::number(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_NUMBER});
  return option ? number_at(scalar(*option), 0) : Number{0, 0};
}

int32_t NamedOptions::choice(const char* name, std::span<const pyops_choice> choices) {
  const pyops_option* option =
      ask({name, PYOPS_KIND_CHOICE, false, static_cast<int32_t>(choices.size()), choices.data()});
  return option ? chosen(*option, choices) : choices[0].value;
}

std::optional<int32_t> NamedOptions::optional_choice(const char* name,
                                                     std::span<const pyops_choice> choices) {
  const pyops_option* option =
      ask({name, PYOPS_KIND_CHOICE, true, static_cast<int32_t>(choices.size()), choices.data()});
  return option ? std::optional(chosen(*option, choices)) : std::nullopt;
}

void NamedOptions::per_axis(const char* name, int dims, int64_t* values, int64_t otherwise) {
  if (!spread(ask({name, PYOPS_KIND_AXIS_INTEGERS}), dims, values, integer_at)) {
    std::fill_n(values, dims, otherwise);
  }
}

Dims NamedOptions::integers(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_INTEGERS});
  return option ? list_of_integers(*option) : Dims{};
}

std::vector<int64_t> NamedOptions::list(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_INTEGERS});
  return option ? long_list(*option) : std::vector<int64_t>{};
}

std::optional<int64_t> NamedOptions::optional_integer(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_INTEGER, true});
  return option ? std::optional(integer_at(scalar(*option), 0)) : std::nullopt;
}

std::optional<Dims> NamedOptions::optional_integers(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_INTEGERS, true});
  return option ? std::optional(list_of_integers(*option)) : std::nullopt;
}

std::optional<std::vector<int64_t>> NamedOptions::optional_list(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_INTEGERS, true});
  return option ? std::optional(long_list(*option)) : std::nullopt;
}

std::optional<std::vector<NamedOptions::Number>> NamedOptions::optional_numbers(const char* name) {
  const pyops_option* option = ask({name, PYOPS_KIND_NUMBERS, true});
  if (!option) return std::nullopt;
  require(option->count != PYOPS_SCALAR, name, " must be a list of numbers");
  std::vector<Number> numbers;
  for (int i = 0; i < option->count; ++i) numbers.push_back(number_at(*option, i));
  return numbers;
}

bool NamedOptions::optional_per_axis(const char* name, int dims, int64_t* values) {
  return spread(ask({name, PYOPS_KIND_AXIS_INTEGERS, true}), dims, values, integer_at);
}

bool NamedOptions::optional_per_axis(const char* name, int dims, double* values) {
  return spread(ask({name, PYOPS_KIND_AXIS_REALS, true}), dims, values, real_at);
}

std::optional<int> NamedOptions::length(const char* name) const {
  const pyops_option* list = find(name);
  return list && list->count != PYOPS_SCALAR ? std::optional(list->count) : std::nullopt;
}

int NamedOptions::dims(const char* per_axis) {
  const int64_t dims = optional_integer("dims").value_or(length(per_axis).value_or(2));
  require(dims == 2 || dims == 3, "dims must be 2 or 3, got ", dims);
  return static_cast<int>(dims);
}

void NamedOptions::expect_no_others() const {
  for (const pyops_option& option : given_) {
    const auto named = [&](const pyops_parameter& known) { return same(known.name, option.name); };
    require(std::ranges::any_of(parameters(), named), "there is no option '", option.name, "'");
  }
}

}  // namespace pyops
