// The operators that can be planned by name.
#pragma once

#include "runtime/pass.hpp"

namespace pyops {

extern const Operator kCross, kDeformAttention, kDeformConv, kGridSample, kMaxPool, kMaxUnpool,
    kResize, kSplat, kSplineFilter, kUpsample, kWarp, kZoom;

// grid_sample and warp with the boundary rules of scipy.ndimage.
extern const Operator kMapCoordinates, kAffineTransform;

// Their derivatives along a direction, as ops/tangent.hpp describes.
extern const Operator kGridSampleTangent, kWarpTangent;

inline constexpr const Operator* kOperators[] = {
    &kCross,      &kDeformAttention, &kDeformConv,      &kGridSample, &kMaxPool,
    &kMaxUnpool,  &kResize,          &kSplineFilter,    &kUpsample,   &kWarp,
    &kZoom,       &kMapCoordinates,  &kAffineTransform, &kSplat,      &kGridSampleTangent,
    &kWarpTangent};

}  // namespace pyops
