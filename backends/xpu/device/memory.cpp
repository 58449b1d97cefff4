#include "xpu/device/memory.hpp"

#include <algorithm>

namespace pyops::xpu {

int64_t Memory::free_bytes(Space space) const {
  return (capacity_[space] - used_[space]) / kGranule * kGranule;
}

void* Memory::allocate(int64_t bytes, bool scratch) {
  const Space space = scratch && bytes <= free_bytes(kL3) ? kL3 : kMain;
  const bool refused = ++allocations_ == failing_;
  if (refused || bytes > free_bytes(space)) {
    raise(kNoMemory,
          refused ? "the allocation that was set to fail has come: " : "the card is full: ", bytes,
          " bytes wanted, ", free_bytes(kMain), " free in main memory",
          scratch ? text(" and ", free_bytes(kL3), " in L3") : Text());
  }
  auto data = std::make_unique_for_overwrite<char[]>(bytes);
  void* address = data.get();
  blocks_.emplace(address, Block{std::move(data), bytes, space});
  used_[space] += round_up(bytes, kGranule);
  peak_ = std::max(peak_, live_bytes());
  return address;
}

void Memory::release(void* address) {
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) raise(kBadParameter, "the memory is not a live block of this card");
  used_[found->second.space] -= round_up(found->second.bytes, kGranule);
  blocks_.erase(found);
}

const Memory::Block& Memory::find(const void* address) const {
  if (auto after = blocks_.upper_bound(address); after != blocks_.begin()) {
    const Block& block = (--after)->second;
    if (std::less<const void*>()(address, block.data.get() + block.bytes)) return block;
  }
  raise(kBadParameter, "a tensor does not lie in this card's memory");
}

}  // namespace pyops::xpu
