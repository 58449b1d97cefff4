// The only way to the card's memory. Every transfer is checked and counted.
#pragma once

#include "xpu/device/memory.hpp"

namespace pyops::xpu {

// A piece of a core's local memory, or of a matrix engine's buffer.
template <class T>
class Local {
 public:
  Local(T* data, int64_t size) : data_(data), size_(size) {}

  T& operator[](int64_t i) const {
    if (i < 0 || i >= size_) [[unlikely]]
      overstep(i);
    return data_[i];
  }
  Local operator+(int64_t i) const { return {&(*this)[i], size_ - i}; }
  void fill(int64_t count, T value) const {
    for (int64_t i = 0; i < count; ++i) (*this)[i] = value;
  }

 private:
  friend class Dma;

  [[noreturn]] void overstep(int64_t i) const {
    raise(kKernelFault, "a kernel touched element ", i, " of a local buffer of ", size_);
  }

  T* data_;
  int64_t size_;
};

// What one unit of the card did during a launch.
struct Counters {
  int64_t bytes[kSpaces] = {};
  int64_t matrix_ops = 0;

  void operator+=(const Counters& other) {
    for (int space = 0; space < kSpaces; ++space) bytes[space] += other.bytes[space];
    matrix_ops += other.matrix_ops;
  }
};

class Dma {
 public:
  // `count` elements, which lie `stride` apart in the card's memory and side by side locally.
  template <class T>
  void read(Local<T> to, Global<T> from, int64_t count, int64_t stride = 1) {
    const T* source = admit(to, from, count, stride);
    for (int64_t i = 0; i < count; ++i) to.data_[i] = source[i * stride];
  }

  template <class T>
  void write(Global<T> to, Local<T> from, int64_t count, int64_t stride = 1) {
    T* destination = admit(from, to, count, stride);
    for (int64_t i = 0; i < count; ++i) destination[i * stride] = from.data_[i];
  }

  Counters counters;

 private:
  template <class T>
  T* admit(Local<T> local, Global<T> global, int64_t count, int64_t stride) {
    if (count <= 0) return nullptr;
    if (count > local.size_) [[unlikely]]
      local.overstep(count - 1);
    for (const int64_t position : {global.position_, global.position_ + (count - 1) * stride}) {
      if (position < 0 || position >= global.size_) [[unlikely]] {
        raise(kKernelFault, "a transfer touched element ", position, " of a block of ",
              global.size_);
      }
    }
    counters.bytes[global.space_] += count * sizeof(T);
    return global.block_ + global.position_;
  }
};

}  // namespace pyops::xpu
