// The bias's gradient: the upstream gradient's sum over all points, in parts that fill the card.

#include "cuda/accumulate/long_sums.cuh"
#include "cuda/ops/deform_conv/passes.hpp"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda::deform {
namespace {

constexpr int kBiasThreads = 128;

// A block sums one part of the points for `lanes` filters, which are neighbours in memory if
// there are several.
template <class T>
__global__ void __launch_bounds__(kBiasThreads)
    sum_upstream(Image upstream, Divisor<int64_t> points, int lanes, SumType<T>* parts) {
  using Real = SumType<T>;
  constexpr int kLoadsInFlight = 4;
  __shared__ Real sums[kBiasThreads];
  const int rows = kBiasThreads / lanes, row = threadIdx.x / lanes;
  const int64_t filter = int64_t{blockIdx.x} * lanes + threadIdx.x % lanes;
  const int64_t items = filter < upstream.channels ? upstream.batch * points.value : 0;
  const T* const first = upstream.as<T>() + filter * upstream.channel_stride;
  LongSums<Real, 1> own;
  own.template add_up<kLoadsInFlight>(
      blockIdx.y * rows + row, items, gridDim.y * rows, [&](int64_t item, Real* sum) {
        const auto [image, point] = points.divide(item);
        *sum += widen(fetch(first + image * upstream.batch_stride + point * upstream.stride[0]));
      });
  Real sum = own[0];
  for (int half = rows / 2; half; half /= 2) {
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (row < half) sum += sums[threadIdx.x + half * lanes];
    __syncthreads();
  }
  if (row == 0 && filter < upstream.channels) parts[blockIdx.y * upstream.channels + filter] = sum;
}

}  // namespace

void bias_gradient(const Context& context, const DeformConvBackward& op) {
  constexpr int kAdjacentFilters = 16;  // a sector of halves
  const int lanes = op.grad_output.channels_last() ? kAdjacentFilters : 1;
  Grid grid{divide_up(op.filters, lanes), kBiasThreads};
  const int64_t steps = divide_up(op.input.batch * op.points(), kBiasThreads / lanes);
  grid.blocks_y = count_parts(context, grid.blocks, steps);
  with_floating_type(op.input.dtype, [&]<class T>(T) {
    sum_in_parts<SumType<T>>(context, op.grad_bias, grid.blocks_y, op.filters,
                             [&](const Array& parts) {
                               launch(context, sum_upstream<T>, grid, op.grad_output, op.points(),
                                      lanes, parts.as<SumType<T>>());
                             });
  });
}

}  // namespace pyops::cuda::deform
