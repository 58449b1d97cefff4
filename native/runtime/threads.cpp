#include "runtime/threads.hpp"

#include <pthread.h>

#include <climits>
#include <fstream>
#include <string>

namespace pyops {
namespace {

// The CPUs that one control group's quota allows, rounded up.
int64_t quota_of(const std::string& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {  // "max" leaves the quota 0.
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? divide_up(quota, period) : INT_MAX;
}

// The tightest quota from the process's own group up to the root, in cgroup v2 or v1.
int cpu_quota() {
  int64_t quota = INT_MAX;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    const std::string root = controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    path += '/';
    for (std::size_t end; (end = path.rfind('/')) != std::string::npos;) {
      path.resize(end);
      quota = std::min(quota, quota_of(root + path));
    }
  }
  return static_cast<int>(quota);
}

// A forked child inherits OpenMP's record of its workers but not the workers, and would wait for
// them forever. Retiring them before the fork lets both processes start new ones.
[[gnu::constructor]] void retire_workers_before_fork() {
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

// Read when the module loads: a lock around a first use could be inherited, held, by a fork.
const int kQuota = cpu_quota();

}  // namespace

int max_threads() { return std::min(omp_get_max_threads(), kQuota); }

}  // namespace pyops
