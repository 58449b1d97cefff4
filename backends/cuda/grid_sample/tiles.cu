// The input's gradient with the same bits on every run, and no floating atomics.
//
// A block owns one tile of a few channels. It takes the points that touch the tile through
// ExactSums, and writes each pixel once, in its own type.
#include "cuda/grid_sample/bins.cuh"
#include "cuda/grid_sample/exact_sums.cuh"
#include "cuda/grid_sample/parts.cuh"
#include "cuda/grid_sample/passes.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kSlots = (1 << kTileBits) + kQuad * kWarp;

// Slots are numbered (plane, z, y, x, quad). Each plane ends in a spare slot for each lane, which
// takes the taps that lie in other tiles: that costs less than a branch.
template <class Real>
struct Tile {
  using Index = IndexOf<Real>;
  int part, slice, owner;  // part = (slice, owner)
  Index corner[3];
  int used, pitch;  // slots of a plane, without and with the spare ones

  explicit __device__ Tile(const Bins<Real>& bins)
      : used(1 << (bins.pixel_bits + bins.quad_bits)), pitch(used + kWarp) {
    auto [stacked, tile] = bins.tiles.divide(blockIdx.x);
    part = stacked, slice = bins.owners.quotient(part), owner = part - slice * bins.owners.value;
    for (int a = 0; a < 3; ++a) {
      const auto [outer, place] = bins.across[a].divide(tile);
      corner[a] = (Index{place} << bins.bits[a]) - bins.shift[a], tile = outer;
    }
  }
};

// A thread writes four elements that are consecutive in memory.
template <class Real>
__device__ __noinline__ void write_tile(const Bins<Real>& bins, const Image& result,
                                        IndexOf<Real> first_channel) {
  using Offset = std::make_unsigned_t<IndexOf<Real>>;
  const Tile<Real> tile(bins);
  const ExactSums<Real> sums(shared_memory<char>(), kSlots);
  const bool along_channels = result.channel_stride == 1 && bins.plane_bits == 2;
  const int step = along_channels ? tile.pitch : 1 << bins.quad_bits;
  const int quad = threadIdx.x & ((1 << bins.quad_bits) - 1);
  const Offset stride = along_channels ? 1 : result.stride[0];
#pragma unroll 1
  for (int item = threadIdx.x; item < (tile.used << bins.plane_bits) / 4; item += kPointThreads) {
    int rest = item >> bins.quad_bits << (along_channels ? 0 : 2),
        slot = (rest << bins.quad_bits) + quad;
    Offset at[3], offset = 0;
    bool inside = true;
    for (int a = 0; a < 3; rest >>= bins.bits[a++]) {
      at[a] = tile.corner[a] + (rest & ((1 << bins.bits[a]) - 1));
      inside &= at[a] < Offset(result.size[a]), offset += at[a] * Offset(result.stride[a]);
    }
    const Offset channel = first_channel + (quad << bins.plane_bits) + rest;
    if (!inside || channel >= Offset(result.channels)) continue;
    slot += rest * kWarp, offset += channel * Offset(result.channel_stride);
    const Offset room =
        along_channels ? Offset(result.channels) - channel : Offset(result.size[0]) - at[0];
    Pack<Real, 4> totals;
    for (int i = 0; i < 4; ++i) totals[i] = sums.total(slot + i * step);
    switch_floating(result.dtype, [&]<class T>(T) {
      T* destination = shifted(result.as<T>() + tile.part * result.batch_stride, offset);
      const auto values = narrow<T>(totals);
      if (room >= 4 && stride == 1 && is_aligned(destination, sizeof values))
        return emit_pack(destination, values);
      for (unsigned i = 0; i < 4; ++i) {
        if (i < room) *shifted(destination, i * stride) = values[i];
      }
    });
  }
}

template <class Real>
__device__ __noinline__ void add_rarely(int slot, Real term) {
  ExactSums<Real>(shared_memory<char>(), kSlots).add(slot, term);
}

// Measures or adds the terms of one point's channels.
template <class Real, class K>
__device__ __forceinline__ void visit_point(const Stencil<Real, K>& stencil,
                                            const Real (&grads)[kQuad], int planes,
                                            const Bins<Real>& bins, const Tile<Real>& tile,
                                            bool adding) {
  constexpr int kDims = K::kDims, kSide = K::kSide, kRows = kSide == 2 ? 2 : 1;
  const ExactSums<Real> sums(shared_memory<char>(), kSlots);
  const int spare = tile.used + threadIdx.x % kWarp;
  int steps[kDims][kSide];
  for (int a = 0, shift = bins.quad_bits; a < kDims; shift += bins.bits[a++]) {
    for (int k = 0; k < kSide; ++k) {
      const std::make_unsigned_t<IndexOf<Real>> local = stencil.index[a][k] - tile.corner[a];
      steps[a][k] =
          stencil.index[a][k] >= 0 && local >> bins.bits[a] == 0 ? local << shift : kSlots;
      if (a == 0) steps[a][k] += threadIdx.x & ((1 << bins.quad_bits) - 1);
    }
  }
  const bool finite = isfinite((grads[0] * 0 + grads[1] * 0) + (grads[2] * 0 + grads[3] * 0));

  // Four taps at a time, so that their atomics overlap.
  constexpr int kCount = kRows * kSide;
  stencil.each_row([&](int y, int z) {
    if (y % kRows) return;
    int slots[kCount];
    Real weights[kCount];
    for (int i = 0; i < kCount; ++i) {
      const int row = y + i / kSide, x = i % kSide;
      slots[i] = min(steps[0][x] + steps[1][row] + (kDims == 3 ? steps[kDims - 1][z] : 0), spare);
      weights[i] = stencil.weight[0][x] * stencil.row_weight(row, z);
    }
    const auto each_plane = [&](auto visit) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c) {
        if (c >= planes) break;
        Real terms[kCount];
        for (int i = 0; i < kCount; ++i) terms[i] = weights[i] * grads[c];
        visit(terms);
        for (int& slot : slots) slot += tile.pitch;
      }
    };
    if (!adding) {
      each_plane([&](const auto& terms) {
        for (int i = 0; i < kCount; ++i) sums.measure(slots[i], terms[i]);
      });
    } else if (finite) {
      each_plane([&](const auto& terms) { sums.add_finite(slots, terms); });
    } else {
      each_plane([&](const auto& terms) {
        for (int i = 0; i < kCount; ++i) add_rarely(slots[i], terms[i]);
      });
    }
  });
}

template <class Real, class K>
__global__ void __launch_bounds__(kPointThreads, resident_sum_blocks<Real, K>())
    sum_tile(const __grid_constant__ Locator<Real> locator, const __grid_constant__ Bins<Real> bins,
             Image upstream, const __grid_constant__ Image result) {
  using Index = IndexOf<Real>;
  using Offset = std::make_unsigned_t<Index>;
  const Tile<Real> tile(bins);
  const ExactSums<Real> sums(shared_memory<char>(), kSlots);
  await_leader();
  const unsigned size = bins.size(blockIdx.x);
  const unsigned* list = bins.list(blockIdx.x);
  const Index first_point =
      tile.owner * bins.numbering.points.value + tile.slice * bins.slice_points.value;
  const unsigned step = kPointThreads >> bins.quad_bits,
                 ahead = threadIdx.x % kWarp >> bins.quad_bits;
  const int group_bits = bins.plane_bits + bins.quad_bits;

#pragma unroll 1
  for (Index first = Index(blockIdx.y) << group_bits; first < Index(result.channels);
       first += Index(gridDim.y) << group_bits) {
    const Index channel = first + ((threadIdx.x & ((1 << bins.quad_bits) - 1)) << bins.plane_bits);
    const int planes = min(Index(result.channels) - channel, Index{1} << bins.plane_bits);
    for (int slot = 4 * threadIdx.x; slot < tile.pitch << bins.plane_bits;
         slot += 4 * kPointThreads)
      sums.template reset<4>(slot);
#pragma unroll 1
    for (int adding = 0; adding < 2; ++adding) {
      unsigned item = threadIdx.x >> bins.quad_bits, next = item < size ? list[item] : 0;
      __syncthreads();
#pragma unroll 1
      for (; item - ahead < size; item += step) {
        const auto spot = bins.numbering.spot(first_point + next, item < size);
        if (item + step < size) next = list[item + step];
        const auto loaded = locator.template load<Any, K::kDims>(spot);
        const Offset place =
            spot.point * Offset(upstream.stride[0]) + channel * Offset(upstream.channel_stride);
        Real grads[kQuad];
        switch_floating(upstream.dtype, [&]<class T>(T) {
          const Picture<T, Real> source(upstream, spot.image);
          for (int c = 0; c < kQuad; ++c)
            grads[c] = source.read_if(c < planes, place + c * Offset(upstream.channel_stride));
        });
        visit_point(locator.template locate<Any, K>(spot, loaded), grads, planes, bins, tile,
                    adding);
      }
    }
    __syncthreads();
    write_tile(bins, result, first);
    __syncthreads();
  }
}

template <class Real, class K>
void launch_tiles(const Context& context, const GridSampleBackward& call) {
  const Locator<Real> locator(call);
  Bins<Real> bins(call);
  const auto lists = fill_bins<K>(context, locator, bins);

  Image result = call.grad_input;
  result.batch_stride = result.channels * result.pixels();
  const int64_t groups = divide_up(result.channels, 1 << (bins.plane_bits + bins.quad_bits));
  const Grid grid{bins.count, kPointThreads, kSlots * ExactSums<Real>::kSlotBytes,
                  std::min<int64_t>(groups, UINT16_MAX)};
  sum_parts<Real>(
      context, call.grad_input, bins.slices, result.elements(), [&](const Array& parts) {
        static_cast<Array&>(result) = parts;
        launch_follower(context, sum_tile<Real, K>, grid, locator, bins, call.grad_output, result);
      });
}

}  // namespace

void sum_tiles(const Context& context, const GridSampleBackward& call) {
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call, [&]<class K>(K) {
    call.coordinate == DType::f32 ? launch_tiles<float, K>(context, call)
                                  : launch_tiles<double, K>(context, call);
  });
}

}  // namespace pyops::cuda::grid
