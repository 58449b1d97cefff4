// The spline prefilter along one axis.
//
// A block converts a tile into shared memory, runs the stages there, and writes it out, so the
// image crosses global memory once. A thread keeps its elements in registers, and a stage reads
// only their neighbours. Consecutive threads have consecutive elements of the buffer, whichever
// axis is filtered.
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "ops/spline_filter.hpp"

namespace pyops::cuda {
namespace {

constexpr int kThreads = 512, kEach = 8, kCapacity = kThreads * kEach;
// A whole warp reads one row where it can. More lanes would leave room for few rows.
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

template <class Action>
__device__ __forceinline__ void with_element(DType dtype, const Action& action) {
  switch (dtype) {
    case DType::f32:
      return action(float{});
    case DType::f64:
      return action(double{});
    case DType::f16:
      return action(Half{});
    case DType::bf16:
      return action(BFloat16{});
    case DType::u8:
      return action(std::uint8_t{});
    case DType::i8:
      return action(std::int8_t{});
    case DType::u16:
      return action(std::uint16_t{});
    default:
      return action(std::int16_t{});
  }
}

// The extended line, at a position that is not plain. `start` is the offset of its first source.
template <class Real>
__device__ __noinline__ Real extended(const Job<Real>& job, int64_t start, int64_t position) {
  Real sum = job.fill;
  bool adds = false;
  job.line.for_each_source(position, [&](int64_t index) {
    with_element(job.source.dtype, [&]<class S>(S) {
      const Real term = widen(fetch(job.source.template as<S>() + (start + index * job.inner)));
      sum = adds ? sum + term : term, adds = true;
    });
  });
  return sum;
}

// The plain elements come first, so that all their loads are under way together.
template <class Real>
__device__ __forceinline__ void read(const Job<Real>& job, const Tile& tile,
                                     Real (&values)[kEach]) {
  const int64_t begin = job.line.target_origin() + tile.first_row - job.reach;
  const int rows = tile.rows + 2 * job.reach;
  const int low = min(max(job.plain.begin - begin, int64_t{0}), int64_t{rows});
  const int high = min(max(job.plain.end - begin, int64_t{0}), int64_t{rows});
  const int64_t line_stride = job.line.sources() * job.inner;
  const int64_t corner = tile.first_line * line_stride + tile.first_lane;
  const int64_t first = corner + (begin - job.line.source_origin()) * job.inner;

  unsigned plain = 0, outside = 0;
  int64_t offsets[kEach];
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    const Cell c = cell_of(job, k);
    const bool exists = c.line < tile.lines && c.row < rows && c.lane < tile.lanes;
    const bool is_plain = c.row >= low && c.row < high;
    plain |= (exists && is_plain) << k, outside |= (exists && !is_plain) << k;
    offsets[k] = first + c.line * line_stride + c.row * job.inner + c.lane;
  }
  with_element(job.source.dtype, [&]<class S>(S) {
    S stored[kEach] = {};
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (plain >> k & 1) stored[k] = fetch(job.source.template as<S>() + offsets[k]);
    }
#pragma unroll
    for (int k = 0; k < kEach; ++k) values[k] = widen(stored[k]);
  });
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (!(outside >> k & 1)) continue;
    const Cell c = cell_of(job, k);
    values[k] = extended(job, corner + c.line * line_stride + c.lane, begin + c.row);
  }
}

template <class Real>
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
    if (stage.far != 0) values[k] = fma(stage.far, bend(2 * stage.distance), values[k]);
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
  with_element(job.target.dtype, [&]<class T>(T) {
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
  for (int i = 0; i < job.stage_count; ++i) run_stage(job.stages[i], mine, values);
  write(job, tile, values);
}

template <class Real>
void filter(const Context& context, const SplineFilter& request) {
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

}  // namespace

void run(const Context& context, const SplineFilter& request) {
  with_type<float, double>(request.real, [&]<class Real>(Real) { filter<Real>(context, request); });
}

}  // namespace pyops::cuda
