#pragma once

#include "ops/warp.hpp"

namespace pyops::cpu::warp {

// For a request that has `frames`.
void warp_frames(const Warp& request);

}  // namespace pyops::cpu::warp
