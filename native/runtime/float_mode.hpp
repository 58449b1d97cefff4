// The processor's floating-point mode, which belongs to each thread and which any library may set.
#pragma once

#include <fenv.h>

namespace pyops {

// While it lives, this thread keeps subnormal numbers, rounds to nearest and does not trap.
//
// The compiler orders only memory accesses and calls around it, so the arithmetic that it guards
// must read its operands from memory or lie in another function.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultFloatMode() { fesetmode(&callers_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  femode_t callers_;
};

}  // namespace pyops
