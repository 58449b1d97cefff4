// The operators that can be planned by name.
#pragma once

#include "runtime/pass.hpp"

namespace pyops {

extern const Operator kCross, kDeformAttention, kDeformConv, kGridSample, kMaxPool, kMaxUnpool,
    kResize, kSplineFilter, kUpsample, kWarp, kZoom;

inline constexpr const Operator* kOperators[] = {
    &kCross,  &kDeformAttention, &kDeformConv, &kGridSample, &kMaxPool, &kMaxUnpool,
    &kResize, &kSplineFilter,    &kUpsample,   &kWarp,       &kZoom};

}  // namespace pyops
