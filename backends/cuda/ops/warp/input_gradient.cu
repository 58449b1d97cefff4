// The image's gradient. A block sums its terms in a Window, and adds to each pixel once.
//
// What a Window does not serve, and a call that must be deterministic, adds every tap to global
// memory instead.
#include "cuda/ops/warp/locator.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/sampling/slopes.cuh"
#include "cuda/sampling/tap_sums.cuh"
#include "cuda/sampling/window.cuh"

namespace pyops::cuda::warp {
namespace {

// A float keeps five digits through this many additions. A matrix can send all points to one pixel,
// to which each block then adds.
constexpr int64_t kMostFloatTerms = 256;

template <class K>
__global__ void __launch_bounds__(kPointThreads, resident_blocks<float, K>(Work::window))
    scatter_by_window(const __grid_constant__ MatrixLocator<float> locator,
                      const __grid_constant__ Tiling<float> tiling, Image grad_output, Image sums,
                      int chunk) {
  using Sums = Window<K, kPointThreads>;
  const auto spot = tiling.first<K::kDims>();
  unsigned channel = blockIdx.y * chunk;
  const unsigned end = min(channel + chunk, unsigned(grad_output.channels));
  const auto gradient = [&](unsigned c) {
    const auto read = [&]<class T>(T) {
      return Upstream<T, float>(grad_output, spot, chunk).read(c, spot.live && c < end);
    };
    return grad_output.dtype == DType::f32 ? read(float{}) : read(Any{});
  };
  // Loaded a group ahead, since barriers keep other work from hiding them.
  float ahead[Sums::kChannels];
  for (int c = 0; c < Sums::kChannels; ++c) ahead[c] = gradient(channel + c);

  const auto stencil = Column<float, K>(locator, spot).locate(spot).stencil;
  __shared__ typename Sums::Memory memory;
  Sums window(memory);
  if (tiling.images > 1 || !window.open(stencil, end - channel)) {
    if (!__any_sync(kAllLanes, stencil.touches())) return;
    return scatter_in_pairs(stencil, sums, spot.image, channel, end, gradient);
  }
  each_group<Sums::kChannels>(end - channel, [&](auto count) {
    float grads[count];
    for (int c = 0; c < count; ++c) grads[c] = ahead[c];
    const unsigned offset = channel * unsigned(sums.channel_stride);
    channel += count;
    for (int c = 0; c < Sums::kChannels && channel < end; ++c) ahead[c] = gradient(channel + c);
    window.add(grads, sums, spot.image, offset);
  });
}

void sum_by_windows(const Context& context, const WarpBackward& call) {
  // A window is the box around a tile, and so is smallest for a square or a cube.
  const auto tiling = tiling_of<float>(context, call, 1, call.dims == 2 ? 16 : 8);
  const int64_t chunk = scatter_chunk(context, output_of(call)), owners = call.grad_input.batch;
  const Grid grid = tiling.grid(call.input.channels, chunk);
  const int64_t terms = tiling.images > 1 ? call.input.batch * call.points() : grid.blocks;
  const DType dtype = terms / owners > kMostFloatTerms ? DType::f64 : DType::f32;
  sum_as(context, call.grad_input, dtype, [&](const Image& sums) {
    run(context, Clear{sums.data, std::size_t(sums.elements() * size_of(dtype))});
    with_kind<Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
      launch(context, scatter_by_window<K>, grid, MatrixLocator<float>(call), tiling,
             call.grad_output, sums, chunk);
    });
  });
}

template <class Real, class K>
struct MatrixStencils {
  MatrixLocator<Real> locator;

  __device__ __forceinline__ Stencil<Real, K> operator()(const Spot<Real>& spot) const {
    return Column<Real, K>(locator, spot).locate(spot).stencil;
  }
};

template <class Real>
void sum_by_taps(const Context& context, const WarpBackward& call) {
  with_kind<Mode::nearest, Mode::linear, Mode::cubic, Mode::quintic>(
      call.dims, call.mode, [&]<class K>(K) {
        sum_taps<Real, K>(context, call, output_of(call), tiling_of<Real>(context, call, 1),
                          MatrixStencils<Real, K>{MatrixLocator<Real>(call)});
      });
}

}  // namespace

void find_input_gradient(const Context& context, const WarpBackward& call) {
  if (call.coordinate == DType::f64) return sum_by_taps<double>(context, call);
  if (call.deterministic || call.mode == Mode::nearest || call.mode == Mode::quintic)
    return sum_by_taps<float>(context, call);
  sum_by_windows(context, call);
}

}  // namespace pyops::cuda::warp
