// A resize with two taps, in two kernels: one for images that grow, and one for the others.
//
// Where an image grows, outputs share their inputs. A block takes four input rows at a time through
// shared memory, blended along z, while the loads of the next four are under way. A thread
// interpolates them along x for its four columns, so that an output then costs one multiplication
// and one fused add. Where an image shrinks there is nothing to share, and a thread reads the taps
// of several rows at once.
#include <numeric>
#include <optional>

#include "cuda/ops/resize/passes.hpp"
#include "cuda/ops/resize/terms.cuh"
#include "cuda/ops/resize/two_taps/tiling.cuh"
#include "cuda/primitives/streaming.cuh"

namespace pyops::cuda {
namespace two_taps {
namespace {

constexpr int kThreads = 256;

template <class Real>
__device__ __forceinline__ Real blend(const Real (&weight)[2], Real first, Real second) {
  return fma(weight[0], first, weight[1] * second);
}

// ---- Images that grow ----

constexpr int kMostThreads = 384;  // for a row that fits whole
constexpr int kChunk = 32;         // channels, for two sectors of halves
constexpr int kRoundRows = 4;      // of the input: one pack of shared memory for each column
constexpr int kCells = 2;          // input columns that a thread loads
// Short bands even out the multiprocessors' speeds. Halves have less time to repeat the set-up.
constexpr int kMostBandRows = 48, kMostFloatBandRows = 16;
constexpr int kRegisters = 80, kBusyThreads = 768;

struct Growth {
  Axis x, y, z;
  Tiling tiling;
  int stride[3];
  int64_t plane_elements;
  Divisor<int32_t> pitch, cells;  // a plane's columns in the output, and in the input
  int tile_outputs, band_rows;
  bool packed;
  Grid grid;
};

struct alignas(16) OutputRow {
  float weight[2];
  int bottom;  // the lower input row, or the only one
};

template <class T, bool kPacked>
__global__ void __maxnreg__(kRegisters)
    grow(const T* input, T* output, const __grid_constant__ Growth g) {
  using Cell = Pack<float, kRoundRows>;
  using Line = Pack<float, kColumns>;
  Cell* const tile = shared_memory<Cell>();
  OutputRow* const table = reinterpret_cast<OutputRow*>(tile + padded_slot(kCells * blockDim.x));
  const Tiling::Place place = g.tiling.place(blockIdx.x);
  const int first_row = place.band * g.band_rows, rows = min(g.y.output - first_row, g.band_rows);
  const int first_output = place.tile * g.tile_outputs;
  const int first_x = g.x.taps(first_output).first, first_y = g.y.taps(first_row).first;
  const int last_y = g.y.taps(first_row + rows - 1).second;
  const Axis::Taps zs = g.z.taps(place.slice);

  // A column that does not exist reads the first of all, and nobody looks at it.
  int sources[kCells];
  for (int k = 0; k < kCells; ++k) {
    const auto c = g.tiling.column(threadIdx.x + k * blockDim.x, g.cells);
    const int offset = int(g.tiling.plane_offset(place.first_plane + c.plane)) +
                       (first_x + c.x) * g.stride[0] + place.first_lane + c.lane;
    const bool exists = g.tiling.holds(place, c) && first_x + c.x < g.x.input;
    sources[k] = zs.first * g.stride[2] + (exists ? offset : 0);
  }
  T values[2][kCells][kRoundRows];
  const auto load = [&](int y) {
    for (int slice = 0; slice <= 1; ++slice) {
      if (slice > 0 && zs.first == zs.second) continue;
      for (int r = 0; r < kRoundRows; ++r) {
        const int row = min(y + r, g.y.input - 1) * g.stride[1] + slice * g.stride[2];
        for (int k = 0; k < kCells; ++k) {
          values[slice][k][r] = fetch(shifted(input, sources[k] + row));
        }
      }
    }
  };
  load(first_y);

#pragma unroll 1
  for (int r = threadIdx.x; r <= rows; r += blockDim.x) {
    const Axis::Taps ys = g.y.taps(first_row + r);
    const bool single = ys.first == ys.second;
    table[r] = {{single ? 0 : ys.weight[0], single ? 1 : ys.weight[1]}, r < rows ? ys.second : -1};
  }

  const int lanes = g.tiling.lanes.value, row_elements = g.x.output * g.tiling.channels;
  int left[kColumns], right[kColumns], targets[kColumns];
  float weights[kColumns][2];
  Tiling::Column c;
  for (int j = 0; j < kColumns; ++j) {
    if (!kPacked || j == 0) {
      c = g.tiling.column(column_number<kPacked>(j), g.pitch);
      const bool exists = g.tiling.holds(place, c) && first_output + c.x < g.x.output;
      targets[j] = exists ? c.plane * int(g.plane_elements) + c.x * g.tiling.channels + c.lane : -1;
      if (!exists) c = {};
    } else if (++c.lane == lanes) {
      c.lane = 0, ++c.x;
    }
    const Axis::Taps xs = g.x.taps(first_output + c.x);
    const int cell = c.plane * g.cells.value + (xs.first - first_x) * lanes + c.lane;
    left[j] = padded_slot(cell), right[j] = padded_slot(cell + (xs.second - xs.first) * lanes);
    weights[j][0] = xs.weight[0], weights[j][1] = xs.weight[1];
  }
  output += place.first_plane * g.plane_elements +
            (int64_t{place.slice} * g.y.output + first_row) * row_elements +
            (first_output * g.tiling.channels + place.first_lane);

  int next = 0;
  Line top{};
#pragma unroll 1
  for (int y = first_y; y <= last_y; y += kRoundRows) {
    for (int k = 0; k < kCells; ++k) {
      Cell cell;
      for (int r = 0; r < kRoundRows; ++r) cell[r] = widen(values[0][k][r]);
      if (zs.first != zs.second) {
        for (int r = 0; r < kRoundRows; ++r) {
          cell[r] = blend(zs.weight, cell[r], widen(values[1][k][r]));
        }
      }
      store_pack(tile[padded_slot(threadIdx.x + k * blockDim.x)].at, cell);
    }
    __syncthreads();
    Line lines[kRoundRows];
    for (int j = 0; j < kColumns; ++j) {
      const Cell first = load_pack<kRoundRows>(tile[left[j]].at),
                 second = load_pack<kRoundRows>(tile[right[j]].at);
      for (int r = 0; r < kRoundRows; ++r) lines[r][j] = blend(weights[j], first[r], second[r]);
    }
    __syncthreads();
    if (y + kRoundRows <= last_y) load(y + kRoundRows);
    if (kPacked && targets[0] < 0) continue;

    OutputRow row = load_pack<1>(table + next)[0];
#pragma unroll
    for (int r = 0; r < kRoundRows; ++r) {
#pragma unroll 1
      for (; row.bottom == y + r; row = load_pack<1>(table + ++next)[0]) {
        Line line;
        for (int j = 0; j < kColumns; ++j) {
          line[j] = row.weight[1] * lines[r][j];
          add_term(line[j], row.weight[0], top[j]);
        }
        if constexpr (kPacked) {
          emit_pack(shifted(output, targets[0]), narrow<T>(line));
          targets[0] += row_elements;
        } else {
          for (int j = 0; j < kColumns; ++j) {
            if (targets[j] < 0) continue;
            *shifted(output, targets[j] + next * row_elements) = narrow<T>(line[j]);
          }
        }
      }
      top = lines[r];
    }
  }
}

// A bound on the inputs that `count` consecutive outputs touch.
int64_t most_inputs(const ResizeAxis& axis, int64_t count) {
  return std::min(static_cast<int64_t>((count - 1) * axis.step + 1e-6) + 3, axis.input);
}

// The rows of a band, such that the last wave of blocks is nearly full.
int64_t cut_bands(int64_t rows, int most_rows, int64_t blocks_per_band, int64_t resident_blocks) {
  constexpr int kSetupRows = 6, kCandidates = 4;
  const int64_t fewest = divide_up(blocks_per_band * divide_up(rows, most_rows), resident_blocks);
  int64_t best = 0, least_cost = INT64_MAX;
  for (int64_t waves = fewest; waves < fewest + kCandidates; ++waves) {
    const int64_t band_rows = divide_up(rows, waves * resident_blocks / blocks_per_band);
    const int64_t cost = waves * (band_rows + kSetupRows);
    if (cost < least_cost) least_cost = cost, best = band_rows;
  }
  return best;
}

std::optional<Growth> plan_growth(const Context& context, const Resize& r) {
  const Image &in = r.input, &out = r.output;
  const ResizeAxis &x = r.axis[0], &y = r.axis[1];
  if (x.step > 1 || y.step > 1 || x.output < x.input || y.output < y.input || !fit_32_bits(in) ||
      !fits_tiling(in, out) || out.stride[1] * kMostBandRows >= kNarrowLimit) {
    return {};
  }
  Tiling tiling(in, out.channels_last(), kChunk);
  const int64_t lanes = tiling.lanes.value, plane_elements = out.elements() / tiling.planes;
  const bool packed =
      (tiling.chunks.value > 1 ? tiling.channels : x.output * lanes) % kColumns == 0 &&
      is_aligned(out.data, kColumns * size_of(out.dtype));
  // In columns, of which a thread has kColumns.
  const auto width = [&](int64_t outputs) {
    return std::max(outputs, most_inputs(x, outputs) * (kColumns / kCells)) * lanes;
  };

  // Whole rows if they fit, or else equal parts of them, which begin on a sector if that is cheap.
  int64_t outputs = x.output;
  constexpr int64_t kBlockColumns = kThreads * kColumns;
  if (width(outputs) > kMostThreads * kColumns) {
    constexpr int kSpare = 4;  // pixels, for the inputs at the tile's edges
    const int64_t room = std::max<int64_t>(
        kBlockColumns / lanes / std::max(1.0, x.step * kColumns / kCells) - kSpare, kColumns);
    constexpr int kSectorPixels = 16, kFewestSectors = 8;  // of halves
    const int64_t unit = room >= kFewestSectors * kSectorPixels
                             ? kSectorPixels
                             : kColumns / std::gcd<int64_t>(lanes, kColumns);
    outputs = round_up(divide_up(x.output, divide_up(x.output, room / unit * unit)), unit);
  }
  const int64_t most_planes = std::min<int64_t>(kNarrowLimit / plane_elements, tiling.planes);
  tiling.block_planes = std::max<int64_t>(std::min(kBlockColumns / width(outputs), most_planes), 1);
  tiling.tiles = divide_up(x.output, outputs), tiling.slices = out.size[2];
  const int threads = round_up(divide_up(tiling.block_planes * width(outputs), kColumns), kWarp);

  // In a long and thin image, a block would have two warps at most.
  if (y.output >= kThinRows && tiling.block_planes * outputs * lanes < 2 * kWarp * kColumns)
    return {};

  const int64_t blocks = tiling.blocks_per_band();
  const int64_t band_rows =
      cut_bands(y.output, is_half(out.dtype) ? kMostBandRows : kMostFloatBandRows, blocks,
                kBusyThreads / threads * device_of(context).multiprocessors);
  tiling.bands = divide_up(y.output, band_rows);
  static_assert(sizeof(OutputRow) == kPackBytes);
  const Grid grid{blocks * tiling.bands.value, threads,
                  (band_rows + 1 + padded_slot(kCells * threads)) * kPackBytes};
  return Growth{.x = x,
                .y = y,
                .z = r.axis[2],
                .tiling = tiling,
                .stride = {int(in.stride[0]), int(in.stride[1]), int(in.stride[2])},
                .plane_elements = plane_elements,
                .pitch = outputs * lanes,
                .cells = most_inputs(x, outputs) * lanes,
                .tile_outputs = int(outputs),
                .band_rows = int(band_rows),
                .packed = packed,
                .grid = grid};
}

// ---- Other images ----

constexpr int kStripRows = 8;           // over which a thread's set-up is spread
constexpr int kMostStrips = 32;         // bounds the table
constexpr int kSamplingRegisters = 48;  // for five blocks on a multiprocessor

// The rows of all planes are stacked. A block has strips of them, and a thread one column of one.
struct Sampling {
  ResizeAxis axis[3];
  int batch_stride, channel_stride, stride[3];
  Divisor<int> lanes, height, depth, planes;  // lanes * planes is the number of channels
  int rows, columns;
  Divisor<int32_t> tiles, tile_columns;
  int strips;
};

template <class Real>
struct alignas(16) SampledRow {
  int top, bottom;
  Real y[2], z[2];
  int next_slice;
};

template <class T>
__global__ void __maxnreg__(kSamplingRegisters)
    sample(const T* input, T* output, const __grid_constant__ Sampling s) {
  using Real = SumType<T>;
  constexpr int kBatch = sizeof(Real) == 4 ? 4 : 2;  // rows whose taps a thread has under way
  SampledRow<Real>* const table = shared_memory<SampledRow<Real>>();
  const auto [band, tile] = s.tiles.divide(blockIdx.x);
  const int first_row = band * s.strips * kStripRows;
#pragma unroll 1
  for (int r = threadIdx.x; r < s.strips * kStripRows; r += blockDim.x) {
    const auto [slice, y] = s.height.divide(min(first_row + r, s.rows - 1));
    const auto [plane, z] = s.depth.divide(slice);
    const auto [image, channel] = s.planes.divide(plane);
    const auto ys = s.axis[1].template taps<Real>(y), zs = s.axis[2].template taps<Real>(z);
    const int base =
        image * s.batch_stride + channel * s.channel_stride + int(zs.index[0]) * s.stride[2];
    table[r] = {base + int(ys.index[0]) * s.stride[1],
                base + int(ys.index[1]) * s.stride[1],
                {ys.weight[0], ys.weight[1]},
                {zs.weight[0], zs.weight[1]},
                int(zs.index[1] - zs.index[0]) * s.stride[2]};
  }
  const auto [strip, along] = s.tile_columns.divide(threadIdx.x);
  const int column = tile * s.tile_columns.value + along;
  const auto [x, lane] = s.lanes.divide(column);
  const auto xs = s.axis[0].template taps<Real>(x);
  const int left = int(xs.index[0]) * s.stride[0] + lane * s.channel_stride;
  const int right = left + int(xs.index[1] - xs.index[0]) * s.stride[0];
  __syncthreads();
  if (strip >= s.strips || column >= s.columns) return;

  const StreamReader read;
  const int end = min(s.rows - first_row, (strip + 1) * kStripRows);
  output += (first_row + strip * kStripRows) * s.columns + column;
#pragma unroll 1
  for (int r = strip * kStripRows; r < end; r += kBatch) {
    const SampledRow<Real>* const rows = table + r;
    const auto in_slice = [&](bool second) {
      T taps[kBatch][4];
      for (int k = 0; k < kBatch; ++k) {
        const int deeper = second ? rows[k].next_slice : 0;
        const int top = rows[k].top + deeper, bottom = rows[k].bottom + deeper;
        taps[k][0] = read(input + (left + top)), taps[k][1] = read(input + (right + top));
        taps[k][2] = read(input + (left + bottom)), taps[k][3] = read(input + (right + bottom));
      }
      Pack<Real, kBatch> values;
      for (int k = 0; k < kBatch; ++k) {
        values[k] = blend(rows[k].y, blend(xs.weight, widen(taps[k][0]), widen(taps[k][1])),
                          blend(xs.weight, widen(taps[k][2]), widen(taps[k][3])));
      }
      return values;
    };
    Pack<Real, kBatch> values = in_slice(false);
    if (!s.axis[2].copies()) {
      const Pack<Real, kBatch> behind = in_slice(true);
      for (int k = 0; k < kBatch; ++k) values[k] = blend(rows[k].z, values[k], behind[k]);
    }
    for (int k = 0; k < kBatch; ++k, output += s.columns) {
      if (r + k < end) *output = narrow<T>(values[k]);
    }
  }
}

template <class T>
void launch_sampling(const Context& context, const Resize& r) {
  const Image &in = r.input, &out = r.output;
  const int64_t lanes = out.channels_last() ? out.channels : 1;
  const int64_t columns = out.size[0] * lanes, rows = out.elements() / columns;
  const int64_t tiles = divide_up(columns, kThreads);
  const int64_t tile_columns = tiles > 1 ? round_up(divide_up(columns, tiles), kWarp) : columns;
  const int strips = std::min<int64_t>(kThreads / tile_columns, kMostStrips);
  const Grid grid{divide_up(rows, strips * kStripRows) * tiles,
                  int(round_up(strips * tile_columns, kWarp)),
                  strips * kStripRows * int64_t{sizeof(SampledRow<SumType<T>>)}};
  launch(context, sample<T>, grid, in.as<T>(), out.as<T>(),
         {.axis = {r.axis[0], r.axis[1], r.axis[2]},
          .batch_stride = int(in.batch_stride),
          .channel_stride = int(in.channel_stride),
          .stride = {int(in.stride[0]), int(in.stride[1]), int(in.stride[2])},
          .lanes = lanes,
          .height = out.size[1],
          .depth = out.size[2],
          .planes = out.channels / lanes,
          .rows = int(rows),
          .columns = int(columns),
          .tiles = tiles,
          .tile_columns = tile_columns,
          .strips = strips});
}

// Whether the kernels here would have too little to share.
bool suits_elements(const Context& context, const Resize& r) {
  constexpr int64_t kFewestColumns = 5, kSectorColumns = 8, kManyPlanes = 32;
  const Image& out = r.output;
  // Planes that lie side by side in a tile write their rows apart, in pieces of sectors.
  const bool many = out.elements() >= kManyPlanes * out.stride[1] * out.size[1];
  const bool thin =
      out.stride[1] < (many ? kSectorColumns : kFewestColumns) && out.size[1] >= kThinRows;
  return thin || out.size[1] == 1 || out.elements() <= device_of(context).resident_threads;
}

}  // namespace
}  // namespace two_taps

void resizing::resize_two_taps(const Context& context, const Resize& r) {
  using namespace two_taps;
  if (suits_elements(context, r)) return resize_by_elements(context, r);
  if (const std::optional<Growth> g = plan_growth(context, r)) {
    with_type<float, Half, BFloat16>(r.input.dtype, [&]<class T>(T) {
      launch(context, g->packed ? grow<T, true> : grow<T, false>, g->grid, r.input.as<T>(),
             r.output.as<T>(), *g);
    });
  } else if (fit_32_bits(r.input, r.output)) {
    with_floating_type(r.input.dtype, [&]<class T>(T) { launch_sampling<T>(context, r); });
  } else {
    resize_by_elements(context, r);
  }
}

}  // namespace pyops::cuda
