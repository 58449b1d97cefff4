// The input's gradient with the same bits on every run, and no floating atomics.
//
// Points are first listed by the tiles of the input that they touch. A block then owns one tile of
// a few channels: it takes the tile's list through ExactSums, and writes each pixel once, in its
// own type. Where an image has many more points than pixels, slices of them are summed apart.
#include "cuda/grid_sample/exact_sums.cuh"
#include "cuda/grid_sample/parts.cuh"
#include "cuda/grid_sample/passes.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kThreads = 256;

// Bins are numbered (slice, owner, tile). An owner is an image of the gradient.
template <class Real>
struct Bins {
  using Index = IndexOf<Real>;

  Bins(const GridSampleBackward& call) : shared(call.grad_input.batch < call.input.batch) {
    const Image& result = call.grad_input;
    plane_bits = std::bit_width(uint64_t(std::min<int64_t>(result.channels, kQuad) - 1));
    // 24 KB of sums let eight blocks share a multiprocessor. A tile's sides are 8 pixels at least.
    const int room = knob("TB", 11) - plane_bits;
    if (call.grad_output.channels_last()) {
      const int quads = std::bit_width(uint64_t(divide_up(result.channels, kQuad) - 1));
      quad_bits = std::min({quads, room - 3 * call.dims, knob("TQ", 2)});
    }
    pixel_bits = bits[0] = 2;
    for (int side = 0; side < room; ++side) {
      for (int a = 0; a < call.dims; ++a) {
        const bool grows = bits[a] == side && (1 << side) < result.size[a];
        if (grows && pixel_bits + quad_bits < room) ++bits[a], ++pixel_bits;
      }
    }
    int64_t tile_count = 1;
    for (int a = 0; a < 3; ++a) {
      // Taps that wrap around a sliver of a last tile would touch three tiles.
      const int64_t size = result.size[a], rest = size % (1 << bits[a]);
      shift[a] = call.padding == Padding::wrap && size > rest && rest > 0 && rest < 3 ? 4 : 0;
      across[a] = divide_up(size + shift[a], 1 << bits[a]);
      tile_count *= across[a].value;
      if (across[a].value > 1 && call.mode != Mode::nearest) most_tiles *= 2;
    }

    constexpr int64_t kBlockWork = 16 * kThreads, kMostPartial = 1 << 22;
    const int64_t owned = call.input.batch / result.batch * call.points();
    const int64_t wanted = std::min({(owned / tile_count << quad_bits) / kBlockWork,
                                     owned / (2 * result.pixels()), kMostPartial / result.elements()});
    slice_points = std::min<int64_t>(divide_up(owned, std::max<int64_t>(wanted, 1)), INT32_MAX);
    slices = divide_up(owned, slice_points.value);
    count = slices * result.batch * tile_count;
    if (count > INT32_MAX) fail(PYOPS_ERROR_UNSUPPORTED, "the gradient has too many tiles: ", count);
    tiles = tile_count, owners = result.batch;
    points = call.points(), width = call.size[0], height = call.size[1];
  }

  // Points are numbered through the whole batch.
  __device__ __forceinline__ Spot<Index> spot(Index number, bool displacement) const {
    const auto [image, point] = points.divide(number);
    if (!displacement) return {image, {}, point};
    const auto [line, x] = width.divide(point);
    const auto [z, y] = height.divide(line);
    return {image, {x, y, z}, point};
  }

  bool shared;
  // A tile has 2^bits[a] pixels a side, and its first one starts at -shift[a].
  int bits[3] = {}, shift[3], pixel_bits;
  // A thread takes 2^plane_bits channels of a point, and 2^quad_bits threads share the point.
  int plane_bits, quad_bits = 0;
  int most_tiles = 1;  // that a point touches
  Divisor<int> across[3], tiles, owners;
  Divisor<Index> points, width, height, slice_points;
  int64_t slices, count;

  unsigned* sizes;
  unsigned long long* ends;  // of each bin's list
  unsigned* lists;           // of points, counted from the start of their slice
};

// Runs twice: to count each bin's points, and then to list them.
template <class Real, class K>
__global__ void __launch_bounds__(kThreads)
    bin_points(const __grid_constant__ Locator<Real> locator, const __grid_constant__ Bins<Real> bins,
               IndexOf<Real> count, bool listing) {
  const IndexOf<Real> number = thread_index();
  const auto spot = bins.spot(number, locator.displacement);
  const auto stencil = locator.template locate<K>(spot, number < count);
  const auto [slice, listed] = bins.slice_points.divide(bins.shared ? number : spot.point);
  int bin = (slice * bins.owners.value + (bins.shared ? 0 : spot.image)) * bins.tiles.value;
  int steps[K::kDims];  // from the first tile on an axis to the other, if there is one
  bool touches = true;
  for (int a = 0, stride = 1; a < K::kDims; stride *= bins.across[a++].value) {
    int low = INT32_MAX, high = -1;
    for (const auto index : stencil.index[a]) {
      const int tile = (index + bins.shift[a]) >> bins.bits[a];
      if (index >= 0) low = min(low, tile), high = max(high, tile);
    }
    touches &= high >= 0;
    bin += touches ? low * stride : 0;
    steps[a] = touches ? (high - low) * stride : 0;
  }

  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int corner = 0; corner < 1 << K::kDims; ++corner) {
    int target = bin;
    bool wanted = touches;
    for (int a = 0; a < K::kDims; ++a) {
      if (corner >> a & 1) target += steps[a], wanted &= steps[a] != 0;
    }
    const unsigned active = __ballot_sync(kAllLanes, wanted);
    if (!wanted) continue;
    const unsigned peers = __match_any_sync(active, target);
    const int rank = __popc(peers & ((1u << lane) - 1));
    if (listing) {
      const auto start = rank == 0 ? atomicAdd(bins.ends + target, __popc(peers)) : 0;
      bins.lists[__shfl_sync(active, start, __ffs(peers) - 1) + rank] = listed;
    } else if (rank == 0) {
      atomicAdd(bins.sizes + target, __popc(peers));
    }
  }
}

// Lists may lie in any order, so a warp takes their room from a counter and needs no scan.
__global__ void place_lists(const unsigned* sizes, unsigned long long* ends, int64_t count,
                            unsigned long long* used) {
  const int64_t bin = thread_index();
  const unsigned size = bin < count ? sizes[bin] : 0;
  const int lane = threadIdx.x % kWarp;
  unsigned long long end = size;
  for (int step = 1; step < kWarp; step *= 2) {
    const auto before = __shfl_up_sync(kAllLanes, end, step);
    if (lane >= step) end += before;
  }
  const auto base = __shfl_sync(kAllLanes, lane == kWarp - 1 ? atomicAdd(used, end) : 0, kWarp - 1);
  if (bin < count) ends[bin] = base + end - size;
}

// One block's tile. Its slots are numbered (plane, z, y, x, quad).
template <class Real>
struct Tile {
  using Index = IndexOf<Real>;
  const Bins<Real>& bins;
  int part, slice, owner;  // part = (slice, owner)
  Index corner[3];

  explicit __device__ Tile(const Bins<Real>& bins) : bins(bins) {
    auto [stacked, tile] = bins.tiles.divide(blockIdx.x);
    part = stacked, slice = bins.owners.quotient(part), owner = part - slice * bins.owners.value;
    for (int a = 0; a < 3; ++a) {
      const auto [outer, place] = bins.across[a].divide(tile);
      corner[a] = (Index{place} << bins.bits[a]) - bins.shift[a], tile = outer;
    }
  }

  __device__ __forceinline__ int plane_slots() const { return 1 << (bins.pixel_bits + bins.quad_bits); }

  // A thread writes four elements that are consecutive in memory.
  __device__ __noinline__ void write(const ExactSums<Real> sums, const Image& result,
                                     int64_t first_channel) const {
    const bool along_channels = result.channels_last() && bins.plane_bits == 2;
    const int step = along_channels ? plane_slots() : 1 << bins.quad_bits;
    const int quad = threadIdx.x & ((1 << bins.quad_bits) - 1);
#pragma unroll 1
    for (int item = threadIdx.x; item < (plane_slots() << bins.plane_bits) / 4; item += kThreads) {
      int rest = item >> bins.quad_bits << (along_channels ? 0 : 2);
      const int slot = (rest << bins.quad_bits) + quad;
      Index at[3];
      for (int a = 0; a < 3; rest >>= bins.bits[a++]) at[a] = corner[a] + (rest & ((1 << bins.bits[a]) - 1));
      const int64_t channel = first_channel + (quad << bins.plane_bits) + rest;
      bool inside = channel < result.channels;
      int64_t offset = part * result.batch_stride + channel * result.channel_stride;
      for (int a = 0; a < 3; ++a) {
        inside &= at[a] >= 0 && at[a] < Index(result.size[a]);
        offset += at[a] * Index(result.stride[a]);
      }
      if (!inside) continue;
      const int64_t room = along_channels ? result.channels - channel : result.size[0] - at[0];
      const int64_t stride = along_channels ? 1 : result.stride[0];
      Pack<Real, 4> totals;
      for (int i = 0; i < 4; ++i) totals[i] = sums.total(slot + i * step);
      switch_floating(result.dtype, [&]<class T>(T) {
        T* destination = result.as<T>() + offset;
        const auto values = narrow<T>(totals);
        if (room >= 4 && stride == 1 && is_aligned(destination, sizeof values)) {
          return emit_pack(destination, values);
        }
        for (int i = 0; i < 4; ++i) {
          if (i < room) destination[i * stride] = values[i];
        }
      });
    }
  }
};

template <class Real, class K>
__global__ void __launch_bounds__(kThreads)
    sum_tile(const __grid_constant__ Locator<Real> locator, const __grid_constant__ Bins<Real> bins,
             const __grid_constant__ Image upstream, const __grid_constant__ Image result) {
  using Index = IndexOf<Real>;
  const Tile<Real> tile(bins);
  const int plane_slots = tile.plane_slots(), slots = plane_slots << bins.plane_bits;
  const ExactSums<Real> sums(shared_memory<char>(), slots);
  const unsigned size = bins.sizes[blockIdx.x];
  const unsigned* list = bins.lists + bins.ends[blockIdx.x] - size;
  const Index first_point = tile.owner * bins.points.value + tile.slice * bins.slice_points.value;
  const int quad = threadIdx.x & ((1 << bins.quad_bits) - 1);
  const int strides[3] = {1 << bins.quad_bits, 1 << bins.quad_bits << bins.bits[0], plane_slots >> bins.bits[2]};
  const int group_bits = bins.plane_bits + bins.quad_bits;

  const auto visit_terms = [&](int64_t channel, bool adding) {
    const int planes = min(result.channels - channel, int64_t{1} << bins.plane_bits);
    const unsigned step = kThreads >> bins.quad_bits, ahead = threadIdx.x % kWarp >> bins.quad_bits;
    unsigned item = threadIdx.x >> bins.quad_bits, next = item < size ? list[item] : 0;
#pragma unroll 1
    for (; item - ahead < size; item += step) {
      const auto spot = bins.spot(first_point + next, locator.displacement);
      if (item + step < size) next = list[item + step];
      Real grads[kQuad];
      switch_floating(upstream.dtype, [&]<class T>(T) {
        auto source = Cursor<T>(upstream) + spot.image * upstream.batch_stride +
                      channel * upstream.channel_stride + spot.point * upstream.stride[0];
        for (int c = 0; c < kQuad; ++c, source = source + upstream.channel_stride) {
          grads[c] = source.template read<Real>(c < planes);
        }
      });
      auto stencil = locator.template locate<K>(spot, item < size);
      for (int a = 0; a < K::kDims; ++a) {
        for (Index& index : stencil.index[a]) {
          const Index local = index - tile.corner[a];
          index = index >= 0 && local >> bins.bits[a] == 0 ? local : -1;
        }
      }
      stencil.each_tap([&](auto tap, Real weight) {
        int slot = quad + stencil.offset(tap, strides);
        for (int c = 0; c < kQuad && c < planes; ++c, slot += plane_slots) {
          adding ? sums.add(slot, weight * grads[c]) : sums.measure(slot, weight * grads[c]);
        }
      });
    }
  };

#pragma unroll 1
  for (int64_t group = blockIdx.y; group << group_bits < result.channels; group += gridDim.y) {
    for (int slot = threadIdx.x; slot < slots; slot += kThreads) sums.reset(slot);
    __syncthreads();
#pragma unroll 1
    for (int adding = 0; adding < 2; ++adding) {
      visit_terms((group << group_bits) + (quad << bins.plane_bits), adding);
      __syncthreads();
    }
    tile.write(sums, result, group << group_bits);
    __syncthreads();
  }
}

template <class Real, class K>
void launch_tiles(const Context& context, const GridSampleBackward& call) {
  Bins<Real> bins(call);
  const int64_t points = call.input.batch * call.points();
  // The sizes follow the counter of room, so that both are cleared at once.
  const int64_t cleared = 1 + divide_up(bins.count, 2);
  const Workspace<unsigned long long> memory(
      context, cleared + bins.count + divide_up(points * bins.most_tiles, 2));
  bins.sizes = reinterpret_cast<unsigned*>(memory.get() + 1);
  bins.ends = memory.get() + cleared;
  bins.lists = reinterpret_cast<unsigned*>(bins.ends + bins.count);

  const Locator<Real> locator(call);
  run(context, Clear{memory.get(), cleared * sizeof(unsigned long long)});
  launch(context, bin_points<Real, K>, cover(points, kThreads), locator, bins, points, false);
  launch(context, place_lists, cover(bins.count), bins.sizes, bins.ends, bins.count, memory.get());
  launch(context, bin_points<Real, K>, cover(points, kThreads), locator, bins, points, true);

  Image result = call.grad_input;
  result.batch_stride = result.channels * result.pixels();
  const int group_bits = bins.plane_bits + bins.quad_bits;
  const Grid grid{bins.count, kThreads,
                  int64_t{ExactSums<Real>::kSlotBytes} << (bins.pixel_bits + group_bits),
                  std::min<int64_t>(divide_up(result.channels, 1 << group_bits), UINT16_MAX)};
  sum_parts<Real>(context, call.grad_input, bins.slices, result.elements(), [&](const Array& parts) {
    static_cast<Array&>(result) = parts;
    launch(context, sum_tile<Real, K>, grid, locator, bins, call.grad_output, result);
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
