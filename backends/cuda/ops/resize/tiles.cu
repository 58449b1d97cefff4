// Any resize whose sums are short, forward or backward, in one pass over memory.
//
// A block makes a tile of columns for some groups of four target rows. First a thread takes four
// neighbouring elements of the source, and sums them along y and z for a whole group, so that each
// load serves up to sixteen products. The sums go to shared memory, a group's rows side by side:
//
//   source rows          slots of a line                      target rows
//   . . . . . . . .      [r0 r1 r2 r3] [r0 r1 r2 r3] ...      . . .
//   . . . . . . . .  ->    element 0     element 1        ->  . . .
//
// Then a thread takes one column of the target, and sums along x: a term is one weight, one wide
// load and four products. Groups are numbered through all planes, so that small ones fill a block.
#include <algorithm>

#include "cuda/ops/resize/tables.cuh"

namespace pyops::cuda::resizing {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;  // of a group
constexpr int kWide = 4;  // elements of an aligned load
// Six blocks of this size share a multiprocessor of the larger cards, and every card has room.
constexpr int kTileBytes = 32 << 10;
constexpr int kMostGroups = kThreads;
// Pixels with more channels are cut into chunks.
constexpr int kMostLanes = 64;

// A spare slot after every eight keeps lanes that are 2, 4 or 8 slots apart in different banks.
PYOPS_INLINE int place_of(int slot) { return slot + (slot >> 3); }

struct Tiles {
  Array target;
  StoredTable x, y, z;
  int64_t batch_stride, plane_stride, stride[3];  // of the source
  int64_t width, height, channels;                // of the target's rows; `channels` to a pixel
  int groups, block_groups, tile_pixels, line_slots;
  bool flat;  // whether the elements of a line lie side by side in the source
  Divisor<int> tiles, chunks, groups_per_slice, depth, planes_per_image;
  Divisor<int> lanes, line_packs, columns;  // of a tile
};

struct alignas(16) Group {
  int64_t source, target;  // the offsets of its first rows
  int y, z;                // in the tables
  short y_terms, z_terms, rows;
};

__device__ __forceinline__ Group locate(const Tiles& t, int number) {
  const auto [slice, y] = t.groups_per_slice.divide(number);
  const auto [plane, z] = t.depth.divide(slice);
  const auto [image, channel] = t.planes_per_image.divide(plane);
  const StoredTable::Sources rows = t.y.sources[y], slices = t.z.sources[z];
  const int64_t top = int64_t{y} * kRows;
  return {image * t.batch_stride + channel * t.plane_stride + slices.first * t.stride[2] +
              rows.first * t.stride[1],
          (slice * t.height + top) * t.width * t.channels,
          y,
          z,
          short(rows.count),
          short(slices.count),
          short(min(t.height - top, int64_t{kRows}))};
}

// The conversion instructions run at a quarter of the rate of these two, or less.
template <class T, int kCount>
__device__ __forceinline__ Pack<SumType<T>, kCount> to_reals(Pack<T, kCount> pack) {
  if constexpr (std::is_integral_v<T>) {
    constexpr float kAnchor = 0x1.8p23f;  // Around it, the last bit of a float is worth 1.
    Pack<float, kCount> reals;
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, std::uint8_t> && kCount == 4) {
        const unsigned bits =
            __byte_perm(reinterpret<unsigned>(pack), __float_as_uint(kAnchor), 0x7650 + i);
        reals[i] = __uint_as_float(bits) - kAnchor;
      } else {
        reals[i] = __int_as_float(__float_as_int(kAnchor) + pack[i]) - kAnchor;
      }
    }
    return reals;
  } else {
    return widen(pack);
  }
}

// Sums kPack elements along y and z, for each row of a group.
template <class T, int kPack, class Real>
__device__ __forceinline__ void sum_rows(const Tiles& t, const Group& group, const T* source,
                                         Pack<Real, kRows> (&sums)[kPack]) {
  constexpr int kLoads = 4;  // that are under way together
  const int y_terms = group.y_terms;
#pragma unroll 1
  for (int z = 0; z < group.z_terms; ++z, source += t.stride[2]) {
    const Real z_weight = t.z.weights_of<Real>(group.z)[z * t.z.groups][0];
    const Pack<Real, kRows>* weights = t.y.weights_of<Real, kRows>(group.y);
    const T* row = source;
    Pack<Real, kRows> slice[kPack] = {};
    const auto add_row = [&](Pack<T, kPack> stored) {
      const Pack<Real, kRows> weight = load_pack<kRows>(weights->at);
      const Pack<Real, kPack> values = to_reals(stored);
      for (int r = 0; r < kRows; ++r) {
        for (int i = 0; i < kPack; ++i) {
          add_term<std::is_integral_v<T>>(slice[i][r], weight[r], values[i]);
        }
      }
      weights += t.y.groups;
    };
    int y = 0;
#pragma unroll 1
    for (; y + kLoads <= y_terms; y += kLoads) {
      Pack<T, kPack> stored[kLoads];
      for (int k = 0; k < kLoads; ++k, row += t.stride[1]) stored[k] = fetch_pack<kPack>(row);
      for (int k = 0; k < kLoads; ++k) add_row(stored[k]);
    }
    Pack<T, kPack> stored[kLoads - 1];
    for (int k = 0; k < kLoads - 1; ++k, row += t.stride[1]) {
      if (y + k < y_terms) stored[k] = fetch_pack<kPack>(row);
    }
    for (int k = 0; k < kLoads - 1; ++k) {
      if (y + k < y_terms) add_row(stored[k]);
    }
    for (int i = 0; i < kPack; ++i) {
      for (int r = 0; r < kRows; ++r) add_term(sums[i][r], z_weight, slice[i][r]);
    }
  }
}

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    resize_tiles(const T* source, const __grid_constant__ Tiles t) {
  using Real = SumType<T>;
  using Slot = Pack<Real, kRows>;
  Group* const groups = shared_memory<Group>();
  Slot* const slots = reinterpret_cast<Slot*>(groups + t.block_groups);

  const auto [rest, tile] = t.tiles.divide(blockIdx.x);
  const auto [band, chunk] = t.chunks.divide(rest);
  const int first_group = band * t.block_groups;
  const int group_count = min(t.block_groups, t.groups - first_group);
  const int64_t left = int64_t{tile} * t.tile_pixels;
  const int pixels = min(int64_t{t.tile_pixels}, t.width - left);
  const int lanes = t.lanes.value, first_lane = chunk * lanes;
  const int live_lanes = min(int64_t{lanes}, t.channels - first_lane);

  wait_for_primary();
  if (threadIdx.x < group_count) groups[threadIdx.x] = locate(t, first_group + threadIdx.x);
  const int64_t origin = t.x.sources[left].first;
  const StoredTable::Sources last = t.x.sources[left + pixels - 1];
  const int skew = origin * lanes & (kPack - 1);  // A line begins on a whole pack.
  const int length = skew + int(last.first + last.count - origin) * lanes;
  source += origin * t.stride[0] + first_lane - skew;
  __syncthreads();

  for (int item = threadIdx.x; item < group_count * t.line_packs.value; item += kThreads) {
    const auto [g, pack] = t.line_packs.divide(item);
    const int element = pack * kPack;
    const auto [pixel, lane] = t.lanes.divide(element);
    if (element >= length || lane >= live_lanes) continue;
    const Group& group = groups[g];
    Slot sums[kPack] = {};
    sum_rows<T>(t, group, source + group.source + (t.flat ? element : pixel * t.stride[0] + lane),
                sums);
    Slot* const slot = slots + place_of(g * t.line_slots + element);
    for (int i = 0; i < kPack; ++i) store_pack(slot[i].at, sums[i]);
  }
  __syncthreads();

  const int64_t pitch = t.width * t.channels;
  for (int item = threadIdx.x; item < group_count * t.columns.value; item += kThreads) {
    const auto [g, column] = t.columns.divide(item);
    const auto [pixel, lane] = t.lanes.divide(column);
    if (pixel >= pixels || lane >= live_lanes) continue;
    const int64_t x = left + pixel;
    const StoredTable::Sources span = t.x.sources[x];
    const Pack<Real, 1>* weights = t.x.weights_of<Real>(x);
    int slot = g * t.line_slots + skew + int(span.first - origin) * lanes + lane;
    Slot sum = {};
#pragma unroll 4
    for (int k = 0; k < int(span.count); ++k, slot += lanes, weights += t.x.groups) {
      const Real weight = (*weights)[0];
      const Slot values = load_pack<kRows>(slots[place_of(slot)].at);
      for (int r = 0; r < kRows; ++r) add_term<std::is_integral_v<T>>(sum[r], weight, values[r]);
    }
    const int rows = groups[g].rows;
    const int64_t offset = groups[g].target + x * t.channels + first_lane + lane;
    with_elements<Real>(t.target, [&](auto* target) {
      target += offset;
      for (int r = 0; r < kRows; ++r, target += pitch) {
        if (r < rows) put(target, sum[r]);
      }
    });
  }
}

// Whether every line can be read in aligned packs, none of which leaves its row.
bool fits_packs(const Problem& p, bool flat) {
  const Image& image = p.source;
  int64_t numbers = flat ? image.size[0] * p.lanes : p.lanes | image.stride[0];
  if (image.batch > 1) numbers |= image.batch_stride;
  if (p.planes_per_image() > 1) numbers |= image.channel_stride;
  for (int a = 1; a < 3; ++a) numbers |= image.size[a] > 1 ? image.stride[a] : 0;
  return numbers % kWide == 0 && is_aligned(image.data, kWide * size_of(image.dtype));
}

// The most targets, up to `limit`, whose sources are at most `room`. It may be 0.
int64_t widest_tile(const ResizeTable& table, int64_t room, int64_t limit) {
  int64_t low = 0;
  for (int64_t high = std::min(limit, table.targets()); low < high;) {
    const int64_t middle = (low + high + 1) / 2;
    table.most_sources(middle) <= room ? low = middle : high = middle - 1;
  }
  return low;
}

}  // namespace

bool resize_in_tiles(const Context& context, const Problem& p) {
  const ResizeTable &x = p.table[0], &y = p.table[1], &z = p.table[2];
  const int slot_bytes = kRows * (p.source.dtype == DType::f64 ? sizeof(double) : sizeof(float));
  const int64_t most_slots = kTileBytes / slot_bytes;

  // Neighbouring tiles share the sources of one target, so a line should hold those of several.
  constexpr int64_t kFewestSpans = 4, kFewestLanes = 8;
  int64_t lanes = kMostLanes;
  while (lanes > kFewestLanes && lanes * kFewestSpans * x.most_sources() > most_slots) lanes /= 2;
  if (p.lanes <= lanes) {
    lanes = p.lanes;
  } else {
    lanes = round_up(divide_up(p.lanes, divide_up(p.lanes, lanes)), kWide);
  }
  const bool flat = lanes == p.lanes && p.source.stride[0] == lanes;
  const int pack = fits_packs(p, flat) ? kWide : 1;

  constexpr int64_t kLineSlots = kThreads * kWide, kMostColumns = 4 * kThreads;
  const int64_t room =
      std::min(std::max(kLineSlots, lanes * kFewestSpans * x.most_sources()), most_slots);
  const int64_t widest =
      widest_tile(x, (room - pack + 1) / lanes, std::max<int64_t>(kMostColumns / lanes, 1));
  if (widest == 0) return false;
  const int64_t tiles = divide_up(x.targets(), widest), tile_pixels = divide_up(x.targets(), tiles);
  const bool has_skew = lanes % pack != 0 && x.most_sources(tile_pixels) < x.sources();
  const int64_t line_slots =
      round_up(x.most_sources(tile_pixels) * lanes + (has_skew ? pack - 1 : 0), pack);

  const int64_t chunks = divide_up(p.lanes, lanes),
                groups_per_slice = divide_up(y.targets(), kRows);
  const int64_t groups = p.planes() * z.targets() * groups_per_slice;
  if (groups >= kNarrowLimit || groups * tiles * chunks >= kNarrowLimit || p.lanes >= kNarrowLimit)
    return false;
  // As many groups as fit, while every multiprocessor has a few rounds of blocks.
  constexpr int64_t kMostItems = 16 * kThreads, kBlocksPerMultiprocessor = 8;
  const int64_t columns = tile_pixels * lanes;
  const int64_t spread =
      groups * tiles * chunks / (kBlocksPerMultiprocessor * device_of(context).multiprocessors);
  const int64_t block_groups = std::clamp<int64_t>(
      std::min({most_slots / line_slots, kMostItems / columns, spread}), 1, kMostGroups);

  const StoredTables tables(context, p, kRows);
  const Image& image = p.source;
  const Tiles t{.target = p.target,
                .x = tables.axis[0],
                .y = tables.axis[1],
                .z = tables.axis[2],
                .batch_stride = image.batch_stride,
                .plane_stride = image.channel_stride,
                .stride = {image.stride[0], image.stride[1], image.stride[2]},
                .width = x.targets(),
                .height = y.targets(),
                .channels = p.lanes,
                .groups = int(groups),
                .block_groups = int(block_groups),
                .tile_pixels = int(tile_pixels),
                .line_slots = int(line_slots),
                .flat = flat,
                .tiles = tiles,
                .chunks = chunks,
                .groups_per_slice = groups_per_slice,
                .depth = z.targets(),
                .planes_per_image = p.planes_per_image(),
                .lanes = lanes,
                .line_packs = line_slots / pack,
                .columns = columns};
  const Grid grid{
      divide_up(groups, block_groups) * chunks * tiles, kThreads,
      block_groups * int64_t{sizeof(Group)} + place_of(block_groups * line_slots) * slot_bytes};
  with_resized_type(image.dtype, [&]<class T>(T) {
    launch_as_dependent(context, pack == kWide ? resize_tiles<T, kWide> : resize_tiles<T, 1>, grid,
                        image.as<T>(), t);
  });
  return true;
}

}  // namespace pyops::cuda::resizing
