// The input's gradient with the same bits on every run, and no floating atomics.
//
// A block owns one tile of a few channels. It sums the terms of the points that touch the tile as
// integers, in the two passes of SharedSums, and writes each pixel once, in its own type.
#include "cuda/accumulate/shared_sums.cuh"
#include "cuda/ops/grid_sample/bins.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kSlots = (1 << kTileBits) + kQuad * kWarp;

template <class Real>
__device__ __forceinline__ SharedSums<Real> tile_sums() {
  return {shared_memory<char>(), kSlots};
}

enum class Pass { measure, add };

// Slots are numbered (channel, z, y, x, quad), where `channel` counts within a quad. After each
// channel comes a spare slot for each lane, which takes the taps that lie in other tiles: that
// costs less than a branch.
template <class Real>
struct Tile {
  using Index = IndexOf<Real>;
  int part, owner;  // part = (slice, owner)
  Index corner[3];
  int used, pitch;  // slots of a channel, without and with the spare ones

  explicit __device__ Tile(const Bins<Real>& bins)
      : used(1 << (bins.pixel_bits + bins.quad_bits)), pitch(used + kWarp) {
    auto [stacked, tile] = bins.tiles.divide(blockIdx.x);
    part = stacked, owner = bins.owners.divide(part).remainder;
    for (int a = 0; a < 3; ++a) {
      const auto [outer, place] = bins.across[a].divide(tile);
      corner[a] = (Index{place} << bins.bits[a]) - bins.shift[a], tile = outer;
    }
  }
};

// A thread writes four elements that are consecutive in memory.
template <class Real>
__device__ __forceinline__ void write_tile(const Bins<Real>& bins, const Tile<Real>& tile,
                                           const Image& result, IndexOf<Real> first_channel) {
  using Offset = OffsetOf<Real>;
  const bool along_channels = result.channel_stride == 1 && bins.channel_bits == 2;
  const int step = along_channels ? tile.pitch : 1 << bins.quad_bits;
  const int quad = threadIdx.x & ((1 << bins.quad_bits) - 1);
  const Offset stride = along_channels ? 1 : result.stride[0];
#pragma unroll 1
  for (int item = threadIdx.x; item < (tile.used << bins.channel_bits) / 4; item += kPointThreads) {
    int rest = item >> bins.quad_bits << (along_channels ? 0 : 2),
        slot = (rest << bins.quad_bits) + quad;
    Offset at[3], offset = 0;
    bool inside = true;
    for (int a = 0; a < 3; rest >>= bins.bits[a++]) {
      at[a] = tile.corner[a] + (rest & ((1 << bins.bits[a]) - 1));
      inside &= at[a] < Offset(result.size[a]), offset += at[a] * Offset(result.stride[a]);
    }
    const Offset channel = first_channel + (quad << bins.channel_bits) + rest;
    if (!inside || channel >= Offset(result.channels)) continue;
    slot += rest * kWarp, offset += channel * Offset(result.channel_stride);
    const Offset room =
        along_channels ? Offset(result.channels) - channel : Offset(result.size[0]) - at[0];
    // Each quarter of a warp starts with another of its four sums, and so with other banks.
    const int swizzle = threadIdx.x % kWarp / (kWarp / 4);
    Pack<Real, 4> totals;
    for (int i = 0; i < 4; ++i) totals[i] = tile_sums<Real>().total(slot + (i ^ swizzle) * step);
    totals = permute_pack<4>(totals, swizzle);
    if (bins.first > 0) {
      const Real* before = shifted(result.as<Real>() + tile.part * result.batch_stride, offset);
      for (unsigned i = 0; i < 4; ++i) totals[i] += i < room ? *shifted(before, i * stride) : 0;
    }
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
  tile_sums<Real>().add(slot, term);
}

// Measures or adds the terms of one point's channels. The stencil is pruned.
template <class Real, class K>
__device__ __forceinline__ void visit_point(const Stencil<Real, K>& stencil,
                                            const Real (&grads)[kQuad], int channels,
                                            const Bins<Real>& bins, const Tile<Real>& tile,
                                            Pass pass) {
  constexpr int kDims = K::kDims, kSide = K::kSide, kRows = kSide == 2 ? 2 : 1;
  const auto sums = tile_sums<Real>();
  const int spare = tile.used + threadIdx.x % kWarp;
  int steps[kDims][kSide];
  for (int a = 0, shift = bins.quad_bits; a < kDims; shift += bins.bits[a++]) {
    for (int k = 0; k < kSide; ++k) {
      const OffsetOf<Real> local = stencil.index[a][k] - tile.corner[a];
      steps[a][k] =
          stencil.index[a][k] >= 0 && local >> bins.bits[a] == 0 ? local << shift : kSlots;
      if (a == 0) steps[a][k] += threadIdx.x & ((1 << bins.quad_bits) - 1);
    }
  }

  // Calls visit(slots, terms) for four taps at a time, so that their atomics overlap.
  constexpr int kCount = kRows * kSide;
  const auto each_term = [&](auto visit) {
    stencil.each_row([&](int y, int z) {
      if (y % kRows) return;
      int slots[kCount];
      Real weights[kCount], terms[kCount];
      for (int i = 0; i < kCount; ++i) {
        const int row = y + i / kSide, x = i % kSide;
        slots[i] = min(steps[0][x] + steps[1][row] + (kDims == 3 ? steps[kDims - 1][z] : 0), spare);
        weights[i] = stencil.weight[0][x] * stencil.row_weight(row, z);
      }
#pragma unroll
      for (int c = 0; c < kQuad; ++c) {
        if (c >= channels) break;
        for (int i = 0; i < kCount; ++i) terms[i] = weights[i] * grads[c];
        visit(slots, terms);
        for (int& slot : slots) slot += tile.pitch;
      }
    });
  };
  if (pass == Pass::measure) {
    return each_term([&](const auto& slots, const auto& terms) {
      for (int i = 0; i < kCount; ++i) sums.measure(slots[i], fabs(terms[i]));
    });
  }
  const bool finite = isfinite((grads[0] * 0 + grads[1] * 0) + (grads[2] * 0 + grads[3] * 0));
  each_term([&](const auto& slots, const auto& terms) {
    if (finite) return sums.add_finite(slots, terms);
    for (int i = 0; i < kCount; ++i) add_rarely(slots[i], terms[i]);
  });
}

// A point's upstream gradients in `count` channels from `first` on, and zeros after them.
template <class Real>
__device__ __forceinline__ Pack<Real, kQuad> read_quad(const Image& upstream,
                                                       const Spot<Real>& spot, IndexOf<Real> first,
                                                       int count) {
  using Offset = OffsetOf<Real>;
  const Offset stride = upstream.channel_stride;
  const Offset place = spot.point * Offset(upstream.stride[0]) + first * stride;
  Pack<Real, kQuad> grads;
  switch_floating(upstream.dtype, [&]<class T>(T) {
    const Picture<T, Real> source(upstream, spot.image);
    for (int c = 0; c < kQuad; ++c) grads[c] = source.read_if(c < count, place + c * stride);
  });
  return grads;
}

// Its primary only lists the points.
template <class Real, class K>
__global__ void __launch_bounds__(kPointThreads, resident_blocks<Real, K>(Work::tiles))
    sum_tile(const __grid_constant__ GridLocator<Real> locator,
             const __grid_constant__ Bins<Real> bins, Image upstream,
             const __grid_constant__ Image result) {
  using Index = IndexOf<Real>;
  const Tile<Real> tile(bins);
  wait_for_primary();
  const unsigned size = bins.size(blockIdx.x);
  const unsigned* list = bins.list(blockIdx.x);
  const Index first_point = Index(bins.first) + tile.owner * bins.numbering.points.value;
  const unsigned step = kPointThreads >> bins.quad_bits,
                 ahead = threadIdx.x % kWarp >> bins.quad_bits;
  const int group_bits = bins.channel_bits + bins.quad_bits;

#pragma unroll 1
  for (Index first = Index(blockIdx.y) << group_bits; first < Index(result.channels);
       first += Index(gridDim.y) << group_bits) {
    const Index channel =
        first + ((threadIdx.x & ((1 << bins.quad_bits) - 1)) << bins.channel_bits);
    const int channels = min(Index(result.channels) - channel, Index{1} << bins.channel_bits);
#pragma unroll 1
    for (int slot = 4 * threadIdx.x; slot < tile.pitch << bins.channel_bits;
         slot += 4 * kPointThreads)
      tile_sums<Real>().template reset<4>(slot);
#pragma unroll 1
    for (Pass pass = Pass::measure; pass <= Pass::add; pass = Pass(int(pass) + 1)) {
      unsigned item = threadIdx.x >> bins.quad_bits, next = item < size ? list[item] : 0;
      __syncthreads();
      // Whole warps go on, since they locate together.
#pragma unroll 1
      for (; item - ahead < size; item += step) {
        const auto spot = bins.numbering.spot(first_point + next, item < size);
        if (item + step < size) next = list[item + step];
        const auto loaded = locator.template load<Any, K>(spot);
        const auto grads = read_quad(upstream, spot, channel, channels);
        visit_point(locator.template locate<Any, K>(spot, loaded).pruned(), grads.at, channels,
                    bins, tile, pass);
      }
    }
    __syncthreads();
    write_tile(bins, tile, result, first);
    __syncthreads();
  }
}

template <class Real, class K>
void launch_tiles(const Context& context, const GridSampleBackward& call) {
  Bins<Real> bins(call, context.spare_bytes);
  const int64_t batch = call.input.batch, points = batch * call.points();
  if (bins.points < points && call.grad_input.batch > 1) {
    launch_tiles<Real, K>(context, call.select(0, batch / 2));
    return launch_tiles<Real, K>(context, call.select(batch / 2, batch - batch / 2));
  }

  const auto locator = locator_of<Real>(call);
  Image result = call.grad_input;
  result.batch_stride = result.channels * result.pixels();
  const int64_t groups = divide_up(result.channels, 1 << (bins.channel_bits + bins.quad_bits));
  const Grid grid{bins.count, kPointThreads, kSlots * SharedSums<Real>::kSlotBytes,
                  std::min<int64_t>(groups, UINT16_MAX)};
  const auto queue = [&](const Array& parts) {
    static_cast<Array&>(result) = parts;
    for (; bins.first < points; bins.first += bins.points) {
      bins.points = std::min(bins.points, points - bins.first);
      const auto lists = fill_bins<K>(context, locator, bins);
      launch_as_dependent(context, sum_tile<Real, K>, grid, locator, bins, call.grad_output,
                          result);
    }
  };
  sum_in_parts<Real>(context, call.grad_input, bins.slices, result.elements(), queue,
                     bins.points < points);
}

}  // namespace

void sum_tiles(const Context& context, const GridSampleBackward& call) {
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
    call.coordinate == DType::f32 ? launch_tiles<float, K>(context, call)
                                  : launch_tiles<double, K>(context, call);
  });
}

}  // namespace pyops::cuda::grid
