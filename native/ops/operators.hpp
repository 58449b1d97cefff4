// The operators that can be planned by name.
#pragma once

#include "runtime/pass.hpp"

namespace pyops {

extern const Operator kCross, kDeformConv, kGridSample, kMaxPool, kMaxUnpool, kUpsample;

inline constexpr const Operator* kOperators[] = {&kCross,   &kDeformConv, &kGridSample,
                                                 &kMaxPool, &kMaxUnpool,  &kUpsample};

}  // namespace pyops
