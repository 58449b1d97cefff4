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
#include "runtime/workspace.hpp"

namespace pyops::cuda::grid {

inline constexpr int kTileBits = 11;  // of the sums in a tile: 34 KB, so that several fit at once

// Bins are numbered (slice, owner, tile). An owner is an image of the gradient. If it has many more
// points than pixels, they are dealt into slices, or too few blocks would have all the work.
//
// If the lists of all points would not fit in `spare_bytes`, those of one owner can go in rounds.
// Each round has as many slices, and adds to what the one before left.
template <class Real>
struct Bins {
  using Index = IndexOf<Real>;
  using Count = unsigned long long;

  Bins(const GridSampleBackward& call, int64_t spare_bytes) : numbering(call) {
    const Image& result = call.grad_input;
    const int64_t owned = call.input.batch / result.batch * call.points();
    plane_bits = std::bit_width(uint64_t(std::min<int64_t>(result.channels, kQuad) - 1));
    // A tile's sides are 8 pixels at least, unless the image's are shorter.
    int room = kTileBits - plane_bits;
    if (call.grad_output.channels_last()) {
      const int quads = std::bit_width(uint64_t(divide_up(result.channels, kQuad) - 1));
      room -= quad_bits = std::min(quads, room - 3 * call.dims);
    }
    pixel_bits = bits[0] = 2;
    for (int side = 0; side < room; ++side) {
      for (int a = 0; a < call.dims; ++a) {
        if (bits[a] == side && (1 << side) < result.size[a] && pixel_bits < room)
          ++bits[a], ++pixel_bits;
      }
    }
    int64_t tile_count = 1, most_tiles = 1;
    for (int a = 0; a < 3; ++a) {
      // Taps that wrap around a sliver of a last tile would touch three tiles.
      const int64_t size = result.size[a], rest = size % (1 << bits[a]);
      shift[a] = call.padding == Padding::wrap && size > rest && rest > 0 && rest < 3 ? 4 : 0;
      across[a] = divide_up(size + shift[a], 1 << bits[a]);
      tile_count *= across[a].value;
      if (across[a].value > 1 && call.mode != Mode::nearest) most_tiles *= 2;
    }

    // Blocks do best with a few points a thread, until the slices are too many to add quickly.
    constexpr int64_t kSlicePoints = 1024, kMostSlicePoints = 4096, kMostPartial = 1 << 22;
    const int64_t load = owned / tile_count << quad_bits;
    const int64_t best =
        std::max(std::min(load / kSlicePoints, kFewParts), load / kMostSlicePoints);
    const int64_t part_bytes = result.elements() * sizeof(Real);
    const int64_t wanted =
        std::min({best, owned / (2 * result.pixels()), kMostPartial / result.elements(),
                  spare_bytes / 2 / part_bytes});
    slices = std::max<int64_t>(wanted, 1);
    count = slices * result.batch * tile_count;
    if (count > INT32_MAX)
      fail(PYOPS_ERROR_UNSUPPORTED, "the gradient has too many tiles: ", count);
    tiles = tile_count, owners = result.batch;
    // Atomics on one sector take turns, so few counters are spread out.
    spread_bits = std::clamp(20 - int(std::bit_width(uint64_t(count))), 0, 5);

    if (slices > 1 || result.dtype != dtype_of<Real>()) spare_bytes -= slices * part_bytes;
    spare_bytes -= count * (sizeof(Count) + (sizeof(unsigned) << spread_bits));
    const int64_t places = std::max<int64_t>(most_tiles, 2);
    const int64_t point_bytes = places * sizeof(unsigned);
    // A list numbers an owner's points in 32 bits.
    if (owned >= INT32_MAX) spare_bytes = std::min(spare_bytes, INT32_MAX * point_bytes);
    points = items_at_once(owned * result.batch, point_bytes, spare_bytes);
    share = divide_up(places * points, count);
  }

  // Points go a warp's worth at a time, by steps of the golden ratio. So each tile of a smooth warp
  // has its points spread evenly over the slices, whatever the length of a row.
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
  // A thread takes 2^plane_bits channels of a point, and 2^quad_bits threads share the point.
  int plane_bits, quad_bits = 0;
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
};

template <class Real, class K>
__global__ void __launch_bounds__(kPointThreads)
    list_points(const __grid_constant__ Locator<Real> locator,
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
  auto ahead = locator.template load<Any, K::kDims>(next);
#pragma unroll 1
  for (; number - lane < Index(bins.points); number += step) {
    const auto spot = next;
    const auto loaded = ahead;
    next = spot_of(number + step);
    ahead = locator.template load<Any, K::kDims>(next);
    const auto stencil = locator.template locate<Any, K>(spot, loaded);
    const unsigned listed = one_owner ? number : spot.point, slice = bins.slice_of(listed);
    unsigned bin = (slice * bins.owners.value + (one_owner ? 0 : spot.image)) * bins.tiles.value;
    unsigned steps[K::kDims], stride = 1;  // from the first tile on an axis to the other
    unsigned corners = 1;                  // a bit for each tile that the point is yet to join
#pragma unroll
    for (int a = 0; a < K::kDims; ++a) {
      auto low = ~std::make_unsigned_t<Index>{};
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
auto fill_bins(const Context& context, const Locator<Real>& locator, Bins<Real>& bins) {
  using Count = typename Bins<Real>::Count;
  const int64_t cleared = 2 + divide_up(bins.count << bins.spread_bits, 2);
  Workspace<Count> memory(context, cleared + bins.count + divide_up(bins.count * bins.share, 2));
  bins.state = reinterpret_cast<typename Bins<Real>::State*>(memory.get());
  bins.sizes = reinterpret_cast<unsigned*>(bins.state + 1);
  bins.ends = memory.get() + cleared;
  bins.lists = reinterpret_cast<unsigned*>(bins.ends + bins.count);

  run(context, Clear{memory.get(), cleared * sizeof(Count)});
  const auto threads = [&](int waves) {
    return cover(std::min(bins.points, waves * device_of(context).resident_threads));
  };
  launch_as_dependent(context, list_points<Real, K>, threads(2), locator, bins, false);
  launch_as_dependent(context, place_lists<Real>, cover(bins.count), bins);
  launch_as_dependent(context, list_points<Real, K>, threads(1), locator, bins, true);
  return memory;
}

}  // namespace pyops::cuda::grid
