// The gradient in one kernel, which reads grad_output about once (twice if z is resized too).
//
// A thread owns four columns of grad_output and walks down the rows that touch a band of input
// rows, with a running sum for the input row above and one for the row below. Finished rows go to
// shared memory, where they are few enough to be summed along x cheaply. That happens every few
// rows, while the next loads are under way. The slices that touch a slice are just more rows of the
// walk.
#pragma once

#include "cuda/ops/resize/terms.cuh"
#include "cuda/ops/resize/two_taps/tile_plan.cuh"
#include "cuda/primitives/streaming.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "ops/lanes.hpp"

namespace pyops::cuda::two_taps {

// Addresses in 32 bits save an addition at each access.
__device__ __forceinline__ unsigned shared_address(const float* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ float read_shared(unsigned address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

// Lists the steps of a band.
__device__ __forceinline__ void list_steps(const Tiles& t, const TileTables& tables, int slice,
                                           int first_row, int rows) {
  // The last threads are the least likely to have a step.
  const int round = blockDim.x - 1 - threadIdx.x;
  if (threadIdx.x >= t.steps && round >= TileTables::kRounds) return;
  const int top = t.y.first_touching(first_row) + blockIdx.y;
  const int front = t.z.first_weighing(slice), slices = t.z.begin(slice + 1) - front;
#pragma unroll 1
  for (int k = threadIdx.x; k < t.steps; k += blockDim.x) {
    const int row = slices > 1 ? k / slices : k, deeper = slices > 1 ? k - row * slices : 0;
    const Axis::Taps ys = t.y.taps(top + row * t.splits.value), zs = t.z.taps(front + deeper);
    const float weight = zs.first == slice ? zs.own() : zs.weight[1];
    tables.steps[k] = {weight * ys.own(), weight * ys.next(), ys.first - first_row,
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
    tables.weights[tables.weight_of(xs.first - first_input, o)] = xs.own();
    tables.weights[tables.weight_of(xs.first - first_input + 1, o)] = xs.next();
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
        add_term(sums[r], weight,
                 read_shared(task.first + r * Tiles::kMostColumns * int{sizeof(float)}));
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
    const bool partial = !kPlain && kIsHalf<T> && t.splits.value > 1;
    partial ? store(float{}) : store(T{});
  }
}

// The result is dense. With splits it is float, and has one copy for each.
template <class T, bool kPacked>
__global__ void __maxnreg__(Tiles::kRegisters)
    reduce_tiles(const T* grad_output, void* result, const __grid_constant__ Tiles t) {
  constexpr int kRoundRows = Tiles::kRoundRows, kLoads = kPacked ? 1 : kColumns;
  // As many as fit in registers. With halves that is a whole round, up to a scale of 2.5.
  constexpr int kBatch = !kPacked ? 5 : kIsHalf<T> ? Tiles::kMostBatch : 4;
  allow_dependent_launch();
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
        if (k < remaining) {
          batch[k][j] = read.word<kColumns / kLoads>(shifted(sources[j], offsets[k]));
        }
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
            below[j] = weighted(s.next, values[j]);
          }
          continue;
        }
        for (int j = 0; j < kColumns; ++j) {
          above[j] = fma(s.own, values[j], above[j]);
          add_term(below[j], s.next, values[j]);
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

}  // namespace pyops::cuda::two_taps
