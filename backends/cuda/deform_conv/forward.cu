// The forward pass on tensor cores, with no column buffer.
//
// A warpgroup owns 64 points, and samples each step of their columns straight into the registers
// that the tensor cores read. The packed weights stream through shared memory. A layer with too few
// points to fill the card is also split along its columns, and the parts are added in a fixed
// order.

#include "cuda/deform_conv/ring.cuh"
#include "cuda/deform_conv/sampler.cuh"

namespace pyops::cuda::deform {
namespace {

template <class T, bool kHopper, int kSides>
using WeightRing = Ring<kHopper, kSides * kOperandPieces<T>, kIsHalf<T> ? 4 : 3>;

struct Forward {
  Image output;
  Array bias;
  Divisor<int> filter_blocks, groups, tiles;
};

// What a thread of a block works on.
struct Task {
  __device__ __forceinline__ Task(const Source& source, const Forward& op) {
    const auto [rest, filter_block] = op.filter_blocks.divide(blockIdx.x);
    const auto [stacked_tile, group] = op.groups.divide(rest);
    const auto [image, tile] = op.tiles.divide(stacked_tile);
    this->image = image, this->group = group, this->filter_block = filter_block;
    pair = source.pair(tile * kTilePairs + threadIdx.x / kQuad);
  }

  int image, group, filter_block;
  Pair pair;
};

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
    first_ = output_.as<T>() + task.image * output_.batch_stride + filter * output_.channel_stride +
             task.pair.index() * output_.stride[0];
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
__device__ __forceinline__ float* part_of(const Source& source, int part, int octet) {
  const int octets = source.plan.filter_sides * kSide / kOctet;
  const int line = (part * gridDim.x + blockIdx.x) * octets + octet;
  return source.buffers.parts + 4 * (line * kTileThreads + threadIdx.x);
}

template <class T, bool kHopper, bool kFlat, int kSides>
__global__ void __launch_bounds__(kTileThreads)
    convolve_tiles(const __grid_constant__ Source source, const __grid_constant__ Forward op) {
  if constexpr (kHopperCode || !kHopper) {
    constexpr int kStage = kSides * kOperandPieces<T>, kOctets = kSides * kSide / kOctet;
    const Plan& plan = source.plan;
    const Task task(source, op);
    const int first = int64_t{plan.steps} * blockIdx.y / gridDim.y;
    const int steps = int64_t{plan.steps} * (blockIdx.y + 1) / gridDim.y - first;
    const auto slot_of = [&](int step) {
      return source.slot(task.group, first + min(step, steps - 1));
    };
    Sampler<T, kFlat> sampler(source);
    sampler.request(source, task.image, task.pair, slot_of(0));
    Slot slot = slot_of(1);

    const int block = task.group * plan.filter_blocks + task.filter_block;
    const int octets = min(kOctets, plan.filter_octets() - task.filter_block * kOctets);
    const WeightRing<T, kHopper, kSides> weights(
        shared_memory<Piece>(), source.buffers.weights + (block * plan.steps + first) * kStage,
        kStage, octets * kOctetPieces<T>, steps);

    Sums sums[kSides];
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Cell cells[2] = {sampler.cell(source, 0), sampler.cell(source, 1)};
      sampler.request(source, task.image, task.pair, slot);
      slot = slot_of(step + 2);
      Fragment<T> columns;
#pragma unroll
      for (int p = 0; p < 2; ++p) columns.set_row(p, sampler.sample(source, cells[p]));
      Product<T, kHopper, Along::columns>::add(sums, columns, weights.take(step), source.tf32);
      weights.release(step);
    }

    const auto fours = reinterpret<Pack<Pack<float, 4>, kOctets>>(sums);
    if (gridDim.y > 1) {
      for (int n = 0; n < kOctets; ++n) {
        if (n < octets) emit_pack(part_of(source, blockIdx.y, n), fours[n]);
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
  const Task task(source, op);
  if (task.filter_block * gridDim.y + blockIdx.y >= source.plan.filter_octets()) return;
  Pack<float, 4> total = {};
#pragma unroll 4
  for (int part = 0; part < source.plan.step_parts; ++part) {
    const auto sums = fetch_pack<4>(part_of(source, part, blockIdx.y));
    for (int i = 0; i < 4; ++i) total[i] += sums[i];
  }
  Writer<T>(source.plan, op, task).store(blockIdx.y, total);
}

template <class T, bool kHopper, bool kFlat, int kSides>
void convolve(const Context& context, const DeformConv& op, const Source& source) {
  const Plan& plan = source.plan;
  const Forward forward{op.output, op.bias, plan.filter_blocks, op.groups, plan.tiles};
  const int64_t blocks = op.input.batch * plan.tiles * op.groups * plan.filter_blocks;

  launch(
      context, convolve_tiles<T, kHopper, kFlat, kSides>,
      {blocks, kTileThreads, WeightRing<T, kHopper, kSides>::kPieces * kPackBytes, plan.step_parts},
      source, forward);
  if (plan.step_parts == 1) return;
  launch(context, add_parts<T>, {blocks, kTileThreads, 0, kSides * kSide / kOctet}, source,
         forward);
}

}  // namespace

void tiled_forward(const Context& context, const DeformConv& op, const Plan& plan,
                   const Buffers& buffers) {
  const Source source(op, plan, buffers);
  with_variant(context, op, [&]<class T>(T, auto hopper, auto flat) {
    constexpr bool kHopper = decltype(hopper)::value, kFlat = decltype(flat)::value;
    if constexpr (kFlat && kIsHalf<T>) {
      if (plan.filter_sides == 2) return convolve<T, kHopper, kFlat, 2>(context, op, source);
    }
    convolve<T, kHopper, kFlat, 1>(context, op, source);
  });
}

}  // namespace pyops::cuda::deform
