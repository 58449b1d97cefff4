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

void test_the_cpu(int op) {
  pyops_context contexts[3];
  const int count = cpu_contexts(contexts);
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

pyops_context open_card() {
  const pyops_xpu_options options{sizeof options, PYOPS_XPU_KUNLUN2};
  pyops_context card{sizeof card, PYOPS_BACKEND_XPU};
  CHECK(pyops_xpu_open(&options, &card.device) == PYOPS_OK);
  return card;
}

// It must have been used, and hold nothing now.
void close_card(const pyops_context& card) {
  pyops_xpu_report report{sizeof report};
  CHECK(pyops_xpu_read(card.device, &report, nullptr, 0) == PYOPS_OK);
  CHECK(report.peak_bytes > 0 && report.live_bytes == 0);
  CHECK(pyops_xpu_close(card.device) == PYOPS_OK);
  CHECK(pyops_xpu_read(card.device, &report, nullptr, 0) == PYOPS_ERROR_VALUE);
}

// The host's memory behind the emulation. tests/devices/test_xpu.py starves the card itself.
void test_the_emulation(int op) {
  const pyops_context card = open_card();
  int64_t allocations = 0;
  for (int seed = 0, order = 0; seed < kSeeds && order < LAYOUTS; ++seed) {
    problem p;
    make_problem(&p, {op, uint64_t(seed), 1, FLOAT32, layout(order)});
    const call c = call_of(&p, &card);
    if (forward(&c) != PYOPS_ERROR_UNSUPPORTED) {
      ++order;
      allocations += fail_each_allocation(forward, c);
      allocations += fail_each_allocation(backward, c);
    }
    free_problem(&p);
  }
  CHECK(allocations > 0);
  close_card(card);
}

// A card's memory comes from pyops_malloc alone, so a pool of it calls back into the library.
void test_a_pool_on_the_card(int op) {
  pyops_context card = open_card(), pooled = card;
  pooled.allocator = &card;
  pooled.allocate = [](void* context, std::size_t bytes) {
    void* memory;
    CHECK(pyops_malloc(static_cast<pyops_context*>(context), bytes, &memory) == PYOPS_OK);
    return memory;
  };
  pooled.release = [](void* context, void* memory) {
    CHECK(pyops_free(static_cast<pyops_context*>(context), memory) == PYOPS_OK);
  };
  pyops_status status = PYOPS_ERROR_UNSUPPORTED;
  for (int seed = 0; seed < kSeeds && status == PYOPS_ERROR_UNSUPPORTED; ++seed) {
    problem p;
    make_problem(&p, {op, uint64_t(seed), 1, FLOAT32, CONTIGUOUS});
    const call c = call_of(&p, &pooled);
    status = forward(&c);
    free_problem(&p);
  }
  CHECK(status == PYOPS_OK);
  close_card(card);
}

}  // namespace

void* operator new(std::size_t bytes) {
  if (void* memory = allocate(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t) noexcept { release(memory); }

int main() {
  for (int op = 0; op < operator_count; ++op) {
    test_the_cpu(op);
    test_the_emulation(op);
    test_a_pool_on_the_card(op);
  }
}
