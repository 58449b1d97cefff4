// A short way from a matrix to positions.
//
// Adding kBias to a position leaves its whole pixel in the high word of a double, and 32 bits of
// its fraction in the low one. So an affine position takes one double instruction on each axis,
// and no conversion from a double, which is slow on every card.
//
//   | sign and exponent, 12 bits | pixel + 2^19, 20 bits | fraction, 32 bits |
//
// Positions are within 1e-9 of transform.hpp's. Next to a whole pixel they may have other taps, so
// they serve only what does not jump there: interpolated samples, but not their slopes.
#pragma once

#include "cuda/ops/warp/passes.hpp"
#include "cuda/primitives/element.cuh"
#include "ops/transform.hpp"

namespace pyops::cuda::warp {

struct Matrices {
  const double* entries;
  int stride;  // 0 if the batch shares one
  bool projective;

  explicit Matrices(const Warper& call)
      : entries(call.matrix.as<double>()),
        stride(call.matrices > 1 ? call.entries() : 0),
        projective(call.projective) {}

  __device__ __forceinline__ const double* of(int64_t image) const {
    return entries + image * stride;
  }

  // Of an output pixel, to the last bit as transform.hpp gives it.
  template <int kDims>
  __device__ __forceinline__ std::array<double, kDims> position(int image, const double (&pixel)[3],
                                                                bool as_scipy) const {
    const double* row = of(image);
    std::array<double, kDims> at;
    for (int a = 0; a < kDims; ++a, row += kDims + 1) {
      at[a] = as_scipy ? scipy_row_product<kDims>(row, pixel) : row_product<kDims>(row, pixel);
    }
    if (projective) {
      for (double& position : at) position = project(position, row_product<kDims>(row, pixel));
    }
    return at;
  }

  // A division is long, so kernels share it.
  static __device__ __noinline__ double project(double numerator, double divisor) {
    return projected(numerator, divisor);
  }
};

// A position that is further from 0 than this, or not finite, gets some pixel that is too.
inline constexpr int kTrackReach = 1 << 18;

template <int kDims>
struct Place {
  int pixel[kDims];          // the floor
  float t[kDims], u[kDims];  // as in Displacement

  __device__ __forceinline__ bool in_reach() const {
    unsigned spread = 0;
    for (const int whole : pixel) spread |= unsigned(whole) + kTrackReach;
    return spread < 2 * kTrackReach;
  }
};

// The points of an output that differ along its last axis alone.
template <int kDims>
class Track {
  static constexpr int kLast = kDims - 1;
  static constexpr double kBias = 0x1.8p20;
  static constexpr unsigned kBiasHigh = 0x41380000;  // its high word
  static constexpr float kUnit = 0x1p-32f;           // of its low one

 public:
  // `origin` is where it lies on the other axes.
  __device__ __forceinline__ Track(const Matrices& matrices, int image,
                                   const double (&origin)[kLast])
      : projective_(matrices.projective) {
    const double* row = matrices.of(image);
#pragma unroll
    for (int r = 0; r <= kDims; ++r, row += kDims + 1) {
      if (r == kDims && !projective_) break;
      start_[r] = row[kDims], step_[r] = row[kLast];
      for (int b = 0; b < kLast; ++b) start_[r] = fma(row[b], origin[b], start_[r]);
      if (!projective_) start_[r] += kBias;
    }
  }

  // Of the points at `first`, `first + step` and so on.
  template <int kCount>
  __device__ __forceinline__ void find(double first, double step,
                                       Place<kDims> (&places)[kCount]) const {
    double biased[kCount][kDims];
    for (int k = 0; k < kCount; ++k) {
      const double at = k ? fma(step, double(k), first) : first;
      for (int a = 0; a < kDims; ++a) biased[k][a] = fma(step_[a], at, start_[a]);
    }
    if (projective_) {
      for (int k = 0; k < kCount; ++k) {
        const double inverse = invert(divisor(k ? fma(step, double(k), first) : first));
        for (double& position : biased[k]) position = fma(position, inverse, kBias);
      }
    }
    for (int k = 0; k < kCount; ++k) {
      for (int a = 0; a < kDims; ++a) {
        places[k].pixel[a] = __double2hiint(biased[k][a]) - kBiasHigh;
        const unsigned fraction = __double2loint(biased[k][a]);
        places[k].t[a] = float(fraction) * kUnit, places[k].u[a] = fmaf(~fraction, kUnit, kUnit);
      }
    }
  }

  __device__ __forceinline__ Place<kDims> place(double at) const {
    Place<kDims> places[1];
    find(at, 0, places);
    return places[0];
  }

  // If it is projective.
  __device__ __forceinline__ double divisor(double at) const {
    return fma(step_[kDims], at, start_[kDims]);
  }

 private:
  // A division without its rare cases, for which this gives NaN: 0, infinity, and numbers near
  // them. The estimate has 20 bits, and one step triples those.
  static __device__ __forceinline__ double invert(double value) {
    double estimate;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(estimate) : "d"(value));
    if (__double2hiint(estimate) << 1 == 0) estimate = NAN;
    const double error = fma(-value, estimate, 1.0);
    return fma(fma(error, error, error), estimate, estimate);
  }

  double start_[kDims + 1], step_[kDims + 1];
  bool projective_;
};

}  // namespace pyops::cuda::warp
