// The image's gradient. A block sums its terms in a Window, and adds to each pixel once.
//
// What a Window does not serve, and a call that must be deterministic, adds every tap to global
// memory instead.
#include "cuda/ops/warp/locator.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/sampling/slopes.cuh"
#include "cuda/sampling/window.cuh"
#include "runtime/loops.hpp"

namespace pyops::cuda::warp {
namespace {

constexpr int kFewestChannels = 6;  // of a block: fewer would not pay for locating its points again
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

template <class Real>
__device__ __noinline__ void add_term(const Accumulator<Real>& sums, int64_t index, Real term) {
  sums.add(index, term);
}

// `layout` gives the strides of the sums.
template <class Real, class K>
__global__ void __launch_bounds__(kPointThreads)
    scatter_taps(const __grid_constant__ MatrixLocator<Real> locator,
                 const __grid_constant__ Tiling<Real> tiling, Image grad_output, Image layout,
                 const __grid_constant__ Accumulator<Real> sums, IndexOf<Real> chunk) {
  const auto spot = tiling.template first<K::kDims>();
  const auto stencil = Column<Real, K>(locator, spot).locate(spot).stencil;
  if (!spot.live) return;
  const Upstream<Any, Real> upstream(grad_output, spot, chunk);
#pragma unroll 1
  for (auto channel = upstream.first; channel < upstream.first + upstream.count; ++channel) {
    const Real grad = upstream.read(channel);
    const int64_t plane = spot.image * layout.batch_stride + channel * layout.channel_stride;
    stencil.each_tap([&](auto tap, Real weight) {
      add_term(sums, plane + stencil.offset(tap, layout.stride), weight * grad);
    });
  }
}

// Calls fill(sums) with an image of `dtype` that is laid out as `result` is, and becomes it.
template <class Fill>
void sum_as(const Context& context, const Image& result, DType dtype, const Fill& fill) {
  if (result.dtype == dtype) return fill(result);
  const Workspace<char> memory(context, result.elements() * size_of(dtype));
  Image sums = result;
  sums.data = memory.get(), sums.dtype = dtype;
  fill(sums);
  run(context, image_copy(sums, result));
}

int64_t chunk_of(const Context& context, const WarpBackward& call) {
  return channel_chunk(output_of(call), 2 * device_of(context).resident_threads, kFewestChannels);
}

void sum_by_windows(const Context& context, const WarpBackward& call) {
  // A window is the box around a tile, and so is smallest for a square or a cube.
  const auto tiling = tiling_of<float>(context, call, 1, call.dims == 2 ? 16 : 8);
  const int64_t chunk = chunk_of(context, call), owners = call.grad_input.batch;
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

// Floats are always summed in fixed point, which keeps their digits however many terms there are.
template <class Real>
void sum_by_taps(const Context& context, const WarpBackward& call) {
  const auto tiling = tiling_of<Real>(context, call, 1);
  const int64_t chunk = chunk_of(context, call);
  const int64_t points = call.input.batch / call.grad_input.batch * call.points();
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
    sum_as(context, call.grad_input, dtype_of<Real>(), [&](const Image& sums) {
      scatter(context, sums.as<Real>(), sums.elements(), call.deterministic || sizeof(Real) == 4,
              points * K::kTaps, [&](const Accumulator<Real>& accumulator) {
                launch(context, scatter_taps<Real, K>, tiling.grid(call.input.channels, chunk),
                       MatrixLocator<Real>(call), tiling, call.grad_output, sums, accumulator,
                       chunk);
              });
    });
  });
}

}  // namespace

void find_input_gradient(const Context& context, const WarpBackward& call) {
  if (call.coordinate == DType::f64) return sum_by_taps<double>(context, call);
  if (call.deterministic || call.mode == Mode::nearest) return sum_by_taps<float>(context, call);
  sum_by_windows(context, call);
}

}  // namespace pyops::cuda::warp
