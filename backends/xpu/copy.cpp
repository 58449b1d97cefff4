// Strided copies, sums and clearing, a tile of the innermost loop at a time.
#include "xpu/operators.hpp"
#include "xpu/total.hpp"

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
  Launch(card, "copy")
      .on_cores(loops.count(),
                [&](Core& core) {
                  const auto tile = core.local<T>(kTile);
                  core.share_tiles(
                      loops.count() / loops.size[0], loops.size[0], kTile,
                      [&](int64_t row, int64_t first, int64_t count) {
                        const Offsets at = offsets_at(loops, 1, row);
                        core.read(tile, source + at.source + first * from, count, from);
                        core.write(destination + at.destination + first * to, tile, count, to);
                      });
                })
      .finish();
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
  const Loops& summed = request.summed;
  Launch(card, "sum")
      .on_cores(request.loops.count() * summed.count(),
                [&](Core& core) {
                  const auto tile = core.local<float>(kTile);
                  core.share(request.loops.count(), [&](int64_t element) {
                    const Offsets at = offsets_at(request.loops, 0, element);
                    Total total;
                    for (int64_t row = 0; row < summed.count() / summed.size[0]; ++row) {
                      const auto start = source + at.source + offsets_at(summed, 1, row).source;
                      for_tiles(summed.size[0], kTile, [&](int64_t first, int64_t count) {
                        core.read(tile, start + first * summed.source_stride[0], count,
                                  summed.source_stride[0]);
                        for (int64_t i = 0; i < count; ++i) total.add(tile[i]);
                      });
                    }
                    tile[0] = total.value();
                    core.write(destination + at.destination, tile, 1);
                  });
                })
      .finish();
}

void run(Card& card, const Clear& request) {
  constexpr int64_t kBytes = 4 * kKiB;
  const auto memory = card.memory.global<char>(request.memory);
  Launch(card, "zero")
      .on_cores(request.bytes / sizeof(float),
                [&](Core& core) {
                  const auto zeros = core.local<char>(kBytes);
                  core.share_tiles(1, request.bytes, kBytes,
                                   [&](int64_t, int64_t first, int64_t count) {
                                     zeros.fill(count, 0);
                                     core.write(memory + first, zeros, count);
                                   });
                })
      .finish();
}

}  // namespace pyops::xpu
