// The sums of the input's gradient in global memory.
//
// By default they are floats. Few patches overlap at a pixel, but any number of cells may come
// there directly, so for float32 those can be compensated. A deterministic call sums in the two
// passes of accumulate/fixed_point.cuh, a whole octet at a time, so that the accesses overlap.
#pragma once

#include "cuda/accumulate/compensated.cuh"
#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/deform_conv/locator.cuh"

namespace pyops::cuda::deform {

// NaN if any value is.
__device__ __forceinline__ float largest_magnitude(const Octet& values) {
  float peak = fabsf(values[0]);
  for (int e = 1; e < kOctet; ++e) {
    if constexpr (kAmpereCode) {
      asm("max.NaN.f32 %0, %1, %2;" : "=f"(peak) : "f"(peak), "f"(fabsf(values[e])));
    } else {
      peak = __int_as_float(
          max(__float_as_int(peak) & INT32_MAX, __float_as_int(values[e]) & INT32_MAX));
    }
  }
  return peak;
}

// `piece` is an octet's place in the copy of the input. The lanes of a quad have neighbouring
// pieces, so an array is cut into planes of what one instruction adds:
//
//   floats, errors   [half of the octet][piece][4]
//   bounds, limbs    [channel of the octet][piece]
class Totals {
 public:
  Totals(const DeformLayer& layer, const Plan& plan, const Buffers& buffers)
      : sums_(buffers.sums),
        errors_(buffers.errors),
        limbs_(buffers.limbs),
        pieces_(plan.pieces),
        fixed_(layer.points() * layer.taps()) {}

  // For the first pass of a deterministic call, in which `add` only raises the bounds.
  Totals measuring() const {
    Totals totals = *this;
    totals.measuring_ = true;
    return totals;
  }

  // Only float32 can be `compensated`.
  __device__ __forceinline__ void add(int piece, const Octet& terms, bool compensated,
                                      bool hopper) const {
    if (!limbs_) {
      const auto halves = reinterpret<Pack<Pack<float, 4>, 2>>(terms);
      if (compensated) {
        return add_compensated(sums_ + half(piece, 0), errors_ + half(piece, 0), half(0, 1), halves,
                               hopper);
      }
      for (int h = 0; h < 2; ++h) atomic_add(sums_ + half(piece, h), halves[h], hopper);
    } else if (measuring_) {
      for (int e = 0; e < kOctet; ++e) atomicMax(bound(piece, e), fixed_.magnitude(terms[e]));
    } else {
      unsigned bounds[kOctet];
      for (int e = 0; e < kOctet; ++e) bounds[e] = fetch(bound(piece, e));
      for (int e = 0; e < kOctet; ++e) {
        atomicAdd(limbs_ + e * pieces_ + piece, fixed_.encode(terms[e], bounds[e])[0]);
      }
    }
  }

  __device__ __forceinline__ Octet read(int piece) const {
    Octet totals;
    if (!limbs_) {
      for (int h = 0; h < 2; ++h) {
        const auto sums = fetch_pack<4>(sums_ + half(piece, h));
        const auto errors = errors_ ? fetch_pack<4>(errors_ + half(piece, h)) : Pack<float, 4>{};
        for (int i = 0; i < 4; ++i) totals[4 * h + i] = sums[i] + errors[i];
      }
      return totals;
    }
    for (int e = 0; e < kOctet; ++e) {
      const long long limb = fetch(limbs_ + e * pieces_ + piece);
      totals[e] = fixed_.decode({limb}, fetch(bound(piece, e)));
    }
    return totals;
  }

 private:
  __device__ __forceinline__ int64_t half(int piece, int which) const {
    return 4 * (which * pieces_ + piece);
  }

  // The bounds take the place of the floats.
  __device__ __forceinline__ unsigned* bound(int piece, int channel) const {
    return reinterpret_cast<unsigned*>(sums_) + channel * pieces_ + piece;
  }

  float *sums_, *errors_;
  unsigned long long* limbs_;
  int64_t pieces_;
  FixedPoint<float> fixed_;
  bool measuring_ = false;
};

// The cell must touch the image.
template <Variant kVariant>
__device__ __forceinline__ void add_directly(const Source& source, const Totals& totals,
                                             const Cell& cell, const Octet& gradients,
                                             bool compensated) {
  const int dims = dims_of<kVariant>(source);
  const int strides[] = {1, source.plan.pitch, source.plane};
#pragma unroll 1
  for (int c = 0; c < 1 << dims; ++c) {
    float weight = 1;
    int at = 0;
    for (int a = 0; a < kAxes<kVariant>; ++a) {
      weight *= cell.weight(a, c >> a & 1);
      at += (cell.first[a] + (c >> a & 1)) * strides[a];
    }
    if (weight == 0) continue;
    Octet terms;
    for (int e = 0; e < kOctet; ++e) terms[e] = weight * cell.mask * gradients[e];
    totals.add(cell.piece + at * source.plan.width, terms, compensated, kOnHopper<kVariant>);
  }
}

}  // namespace pyops::cuda::deform
