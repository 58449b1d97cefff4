// How the kernels for the gradients of the data divide a layer among their blocks.
#pragma once

#include "cuda/ops/deform_conv/source.cuh"

namespace pyops::cuda::deform {

struct Shares {
  Shares(const DeformLayer& layer, const Plan& plan) : slabs(plan.slabs), groups(layer.groups) {}

  Grid grid(const Plan& plan, int64_t shared_bytes) const {
    return {int64_t{plan.tiles} * groups.value * slabs.value, plan.tile_threads(), shared_bytes,
            plan.step_parts};
  }

  Divisor<int> slabs, groups;
};

// What a block works on: some rounds of one slab, at one tile.
struct Share {
  __device__ __forceinline__ Share(const Plan& plan, const Shares& shares) {
    const auto by_slab = shares.slabs.divide(blockIdx.x);
    const auto by_group = shares.groups.divide(by_slab.quotient);
    slab = by_slab.remainder, group = by_group.remainder, tile = by_group.quotient;
    const int slab_steps = min(plan.slab_steps, plan.steps - slab * plan.slab_steps);
    const int first_round = plan.slab_rounds() * blockIdx.y / gridDim.y;
    const int end_round = plan.slab_rounds() * (blockIdx.y + 1) / gridDim.y;
    round = (group * plan.slabs + slab) * plan.slab_rounds() + first_round;
    first = group * plan.steps + slab * plan.slab_steps + 2 * first_round;
    steps = min(2 * end_round, slab_steps) - 2 * first_round;
  }

  // The octet of filters that this lane reads first. In a banded plan it is the only one.
  __device__ __forceinline__ int octet(const Plan& plan) const {
    return plan.band ? slab * plan.width + (quad_lane() & (plan.width - 1)) : quad_lane();
  }

  // Where that is in Buffers::upstream, at this lane's first point.
  template <class T>
  __device__ __forceinline__ int upstream(const Plan& plan) const {
    const int slice =
        (group * plan.tiles + tile) * plan.tile_slices() + threadIdx.x / (kSlicePairs * kQuad);
    return (slice * plan.filter_octets() + octet(plan)) * kOctetPieces<T> + quad_row() % kSlice;
  }

  // This lane's.
  __device__ __forceinline__ Pair pair(const Source& source) const {
    return source.pair(tile * source.plan.tile_pairs + threadIdx.x / kQuad);
  }
  // The tile's first.
  __device__ __forceinline__ Pair corner(const Source& source) const {
    return source.pair(tile * source.plan.tile_pairs);
  }

  __device__ __forceinline__ int piece(const Source& source, int image, int pixel,
                                       int octet) const {
    const Plan& plan = source.plan;
    const int plane = (image * source.groups + group) * plan.slabs + slab;
    return (plane * plan.area + plan.lead + pixel) * plan.width + octet;
  }

  int tile, group, slab;
  int round, first, steps;  // its first round and step, among those of all groups
};

}  // namespace pyops::cuda::deform
