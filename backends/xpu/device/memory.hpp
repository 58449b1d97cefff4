// The card's main memory and L3. Each block is backed by host memory of its own.
#pragma once

#include <map>
#include <memory>

#include "xpu/device/codes.hpp"
#include "xpu/device/model.hpp"

namespace pyops::xpu {

// An address in the card's memory. It cannot be dereferenced: only DMA gets through, and only
// within the block that the address came from.
template <class T>
class Global {
 public:
  Global() = default;
  Global operator+(int64_t elements) const {
    Global moved = *this;
    moved.position_ += elements;
    return moved;
  }
  explicit operator bool() const { return block_ != nullptr; }
  bool holds(int64_t count) const { return count <= size_ - position_; }

 private:
  friend class Memory;
  friend class Dma;

  T* block_ = nullptr;
  int64_t size_ = 0, position_ = 0;
  Space space_ = kMain;
};

class Memory {
 public:
  // `failing` is the number, from 1, of an allocation that is to be refused, or 0.
  Memory(int64_t main_bytes, int64_t l3_bytes, int64_t failing)
      : capacity_{main_bytes, l3_bytes}, failing_(failing) {}

  // Scratch tries L3 first.
  void* allocate(int64_t bytes, bool scratch);
  void release(void* address);

  int64_t capacity(Space space) const { return capacity_[space]; }
  int64_t free_bytes(Space space) const;
  int64_t live_bytes() const { return used_[kMain] + used_[kL3]; }
  int64_t peak_bytes() const { return peak_; }

  // Null stays null. Any other address must lie in a live block.
  template <class T>
  Global<T> global(const void* address) const {
    Global<T> result;
    if (!address) return result;
    const Block& block = find(address);
    result.block_ = reinterpret_cast<T*>(block.data.get());
    result.size_ = block.bytes / sizeof(T);
    result.position_ = static_cast<const T*>(address) - result.block_;
    result.space_ = block.space;
    return result;
  }

 private:
  // Blocks take up whole granules.
  static constexpr int64_t kGranule = 64;

  struct Block {
    std::unique_ptr<char[]> data;
    int64_t bytes;
    Space space;
  };

  const Block& find(const void* address) const;

  std::map<const void*, Block> blocks_;
  int64_t capacity_[kSpaces], used_[kSpaces] = {};
  int64_t peak_ = 0, allocations_ = 0, failing_;
};

// Scratch memory of a driver.
template <class T>
class Buffer {
 public:
  Buffer(Memory& memory, int64_t count)
      : memory_(memory), address_(count ? memory.allocate(count * sizeof(T), true) : nullptr) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (address_) memory_.release(address_);
  }

  void* address() const { return address_; }
  Global<T> global() const { return memory_.global<T>(address_); }

 private:
  Memory& memory_;
  void* address_;
};

}  // namespace pyops::xpu
