// The weight's gradient on tensor cores: columns^T times the upstream gradient, with the columns
// sampled again.
//
// A warpgroup owns one unit of columns and walks over a part of the tiles. The warpgroups of a
// block take neighbouring taps, so they share both the upstream gradient and the pixels in L1.
// The parts are added in a fixed order, so the result is always reproducible.

#include "cuda/deform_conv/sampler.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda::deform {
namespace {

constexpr int kMostWarpgroups = 3;  // a row of the usual kernel
// Tensor cores truncate as they add. Over this many tiles, that stays far below a half's rounding.
constexpr int kMostTilesPerPart = 1024;
constexpr int kColumnPitch = kTile + 8;  // the transposing reads then touch every bank once

struct WeightGradient {
  Image upstream;
  float* parts;  // [part][filter][column]
  Divisor<int> unit_blocks, filter_blocks, tiles_per_image;
  int tiles;
};

// The block's shared memory before its Sites.
template <class T, int kTiles>
struct Stage {
  // One more than the rows, so that the points of a filter are stored to different banks.
  static constexpr int kPitch = kTiles * kTile + 1;
  static constexpr int kOperand = kTerms<T> * kSlicePieces * kPitch;

  static PYOPS_INLINE int bytes(int warpgroups) {
    return kSlicesPerTile<T> * kOperand * sizeof(Piece) +
           warpgroups * kTile * kColumnPitch * sizeof(T);
  }

  __device__ __forceinline__ Stage()
      : upstream(shared_memory<Piece>()),
        columns(reinterpret_cast<T*>(upstream + kSlicesPerTile<T> * kOperand) +
                threadIdx.x / kWarpgroup * kTile * kColumnPitch) {}

  // Makes a tile of the upstream gradient into right operands, with a row for each filter. `first`
  // is the first filter at this thread's point, and `count` is 0 if there is no such point.
  __device__ __forceinline__ void store_upstream(const T* first, int64_t stride, int count,
                                                 bool tf32) const {
    constexpr int kCount = kPackCount<T>, kBatch = 3;
    const int point = threadIdx.x % kTile, piece = point / kCount;
    Piece* const row = upstream + piece / kSlicePieces * kOperand + piece % kSlicePieces * kPitch;
    const int step = blockDim.x / kTile * kCount;
#pragma unroll 1
    for (int start = threadIdx.x / kTile * kCount; start < kTiles * kTile; start += kBatch * step) {
      Pack<T, kCount> values[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int f = start + b * step;
        values[b] = load_filters(first + f * stride, stride, min(count, kTiles * kTile) - f);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int f = start + b * step;
        if (f >= kTiles * kTile) break;
        if constexpr (kIsHalf<T>) {
          for (int e = 0; e < kCount; ++e)
            reinterpret_cast<T*>(row + f + e)[point % kCount] = values[b][e];
        } else {
          const Split terms = split(reinterpret<Piece>(values[b]), tf32);
          for (int e = 0; e < kCount; ++e) {
            row[f + e][point % kCount] = terms.high[e];
            row[f + e + kSlicePieces * kPitch][point % kCount] = terms.low[e];
          }
        }
      }
    }
  }

  // The left operand: a row for each column, over one slice of the points.
  __device__ __forceinline__ Fragment transposed_columns(int slice) const {
    Fragment fragment;
    for (int k = 0; k < 4; ++k) {
      const int h = k / 2, i = k % 2;
      if constexpr (kIsHalf<T>) {
        const int point = i * kWarp + threadIdx.x % kWarp, column = Sampler<T>::first_row() + 8 * h;
        fragment.at[h][i] = load_matrices<true>(columns + point * kColumnPitch + column);
      } else {
        for (int w = 0; w < 4; ++w) {
          const int point = slice * kSliceDepth<T> + 16 * i + 4 * w + quad_lane();
          fragment.at[h][i][w] =
              __float_as_uint(columns[point * kColumnPitch + quad_row() + 8 * h]);
        }
      }
    }
    return fragment;
  }

  Piece* upstream;
  T* columns;  // this warpgroup's [point][column]
};

template <class T, int kTiles>
constexpr int kResidentBlocks = kIsHalf<T> && kTiles == 1 ? 2 : 1;

template <class T, bool kHopper, int kTiles>
__global__ void __launch_bounds__(kMostWarpgroups* kWarpgroup, kResidentBlocks<T, kTiles>)
    multiply_tiles(const __grid_constant__ Tiling tiling,
                   const __grid_constant__ WeightGradient op) {
  if constexpr (kHopperCode || !kHopper) {
    using Shared = Stage<T, kTiles>;
    const int warpgroups = blockDim.x / kWarpgroup;
    const auto [rest, filter_block] = op.filter_blocks.divide(blockIdx.x);
    const auto [group, unit_block] = op.unit_blocks.divide(rest);
    const int unit = unit_block * warpgroups + threadIdx.x / kWarpgroup;
    const int filter = group * int(tiling.plan.filters) + filter_block * kTiles * kTile;
    const int count = int(tiling.plan.filters) - filter_block * kTiles * kTile;
    const bool tf32 = tiling.layer.allow_tf32;

    const Shared stage;
    Sampler<T> sampler(tiling, shared_memory<char>() + Shared::bytes(warpgroups));
    const Slot slot = tiling.slot(group, unit * tiling.slots_per_unit + sampler.own_slot());
    Sums sums[kTiles];
    const int end = int64_t{op.tiles} * (blockIdx.y + 1) / gridDim.y;
#pragma unroll 1
    for (int tile = int64_t{op.tiles} * blockIdx.y / gridDim.y; tile < end; ++tile) {
      const auto [image, place] = op.tiles_per_image.divide(tile);
      sampler.start_tile(image, place * kTile);
      sampler.find_cells(slot);
      __syncthreads();  // the last tile's products are done with the stage

      const Image& upstream = op.upstream;
      const int point = sampler.point(threadIdx.x % kTile).index;
      stage.store_upstream(upstream.as<T>() + image * upstream.batch_stride +
                               filter * upstream.channel_stride + point * upstream.stride[0],
                           upstream.channel_stride, point < 0 ? 0 : count, tf32);
#pragma unroll 1
      for (int step = 0; step < 2 * kSlicesPerTile<T>; ++step) {
        const Column<T> column = sampler.column(step);
        Piece pieces[2];
        sampler.sample(pieces, column);
        for (int h = 0; h < 2; ++h) {
          T* to = stage.columns + (quad_row() + 8 * h) * kColumnPitch + column.index;
          store_pack(reinterpret_cast<std::uint32_t*>(to), pieces[h]);
        }
      }
      publish_operand<kHopper>();
#pragma unroll 1
      for (int slice = 0; slice < kSlicesPerTile<T>; ++slice) {
        Product<T, kHopper, Shared::kPitch>::add(sums, stage.transposed_columns(slice),
                                                 stage.upstream + slice * Shared::kOperand, tf32);
      }
    }

    if (unit >= tiling.plan.units) return;
    const int columns = int(tiling.plan.units) * kTile;
    float* parts = op.parts + (blockIdx.y * tiling.layer.filters + filter) * columns + unit * kTile;
#pragma unroll
    for (int k = 0; k < kTiles * Sums::kCount; ++k) {
      const int n = k / Sums::kCount, i = k % Sums::kCount, f = n * kTile + Sums::column(i);
      if (f < count) parts[f * columns + Sums::row(i)] = sums[n].at[i];
    }
  }
}

// Adds up the parts, and puts the columns back in the weight's order.
__global__ void unpack_weights(const __grid_constant__ Tiling tiling, const float* parts, int count,
                               Divisor<int> taps, Divisor<int> channels, Divisor<int> segment,
                               float* gradient) {
  const auto [rest, tap] = taps.divide(thread_index());
  const auto [filter, channel] = channels.divide(rest);
  if (filter >= tiling.layer.filters) return;
  const auto [index, within] = segment.divide(channel);
  const int span = index * tiling.spans_per_segment.value + (within >> tiling.run_shift);
  const int run = tiling.plan.run;
  const int64_t columns = tiling.plan.units * kTile, part_size = tiling.layer.filters * columns;
  parts += filter * columns + tiling.slots.index({tap, span}) * run + (within & (run - 1));
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < count; ++part) sum += fetch(parts + part * part_size);
  gradient[thread_index()] = sum;
}

template <class T, bool kHopper, int kTiles>
void multiply(const Context& context, const DeformConvBackward& op, const Tiling& tiling) {
  const Plan& plan = tiling.plan;
  const Device& device = device_of(context);
  const auto bytes = [&](int warpgroups) {
    return Stage<T, kTiles>::bytes(warpgroups) + Sites::bytes(tiling, warpgroups);
  };
  int warpgroups = std::min<int64_t>(kMostWarpgroups, plan.units);
  while (warpgroups > 1 && bytes(warpgroups) > device.shared_bytes) --warpgroups;

  const int64_t unit_blocks = divide_up(plan.units, warpgroups);
  const int64_t filter_blocks = divide_up(plan.filters, kTiles * kTile);
  const int64_t tiles_per_image = divide_up(op.points(), kTile);
  const int tiles = op.input.batch * tiles_per_image;
  Grid grid{op.groups * unit_blocks * filter_blocks, warpgroups * kWarpgroup, bytes(warpgroups)};
  const int64_t room = kResidentBlocks<T, kTiles> * device.multiprocessors / grid.blocks;
  grid.blocks_y = std::max(std::min<int64_t>(room, tiles), divide_up(tiles, kMostTilesPerPart));

  const Workspace<float> parts(context, grid.blocks_y * op.filters * plan.units * kTile);
  launch(context, multiply_tiles<T, kHopper, kTiles>, grid, tiling,
         {op.grad_output, parts.get(), unit_blocks, filter_blocks, tiles_per_image, tiles});
  const int64_t channels = op.input.channels / op.groups;
  launch(context, unpack_weights, cover(op.filters * channels * op.taps()), tiling, parts.get(),
         grid.blocks_y, op.taps(), channels, plan.segment, op.grad_weight.as<float>());
}

}  // namespace

void tiled_weight_gradient(const Context& context, const DeformConvBackward& op,
                           const TiledLayer& layer) {
  const Tiling tiling(op, layer);
  with_tiled_types(context, op.input.dtype,
                   [&]<class T, bool kHopper>(T, std::bool_constant<kHopper>) {
                     // Twice the filters for each sample, where registers and shared memory allow
                     // it.
                     if constexpr (kHopper) {
                       if (layer.plan.filters > kTile)
                         return multiply<T, kHopper, 2>(context, op, tiling);
                     }
                     multiply<T, kHopper, 1>(context, op, tiling);
                   });
}

}  // namespace pyops::cuda::deform
