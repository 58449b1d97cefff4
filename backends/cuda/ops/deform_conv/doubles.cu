// The forward pass and the weight's gradient in float64, for groups with many filters.
//
// Both are a product of a matrix that has a row for each filter with the matrix of samples, which
// has a column for each channel and tap and a row for each point of the batch. A block samples a
// square of that into shared memory, where all its filters use it.
#include "cuda/ops/deform_conv/direct_tap.cuh"
#include "cuda/ops/deform_conv/passes.hpp"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda::deform {
namespace {

using namespace direct;

constexpr int kWarps = 8, kProductThreads = kWarps * kWarp;
constexpr int kWarpFilters = 16, kFilters = kWarps * kWarpFilters;

struct Product {
  DeformLayer layer;
  Shape shape;
  Image results;  // the output, or its gradient
  const double* bias;
  bool of_weights;       // whether the sum runs over points, and not over columns
  bool by_tap;           // see column_at
  int64_t outer, inner;  // the length of the samples' other axis, and of that one
  Divisor<int64_t> tiles, filter_blocks;
};

struct Column {
  int64_t channel, tap;  // the channel within its group
};

// Where a point's taps take longer to locate than the weights to read, channels run fastest, so
// that neighbouring columns share a tap.
__device__ __forceinline__ Column column_at(const Product& p, int64_t number) {
  const auto [outer, inner] = (p.by_tap ? p.shape.channels : p.shape.taps).divide(number);
  return p.by_tap ? Column{inner, outer} : Column{outer, inner};
}

// Its place in a filter.
__device__ __forceinline__ int64_t weight_of(const Product& p, int64_t number) {
  const Column column = column_at(p, number);
  return column.channel * p.shape.taps.value + column.tap;
}

// Calls store(c, sample) for a point's columns first + c, where c < count.
template <class Store>
__device__ __forceinline__ void sample_columns(const Product& p, int64_t group, int64_t item,
                                               int64_t first, int count, const Store& store) {
  const Image& input = p.layer.input;
  const auto [image, point] = p.shape.points.divide(item);
#pragma unroll 1
  for (int c = 0; c < count;) {
    const Column column = column_at(p, first + c);
    const int64_t channel = group * p.shape.channels.value + column.channel;
    const auto [offset_group, within] = p.shape.offset_channels.divide(channel);
    const Tap<double> tap(p.layer, p.shape, image, point, offset_group, column.tap);
    const int64_t sharers =
        min(p.shape.channels.value - column.channel, p.shape.offset_channels.value - within);
    const int end = p.by_tap ? min(c + sharers, int64_t{count}) : c + 1;
    const double* corner = element<double>(input, image, channel, tap.origin(input.stride));
#pragma unroll 1
    for (; c < end; ++c, corner += input.channel_stride)
      store(c, tap.mask * tap.sample(corner, input.stride).value);
  }
}

// Where a point's first filter lies in `results`.
__device__ __forceinline__ int64_t offset_of(const Product& p, int64_t item) {
  const auto [image, point] = p.shape.points.divide(item);
  return image * p.results.batch_stride + point * p.results.stride[0];
}

// A lane has one point or column of the result, for its warp's filters. Blocks share the inner axis
// along y, and each leave a part.
__global__ void __launch_bounds__(kProductThreads, 2)
    multiply(const __grid_constant__ Product p, double* parts) {
  // Both are indexed by the inner axis first. The gaps spread the banks.
  __shared__ double samples[kWarp][kWarp + 1];
  __shared__ __align__(kPackBytes) double factors[kWarp][kFilters + 2];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const auto [rest, tile] = p.tiles.divide(blockIdx.x);
  const auto [group, filter_block] = p.filter_blocks.divide(rest);
  const int64_t first_filter = group * p.shape.filters.value + filter_block * kFilters;
  const int filters = min(p.shape.filters.value - filter_block * kFilters, int64_t{kFilters});
  const int64_t columns = p.of_weights ? p.outer : p.inner;

  double sums[kWarpFilters] = {};
#pragma unroll 1
  for (int64_t first = blockIdx.y * kWarp; first < p.inner; first += gridDim.y * kWarp) {
    const int64_t k = min(first + lane, p.inner - 1);
    const int64_t step = p.of_weights ? p.results.channel_stride : columns;
    const double* const row = p.of_weights ? p.results.as<double>() + offset_of(p, k)
                                           : p.layer.weight.as<double>() + weight_of(p, k);
#pragma unroll 4
    for (int f = warp; f < round_up(filters, kWarpFilters); f += kWarps) {
      factors[lane][f] = f < filters ? fetch(row + (first_filter + f) * step) : 0;
    }
    // Lanes take neighbouring points.
    constexpr int kColumns = kWarp / kWarps;  // of a warp
    const int64_t item = (p.of_weights ? first : tile * kWarp) + lane;
    const int64_t column = (p.of_weights ? tile * kWarp : first) + warp * kColumns;
    const auto store = [&](int c, double value) {
      c += warp * kColumns;
      (p.of_weights ? samples[lane][c] : samples[c][lane]) = value;
    };
    for (int c = 0; c < kColumns; ++c) store(c, 0);
    if (item < p.shape.items && column < columns)
      sample_columns(p, group, item, column, min(columns - column, int64_t{kColumns}), store);
    __syncthreads();
    const int terms = warp * kWarpFilters < filters ? min(p.inner - first, int64_t{kWarp}) : 0;
#pragma unroll 2
    for (int term = 0; term < terms; ++term) {
      const auto weights = load_pack<kWarpFilters>(&factors[term][warp * kWarpFilters]);
      for (int f = 0; f < kWarpFilters; ++f)
        sums[f] = fma(weights[f], samples[term][lane], sums[f]);
    }
    __syncthreads();
  }

  const int64_t own = tile * kWarp + lane;
  if (own >= p.outer) return;
  const int64_t step = p.of_weights ? columns : p.results.channel_stride;
  parts += blockIdx.y * p.layer.filters * p.outer +
           (p.of_weights ? weight_of(p, own) : offset_of(p, own));
#pragma unroll
  for (int f = 0; f < kWarpFilters; ++f) {
    if (warp * kWarpFilters + f >= filters) break;
    const int64_t filter = first_filter + warp * kWarpFilters + f;
    parts[filter * step] = sums[f] + (p.bias && blockIdx.y == 0 ? p.bias[filter] : 0);
  }
}

void launch_product(const Context& context, const DeformLayer& layer, const Image& results,
                    const Array& bias, const Array& grad_weight) {
  const Shape shape(layer);
  const int64_t columns = shape.channels.value * layer.taps();
  const int64_t outer = grad_weight ? columns : shape.items;
  const int64_t inner = grad_weight ? shape.items : columns;
  const Product p{layer,
                  shape,
                  results,
                  bias.as<double>(),
                  bool(grad_weight),
                  grad_weight || shape.filters.value <= kFilters / 2,
                  outer,
                  inner,
                  divide_up(outer, kWarp),
                  divide_up(shape.filters.value, kFilters)};
  constexpr int64_t kBlocksPerMultiprocessor = 4;
  Grid grid{layer.groups * p.filter_blocks.value * p.tiles.value, kProductThreads};
  grid.blocks_y = std::clamp<int64_t>(
      kBlocksPerMultiprocessor * device_of(context).multiprocessors / grid.blocks, 1,
      divide_up(inner, kWarp));
  sum_in_parts<double>(
      context, grad_weight ? grad_weight : results, grid.blocks_y, layer.filters * outer,
      [&](const Array& parts) { launch(context, multiply, grid, p, parts.as<double>()); });
}

}  // namespace

bool suits_double_products(const DeformLayer& layer) {
  return layer.input.dtype == DType::f64 && layer.filters / layer.groups >= kWarpFilters;
}

void double_forward(const Context& context, const DeformConv& op) {
  launch_product(context, op, op.output, op.bias, {});
}

void double_weight_gradient(const Context& context, const DeformConvBackward& op) {
  launch_product(context, op, op.grad_output, {}, op.grad_weight);
}

}  // namespace pyops::cuda::deform
