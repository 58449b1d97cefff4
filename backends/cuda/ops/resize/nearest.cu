// The nearest modes, which copy elements of any type as words.
//
// A thread owns one wide store in each of a few rows. It finds its columns once, and reads them
// again only when the source's row changes. The channels of a pixel move in the widest words that
// fit.
#include <algorithm>

#include "cuda/ops/resize/passes.hpp"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda::resizing {
namespace {

constexpr int kPickedRows = 4;

// Strides and `lanes` count words.
template <class Int>
struct Picks {
  ResizeAxis axis[3];
  Int batch_stride, plane_stride, stride[3];
  Int rows, items;
  Divisor<Int> packs, lanes, height, depth, planes_per_image;
};

template <class T, int kPack, class Int>
__global__ void pick_nearest(const T* source, T* target, const __grid_constant__ Picks<Int> p) {
  const Int item = thread_index();
  if (item >= p.items) return;
  const auto [band, pack] = p.packs.divide(item);
  const auto nearest = [&](int a, Int output) {
    return Int(ResizeRow::nearest_input(p.axis[a], output)) * p.stride[a];
  };
  Int columns[kPack];
  for (int i = 0; i < kPack; ++i) {
    const auto [x, lane] = p.lanes.divide(pack * kPack + i);
    columns[i] = nearest(0, x) + lane;
  }

  Pack<T, kPack> values[kPickedRows];
  Int before = 0;
  bool repeats[kPickedRows];
#pragma unroll
  for (int r = 0; r < kPickedRows; ++r) {
    const auto [slice, y] = p.height.divide(min(band * kPickedRows + r, p.rows - 1));
    const auto [plane, z] = p.depth.divide(slice);
    const auto [image, channel] = p.planes_per_image.divide(plane);
    const Int row =
        image * p.batch_stride + channel * p.plane_stride + nearest(2, z) + nearest(1, y);
    repeats[r] = r > 0 && row == before, before = row;
    if (repeats[r]) continue;
    for (int i = 0; i < kPack; ++i) values[r][i] = fetch(source + (row + columns[i]));
  }
#pragma unroll
  for (int r = 0; r < kPickedRows; ++r) {
    if (r > 0 && repeats[r]) values[r] = values[r - 1];
    const Int row = band * kPickedRows + r;
    if (row < p.rows) emit_pack(target + (row * p.packs.value + pack) * kPack, values[r]);
  }
}

// The widest word that divides a pixel, every stride between pixels, and both addresses.
int word_bytes(const Problem& p) {
  const Image& image = p.source;
  int64_t counts = p.lanes | image.stride[0];
  if (image.batch > 1) counts |= image.batch_stride;
  for (int a = 1; a < 3; ++a) counts |= image.size[a] > 1 ? image.stride[a] : 0;
  const uint64_t bytes = counts * size_of(image.dtype) |
                         reinterpret_cast<std::uintptr_t>(image.data) |
                         reinterpret_cast<std::uintptr_t>(p.target.data) | kPackBytes;
  return 1 << std::countr_zero(bytes);
}

template <class T, int kPack, class Int>
void launch_picks(const Context& context, const Problem& p) {
  const Image &from = p.source, &to = p.target;
  const auto words = [&](int64_t elements) {
    return Int(elements * size_of(from.dtype) / int64_t{sizeof(T)});
  };
  const int64_t packs = to.size[0] * words(p.lanes) / kPack;
  const int64_t rows = p.planes() * to.size[2] * to.size[1],
                items = divide_up(rows, kPickedRows) * packs;
  launch(context, pick_nearest<T, kPack, Int>, cover(items), from.as<T>(), to.as<T>(),
         {.axis = {p.table[0].axis, p.table[1].axis, p.table[2].axis},
          .batch_stride = words(from.batch_stride),
          .plane_stride = words(from.channel_stride),
          .stride = {words(from.stride[0]), words(from.stride[1]), words(from.stride[2])},
          .rows = Int(rows),
          .items = Int(items),
          .packs = packs,
          .lanes = words(p.lanes),
          .height = to.size[1],
          .depth = to.size[2],
          .planes_per_image = p.planes_per_image()});
}

template <int kBytes>
void copy_words(const Context& context, const Problem& p) {
  using T = Word<kBytes>;
  // More loads for a store would cost more in registers than they save.
  constexpr int kPack = std::min(kPackBytes / kBytes, 4);
  const int64_t row_bytes = p.target.size[0] * p.lanes * size_of(p.target.dtype);
  if (!fit_32_bits(p.source, p.target)) {
    launch_picks<T, 1, int64_t>(context, p);
  } else if (row_bytes % (kPack * kBytes) == 0 && is_aligned(p.target.data, kPack * kBytes)) {
    launch_picks<T, kPack, int32_t>(context, p);
  } else {
    launch_picks<T, 1, int32_t>(context, p);
  }
}

}  // namespace

void copy_nearest(const Context& context, const Problem& p) {
  constexpr void (*kBySize[])(const Context&, const Problem&) = {
      copy_words<1>, copy_words<2>, copy_words<4>, copy_words<8>, copy_words<16>};
  kBySize[std::countr_zero(unsigned(word_bytes(p)))](context, p);
}

}  // namespace pyops::cuda::resizing
