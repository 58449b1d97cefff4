// The sums of the input's gradient in global memory.
//
// By default they are floats. A deterministic call adds in fixed point, where order does not
// matter. Each pixel of each group has a scale of its own, from a bound on its terms, so a faint
// region keeps its precision next to a strong one. In a banded plan each channel of a pixel has
// one. Infinities and NaN are left out of the bounds, and are added as floats: their order never
// matters.
#pragma once

#include <cfloat>

#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/deform_conv/locator.cuh"

namespace pyops::cuda::deform {

template <class T>
__device__ __forceinline__ float finite_magnitude(T value) {
  const float magnitude = fabsf(widen(value));
  return magnitude <= FLT_MAX ? magnitude : 0;
}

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

// Of numbers that are not negative.
__device__ __forceinline__ float warp_max(float value) {
  return __int_as_float(cuda::warp_max(__float_as_int(value)));
}

// `piece` is an octet's place in the copy of the input, and `pixel` its place in Buffers::bounds
// unless the plan is banded.
class Totals {
 public:
  // A term that a patch has rounded may be up to twice as large.
  Totals(const DeformLayer& layer, const Plan& plan, const Buffers& buffers)
      : sums_(buffers.sums),
        limbs_(buffers.limbs),
        bounds_(buffers.bounds),
        banded_(plan.band),
        pieces_(plan.pieces),
        fixed_(2 * layer.points() * layer.taps()) {}

  __device__ __forceinline__ void add(int piece, int pixel, Octet terms, bool hopper) const {
    if (!limbs_) return add_floats(piece, terms, hopper);
    const auto bounds = bounds_of(piece, pixel);
    bool finite = true;
    for (int e = 0; e < kOctet; ++e) {
      finite &= isfinite(terms[e]);
      atomicAdd(limbs_ + e * pieces_ + piece,
                fixed_.encode(isfinite(terms[e]) ? terms[e] : 0, bounds[e])[0]);
      if (isfinite(terms[e])) terms[e] = 0;
    }
    if (!finite) add_floats(piece, terms, hopper);
  }

  __device__ __forceinline__ Octet read(int piece, int pixel) const {
    Octet totals = reinterpret<Octet>(
        Pack<Pack<float, 4>, 2>{fetch_pack<4>(half(piece, 0)), fetch_pack<4>(half(piece, 1))});
    if (!limbs_) return totals;
    const auto bounds = bounds_of(piece, pixel);
    for (int e = 0; e < kOctet; ++e) {
      const long long limb = fetch(limbs_ + e * pieces_ + piece);
      totals[e] += fixed_.decode({limb}, bounds[e]);
    }
    return totals;
  }

 private:
  __device__ __forceinline__ void add_floats(int piece, const Octet& terms, bool hopper) const {
    const auto halves = reinterpret<Pack<Pack<float, 4>, 2>>(terms);
    for (int h = 0; h < 2; ++h) atomic_add(half(piece, h), halves[h], hopper);
  }

  __device__ __forceinline__ float* half(int piece, int which) const {
    return sums_ + 4 * (which * pieces_ + piece);
  }

  __device__ __forceinline__ Pack<unsigned, kOctet> bounds_of(int piece, int pixel) const {
    if (banded_) {
      const auto brief =
          fetch_pack<kOctet>(reinterpret_cast<const BFloat16*>(bounds_) + piece * int64_t{kOctet});
      return reinterpret<Pack<unsigned, kOctet>>(widen(brief));
    }
    const unsigned bound = min(fetch(bounds_ + pixel), __float_as_uint(FLT_MAX));
    Pack<unsigned, kOctet> bounds;
    for (unsigned& each : bounds.at) each = bound;
    return bounds;
  }

  float* sums_;
  unsigned long long* limbs_;
  const unsigned* bounds_;
  bool banded_;
  int64_t pieces_;
  FixedPoint<float> fixed_;
};

// `pixel` is the image's first, as Totals counts them.
template <Variant kVariant>
__device__ __forceinline__ void add_directly(const Source& source, const Totals& totals, int pixel,
                                             const Cell& cell, const Octet& gradients,
                                             bool hopper = kOnHopper<kVariant>) {
  const int dims = dims_of<kVariant>(source);
  const int strides[] = {1, source.plan.pitch, source.plane};
  if (!touches_image<kVariant>(source, cell)) return;
#pragma unroll 1
  for (int c = 0; c < 1 << dims; ++c) {
    float weight = cell.mask;
    int at = 0;
    for (int a = 0; a < kAxes<kVariant>; ++a) {
      weight *= c >> a & 1 ? cell.fraction[a] : 1 - cell.fraction[a];
      at += (cell.first[a] + (c >> a & 1)) * strides[a];
    }
    Octet terms;
    for (int e = 0; e < kOctet; ++e) terms[e] = weight * gradients[e];
    totals.add(cell.piece + at * source.plan.width, pixel + at, terms, hopper);
  }
}

}  // namespace pyops::cuda::deform
