// Several buffers in one block of memory.
//
// The code that lays the buffers out runs twice: with no memory, to learn the block's size, and
// then with the block.
#pragma once

#include "runtime/portable.hpp"

namespace pyops {

class Carver {
 public:
  // Every buffer starts at a multiple of `alignment` bytes into the block.
  PYOPS_INLINE explicit Carver(int64_t alignment, void* block = nullptr)
      : alignment_(alignment), block_(static_cast<char*>(block)) {}

  // The next `count` elements, or null if there is no block.
  template <class T>
  PYOPS_INLINE T* take(int64_t count) {
    const int64_t offset = bytes_;
    bytes_ += round_up(count * int64_t{sizeof(T)}, alignment_);
    return block_ ? reinterpret_cast<T*>(block_ + offset) : nullptr;
  }

  template <class T>
  PYOPS_INLINE void operator()(T*& buffer, int64_t count) {
    buffer = take<T>(count);
  }

  // What the buffers so far come to.
  PYOPS_INLINE int64_t bytes() const { return bytes_; }

 private:
  int64_t alignment_;
  char* block_;
  int64_t bytes_ = 0;
};

}  // namespace pyops
