#include "runtime/loader.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <iterator>
#include <string>
#include <string_view>

#include "build_facts.h"
#include "runtime/session.hpp"

namespace pyops {
namespace {

struct Module {
  constexpr Module(const char* name)
      : name(name), built(std::string_view(PYOPS_MODULES).find(name) != std::string_view::npos) {}

  const char* name;
  bool built;
  // Loading twice is harmless, so there is no lock that a fork could inherit.
  std::atomic<const Backend*> backend = nullptr;
};

constexpr std::string_view kInstructionSets[] = {"baseline", "avx2", "avx512"};
constinit Module cpu_modules[] = {{"cpu_baseline"}, {"cpu_avx2"}, {"cpu_avx512"}};
constinit Module cuda_module{"cuda"}, xpu_module{"xpu"};

// Resolved as the library loads, since its path may be relative to a folder that is left later.
// std::filesystem would need a newer libstdc++ than the wheel's oldest systems have.
const std::string kFolder = [] {
  Dl_info library;
  dladdr(&kInstructionSets, &library);
  char resolved[PATH_MAX];
  const std::string path = realpath(library.dli_fname, resolved) ? resolved : library.dli_fname;
  return path.substr(0, path.rfind('/') + 1);
}();

// An index into kInstructionSets.
int best_instruction_set() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

Module& cpu_module(const char* cap) {
  if (!cap) {
    static const std::string variable = [] {
      const char* value = std::getenv("PYOPS_CPU_ISA");
      return value ? value : "";
    }();
    cap = variable.c_str();
  }
  int level = best_instruction_set();
  if (*cap) {
    const auto named = std::ranges::find(kInstructionSets, cap);
    require(named != std::end(kInstructionSets),
            "PYOPS_CPU_ISA must be one of 'baseline', 'avx2', 'avx512', got '", cap, "'");
    level = std::min<int>(level, named - kInstructionSets);
  }
  while (level > 0 && !cpu_modules[level].built) --level;
  return cpu_modules[level];
}

const Backend* open(const Module& module) {
  if (!module.built) {
    fail(PYOPS_ERROR_BACKEND, "this build of pyops has no ", module.name, " module",
         &module == &cuda_module ? ": " PYOPS_WHY_NO_CUDA : "");
  }
  const std::string path = kFolder + "libpyops_" + module.name + ".so";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "pyops_backend") : nullptr;
  if (!entry) fail(PYOPS_ERROR_BACKEND, dlerror());
  const Backend* backend = reinterpret_cast<decltype(&pyops_backend)>(entry)(kBackendVersion);
  if (!backend) fail(PYOPS_ERROR_BACKEND, path, " belongs to another release of pyops");

  pyops_backend_info info{sizeof info};
  submit(Session({backend}), Describe{&info});
  return backend;
}

}  // namespace

const char* backend_name(int backend) {
  require(backend >= PYOPS_BACKEND_CPU && backend <= PYOPS_BACKEND_XPU,
          "backend must be a PYOPS_BACKEND_* value, got ", backend);
  return backend == PYOPS_BACKEND_CPU ? "cpu" : backend == PYOPS_BACKEND_CUDA ? "cuda" : "xpu";
}

std::array<const Backend*, kModules> loaded_backends() {
  return {cpu_modules[0].backend, cpu_modules[1].backend, cpu_modules[2].backend,
          cuda_module.backend, xpu_module.backend};
}

const Backend& load_backend(int backend, const char* cpu_isa) {
  Module& module = backend == PYOPS_BACKEND_CPU    ? cpu_module(cpu_isa)
                   : backend == PYOPS_BACKEND_CUDA ? cuda_module
                                                   : xpu_module;
  if (!module.backend) module.backend = open(module);
  return *module.backend;
}

}  // namespace pyops
