// Which points and channels a thread takes.
//
// A block takes a compact tile of the output, since smooth points of such a tile read a compact
// part of the input. Outputs too small for that are packed, several to a block.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/sampling/kind.cuh"

namespace pyops::cuda::sampling {

// The shape of the samples. `size` is in the order x, y, z.
struct Output {
  int64_t batch, channels, size[3];

  int64_t points() const { return size[0] * size[1] * size[2]; }
};

template <class Real, int kDims>
using Coordinates = std::array<Real, kDims>;

// One point of the output.
template <class Real>
struct Spot {
  IndexOf<Real> image, point;  // `point` is its row-major number within the image
  Real origin[3];              // its x, y and z in the output
  bool live;                   // or else it lies beyond the output
};

template <class Real>
class Tiling {
  using Index = IndexOf<Real>;

 public:
  // Tiles are `width` points wide if they can be. A block takes up to `most_rounds` of them, one
  // after another within an image. If an output fits in one tile and the kernel `changes_images`,
  // each round moves on to other images instead.
  Tiling(const Output& output, int threads, int width, int most_rounds = 1,
         bool changes_images = false)
      : batch_(output.batch), points_(output.points()), threads_(threads) {
    const int64_t* size = output.size;
    const int depth = threads >= 16 * width ? 4 : 2;
    int64_t tile[3] = {size[0] < 2 * width ? size[0] : width, 1, std::min<int64_t>(size[2], depth)};
    for (const int a : {1, 2, 0}) {
      tile[a] = std::min(size[a], threads / (tile[(a + 1) % 3] * tile[(a + 2) % 3]));
    }
    const int64_t tile_points = tile[0] * tile[1] * tile[2];
    images = tile_points == points_ ? threads / tile_points : 1;
    blocks_ = divide_up(batch_, images);

    const int outermost = size[2] > 1 ? 2 : size[1] > 1;
    if (changes_images && tile_points == points_) {
      rounds = std::min<int64_t>(most_rounds, blocks_);
      blocks_ = divide_up(blocks_, rounds), image_step_ = blocks_ * images;
    } else {
      rounds = std::min<int64_t>(most_rounds, divide_up(size[outermost], tile[outermost]));
      point_step_ = tile[outermost] * (points_ / size[outermost]);
      origin_step_[outermost] = tile[outermost];
    }
    for (int a = 0; a < 3; ++a) {
      size_[a] = size[a], tile_[a] = tile[a], span_[a] = tile[a] * (a == outermost ? rounds : 1);
      across_[a] = divide_up(size[a], span_[a]);
      blocks_ *= divide_up(size[a], span_[a]);
    }
  }

  // Blocks are also numbered by their run of `chunk` channels.
  Grid grid(int64_t channels, int64_t chunk) const {
    return {.blocks = blocks_, .threads = threads_, .blocks_y = divide_up(channels, chunk)};
  }

  // If a block takes one image, `image` starts as that one even where there is no point.
  template <int kDims>
  __device__ __forceinline__ Spot<Real> first() const {
    Spot<Real> spot;
    int block = blockIdx.x, thread = threadIdx.x;
    Index at[3] = {};
    spot.live = true;
    for (int a = 0; a < kDims; ++a) {
      const auto outer = across_[a].divide(block);
      const auto inner = tile_[a].divide(thread);
      at[a] = Index{outer.remainder} * span_[a] + inner.remainder;
      block = outer.quotient, thread = inner.quotient;
      spot.live &= at[a] < size_[a];
      spot.origin[a] = Real(at[a]);
    }
    spot.image = Index{block} * images + min(thread, images - 1);
    spot.live &= (thread < images) & (spot.image < batch_);
    spot.point = spot.live ? (at[2] * size_[1] + at[1]) * size_[0] + at[0] : points_;
    return spot;
  }

  template <int kDims>
  __device__ __forceinline__ Spot<Real> after(Spot<Real> spot) const {
    for (int a = 0; a < kDims; ++a) spot.origin[a] += origin_step_[a];
    spot.point = min(spot.point + point_step_, points_);
    spot.image += image_step_;
    spot.live = (spot.point < points_) & (spot.image < batch_);
    return spot;
  }

  // From a thread's point to its next, within an image.
  int64_t point_step() const { return rounds > 1 ? point_step_ : 0; }

  int images, rounds;  // in a block

 private:
  Divisor<int> tile_[3], across_[3];
  Index size_[3], batch_, points_, point_step_ = 0, image_step_ = 0;
  Real origin_step_[3] = {};
  int span_[3], threads_;
  int64_t blocks_;
};

// Finds a point by its number, counted through the whole batch.
template <class Real>
struct Numbering {
  // Spots have an origin only if `placed`, since it takes two more divisions.
  Numbering(const Output& output, bool placed)
      : points(output.points()), width(output.size[0]), height(output.size[1]), placed(placed) {}

  __device__ __forceinline__ Spot<Real> spot(IndexOf<Real> number, bool live) const {
    const auto [image, point] = points.divide(number);
    if (!placed) return {image, point, {}, live};
    const auto [line, x] = width.divide(point);
    const auto [z, y] = height.divide(line);
    return {image, point, {Real(x), Real(y), Real(z)}, live};
  }

  Divisor<IndexOf<Real>> points, width, height;
  bool placed;
};

// The channels that a block takes, in whole `unit`s. They are split only as far as it takes to give
// the launch `threads` threads.
inline int64_t channel_chunk(const Output& output, int64_t threads, int unit) {
  const int64_t chunks = divide_up(threads, output.batch * output.points());
  return round_up(divide_up(output.channels, std::min<int64_t>(chunks, UINT16_MAX)), unit);
}

// A thread that has few taps to read takes several points, which share the cost of finding its
// place.
inline int rounds_for(const Context& context, const Output& output, Mode mode) {
  constexpr int64_t kMostRounds = 4, kEnoughChannels = 12;
  if (taps_of(mode) > 2) return 1;
  const int64_t waves =
      divide_up(output.batch * output.points(), device_of(context).resident_threads);
  return std::clamp<int64_t>(std::min(waves, kEnoughChannels / output.channels), 1, kMostRounds);
}

}  // namespace pyops::cuda::sampling
