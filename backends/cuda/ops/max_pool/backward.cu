// The gradient of max_pool, in time that does not grow with the window.
//
// A warp owns a tile of the gradient in shared memory. It goes through the outputs whose windows
// reach the tile, in their order, and adds those whose index lies in it. So each element is written
// once, with no clearing and no floating atomics, and its sum is the same on every run.
//
// Where an input lies in very many windows, most outputs that reach so small a tile belong to its
// neighbours. A whole block then shares a larger one, and sums in fixed point. Each of its threads
// takes a column of outputs along z, which share most of the work of finding their inputs.
#include "cuda/accumulate/shared_sums.cuh"
#include "cuda/ops/max_pool/tiles.cuh"

namespace pyops::cuda {
namespace pooling {
namespace {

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
  for (Int base = 0; base < t.columns.count; base += kBatch * kWarp) {
    Term<T> terms[kBatch];
    tile.find_terms(base + lane, kWarp, terms);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (base + k * kWarp >= t.columns.count) break;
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
constexpr int kDepth = sizeof(T) < 8 ? 16 : 12;  // of a column, whose terms stay in registers
// Of one sum. So few keep a float's digits, and in fixed point leave the largest term exact.
constexpr int kLongestSum = 128;
template <class T>
using BlockSums = SharedSums<Wide<T>, kLongestSum>;
constexpr int kReset = 4;  // sums at a time

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    sum_by_block(const __grid_constant__ Tiles<int> t) {
  const BlockSums<T> sums(shared_memory<char>(), (t.tile.count + kReset - 1) & -kReset);
#pragma unroll 1
  for (int slot = threadIdx.x * kReset; slot < t.tile.count; slot += kBlockThreads * kReset)
    sums.template reset<kReset>(slot);
  const Tile<T, int> tile(t, blockIdx.x);
  Term<Wide<T>> terms[kDepth<T>];
  tile.find_terms(threadIdx.x, terms);
  // Neighbouring windows mostly share their maximum, and atomics on one sum wait for each other.
  for (int k = 1; k < kDepth<T>; ++k) {
    if (terms[k].slot != terms[k - 1].slot) continue;
    terms[k].gradient += terms[k - 1].gradient, terms[k - 1].slot = -1;
  }
  __syncthreads();
#pragma unroll
  for (const auto& [slot, gradient] : terms) {
    if (slot >= 0) sums.measure(slot, fabs(gradient));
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
  const Cut cut(
      r,
      std::clamp<int64_t>(r.grad_input.elements() / warps, kSmallestTile, kTileBytes / sizeof(Sum)),
      {kWarp});
  const Grid grid{divide_up(volume(cut.counts), kWarps), kWarps * kWarp,
                  kWarps * volume(cut.tile) * int64_t{sizeof(Sum)}};
  launch(context, sum_by_warp<T, Int, Sum>, grid, {r, cut}, covering > 1);
}

template <class T>
void launch_blocks(const Context& context, const MaxPoolBackward& r) {
  constexpr int64_t kTileBytes = 60 << 10;  // which every card has
  const Cut cut(r, kTileBytes / BlockSums<T>::kSlotBytes, {kBlockThreads, kDepth<T>});
  const Grid grid{volume(cut.counts), kBlockThreads,
                  round_up(volume(cut.tile), kReset) * BlockSums<T>::kSlotBytes};
  launch(context, sum_by_block<T>, grid, {r, cut});
}

// Under a few windows, blocks pay only if their columns are full, and neighbours in them overlap.
bool suits_blocks(const MaxPoolBackward& r, double covering) {
  constexpr int kFewWindows = 25, kFewestWindows = 9;  // 5 x 5, and 3 x 3
  const bool dense = r.window[2].stride == 1 && r.grad_output.size[2] >= kDepth<double>;
  const auto fits_bits = [](const Window& w) { return w.dilation == 1 || w.span() <= kTapBits; };
  return (covering > kFewWindows || (dense && covering >= kFewestWindows)) &&
         covering <= kLongestSum && std::ranges::all_of(r.window, fits_bits);
}

// The same call with its outermost axis as z. Only the images' sizes follow, and not their strides.
MaxPoolBackward along_z(MaxPoolBackward r) {
  int a = 2;
  while (a > 0 && r.grad_input.size[a] == 1 && r.grad_output.size[a] == 1) --a;
  std::swap(r.window[a], r.window[2]);
  for (Image* image : {&r.grad_input, &r.grad_output, &r.indices})
    std::swap(image->size[a], image->size[2]);
  return r;
}

template <class T>
void sum_tiles(const Context& context, const MaxPoolBackward& request) {
  const bool narrow = fit_32_bits(request.grad_input, request.grad_output, request.indices) &&
                      windows_fit_32_bits(request.window);
  const MaxPoolBackward r = along_z(request);
  const double covering = count_covering(r.window, r.grad_output);
  if constexpr (!std::is_integral_v<T>) {
    if (narrow && suits_blocks(r, covering)) {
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
}  // namespace pooling

void run(const Context& context, const MaxPoolBackward& r) {
  using namespace pooling;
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
