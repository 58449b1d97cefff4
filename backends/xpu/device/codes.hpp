// The vendor's error codes, and the status that each becomes.
#pragma once

#include "runtime/dtype.hpp"
#include "runtime/error.hpp"

namespace pyops::xpu {

struct Code {
  const char* label;
  pyops_status status;
};

inline constexpr Code kNoMemory{"runtime code 705, no memory", PYOPS_ERROR_MEMORY};
inline constexpr Code kBadParameter{"runtime code 707, bad parameter", PYOPS_ERROR_VALUE};
inline constexpr Code kKernelFault{"runtime code 714, kernel fault", PYOPS_ERROR_BACKEND};
inline constexpr Code kInvalidParameter{"library code 1, invalid parameter", PYOPS_ERROR_VALUE};
inline constexpr Code kRuntimeError{"library code 2, runtime error", PYOPS_ERROR_BACKEND};
inline constexpr Code kNoWorkspace{"library code 3, not enough workspace", PYOPS_ERROR_MEMORY};
inline constexpr Code kNotImplemented{"library code 4, not implemented", PYOPS_ERROR_UNSUPPORTED};

template <class... Parts>
[[noreturn]] void raise(const Code& code, const Parts&... parts) {
  fail(code.status, parts..., " (xpu ", code.label, ")");
}

}  // namespace pyops::xpu
