// The gradient in one kernel, which reads grad_output about once (twice if z is resized too).
//
// A thread owns four columns of grad_output and walks down the rows that touch a band of input
// rows, with a running sum for the input row above and one for the row below. Finished rows go to
// shared memory, where they are few enough to be summed along x cheaply. That happens every few
// rows, while the next loads are under way. The slices that touch a slice are just more rows of the
// walk.
#pragma once

#include <optional>

#include "cuda/follow.cuh"
#include "cuda/streaming.cuh"
#include "cuda/upsample/segments.cuh"
#include "cuda/upsample/tiling.cuh"

namespace pyops::cuda::upsampling {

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
  int sharer_bits;  // so many threads, as a power of two, share a sum along x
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

// Addresses in 32 bits save an addition at each access.
__device__ __forceinline__ unsigned shared_address(const float* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ float read_shared(unsigned address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

// The weight of an output for the input of its segment.
__device__ __forceinline__ float own_weight(const Axis::Taps& taps) {
  return taps.first == taps.second ? 1 : taps.weight[0];
}

// Lists the steps of a band.
__device__ __forceinline__ void list_steps(const Tiles& t, const TileTables& tables, int slice,
                                           int first_row, int rows) {
  // The last threads are the least likely to have a step.
  const int round = blockDim.x - 1 - threadIdx.x;
  if (threadIdx.x >= t.steps && round >= TileTables::kRounds) return;
  const int top = t.y.first_touching(first_row) + blockIdx.y;
  const int front = t.z.first_touching(slice), slices = t.z.begin(slice + 1) - front;
#pragma unroll 1
  for (int k = threadIdx.x; k < t.steps; k += blockDim.x) {
    const int row = slices > 1 ? k / slices : k, deeper = slices > 1 ? k - row * slices : 0;
    const Axis::Taps ys = t.y.taps(top + row * t.splits.value), zs = t.z.taps(front + deeper);
    const float weight = zs.first == slice ? own_weight(zs) : zs.weight[1];
    tables.steps[k] = {weight * own_weight(ys), weight * ys.weight[1], ys.first - first_row,
                       int(row * t.splits.value * int64_t{t.row_stride} + deeper * t.slice_stride)};
  }
  if (round < TileTables::kRounds) {
    const int end = t.y.begin(first_row + min((round + 1) * Tiles::kRoundRows, rows));
    tables.fixed.ends[round] = t.splits.quotient(end - top + t.splits.value - 1) * slices;
  }
  if (round == 0) tables.fixed.origin = front * t.slice_stride + int64_t{top} * t.row_stride;
}

// Lists the tasks and their weights. The tile's outputs begin `skew` columns into the sums.
__device__ __forceinline__ void list_tasks(const Tiles& t, const TileTables& tables,
                                           const Tiling::Place& place, int first_output, int skew) {
  const int first_input = place.tile * t.tile_inputs;
  const int inputs = min(t.x.input - first_input, t.tile_inputs);
#pragma unroll 1
  for (int k = threadIdx.x; k < inputs + 2; k += blockDim.x) {
    tables.begins[k] = t.x.begin(first_input - 1 + k) - first_output;
  }
  __syncthreads();
#pragma unroll 1
  for (int o = threadIdx.x; o < tables.begins[inputs + 1]; o += blockDim.x) {
    const Axis::Taps xs = t.x.taps(first_output + o);
    tables.weights[tables.weight_of(xs.first - first_input, o)] = own_weight(xs);
    tables.weights[tables.weight_of(xs.first - first_input + 1, o)] = xs.weight[1];
  }
#pragma unroll 1
  for (int k = threadIdx.x; k < t.tasks; k += blockDim.x) {
    const auto c = t.tiling.column(k >> t.sharer_bits, t.items);
    Task task{.target = -1};
    if (t.tiling.holds(place, c) && c.x < inputs) {
      const int sharer = k & ((1 << t.sharer_bits) - 1), lanes = t.tiling.lanes.value;
      const int o = tables.begins[c.x + t.x.copies()] + sharer;
      const float* const sums = tables.fixed.sums[0] + c.plane * t.pitch.value + skew + c.lane;
      task = {shared_address(sums + o * lanes),
              shared_address(sums + tables.begins[c.x + 2] * lanes),
              shared_address(tables.weights + tables.weight_of(c.x, o)),
              sharer > 0 ? -1 : c.plane * int(t.plane_elements) + c.x * t.tiling.channels + c.lane};
    }
    tables.tasks[k] = task;
  }
}

// A thread takes all rows of a round, which share their weights. A plain round has all its rows,
// and no sharers or splits.
template <class T, bool kPlain>
__device__ __forceinline__ void sum_along_x(const Tiles& t, const TileTables& tables, void* result,
                                            int64_t corner, int rows) {
  const int sharers = kPlain ? 1 : 1 << t.sharer_bits;
#pragma unroll 1
  for (int k = threadIdx.x; k < t.tasks; k += blockDim.x) {
    Task task = load_pack<1>(tables.tasks + k)[0];
    float sums[Tiles::kRoundRows] = {};
#pragma unroll 1
    for (; task.first < task.end;
         task.first += t.tap_bytes, task.weight += sharers * sizeof(float)) {
      const float weight = read_shared(task.weight);
      for (int r = 0; r < Tiles::kRoundRows; ++r) {
        sums[r] =
            fma(weight, read_shared(task.first + r * Tiles::kMostColumns * int{sizeof(float)}),
                sums[r]);
      }
    }
#pragma unroll 1
    for (int distance = sharers >> 1; distance > 0; distance >>= 1) {
      for (float& sum : sums) sum += __shfl_down_sync(kAllLanes, sum, distance);
    }
    if (task.target < 0) continue;
    const auto store = [&]<class Result>(Result) {
      Result* target = shifted(static_cast<Result*>(result) + corner, task.target);
      for (int r = 0; r < Tiles::kRoundRows; ++r, target = shifted(target, t.row_elements)) {
        if (kPlain || r < rows) *target = narrow<Result>(sums[r]);
      }
    };
    !kPlain&& kIsHalf<T>&& t.splits.value > 1 ? store(float{}) : store(T{});
  }
}

// The result is dense. With splits it is float, and has one copy for each.
template <class T, bool kPacked>
__global__ void __maxnreg__(Tiles::kRegisters)
    reduce_tiles(const T* grad_output, void* result, const __grid_constant__ Tiles t) {
  constexpr int kRoundRows = Tiles::kRoundRows, kLoads = kPacked ? 1 : kColumns;
  // As many as fit in registers. With halves that is a whole round, up to a scale of 2.5.
  constexpr int kBatch = !kPacked ? 5 : kIsHalf<T> ? Tiles::kMostBatch : 4;
  admit_follower();
  const TileTables tables(t);
  const Tiling::Place place = t.tiling.place(blockIdx.x);
  const int first_row = place.band * t.band_rows, rows = min(t.y.input - first_row, t.band_rows);
  const int first_input = place.tile * t.tile_inputs;
  list_steps(t, tables, place.slice, first_row, rows);

  // A column that does not exist reads the first of all, and nobody looks at its sums.
  const int first_output = t.x.first_touching(first_input);
  const int end_output = min(t.x.output, first_output + t.tile_outputs);
  const int first_column = first_output * t.tiling.lanes.value;
  const int skew = kPacked ? first_column % kColumns : 0;
  const T* sources[kLoads];
  for (int j = 0; j < kLoads; ++j) {
    const auto c = t.tiling.column(column_number<kPacked>(j), t.pitch, first_column - skew);
    sources[j] = grad_output;
    if (t.tiling.holds(place, c) && c.x < end_output) {
      sources[j] += t.tiling.plane_offset(place.first_plane + c.plane) +
                    (c.x * t.pixel_stride + place.first_lane + c.lane);
    }
  }
  const bool walks = column_number<kPacked>(0) < t.tiling.block_planes * t.pitch.value;
  __syncthreads();
  for (const T*& source : sources) source += tables.fixed.origin;

  const StreamReader read(t.z.copies());
  Word<sizeof(T) * kColumns / kLoads> batch[kBatch][kLoads];
  int step = 0, remaining;  // of the round's steps
  const auto load = [&](int round) {
    remaining = walks ? tables.fixed.ends[round] - step : 0;
    int offsets[kBatch];
    for (int k = 0; k < kBatch; ++k) offsets[k] = tables.steps[step + k].offset;
    for (int k = 0; k < kBatch; ++k) {
      for (int j = 0; j < kLoads; ++j) {
        if (k < remaining)
          batch[k][j] = read.word<kColumns / kLoads>(shifted(sources[j], offsets[k]));
      }
    }
  };
  load(0);
  list_tasks(t, tables, place, first_output, skew);

  Pack<float, kColumns> above{}, below{};
  int current = -1;
  const auto finish_row = [&] {
    float* const sums = tables.fixed.sums[current++ & (kRoundRows - 1)];
    if constexpr (kPacked) {
      store_pack(sums + column_number<true>(0), above);
    } else {
      for (int j = 0; j < kColumns; ++j) sums[column_number<false>(j)] = above[j];
    }
  };
  const auto advance_to = [&](int segment) {
#pragma unroll 1
    for (; current < segment; above = below, below = {}) finish_row();
  };
  int64_t corner = (int64_t{blockIdx.y} * t.tiling.planes + place.first_plane) * t.plane_elements +
                   (int64_t{place.slice} * t.y.input + first_row) * t.row_elements +
                   (first_input * t.tiling.channels + place.first_lane);
#pragma unroll 1
  for (int row = 0; row < rows; row += kRoundRows, corner += kRoundRows * t.row_elements) {
    bool finished;
    do {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (k >= remaining) break;
        const Step s = load_pack<1>(tables.steps + step + k)[0];
        const Pack<float, kColumns> values = widen(reinterpret<Pack<T, kColumns>>(batch[k]));
        // The first step of a segment moves the sums up as it adds to them.
        if (current < s.segment) {
          if (current + 1 < s.segment) advance_to(s.segment - 1);
          finish_row();
          for (int j = 0; j < kColumns; ++j) {
            above[j] = fma(s.own, values[j], below[j]);
            if (!t.y.copies()) below[j] = s.next * values[j];
          }
          continue;
        }
        for (int j = 0; j < kColumns; ++j) {
          above[j] = fma(s.own, values[j], above[j]);
          if (!t.y.copies()) below[j] = fma(s.next, values[j], below[j]);
        }
      }
      step += min(remaining, kBatch);
      finished = remaining <= kBatch;
      load(unsigned(row) / kRoundRows + finished);
    } while (!finished);
    if (walks) advance_to(min(row + kRoundRows, rows));
    __syncthreads();
    if (rows - row >= kRoundRows && t.sharer_bits == 0 && t.splits.value == 1) {
      sum_along_x<T, true>(t, tables, result, corner, kRoundRows);
    } else {
      sum_along_x<T, false>(t, tables, result, corner, rows - row);
    }
    __syncthreads();
  }
}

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
    // Neighbouring tiles both read a segment. Past so many columns of it, the widest tile pays.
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

inline std::optional<Tiles> plan_tiles(const Context& context, const UpsampleBackward& r) {
  const Image &g = r.grad_output, &result = r.grad_input;
  if (!fits_tiling(g, result) || std::abs(g.stride[1]) >= kNarrowLimit ||
      result.stride[1] * Tiles::kRoundRows >= kNarrowLimit)
    return {};
  // A tile should hold the outputs of several inputs, since those of one more are read too.
  constexpr int kFewestInputs = 8;
  const double pixels = std::min(kFewestInputs / r.axis[0].step, double(g.size[0]));
  int chunk = 64;
  while (chunk > 8 && chunk * pixels > Tiles::kMostColumns) chunk /= 2;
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
  // The shared memory of more than four blocks would leave L1 too small for their loads.
  constexpr int kMostResidentBlocks = 4;
  const int64_t resident_blocks =
      std::min(Tiles::kResidentThreads / t.grid.threads, kMostResidentBlocks) *
      device_of(context).multiprocessors;
  if (!cut_rows(t, r.axis[1], r.axis[2], resident_blocks)) return {};
  // The results of the splits must stay within the bound on workspace.
  if (t.splits.value > 1 && t.splits.value * result.elements() > g.elements()) return {};
  t.grid.shared_bytes = TileTables::bytes(t);
  if (t.grid.shared_bytes > device_of(context).shared_bytes) return {};
  return t;
}

}  // namespace pyops::cuda::upsampling
