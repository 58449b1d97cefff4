// A resize whose targets share no work: each sums its own terms, straight from memory.
//
// That suits sources that are read sparsely, and one axis that shrinks very far. There a team of
// threads shares each sum, with a few neighbouring targets between its members so that a warp reads
// along rows:
//
//   thread = (run of targets * team + member) * run length + place in the run
#include <algorithm>

#include "cuda/ops/resize/tables.cuh"
#include "cuda/ops/resize/terms.cuh"
#include "cuda/sampling/picture.cuh"

namespace pyops::cuda::resizing {
namespace {

constexpr int kGatherThreads = 256, kMostGatherThreads = 1024;
// Terms that are summed as floats, before that sum joins a double.
constexpr int kShortSum = 64;

struct Gather {
  Array target;
  int64_t targets;
  // From the long axis outwards.
  StoredTable table[3];
  int64_t stride[3];
  int long_axis, team_bits, run_bits;
  int64_t batch_stride, plane_stride;
  Divisor<int64_t> lanes, size[3], planes_per_image;  // of the target
};

template <class Real, class T>
__device__ __forceinline__ double sum_terms(const Gather& g, const T* source, int64_t index,
                                            int member) {
  const auto [pixel, lane] = g.lanes.divide(index);
  const auto [row, x] = g.size[0].divide(pixel);
  const auto [slice, y] = g.size[1].divide(row);
  const auto [plane, z] = g.size[2].divide(slice);
  const auto [image, channel] = g.planes_per_image.divide(plane);
  const int a = g.long_axis;
  const int64_t at[] = {a == 0 ? x : a == 1 ? y : z, a == 0 ? y : x, a == 2 ? y : z};
  source += image * g.batch_stride + channel * g.plane_stride + lane;
  int64_t count[3];
  for (int i = 0; i < 3; ++i) {
    const StoredTable::Sources span = g.table[i].sources[at[i]];
    source += span.first * g.stride[i], count[i] = span.count;
  }
  const auto weight = [&](int i, int64_t k) {
    return g.table[i].weights_of<Real>(at[i])[k * g.table[i].groups][0];
  };

  const int64_t team = 1 << g.team_bits;
  double total = 0;
#pragma unroll 1
  for (int64_t k = 0; k < count[2]; ++k) {
#pragma unroll 1
    for (int64_t j = 0; j < count[1]; ++j) {
      const Real outer = weight(2, k) * weight(1, j);
      if (outer == 0) continue;
      const T* line = source + k * g.stride[2] + j * g.stride[1];
#pragma unroll 1
      for (int64_t first = member; first < count[0]; first += team * kShortSum) {
        const int terms = min((count[0] - first + team - 1) >> g.team_bits, int64_t{kShortSum});
        const T* term = line + first * g.stride[0];
        const Pack<Real, 1>* weights =
            g.table[0].weights_of<Real>(at[0]) + first * g.table[0].groups;
        Real sum = 0;
#pragma unroll 4
        for (int i = 0; i < terms;
             ++i, term += team * g.stride[0], weights += team * g.table[0].groups) {
          add_term<std::is_integral_v<T>>(sum, (*weights)[0], Real(widen(fetch(term))));
        }
        total += outer * sum;
      }
    }
  }
  return total;
}

template <class T>
__global__ void __launch_bounds__(kMostGatherThreads)
    gather_terms(const T* source, const __grid_constant__ Gather g) {
  using Real = SumType<T>;
  const int64_t thread = thread_index();
  const int run = 1 << g.run_bits, team = 1 << g.team_bits;
  const int member = threadIdx.x >> g.run_bits & (team - 1);
  const int64_t index = (thread >> (g.run_bits + g.team_bits) << g.run_bits) + (thread & (run - 1));

  wait_for_primary();
  double total = index < g.targets ? sum_terms<Real>(g, source, index, member) : 0;
  double* const parts = shared_memory<double>();
  for (int distance = team / 2; distance > 0; distance /= 2) {
    if (member >= distance && member < 2 * distance) parts[threadIdx.x] = total;
    __syncthreads();
    if (member < distance) total += parts[threadIdx.x + distance * run];
  }
  if (member > 0 || index >= g.targets) return;
  sampling::switch_interpolated(g.target.dtype, [&]<class S>(S) {
    g.target.as<S>()[index] = sampling::to_element<S>(Real(total));
  });
}

}  // namespace

void gather(const Context& context, const Problem& p, int long_axis) {
  const Image& image = p.source;
  const int64_t targets = p.target.elements(), terms = p.table[long_axis].most_sources();
  int64_t inner = p.lanes;
  for (int a = 0; a < long_axis; ++a) inner *= p.target.size[a];

  // Enough threads to fill the card and a warp's loads, if each is left with a few terms.
  constexpr int64_t kFewestTerms = 8;
  const int64_t run = std::bit_ceil<uint64_t>(std::min<int64_t>(inner, kWarp));
  const int64_t wanted = std::max(2 * device_of(context).resident_threads / targets, kWarp / run);
  const int64_t team = std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(wanted, terms / kFewestTerms), 1, kMostGatherThreads / run));

  const StoredTables tables(context, p, 1);
  Gather g{.target = p.target,
           .targets = targets,
           .long_axis = long_axis,
           .team_bits = std::countr_zero<uint64_t>(team),
           .run_bits = std::countr_zero<uint64_t>(run),
           .batch_stride = image.batch_stride,
           .plane_stride = image.channel_stride,
           .lanes = p.lanes,
           .size = {p.target.size[0], p.target.size[1], p.target.size[2]},
           .planes_per_image = p.planes_per_image()};
  for (int i = 0; const int a : {long_axis, long_axis == 0 ? 1 : 0, long_axis == 2 ? 1 : 2}) {
    g.table[i] = tables.axis[a], g.stride[i++] = image.stride[a];
  }
  Grid grid = cover(round_up(targets, run) * team, std::max<int>(kGatherThreads, run * team));
  grid.shared_bytes = team > 1 ? grid.threads * sizeof(double) : 0;
  with_resized_type(image.dtype, [&]<class T>(T) {
    launch_as_dependent(context, gather_terms<T>, grid, image.as<T>(), g);
  });
}

}  // namespace pyops::cuda::resizing
