// The matrices' gradient: a sum over all points, in an order that depends on the shapes alone.
//
// A thread sums its column, and a block its threads. A second kernel adds the blocks' parts in
// double. No float sum has more than a few dozen terms.
#include "cuda/ops/warp/locator.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/sampling/slopes.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda::warp {
namespace {

constexpr int kMostRounds = 8;  // they share the cost of the block's sum
constexpr int kMostWarps = kPointThreads / kWarp;

// A block takes points of one image. `parts` is (entries, blocks).
template <class T, class Real, class K>
__global__ void __launch_bounds__(kPointThreads, std::min(kResidentBlocks<Real, K>, 3))
    sum_slopes(const __grid_constant__ MatrixLocator<Real> locator,
               const __grid_constant__ Tiling<Real> tiling,
               const __grid_constant__ Geometry<Real> geometry, Image input, Image grad_output,
               IndexOf<Real> chunk, Real* parts) {
  constexpr int kDims = K::kDims, kColumns = kDims + 1, kLast = kDims - 1;
  allow_dependent_launch();
  const auto start = tiling.template first<kDims>();
  Real level[kColumns] = {}, moment[kColumns] = {};
  Column<Real, K>(locator, start).each_point(tiling, start, [&](const auto& spot, const auto& at) {
    Real slopes[kDims], by_row[kColumns];
    with_element<T, Real, K, false>(input.dtype, [&]<class S>(S) {
      find_slopes(at.stencil, Upstream<S, Real>(grad_output, spot, chunk), input, spot, slopes);
    });
    const Real inverse = geometry.projective && at.divisor != 0 ? 1 / Real(at.divisor) : 0;
    geometry.pull_back(slopes, at.position, inverse, by_row);
    const Real last = geometry.output.coordinate(kLast, spot.origin[kLast]);
    for (int r = 0; r < kColumns; ++r) level[r] += by_row[r], moment[r] += by_row[r] * last;
  });

  __shared__ Real sums[kMostWarps][kMostEntries];
  const int rows = kDims + geometry.projective;
#pragma unroll
  for (int e = 0; e < kColumns * kColumns; ++e) {
    const int r = e / kColumns, b = e % kColumns;
    if (r == rows) break;
    const Real factor = b < kLast ? geometry.output.coordinate(b, start.origin[b]) : 1;
    const Real sum = team_sum(b == kLast ? moment[r] : level[r] * factor);
    if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp][e] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= rows * kColumns) return;
  Real total = 0;
  for (int w = 0; w < kMostWarps; ++w) total += w < blockDim.x / kWarp ? sums[w][threadIdx.x] : 0;
  parts[(int64_t{threadIdx.x} * gridDim.x + blockIdx.x) * gridDim.y + blockIdx.y] = total;
}

// The threads that add the `count` parts of one entry: some lanes of a warp, or a whole block.
int team_for(int64_t count) {
  return count > kPointThreads ? kPointThreads
                               : std::min<int>(std::bit_ceil<uint64_t>(count), kWarp);
}

// `parts` is (entries, matrices, count), and blockIdx.y is the entry.
template <class Real>
__global__ void add_parts(const Real* parts, int64_t matrices, int64_t count, int team,
                          Array total) {
  __shared__ double sums[kMostWarps];
  const int64_t matrix = thread_index() >> (__ffs(team) - 1);
  const int member = threadIdx.x & (team - 1);
  wait_for_primary();
  double sum = 0;
  if (matrix < matrices) {
    parts += (blockIdx.y * matrices + matrix) * count;
#pragma unroll 8
    for (int64_t part = member; part < count; part += team) sum += parts[part];
  }
  sum = team_sum(sum, min(team, kWarp));
  if (team > kWarp) {
    if (member % kWarp == 0) sums[member / kWarp] = sum;
    __syncthreads();
    for (int other = 1; other < kMostWarps; ++other) sum += sums[other];
  }
  if (member > 0 || matrix >= matrices) return;
  const int64_t entry = matrix * gridDim.y + blockIdx.y;
  total.dtype == DType::f32 ? total.as<float>()[entry] = sum : total.as<double>()[entry] = sum;
}

}  // namespace

void find_matrix_gradient(const Context& context, const WarpBackward& call) {
  with_kernel(call, [&]<class T, class Real, class K>(T, Real, K) {
    const int64_t chunk =
        channel_chunk(output_of(call), device_of(context).resident_threads, kTogether<T, Real, K>);
    // A small output has a small block, whose idle warps would keep other blocks waiting.
    const int threads = std::min<int64_t>(round_up(call.points(), kWarp), kPointThreads);
    auto tiling = tiling_of<Real>(context, call, kMostRounds, kWarp / 2, threads);
    Grid grid = tiling.grid(call.input.channels, chunk);
    if (std::exchange(tiling.images, 1) > 1) grid.blocks = call.input.batch;
    const int64_t count = grid.blocks * grid.blocks_y / call.matrices;
    const Workspace<Real> parts(context, call.entries() * call.matrices * count);
    launch(context, sum_slopes<T, Real, K>, grid, MatrixLocator<Real>(call), tiling,
           Geometry<Real>(call), call.input, call.grad_output, chunk, parts.get());
    const int team = team_for(count);
    Grid teams = cover(call.matrices * team, kPointThreads);
    teams.blocks_y = call.entries();
    launch_as_dependent(context, add_parts<Real>, teams, parts.get(), call.matrices, count, team,
                        call.grad_matrix);
  });
}

}  // namespace pyops::cuda::warp
