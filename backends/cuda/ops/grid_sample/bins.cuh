// Lists of the points that touch each tile of the input.
//
// Each list gets an equal share of the room, several times what it needs on average, so one pass
// both counts and lists. Only if a list overflows are all laid out by their sizes and filled again.
#pragma once

#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/parts.hpp"
#include "runtime/carver.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda::grid {

// A tile has 2^kTileBits sums. For floats they take 26 KB, so several blocks fit a multiprocessor.
inline constexpr int kTileBits = 11;

// Bins are numbered (slice, owner, tile). An owner is an image of the gradient. If it has many more
// points than pixels, they are dealt into slices, or too few blocks would have all the work.
//
// An owner's points go in rounds if they are very many. Each round has as many slices, and adds to
// what the one before left.
template <class Real>
struct Bins {
  using Index = IndexOf<Real>;
  using Count = unsigned long long;

  Bins(const GridSampleBackward& call, int64_t spare_bytes)
      : numbering(output_of(call), call.displacement), owners(call.grad_input.batch) {
    cut_tiles(call);
    cut_slices(call);
    cut_rounds(call, spare_bytes);
  }

  // Gives the buffers their places. Returns the bytes, from the first on, that start as zeros.
  int64_t carve(Carver& carver) {
    carver(state, 1), carver(sizes, count << spread_bits);
    const int64_t zeros = carver.bytes();
    carver(ends, count), carver(lists, count * share);
    return zeros;
  }

  // Points go a warp's worth at a time, by steps of the golden ratio. So each tile has
  // smooth points spread evenly over the slices, whatever the length of a row.
  __device__ __forceinline__ unsigned slice_of(unsigned point) const {
    return __umulhi(point / kWarp * 0x9e3779b9u, slices);
  }

  __device__ __forceinline__ unsigned& size(int bin) const { return sizes[bin << spread_bits]; }

  // Once they are listed.
  __device__ __forceinline__ const unsigned* list(int bin) const {
    return lists + (state->overflowed ? ends[bin] - size(bin) : bin * share);
  }

  Numbering<Real> numbering;
  // A tile has 2^bits[a] pixels a side, and the first one starts at -shift[a].
  int bits[3] = {}, shift[3], pixel_bits;
  // A thread takes 2^channel_bits channels of a point, and 2^quad_bits threads share the point.
  int channel_bits, quad_bits = 0;
  Divisor<int> across[3], tiles, owners;
  int64_t first = 0, points;  // of the round, counted through the batch
  int64_t slices, count, share;
  int spread_bits;

  struct State {
    Count overflowed, used;
  }* state;
  unsigned* sizes;
  Count* ends;
  unsigned* lists;  // of points, counted from their owner's first in the round

 private:
  // Tiles are as near to squares or cubes as the image allows.
  void cut_tiles(const GridSampleBackward& call) {
    constexpr int kLeastSideBits = 3;  // unless the image's sides are shorter
    const Image& result = call.grad_input;
    channel_bits = std::bit_width(uint64_t(std::min<int64_t>(result.channels, kQuad) - 1));
    int room = kTileBits - channel_bits;
    if (call.grad_output.channels_last()) {
      const int quads = std::bit_width(uint64_t(divide_up(result.channels, kQuad) - 1));
      room -= quad_bits = std::min(quads, room - kLeastSideBits * call.dims);
    }
    pixel_bits = bits[0] = 2;  // a thread writes four pixels of a row
    for (int side = 0; side < room; ++side) {
      for (int a = 0; a < call.dims; ++a) {
        if (bits[a] == side && (1 << side) < result.size[a] && pixel_bits < room)
          ++bits[a], ++pixel_bits;
      }
    }
    count = result.batch;
    for (int a = 0; a < 3; ++a) {
      // Taps that wrap around a sliver of a last tile would touch three tiles.
      const int64_t size = result.size[a], rest = size % (1 << bits[a]);
      shift[a] = call.padding == Padding::wrap && size > rest && rest > 0 && rest < 3 ? 4 : 0;
      across[a] = divide_up(size + shift[a], 1 << bits[a]);
      count *= across[a].value;
    }
    if (count > INT32_MAX)
      fail(PYOPS_ERROR_UNSUPPORTED, "the gradient has too many tiles: ", count);
    tiles = count / result.batch;
  }

  // Blocks do best with a few points a thread, until the slices are too many to add quickly.
  void cut_slices(const GridSampleBackward& call) {
    constexpr int64_t kSlicePoints = 1024, kMostSlicePoints = 4096;
    constexpr int64_t kMostPartialSums = 1 << 22;  // of all slices together
    const Image& result = call.grad_input;
    const int64_t owned = call.input.batch / result.batch * call.points();
    const int64_t load = owned / tiles.value << quad_bits;
    const int64_t best =
        std::max(std::min(load / kSlicePoints, kFewParts), load / kMostSlicePoints);
    slices = std::max<int64_t>(
        std::min({best, owned / (2 * result.pixels()), kMostPartialSums / result.elements()}), 1);
    count *= slices;
    // Atomics on one sector wait for each other, so few counters are spread out, over up to 4 MB.
    spread_bits = std::clamp(20 - int(std::bit_width(uint64_t(count))), 0, 5);
  }

  // The lists keep to `spare_bytes`, as long as a round has enough points to fill the card, and to
  // pay for its pass over the gradient.
  void cut_rounds(const GridSampleBackward& call, int64_t spare_bytes) {
    constexpr int64_t kFewestPoints = 1 << 21;
    int64_t places = 1;  // that a point may need: two on each axis with several tiles
    for (const auto& tiles_across : across)
      places *= tiles_across.value > 1 && call.mode != Mode::nearest ? 2 : 1;
    places = std::max<int64_t>(places, 2);
    const int64_t fitting = spare_bytes / (places * int64_t{sizeof *lists});
    // A list numbers the points of a round in 32 bits.
    const int64_t most =
        std::clamp<int64_t>(std::max(fitting, call.grad_input.pixels()), kFewestPoints, INT32_MAX);
    const int64_t all = call.input.batch * call.points();
    points = divide_up(all, divide_up(all, most));
    share = divide_up(places * points, count);
  }
};

template <class Real, class K>
__global__ void __launch_bounds__(kPointThreads)
    list_points(const __grid_constant__ GridLocator<Real> locator,
                const __grid_constant__ Bins<Real> bins, bool again) {
  using Index = IndexOf<Real>;
  allow_dependent_launch();
  wait_for_primary();
  if (again && !bins.state->overflowed) return;
  const bool one_owner = bins.owners.value == 1;
  const int lane = threadIdx.x % kWarp;
  const Index step = gridDim.x * blockDim.x;
  const auto spot_of = [&](Index number) {
    return bins.numbering.spot(Index(bins.first) + number, number < Index(bins.points));
  };
  Index number = thread_index();
  auto next = spot_of(number);
  auto ahead = locator.template load<Any, K>(next);
#pragma unroll 1
  for (; number - lane < Index(bins.points); number += step) {
    const auto spot = next;
    const auto loaded = ahead;
    next = spot_of(number + step);
    ahead = locator.template load<Any, K>(next);
    const auto stencil = locator.template locate<Any, K>(spot, loaded);
    const unsigned listed = one_owner ? number : spot.point, slice = bins.slice_of(listed);
    unsigned bin = (slice * bins.owners.value + (one_owner ? 0 : spot.image)) * bins.tiles.value;
    unsigned steps[K::kDims], stride = 1;  // from the first tile on an axis to the other
    unsigned corners = 1;                  // a bit for each tile that the point is yet to join
#pragma unroll
    for (int a = 0; a < K::kDims; ++a) {
      auto low = ~OffsetOf<Real>{};
      Index high = -1;
      for (const Index index : stencil.index[a])
        low = min(low, decltype(low)(index)), high = max(high, index);
      const unsigned tile = (low + bins.shift[a]) >> bins.bits[a];
      const unsigned other = K::kSide > 1 ? (high + bins.shift[a]) >> bins.bits[a] : tile;
      bin += tile * stride, steps[a] = (other - tile) * stride;
      corners = high < 0 ? 0 : steps[a] ? corners | corners << (1 << a) : corners;
      stride *= bins.across[a].value;
    }

#pragma unroll 1
    for (unsigned active; (active = __ballot_sync(kAllLanes, corners)); corners &= corners - 1) {
      if (!corners) continue;
      const int corner = __ffs(corners) - 1;
      unsigned target = bin;
      for (int a = 0; a < K::kDims; ++a) target += corner >> a & 1 ? steps[a] : 0;
      const unsigned peers = __match_any_sync(active, target);
      const int rank = __popc(peers & ((1u << lane) - 1)), leader = __ffs(peers) - 1;
      if (again) {
        const auto start = rank == 0 ? atomicAdd(bins.ends + target, __popc(peers)) : 0;
        bins.lists[__shfl_sync(active, start, leader) + rank] = listed;
        continue;
      }
      const unsigned start = rank == 0 ? atomicAdd(&bins.size(target), __popc(peers)) : 0;
      const unsigned place = __shfl_sync(active, start, leader) + rank;
      if (place < bins.share) bins.lists[target * bins.share + place] = listed;
      if (place == bins.share) bins.state->overflowed = 1;
    }
  }
}

// Lists may lie in any order, so a warp takes their room from a counter and needs no scan.
template <class Real>
__global__ void place_lists(const __grid_constant__ Bins<Real> bins) {
  allow_dependent_launch();
  wait_for_primary();
  if (!bins.state->overflowed) return;
  const int64_t bin = thread_index();
  const unsigned size = bin < bins.count ? bins.size(bin) : 0;
  const int lane = threadIdx.x % kWarp;
  typename Bins<Real>::Count end = size;
  for (int step = 1; step < kWarp; step *= 2) {
    const auto before = __shfl_up_sync(kAllLanes, end, step);
    if (lane >= step) end += before;
  }
  const auto taken = lane == kWarp - 1 ? atomicAdd(&bins.state->used, end) : 0;
  const auto base = __shfl_sync(kAllLanes, taken, kWarp - 1);
  if (bin < bins.count) bins.ends[bin] = base + end - size;
}

// Fills `bins`, whose lists last as long as the result.
template <class K, class Real>
auto fill_bins(const Context& context, const GridLocator<Real>& locator, Bins<Real>& bins) {
  Carver sizer(kPackBytes);
  bins.carve(sizer);
  Workspace<char> memory(context, sizer.bytes());
  Carver carver(kPackBytes, memory.get());
  run(context, Clear{memory.get(), std::size_t(bins.carve(carver))});
  const auto threads = [&](int waves) {
    return cover(std::min(bins.points, waves * device_of(context).resident_threads));
  };
  launch_as_dependent(context, list_points<Real, K>, threads(2), locator, bins, false);
  launch_as_dependent(context, place_lists<Real>, cover(bins.count), bins);
  launch_as_dependent(context, list_points<Real, K>, threads(1), locator, bins, true);
  return memory;
}

}  // namespace pyops::cuda::grid
