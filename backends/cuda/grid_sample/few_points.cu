// The input's gradient where each image has so few points that one block takes them all.
//
// The pixels that they touch get their sums in a hash table in shared memory, and are then written
// once, in their own type. Beyond clearing the result, nothing is spent on the other pixels.
#include "cuda/grid_sample/exact_sums.cuh"
#include "cuda/grid_sample/locator.cuh"
#include "cuda/grid_sample/passes.hpp"
#include "cuda/operators.hpp"

namespace pyops::cuda::grid {
namespace {

using Sums = ExactSums<float>;
constexpr int kVacant = -1;

template <class K>
__global__ void __launch_bounds__(kFewTaps / K::kTaps < kWarp ? kWarp : kFewTaps / K::kTaps)
    sum_hashed(const __grid_constant__ Locator<float> locator, Numbering<float> numbering, Image upstream, Image result, int chunk, int slot_bits) {
  const int slots = 1 << slot_bits;
  int* keys = shared_memory<int>();
  const Sums sums(keys + slots, slots);
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) keys[slot] = kVacant;

  const int points = numbering.points.value;
  auto spot = numbering.spot(threadIdx.x, threadIdx.x < points);
  spot.image = blockIdx.x;
  const auto stencil = locator.locate<Any, K>(spot);
  const Picture<Any, float> grads(upstream, spot.image), totals(result, spot.image);
  __syncthreads();

  // The tap that is first at a pixel looks after its sum.
  int slot_of[K::kSlices][K::kSide][K::kSide];
  bool owns[K::kSlices][K::kSide][K::kSide];
  stencil.each_tap([&](auto tap, float) {
    const int key = stencil.offset(tap, result.stride);
    int slot = key * 0x9e3779b1u >> (32 - slot_bits), found;  // by the golden ratio
    while (found = atomicCAS(keys + slot, kVacant, key), found != kVacant && found != key) {
      slot = (slot + 1) & (slots - 1);
    }
    slot_of[tap.z][tap.y][tap.x] = slot, owns[tap.z][tap.y][tap.x] = found == kVacant;
    if (found == kVacant) sums.reset(slot);
  });

  const int end = min(int(result.channels), (blockIdx.y + 1) * chunk);
#pragma unroll 1
  for (int channel = blockIdx.y * chunk; channel < end; ++channel) {
    const float grad = grads.read_if(spot.live, channel * upstream.channel_stride + spot.point * upstream.stride[0]);
    __syncthreads();
    stencil.each_tap([&](auto tap, float weight) { sums.measure(slot_of[tap.z][tap.y][tap.x], weight * grad); });
    __syncthreads();
    stencil.each_tap([&](auto tap, float weight) {
 const int slot = slot_of[tap.z][tap.y][tap.x];
 sums.add(slot, weight * grad); });
    __syncthreads();
    stencil.each_tap([&](auto tap, float) {
      if (!owns[tap.z][tap.y][tap.x]) return;
      const int slot = slot_of[tap.z][tap.y][tap.x];
      totals.write(channel * result.channel_stride + keys[slot], sums.total(slot));
      sums.reset(slot);
    });
  }
}

}  // namespace

void sum_few_points(const Context& context, const GridSampleBackward& call) {
  const Image& result = call.grad_input;
  run(context, Clear{result.data, std::size_t(result.elements()) * size_of(result.dtype)});
  const int64_t chunk = channel_chunk(call, resident_threads(context), 1);
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call, [&]<class K>(K) {
    const int slot_bits = std::bit_width(uint64_t(2 * K::kTaps * call.points() - 1));
    const Grid grid{result.batch, int(round_up(call.points(), kWarp)),
                    int64_t{sizeof(int) + Sums::kSlotBytes} << slot_bits,
                    divide_up(result.channels, chunk)};
    launch(context, sum_hashed<K>, grid, Locator<float>(call), Numbering<float>(call),
           call.grad_output, result, chunk, slot_bits);
  });
}

}  // namespace pyops::cuda::grid
