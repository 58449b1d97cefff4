// Interpolation where a pixel's channels are consecutive, but make no aligned packs.
//
// Each lane of a warp locates one point. The lanes then take the channels of all those points in
// the order of the output, so a tap is a run of neighbouring loads, and a store is whole sectors.
// The image is read in place.
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kChannelThreads = 128;

// What the other lanes need of a point. From shared memory, that takes fewer reads than shuffles.
template <class K>
struct alignas(kPackBytes) Located {
  int64_t source, target;        // the offsets of its image, and of its sample or -1
  int step[K::kDims][K::kSide];  // A tap outside reads a pixel that exists, and then drops it.
  float weight[K::kDims][K::kSide], background;
  unsigned inside;  // a bit for each tap

  static __device__ __forceinline__ unsigned bit_of(int x, int y, int z) {
    return 1u << ((z * K::kSide + y) * K::kSide + x);
  }
};

template <class K>
__device__ __forceinline__ Located<K> describe(const Stencil<float, K>& stencil,
                                               const Spot<float>& spot, const Image& input,
                                               const Image& output) {
  Located<K> point{
      spot.image * input.batch_stride,
      spot.live ? spot.image * output.batch_stride + spot.point * output.stride[0] : -1};
  for (int a = 0; a < K::kDims; ++a) {
    for (int k = 0; k < K::kSide; ++k) {
      point.step[a][k] = max(stencil.index[a][k], 0) * int(input.stride[a]);
      point.weight[a][k] = stencil.weight[a][k];
    }
  }
  point.background = stencil.background;
  stencil.each_row([&](int y, int z) {
    for (int x = 0; x < K::kSide; ++x)
      point.inside |= stencil.inside({x, y, z}) ? point.bit_of(x, y, z) : 0;
  });
  return point;
}

template <class K, class T>
__device__ __forceinline__ float sample_plane(const Located<K>& point, const T* plane) {
  Stencil<float, K> stencil{.background = point.background};
  for (int a = 0; a < K::kDims; ++a) {
    for (int k = 0; k < K::kSide; ++k) stencil.weight[a][k] = point.weight[a][k];
  }
  return stencil.sample([&](auto tap) {
    const int slice = K::kDims == 3 ? point.step[K::kDims - 1][tap.z] : 0;
    const int offset = point.step[0][tap.x] + (point.step[1][tap.y] + slice);
    const float value = widen(fetch(cuda::shifted(plane, offset)));
    return point.inside & point.bit_of(tap.x, tap.y, tap.z) ? value : 0;
  });
}

template <class K>
__global__ void __launch_bounds__(kChannelThreads)
    sample_by_channel(const __grid_constant__ GridLocator<float> locator,
                      const __grid_constant__ Tiling<float> tiling, Image input, Image output,
                      Divisor<int> chunk) {
  __shared__ Located<K> points[kChannelThreads];
  const auto spot = tiling.first<K::kDims>();
  points[threadIdx.x] = describe(locator.locate<Any, K>(spot).pruned(), spot, input, output);
  __syncwarp();

  const auto sample_as = [&]<class T>(T) {
#pragma unroll 1
    for (int pair = threadIdx.x % kWarp; pair < kWarp * chunk.value; pair += kWarp) {
      const auto [lane, within] = chunk.divide(pair);
      const Located<K> point = points[threadIdx.x / kWarp * kWarp + lane];
      const int channel = blockIdx.y * chunk.value + within;
      if (point.target < 0 || channel >= int(input.channels)) continue;
      output.as<T>()[point.target + channel] =
          narrow<T>(sample_plane(point, input.as<T>() + (point.source + channel)));
    }
  };
  if (input.dtype == DType::f32) return sample_as(float{});
  input.dtype == DType::f16 ? sample_as(Half{}) : sample_as(BFloat16{});
}

}  // namespace

void sample_channels(const Context& context, const GridSample& call) {
  const int64_t channels = call.input.channels;
  const int64_t most = channel_chunk(output_of(call), device_of(context).resident_threads, kWarp);
  const int64_t chunk = divide_up(channels, divide_up(channels, most));
  const Tiling<float> tiling(output_of(call), kChannelThreads, kWarp);
  with_kind<Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
    if constexpr (K::kTaps <= 16) {
      launch(context, sample_by_channel<K>, tiling.grid(channels, chunk), locator_of<float>(call),
             tiling, call.input, call.output, chunk);
    }
  });
}

}  // namespace pyops::cuda::grid
