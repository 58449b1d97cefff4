// The spline prefilter along one axis, by tiles or by runs.
//
// In general, a block converts a tile into shared memory, runs the stages there, and writes
// it out. A thread keeps its elements in registers, and a stage reads only their neighbours.
// Consecutive threads have consecutive elements of the buffer, whichever axis is filtered.
//
// At order 3 in float, a thread has a run of one line in registers, with its reach on both sides.
// The stages then need no memory and no barrier.
#include <cmath>

#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/sampling/picture.cuh"
#include "ops/spline_filter.hpp"

namespace pyops::cuda {
namespace spline {
namespace {

// ---- Tiles ----

constexpr int kThreads = 512, kEach = 8, kCapacity = kThreads * kEach;
// Lanes are the elements of a row, side by side in memory. A warp reads one row where it can, and
// wider rows would leave room for too few of them.
constexpr int kMostLanes = kWarp;

template <class Real>
struct Stage {
  int distance;  // in the buffer
  Real near, far;
};

template <class Real>
struct Job {
  Array source, target;
  int64_t outer, inner;
  SplineLine line;
  SplineLine::Positions plain;
  int lines, rows, reach;
  Divisor<int32_t> lanes, pitch;  // of the buffer; a line has `pitch` rows
  Divisor<int64_t> lane_tiles, row_tiles;
  int guard;  // elements on both sides of the buffer, which only unused results read
  int stage_count;
  Stage<Real> stages[SplineStages::kMost];
  Real fill;
};

// A block's tile: where it begins, and how much of it exists.
struct Tile {
  int64_t first_line, first_row, first_lane;
  int lines, rows, lanes;
};

// An element of the buffer.
struct Cell {
  int line, row, lane;
};

template <class Real>
__device__ __forceinline__ Tile tile_of(const Job<Real>& job) {
  const auto [band, lane_tile] = job.lane_tiles.divide(blockIdx.x);
  const auto [group, row_tile] = job.row_tiles.divide(band);
  const int64_t line = group * job.lines, row = row_tile * job.rows;
  const int64_t lane = lane_tile * job.lanes.value;
  return {line,
          row,
          lane,
          int(min(int64_t{job.lines}, job.outer - line)),
          int(min(int64_t{job.rows}, job.line.targets() - row)),
          int(min(int64_t{job.lanes.value}, job.inner - lane))};
}

template <class Real>
__device__ __forceinline__ Cell cell_of(const Job<Real>& job, int k) {
  const auto [across, lane] = job.lanes.divide(threadIdx.x + k * kThreads);
  const auto [line, row] = job.pitch.divide(across);
  return {line, row, lane};
}

// The one source of a forward line's position, or -1 for the fill.
__device__ __noinline__ int64_t source_at(const SplineLine& line, int64_t position) {
  int64_t source = -1;
  line.for_each_source(position, [&](int64_t index) { source = index; });
  return source;
}

// The sum of an adjoint line's sources at a position. `start` is the offset of the line.
template <class Real>
__device__ __noinline__ Real folded_sum(const Job<Real>& job, int64_t start, int64_t position) {
  Real sum = 0;
  job.line.for_each_source(position, [&](int64_t index) {
    sampling::switch_interpolated(job.source.dtype, [&]<class S>(S) {
      sum += widen(fetch(job.source.template as<S>() + (start + index * job.inner)));
    });
  });
  return sum;
}

// All offsets are found first, so that the loads are under way together.
template <class Real>
__device__ __forceinline__ void read(const Job<Real>& job, const Tile& tile,
                                     Real (&values)[kEach]) {
  const int64_t begin = job.line.target_origin() + tile.first_row - job.reach;
  const int rows = tile.rows + 2 * job.reach;
  const int low = min(max(job.plain.begin - begin, int64_t{0}), int64_t{rows});
  const int high = min(max(job.plain.end - begin, int64_t{0}), int64_t{rows});
  const int64_t line_stride = job.line.sources() * job.inner;
  const int64_t corner = tile.first_line * line_stride + tile.first_lane;
  const int64_t first_source = begin - job.line.source_origin();

  unsigned loaded = 0, summed = 0;
  int64_t offsets[kEach];
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    const Cell c = cell_of(job, k);
    const bool exists = c.line < tile.lines && c.row < rows && c.lane < tile.lanes;
    int64_t source = first_source + c.row;
    if (exists && (c.row < low || c.row >= high)) {
      source = job.line.adjoint ? -1 : source_at(job.line, begin + c.row);
      summed |= job.line.adjoint << k;
    }
    loaded |= (exists && source >= 0) << k;
    offsets[k] = corner + c.line * line_stride + source * job.inner + c.lane;
  }
  sampling::switch_interpolated(job.source.dtype, [&]<class S>(S) {
    S stored[kEach] = {};
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (loaded >> k & 1) stored[k] = fetch(job.source.template as<S>() + offsets[k]);
    }
#pragma unroll
    for (int k = 0; k < kEach; ++k) values[k] = loaded >> k & 1 ? Real(widen(stored[k])) : job.fill;
  });
  if (!summed) return;
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (!(summed >> k & 1)) continue;
    const Cell c = cell_of(job, k);
    values[k] = folded_sum(job, corner + c.line * line_stride + c.lane, begin + c.row);
  }
}

template <bool kFar, class Real>
__device__ __forceinline__ void run_stage(const Stage<Real>& stage, Real* mine,
                                          Real (&values)[kEach]) {
#pragma unroll
  for (int k = 0; k < kEach; ++k) mine[k * kThreads] = values[k];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    const Real value = values[k];
    const auto bend = [&](int d) {
      return fma(Real(-2), value, mine[k * kThreads - d] + mine[k * kThreads + d]);
    };
    values[k] = fma(stage.near, bend(stage.distance), value);
    if constexpr (kFar) values[k] = fma(stage.far, bend(2 * stage.distance), values[k]);
  }
  __syncthreads();
}

template <class T, class Real>
__device__ __forceinline__ T stored_as(Real value) {
  if constexpr (std::is_integral_v<T>) {
    constexpr int kRange = 1 << 8 * sizeof(T), kLeast = std::is_signed_v<T> ? -kRange / 2 : 0;
    const Real away = value == value ? value + copysign(Real(0.5), value) : 0;
    return static_cast<int>(fmin(fmax(away, Real(kLeast)), Real(kLeast + kRange - 1)));
  } else {
    return narrow<T>(value);
  }
}

template <class Real>
__device__ __forceinline__ void write(const Job<Real>& job, const Tile& tile,
                                      Real (&values)[kEach]) {
  const int64_t targets = job.line.targets(), line_stride = targets * job.inner;
  const int64_t first =
      tile.first_line * line_stride + tile.first_row * job.inner + tile.first_lane;
  const bool halves = job.line.halves_ends();
  const int halved_first = halves && tile.first_row == 0 ? 0 : -1;
  const int halved_last = halves && tile.first_row + tile.rows == targets ? tile.rows - 1 : -1;

  unsigned wanted = 0;
  int64_t offsets[kEach];
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    const Cell c = cell_of(job, k);
    const int row = c.row - job.reach;
    wanted |= (c.line < tile.lines && row >= 0 && row < tile.rows && c.lane < tile.lanes) << k;
    offsets[k] = first + c.line * line_stride + row * job.inner + c.lane;
    if (row == halved_first || row == halved_last) values[k] *= Real(0.5);
  }
  sampling::switch_interpolated(job.target.dtype, [&]<class T>(T) {
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (wanted >> k & 1) job.target.template as<T>()[offsets[k]] = stored_as<T>(values[k]);
    }
  });
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 2) filter_tiles(const __grid_constant__ Job<Real> job) {
  const Tile tile = tile_of(job);
  Real values[kEach];
  read(job, tile, values);
  Real* const mine = shared_memory<Real>() + job.guard + threadIdx.x;
#pragma unroll 1
  for (int i = 0; i < job.stage_count; ++i) {
    const Stage<Real>& stage = job.stages[i];
    stage.far != 0 ? run_stage<true>(stage, mine, values) : run_stage<false>(stage, mine, values);
  }
  write(job, tile, values);
}

template <class Real>
void filter_in_tiles(const Context& context, const SplineFilter& request) {
  const SplineStages& stages = request.stages;
  const SplineTiling tiling(request, kCapacity, kMostLanes);
  Job<Real> job{.source = request.source,
                .target = request.target,
                .outer = request.outer,
                .inner = request.inner,
                .line = request.line,
                .plain = request.line.plain(),
                .lines = int(tiling.lines),
                .rows = int(tiling.rows),
                .reach = stages.reach,
                .lanes = tiling.lanes,
                .pitch = tiling.rows + 2 * stages.reach,
                .lane_tiles = tiling.lane_tiles,
                .row_tiles = tiling.row_tiles,
                .guard = 0,
                .stage_count = stages.count,
                .fill = Real(request.fill)};
  for (int i = 0; i < stages.count; ++i) {
    const SplineStage& stage = stages.at[i];
    job.stages[i] = {stage.step * job.lanes.value, Real(stage.near), Real(stage.far)};
    job.guard = std::max(job.guard, stage.reach() * job.lanes.value);
  }
  const int64_t shared_bytes = (kCapacity + 2 * job.guard) * sizeof(Real);
  launch(context, filter_tiles<Real>, {tiling.count, kThreads, shared_bytes}, job);
}

// ---- Runs ----

// Order 3 in float has these stages, with steps of 1, 2, 4 and 8.
constexpr int kCubicStages = 4, kCubicReach = (1 << kCubicStages) - 1;
constexpr int kRun = kWarp, kWindow = kRun + 2 * kCubicReach, kRunThreads = 128;

// Lines are numbered through `outer` and `inner`, and each is cut into runs.
struct Runs {
  SplineLine line;
  int64_t lines;
  Divisor<int64_t> inner, per_line;
  float near[kCubicStages], fill;
};

// Leaves the run at the start of the window: each result takes the place of its first tap.
template <int kStage = 0>
__device__ __forceinline__ void filter_window(const Runs& job, float (&values)[kWindow]) {
  constexpr int kStep = 1 << kStage;
#pragma unroll
  for (int i = 0; i < kWindow - 2 * (2 * kStep - 1); ++i) {
    const float middle = values[i + kStep], sides = values[i] + values[i + 2 * kStep];
    values[i] = fmaf(job.near[kStage], fmaf(-2, middle, sides), middle);
  }
  if constexpr (kStage + 1 < kCubicStages) filter_window<kStage + 1>(job, values);
}

// A block has the same run of neighbouring lines.
__global__ void __launch_bounds__(kRunThreads)
    filter_columns(const float* source, float* target, const __grid_constant__ Runs job) {
  __shared__ int offsets[kWindow];  // of each source in its line; negative for the fill
  const auto [group, run] = job.per_line.divide(blockIdx.x);
  const int first = run * kRun, inner = job.inner.value;
  if (threadIdx.x < kWindow) {
    const int64_t position = job.line.first + first - kCubicReach + int(threadIdx.x);
    offsets[threadIdx.x] = source_at(job.line, position) * inner;
  }
  __syncthreads();
  const int64_t line = group * kRunThreads + threadIdx.x;
  if (line >= job.lines) return;
  const auto [outer, lane] = job.inner.divide(line);
  source += outer * job.line.length * inner + lane;
  target += (outer * job.line.count + first) * inner + lane;

  float values[kWindow];
#pragma unroll
  for (int i = 0; i < kWindow; ++i) values[i] = fetch(source + max(offsets[i], 0));
  if (job.line.extension == Extension::fill) {
#pragma unroll
    for (int i = 0; i < kWindow; ++i) values[i] = offsets[i] < 0 ? job.fill : values[i];
  }
  filter_window(job, values);
  const int rows = job.line.count - first;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < rows) target[i * inner] = values[i];
  }
}

// Along the last axis, a warp moves its threads' windows through shared memory, one at a time.
__global__ void __launch_bounds__(kRunThreads)
    filter_rows(const float* source, float* target, const __grid_constant__ Runs job) {
  // The odd pitch keeps the threads of a warp on different banks.
  __shared__ float windows[kRunThreads][kWindow + 1];
  struct Place {
    int64_t source, target;  // of the window, and of the run
    int low, high, outputs;  // The window's elements [low, high) lie within the line.
  };
  __shared__ Place places[kRunThreads];
  const int lane = threadIdx.x % kWarp, leader = threadIdx.x - lane;
  const auto [line, run] = job.per_line.divide(thread_index());
  const int64_t length = job.line.length, begin = job.line.first + run * kRun - kCubicReach;
  const bool exists = line < job.lines;
  const int low = min(max(-begin, int64_t{0}), int64_t{kWindow});
  const int high = exists ? min(max(length - begin, int64_t{low}), int64_t{kWindow}) : low;
  const int outputs = exists ? min(job.line.count - run * kRun, int64_t{kRun}) : 0;
  places[threadIdx.x] = {line * length + begin, line * job.line.count + run * kRun, low, high,
                         outputs};
  __syncwarp();

  constexpr int kBatch = 8;  // of windows whose loads are under way together
#pragma unroll 1
  for (int first = leader; first < leader + kWarp; first += kBatch) {
    float loaded[kBatch][2];
#pragma unroll
    for (int k = 0; k < 2 * kBatch; ++k) {
      const Place& place = places[first + k / 2];
      const int i = lane + k % 2 * kWarp;
      loaded[k / 2][k % 2] =
          fetch(source + (i >= place.low && i < place.high ? place.source + i : 0));
    }
#pragma unroll
    for (int k = 0; k < 2 * kBatch; ++k) {
      const int i = lane + k % 2 * kWarp;
      if (i < kWindow) windows[first + k / 2][i] = loaded[k / 2][k % 2];
    }
  }
  __syncwarp();

  // What lies past an end is mostly the image of something in the same window.
  float* const mine = windows[threadIdx.x];
  const int needed = exists ? outputs + 2 * kCubicReach : 0;
#pragma unroll 1
  for (int i = low > 0 ? 0 : high; i < needed; i = i + 1 == low ? high : i + 1) {
    const int64_t at = source_at(job.line, begin + i);
    const bool held = at - begin >= low && at - begin < high;
    mine[i] = at < 0 ? job.fill : held ? mine[at - begin] : fetch(source + (line * length + at));
  }
  float values[kWindow];
#pragma unroll
  for (int i = 0; i < kWindow; ++i) values[i] = mine[i];
  filter_window(job, values);
#pragma unroll
  for (int i = 0; i < kRun; ++i) mine[i] = values[i];
  __syncwarp();
#pragma unroll 8
  for (int k = leader; k < leader + kWarp; ++k) {
    if (lane < places[k].outputs) target[places[k].target + lane] = windows[k][lane];
  }
}

// A warp's accesses must fill sectors, and a line's offsets fit 32 bits.
bool suits_runs(const SplineFilter& r) {
  const bool floats = r.source.dtype == DType::f32 && r.target.dtype == DType::f32;
  const bool cubic = r.stages.count == kCubicStages && r.stages.reach == kCubicReach;
  constexpr int kSectorFloats = 8;
  const bool fills = r.inner == 1 ? r.line.count >= kSectorFloats
                                  : r.inner >= kSectorFloats && r.outer * r.inner >= kWarp;
  return floats && r.real == DType::f32 && cubic && !r.line.adjoint && fills &&
         std::max(r.line.length, r.line.count) * r.inner < INT32_MAX;
}

void filter_in_runs(const Context& context, const SplineFilter& request) {
  const int64_t lines = request.outer * request.inner, runs = divide_up(request.line.count, kRun);
  Runs job{request.line, lines, request.inner, runs};
  for (int i = 0; i < kCubicStages; ++i) job.near[i] = request.stages.at[i].near;
  job.fill = request.fill;
  const bool rows = request.inner == 1;
  const Grid grid = rows ? cover(lines * runs, kRunThreads)
                         : Grid{divide_up(lines, kRunThreads) * runs, kRunThreads};
  launch(context, rows ? filter_rows : filter_columns, grid, request.source.as<float>(),
         request.target.as<float>(), job);
}

}  // namespace
}  // namespace spline

void run(const Context& context, const SplineFilter& request) {
  using namespace spline;
  if (suits_runs(request)) return filter_in_runs(context, request);
  with_type<float, double>(request.real,
                           [&]<class Real>(Real) { filter_in_tiles<Real>(context, request); });
}

}  // namespace pyops::cuda
