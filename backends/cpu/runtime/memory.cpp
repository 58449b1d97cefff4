// Host memory, for workspace and for results.
//
// The first touch of a page costs more than most kernels spend on its contents. So large blocks ask
// for huge pages, and released ones are kept as spares for later calls. All spares share one small
// budget, and are given up as soon as an allocation fails.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

#include "cpu/primitives/prefetch.hpp"
#include "cpu/runtime/operators.hpp"

namespace pyops::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

constexpr std::size_t kMostSpareBytes = std::size_t{256} << 20;
constexpr int kMostSpares = 32;                                // keeps the search short
constexpr std::size_t kSmallestSpare = std::size_t{64} << 10;  // malloc reuses the smaller ones

// Stands in front of the memory that is handed out, and keeps it aligned to a cache line.
struct alignas(kCacheLine) Block {
  std::size_t capacity;
};

// Large blocks go around malloc, which would not always return them to the system.
bool is_mapped(std::size_t capacity) { return capacity >= kHugePage; }

// Maps a little more than is needed, and cuts out the part that starts at a huge page.
void* map_huge_pages(std::size_t bytes) {
  const std::size_t length = round_up(bytes, getpagesize());
  void* mapping =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapping) % kHugePage;
  char* start = static_cast<char*>(mapping) + before;
  if (before > 0) munmap(mapping, before);
  munmap(start + length, kHugePage - before);
  madvise(start, length, MADV_HUGEPAGE);  // A refusal only costs time.
  return start;
}

Block* new_block(std::size_t capacity) {
  void* memory = nullptr;
  if (is_mapped(capacity)) {
    memory = map_huge_pages(sizeof(Block) + capacity);
  } else if (posix_memalign(&memory, alignof(Block), sizeof(Block) + capacity) != 0) {
    return nullptr;
  }
  return memory ? new (memory) Block{capacity} : nullptr;
}

void delete_block(Block* block) {
  if (is_mapped(block->capacity)) {
    munmap(block, sizeof(Block) + block->capacity);
  } else {
    std::free(block);
  }
}

// The newest first, and then nulls. A list through the blocks themselves would hide them from leak
// checkers, which do not look into mapped memory.
using Blocks = std::array<Block*, kMostSpares + 1>;

void delete_blocks(const Blocks& blocks) {
  for (Block* block : blocks) {
    if (block) delete_block(block);
  }
}

constinit std::mutex spares_mutex;
constinit Blocks spares{};  // Its last place is free for one more.

[[gnu::constructor]] void hold_spares_across_fork() {
  const auto unlock = [] { spares_mutex.unlock(); };
  pthread_atfork([] { spares_mutex.lock(); }, unlock, unlock);
}

// The smallest spare whose capacity lies in [least, most], or null.
Block* take_spare(std::size_t least, std::size_t most) {
  if (least < kSmallestSpare) return nullptr;
  const std::lock_guard lock(spares_mutex);
  auto best = spares.end();
  for (auto spare = spares.begin(); *spare; ++spare) {
    const std::size_t capacity = (*spare)->capacity;
    if (capacity >= least && capacity <= most) best = spare, most = capacity - 1;
  }
  if (best == spares.end()) return nullptr;
  std::rotate(best, best + 1, spares.end());
  return std::exchange(spares.back(), nullptr);
}

// Returns the oldest blocks, if the budget has no room for them any more.
Blocks add_spare(Block* block) {
  const std::lock_guard lock(spares_mutex);
  std::shift_right(spares.begin(), spares.end(), 1);
  spares.front() = block;
  Blocks evicted{};
  std::size_t total = 0;
  for (int i = 0; i <= kMostSpares && spares[i]; ++i) {
    total += spares[i]->capacity;
    if (total > kMostSpareBytes || i == kMostSpares) std::swap(spares[i], evicted[i]);
  }
  return evicted;
}

Blocks take_all_spares() {
  const std::lock_guard lock(spares_mutex);
  return std::exchange(spares, {});
}

// A result may live long, so its block fits closely. Workspace comes back within the call, and is
// rounded up so that calls of similar sizes share a block.
Block* take_block(std::size_t bytes, bool workspace) {
  if (Block* spare = take_spare(bytes, workspace ? 2 * bytes : bytes + bytes / 12)) return spare;
  const bool shared = workspace && bytes >= kSmallestSpare;
  if (Block* block = new_block(shared ? round_up(bytes, std::bit_floor(bytes) / 8) : bytes)) {
    return block;
  }
  delete_blocks(take_all_spares());
  return new_block(bytes);
}

}  // namespace

void run(const Context&, const Allocate& request) {
  Block* block = take_block(request.bytes, request.workspace);
  if (!block) {
    fail(PYOPS_ERROR_MEMORY, "could not allocate ", request.bytes, " bytes of host memory");
  }
  *request.memory = block + 1;
}

void run(const Context&, const Release& request) {
  if (!request.memory) return;
  Block* block = static_cast<Block*>(request.memory) - 1;
  const bool kept = block->capacity >= kSmallestSpare && block->capacity <= kMostSpareBytes;
  kept ? delete_blocks(add_spare(block)) : delete_block(block);
}

void run(const Context&, const Trim&) { delete_blocks(take_all_spares()); }

void run(const Context&, const Transfer& request) {
  std::memcpy(request.destination, request.source, request.bytes);
}

}  // namespace pyops::cpu
