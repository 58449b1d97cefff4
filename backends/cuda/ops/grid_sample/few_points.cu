// Both gradients where each image has so few points that one block takes them all.
//
// The pixels that they touch get their sums in a hash table in shared memory, and are then written
// once, in their own type. All else is clearing the result, behind which the rest can hide.
#include "cuda/accumulate/shared_sums.cuh"
#include "cuda/ops/grid_sample/grid_gradient.cuh"
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda::grid {
namespace {

using Sums = SharedSums<float>;
constexpr int kVacant = -1;

// By the whole block.
__device__ __noinline__ void clear(std::uint16_t* start, int count) {
  constexpr int kCount = kPackCount<std::uint16_t>;
  const int head = min(count, int(-reinterpret_cast<std::uintptr_t>(start) % kPackBytes / 2));
  const int packs = (count - head) / kCount, tail = head + packs * kCount;
  if (threadIdx.x < head) start[threadIdx.x] = 0;
  if (tail + threadIdx.x < count) start[tail + threadIdx.x] = 0;
  for (int i = threadIdx.x; i < packs; i += blockDim.x)
    emit_pack(start + head + i * kCount, Pack<std::uint16_t, kCount>{});
}

// `cleared` is the size of an image in halves, or 0 if the result is cleared by the primary.
template <class K>
__global__ void __launch_bounds__(kFewTaps / K::kTaps < kWarp ? kWarp : kFewTaps / K::kTaps)
    sum_hashed(const __grid_constant__ GridLocator<float> locator, Numbering<float> numbering,
               Image input, Image grad_output, Image result, GridGradient grad_grid, int chunk,
               int slot_bits, int cleared) {
  auto spot = numbering.spot(threadIdx.x, threadIdx.x < numbering.points.value);
  spot.image = blockIdx.x;
  const auto loaded = locator.load<Any, K>(spot);
  // Half of the blocks clear first and the others last, so that memory is busy all the time.
  const auto clear_if = [&](bool now) {
    if (cleared && now) clear(result.as<std::uint16_t>() + int64_t{spot.image} * cleared, cleared);
  };
  clear_if(blockIdx.x % 2 == 0);

  const int slots = 1 << slot_bits;
  int* keys = shared_memory<int>();
  const Sums sums(keys + slots, slots);
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) keys[slot] = kVacant;
  const auto stencil = locator.locate<Any, K>(spot, loaded);
  const Upstream<Any, float> upstream(grad_output, spot, chunk);
  if constexpr (K::kMode != Mode::nearest) {
    if (grad_grid && spot.live) write_slopes(stencil, upstream, input, spot, grad_grid);
  }
  __syncthreads();

  // The tap that is first at a pixel looks after its sum.
  int slot_of[K::kSlices][K::kSide][K::kSide];
  bool owns[K::kSlices][K::kSide][K::kSide];
  stencil.each_tap([&](auto tap, float) {
    // With this multiplier, the golden ratio, the pixels of a small patch hardly ever collide.
    const int key = stencil.offset(tap, result.stride);
    int slot = key * 0x9e3779b1u >> (32 - slot_bits), found;
    while (found = atomicCAS(keys + slot, kVacant, key), found != kVacant && found != key) {
      slot = (slot + 1) & (slots - 1);
    }
    slot_of[tap.z][tap.y][tap.x] = slot, owns[tap.z][tap.y][tap.x] = found == kVacant;
    if (found == kVacant) sums.reset(slot);
  });

  const Picture<Any, float> totals(result, spot.image);
#pragma unroll 1
  for (int channel = upstream.first; channel < upstream.first + upstream.count; ++channel) {
    const float grad = upstream.read(channel, spot.live);
    __syncthreads();
    stencil.each_tap([&](auto tap, float weight) {
      sums.measure(slot_of[tap.z][tap.y][tap.x], fabsf(weight * grad));
    });
    __syncthreads();
    stencil.each_tap(
        [&](auto tap, float weight) { sums.add(slot_of[tap.z][tap.y][tap.x], weight * grad); });
    clear_if(blockIdx.x % 2 == 1 && channel == 0);
    wait_for_primary();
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

void differentiate_few_points(const Context& context, const GridSampleBackward& call) {
  const Image& result = call.grad_input;
  const int64_t chunk = channel_chunk(output_of(call), device_of(context).resident_threads, 1);
  const int64_t bytes = result.elements() * size_of(result.dtype),
                halves = bytes / result.batch / 2;
  // Blocks clear their own images if there are enough of them to keep memory busy.
  const bool blocks_clear = chunk >= result.channels && halves < kNarrowLimit &&
                            result.batch >= 8 * device_of(context).multiprocessors;
  with_grid_gradient<float>(context, call, chunk, [&](const GridGradient& grad_grid) {
    if (!blocks_clear) run(context, Clear{result.data, std::size_t(bytes)});
    with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
      // Where blocks have the card to themselves, the largest table spares them most collisions.
      const bool alone =
          result.batch * divide_up(result.channels, chunk) <= device_of(context).multiprocessors;
      const uint64_t taps = alone ? kFewTaps : K::kTaps * call.points();
      const int slot_bits = std::bit_width(3 * taps / 2);
      const Grid grid{result.batch,
                      int(round_up(call.points(), kWarp)),
                      int64_t{sizeof(int) + Sums::kSlotBytes} << slot_bits,
                      divide_up(result.channels, chunk),
                      1,
                      !blocks_clear};
      launch(context, sum_hashed<K>, grid, locator_of<float>(call),
             {output_of(call), call.displacement}, call.input, call.grad_output, result, grad_grid,
             chunk, slot_bits, blocks_clear ? halves : 0);
    });
  });
}

}  // namespace pyops::cuda::grid
