// The forward pass on tensor cores, with no column buffer.
//
// A warpgroup owns 64 points, and samples each step of their columns straight into the registers
// that the tensor cores read. The packed weights stream through shared memory. A layer with too few
// points to fill the card is also split along its columns, and its parts are added in order.
//
// Depthwise layers and other bands are sampled alike, but each lane sums its own octet's filters.

#include "cuda/ops/deform_conv/bands.cuh"
#include "cuda/ops/deform_conv/pipeline.cuh"
#include "cuda/ops/deform_conv/sampler.cuh"
#include "cuda/runtime/dependent_launch.cuh"

namespace pyops::cuda::deform {
namespace {

struct Forward {
  Image output;
  Array bias;
  int slots;                                   // of a group, without padding
  Divisor<int> blocks, filter_blocks, groups;  // the first are those of one part
};

// What a thread of a block works on.
struct Task {
  __device__ __forceinline__ Task(const Source& source, const Forward& op) {
    const auto by_level = op.blocks.divide(blockIdx.x);
    const auto by_filters = op.filter_blocks.divide(by_level.remainder);
    const auto by_group = op.groups.divide(by_filters.quotient);
    level = by_level.quotient, block = by_level.remainder;
    filter_block = by_filters.remainder, group = by_group.remainder;
    index = by_group.quotient * source.plan.tile_pairs + threadIdx.x / kQuad;
    pair = source.pair(index);
  }

  int level, block;  // in the grid, which repeats its blocks for each part or octet
  int group, filter_block, index;
  Pair pair;
};

// Stores the first `count` of two adjacent results.
template <class To>
__device__ __forceinline__ void store_two(To* at, float first, float second, int count) {
  const Pack<To, 2> values = narrow<To>(Pack<float, 2>{first, second});
  const bool whole = count >= 2 && is_aligned(at, sizeof values);
  if (whole) store_pack(at, values);
  if (!whole && count >= 1) at[0] = values[0];
  if (!whole && count >= 2) at[1] = values[1];
}

// Stores sums, which come in fours: two filters at the two points.
template <class T>
class Writer {
 public:
  __device__ __forceinline__ Writer(const Plan& plan, const Forward& op, const Task& task)
      : output_(op.output), points_(task.pair.count()) {
    const int within = task.filter_block * plan.filter_sides * kSide + Sums::column(0);
    const int filter = task.group * plan.filters + within;
    filters_ = plan.filters - within;
    bias_ = op.bias ? op.bias.as<T>() + filter : nullptr;
    first_ = output_.as<T>() + task.pair.image * output_.batch_stride +
             filter * output_.channel_stride + task.pair.index() * output_.stride[0];
  }

  __device__ __forceinline__ void store(int octet, Pack<float, 4> sums) const {
    const int filter = octet * kOctet, filters = filters_ - filter;
    if (bias_) {
      for (int f = 0; f < 2; ++f) {
        const float bias = f < filters ? widen(fetch(bias_ + filter + f)) : 0;
        sums[f] += bias, sums[2 + f] += bias;
      }
    }
    const bool by_point = output_.stride[0] != 1;
    const int lines = by_point ? points_ : filters, count = by_point ? filters : points_;
    T* const at = first_ + filter * output_.channel_stride;
    store_two(at, sums[0], by_point ? sums[1] : sums[2], lines >= 1 ? count : 0);
    store_two(at + (by_point ? output_.stride[0] : output_.channel_stride),
              by_point ? sums[2] : sums[1], sums[3], lines >= 2 ? count : 0);
  }

 private:
  const Image& output_;
  int points_, filters_;
  const T* bias_;
  T* first_;
};

// Parts stay in the order of the registers.
__device__ __forceinline__ float* part_of(const Source& source, const Forward& op, const Task& task,
                                          int part, int octet) {
  const int line =
      (part * op.blocks.value + task.block) * source.plan.filter_sides * (kSide / kOctet) + octet;
  return source.buffers.parts + 4 * (line * blockDim.x + threadIdx.x);
}

template <class T, Variant kVariant, int kSides, bool kListed>
__global__ void __launch_bounds__(kMostTileThreads, 1)
    convolve_tiles(const __grid_constant__ Source source, const __grid_constant__ Forward op) {
  if constexpr (kCompiled<kVariant>) {
    constexpr bool kHopper = kOnHopper<kVariant>;
    constexpr int kStage = kSides * kOperandPieces<T>, kOctets = kSides * kSide / kOctet;
    using Weights = Pipeline<Kernel::forward, T, kHopper, kSides>;
    __shared__ Piece stages[Weights::kBytes / kPackBytes];
    allow_dependent_launch();
    wait_for_primary();
    const Plan& plan = source.plan;
    const Task task(source, op);
    const int first = plan.steps * task.level / unsigned(plan.step_parts);
    const int steps = plan.steps * (task.level + 1) / unsigned(plan.step_parts) - first;
    const int start = task.group * plan.steps + first;
    Sampler<T, kVariant, kListed, kListed && kSides == 1> sampler(source, task.index, task.pair,
                                                                  source.slot(start));
    Slot slot = source.slot(start + 1);
    const auto advance = [&](int step) {
      sampler.advance(task.index, task.pair, slot);
      slot = source.slot(start + step + 2);
    };

    const int block = task.group * plan.filter_blocks + task.filter_block;
    const int octets = min(kOctets, plan.filter_octets() - task.filter_block * kOctets);
    const Weights weights(shared_address(stages),
                          source.buffers.weights + (block * plan.steps + first) * kStage, kStage,
                          octets * kOctetPieces<T>, steps);

    Sums sums[kSides];
    advance(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Fragment<T> columns[1];
#pragma unroll
      for (int p = 0; p < 2; ++p) columns[0].set_row(p, split<T>(sampler.sample(p)));
      const unsigned right = weights.take(step);
      advance(step + 1);
      Product<T, kHopper, Along::columns>::add(sums, columns, right, source.tf32);
      weights.release(step);
    }

    const auto fours = reinterpret<Pack<Pack<float, 4>, kOctets>>(sums);
    if (plan.step_parts > 1) {
      for (int n = 0; n < kOctets; ++n) {
        if (n < octets) emit_pack(part_of(source, op, task, task.level, n), fours[n]);
      }
    } else {
      const Writer<T> writer(plan, op, task);
#pragma unroll
      for (int n = 0; n < kOctets; ++n) writer.store(n, fours[n]);
    }
  }
}

// The blocks of convolve_tiles, once for each octet of their filters.
template <class T>
__global__ void add_parts(const __grid_constant__ Source source,
                          const __grid_constant__ Forward op) {
  wait_for_primary();
  const Task task(source, op);
  const int octet = task.level;
  if (task.filter_block * source.plan.filter_sides * kSide + octet * kOctet >=
      source.plan.filters) {
    return;
  }
  Pack<float, 4> total = {};
#pragma unroll 4
  for (int part = 0; part < source.plan.step_parts; ++part) {
    const auto sums = load_pack<4>(part_of(source, op, task, part, octet));
    for (int i = 0; i < 4; ++i) total[i] += sums[i];
  }
  Writer<T>(source.plan, op, task).store(octet, total);
}

template <class T>
__device__ __forceinline__ void store_octets(const Forward& op, Pair pair, int filter,
                                             Octet (&sums)[2]) {
  const Image& output = op.output;
  for (int e = 0; e < kOctet && op.bias; ++e) {
    const float bias = widen(fetch(op.bias.as<T>() + filter + e));
    sums[0][e] += bias, sums[1][e] += bias;
  }
  T* const first = output.as<T>() + pair.image * output.batch_stride +
                   filter * output.channel_stride + pair.index() * output.stride[0];
  if (output.stride[0] == 1) {
    for (int e = 0; e < kOctet; ++e) {
      store_two(first + e * output.channel_stride, sums[0][e], sums[1][e], pair.count());
    }
    return;
  }
  for (int p = 0; p < 2 && p < pair.count(); ++p) {
    for (int e = 0; e < kOctet; e += 2) {
      store_two(first + p * output.stride[0] + e, sums[p][e], sums[p][e + 1], 2);
    }
  }
}

// A group is one slab, in which a lane keeps to one octet. Lanes that have the same share the taps.
template <class T, Variant kVariant, bool kListed>
__global__ void __launch_bounds__(kMostTileThreads, 1)
    convolve_bands(const __grid_constant__ Source source, const __grid_constant__ Forward op) {
  if constexpr (kCompiled<kVariant>) {
    wait_for_primary();
    const Plan& plan = source.plan;
    const Task task(source, op);
    const int start = task.group * plan.steps;
    Sampler<T, kVariant, kListed, kListed> sampler(source, task.index, task.pair,
                                                   source.slot(start));
    Slot slot = source.slot(start + 1);
    sampler.advance(task.index, task.pair, slot);

    Octet sums[2] = {};
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step) {
      slot = source.slot(start + step + 2);
      const Octet samples[2] = {sampler.sample(0), sampler.sample(1)};
      sampler.advance(task.index, task.pair, slot);
      if (step * kQuad + quad_lane() >= op.slots) break;  // padding may sample NaN
      for_each_weight(source, start + step, [&](int channel, int filter, float weight) {
        for (int p = 0; p < 2; ++p) sums[p][filter] += weight * samples[p][channel];
      });
    }
#pragma unroll 1
    for (int lanes = plan.width; lanes < kQuad; lanes *= 2) {
      for (Octet& octet : sums) {
        for (float& sum : octet.at) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
      }
    }
    if (quad_lane() >= plan.width) return;
    store_octets<T>(op, task.pair, task.group * plan.filters + quad_lane() * kOctet, sums);
  }
}

template <class T, Variant kVariant, int kSides, bool kListed>
void convolve(const Context& context, const DeformConv& op, const Source& source) {
  const Plan& plan = source.plan;
  const int64_t blocks = plan.tiles * op.groups * plan.filter_blocks;
  const int slots = op.taps() * plan.octets;
  const Forward forward{op.output, op.bias, slots, blocks, plan.filter_blocks, op.groups};
  if (plan.band) {
    return launch_as_dependent(context, convolve_bands<T, kVariant, kListed>,
                               {blocks, plan.tile_threads()}, source, forward);
  }
  launch_as_dependent(context, convolve_tiles<T, kVariant, kSides, kListed>,
                      {blocks * plan.step_parts, plan.tile_threads()}, source, forward);
  if (plan.step_parts == 1) return;
  launch_as_dependent(context, add_parts<T>,
                      {blocks * kSides * kSide / kOctet, plan.tile_threads()}, source, forward);
}

}  // namespace

void tiled_forward(const Context& context, const DeformConv& op, const Plan& plan,
                   const Buffers& buffers) {
  const Source source(op, plan, buffers);
  with_variant(context, op, [&]<class T, Variant kVariant>() {
    constexpr bool kTuned = kVariant == Variant::flat && kIsHalf<T>;
    with_options<kTuned, kTuned>(plan, [&](auto sides, auto listed) {
      convolve<T, kVariant, sides(), listed()>(context, op, source);
    });
  });
}

}  // namespace pyops::cuda::deform
