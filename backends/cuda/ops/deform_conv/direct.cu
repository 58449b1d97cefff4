// Deformable convolution with one thread for each point, for the layers that tiles do not suit:
// float64, narrow groups that cannot be merged, and sizes past 32-bit indices.
//
// It reads the input in place. Neighbouring threads sample neighbouring pixels, so a warp's gathers
// share cache lines, and a thread finds a cell once for all the channels that use it. Where
// points are too few to fill the card, several blocks share the sum over taps and channels.

#include "cuda/accumulate/long_sums.cuh"
#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/deform_conv/direct_tap.cuh"
#include "cuda/ops/deform_conv/passes.hpp"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda::deform {
namespace {

using namespace direct;

constexpr int kThreads = 128;
// Filters that share a sample: few, so that small layers fill a card.
constexpr int kFilterBlock = 8;
constexpr int kChannelBlock = 8;  // that share an upstream gradient

// The number of parts that fills the card, if each part takes `threads` threads and a whole sum
// takes `steps` steps.
int64_t count_shares(const Context& context, int64_t threads, int64_t steps) {
  return std::clamp<int64_t>(device_of(context).resident_threads / threads, 1,
                             std::min(steps, kFewParts));
}

// A thread sums a block of filters, which may belong to several groups. Blocks share its channels
// along y and its taps along z, and each leave a part.
template <class T>
__global__ void __launch_bounds__(kThreads)
    convolve(const __grid_constant__ DeformConv op, const __grid_constant__ Shape shape,
             Divisor<int64_t> filter_blocks, Array parts) {
  using Real = SumType<T>;
  // Not in registers, because which of them a channel feeds is known only at run time.
  __shared__ Real sums[kFilterBlock][kThreads];
  const auto [block, filter_block] = filter_blocks.divide(blockIdx.x);
  const int64_t item = block * kThreads + threadIdx.x;
  if (item >= shape.items) return;
  const auto [image, point] = shape.points.divide(item);
  const int64_t first = filter_block * kFilterBlock;
  const int count = min(op.filters - first, int64_t{kFilterBlock});
  const int64_t first_group = shape.filters.quotient(first), depth = shape.channels.value;
  const int64_t channels = (shape.filters.quotient(first + count - 1) + 1 - first_group) * depth;
  const int64_t begin = first_group * depth + channels * blockIdx.y / gridDim.y;
  const int64_t end = first_group * depth + channels * (blockIdx.y + 1) / gridDim.y;
  const int64_t taps = shape.taps.value;
  for (auto& sum : sums) sum[threadIdx.x] = 0;

  for (int64_t t = blockIdx.z; t < taps; t += gridDim.z) {
    int64_t channel = begin;
    auto [group, within] = shape.channels.divide(begin);
    int64_t low = group * shape.filters.value - first;  // the group's first filter
    for (int64_t g = shape.offset_channels.quotient(channel); channel < end; ++g) {
      const Tap<T> tap(op, shape, image, point, g, t);
      const T* corner = element<T>(op.input, image, channel, tap.origin(op.input.stride));
      const int64_t stop = min(end, (g + 1) * shape.offset_channels.value);
#pragma unroll 1
      for (; channel < stop; ++channel, corner += op.input.channel_stride) {
        const Real value = tap.mask * tap.sample(corner, op.input.stride).value;
        const int from = max(low, int64_t{0}), to = min(low + shape.filters.value, int64_t{count});
        const T* weight = op.weight.as<T>() + ((first + from) * depth + within) * taps + t;
#pragma unroll 1
        for (int f = from; f < to; ++f, weight += depth * taps) {
          sums[f][threadIdx.x] += value * widen(fetch(weight));
        }
        if (++within == depth) within = 0, low += shape.filters.value;
      }
    }
  }

  const int part = blockIdx.z * gridDim.y + blockIdx.y;
  const Image& output = op.output;
  int64_t at = part * output.elements() + image * output.batch_stride + point * output.stride[0] +
               first * output.channel_stride;
#pragma unroll 1
  for (int f = 0; f < count; ++f, at += output.channel_stride) {
    const Real bias = op.bias && part == 0 ? widen(op.bias.as<T>()[first + f]) : 0;
    if (parts.dtype == dtype_of<T>()) {
      parts.as<T>()[at] = narrow<T>(sums[f][threadIdx.x] + bias);
    } else {
      parts.as<Real>()[at] = sums[f][threadIdx.x] + bias;
    }
  }
}

// The gradients of the samples of kCount channels of a group, under one tap.
template <int kCount, class T>
__device__ __forceinline__ void weigh_upstream(const DeformConvBackward& op, const Shape& shape,
                                               const T* weight, const T* upstream,
                                               SumType<T>* columns) {
  const int64_t taps = shape.taps.value, filter_size = shape.channels.value * taps;
  for (int c = 0; c < kCount; ++c) columns[c] = 0;
#pragma unroll 2
  for (int64_t f = 0; f < shape.filters.value; ++f) {
    const auto gradient = widen(fetch(upstream));
    for (int c = 0; c < kCount; ++c) columns[c] += widen(fetch(weight + c * taps)) * gradient;
    weight += filter_size, upstream += op.grad_output.channel_stride;
  }
}

// A thread takes one tap of a point through `chunk` channels of one offset group.
template <class T, class Total>
__global__ void __launch_bounds__(kThreads)
    spread_taps(const __grid_constant__ DeformConvBackward op, const __grid_constant__ Shape shape,
                Accumulator<Total> grad_input, TapGradients tap_gradients, int64_t chunk) {
  using Real = SumType<T>;
  const auto [rest, point] = shape.points.divide(thread_index());
  const auto [plane_index, t] = shape.taps.divide(rest);
  const auto [image, offset_group] = shape.offset_groups.divide(plane_index);
  if (image >= op.input.batch) return;
  const Tap<T> tap(op, shape, image, point, offset_group, t);
  const int64_t first = offset_group * shape.offset_channels.value + blockIdx.y * chunk;
  const int64_t end = min(first + chunk, (offset_group + 1) * shape.offset_channels.value);
  const int64_t source = tap.origin(op.input.stride);
  const Image& target = op.grad_input;
  const int64_t destination = image * target.batch_stride + tap.origin(target.stride);
  const int64_t filter_size = shape.channels.value * shape.taps.value;
  const Cell<Real>& cell = tap.cell;

  Slopes<Real> total;
  auto [group, within] = shape.channels.divide(first);
  Real columns[kChannelBlock] = {};
  int ready = 0;  // of them, from this channel's on
#pragma unroll 1
  for (int64_t channel = first; channel < end; ++channel, --ready) {
    if (ready == 0) {
      const int64_t filter = group * shape.filters.value;
      const T* weight = op.weight.as<T>() + filter * filter_size + within * shape.taps.value + t;
      const T* upstream =
          element<T>(op.grad_output, image, filter, point * op.grad_output.stride[0]);
      ready =
          min(end - channel, shape.channels.value - within) >= kChannelBlock ? kChannelBlock : 1;
      ready > 1 ? weigh_upstream<kChannelBlock>(op, shape, weight, upstream, columns)
                : weigh_upstream<1>(op, shape, weight, upstream, columns);
    }
    const Real column = columns[0];
    for (int c = 1; c < kChannelBlock; ++c) columns[c - 1] = columns[c];
    if (++within == shape.channels.value) within = 0, ++group;

    if (tap_gradients) {
      const auto slopes = tap.sample(element<T>(op.input, image, channel, source), op.input.stride);
      for (int a = 0; a < 3; ++a) total.along[a] += column * slopes.along[a];
      total.value += column * slopes.value;
    }
    if (!target) continue;
#pragma unroll 1
    for (int plane = 0; plane < tap.planes; ++plane) {
      const int64_t at = destination + channel * target.channel_stride + plane * target.stride[2];
      for (int c = 0; c < 4; ++c) {
        const Real share =
            cell.weight[0][c & 1] * cell.weight[1][c >> 1] * cell.plane_weight(plane);
        if (!tap.inside(plane, c) || share == 0) continue;
        grad_input.add(at + (c & 1) * target.stride[0] + (c >> 1) * target.stride[1],
                       column * tap.mask * share);
      }
    }
  }
  for (Real& slope : total.along) slope *= tap.mask;
  const int64_t part = blockIdx.y * op.input.batch * op.offset_groups * shape.taps.value;
  tap_gradients.store<T>(part + tap.index, point, shape.points.value, op.dims, total);
}

// A warp sums one part of the points, for one channel and tap and a block of its group's filters.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_weights(const __grid_constant__ DeformConvBackward op, const __grid_constant__ Shape shape,
                Divisor<int64_t> filter_blocks, SumType<T>* parts) {
  using Real = SumType<T>;
  const auto [column, filter_block] = filter_blocks.divide(thread_index() / kWarp);
  const auto [channel, t] = shape.taps.divide(column);
  if (channel >= op.input.channels) return;
  const auto [group, within] = shape.channels.divide(channel);
  const int64_t first = filter_block * kFilterBlock, filter = group * shape.filters.value + first;
  const int count = min(shape.filters.value - first, int64_t{kFilterBlock});
  const int lane = threadIdx.x % kWarp;

  LongSums<Real, kFilterBlock> sums;
  sums.add_up(
      blockIdx.y * kWarp + lane, shape.items, gridDim.y * kWarp, [&](int64_t item, Real* block) {
        const auto [image, point] = shape.points.divide(item);
        const Tap<T> tap(op, shape, image, point, shape.offset_channels.quotient(channel), t);
        const T* corner = element<T>(op.input, image, channel, tap.origin(op.input.stride));
        const Real value = tap.mask * tap.sample(corner, op.input.stride).value;
        const T* upstream =
            element<T>(op.grad_output, image, filter, point * op.grad_output.stride[0]);
        for (int f = 0; f < kFilterBlock; ++f) {
          if (f < count)
            block[f] += value * widen(fetch(upstream + f * op.grad_output.channel_stride));
        }
      });

  const int64_t filter_size = shape.channels.value * shape.taps.value;
  parts += (blockIdx.y * op.filters + filter) * filter_size + within * shape.taps.value + t;
#pragma unroll
  for (int f = 0; f < kFilterBlock; ++f) {
    if (f == count) break;
    const Real sum = team_sum(sums[f]);
    if (lane == 0) parts[f * filter_size] = sum;
  }
}

}  // namespace

void direct_forward(const Context& context, const DeformConv& op) {
  const Shape shape(op);
  const int64_t filter_blocks = divide_up(op.filters, kFilterBlock);
  Grid grid{divide_up(shape.items, kThreads) * filter_blocks, kThreads};
  const int64_t parts =
      count_shares(context, grid.blocks * kThreads, op.taps() * shape.channels.value);
  grid.blocks_z = divide_up(op.taps(), divide_up(op.taps(), parts));
  grid.blocks_y = parts / grid.blocks_z;
  with_floating_type(op.input.dtype, [&]<class T>(T) {
    sum_in_parts<SumType<T>>(context, op.output, grid.blocks_y * grid.blocks_z,
                             op.output.elements(), [&](const Array& sums) {
                               launch(context, convolve<T>, grid, op, shape, filter_blocks, sums);
                             });
  });
}

void direct_data_gradients(const Context& context, const DeformConvBackward& op,
                           const Array& sums) {
  const Shape shape(op);
  const int64_t samples = shape.items * op.offset_groups * op.taps();
  const int64_t channels = shape.offset_channels.value;
  const int64_t shares = count_shares(context, samples, divide_up(channels, kChannelBlock));
  const int64_t chunk = round_up(divide_up(channels, shares), kChannelBlock);
  Grid grid = cover(samples, kThreads);
  grid.blocks_y = divide_up(channels, chunk);
  const auto spread = [&]<class T, class Total>(T, Total) {
    const auto spread_to = [&](const TapGradients& wanted) {
      const auto queue = [&](const Accumulator<Total>& accumulator) {
        launch(context, spread_taps<T, Total>, grid, op, shape, accumulator,
               accumulator.last ? wanted : TapGradients{}, chunk);
      };
      if (!sums) return queue({});
      scatter(context, sums.as<Total>(), op.input.elements(), op.deterministic,
              op.points() * op.taps(), queue);
    };
    using Real = SumType<T>;
    sum_in_parts<Real>(context, op.grad_offset, grid.blocks_y, samples * op.dims,
                       [&](Array offset) {
                         sum_in_parts<Real>(context, op.grad_mask, grid.blocks_y, samples,
                                            [&](Array mask) { spread_to({offset, mask}); });
                       });
  };
  if (op.input.dtype == DType::f32 && sums && sums.dtype == DType::f64)
    return spread(float{}, double{});
  with_floating_type(op.input.dtype, [&]<class T>(T) { spread(T{}, SumType<T>{}); });
}

void direct_weight_gradient(const Context& context, const DeformConvBackward& op) {
  const Shape shape(op);
  const int64_t filter_blocks = divide_up(shape.filters.value, kFilterBlock);
  Grid grid = cover(op.input.channels * op.taps() * filter_blocks * kWarp, kThreads);
  const int64_t count = op.filters * shape.channels.value * op.taps();
  grid.blocks_y = count_parts(context, grid.blocks, divide_up(shape.items, kWarp));
  with_floating_type(op.input.dtype, [&]<class T>(T) {
    sum_in_parts<SumType<T>>(
        context, op.grad_weight, grid.blocks_y, count, [&](const Array& parts) {
          launch(context, sum_weights<T>, grid, op, shape, filter_blocks, parts.as<SumType<T>>());
        });
  });
}

}  // namespace pyops::cuda::deform
