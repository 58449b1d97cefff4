// Interpolation and its gradients where a pixel's channels are consecutive.
//
// Each lane of a warp locates one point. The warp then goes through its points a few at a time,
// with the lanes of a team spread over a point's channels. However scattered the points are, a tap
// is then whole sectors, read in wide loads and added to in wide atomics. Channels-first results
// and upstream gradients are transposed in shared memory, so that they move in whole sectors too.
//
// The kernels are dependents of whatever repacks the image, and so keep off the read-only path.
#include "cuda/accumulate/packs.cuh"
#include "cuda/ops/grid_sample/corners.cuh"
#include "cuda/ops/grid_sample/grid_gradient.cuh"
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/sampling/pairs.cuh"

namespace pyops::cuda::grid {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 32;  // the channels that a team covers at a time: a line of floats

// A warp's [channel][point]. The extra column spreads the banks.
template <class T>
using Transposed = T[kRun][kWarp + 4 / sizeof(T)];

// A lane's place in its team, which has 2^bits lanes that take kCount channels each.
template <int kCount>
struct Member {
  int bits, lane = threadIdx.x % kWarp;

  __device__ __forceinline__ int channel() const { return (lane & ((1 << bits) - 1)) * kCount; }
  // The lane whose point the team serves first, and how far it then moves on.
  __device__ __forceinline__ int team() const { return lane >> bits; }
  __device__ __forceinline__ int teams() const { return kWarp >> bits; }
};

// How a launch shares out the channels.
struct Teams {
  int chunk;    // of a block
  int bits;     // as in Member
  bool packed;  // whether the samples, or their gradients, need no transposing

  Teams(const Image& samples, int64_t chunk, int count)
      : chunk(chunk),
        bits(std::bit_width(
            uint64_t(divide_up(std::min<int64_t>(samples.channels, kRun), count) - 1))),
        packed(is_in_packs(samples, count)) {}
};

// Those that are not wanted are null.
struct Gradients {
  Image sums, transposed;
  GridGradient grid;
  CornerSums corners;
};

// What a tap outside reads. Loads with conditions would wait for each other, to save registers.
__device__ Word<kPackBytes> zeros;

template <class T, class K>
__device__ __forceinline__ auto sample_pack(const Stencil<float, K>& stencil, const T* pixels,
                                            const int64_t (&stride)[3], bool wanted) {
  constexpr int kCount = kPackCount<T>;
  Pack<float, kCount> sums;
  for (float& sum : sums.at) sum = stencil.background;
  stencil.each_row([&](int y, int z) {
#pragma unroll
    for (int x = 0; x < K::kSide; ++x) {
      const bool inside = stencil.inside({x, y, z}) & wanted;
      const T* pixel = shifted(pixels, stencil.offset({x, y, z}, stride));
      pixel = inside ? pixel : reinterpret_cast<T*>(&zeros);
      __builtin_assume(__isGlobal(pixel));
      const auto values = widen(load_pack<kCount>(pixel));
      const float weight = stencil.weight[0][x] * stencil.row_weight(y, z);
      for (int c = 0; c < kCount; ++c) sums[c] = fmaf(weight, values[c], sums[c]);
    }
  });
  return narrow<T>(sums);
}

// The bounds leave a thread registers enough to have all its taps in flight.
template <class T, class K>
__global__ void __launch_bounds__(kThreads, K::kTaps <= 8 ? 8 : 4)
    sample_by_team(const __grid_constant__ GridLocator<float> locator,
                   const __grid_constant__ Tiling<float> tiling, Image input, Image output,
                   Teams teams) {
  const auto [chunk, bits, packed] = teams;
  constexpr int kCount = kPackCount<T>;
  __shared__ Transposed<T> tiles[kThreads / kWarp];
  auto& tile = tiles[threadIdx.x / kWarp];
  const Member<kCount> member{bits};
  wait_for_primary();
  const auto spot = tiling.first<K::kDims>();
  const auto own = locator.locate<T, K>(spot).pruned();
  const int end = min(int(input.channels), (blockIdx.y + 1) * chunk);

#pragma unroll 1
  for (int first = blockIdx.y * chunk; first < end; first += kRun) {
    const int channel = first + member.channel();
#pragma unroll 1
    for (int base = 0; base < kWarp; base += member.teams()) {
      const int owner = base + member.team();
      const auto stencil = own.template of_lane<false>(owner);
      const int image = __shfl_sync(kAllLanes, spot.image, owner);
      const T* pixels = input.as<T>() + image * input.batch_stride + channel;
      const auto samples = sample_pack(stencil, pixels, input.stride, channel < end);
      if (packed) {
        const int point = __shfl_sync(kAllLanes, spot.live ? spot.point : -1, owner);
        T* pixel = output.as<T>() + image * output.batch_stride + point * output.stride[0];
        if (point >= 0 && channel < end) emit_pack(pixel + channel, samples);
      } else {
        for (int c = 0; c < kCount; ++c) tile[member.channel() + c][owner] = samples[c];
      }
    }
    if (packed) continue;
    __syncwarp();
    T* sample = output.as<T>() + spot.image * output.batch_stride + first * output.channel_stride +
                spot.point * output.stride[0];
    const int count = min(kRun, end - first);
    if (output.channel_stride == 1) {
#pragma unroll 2
      for (int owner = 0; owner < kWarp; ++owner) {
        T* const pixel = Pair{owner}.take(spot.live ? sample : nullptr);
        if (pixel && member.lane < count) pixel[member.lane] = tile[member.lane][owner];
      }
    } else if (spot.live) {
#pragma unroll 4
      for (int c = 0; c < count; ++c, sample += output.channel_stride)
        *sample = tile[c][member.lane];
    }
    __syncwarp();
  }
}

template <class T, class K>
__global__ void __launch_bounds__(kThreads)
    differentiate_by_team(const __grid_constant__ GridLocator<float> locator,
                          const __grid_constant__ Tiling<float> tiling, Image input, Image upstream,
                          Gradients results, Teams teams, bool hopper) {
  const auto [chunk, bits, packed] = teams;
  const Image &sums = results.sums, &transposed = results.transposed;
  const GridGradient& grad_grid = results.grid;
  constexpr int kDims = K::kDims;
  __shared__ Transposed<T> tiles[kThreads / kWarp];
  auto& tile = tiles[threadIdx.x / kWarp];
  const Member<kQuad> member{bits};
  allow_dependent_launch();
  wait_for_primary();
  const auto spot = tiling.first<K::kDims>();
  auto own = locator.locate<T, K>(spot);
  const int end = min(int(input.channels), (blockIdx.y + 1) * chunk);
  take_corner(own, results.corners, sums, spot.image, blockIdx.y * chunk, end, [&](int channel) {
    return widen(
        upstream.as<T>()[spot.image * upstream.batch_stride + channel * upstream.channel_stride +
                         spot.point * upstream.stride[0]]);
  });
  float own_slopes[kDims] = {};

#pragma unroll 1
  for (int first = blockIdx.y * chunk; first < end; first += kRun) {
    const int channel = first + member.channel();
    if (!packed) {
      const T* grad = upstream.as<T>() + spot.image * upstream.batch_stride +
                      first * upstream.channel_stride + spot.point * upstream.stride[0];
      const int count = spot.live ? end - first : 0;
      __syncwarp();
#pragma unroll 1
      for (int base = 0; base < kQuad << bits; base += kRun / 2) {
        T values[kRun / 2];
        for (int c = 0; c < kRun / 2; ++c, grad += upstream.channel_stride) {
          values[c] = base + c < count ? fetch_once(grad) : T{};
        }
        for (int c = 0; c < kRun / 2; ++c) tile[base + c][member.lane] = values[c];
      }
      __syncwarp();
    }
#pragma unroll 1
    for (int base = 0; base < kWarp; base += member.teams()) {
      const int owner = base + member.team();
      const auto stencil = own.template of_lane<true>(owner);
      const int image = __shfl_sync(kAllLanes, spot.image, owner);
      Pack<T, kQuad> stored{};
      const int point = __shfl_sync(kAllLanes, spot.live ? spot.point : -1, owner);
      const bool wanted = point >= 0 && channel < end;
      if (packed) {
        const T* pixel =
            upstream.as<T>() + image * upstream.batch_stride + point * upstream.stride[0];
        if (wanted) stored = load_pack<kQuad>(pixel + channel);
      } else {
        for (int c = 0; c < kQuad; ++c) stored[c] = tile[member.channel() + c][owner];
        if (transposed && wanted) {
          emit_pack(transposed.as<T>() + image * transposed.batch_stride +
                        point * transposed.stride[0] + channel,
                    stored);
        }
      }
      const auto grads = widen(stored);

      if (sums && channel < end) {
        float* pixels = sums.as<float>() + image * sums.batch_stride + channel;
        stencil.each_tap([&](auto tap, float weight) {
          Pack<float, kQuad> terms;
          for (int c = 0; c < kQuad; ++c) terms[c] = weight * grads[c];
          atomic_add(shifted(pixels, stencil.offset(tap, sums.stride)), terms, hopper);
        });
      }
      if (!grad_grid) continue;
      const T* pixels = input.as<T>() + image * input.batch_stride + channel;
      const auto product = [&](auto tap) {
        Pack<T, kQuad> pixel{};
        if (stencil.inside(tap) && channel < end) {
          pixel = load_pack<kQuad>(shifted(pixels, stencil.offset(tap, input.stride)));
        }
        const auto values = widen(pixel);
        float dot = 0;
        for (int c = 0; c < kQuad; ++c) dot = fmaf(grads[c], values[c], dot);
        return dot;
      };
      float slopes[kDims] = {};
      stencil.template add_slopes<true>((grads[0] + grads[1]) + (grads[2] + grads[3]), product,
                                        slopes);
#pragma unroll 1
      for (int bit = 0; bit < bits; ++bit) {
        for (float& slope : slopes) slope += __shfl_xor_sync(kAllLanes, slope, 1 << bit);
      }
      const unsigned team = member.lane - base;  // that served this lane's point, if any did
      for (int a = 0; a < kDims; ++a) {
        const float slope = __shfl_sync(kAllLanes, slopes[a], team << bits);
        if (team < member.teams()) own_slopes[a] += slope;
      }
    }
  }
  if (grad_grid && spot.live) grad_grid.write<T>(spot, own_slopes);
}

template <class Action>
void with_kernel_types(const GridSampler& call, const Action& action) {
  with_type<float, Half, BFloat16>(call.input.dtype, [&](auto element) {
    with_kind<Mode::linear, Mode::cubic>(call.dims, call.mode,
                                         [&](auto kind) { action(element, kind); });
  });
}

}  // namespace

void sample_teams(const Context& context, const GridSample& call) {
  const Tiling<float> tiling(output_of(call), kThreads, kWarp);
  const int64_t channels = call.input.channels;
  const int64_t chunk =
      channel_chunk(output_of(call), 2 * device_of(context).resident_threads, kRun);
  with_kernel_types(call, [&]<class T, class K>(T, K) {
    launch_as_dependent(context, sample_by_team<T, K>, tiling.grid(channels, chunk),
                        locator_of<float>(call), tiling, call.input, call.output,
                        Teams(call.output, chunk, kPackCount<T>));
  });
}

void differentiate_teams(const Context& context, const GridSampleBackward& call,
                         const CornerSums& corners, const Image& transposed) {
  const Tiling<float> tiling(output_of(call), kThreads, kWarp);
  const int64_t channels = call.input.channels;
  const int64_t chunk =
      channel_chunk(output_of(call), device_of(context).resident_threads / 2, kRun);
  with_grid_gradient<float>(context, call, chunk, [&](const GridGradient& grad_grid) {
    with_kernel_types(call, [&]<class T, class K>(T, K) {
      launch_as_dependent(context, differentiate_by_team<T, K>, tiling.grid(channels, chunk),
                          locator_of<float>(call), tiling, call.input, call.grad_output,
                          {call.grad_input, transposed, grad_grid, corners},
                          Teams(call.grad_output, chunk, kQuad), device_of(context).hopper);
    });
  });
}

}  // namespace pyops::cuda::grid
