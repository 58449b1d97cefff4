// Temporary device memory, from the caller's allocator if there is one and else from the backend.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "runtime/backend.hpp"

namespace pyops {

// `count` uninitialised elements. Create it on the calling thread, outside any parallel region.
// It is scratch unless it holds the device's copy of a host tensor.
template <class T>
class Workspace {
 public:
  Workspace() = default;

  Workspace(const Context& context, int64_t count, bool scratch = true) : context_(&context) {
    if (count == 0) return;
    if (count < 0 || static_cast<std::size_t>(count) > kMaxAllocation / sizeof(T)) {
      fail(PYOPS_ERROR_MEMORY, "the call needs more workspace than can be addressed");
    }
    const std::size_t bytes = count * sizeof(T);
    if (context.allocate) {
      block_ = context.allocate(context.allocator, bytes + kAlignment - 1);
      if (!block_) fail(PYOPS_ERROR_MEMORY, "could not allocate ", bytes, " bytes of workspace");
      const auto address = reinterpret_cast<std::uintptr_t>(block_);
      data_ = reinterpret_cast<T*>(static_cast<char*>(block_) + (-address & (kAlignment - 1)));
    } else {
      submit(context, Allocate{bytes, scratch, &block_});
      data_ = static_cast<T*>(block_);
    }
    context.spare_bytes -= bytes_ = bytes;
  }

  Workspace(Workspace&& other) noexcept { *this = std::move(other); }
  Workspace& operator=(Workspace&& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(block_, other.block_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }

  ~Workspace() {
    if (!block_) return;
    context_->spare_bytes += bytes_;
    if (context_->allocate) {
      context_->release(context_->allocator, block_);
    } else {
      Failure unreported;  // Only a device that has already failed refuses a release.
      context_->backend->Entry<Release>::serve(*context_, Release{block_}, unreported);
    }
  }

  T* get() const { return data_; }

 private:
  static constexpr std::size_t kAlignment = 256;

  const Context* context_ = nullptr;
  void* block_ = nullptr;
  T* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace pyops
