// upsample, as two separable steps that never leave the registers.
//
// A thread owns four columns and walks down a strip of rows. It keeps the two input rows around its
// position already interpolated along x and z, so an output costs one multiplication and one fused
// add. The rows of all planes are stacked, so small planes fill a block too. With channels last, a
// column is one channel of one pixel. Rows that are not whole packs go out through shared memory.
#include <algorithm>

#include "cuda/operators.hpp"
#include "cuda/runs.cuh"

namespace pyops::cuda {
namespace {

constexpr int kColumns = 4;
constexpr int kThreads = 256, kMostThreads = 384;  // a block is whole strips
constexpr int kStripRows = 16;                     // over which a thread's set-up is spread
constexpr int kMostRows = 512;                     // in a block's table
constexpr int kTileGroups = 64;         // strips that lie above each other share input rows in L1
constexpr int kStagedBytes = 36 << 10;  // six blocks then share a multiprocessor

template <class Real>
struct Blend {
  Real first, second;
};

template <class Real, class Int>
struct Row {
  // What every step of the walk reads, in one load.
  struct alignas(kPackBytes) Step {
    Blend<Real> y;
    Int bottom;  // the offset of the lower input row
    int fresh;   // how many of the two input rows the row above did not read
  } step;
  Blend<Real> z;
  Int top, next_slice;
};

template <class T, class Int>
struct Plan {
  ResizeAxis axis[3];
  Int batch_stride, channel_stride, stride[3];
  Divisor<Int> lanes, height, depth, planes;  // lanes * planes is the number of channels
  Int rows, columns;
  Divisor<int32_t> tiles, groups;  // across a row, and of columns across a tile
  int strips, strip_rows;
  bool volume;  // whether z is interpolated
  int pitch;    // of the staged rows, which are a single run if a tile has all columns
  Runs<T> runs;
};

template <class Real, class T, class Int>
__device__ __forceinline__ Row<Real, Int> make_row(const Plan<T, Int>& p, Int row, bool first) {
  const auto [slice, y] = p.height.divide(row);
  const auto [plane, z] = p.depth.divide(slice);
  const auto [image, channel] = p.planes.divide(plane);
  const auto ys = p.axis[1].template taps<Real>(y), above = p.axis[1].template taps<Real>(y - 1);
  const auto zs = p.axis[2].template taps<Real>(z);
  const Int base =
      image * p.batch_stride + channel * p.channel_stride + Int(zs.index[0]) * p.stride[2];
  const bool same = ys.index[0] == above.index[0];
  const int fresh = first || y == 0 ? 2 : same ? 0 : ys.index[0] == above.index[1] ? 1 : 2;
  return {{{ys.weight[0], ys.weight[1]}, base + Int(ys.index[1]) * p.stride[1], fresh},
          {zs.weight[0], zs.weight[1]},
          base + Int(ys.index[0]) * p.stride[1],
          Int(zs.index[1] - zs.index[0]) * p.stride[2]};
}

template <class T, class Int, bool kStaged>
__global__ void __launch_bounds__(kMostThreads) resize(const T* input, T* output, Plan<T, Int> p) {
  using Real = SumType<T>;
  using Line = Pack<Real, kColumns>;
  const auto [band, tile] = p.tiles.divide(blockIdx.x);
  const int block_rows = p.strips * p.strip_rows, tile_columns = p.groups.value * kColumns;
  const Int first_row = Int{band} * block_rows, first_column = Int{tile} * tile_columns;
  const int rows = min(p.rows - first_row, Int{block_rows});
  const int columns = min(p.columns - first_column, Int{tile_columns});
  output += first_row * p.columns + first_column;

  Row<Real, Int>* const table = shared_memory<Row<Real, Int>>();
  static_assert(sizeof *table % kPackBytes == 0);
  T* const staged = Runs<T>::place(reinterpret_cast<T*>(table + block_rows), output);
#pragma unroll 1
  for (int r = threadIdx.x; r < rows; r += blockDim.x) {
    table[r] = make_row<Real>(p, first_row + r, r % p.strip_rows == 0);
  }

  const auto [strip, group] = p.groups.divide(threadIdx.x);
  const int column = group * kColumns;
  Int left[kColumns], right[kColumns];
  Line left_weight, right_weight;
  for (int j = 0; j < kColumns; ++j) {
    const auto [x, lane] = p.lanes.divide(first_column + min(column + j, columns - 1));
    const auto xs = p.axis[0].template taps<Real>(x);
    left[j] = Int(xs.index[0]) * p.stride[0] + lane * p.channel_stride;
    right[j] = Int(xs.index[1]) * p.stride[0] + lane * p.channel_stride;
    left_weight[j] = xs.weight[0], right_weight[j] = xs.weight[1];
  }
  const auto along_x = [&](Int offset) {
    Line line;
    for (int j = 0; j < kColumns; ++j) {
      line[j] = fma(left_weight[j], widen(fetch(input + (offset + left[j]))),
                    right_weight[j] * widen(fetch(input + (offset + right[j]))));
    }
    return line;
  };
  const auto blend = [](const Blend<Real>& weights, const Line& first, const Line& second) {
    Line line;
    for (int j = 0; j < kColumns; ++j)
      line[j] = fma(weights.first, first[j], weights.second * second[j]);
    return line;
  };
  const auto read_line = [&](const Row<Real, Int>& row, Int offset) {
    const Line line = along_x(offset);
    return p.volume ? blend(row.z, line, along_x(offset + row.next_slice)) : line;
  };
  __syncthreads();

  const int begin = strip * p.strip_rows,
            end = column < columns ? min(begin + p.strip_rows, rows) : 0;
  // The walk waits for each input row in turn, so ask for them all now. Neighbours share sectors.
  constexpr int kSharers = 4;
#pragma unroll 1
  for (int r = begin + 1 + group % kSharers; r < end; r += kSharers) {
    if (table[r].step.fresh) prefetch(input + (table[r].step.bottom + right[0]));
  }

  Line top{}, bottom{};
  T* cells = (kStaged ? staged + begin * p.pitch : output + begin * p.columns) + column;
#pragma unroll 1
  for (const Row<Real, Int>* row = table + begin; row < table + end; ++row) {
    const auto step = load_pack<1>(&row->step)[0];
    if (step.fresh > 0) {
      top = step.fresh == 2 ? read_line(*row, row->top) : bottom;
      bottom = read_line(*row, step.bottom);
    }
    const Pack<T, kColumns> result = narrow<T>(blend(step.y, top, bottom));
    if constexpr (kStaged) {
      for (int j = 0; j < kColumns; ++j) {
        if (j == 0 || column + j < columns) cells[j] = result[j];
      }
    } else {
      emit_pack(cells, result);
    }
    cells += kStaged ? p.pitch : p.columns;
  }
  if (!kStaged) return;
  __syncthreads();
  const bool whole = p.tiles.value == 1;
  p.runs.store(staged, output, whole ? 1 : rows, whole ? rows * columns : columns);
}

template <class T, class Int>
void launch_resize(const Context& context, const Upsample& r) {
  const Image &in = r.input, &out = r.output;
  const int64_t lanes = out.channels_last() ? out.channels : 1;
  const int64_t columns = out.size[0] * lanes, rows = out.elements() / columns;
  constexpr bool kAlwaysStaged = sizeof(Int) == 8;  // too rare for two kernels
  const bool staged =
      columns % kColumns != 0 || !is_aligned(out.data, alignof(Pack<T, kColumns>)) || kAlwaysStaged;

  const int64_t all_groups = divide_up(columns, kColumns);
  const int64_t tiles = divide_up(all_groups, staged ? kThreads : kTileGroups),
                groups = divide_up(all_groups, tiles);
  const int64_t pitch = matching_pitch<T>(std::min(groups * kColumns, columns), columns);
  const int64_t strips = std::max<int64_t>((kThreads + groups / 2) / groups, 1);
  int64_t most_rows = kMostRows;
  if (staged) most_rows = std::min<int64_t>(most_rows, kStagedBytes / (pitch * sizeof(T)));
  // Shorter strips make more blocks, if there would not be two for each multiprocessor.
  const int64_t spread_rows = rows * tiles / (2 * device_of(context).multiprocessors);
  const int64_t strip_rows = std::clamp<int64_t>(std::min(most_rows, spread_rows) / strips, 1,
                                                 r.axis[1].step > 1 ? kStripRows / 2 : kStripRows);

  const int64_t block_rows = strips * strip_rows;
  const int64_t table_bytes = block_rows * sizeof(Row<SumType<T>, Int>);
  const int64_t staged_bytes = staged ? block_rows * pitch * sizeof(T) + kPackBytes : 0;
  const Grid grid{divide_up(rows, block_rows) * tiles,
                  static_cast<int>(round_up(strips * groups, kWarp)), table_bytes + staged_bytes};
  const Plan<T, Int> plan{.axis = {r.axis[0], r.axis[1], r.axis[2]},
                          .batch_stride = Int(in.batch_stride),
                          .channel_stride = Int(in.channel_stride),
                          .stride = {Int(in.stride[0]), Int(in.stride[1]), Int(in.stride[2])},
                          .lanes = lanes,
                          .height = out.size[1],
                          .depth = out.size[2],
                          .planes = out.channels / lanes,
                          .rows = Int(rows),
                          .columns = Int(columns),
                          .tiles = tiles,
                          .groups = groups,
                          .strips = int(strips),
                          .strip_rows = int(strip_rows),
                          .volume = !r.axis[2].copies(),
                          .pitch = int(pitch),
                          .runs = {tiles == 1 ? block_rows * columns : groups * kColumns, columns}};
  launch(context, staged ? resize<T, Int, true> : resize<T, Int, kAlwaysStaged>, grid, in.as<T>(),
         out.as<T>(), plan);
}

}  // namespace

void run(const Context& context, const Upsample& r) {
  with_counter(fit_32_bits(r.input, r.output), [&]<class Int>(Int) {
    with_floating_type(r.input.dtype, [&]<class T>(T) { launch_resize<T, Int>(context, r); });
  });
}

}  // namespace pyops::cuda
