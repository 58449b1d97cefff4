// Serves a run's workspace from one block of the caller's, and learns how large that should be.
#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "pyops.h"

namespace pyops {

// Buffers are stacked: each starts where the highest live one ends. One that would not fit in the
// block comes from the caller's allocator, but takes its place in the stack all the same.
class Arena {
 public:
  // The caller's context, with the arena in place of its allocator.
  pyops_context serve(const pyops_context& caller, void* block, std::size_t bytes) {
    caller_ = caller, block_ = static_cast<char*>(block), capacity_ = block ? bytes : 0;
    pyops_context context = caller;
    context.allocator = this;
    context.allocate = [](void* arena, std::size_t bytes) {
      return static_cast<Arena*>(arena)->allocate(bytes);
    };
    context.release = [](void* arena, void* memory) {
      static_cast<Arena*>(arena)->release(memory);
    };
    return context;
  }

  std::size_t peak() const { return peak_; }

 private:
  struct Buffer {
    void* memory;
    std::size_t end;
  };

  void* allocate(std::size_t bytes) noexcept {
    const std::size_t start = live_.empty() ? 0 : live_.back().end, end = start + bytes;
    try {
      live_.push_back({nullptr, end});
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
    void* memory = end <= capacity_ ? block_ + start : caller_.allocate(caller_.allocator, bytes);
    if (memory) {
      live_.back().memory = memory, peak_ = std::max(peak_, end);
    } else {
      live_.pop_back();
    }
    return memory;
  }

  void release(void* memory) noexcept {
    const auto buffer = std::ranges::find(live_, memory, &Buffer::memory);
    if (buffer->end > capacity_) caller_.release(caller_.allocator, memory);
    live_.erase(buffer);
  }

  pyops_context caller_{};
  char* block_ = nullptr;
  std::size_t capacity_ = 0, peak_ = 0;
  std::vector<Buffer> live_;  // from the lowest to the highest
};

}  // namespace pyops
