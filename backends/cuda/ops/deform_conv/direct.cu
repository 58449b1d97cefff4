// Deformable convolution with one thread for each point, for the layers that tiles do not suit:
// float64, narrow groups that cannot be merged, and sizes past 32-bit indices.
//
// It reads the input in place. Neighbouring threads sample neighbouring pixels, so a warp's gathers
// share cache lines, and a thread finds a cell once for all the channels that use it.

#include "cuda/accumulate/long_sums.cuh"
#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/deform_conv/direct_cell.cuh"
#include "cuda/ops/deform_conv/passes.hpp"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda::deform {
namespace {

using namespace direct;

constexpr int kThreads = 128;
// Filters that share a sample: few, so that small layers fill a card.
constexpr int kFilterBlock = 8;

struct Shape {
  explicit Shape(const DeformLayer& layer)
      : points(layer.points()),
        width(layer.size[0]),
        height(layer.size[1]),
        taps(layer.taps()),
        kernel_width(layer.window[0].kernel),
        kernel_height(layer.window[1].kernel),
        channels(layer.input.channels / layer.groups),
        filters(layer.filters / layer.groups),
        offset_channels(layer.input.channels / layer.offset_groups),
        offset_groups(layer.offset_groups),
        items(layer.input.batch * layer.points()) {}

  Divisor<int64_t> points, width, height, taps, kernel_width, kernel_height;
  Divisor<int64_t> channels, filters;  // of a group
  Divisor<int64_t> offset_channels;    // of an offset group
  Divisor<int64_t> offset_groups;
  int64_t items;  // points in the batch
};

// One tap of one point, in one offset group.
template <class T>
struct Tap {
  using Real = SumType<T>;

  __device__ __forceinline__ Tap(const DeformLayer& layer, const Shape& shape, int64_t image,
                                 int64_t point, int64_t offset_group, int64_t tap)
      : index((image * layer.offset_groups + offset_group) * shape.taps.value + tap),
        mask(mask_at<T>(layer, index * shape.points.value + point)),
        planes(layer.dims - 1) {
    const auto [row, x] = shape.width.divide(point);
    const auto [z, y] = shape.height.divide(row);
    const auto [tap_row, tap_x] = shape.kernel_width.divide(tap);
    const auto [tap_z, tap_y] = shape.kernel_height.divide(tap_row);
    const Window* window = layer.window;
    const int64_t points = shape.points.value;
    cell = locate<T>(
        layer, index * layer.dims * points + point, points,
        {window[0].position(x, tap_x), window[1].position(y, tap_y), window[2].position(z, tap_z)});
  }

  // The offset of the first corner in an image with these strides.
  __device__ __forceinline__ int64_t origin(const int64_t (&stride)[3]) const {
    return cell.first[0] * stride[0] + cell.first[1] * stride[1] + cell.first[2] * stride[2];
  }

  __device__ __forceinline__ bool inside(int plane, int corner) const {
    return cell.inside >> (4 * plane + corner) & 1;
  }

  // `first` points at the first corner in the channel to sample.
  __device__ __forceinline__ Slopes<Real> sample(const T* first, const int64_t (&stride)[3]) const {
    Slopes<Real> slopes;
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane, first += stride[2]) {
      Real corner[4];
      for (int c = 0; c < 4; ++c) {
        const T* pixel = first + (c & 1) * stride[0] + (c >> 1) * stride[1];
        corner[c] = widen(inside(plane, c) ? fetch(pixel) : T{});
      }
      slopes.add_plane(plane, corner, cell.weight[0], cell.weight[1], cell.plane_weight(plane));
    }
    return slopes;
  }

  int64_t index;  // among the taps of all images and offset groups
  Real mask;
  int planes;
  Cell<Real> cell;
};

template <class T>
__device__ __forceinline__ const T* element(const Image& image, int64_t n, int64_t channel,
                                            int64_t offset) {
  return image.as<T>() + n * image.batch_stride + channel * image.channel_stride + offset;
}

// A thread sums a block of filters, which may belong to several groups.
template <class T>
__global__ void __launch_bounds__(kThreads)
    convolve(const __grid_constant__ DeformConv op, const __grid_constant__ Shape shape,
             Divisor<int64_t> filter_blocks) {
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
  const int64_t end = (shape.filters.quotient(first + count - 1) + 1) * depth;
  const int64_t taps = shape.taps.value;
  for (auto& sum : sums) sum[threadIdx.x] = 0;

  for (int64_t t = 0; t < taps; ++t) {
    int64_t channel = first_group * depth, within = 0;
    int64_t low = first_group * shape.filters.value - first;  // the group's first filter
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

  T* output = op.output.as<T>() + image * op.output.batch_stride + point * op.output.stride[0];
#pragma unroll 1
  for (int f = 0; f < count; ++f) {
    const Real bias = op.bias ? widen(op.bias.as<T>()[first + f]) : 0;
    output[(first + f) * op.output.channel_stride] = narrow<T>(sums[f][threadIdx.x] + bias);
  }
}

// A thread takes one tap of a point through the channels of one offset group.
template <class T, class Total>
__global__ void __launch_bounds__(kThreads)
    spread_taps(const __grid_constant__ DeformConvBackward op, const __grid_constant__ Shape shape,
                Accumulator<Total> grad_input, TapGradients tap_gradients) {
  using Real = SumType<T>;
  const auto [rest, point] = shape.points.divide(thread_index());
  const auto [plane_index, t] = shape.taps.divide(rest);
  const auto [image, offset_group] = shape.offset_groups.divide(plane_index);
  if (image >= op.input.batch) return;
  const Tap<T> tap(op, shape, image, point, offset_group, t);
  const int64_t first = offset_group * shape.offset_channels.value;
  const int64_t source = tap.origin(op.input.stride);
  const Image& target = op.grad_input;
  const int64_t destination = image * target.batch_stride + tap.origin(target.stride);
  const int64_t filter_size = shape.channels.value * shape.taps.value;
  const Cell<Real>& cell = tap.cell;

  Slopes<Real> total;
  auto [group, within] = shape.channels.divide(first);
#pragma unroll 1
  for (int64_t channel = first; channel < first + shape.offset_channels.value; ++channel) {
    const int64_t filter = group * shape.filters.value;
    const T* weight = op.weight.as<T>() + filter * filter_size + within * shape.taps.value + t;
    const T* upstream = element<T>(op.grad_output, image, filter, point * op.grad_output.stride[0]);
    Real column = 0;
#pragma unroll 1
    for (int64_t f = 0; f < shape.filters.value; ++f) {
      column += widen(fetch(weight)) * widen(fetch(upstream));
      weight += filter_size, upstream += op.grad_output.channel_stride;
    }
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
  tap_gradients.store<T>(tap.index, point, shape.points.value, op.dims, total);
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
    Real sum = sums[f];
    for (int step = kWarp / 2; step; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    if (lane == 0) parts[f * filter_size] = sum;
  }
}

}  // namespace

void direct_forward(const Context& context, const DeformConv& op) {
  const Shape shape(op);
  const int64_t filter_blocks = divide_up(op.filters, kFilterBlock);
  const Grid grid{divide_up(shape.items, kThreads) * filter_blocks, kThreads};
  with_floating_type(op.input.dtype, [&]<class T>(T) {
    launch(context, convolve<T>, grid, op, shape, filter_blocks);
  });
}

void direct_data_gradients(const Context& context, const DeformConvBackward& op,
                           const Array& sums) {
  const Shape shape(op);
  const Grid grid = cover(shape.items * op.offset_groups * op.taps(), kThreads);
  const auto spread = [&]<class T, class Total>(T, Total) {
    const auto queue = [&](const Accumulator<Total>& accumulator) {
      const TapGradients wanted{op.grad_offset, op.grad_mask};
      launch(context, spread_taps<T, Total>, grid, op, shape, accumulator,
             accumulator.last ? wanted : TapGradients{});
    };
    if (!sums) return queue({});
    scatter(context, sums.as<Total>(), op.input.elements(), op.deterministic,
            op.points() * op.taps(), queue);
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
