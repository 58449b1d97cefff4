// OpenMP teams for the backends that compute on the host. Linked into each of their modules.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "runtime/float_mode.hpp"
#include "runtime/portable.hpp"

namespace pyops {

// The least of OpenMP's current maximum and the container's CPU quota.
int max_threads();

// Waking a team takes a few microseconds, so a thread must have this many element operations to do.
inline constexpr int64_t kWorkPerThread = 1 << 15;

// The team for `tasks` independent tasks that come to about `work` element operations in all.
inline int team_size(int64_t tasks, int64_t work) {
  const int64_t useful = std::min(tasks, work / kWorkPerThread);
  return useful < 2 ? 1 : static_cast<int>(std::min<int64_t>(useful, max_threads()));
}

// Calls body(task, thread) once for each task, with thread < team. `body` must not throw, and its
// results must not depend on `thread`, which only selects scratch space. Workers take the default
// floating-point mode, which the calling thread has from the library's entry.
//
// Threads claim runs of consecutive tasks that shrink as the work runs out. Neighbouring tasks thus
// share a cache and a freshly mapped page, and a stalled core holds up little.
template <class Body>
void parallel_for(int team, int64_t tasks, const Body& body) {
  std::atomic<int64_t> next = 0;
  const auto work = [&](int thread) __attribute__((noinline)) {
    for (int64_t first = next.load(std::memory_order_relaxed); first < tasks;) {
      const int64_t last = team == 1 ? tasks : first + divide_up(tasks - first, 2 * team);
      if (!next.compare_exchange_weak(first, last, std::memory_order_relaxed)) continue;
      for (; first < last; ++first) body(first, thread);
    }
  };
  if (team == 1) return work(0);
#pragma omp parallel num_threads(team)
  {
    const DefaultFloatMode mode;
    work(omp_get_thread_num());
  }
}

}  // namespace pyops
