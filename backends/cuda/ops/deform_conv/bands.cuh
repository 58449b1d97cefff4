// The weights of a banded plan (plan.hpp), which are applied without tensor cores.
//
// Those would multiply by the zeros off the bands, and so carry a NaN from one group to the next.
// A channel meets only the filters whose numbers differ from its own in the low bits, and they are
// in its own octet. Diagonal d of a slot holds the weights between each channel e and filter e ^ d.
#pragma once

#include "cuda/ops/deform_conv/source.cuh"

namespace pyops::cuda::deform {

// The first of a diagonal's two pieces in Buffers::weights. The other is kQuad further.
__device__ __forceinline__ int diagonal_piece(const Plan& plan, int step, int d, int lane) {
  return (step * plan.band + d) * 2 * kQuad + lane;
}

// Calls action(channel, filter, weight) for this lane's slot. Steps count through all groups.
template <class Action>
__device__ __forceinline__ void for_each_weight(const Source& source, int step,
                                                const Action& action) {
  const uint4* first = source.buffers.weights + diagonal_piece(source.plan, step, 0, quad_lane());
#pragma unroll
  for (int d = 0; d < kOctet; ++d, first += 2 * kQuad) {
    if (std::has_single_bit(unsigned(d)) && d == source.plan.band) break;
    const auto weights = reinterpret<Octet>(Pack<uint4, 2>{load(first), load(first + kQuad)});
    for (int e = 0; e < kOctet; ++e) action(e, e ^ d, weights[e]);
  }
}

// The upstream gradient of this lane's octet of filters, at its two points.
struct BandUpstream {
  // `first` is a piece of Buffers::upstream.
  template <class T>
  static __device__ __forceinline__ BandUpstream load(const Source& source, int first) {
    BandUpstream upstream;
    for (int p = 0; p < 2; ++p) {
      const auto* piece =
          reinterpret_cast<const Piece*>(source.buffers.upstream) + first + kWarpQuads * p;
      Terms<T> terms;
      for (int t = 0; t < kTerms<T>; ++t) terms[t] = fetch(piece + t * kSlice);
      upstream.at[p] = join<T>(terms);
    }
    return upstream;
  }

  // The column gradients of one step, in the first half of the sums.
  __device__ __forceinline__ Sums weigh(const Source& source, int step) const {
    Sums sums;
    for_each_weight(source, step, [&](int channel, int filter, float weight) {
      for (int p = 0; p < 2; ++p) sums.at[Sums::index(p, channel)] += weight * at[p][filter];
    });
    return sums;
  }

  Octet at[2];
};

}  // namespace pyops::cuda::deform
