// The gradient of max_pool, in time that does not grow with the window.
//
// A warp owns a tile of the gradient in shared memory. It goes through the outputs whose windows
// reach the tile, in their order, and adds those whose index lies in it. So each element is written
// once, with no clearing and no floating atomics, and its sum is the same on every run.
//
// Where an input lies in very many windows, most outputs that reach so small a tile belong to its
// neighbours. A whole block then shares a larger one, and sums in fixed point.
#include "cuda/accumulate/runs.cuh"
#include "cuda/accumulate/shared_sums.cuh"
#include "cuda/ops/max_pool/tiles.cuh"

namespace pyops::cuda {
namespace {

using namespace pooling;

constexpr int kWarps = 2;  // of a block, each with a tile of its own

// Adds each lane's term to its sum, in the order of the lanes. A lane without one has null. The
// whole warp calls this.
template <class Sum>
__device__ __forceinline__ void add_in_order(Sum* sum, Sum term) {
  // The lanes that share a sum find each other by setting their bits in its place.
  volatile unsigned* const bits = reinterpret_cast<unsigned*>(sum);
  Sum total = sum ? *sum : 0;
  __syncwarp();
  if (sum) *bits = 0;
  __syncwarp();
  if (sum) atomicOr(const_cast<unsigned*>(bits), 1u << threadIdx.x % kWarp);
  __syncwarp();
  unsigned sharers = sum ? *bits : 0;
  const bool leads = __ffs(sharers) - 1 == threadIdx.x % kWarp;
  total += term;
#pragma unroll 1
  while (__any_sync(kAllLanes, sharers &= sharers - 1)) {
    const Sum next = __shfl_sync(kAllLanes, term, __ffs(sharers) - 1);
    if (sharers) total += next;
  }
  __syncwarp();
  if (leads) *sum = total;
  __syncwarp();
}

// Unless windows `overlap`, an input has one term at most.
template <class T, class Int, class Sum>
__global__ void __launch_bounds__(kWarps* kWarp)
    sum_by_warp(const __grid_constant__ Tiles<Int> t, bool overlap) {
  const int lane = threadIdx.x % kWarp;
  if (thread_index() / kWarp >= t.all.count) return;
  Sum* const sums = shared_memory<Sum>() + threadIdx.x / kWarp * t.tile.count;
#pragma unroll 4
  for (int slot = lane; slot < t.tile.count; slot += kWarp) sums[slot] = 0;
  __syncwarp();

  const Tile<T, Int> tile(t, thread_index() / kWarp);
  constexpr int kBatch = Tile<T, Int>::kBatch;
#pragma unroll 1
  for (Int base = 0; base < t.outputs.count; base += kBatch * kWarp) {
    Term<T> terms[kBatch];
    tile.find_terms(base + lane, kWarp, terms);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (base + k * kWarp >= t.outputs.count) break;
      const auto [slot, gradient] = terms[k];
      if (overlap) {
        add_in_order<Sum>(slot >= 0 ? sums + slot : nullptr, widen(gradient));
      } else if (slot >= 0) {
        sums[slot] = Sum(0) + widen(gradient);
      }
    }
  }
  __syncwarp();
  tile.write(lane, kWarp, [&](int slot) { return sums[slot]; });
}

constexpr int kBlockThreads = 512;
template <class T>
constexpr int kThreadTerms = sizeof(T) < 8 ? 16 : 12;  // that stay in registers between the passes
// Of one sum. So few keep a float's digits, and in fixed point leave the largest term exact.
constexpr int kLongestSum = 128;
template <class T>
using BlockSums = SharedSums<Wide<T>, kLongestSum>;

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    sum_by_block(const __grid_constant__ Tiles<int> t) {
  const BlockSums<T> sums(shared_memory<char>(), t.tile.count);
  for (int slot = threadIdx.x; slot < t.tile.count; slot += kBlockThreads) sums.reset(slot);
  __syncthreads();

  const Tile<T, int> tile(t, blockIdx.x);
  constexpr int kBatch = Tile<T, int>::kBatch;
  Term<Wide<T>> terms[kThreadTerms<T>];
#pragma unroll
  for (int first = 0; first < kThreadTerms<T>; first += kBatch) {
    Term<T> found[kBatch];
    tile.find_terms(first * kBlockThreads + threadIdx.x, kBlockThreads, found);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      int slot = found[k].slot;
      Wide<T> total[] = {widen(found[k].gradient)};
      // Neighbouring windows mostly share their maximum, and 64-bit atomics there are retry loops.
      if constexpr (std::is_same_v<T, double>) {
        const Runs runs(slot >= 0 ? shared_memory<char>() + slot : nullptr);
        runs.gather(total);
        if (!runs.leads) slot = -1;
      }
      terms[first + k] = {slot, total[0]};
      if (slot >= 0) sums.measure(slot, fabs(total[0]));
    }
  }
  __syncthreads();
#pragma unroll
  for (const auto& [slot, gradient] : terms) {
    if (slot >= 0) sums.add(slot, gradient);
  }
  __syncthreads();
  tile.write(threadIdx.x, kBlockThreads, [&](int slot) { return sums.total(slot); });
}

// The most windows that an input lies in.
double count_covering(const Window (&windows)[3], const Image& pooled) {
  double covering = 1;
  for (int a = 0; a < 3; ++a) {
    covering *= std::min(divide_up(windows[a].span(), windows[a].stride), pooled.size[a]);
  }
  return covering;
}

template <class T, class Int, class Sum>
void launch_warps(const Context& context, const MaxPoolBackward& r, double covering) {
  // Large tiles read fewer outputs twice, but leave room for fewer warps.
  constexpr int64_t kSmallestTile = 128, kTileBytes = 4096;
  const int64_t warps = device_of(context).resident_threads / kWarp / 4;
  const Cut cut(r, std::clamp<int64_t>(r.grad_input.elements() / warps, kSmallestTile,
                                       kTileBytes / sizeof(Sum)));
  const Grid grid{divide_up(volume(cut.counts), kWarps), kWarps * kWarp,
                  kWarps * volume(cut.tile) * int64_t{sizeof(Sum)}};
  launch(context, sum_by_warp<T, Int, Sum>, grid, {r, cut}, covering > 1);
}

template <class T>
void launch_blocks(const Context& context, const MaxPoolBackward& r) {
  constexpr int64_t kTileBytes = 60 << 10;  // which every card has
  const Cut cut(r, kTileBytes / BlockSums<T>::kSlotBytes, kBlockThreads * kThreadTerms<T>);
  const Grid grid{volume(cut.counts), kBlockThreads, volume(cut.tile) * BlockSums<T>::kSlotBytes};
  launch(context, sum_by_block<T>, grid, {r, cut});
}

template <class T>
void sum_tiles(const Context& context, const MaxPoolBackward& r) {
  constexpr int kFewWindows = 25;  // 5 x 5
  const double covering = count_covering(r.window, r.grad_output);
  const bool narrow =
      fit_32_bits(r.grad_input, r.grad_output, r.indices) && windows_fit_32_bits(r.window);
  if constexpr (!std::is_integral_v<T>) {
    if (narrow && covering > kFewWindows && covering <= kLongestSum) {
      return launch_blocks<T>(context, r);
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    if (covering > kLongestSum) return launch_warps<T, int64_t, double>(context, r, covering);
  }
  with_counter_for<T>(narrow,
                      [&]<class Int>(Int) { launch_warps<T, Int, Wide<T>>(context, r, covering); });
}

__global__ void check_windows(Pooling<int64_t> p, Order<int64_t> order,
                              IndexCheck::Reporter reporter) {
  if (thread_index() >= order.count) return;
  const Position<int64_t> at = order.position(thread_index());
  const int64_t index = read_index(p.indices, p.indices.offset(at));
  if (!p.large.holds(index) || !p.reads(p.output(at.pixel), p.input(index))) reporter.report(index);
}

}  // namespace

void run(const Context& context, const MaxPoolBackward& r) {
  const IndexCheck check(context, r.check_indices);
  if (r.check_indices) {
    launch(context, check_windows, cover(r.indices.elements()),
           {r.window, r.grad_input, r.grad_output, r.indices},
           {r.indices, r.indices.channels_last()}, check.reporter());
  }
  const DType dtype = r.grad_input.dtype;
  with_type<float, double, Half, BFloat16, std::uint32_t, uint64_t>(
      is_floating(dtype) ? dtype : bits_dtype(dtype),
      [&]<class T>(T) { sum_tiles<T>(context, r); });
  if (const auto index = check.bad_index()) fail_outside_window(*index);
}

}  // namespace pyops::cuda
