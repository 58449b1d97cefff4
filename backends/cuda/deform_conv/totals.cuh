// The sums of the input's gradient in global memory.
//
// By default they are floats. A deterministic call adds in fixed point, where order does not
// matter. Each pixel of each group has a scale of its own, from a bound on its terms, so a faint
// region keeps its precision next to a strong one. In a banded plan each channel has one, from a
// first pass that only measures the terms. Infinities and NaN are left out of the bounds, and are
// added as floats: their order never matters.
#pragma once

#include <cfloat>

#include "cuda/deform_conv/product.cuh"
#include "cuda/scatter.cuh"

namespace pyops::cuda::deform {

template <class T>
__device__ __forceinline__ float finite_magnitude(T value) {
  const float magnitude = fabsf(widen(value));
  return magnitude <= FLT_MAX ? magnitude : 0;
}

__device__ __forceinline__ float warp_max(float value) {
  for (int step = kWarp / 2; step; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// `piece` is an octet's place in the copy of the input, and `pixel` its place in Buffers::bounds.
class Totals {
 public:
  // A term that a patch has rounded may be up to twice as large.
  Totals(const DeformLayer& layer, const Plan& plan, const Buffers& buffers)
      : sums_(buffers.sums),
        limbs_(buffers.limbs),
        bounds_(buffers.bounds),
        own_bounds_(buffers.own_bounds),
        pieces_(plan.pieces),
        fixed_(2 * layer.points() * layer.taps()) {}

  __device__ __forceinline__ void add(int piece, int pixel, Octet terms, bool hopper) const {
    if (!limbs_) return add_floats(piece, terms, hopper);
    if (measuring) return measure(piece, terms);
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

  bool measuring = false;

 private:
  // A stale bound is too low, and costs only an atomic that was not needed.
  __device__ __forceinline__ void measure(int piece, const Octet& terms) const {
    unsigned* const first = own_bounds_ + int64_t{piece} * kOctet;
    const auto bounds = load_pack<kOctet>(first);
    for (int e = 0; e < kOctet; ++e) {
      const unsigned magnitude = __float_as_uint(finite_magnitude(terms[e]));
      if (magnitude > bounds[e]) atomicMax(first + e, magnitude);
    }
  }

  __device__ __forceinline__ void add_floats(int piece, const Octet& terms, bool hopper) const {
    const auto halves = reinterpret<Pack<Pack<float, 4>, 2>>(terms);
    for (int h = 0; h < 2; ++h) atomic_add(half(piece, h), halves[h], hopper);
  }

  __device__ __forceinline__ float* half(int piece, int which) const {
    return sums_ + 4 * (which * pieces_ + piece);
  }

  __device__ __forceinline__ Pack<unsigned, kOctet> bounds_of(int piece, int pixel) const {
    if (own_bounds_) return fetch_pack<kOctet>(own_bounds_ + int64_t{piece} * kOctet);
    const unsigned bound = min(fetch(bounds_ + pixel), __float_as_uint(FLT_MAX));
    Pack<unsigned, kOctet> bounds;
    for (unsigned& each : bounds.at) each = bound;
    return bounds;
  }

  float* sums_;
  unsigned long long* limbs_;
  const unsigned* bounds_;
  unsigned* own_bounds_;
  int64_t pieces_;
  FixedPoint<float> fixed_;
};

}  // namespace pyops::cuda::deform
