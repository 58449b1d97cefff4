// The weight's gradient on tensor cores: columns^T times the upstream gradient, with the columns
// sampled again.
//
// A warpgroup owns two steps of columns, and walks over a part of the points, a slice at a time.
// Each warp samples one step at half of the slice, and they transpose the samples through shared
// memory. The warpgroups of a block take neighbouring taps, so they share both the upstream
// gradient and the pixels in L1. The parts are added in a fixed order, so the result is always
// reproducible.

#include "cuda/ops/deform_conv/pipeline.cuh"
#include "cuda/ops/deform_conv/sampler.cuh"

namespace pyops::cuda::deform {
namespace {

template <class T, bool kHopper, int kSides>
using UpstreamPipeline = Pipeline<Kernel::weight_gradient, T, kHopper, kSides>;

struct WeightGradient {
  Divisor<int> filter_blocks, round_blocks;
};

// A warpgroup's samples in shared memory: [slice, of two][term][slot][point], in pieces.
//
// Eight lanes store at once: two quads, with four slots at each of two points. The pitch moves each
// slot on by two pieces, so they fill the eight pieces of a row of banks:
//
//   slot              0  1  2  3
//   the first quad    0  2  4  6
//   the second        1  3  5  7
template <class T>
class Transposer {
  static constexpr int kPitch = kTransposerPitch;
  static constexpr int kTermPieces = 2 * kQuad * kPitch;

 public:
  static constexpr int kBytes = transposer_bytes(kTerms<T>);

  __device__ __forceinline__ Transposer(unsigned memory, unsigned slice)
      : start_(memory + warpgroup() * kBytes + slice % 2 * (kBytes / 2)) {}

  // Which of the two steps this lane samples, and at which pair of the slice.
  static __device__ __forceinline__ int step() { return warp() / 2; }
  static __device__ __forceinline__ int pair() { return threadIdx.x % (2 * kWarp) / kQuad; }

  __device__ __forceinline__ void store(int point, const Terms<T>& terms) const {
    Piece* at = shared_pointer<Piece>(start_) + (step() * kQuad + quad_lane()) * kPitch +
                quad_row() % kSlice + kWarpQuads * point;
    for (int t = 0; t < kTerms<T>; ++t) store_pack(at[t * kTermPieces].at, terms[t]);
  }

  // Waits for the warpgroup's samples, and returns them with a row for each column.
  __device__ __forceinline__ Fragment<T> transposed() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup()), "n"(kWarpgroup) : "memory");
    const int square = threadIdx.x % kWarp / 8;
    const int at = (2 * warp() + square % 2) * kPitch + square / 2 * 8 + threadIdx.x % 8;
    Fragment<T> fragment;
    for (int t = 0; t < kTerms<T>; ++t) {
      for (int half = 0; half < 2; ++half) {
        fragment.at[t][half] =
            load_squares<true>(start_ + (at + t * kTermPieces + half * kSlice / 2) * kPackBytes);
      }
    }
    return fragment;
  }

 private:
  static __device__ __forceinline__ int warpgroup() { return threadIdx.x / kWarpgroup; }
  static __device__ __forceinline__ int warp() { return threadIdx.x % kWarpgroup / kWarp; }

  unsigned start_;
};

template <class T, Variant kVariant, int kSides, bool kListed>
__global__ void __launch_bounds__(kWeightWarpgroups* kWarpgroup, 1)
    multiply_tiles(const __grid_constant__ Source source,
                   const __grid_constant__ WeightGradient op) {
  if constexpr (kCompiled<kVariant>) {
    constexpr bool kHopper = kOnHopper<kVariant>;
    using Upstream = UpstreamPipeline<T, kHopper, kSides>;
    constexpr int kOctets = kSides * kSide / kOctet;
    const Plan& plan = source.plan;
    const auto [rest, filter_block] = op.filter_blocks.divide(blockIdx.x);
    const auto [group, round_block] = op.round_blocks.divide(rest);
    const int round = round_block * plan.weight_warpgroups + threadIdx.x / kWarpgroup;
    const int first = int64_t{plan.point_slices()} * blockIdx.y / gridDim.y;
    const int slices = int64_t{plan.point_slices()} * (blockIdx.y + 1) / gridDim.y - first;

    const int step = 2 * round + Transposer<T>::step();
    // The sums of a step past the last are not read.
    const Slot slot = source.slot(group * plan.steps + min(step, plan.steps - 1));
    const auto index_of = [&](int slice) {
      return min(first + slice, plan.point_slices() - 1) * kSlicePairs + Transposer<T>::pair();
    };
    constexpr bool kEarly = kListed;  // twelve warps hide little latency
    Sampler<T, kVariant, kListed, kEarly> sampler(source, index_of(0), source.pair(index_of(0)),
                                                  slot);
    Pair pair = source.pair(index_of(1));
    const auto advance = [&](int slice) {
      sampler.advance(index_of(slice + 1), pair, slot);
      pair = source.pair(index_of(slice + 2));
    };

    const unsigned memory = shared_address(shared_memory<char>());
    const int stride = plan.filter_octets() * kOctetPieces<T>;
    const int octets = min(kOctets, plan.filter_octets() - filter_block * kOctets);
    const Upstream upstream(memory,
                            source.buffers.upstream +
                                int64_t{group * plan.point_slices() + first} * stride +
                                filter_block * kOctets * kOctetPieces<T>,
                            stride, octets * kOctetPieces<T>, slices);

    Sums sums[kSides];
    advance(0);
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      const Transposer<T> transposer(memory + Upstream::kBytes, slice);
#pragma unroll
      for (int p = 0; p < 2; ++p) transposer.store(p, split<T>(sampler.sample(p)));
      advance(slice + 1);
      const unsigned right = upstream.take(slice);
      Fragment<T> columns[] = {transposer.transposed()};
      Product<T, kHopper, Along::columns>::add(sums, columns, right, source.tf32);
      upstream.release(slice);
    }

    if (round >= plan.rounds()) return;
    const int columns = plan.rounds() * kSide, filter = filter_block * kSides * kSide;
    float* const parts = source.buffers.parts + round * kSide +
                         int64_t{blockIdx.y * source.groups + group} * plan.filters * columns;
#pragma unroll
    for (int k = 0; k < kSides * Sums::kCount; ++k) {
      const int n = k / Sums::kCount, i = k % Sums::kCount;
      const int f = filter + n * kSide + Sums::column(i);
      if (f < plan.filters) parts[f * columns + Sums::row(i)] = sums[n].at[i];
    }
  }
}

template <class T, Variant kVariant, int kSides, bool kListed>
void multiply(const Context& context, const DeformConvBackward& op, const Source& source) {
  const Plan& plan = source.plan;
  const int64_t round_blocks = divide_up(plan.rounds(), plan.weight_warpgroups);
  const int bytes = UpstreamPipeline<T, kOnHopper<kVariant>, kSides>::kBytes +
                    plan.weight_warpgroups * Transposer<T>::kBytes;
  const Grid grid{op.groups * round_blocks * plan.filter_blocks,
                  plan.weight_warpgroups * kWarpgroup, bytes, plan.weight_parts};
  launch(context, multiply_tiles<T, kVariant, kSides, kListed>, grid, source,
         {plan.filter_blocks, round_blocks});
}

}  // namespace

void tiled_weight_gradient(const Context& context, const DeformConvBackward& op, const Plan& plan,
                           const Buffers& buffers) {
  const Source source(op, plan, buffers);
  with_variant(context, op, [&]<class T, Variant kVariant>() {
    constexpr bool kFlat = kVariant == Variant::flat;
    with_options<kFlat, kFlat && kIsHalf<T>>(plan, [&](auto sides, auto listed) {
      multiply<T, kVariant, sides(), listed()>(context, op, source);
    });
  });
}

}  // namespace pyops::cuda::deform
