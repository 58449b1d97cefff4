// Bounds on the terms of the input's gradient, which give a deterministic call its scales.
//
// They come from the magnitudes of the upstream gradient and of the weights, and take no product.
#pragma once

#include <utility>

#include "cuda/ops/deform_conv/locator.cuh"
#include "cuda/ops/deform_conv/tiling.cuh"
#include "cuda/ops/deform_conv/totals.cuh"

namespace pyops::cuda::deform {

// From the first of a packed octet's terms.
template <class T>
__device__ __forceinline__ Octet finite_magnitudes(const uint4* piece) {
  using Term = std::conditional_t<kIsHalf<T>, T, BFloat16>;
  const auto values = reinterpret<Pack<Term, kOctet>>(__ldg(piece));
  Octet magnitudes;
  for (int e = 0; e < kOctet; ++e) magnitudes[e] = finite_magnitude(values[e]);
  return magnitudes;
}

inline constexpr int kMarkers = 16;  // threads for each pair

// No column gradient of a point exceeds the sum over the filters of |upstream| times the filter's
// largest weight. A block finds that for a slice of points, and leaves it at the last corner of
// each of their cells. The threads of a pair share the filters, and then the taps.
template <class T>
__global__ void __launch_bounds__(kSlicePairs* kMarkers)
    mark_cells(const __grid_constant__ Tiling tiling, const __grid_constant__ Source source,
               Divisor<int> point_slices) {
  __shared__ float shares[kMarkers][2][kSlicePairs];
  const Plan& plan = source.plan;
  const Buffers& buffers = source.buffers;
  const int own = threadIdx.x % kSlicePairs, marker = threadIdx.x / kSlicePairs;
  const auto [group, slice] = point_slices.divide(blockIdx.x);
  const Pair pair = source.pair(slice * kSlicePairs + own);

  float bounds[2] = {};
#pragma unroll 1
  for (int octet = marker; octet < plan.filter_octets(); octet += kMarkers) {
    const uint4* first = buffers.upstream + upper_row(own) +
                         int64_t{blockIdx.x * plan.filter_octets() + octet} * kOctetPieces<T>;
    const int filter = group * plan.filters + octet * kOctet;
    const Octet peaks = gather(buffers.peaks + filter, 1, plan.filters - octet * kOctet);
    for (int p = 0; p < 2; ++p) {
      const Octet magnitudes = finite_magnitudes<T>(first + kWarpQuads * p);
      for (int e = 0; e < kOctet; ++e) bounds[p] += magnitudes[e] * peaks[e];
    }
  }
  for (int p = 0; p < 2; ++p) shares[marker][p][own] = std::exchange(bounds[p], 0);
  __syncthreads();
  for (const auto& share : shares) bounds[0] += share[0][own], bounds[1] += share[1][own];

  unsigned* const marks = buffers.marks + (pair.image * source.groups + group) * plan.area +
                          plan.lead + plan.lead / kBorder;
  Locator<T, Variant::general> locator(source);
#pragma unroll 1
  for (int i = marker; i < tiling.group_segments * tiling.taps.value; i += kMarkers) {
    const auto [segment, tap] = tiling.taps.divide(i);
    const Slot slot = tiling.slot(group, {segment * plan.segment_octets, tap});
    locator.request(pair, slot);
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Cell cell = locator.find(p);
      if (!touches_image<Variant::general>(source, cell)) continue;
      unsigned* mark =
          marks + cell.first[2] * source.plane + cell.first[1] * plan.pitch + cell.first[0];
      // Up to the next power of two, which most marks have reached already.
      const unsigned bound =
          __float_as_uint(fminf(bounds[p], FLT_MAX) * finite_magnitude(cell.mask)) | 0x7fffffu;
      if (bound > *mark) atomicMax(mark, bound);
    }
  }
}

// Fills Buffers::bounds for a plan that is not banded, after `pack`.
inline void find_bounds(const Context& context, const DeformLayer& layer, const Source& source) {
  const Plan& plan = source.plan;
  const Buffers& buffers = source.buffers;
  with_type<float, Half, BFloat16>(layer.input.dtype, [&]<class T>(T) {
    launch(context, mark_cells<T>, {layer.groups * plan.point_slices(), kSlicePairs * kMarkers},
           {layer, plan}, source, plan.point_slices());
  });
  gather_marks(context, layer, plan, buffers);
}

}  // namespace pyops::cuda::deform
