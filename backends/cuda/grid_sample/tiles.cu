// The input's gradient with the same bits on every run, and no floating atomics.
//
// A block owns one tile of the gradient. It takes the points that touch the tile through ExactSums,
// a few channels at a time, and writes each pixel once, in its own type. There is usually a thread
// for each point, which then locates it once for all passes and channels.
#include "cuda/grid_sample/passes.hpp"
#include "cuda/grid_sample/bins.cuh"
#include "cuda/grid_sample/exact_sums.cuh"
#include "cuda/grid_sample/parts.cuh"

namespace pyops::cuda::grid {
namespace {

// Taps in other tiles go to a spare slot for each lane, which costs less than a branch.
constexpr int kPlaneSlots = (1 << kTileBits) + kWarp;

template <class Real, class K>
constexpr int kMostThreads = sizeof(Real) == 4 && K::kTaps <= 16 ? 1024 : 512;

// Writes the sums of `planes` channels of a pixel, and resets them.
template <class Real>
__device__ __noinline__ void settle(ExactSums<Real> sums, int slot, int planes, Array result, int64_t offset,
                                    int64_t channel_stride) {
  Pack<Real, kQuad> totals{};
  for (int c = 0; c < kQuad; ++c, slot += kPlaneSlots) {
    if (c < planes) totals[c] = sums.total(slot), sums.reset(slot);
  }
  switch_floating(result.dtype, [&]<class T>(T) {
    T* pixel = result.as<T>() + offset;
    const auto values = narrow<T>(totals);
    if (channel_stride == 1 && planes == kQuad && is_aligned(pixel, sizeof values)) return emit_pack(pixel, values);
    for (int c = 0; c < kQuad; ++c, pixel += channel_stride) {
      if (c < planes) *pixel = values[c];
    }
  });
}

template <class Real, class K>
__global__ void __launch_bounds__(kMostThreads<Real, K>)
    sum_tile(const __grid_constant__ Locator<Real> locator, const __grid_constant__ Bins<Real> bins,
             Image upstream, Image result, IndexOf<Real> chunk) {
  using Index = IndexOf<Real>;
  using Offset = std::make_unsigned_t<Index>;
  constexpr int kDims = K::kDims, kSlots = kQuad * kPlaneSlots;
  __shared__ __align__(8) char memory[kSlots * ExactSums<Real>::kSlotBytes];
  const ExactSums<Real> sums(memory, kSlots);
  const unsigned size = bins.size(blockIdx.x), lane = threadIdx.x % kWarp;
  const unsigned* list = bins.list(blockIdx.x);

  auto [part, tile] = bins.tiles.divide(blockIdx.x);
  const auto [slice, owner] = bins.owners.divide(part);
  const Index first_point = owner * bins.numbering.points.value + slice * bins.slice_points.value;
  Index corner[kDims];
  for (int a = 0; a < kDims; ++a) {
    const auto [outer, place] = bins.across[a].divide(tile);
    corner[a] = (Index{place} << bins.bits[a]) - bins.shift[a], tile = outer;
  }

  Index channel = blockIdx.y * chunk;
  const Index end = min(channel + chunk, Index(result.channels));
#pragma unroll 1
  for (int slot = threadIdx.x; slot < min(end - channel, Index{kQuad}) * kPlaneSlots; slot += blockDim.x) {
    sums.reset(slot);
  }

  // The point in hand. Each pass starts with the one that the pass before it ended on.
  int held = -1, slots[K::kTaps];
  Real weights[K::kTaps], grads[kQuad];
  int64_t source;
  bool live;
  const auto take = [&](int turn) {
    const unsigned item = turn * blockDim.x + threadIdx.x;
    live = item < size, held = turn;
    const auto spot = bins.numbering.spot(first_point + (live ? list[item] : 0), live);
    source = spot.image * upstream.batch_stride + Index(spot.point * Offset(upstream.stride[0]));
    return spot;
  };
  const auto place_taps = [&](const Stencil<Real, K>& stencil) {
    int steps[kDims][K::kSide];
    for (int a = 0, shift = 0; a < kDims; shift += bins.bits[a++]) {
      for (int k = 0; k < K::kSide; ++k) {
        const Offset local = stencil.index[a][k] - corner[a];
        steps[a][k] = stencil.index[a][k] >= 0 && local >> bins.bits[a] == 0 ? local << shift : kPlaneSlots;
      }
    }
    stencil.each_row([&](int y, int z) {
      for (int x = 0; x < K::kSide; ++x) {
        const int tap = (z * K::kSide + y) * K::kSide + x;
        const int slot = steps[0][x] + steps[1][y] + (kDims == 3 ? steps[kDims - 1][z] : 0);
        slots[tap] = min(slot, kPlaneSlots - kWarp + int(lane));
        weights[tap] = stencil.weight[0][x] * stencil.row_weight(y, z);
      }
    });
  };
  constexpr int kUnrolled = K::kTaps > 16 ? 4 : K::kTaps;
  const int turns = (max(size, threadIdx.x - lane) - (threadIdx.x - lane) + blockDim.x - 1) / blockDim.x;

#pragma unroll 1
  for (; channel < end; channel += kQuad) {
    const int planes = min(end - channel, Index{kQuad});
#pragma unroll 1
    for (int adding = 0; adding < 2; ++adding) {
      __syncthreads();
#pragma unroll 1
      for (int step = 0; step < turns; ++step) {
        const int turn = adding ? turns - 1 - step : step;
        const bool fresh = turn != held;
        Spot<Real> spot;
        Loaded<Real, kDims> loaded;
        if (fresh) spot = take(turn), loaded = locator.template load<Any, kDims>(spot);
        if (fresh || !adding) {
          switch_floating(upstream.dtype, [&]<class T>(T) {
            for (int c = 0; c < kQuad; ++c) {
              const T* grad = upstream.as<T>() + source + Index((channel + c) * Offset(upstream.channel_stride));
              grads[c] = widen(live && c < planes ? fetch(grad) : T{});
            }
          });
        }
        if (fresh) place_taps(locator.template locate<Any, K>(spot, loaded));
        const auto each_term = [&](int c, auto visit) {
#pragma unroll kUnrolled
          for (int tap = 0; tap < K::kTaps; ++tap) visit(c * kPlaneSlots + slots[tap], weights[tap] * grads[0]);
        };
        // The gradients rotate, so that the loop need not be unrolled for them to stay in registers.
        const Real kept[kQuad] = {grads[0], grads[1], grads[2], grads[3]};
#pragma unroll 1
        for (int c = 0; c < planes; ++c) {
          if (!adding) {
            each_term(c, [&](int slot, Real term) { sums.measure(slot, term); });
          } else if (isfinite(grads[0])) {
            each_term(c, [&](int slot, Real term) { sums.add(slot, term); });
          } else {
            each_term(c, [&](int slot, Real term) { sums.flag(slot, term); });
          }
          for (int i = 1; i < kQuad; ++i) grads[i - 1] = grads[i];
        }
        for (int c = 0; c < kQuad; ++c) grads[c] = kept[c];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x; slot < 1 << bins.pixel_bits; slot += blockDim.x) {
      Offset offset = channel * Offset(result.channel_stride);
      bool inside = true;
      for (int a = 0, rest = slot; a < kDims; rest >>= bins.bits[a++]) {
        const Offset at = corner[a] + (rest & ((1 << bins.bits[a]) - 1));
        inside &= at < Offset(result.size[a]), offset += at * Offset(result.stride[a]);
      }
      if (inside) settle(sums, slot, planes, result, part * result.batch_stride + Index(offset), result.channel_stride);
    }
  }
}

template <class Real, class K>
void launch_tiles(const Context& context, const GridSampleBackward& call) {
  const Locator<Real> locator(call);
  Bins<Real> bins(call);
  const auto lists = fill_bins<K>(context, locator, bins);

  Image result = call.grad_input;
  result.batch_stride = result.channels * result.pixels();
  const int threads = std::clamp<int64_t>(round_up(bins.usual_size * knob("TS", 115) / 100, kWarp), 128, kMostThreads<Real, K>);
  const int64_t chunks = divide_up(knob("TC", 4) * resident_threads(context), bins.count * threads);
  const int64_t chunk = round_up(divide_up(result.channels, chunks), 2 * kQuad);
  sum_parts<Real>(context, call.grad_input, bins.slices, result.elements(), [&](const Array& parts) {
    static_cast<Array&>(result) = parts;
    launch(context, sum_tile<Real, K>, {bins.count, threads, 0, divide_up(result.channels, chunk)},
           locator, bins, call.grad_output, result, chunk);
  });
}

}  // namespace

void sum_tiles(const Context& context, const GridSampleBackward& call) {
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call, [&]<class K>(K) {
    call.coordinate == DType::f32 ? launch_tiles<float, K>(context, call)
                                  : launch_tiles<double, K>(context, call);
  });
}

}  // namespace pyops::cuda::grid
