// The requests behind the pyops_xpu_* functions.
#pragma once

#include "pyops.h"

namespace pyops {

struct OpenCard {
  const pyops_xpu_options* options;
  int32_t* device;
};
struct CloseCard {};
struct ReadCard {
  pyops_xpu_report* report;
  pyops_xpu_event* events;
  int64_t capacity;
};

}  // namespace pyops
