// The input's gradient with the same bits on every run, and no floating atomics.
//
// A block owns one tile of a few channels. It sums the terms of the points that touch the tile as
// integers, and writes each pixel once, in its own type. A look at the points' upstream gradients
// tells whether TieredSums can take them, as it nearly always can, or whether ExactSums must.
#include "cuda/ops/grid_sample/bins.cuh"
#include "cuda/ops/grid_sample/exact_sums.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/ops/grid_sample/tiered_sums.cuh"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kSlots = (1 << kTileBits) + kQuad * kWarp;
using Tiers = TieredSums<kSlots>;
template <class Real>
constexpr bool kHasTiers = sizeof(Real) == 4;

enum class Pass { measure, add, add_to_tiers };

// Slots are numbered (plane, z, y, x, quad). Each plane ends in a spare slot for each lane, which
// takes the taps that lie in other tiles: that costs less than a branch.
template <class Real>
struct Tile {
  using Index = IndexOf<Real>;
  int part, owner;  // part = (slice, owner)
  Index corner[3];
  int used, pitch;  // slots of a plane, without and with the spare ones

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
                                           const Image& result, IndexOf<Real> first_channel,
                                           Tiers tiers) {
  using Offset = std::make_unsigned_t<IndexOf<Real>>;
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
    // Each quarter of a warp starts with another of its four sums, and so with other banks.
    const int turn = threadIdx.x % kWarp / (kWarp / 4);
    Pack<Real, 4> totals;
    const auto read = [&](const auto& sums) {
      for (int i = 0; i < 4; ++i) totals[i] = sums.total(slot + (i ^ turn) * step);
    };
    if (kHasTiers<Real> && tiers) {
      read(tiers);
    } else {
      read(ExactSums<Real>(shared_memory<char>(), kSlots));
    }
    totals = turn_pack<4>(totals, turn);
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
  ExactSums<Real>(shared_memory<char>(), kSlots).add(slot, term);
}

// Measures or adds the terms of one point's channels.
template <class Real, class K>
__device__ __forceinline__ void visit_point(const Stencil<Real, K>& stencil,
                                            const Real (&grads)[kQuad], int planes,
                                            const Bins<Real>& bins, const Tile<Real>& tile,
                                            Pass pass, Tiers tiers) {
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

  // Calls visit(slots, weights, c) for four taps at a time, so that their atomics overlap.
  constexpr int kCount = kRows * kSide;
  const auto each_plane = [&](auto visit) {
    stencil.each_row([&](int y, int z) {
      if (y % kRows) return;
      int slots[kCount];
      Real weights[kCount];
      for (int i = 0; i < kCount; ++i) {
        const int row = y + i / kSide, x = i % kSide;
        slots[i] = min(steps[0][x] + steps[1][row] + (kDims == 3 ? steps[kDims - 1][z] : 0), spare);
        weights[i] = stencil.weight[0][x] * stencil.row_weight(row, z);
      }
#pragma unroll
      for (int c = 0; c < kQuad; ++c) {
        if (c >= planes) break;
        visit(slots, weights, c);
        for (int& slot : slots) slot += tile.pitch;
      }
    });
  };
  if constexpr (kHasTiers<Real>) {
    if (pass == Pass::add_to_tiers) {
      Tiers::Gradient placed[kQuad];
      for (int c = 0; c < kQuad; ++c) placed[c] = tiers.place(grads[c]);
      return each_plane([&](const auto& slots, const auto& weights, int c) {
        Tiers::add(slots, weights, placed[c]);
      });
    }
  }
  const bool finite = isfinite((grads[0] * 0 + grads[1] * 0) + (grads[2] * 0 + grads[3] * 0));
  const auto each_term = [&](auto visit) {
    each_plane([&](const auto& slots, const auto& weights, int c) {
      Real terms[kCount];
      for (int i = 0; i < kCount; ++i) terms[i] = weights[i] * grads[c];
      visit(slots, terms);
    });
  };
  if (pass == Pass::measure) {
    return each_term([&](const auto& slots, const auto& terms) {
      for (int i = 0; i < kCount; ++i) sums.measure(slots[i], terms[i]);
    });
  }
  each_term([&](const auto& slots, const auto& terms) {
    if (finite) return sums.add_finite(slots, terms);
    for (int i = 0; i < kCount; ++i) add_rarely(slots[i], terms[i]);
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
  wait_for_primary();
  const unsigned size = bins.size(blockIdx.x);
  const unsigned* list = bins.list(blockIdx.x);
  const Index first_point = Index(bins.first) + tile.owner * bins.numbering.points.value;
  const unsigned step = kPointThreads >> bins.quad_bits,
                 ahead = threadIdx.x % kWarp >> bins.quad_bits;
  const int group_bits = bins.plane_bits + bins.quad_bits;

#pragma unroll 1
  for (Index first = Index(blockIdx.y) << group_bits; first < Index(result.channels);
       first += Index(gridDim.y) << group_bits) {
    const Index channel = first + ((threadIdx.x & ((1 << bins.quad_bits) - 1)) << bins.plane_bits);
    const int planes = min(Index(result.channels) - channel, Index{1} << bins.plane_bits);
    const auto read_gradients = [&](const Spot<Real>& spot) {
      const Offset place =
          spot.point * Offset(upstream.stride[0]) + channel * Offset(upstream.channel_stride);
      Pack<Real, kQuad> grads;
      switch_floating(upstream.dtype, [&]<class T>(T) {
        const Picture<T, Real> source(upstream, spot.image);
        for (int c = 0; c < kQuad; ++c)
          grads[c] = source.read_if(c < planes, place + c * Offset(upstream.channel_stride));
      });
      return grads;
    };
    // Calls visit(spot), by whole warps.
    const auto each_listed = [&](auto visit) {
      unsigned item = threadIdx.x >> bins.quad_bits, next = item < size ? list[item] : 0;
#pragma unroll 1
      for (; item - ahead < size; item += step) {
        const auto spot = bins.numbering.spot(first_point + next, item < size);
        if (item + step < size) next = list[item + step];
        visit(spot);
      }
    };
    const auto each_four_slots = [&](auto visit) {
#pragma unroll 1
      for (int slot = 4 * threadIdx.x; slot < tile.pitch << bins.plane_bits;
           slot += 4 * kPointThreads)
        visit(slot);
    };

    Tiers tiers;
    if constexpr (kHasTiers<Real>) {
      if (size <= Tiers::kMostPoints) {
        each_four_slots(Tiers::reset);
        Span span;
        each_listed([&](const auto& spot) {
          for (const float grad : read_gradients(spot).at) span.include(spot.live ? grad : 0);
        });
        tiers = Tiers(span.template of_block<kPointThreads>());
      }
    }
    if (!tiers) each_four_slots([&](int slot) { sums.template reset<4>(slot); });
#pragma unroll 1
    for (Pass pass = tiers ? Pass::add_to_tiers : Pass::measure;; pass = Pass::add) {
      if (!tiers) __syncthreads();
      each_listed([&](const auto& spot) {
        const auto loaded = locator.template load<Any, K::kDims>(spot);
        const auto grads = read_gradients(spot);
        visit_point(locator.template locate<Any, K>(spot, loaded), grads.at, planes, bins, tile,
                    pass, tiers);
      });
      if (pass != Pass::measure) break;
    }
    __syncthreads();
    write_tile(bins, tile, result, first, tiers);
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

  const Locator<Real> locator(call);
  Image result = call.grad_input;
  result.batch_stride = result.channels * result.pixels();
  const int64_t groups = divide_up(result.channels, 1 << (bins.plane_bits + bins.quad_bits));
  const Grid grid{bins.count, kPointThreads,
                  kHasTiers<Real> ? Tiers::kBytes : kSlots * ExactSums<Real>::kSlotBytes,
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
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call, [&]<class K>(K) {
    call.coordinate == DType::f32 ? launch_tiles<float, K>(context, call)
                                  : launch_tiles<double, K>(context, call);
  });
}

}  // namespace pyops::cuda::grid
