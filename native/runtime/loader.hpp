// Finds and loads backend modules, which lie in the same folder as libpyops.
#pragma once

#include <array>

#include "runtime/backend.hpp"

namespace pyops {

// "cpu", "cuda" or "xpu". Fails for any other PYOPS_BACKEND_* value.
const char* backend_name(int backend);

// Fails with the reason if the backend cannot run. `cpu_isa` is as in pyops_context.
const Backend& load_backend(int backend, const char* cpu_isa);

// The table of every module, or null for one that has not been needed yet.
inline constexpr int kModules = 5;
std::array<const Backend*, kModules> loaded_backends();

}  // namespace pyops
