// Makes each allocation of a call fail in turn, be it workspace or `new` on any thread. The call
// must report it, give everything back, and work the next time.
#include <atomic>
#include <new>

#include "problem.h"

namespace {

constexpr int kSeeds = 12;
constexpr int kScale = 6;  // large enough for parallel regions

std::atomic<int64_t> live_blocks = 0;
// The number of allocations that succeed before one fails. Negative once that has happened.
std::atomic<int64_t> countdown = -1;

void* allocate(std::size_t bytes) {
  if (countdown-- == 0) return nullptr;
  ++live_blocks;
  return std::malloc(bytes ? bytes : 1);
}

void release(void* memory) {
  if (memory) --live_blocks;
  std::free(memory);
}

// Returns the number of allocations that the call makes.
int64_t fail_each_allocation(pyops_status (*run)(const call*), const call& c) {
  for (int64_t successes = 0;; ++successes) {
    const int64_t live_before = live_blocks;
    countdown = successes;
    const pyops_status status = run(&c);
    const bool failed = countdown.exchange(-1) < 0;
    CHECK(status == (failed ? PYOPS_ERROR_MEMORY : PYOPS_OK));
    CHECK(live_blocks == live_before);
    if (!failed) return successes;
  }
}

}  // namespace

void* operator new(std::size_t bytes) {
  if (void* memory = allocate(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t) noexcept { release(memory); }

int main() {
  pyops_context contexts[3];
  const int count = cpu_contexts(contexts);
  for (int op = 0; op < OPERATORS; ++op) {
    int64_t allocations = 0;
    for (int seed = 0; seed < kSeeds; ++seed) {
      pyops_context& context = contexts[seed % count];
      context.allocate = [](void*, std::size_t bytes) { return allocate(bytes); };
      context.release = [](void*, void* memory) { release(memory); };
      problem p;
      make_problem(&p, {op, uint64_t(seed), kScale, seed % 4 ? FLOAT32 : FLOAT16,
                        layout(seed / count % LAYOUTS)});
      const call c = call_of(&p, &context);
      allocations += fail_each_allocation(forward, c);
      allocations += fail_each_allocation(backward, c);
      free_problem(&p);
    }
    CHECK(allocations > 0);
  }
}
