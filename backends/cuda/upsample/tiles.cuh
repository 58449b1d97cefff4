// The gradient along y and x in one kernel, which reads grad_output about once.
//
// A thread owns four columns of grad_output and walks down the rows that touch a strip of input
// rows, with a running sum for the input row above and one for the row below. Finished rows go to
// shared memory, where they are few enough to be summed along x cheaply. The rows of all planes are
// stacked, so small planes fill a block too. With channels last, a tile takes a chunk of them.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/upsample/segments.cuh"

namespace pyops::cuda {

struct Tiles {
  static constexpr int kThreads = 256, kColumns = 4;
  static constexpr int kWidth = kThreads * kColumns;  // of all strips of a block, side by side
  static constexpr int kPitch = kWidth + kWidth / kWarp;
  static constexpr int kMostStrips = 64, kMostRows = 512;  // bound the tables
  static constexpr int kChunk = 32;                        // channels, for whole sectors
  // Input rows in a strip. Each strip reads one more segment than it owns.
  template <class Real>
  static constexpr int kStripRows = 32 / sizeof(Real);

  Segments x, y;
  int64_t batch_stride, channel_stride, slice_stride, row_stride, pixel_stride;
  Divisor<int64_t> input_height, output_height, depth, planes;
  int64_t rows, channels;  // stacked input rows, and interleaved channels
  Divisor<int32_t> chunks, across, lanes, groups, items;
  int tile_inputs, tile_outputs, strips, strip_rows, table_rows;
  bool packed;
  Grid grid;
};

template <class Real>
struct alignas(16) TileRow {
  Real own, next;
  int segment;  // a stacked input row, counted from the block's first
  int spills;
};

// A block's dynamic shared memory.
template <class Real>
struct TileTables {
  PYOPS_INLINE TileTables(const Tiles& t, char* space)
      : sums(reinterpret_cast<Real*>(space)),
        rows(reinterpret_cast<TileRow<Real>*>(sums + Tiles::kStripRows<Real> * Tiles::kPitch)),
        offsets(reinterpret_cast<int64_t*>(rows + t.table_rows)),
        bounds(offsets + t.table_rows),
        own(reinterpret_cast<Real*>(bounds + 2 * t.strips + 1)),
        next(own + t.tile_outputs),
        begins(reinterpret_cast<unsigned*>(next + t.tile_outputs)) {}

  static int64_t bytes(const Tiles& t) {
    return (Tiles::kStripRows<Real> * Tiles::kPitch + 2 * t.tile_outputs) * sizeof(Real) +
           t.table_rows * sizeof(TileRow<Real>) +
           (t.table_rows + 2 * t.strips + 1) * sizeof(int64_t) +
           (t.tile_inputs + 2) * sizeof(unsigned);
  }

  // The gaps keep a warp's accesses in different banks, at any power-of-two distance.
  __device__ __forceinline__ Real* column(unsigned i) const { return sums + i + i / kWarp; }

  Real* sums;           // a strip's rows, summed along y
  TileRow<Real>* rows;  // for each row of grad_output
  int64_t* offsets;     // of the same
  int64_t* bounds;      // each strip's first row and end, then the tile's first output
  Real *own, *next;     // the weights along x
  unsigned* begins;     // of the segments along x, from the one before the tile's; low bits only
};

// The result is dense. It is Real if `wide`, and T otherwise.
template <class T, bool kPacked>
__global__ void __launch_bounds__(Tiles::kThreads, sizeof(T) < 8 ? 4 : 2)
    reduce_tiles(const T* grad_output, void* result, bool wide, const __grid_constant__ Tiles t) {
  using Real = SumType<T>;
  constexpr int kColumns = Tiles::kColumns, kStripRows = Tiles::kStripRows<Real>;
  constexpr int kBatch = kPacked && kIsHalf<T> ? 10 : 6;  // rows in flight, as registers allow
  const TileTables<Real> tables(t, shared_memory<char>());
  const auto [place, chunk] = t.chunks.divide(blockIdx.x);
  const auto [band, tile] = t.across.divide(place);
  const int64_t first_row = int64_t{band} * t.strips * t.strip_rows;
  const int64_t first_input = int64_t{tile} * t.tile_inputs,
                first_lane = int64_t{chunk} * t.lanes.value;
  const int rows = min(t.rows - first_row, int64_t{t.strips * t.strip_rows});
  const int inputs = min(t.x.input - first_input, int64_t{t.tile_inputs});
  const int lanes = min(t.channels - first_lane, int64_t{t.lanes.value});

  // Find the outputs that touch the tile.
#pragma unroll 1
  for (int k = threadIdx.x; k < 2 * t.strips + inputs + 2; k += blockDim.x) {
    if (k < 2 * t.strips) {
      const auto [slice, y] =
          t.input_height.divide(first_row + min((k + 1) / 2 * t.strip_rows, rows));
      tables.bounds[k] = slice * t.y.output + t.y.begin(k % 2 ? y : t.y.first_touching(y));
    } else {
      const int64_t begin = t.x.begin(first_input - 1 + (k - 2 * t.strips));
      tables.begins[k - 2 * t.strips] = begin;
      if (k == 2 * t.strips)
        tables.bounds[k] = kPacked && t.channels == 1 ? begin & -kColumns : begin;
    }
  }
  __syncthreads();

  // Tabulate their weights.
  const int64_t top_row = tables.bounds[0], first_output = tables.bounds[2 * t.strips];
  const auto begin_of = [&](int k) { return int(tables.begins[k] - unsigned(first_output)); };
  const int outputs = begin_of(inputs + 1), table_rows = tables.bounds[2 * t.strips - 1] - top_row;
#pragma unroll 1
  for (int k = threadIdx.x; k < table_rows + outputs; k += blockDim.x) {
    if (k < table_rows) {
      const auto [slice, y] = t.output_height.divide(top_row + k);
      const auto [plane, z] = t.depth.divide(slice);
      const auto [image, channel] = t.planes.divide(plane);
      const Shares<Real> s = t.y.shares<Real>(y);
      tables.rows[k] = {s.own, s.next, int(slice * t.y.input + s.segment - first_row), s.spills};
      tables.offsets[k] = image * t.batch_stride + channel * t.channel_stride + z * t.slice_stride +
                          y * t.row_stride;
    } else {
      const Shares<Real> s = t.x.shares<Real>(first_output + (k - table_rows));
      tables.own[k - table_rows] = s.own, tables.next[k - table_rows] = s.next;
    }
  }
  __syncthreads();

  // Sum along y.
  const auto [strip, group] = t.groups.divide(threadIdx.x);
  const int strip_columns = t.groups.value * kColumns;
  const int strip_first = strip * t.strip_rows, strip_end = min(strip_first + t.strip_rows, rows);
  const auto [x, lane] = t.lanes.divide(group * kColumns);
  const int columns = t.channels == 1 ? outputs - x : lanes - lane;  // of the thread's that exist
  if (strip_first < rows && x < outputs && columns > 0) {
    const T* const source = grad_output + (first_output + x) * t.pixel_stride + first_lane + lane;
    Real* const cells = tables.column(threadIdx.x * kColumns);
    Pack<Real, kColumns> above{}, below{};
    int current = strip_first - 1;
    const auto advance_to = [&](int segment) {
#pragma unroll 1
      for (; current < segment; ++current) {
        if (current >= strip_first) {
          for (int j = 0; j < kColumns; ++j)
            cells[(current - strip_first) * Tiles::kPitch + j] = above[j];
        }
        above = below, below = {};
      }
    };
    const int end = tables.bounds[2 * strip + 1] - top_row;
#pragma unroll 1
    for (int first = tables.bounds[2 * strip] - top_row; first < end; first += kBatch) {
      Pack<T, kColumns> batch[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const T* const row = source + tables.offsets[min(first + k, end - 1)];
        if constexpr (kPacked) {
          batch[k] = fetch_pack<kColumns>(row);
        } else {
          for (int j = 0; j < kColumns; ++j)
            batch[k][j] = j == 0 || j < columns ? fetch(row + j) : T{};
        }
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (first + k >= end) break;
        const TileRow<Real> row = load_pack<1>(tables.rows + first + k)[0];
        advance_to(row.segment);
        const Pack<Real, kColumns> values = widen(batch[k]);
        for (int j = 0; j < kColumns; ++j) {
          above[j] = fma(row.own, values[j], above[j]);
          if (row.spills) below[j] = fma(row.next, values[j], below[j]);
        }
      }
    }
    advance_to(strip_end);
  }
  __syncthreads();

  // Sum along x. A thread takes all rows of a strip, which share their weights.
#pragma unroll 1
  for (int item = threadIdx.x; item < t.strips * t.items.value; item += blockDim.x) {
    const auto [strip, cell] = t.items.divide(item);
    const auto [i, lane] = t.lanes.divide(cell);
    const int count = min(t.strip_rows, rows - strip * t.strip_rows);
    if (i >= inputs || lane >= lanes || count <= 0) continue;
    const int middle = begin_of(i + 1), end = begin_of(i + 2);
    Real sums[kStripRows] = {};
#pragma unroll 1
    for (int o = t.x.copies() ? middle : begin_of(i); o < end; ++o) {
      const Real weight = (o < middle ? tables.next : tables.own)[o];
      const Real* const cells = tables.column(strip * strip_columns + o * t.lanes.value + lane);
      for (int r = 0; r < kStripRows; ++r) sums[r] = fma(weight, cells[r * Tiles::kPitch], sums[r]);
    }
    const int64_t pitch = t.x.input * t.channels;
    const int64_t offset = (first_row + strip * t.strip_rows) * pitch +
                           (first_input + i) * t.channels + first_lane + lane;
    const auto store = [&]<class Result>(Result) {
      Result* destination = static_cast<Result*>(result) + offset;
#pragma unroll
      for (int r = 0; r < kStripRows; ++r, destination += pitch) {
        if (r == count) break;
        *destination = narrow<Result>(sums[r]);
      }
    };
    kIsHalf<T>&& wide ? store(Real{}) : store(T{});
  }
}

// Returns nothing if a few inputs have more outputs than a tile can hold.
template <class T>
std::optional<Tiles> plan_tiles(const Context& context, const UpsampleBackward& r) {
  using Real = SumType<T>;
  constexpr int kColumns = Tiles::kColumns;
  const Image& g = r.grad_output;
  const Segments x = r.axis[0], y = r.axis[1];
  const bool last = g.channels_last();
  const int64_t channels = last ? g.channels : 1, planes = g.channels / channels;
  const int64_t lanes = last ? std::min<int64_t>(round_up(channels, kColumns), Tiles::kChunk) : 1;
  const int64_t rows = g.batch * planes * g.size[2] * y.input;

  int64_t multiples = g.batch_stride * (g.batch > 1) | g.stride[2] * (g.size[2] > 1) |
                      g.stride[1] * (g.size[1] > 1);
  multiples |= last ? channels | g.stride[0] : g.size[0] | g.channel_stride * (planes > 1);
  const bool packed = multiples % kColumns == 0 && is_aligned(g.data, alignof(Pack<T, kColumns>));

  // Whole rows if they fit, or else equal parts of them. A packed part may begin a little early.
  int64_t inputs = x.input, outputs = x.output;
  if (std::max(inputs, outputs) * lanes > Tiles::kWidth) {
    const int64_t early = packed && !last ? kColumns - 1 : 0;
    const int64_t room = Tiles::kWidth / lanes;
    inputs = static_cast<int64_t>(std::min(room / x.scale, double(room)));
    while (inputs > 0 && x.most_outputs(inputs + 1) + early > room) --inputs;
    if (inputs == 0) return {};
    inputs = divide_up(x.input, divide_up(x.input, inputs));
    outputs = x.most_outputs(inputs + 1) + early;
  }
  const int64_t groups = divide_up(outputs * lanes, kColumns);
  const int64_t across = divide_up(x.input, inputs), chunks = divide_up(channels, lanes);

  // Shorter strips make more threads, which matters more than the rows that are read twice.
  const auto table_rows = [&](int64_t block_rows) {
    const int64_t whole = block_rows / y.input, rest = block_rows % y.input + 1;
    return whole * y.output + y.most_outputs(rest);
  };
  const int64_t enough_threads = Tiles::kThreads * device_of(context).multiprocessors;
  int64_t strip_rows = Tiles::kStripRows<Real>;
  while (strip_rows > 1 && (table_rows(strip_rows) > Tiles::kMostRows ||
                            rows / strip_rows * across * chunks * groups < enough_threads)) {
    strip_rows /= 2;
  }
  int64_t strips = std::min<int64_t>(Tiles::kThreads / groups, Tiles::kMostStrips);
  while (strips > 0 && table_rows(strips * strip_rows) > Tiles::kMostRows) --strips;
  if (strips == 0) return {};

  Tiles t{.x = x,
          .y = y,
          .batch_stride = g.batch_stride,
          .channel_stride = g.channel_stride,
          .slice_stride = g.stride[2],
          .row_stride = g.stride[1],
          .pixel_stride = g.stride[0],
          .input_height = y.input,
          .output_height = y.output,
          .depth = g.size[2],
          .planes = planes,
          .rows = rows,
          .channels = channels,
          .chunks = chunks,
          .across = across,
          .lanes = lanes,
          .groups = groups,
          .items = inputs * lanes,
          .tile_inputs = int(inputs),
          .tile_outputs = int(outputs),
          .strips = int(strips),
          .strip_rows = int(strip_rows),
          .table_rows = int(table_rows(strips * strip_rows)),
          .packed = packed};
  t.grid = {divide_up(rows, strips * strip_rows) * across * chunks,
            int(round_up(strips * groups, kWarp)), TileTables<Real>::bytes(t)};
  return t;
}

}  // namespace pyops::cuda
