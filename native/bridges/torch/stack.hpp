// The arguments of a kernel. It owns them, but reading takes nothing: a call that pyops declines
// passes the same stack on.
#pragma once

#include <bit>
#include <optional>

#include "tensors.hpp"

namespace pyops::bridge {

// A list of integers, or of flags, which are 0 or 1.
struct List {
  static constexpr std::size_t kCapacity = 5;

  std::size_t length;
  int64_t values[kCapacity];

  std::span<const int64_t> span() const { return {values, length}; }
};

// How a slot of each type is read and freed. A SymInt arrives as an int64_t.
template <class T>
struct Boxed {
  static T read(Slot slot) { return std::bit_cast<T>(slot); }
  static void free(Slot) {}
};

template <>
inline bool Boxed<bool>::read(Slot slot) {
  return static_cast<std::uint8_t>(slot);
}

template <>
struct Boxed<View> {
  static View read(Slot slot) { return View(reinterpret_cast<TensorHandle>(slot)); }
  static void free(Slot slot) { pytorch->delete_tensor(reinterpret_cast<TensorHandle>(slot)); }
};

template <>
struct Boxed<List> {
  static List read(Slot slot) {
    const auto handle = reinterpret_cast<ListHandle>(slot);
    List list;
    check(pytorch->list_size(handle, &list.length), "read a list");
    require(list.length <= List::kCapacity, "a list is too long");
    for (std::size_t i = 0; i < list.length; ++i) {
      check(pytorch->list_item(handle, i, &slot), "read a list");
      list.values[i] = Boxed<int64_t>::read(slot);
    }
    return list;
  }
  static void free(Slot slot) { pytorch->delete_list(reinterpret_cast<ListHandle>(slot)); }
};

// None is 0. Anything else is the address of another slot.
template <class T>
struct Boxed<std::optional<T>> {
  static std::optional<T> read(Slot slot) {
    return slot ? std::optional(Boxed<T>::read(*reinterpret_cast<Slot*>(slot))) : std::nullopt;
  }
  static void free(Slot slot) {
    if (!slot) return;
    Slot* const inner = reinterpret_cast<Slot*>(slot);
    Boxed<T>::free(*inner);
    if (pytorch->delete_optional) {
      pytorch->delete_optional(inner);
    } else {
      delete inner;
    }
  }
};

}  // namespace pyops::bridge
