// The forward pass on tensor cores, with no column buffer.
//
// A warpgroup owns a tile of points and samples each slice of its columns straight into the
// registers that the tensor cores read. The weights are packed once, in the form of the right
// operand, and stream through shared memory one slice ahead. A layer with too few points to fill
// the card is also split along its columns, and the parts are added in a fixed order.

#include <cuda_pipeline_primitives.h>

#include "cuda/deform_conv/sampler.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda::deform {
namespace {

// Two warpgroups share the weights, and two blocks take turns at sampling and multiplying.
constexpr int kWarpgroups = 2, kResidentBlocks = 2;
constexpr int kFewestUnits = 4;  // in one part of a split layer: fewer do not pay for the sum

struct Forward {
  Image output;
  Array bias;
  const Piece* weights;  // [group][filter block][slice], each a right operand
  float* parts;          // null unless the layer is split
  Divisor<int> patches, filter_blocks, groups;
  int units_per_part;
};

template <class T>
__global__ void pack_weights(const __grid_constant__ Tiling tiling, Piece* packed, int rows,
                             Divisor<int> units, Divisor<int> padded_filters) {
  constexpr int kCount = kPackCount<T>, kPieces = kTile / kCount;
  // Neighbouring threads take neighbouring units, whose taps are adjacent in a filter.
  const auto [rest, unit] = units.divide(thread_index());
  const int piece = rest % kPieces;
  const auto [group, filter] = padded_filters.divide(rest / kPieces);
  const Plan& plan = tiling.plan;
  if (group >= tiling.layer.groups) return;
  const int64_t filter_size = tiling.layer.input.channels / tiling.layer.groups * tiling.taps;
  const T* weights = tiling.layer.weight.as<T>() + (group * plan.filters + filter) * filter_size;

  Pack<T, kCount> values;
  for (int e = 0; e < kCount; ++e) {
    const int index = tiling.weight_index(unit * kTile + interleaved<T>(piece * kCount + e));
    values[e] = index >= 0 && filter < plan.filters ? fetch(weights + index) : T{};
  }
  const int64_t block = (group * padded_filters.value + filter) / rows;
  const int64_t slice = (block * units.value + unit) * kSlicesPerTile<T> + piece / kSlicePieces;
  packed += (slice * kTerms<T> * kSlicePieces + piece % kSlicePieces) * rows + filter % rows;
  store_operand<T>(packed, rows, reinterpret<Piece>(values), tiling.layer.allow_tf32);
}

template <class T>
__device__ __forceinline__ Fragment sample_slice(const Sampler<T>& sampler, int slice) {
  Piece pieces[2][2];
#pragma unroll
  for (int i = 0; i < 2; ++i) sampler.sample(pieces[i], sampler.column(2 * slice + i));
  Fragment fragment;
  for (int k = 0; k < 16; ++k) {
    const int h = k / 8, i = k / 4 % 2, w = k % 4;
    fragment.at[h][i][w] = sampler.reversed() ? pieces[1 - i][h][w] : pieces[i][h][w];
  }
  return fragment;
}

// Writes the filters below `count`. `output` and `bias` point at the first of them.
template <class T, class To, int kTiles>
__device__ __forceinline__ void store_sums(const Sums (&sums)[kTiles], const int (&point)[2],
                                           const Image& layout, To* output, int count) {
  for (int h = 0; h < 2; ++h) {
    if (point[h] < 0) continue;
    To* row = output + point[h] * layout.stride[0] + Sums::column(0) * layout.channel_stride;
#pragma unroll
    for (int k = 0; k < kTiles * Sums::kCount / 2; ++k) {
      const int n = k / 16, i = k % 16 / 2 * 4 + 2 * h + k % 2, step = k / 2 * 8 + k % 2;
      if (step < count - Sums::column(0))
        row[step * layout.channel_stride] = narrow<To>(sums[n].at[i]);
    }
  }
}

template <class T, bool kHopper, int kTiles>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroup, kResidentBlocks)
    convolve_tiles(const __grid_constant__ Tiling tiling, const __grid_constant__ Forward op) {
  if constexpr (kHopperCode || !kHopper) {
    constexpr int kRows = kTiles * kTile, kOperand = kTerms<T> * kSlicePieces * kRows;
    const auto [rest, filter_block] = op.filter_blocks.divide(blockIdx.x);
    const auto [place, group] = op.groups.divide(rest);
    const auto [image, patch] = op.patches.divide(place);
    const int units = tiling.plan.units, first_unit = blockIdx.y * op.units_per_part;
    const int first = first_unit * kSlicesPerTile<T>;
    const int end = min(units, first_unit + op.units_per_part) * kSlicesPerTile<T>;

    Piece* const operands = shared_memory<Piece>();
    const int64_t block = group * op.filter_blocks.value + filter_block;
    const Piece* const weights = op.weights + block * units * kSlicesPerTile<T> * kOperand;
    const auto request = [&](int slice) {
#pragma unroll
      for (int i = 0; i < kOperand; i += kWarpgroups * kWarpgroup) {
        __pipeline_memcpy_async(operands + slice % 2 * kOperand + i + threadIdx.x,
                                weights + int64_t{slice} * kOperand + i + threadIdx.x,
                                sizeof(Piece));
      }
      __pipeline_commit();
    };
    request(first);

    Sampler<T> sampler(tiling, operands + 2 * kOperand);
    sampler.start_tile(image, (patch * kWarpgroups + threadIdx.x / kWarpgroup) * kTile);
    const int filter = group * int(tiling.plan.filters) + filter_block * kRows;
    const int count = int(tiling.plan.filters) - filter_block * kRows;
    Sums sums[kTiles];
    if (op.bias && blockIdx.y == 0) {
#pragma unroll
      for (int k = 0; k < kTiles * Sums::kCount; ++k) {
        const int n = k / Sums::kCount, i = k % Sums::kCount, f = n * kTile + Sums::column(i);
        if (f < count) sums[n].at[i] = widen(fetch(op.bias.as<T>() + filter + f));
      }
    }

#pragma unroll 1
    for (int slice = first; slice < end; ++slice) {
      if (slice % kSlicesPerTile<T> == 0) {
        const int unit = slice / kSlicesPerTile<T>;
        sampler.find_cells(tiling.slot(group, unit * tiling.slots_per_unit + sampler.own_slot()));
      }
      const Fragment columns = sample_slice(sampler, slice % kSlicesPerTile<T>);
      __pipeline_wait_prior(0);
      publish_operand<kHopper>();
      if (slice + 1 < end) request(slice + 1);
      Product<T, kHopper, kRows>::add(sums, columns, operands + slice % 2 * kOperand,
                                      tiling.layer.allow_tf32);
    }

    const int point[2] = {sampler.point(quad_row()).index, sampler.point(quad_row() + 8).index};
    const Image& output = op.output;
    const int64_t at = image * output.batch_stride + filter * output.channel_stride;
    if (op.parts) {
      store_sums<T>(sums, point, output, op.parts + blockIdx.y * output.elements() + at, count);
    } else {
      store_sums<T>(sums, point, output, output.as<T>() + at, count);
    }
  }
}

template <class T, bool kHopper, int kTiles>
void convolve(const Context& context, const DeformConv& op, const Tiling& tiling) {
  constexpr int kRows = kTiles * kTile, kOperand = kTerms<T> * kSlicePieces * kRows;
  const Plan& plan = tiling.plan;
  const int64_t filter_blocks = divide_up(plan.filters, kRows);
  const int64_t operands = op.groups * filter_blocks * plan.units * kSlicesPerTile<T>;
  const Workspace<Piece> weights(context, operands * kOperand);
  launch(context, pack_weights<T>, cover(operands * kSlicePieces * kRows), tiling, weights.get(),
         kRows, plan.units, filter_blocks * kRows);

  const int64_t patches = divide_up(op.points(), kWarpgroups * kTile);
  Grid grid{op.input.batch * patches * op.groups * filter_blocks, kWarpgroups * kWarpgroup,
            int64_t{2 * kOperand * sizeof(Piece)} + Sites::bytes(tiling, kWarpgroups)};
  const int64_t room = kResidentBlocks * device_of(context).multiprocessors / grid.blocks;
  const int units_per_part =
      divide_up(plan.units, std::max<int64_t>(1, std::min(room, plan.units / kFewestUnits)));
  grid.blocks_y = divide_up(plan.units, units_per_part);
  const Workspace<float> parts(context,
                               grid.blocks_y > 1 ? grid.blocks_y * op.output.elements() : 0);
  launch(context, convolve_tiles<T, kHopper, kTiles>, grid, tiling,
         {op.output, op.bias, weights.get(), parts.get(), patches, filter_blocks, op.groups,
          units_per_part});
  if (parts.get()) {
    add_parts(context, {parts.get(), DType::f32}, grid.blocks_y, op.output.elements(), op.output);
  }
}

}  // namespace

void tiled_forward(const Context& context, const DeformConv& op, const TiledLayer& layer) {
  const Tiling tiling(op, layer);
  with_tiled_types(context, op.input.dtype,
                   [&]<class T, bool kHopper>(T, std::bool_constant<kHopper>) {
                     // Twice the filters for each sample, where the registers allow it.
                     if constexpr (kIsHalf<T> && kHopper) {
                       if (layer.plan.filters > kTile)
                         return convolve<T, kHopper, 2>(context, op, tiling);
                     }
                     convolve<T, kHopper, 1>(context, op, tiling);
                   });
}

}  // namespace pyops::cuda::deform
