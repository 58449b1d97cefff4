// Weights are worked out in double, by a thread each unless they outnumber the card's. If rows are
// normalised, a first kernel finds their totals, so that the work stays in proportion to the table
// however long a row is.
#include <algorithm>

#include "cuda/ops/resize/tables.cuh"
#include "runtime/carver.hpp"

namespace pyops::cuda::resizing {
namespace {

constexpr int kTableThreads = 256, kMostTotalThreads = 1024;

struct Axis {
  ResizeTable table;
  StoredTable stored;
  double* totals;  // null unless it is normalised
  int64_t terms;   // the most that a group has
  int group_size;
  Divisor<int64_t> padded_targets;  // to whole groups
  int64_t shares;                   // the threads for the weights of one target
  int team_bits;                    // 2^team_bits threads share each total
};

struct Axes {
  Axis at[3];
};

__global__ void __launch_bounds__(kMostTotalThreads)
    find_totals(const __grid_constant__ Axes axes) {
  allow_dependent_launch();
  __shared__ double parts[kMostTotalThreads];
  const Axis& axis = axes.at[blockIdx.y];
  const int64_t outputs = axis.table.axis.output, output = thread_index() >> axis.team_bits;
  if (!axis.totals || int64_t{blockIdx.x} * blockDim.x >> axis.team_bits >= outputs) return;
  const int team = 1 << axis.team_bits, member = threadIdx.x & (team - 1);
  double sum = 0;
  if (output < outputs) {
    const ResizeRow row = axis.table.row(output);
    for (int64_t i = row.inputs.begin + member; i < row.inputs.end; i += team) sum += row.weight(i);
  }
  for (int distance = team / 2; distance > 0; distance /= 2) {
    parts[threadIdx.x] = sum;
    __syncthreads();
    if (member < distance) sum += parts[threadIdx.x + distance];
    __syncthreads();
  }
  if (member == 0 && output < outputs) axis.totals[output] = sum;
}

__global__ void __launch_bounds__(kTableThreads)
    find_weights(const __grid_constant__ Axes axes, bool wide) {
  allow_dependent_launch();
  const Axis& axis = axes.at[blockIdx.y];
  const ResizeTable& table = axis.table;
  const int64_t padded = axis.stored.groups * axis.group_size;
  const auto [share, target] = axis.padded_targets.divide(thread_index());
  if (share >= axis.shares) return wait_for_primary();
  const int64_t first = target & -axis.group_size;
  const Span span = table.sources_of({first, min(first + axis.group_size, table.targets())});

  wait_for_primary();
  if (share == 0 && target == first) {
    axis.stored.sources[first >> (__ffs(axis.group_size) - 1)] = {span.begin, span.size()};
  }
#pragma unroll 1
  for (int64_t k = share; k < span.size(); k += axis.shares) {
    const int64_t output = table.backward ? span.begin + k : target;
    const int64_t input = table.backward ? target : span.begin + k;
    double weight = 0;
    if (target < table.targets()) {
      const double total = axis.totals ? axis.totals[output] : 1;
      const ResizeRow row = table.row(output);
      if (input >= row.inputs.begin && input < row.inputs.end) weight = row.weight(input);
      if (axis.totals) weight /= total;
    }
    if (wide) {
      static_cast<double*>(axis.stored.weights)[k * padded + target] = weight;
    } else {
      static_cast<float*>(axis.stored.weights)[k * padded + target] = weight;
    }
  }
}

}  // namespace

StoredTables::StoredTables(const Context& context, const Problem& problem, int rows_per_group) {
  const DType real = problem.source.dtype == DType::f64 ? DType::f64 : DType::f32;
  Axes axes;
  int64_t weighing_threads = 0, summing_threads = 0;
  int threads = kTableThreads;
  for (int a = 0; a < 3; ++a) {
    const ResizeTable& table = problem.table[a];
    const int group_size = a == 1 ? rows_per_group : 1;
    constexpr int64_t kWeightsPerThread = 2;
    const uint64_t team =
        std::min(divide_up(ResizeTable{table.axis}.most_sources(), kWeightsPerThread),
                 divide_up(device_of(context).resident_threads, table.axis.output));
    Axis& axis = axes.at[a] = {
        .table = table,
        .stored = {.groups = divide_up(table.targets(), group_size)},
        .terms = table.most_sources(group_size),
        .group_size = group_size,
        .team_bits = int(std::bit_width(std::min<uint64_t>(team, kMostTotalThreads))) - 1};
    const int64_t padded = axis.stored.groups * group_size;
    axis.padded_targets = padded;
    axis.shares = std::clamp<int64_t>(device_of(context).resident_threads / padded, 1, axis.terms);
    weighing_threads = std::max(weighing_threads, padded * axis.shares);
    if (!table.is_normalized()) continue;
    summing_threads = std::max(summing_threads, table.axis.output << axis.team_bits);
    threads = std::max(threads, 1 << axis.team_bits);
  }

  const auto carve = [&](Carver carver) {
    for (Axis& axis : axes.at) {
      StoredTable& stored = axis.stored;
      carver(stored.sources, stored.groups);
      stored.weights =
          carver.take<char>(stored.groups * axis.group_size * axis.terms * size_of(real));
      if (axis.table.is_normalized()) carver(axis.totals, axis.table.axis.output);
    }
    return carver.bytes();
  };
  constexpr int kSectorBytes = 32;
  memory_ = Workspace<char>(context, carve(Carver(kSectorBytes)));
  carve(Carver(kSectorBytes, memory_.get()));
  for (int a = 0; a < 3; ++a) axis[a] = axes.at[a].stored;

  launch(context, find_totals,
         {.blocks = divide_up(summing_threads, threads), .threads = threads, .blocks_y = 3}, axes);
  const Grid grid{.blocks = divide_up(weighing_threads, kTableThreads),
                  .threads = kTableThreads,
                  .blocks_y = 3,
                  .dependent = summing_threads > 0};
  launch(context, find_weights, grid, axes, real == DType::f64);
}

}  // namespace pyops::cuda::resizing
