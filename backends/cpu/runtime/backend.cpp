// The entry point of a CPU module, and what it says about itself.
#include <atomic>
#include <cstdio>
#include <fstream>
#include <string>

#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace {

// Linux gives no model name on some architectures.
std::string processor_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

struct Run {
  template <class Request>
  auto operator()(const Context& context, const Request& request) const
      -> decltype(run(context, request)) {
    run(context, request);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // publishes streamed results
  }
};

}  // namespace

void run(const Context&, const Describe& request) {
  pyops_backend_info& info = *request.info;
  info.threads = max_threads();
  std::snprintf(info.instruction_set, sizeof info.instruction_set, "%s", PYOPS_ISA);
  std::snprintf(info.devices, sizeof info.devices, "%s", processor_name().c_str());
}

// A call's work is done when it returns.
void run(const Context&, const Synchronize&) {}

}  // namespace pyops::cpu

const pyops::Backend* pyops_backend(int version) {
  return pyops::export_backend<pyops::cpu::Run>(version);
}
