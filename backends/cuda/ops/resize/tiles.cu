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
// Then a thread takes one column of the target, and sums along x for a few groups at a time: a term
// is one wide load and four products. Groups are numbered through all planes, so that small ones
// fill a block. The source is kept out of L1, which thus keeps the tables.
#include <algorithm>
#include <optional>

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/ops/resize/tables.cuh"
#include "cuda/ops/resize/terms.cuh"
#include "cuda/sampling/picture.cuh"

namespace pyops::cuda::resizing {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;  // of a group
constexpr int kWide = 4;  // elements of an aligned load
// Several blocks of this size share a multiprocessor, and every card has room for one.
constexpr int kTileBytes = 32 << 10;
constexpr int kTogether = 4;  // groups that share each weight along x
constexpr int kMostGroups = kThreads;
// Pixels with more channels are cut into chunks.
constexpr int kMostLanes = 64;

struct Tiles {
  StoredTable x, y, z;
  int64_t batch_stride, plane_stride, pixel_stride, row_stride, slice_stride;  // of the source
  int width, height, channels;  // of the target; `channels` to a pixel
  int groups, block_groups, tile_pixels;
  int line_places;  // from one group's line to the next
  bool flat;        // whether the elements of a line lie side by side in the source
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
  const int top = y * kRows;
  return {image * t.batch_stride + channel * t.plane_stride + slices.first * t.slice_stride +
              rows.first * t.row_stride,
          (int64_t{slice} * t.height + top) * (t.width * t.channels),
          y,
          z,
          short(rows.count),
          short(slices.count),
          short(min(t.height - top, kRows))};
}

// A pack that stays in words until it is used, so that narrow elements share their registers.
template <class T, int kPack>
using Loaded = Pack<Word<sizeof(T) * kPack>, sizeof(T) * kPack / sizeof(Word<sizeof(T) * kPack>)>;

template <int kPack, class T>
__device__ __forceinline__ Loaded<T, kPack> load_past_l1(const T* source) {
  Loaded<T, kPack> loaded;
  const auto* words = reinterpret_cast<const Word<sizeof(T) * kPack>*>(source);
  for (auto& word : loaded.at) word = __ldcg(words++);
  return loaded;
}

// Integers go through kWhole, in two instructions. A conversion takes as long as four of those.
template <class T, int kCount>
__device__ __forceinline__ Pack<SumType<T>, kCount> to_reals(Pack<T, kCount> pack) {
  if constexpr (std::is_integral_v<T>) {
    Pack<float, kCount> reals;
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, std::uint8_t> && kCount == 4) {
        const unsigned bits =
            __byte_perm(reinterpret<unsigned>(pack), __float_as_uint(kWhole), 0x7650 + i);
        reals[i] = __uint_as_float(bits) - kWhole;
      } else {
        reals[i] = __int_as_float(__float_as_int(kWhole) + pack[i]) - kWhole;
      }
    }
    return reals;
  } else {
    return widen(pack);
  }
}

template <class T>
using Slot = Pack<SumType<T>, kRows>;

// Sums kPack elements along y and z into their slots.
template <int kPack, class T>
__device__ __forceinline__ void sum_rows(const Tiles& t, const Group& group, const T* source,
                                         Slot<T>* slots) {
  using Real = SumType<T>;
  // As many are under way together as leave room in the registers.
  constexpr int kLoads = sizeof(T) == 8 ? 4 : sizeof(T) * kPack == 16 ? 6 : 8;
  const int y_terms = group.y_terms, z_terms = group.z_terms, pitch = t.y.groups;
  for (int i = 0; i < kPack && z_terms == 0; ++i) store_pack(slots[i].at, Slot<T>{});
#pragma unroll 1
  for (int z = 0; z < z_terms; ++z, source += t.slice_stride) {
    const Slot<T>* weights = t.y.weights_of<Real, kRows>(group.y);
    const T* row = source;
    Slot<T> sums[kPack] = {};
#pragma unroll 1
    for (int left = y_terms; left > 0; left -= kLoads) {
      Loaded<T, kPack> stored[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k, row += t.row_stride) {
        if (k < left) stored[k] = load_past_l1<kPack>(row);
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k, weights = shifted(weights, pitch)) {
        if (k >= left) break;
        const Slot<T> weight = load_pack<kRows>(weights->at);
        const Pack<Real, kPack> values = to_reals(reinterpret<Pack<T, kPack>>(stored[k]));
        for (int r = 0; r < kRows; ++r) {
          for (int i = 0; i < kPack; ++i)
            add_term<std::is_integral_v<T>>(sums[i][r], weight[r], values[i]);
        }
      }
    }
    const Real z_weight = t.z.weights_of<Real>(group.z)[z * int(t.z.groups)][0];
    for (int i = 0; i < kPack; ++i) {
      Slot<T> total = z > 0 ? load_pack<kRows>(slots[i].at) : Slot<T>{};
      for (int r = 0; r < kRows; ++r) add_term(total[r], z_weight, sums[i][r]);
      store_pack(slots[i].at, total);
    }
  }
}

// One column of the target, as its lines hold it.
template <class Real>
struct Column {
  const Pack<Real, 1>* weights;
  int terms, first_slot;
};

// Sums a column along x for kGroups groups, and writes their rows.
template <int kGroups, class T>
__device__ __forceinline__ void sum_column(const Tiles& t, Column<SumType<T>> column,
                                           const Group* groups, const Slot<T>* lines, T* target) {
  Slot<T> sums[kGroups] = {};
#pragma unroll(kGroups == 1 ? 4 : 1)
  for (int k = 0, slot = column.first_slot; k < column.terms; ++k, slot += t.lanes.value) {
    const SumType<T> weight = (*shifted(column.weights, k * t.width))[0];
    const Slot<T>* line = lines + padded_slot(slot);
    for (int g = 0; g < kGroups; ++g, line += t.line_places) {
      const Slot<T> values = load_pack<kRows>(line->at);
      for (int r = 0; r < kRows; ++r)
        add_term<std::is_integral_v<T>>(sums[g][r], weight, values[r]);
    }
  }
  const int pitch = t.width * t.channels;
  for (int g = 0; g < kGroups; ++g) {
    T* const top = target + groups[g].target;
    const int rows = groups[g].rows;
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) *shifted(top, r * pitch) = sampling::to_element<T>(sums[g][r]);
    }
  }
}

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    resize_tiles(const T* source, T* target, const __grid_constant__ Tiles t) {
  Group* const groups = shared_memory<Group>();
  Slot<T>* const lines = reinterpret_cast<Slot<T>*>(groups + t.block_groups);

  const auto [rest, tile] = t.tiles.divide(blockIdx.x);
  const auto [band, chunk] = t.chunks.divide(rest);
  const int first_group = band * t.block_groups,
            group_count = min(t.block_groups, t.groups - first_group);
  const int left = tile * t.tile_pixels, pixels = min(t.tile_pixels, t.width - left);
  const int lanes = t.lanes.value, first_lane = chunk * lanes,
            live_lanes = min(lanes, t.channels - first_lane);

  wait_for_primary();
  if (threadIdx.x < group_count) groups[threadIdx.x] = locate(t, first_group + threadIdx.x);
  const int origin = t.x.sources[left].first;
  const StoredTable::Sources last = t.x.sources[left + pixels - 1];
  const int skew = origin * lanes & (kPack - 1);  // A line begins on a whole pack.
  const int length = skew + int(last.first + last.count - origin) * lanes;
  source += origin * t.pixel_stride + first_lane - skew;
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < group_count * t.line_packs.value; item += kThreads) {
    const auto [g, pack] = t.line_packs.divide(item);
    const int element = pack * kPack;
    const auto [pixel, lane] = t.lanes.divide(element);
    if (element >= length || lane >= live_lanes) continue;
    const int64_t offset = groups[g].source + (t.flat ? element : pixel * t.pixel_stride + lane);
    sum_rows<kPack>(t, groups[g], source + offset,
                    lines + g * t.line_places + padded_slot(element));
  }
  __syncthreads();

  // Groups go together only if that leaves every thread something to do.
  const int together =
      group_count * t.columns.value >= kTogether * kThreads ? group_count / kTogether : 0;
  const int batches = group_count - together * (kTogether - 1);
#pragma unroll 1
  for (int item = threadIdx.x; item < batches * t.columns.value; item += kThreads) {
    const auto [batch, element] = t.columns.divide(item);
    const auto [pixel, lane] = t.lanes.divide(element);
    if (pixel >= pixels || lane >= live_lanes) continue;
    const int x = left + pixel, g = batch + min(batch, together) * (kTogether - 1);
    const StoredTable::Sources span = t.x.sources[x];
    const Column<SumType<T>> column{t.x.weights_of<SumType<T>>(x), int(span.count),
                                    skew + (int(span.first) - origin) * lanes + lane};
    T* const top = target + (x * t.channels + first_lane + lane);
    if (batch < together) {
      sum_column<kTogether>(t, column, groups + g, lines + g * t.line_places, top);
    } else {
      sum_column<1>(t, column, groups + g, lines + g * t.line_places, top);
    }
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

// How a block's part of a row is cut.
struct Line {
  int64_t lanes, tile_pixels, slots;
  int pack;
  bool flat;
};

std::optional<Line> cut_rows(const Problem& p, int64_t most_slots) {
  const ResizeTable& x = p.table[0];
  // Neighbouring tiles share the sources of one target, so a line should hold those of several.
  constexpr int64_t kFewestSpans = 4, kFewestLanes = 8, kFewestTargets = 8;
  const int64_t fewest_pixels = kFewestSpans * x.most_sources();
  int64_t lanes = kMostLanes;
  while (lanes > kFewestLanes && lanes * fewest_pixels > most_slots) lanes /= 2;
  lanes =
      p.lanes <= lanes ? p.lanes : round_up(divide_up(p.lanes, divide_up(p.lanes, lanes)), kWide);
  const bool flat = lanes == p.lanes && p.source.stride[0] == lanes;
  const int pack = fits_packs(p, flat) ? kWide : 1;

  // Short enough that a block has room for groups that go together.
  const int64_t line_slots = most_slots / kTogether;
  const int64_t room = std::min(std::max(line_slots, lanes * fewest_pixels), most_slots);
  const int64_t widest =
      widest_tile(x, (room - pack + 1) / lanes, std::max(kThreads / lanes, kFewestTargets));
  if (widest == 0) return {};
  int64_t pixels = divide_up(x.targets(), divide_up(x.targets(), widest));
  // A warp then writes whole sectors.
  if (pixels < x.targets() && round_up(pixels, kWarp) <= widest) pixels = round_up(pixels, kWarp);
  const bool has_skew = lanes % pack != 0 && x.most_sources(pixels) < x.sources();
  return Line{lanes, pixels,
              round_up(x.most_sources(pixels) * lanes + (has_skew ? pack - 1 : 0), pack), pack,
              flat};
}

// As many groups as fit while every multiprocessor has a few rounds of blocks, but no fewer than
// give each thread a pack to load.
int64_t groups_per_block(const Context& context, const Line& line, int64_t most_slots,
                         int64_t lines) {
  constexpr int64_t kMostItems = 16 * kThreads, kBlocksPerMultiprocessor = 8;
  const int64_t spread = lines / (kBlocksPerMultiprocessor * device_of(context).multiprocessors);
  const int64_t groups =
      std::min({most_slots / line.slots, kMostItems / (line.tile_pixels * line.lanes),
                std::max(spread, kThreads * line.pack / line.slots), int64_t{kMostGroups}});
  return groups > kTogether ? groups / kTogether * kTogether : std::max<int64_t>(groups, 1);
}

bool has_narrow_tables(const Problem& p) {
  const auto narrow = [&](const ResizeTable& table) {
    const int64_t longer = std::max(table.sources(), table.targets());
    return longer < kNarrowLimit / (kRows * p.lanes) &&
           table.targets() * table.most_sources() < kNarrowLimit;
  };
  return std::ranges::all_of(p.table, narrow);
}

}  // namespace

bool resize_in_tiles(const Context& context, const Problem& p) {
  const Image &from = p.source, &to = p.target;
  const int slot_bytes = kRows * (from.dtype == DType::f64 ? sizeof(double) : sizeof(float));
  const int64_t most_slots = kTileBytes / slot_bytes;
  const std::optional<Line> line = cut_rows(p, most_slots);
  if (!line || from.dtype != to.dtype || !has_narrow_tables(p)) return false;
  const int64_t tiles = divide_up(to.size[0], line->tile_pixels),
                chunks = divide_up(p.lanes, line->lanes);
  const int64_t groups_per_slice = divide_up(to.size[1], kRows),
                groups = p.planes() * to.size[2] * groups_per_slice;
  if (groups * tiles * chunks >= kNarrowLimit) return false;
  const int64_t block_groups =
      groups_per_block(context, *line, most_slots, groups * tiles * chunks);

  const StoredTables tables(context, p, kRows);
  const Tiles t{.x = tables.axis[0],
                .y = tables.axis[1],
                .z = tables.axis[2],
                .batch_stride = from.batch_stride,
                .plane_stride = from.channel_stride,
                .pixel_stride = from.stride[0],
                .row_stride = from.stride[1],
                .slice_stride = from.stride[2],
                .width = int(to.size[0]),
                .height = int(to.size[1]),
                .channels = int(p.lanes),
                .groups = int(groups),
                .block_groups = int(block_groups),
                .tile_pixels = int(line->tile_pixels),
                .line_places = padded_slot<int>(line->slots),
                .flat = line->flat,
                .tiles = tiles,
                .chunks = chunks,
                .groups_per_slice = groups_per_slice,
                .depth = to.size[2],
                .planes_per_image = p.planes_per_image(),
                .lanes = line->lanes,
                .line_packs = line->slots / line->pack,
                .columns = line->tile_pixels * line->lanes};
  const Grid grid{divide_up(groups, block_groups) * chunks * tiles, kThreads,
                  block_groups * (int64_t{sizeof(Group)} + t.line_places * slot_bytes)};
  with_resized_type(from.dtype, [&]<class T>(T) {
    const auto kernel = line->pack == kWide ? resize_tiles<T, kWide> : resize_tiles<T, 1>;
    launch_as_dependent(context, kernel, grid, from.as<T>(), to.as<T>(), t);
  });
  return true;
}

}  // namespace pyops::cuda::resizing
