// Host memory.
//
// The first touch of a page costs more than most kernels spend on its contents. So large blocks ask
// for huge pages, and a few blocks of workspace are kept for the next call. The cache is a table of
// atomic pointers: with no lock to inherit, it is as safe across a fork as across threads.
#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <span>

#include "cpu/primitives/prefetch.hpp"
#include "cpu/runtime/operators.hpp"

namespace pyops::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kLargestBlock = std::size_t{1} << 60;

// Cached blocks have 2^order bytes. malloc reuses smaller ones by itself, and larger ones would
// hold on to too much: these come to less than 128 MB, as from kLentOrder on the system may take
// the pages back.
constexpr int kFirstOrder = 17, kLentOrder = 26, kLastOrder = 27, kSlotsPerOrder = 2;

// Stands in front of the memory that is handed out, and keeps it aligned to a cache line.
struct alignas(kCacheLine) Header {
  int order;  // 0 if the block is not for the cache
};

using Slot = std::atomic<Header*>;
constinit Slot cache[kLastOrder - kFirstOrder + 1][kSlotsPerOrder];

std::span<Slot> slots_of(int order) {
  return order ? cache[order - kFirstOrder] : std::span<Slot>();
}

int cached_order(std::size_t bytes) {
  const int order = static_cast<int>(std::bit_width(bytes - 1));
  return order >= kFirstOrder && order <= kLastOrder ? order : 0;
}

Header* new_block(std::size_t bytes, int order) {
  const bool huge = bytes >= kHugePage;
  void* block;
  if (posix_memalign(&block, huge ? kHugePage : alignof(Header), bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  if (huge) madvise(block, bytes, MADV_HUGEPAGE);  // A refusal only costs time.
#endif
  return new (block) Header{order};
}

Header* take_block(std::size_t bytes, bool workspace) {
  const int order = workspace ? cached_order(bytes) : 0;
  for (Slot& slot : slots_of(order)) {
    if (Header* block = slot.exchange(nullptr)) return block;
  }
  return new_block(order ? std::size_t{1} << order : bytes, order);
}

}  // namespace

void run(const Context&, const Allocate& request) {
  Header* block = request.bytes < kLargestBlock
                      ? take_block(sizeof(Header) + request.bytes, request.workspace)
                      : nullptr;
  if (!block) {
    fail(PYOPS_ERROR_MEMORY, "could not allocate ", request.bytes, " bytes of host memory");
  }
  *request.memory = block + 1;
}

void run(const Context&, const Release& request) {
  if (!request.memory) return;
  Header* block = static_cast<Header*>(request.memory) - 1;
#ifdef MADV_FREE
  if (block->order >= kLentOrder) {  // The page with the header stays.
    madvise(reinterpret_cast<char*>(block) + kHugePage,
            (std::size_t{1} << block->order) - kHugePage, MADV_FREE);
  }
#endif
  for (Slot& slot : slots_of(block->order)) {
    Header* empty = nullptr;
    if (slot.compare_exchange_strong(empty, block)) return;
  }
  std::free(block);
}

void run(const Context&, const Transfer& request) {
  std::memcpy(request.destination, request.source, request.bytes);
}

}  // namespace pyops::cpu
