// Strided copies, sums and clearing, a tile of the innermost loop at a time.
#include "xpu/device/total.hpp"
#include "xpu/operators.hpp"

namespace pyops::xpu {
namespace {

struct Offsets {
  int64_t source = 0, destination = 0;
};

// Where the loops from `first` on stand after `step` steps.
Offsets offsets_at(const Loops& loops, int first, int64_t step) {
  Offsets offsets;
  for (int a = first; a < loops.rank; step /= loops.size[a++]) {
    offsets.source += step % loops.size[a] * loops.source_stride[a];
    offsets.destination += step % loops.size[a] * loops.destination_stride[a];
  }
  return offsets;
}

template <class T>
void copy(Card& card, const Copy& request) {
  const Loops& loops = request.loops;
  const auto source = card.global<T>(request.source),
             destination = card.global<T>(request.destination);
  const int64_t from = loops.source_stride[0], to = loops.destination_stride[0];
  run_kernel(card, "copy", loops.count(), [&](Core& core) {
    const auto tile = core.local<T>(kTile);
    core.share_tiles(loops.count() / loops.size[0], loops.size[0], kTile, [&](Piece piece) {
      const Offsets at = offsets_at(loops, 1, piece.row);
      core.read(tile, source + at.source + piece.first * from, piece.count, from);
      core.write(destination + at.destination + piece.first * to, tile, piece.count, to);
    });
  });
}

float sum_of(Core& core, Local<float> tile, Global<float> source, const Loops& terms) {
  const int64_t length = terms.size[0], stride = terms.source_stride[0];
  Total total;
  for (int64_t row = 0; row < terms.count() / length; ++row) {
    const auto start = source + offsets_at(terms, 1, row).source;
    for_tiles(length, kTile, [&](int64_t first, int64_t count) {
      core.read(tile, start + first * stride, count, stride);
      for (int64_t i = 0; i < count; ++i) total.add(tile[i]);
    });
  }
  return total.value();
}

}  // namespace

void run(Card& card, const Copy& request) {
  const DType dtype = request.source.dtype;
  if (dtype != request.destination.dtype) {
    raise(kNotImplemented, "the card computes in float32, and does not convert ", dtype, " to ",
          request.destination.dtype);
  }
  if (size_of(dtype) > 8) raise(kNotImplemented, "the card does not move ", dtype);
  with_type<uint8_t, uint16_t, uint32_t, uint64_t>(bits_dtype(dtype),
                                                   [&]<class T>(T) { copy<T>(card, request); });
}

void run(Card& card, const Sum& request) {
  const auto source = card.global<float>(request.source);
  const auto destination = card.global<float>(request.destination);
  run_kernel(card, "sum", request.loops.count() * request.summed.count(), [&](Core& core) {
    const auto tile = core.local<float>(kTile);
    core.share(request.loops.count(), [&](int64_t element) {
      const Offsets at = offsets_at(request.loops, 0, element);
      tile[0] = sum_of(core, tile, source + at.source, request.summed);
      core.write(destination + at.destination, tile, 1);
    });
  });
}

void run(Card& card, const Clear& request) {
  constexpr int64_t kBytes = 4 * kKiB;  // half of the smallest core
  const auto memory = card.memory.global<char>(request.memory);
  run_kernel(card, "zero", request.bytes / sizeof(float), [&](Core& core) {
    const auto zeros = core.local<char>(kBytes);
    core.share_tiles(1, request.bytes, kBytes, [&](Piece piece) {
      zeros.fill(piece.count, 0);
      core.write(memory + piece.first, zeros, piece.count);
    });
  });
}

}  // namespace pyops::xpu
