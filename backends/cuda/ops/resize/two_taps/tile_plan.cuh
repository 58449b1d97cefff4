// How the kernel of tiles.cuh cuts up a gradient, and the tables that its blocks keep.
#pragma once

#include <optional>

#include "cuda/ops/resize/two_taps/segments.cuh"
#include "cuda/ops/resize/two_taps/tiling.cuh"

namespace pyops::cuda::two_taps {

struct Tiles {
  static constexpr int kThreads = 256, kMostThreads = 384, kMostColumns = kMostThreads * kColumns;
  static constexpr int kRegisters = 64, kResidentThreads = 1024;
  static constexpr int kRoundRows = 4;   // of the input, which are summed along x together
  static constexpr int kMostBatch = 10;  // steps whose loads are under way
  static constexpr int kMostSteps = 768, kMostBandRows = 64;  // bound the tables

  Axis x, y, z;
  Tiling tiling;
  int pixel_stride, row_stride, row_elements;
  int64_t slice_stride, plane_elements;
  Divisor<int32_t> pitch, items;  // a plane's columns in grad_output, and in the result
  // A band's rows are dealt out to `splits` blocks along blockIdx.y, which each write a result.
  Divisor<int32_t> splits;
  int tile_inputs, tile_outputs, band_rows, steps;
  int sharer_bits;  // 2^sharer_bits threads share a sum along x
  int tap_bytes;    // between the sums that one of them reads
  int tasks;        // shares of sums along x, in whole warps
  bool packed;
  Grid grid;
};

// One row of grad_output.
struct alignas(16) Step {
  float own, next;  // its weights for the input row of its segment, and for the one below
  int segment;      // counted from the band's first row
  int offset;
};

// A thread's share of the sum along x for one column of the result.
struct alignas(16) Task {
  unsigned first, end;  // shared addresses, in the first row of sums along y
  unsigned weight;      // the same of the first weight
  int target;           // in the result, or -1
};

// A block's dynamic shared memory.
struct TileTables {
  static constexpr int kRounds = Tiles::kMostBandRows / Tiles::kRoundRows + 1;
  struct Fixed {
    alignas(16) float sums[Tiles::kRoundRows][Tiles::kMostColumns];  // along y
    int64_t origin;     // from which the steps' offsets count
    int ends[kRounds];  // of each round's steps
  };

  __device__ __forceinline__ explicit TileTables(const Tiles& t)
      : fixed(*shared_memory<Fixed>()),
        steps(reinterpret_cast<Step*>(&fixed + 1)),
        tasks(reinterpret_cast<Task*>(steps + t.steps + Tiles::kMostBatch)),
        begins(reinterpret_cast<int*>(tasks + t.tasks)),
        weights(reinterpret_cast<float*>(begins + t.tile_inputs + 2)) {}

  static int64_t bytes(const Tiles& t) {
    return sizeof(Fixed) + (t.steps + Tiles::kMostBatch) * sizeof(Step) + t.tasks * sizeof(Task) +
           (t.tile_inputs + 2) * sizeof(int) +
           (2 * t.tile_outputs + t.tile_inputs + 2) * sizeof(float);
  }

  // Each input's weights follow each other. A gap after them keeps neighbours in different banks.
  __device__ __forceinline__ int weight_of(int input, int output) const {
    return begins[input + 1] + input + 1 + output;
  }

  Fixed& fixed;
  Step* steps;
  Task* tasks;
  int* begins;     // of the segments along x, from the one before the tile's
  float* weights;  // along x
};

// Whether every pack of columns is contiguous and aligned.
inline bool fits_packs(const Image& g, const Tiling& tiling) {
  int64_t multiples = g.batch_stride * (g.batch > 1) | g.stride[2] * (g.size[2] > 1) |
                      g.stride[1] * (g.size[1] > 1) |
                      g.channel_stride * (tiling.image_planes.value > 1);
  const bool runs = tiling.chunks.value == 1 && g.stride[0] == tiling.channels;
  multiples |= runs ? g.size[0] * tiling.channels : tiling.channels | g.stride[0];
  return multiples % kColumns == 0 && is_aligned(g.data, kColumns * size_of(g.dtype));
}

// Takes whole rows if they fit, or else equal parts of them. Fails if one input's outputs do not.
inline bool cut_columns(Tiles& t, const Segments& x) {
  const int64_t lanes = t.tiling.lanes.value;
  int64_t inputs = x.input, outputs = x.output, skew = 0;
  if (std::max(inputs, outputs) * lanes > Tiles::kMostColumns) {
    skew = t.packed && lanes % kColumns != 0 ? kColumns - 1 : 0;
    // Neighbouring tiles both read a segment. If it has more columns than this, the widest tile
    // pays.
    constexpr int kWideSegment = 40;
    const bool wide = x.scale * lanes > kWideSegment;
    const int64_t room = ((wide ? Tiles::kMostThreads : Tiles::kThreads) * kColumns - skew) / lanes;
    inputs = static_cast<int64_t>(std::min(room / x.scale, double(room)));
    while (inputs > 0 && x.most_outputs(inputs + 1) > room) --inputs;
    if (inputs == 0) return false;
    inputs = divide_up(x.input, divide_up(x.input, inputs));
    outputs = x.most_outputs(inputs + 1);
  }
  const int64_t pitch = round_up(outputs * lanes + skew, t.packed ? kColumns : 1);
  const int64_t widest = std::max(pitch, inputs * lanes);
  // Planes side by side may overfill a block by a third of one.
  const int64_t planes =
      std::clamp<int64_t>((Tiles::kThreads * kColumns + widest / 3) / widest, 1,
                          std::clamp<int64_t>(kNarrowLimit / t.plane_elements, 1, t.tiling.planes));
  t.tiling.block_planes = planes, t.tiling.tiles = divide_up(x.input, inputs);
  t.pitch = pitch, t.items = inputs * lanes;
  t.tile_inputs = inputs, t.tile_outputs = outputs;
  t.grid.threads = round_up(divide_up(planes * widest, kColumns), kWarp);
  while (1 << t.sharer_bits < kWarp &&
         planes * t.items.value << t.sharer_bits <= t.grid.threads / 2) {
    ++t.sharer_bits;
  }
  t.tap_bytes = lanes * sizeof(float) << t.sharer_bits;
  t.tasks = round_up(planes * t.items.value << t.sharer_bits, kWarp);
  return true;
}

// Long bands share fewer rows and less set-up, but there must be enough blocks to fill the card.
inline bool cut_rows(Tiles& t, const Segments& y, const Segments& z, int64_t resident_blocks) {
  const int64_t blocks = t.tiling.blocks_per_band(), slices = z.copies() ? 1 : z.most_outputs(2);
  // Rows that are blown up far are split, as long as a block keeps this many of each segment.
  constexpr int kFewestSteps = 8;
  const int64_t most_splits = std::max<int64_t>(y.output / y.input / kFewestSteps, 1);
  const int64_t splits =
      std::min({std::max(resident_blocks / (blocks * divide_up(y.input, Tiles::kRoundRows)),
                         divide_up(2 * y.most_outputs(2) * slices, Tiles::kMostSteps)),
                most_splits, int64_t{UINT16_MAX}});
  const auto steps = [&](int64_t rows) {
    return divide_up(y.most_outputs(rows + 1), splits) * slices;
  };

  // Time is counted in rows summed along one axis. Along x, a round costs the same if it is short.
  constexpr int kSetupRows = 4;
  int64_t least_cost = INT64_MAX;
  for (int rows = 1; rows <= Tiles::kMostBandRows && steps(rows) <= Tiles::kMostSteps;
       rows += rows < 2 * Tiles::kRoundRows ? 1 : Tiles::kRoundRows) {
    const int64_t waves = divide_up(blocks * splits * divide_up(y.input, rows), resident_blocks);
    const int64_t cost = waves * (rows + round_up(rows, Tiles::kRoundRows) + kSetupRows);
    if (cost < least_cost) least_cost = cost, t.band_rows = rows;
    if (rows >= y.input) break;
  }
  if (t.band_rows == 0) return false;
  t.tiling.bands = divide_up(y.input, t.band_rows);
  t.splits = splits, t.steps = steps(t.band_rows);
  t.grid.blocks = blocks * t.tiling.bands.value, t.grid.blocks_y = splits;
  return y.most_outputs(t.band_rows + 1) * std::abs(t.row_stride) +
             slices * std::abs(t.slice_stride) <
         kNarrowLimit;
}

inline std::optional<Tiles> plan_tiles(const Context& context, const ResizeBackward& r) {
  const Image &g = r.grad_output, &result = r.grad_input;
  if (!fits_tiling(g, result) || std::abs(g.stride[1]) >= kNarrowLimit ||
      result.stride[1] * Tiles::kRoundRows >= kNarrowLimit) {
    return {};
  }
  // A tile should hold the outputs of several inputs, since those of one more are read too.
  constexpr int kFewestInputs = 8, kWidestChunk = 64, kNarrowestChunk = 8;  // pixels, and channels
  const double pixels = std::min(kFewestInputs / r.axis[0].step, double(g.size[0]));
  int chunk = kWidestChunk;
  while (chunk > kNarrowestChunk && chunk * pixels > Tiles::kMostColumns) chunk /= 2;
  const Tiling tiling(g, g.channels_last(), chunk);
  Tiles t{.x = r.axis[0],
          .y = r.axis[1],
          .z = r.axis[2],
          .tiling = tiling,
          .pixel_stride = int(g.stride[0]),
          .row_stride = int(g.stride[1]),
          .row_elements = int(result.size[0] * tiling.channels),
          .slice_stride = g.size[2] > 1 ? g.stride[2] : 0,
          .plane_elements = result.elements() / tiling.planes,
          .packed = fits_packs(g, tiling)};
  t.tiling.slices = result.size[2];
  if (!cut_columns(t, r.axis[0])) return {};
  // In a long and thin image, a block would not fill half a warp.
  const int64_t columns = t.tiling.block_planes * std::max(t.pitch.value, t.items.value);
  if (std::max(g.size[1], result.size[1]) >= kThinRows && columns < kWarp / 2 * kColumns) return {};
  // The shared memory of more than four blocks would leave L1 too small for their loads.
  constexpr int kMostResidentBlocks = 4;
  const int64_t resident_blocks =
      std::min(Tiles::kResidentThreads / t.grid.threads, kMostResidentBlocks) *
      device_of(context).multiprocessors;
  if (!cut_rows(t, r.axis[1], r.axis[2], resident_blocks)) return {};
  // The results of the splits would cost more than a pass for each axis.
  if (t.splits.value > 1 && t.splits.value * result.elements() > g.elements()) return {};
  t.grid.shared_bytes = TileTables::bytes(t);
  if (t.grid.shared_bytes > device_of(context).shared_bytes) return {};
  return t;
}

}  // namespace pyops::cuda::two_taps
