// The input's gradient of a banded plan, with the same bits on every run.
//
// Its column gradients cost a few multiplications each, so the time goes into adding them up. One
// pass over the cells bounds their terms, with one atomic for a whole octet and cell. Another sums
// them in a patch (band_patch.cuh), which has all the shared memory. The few cells that the patch
// does not take go to the totals directly.

#include "cuda/ops/deform_conv/band_patch.cuh"
#include "cuda/ops/deform_conv/bands.cuh"
#include "cuda/ops/deform_conv/share.cuh"

namespace pyops::cuda::deform {
namespace {

constexpr Variant kVariant = Variant::general;

struct Spreading {
  Totals totals;
  BandRules rules;
  Shares shares;
  PatchPixels pixels;
  bool hopper;
};

// What a lane reads once, since it has the same points and channels in every step.
template <class T>
struct Lane {
  __device__ __forceinline__ Lane(const Source& source, const Share& share)
      : pair(share.pair(source)),
        upstream(BandUpstream::load<T>(source, share.upstream<T>(source.plan))) {
    const Plan& plan = source.plan;
    const int filter = share.group * plan.filters + share.octet(plan) * kOctet;
    const Octet peaks = fetch_pack<kOctet>(source.buffers.peaks + filter);
    for (int p = 0; p < 2; ++p) {
      Octet& sums = bounds[p];
      for (int e = 0; e < kOctet; ++e) sums[e] = finite_magnitude(upstream.at[p][e]) * peaks[e];
#pragma unroll
      for (int bit = 1; bit < kOctet; bit *= 2) {
        const Octet before = sums;
        for (int e = 0; e < kOctet; ++e) sums[e] += bit < plan.band ? before[e ^ bit] : 0;
      }
      for (float& sum : sums.at) sum = fminf(sum, FLT_MAX);
    }
  }

  // Calls action(step, cells) for each of the block's steps, with the next one's loads on their
  // way.
  template <class Action>
  __device__ __forceinline__ void for_each_step(const Source& source, const Share& share,
                                                Locator<T, kVariant>& locator,
                                                const Action& action) const {
#pragma unroll 1
    for (int step = share.first; step < share.first + share.steps; ++step) {
      const Slot next = source.slot(step + 1);
      const Cell cells[2] = {locator.find(0), locator.find(1)};
      locator.request(pair, next);
      action(step, cells);
    }
  }

  Pair pair;
  BandUpstream upstream;
  // On the finite column gradients of each point: the sum over the band's filters of |upstream|
  // times the filter's largest weight.
  Octet bounds[2];
};

// Raises eight bfloat16 numbers in global memory, none of which is negative.
__device__ __forceinline__ void raise(Piece* marks, const Piece& bounds, bool hopper) {
  if constexpr (kHopperCode) {
    if (hopper) {
      asm volatile("red.global.max.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(marks),
                   "r"(bounds[0]), "r"(bounds[1]), "r"(bounds[2]), "r"(bounds[3]));
      return;
    }
  }
  // A stale mark is too low, and costs only another attempt.
  Piece seen = load_pack<4>(marks->at);
  for (int w = 0; w < 4; ++w) {
    for (unsigned raised; (raised = __vmaxu2(seen[w], bounds[w])) != seen[w];) {
      const unsigned found = atomicCAS(marks->at + w, seen[w], raised);
      seen[w] = found == seen[w] ? raised : found;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostTileThreads)
    mark_bands(const __grid_constant__ Source source, const __grid_constant__ Spreading op) {
  const Plan& plan = source.plan;
  const Share share(plan, op.shares);
  if (share.steps <= 0) return;
  const Lane<T> lane(source, share);
  Locator<T, kVariant> locator(source);
  locator.request(lane.pair, source.slot(share.first));
  lane.for_each_step(source, share, locator, [&](int, const Cell(&cells)[2]) {
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Cell& cell = cells[p];
      if (!touches_image<kVariant>(source, cell)) continue;
      // Only the exponents count, so most marks have reached these already.
      const auto exponent = [&](int e) {
        const float bound = lane.bounds[p][e] * finite_magnitude(cell.mask);
        return __float_as_uint(fminf(bound, FLT_MAX)) & 0x7f800000u;
      };
      Piece bounds;
      for (int w = 0; w < 4; ++w) bounds[w] = exponent(2 * w) >> 16 | exponent(2 * w + 1);
      const int last = cell.first[2] * source.plane + cell.first[1] * plan.pitch + cell.first[0] +
                       plan.lead / kBorder;
      raise(reinterpret_cast<Piece*>(source.buffers.marks) + (cell.piece + last * plan.width),
            bounds, op.hopper);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kMostTileThreads, 1)
    spread_band_tiles(const __grid_constant__ Source source, const __grid_constant__ Spreading op) {
  const Share share(source.plan, op.shares);
  if (share.steps <= 0) return;
  const Lane<T> lane(source, share);
  Locator<T, kVariant> locator(source);
  locator.request(lane.pair, source.slot(share.first));
  const Pair corner = share.corner(source);
  const BandPatch patch(source, op.rules, {source, corner, lane.pair}, lane.bounds);

  lane.for_each_step(source, share, locator, [&](int step, const Cell(&cells)[2]) {
    const Sums sums = lane.upstream.weigh(source, step);
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Octet gradients = sums.octet(p);
      if (!patch.add(p, cells[p], gradients) && largest_magnitude(gradients) * cells[p].mask != 0) {
        add_directly<kVariant>(source, op.totals, 0, cells[p], gradients, op.hopper);
      }
      __syncwarp();
    }
  });
  patch.for_each_sum(op.pixels, [&](const PatchPixel& pixel, int octet, const Octet& sums) {
    op.totals.add(share.piece(source, corner.image + pixel.image, pixel.in_image, octet), 0, sums,
                  op.hopper);
  });
}

}  // namespace

void spread_bands(const Context& context, const DeformConvBackward& op, const Plan& plan,
                  const Buffers& buffers) {
  const Source source(op, plan, buffers);
  const Spreading spreading{
      {op, plan, buffers}, {op, plan}, {op, plan}, plan, device_of(context).hopper};
  with_type<float, Half, BFloat16>(op.input.dtype, [&]<class T>(T) {
    launch(context, mark_bands<T>, spreading.shares.grid(plan, 0), source, spreading);
    gather_marks(context, op, plan, buffers);
    launch(context, spread_band_tiles<T>, spreading.shares.grid(plan, BandPatch::bytes(plan)),
           source, spreading);
  });
}

}  // namespace pyops::cuda::deform
