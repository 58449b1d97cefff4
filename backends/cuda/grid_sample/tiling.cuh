// Which points and channels a thread takes.
//
// A block takes a compact tile of the output, since in a warp of an image the points of such a
// tile read a compact part of the input. Outputs too small for that are packed, several to a block.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"

namespace pyops::cuda::grid {

// One point of the output.
template <class Index>
struct Spot {
  Index image, at[3], point;  // `point` is its row-major number within the image
};

template <class Index>
class Tiling {
 public:
  // Tiles are `width` points wide if they can be. A block takes up to `most_rounds` in turn.
  Tiling(const GridSampler& call, int threads, int width, int most_rounds = 1) : threads_(threads) {
    const int64_t* size = call.size;
    const int depth = threads >= 16 * width ? 4 : 2;
    int64_t tile[3] = {size[0] < 2 * width ? size[0] : width, 1, std::min<int64_t>(size[2], depth)};
    for (const int a : {1, 2, 0}) {
      tile[a] = std::min(size[a], threads / (tile[(a + 1) % 3] * tile[(a + 2) % 3]));
    }
    const int64_t tile_points = tile[0] * tile[1] * tile[2];
    images = tile_points == call.points() ? threads / tile_points : 1;
    blocks_ = divide_up(call.input.batch, images);
    batch_ = call.input.batch;
    for (int a = 2; a >= 0; --a) {
      size_[a] = size[a], tile_[a] = tile[a], span_[a] = tile[a];
      if (rounds == 1 && tile[a] < size[a]) {
        rounds = std::min<int64_t>(most_rounds, divide_up(size[a], tile[a]));
        step_[a] = tile[a], span_[a] *= rounds;
        point_step = tile[a] * (a > 0 ? size[0] : 1) * (a > 1 ? size[1] : 1);
        if (rounds == 1) step_[a] = 0;
      }
      across_[a] = divide_up(size[a], span_[a]);
      blocks_ *= divide_up(size[a], span_[a]);
    }
  }

  // Blocks are also numbered by their run of `chunk` channels.
  Grid grid(int64_t channels, int64_t chunk) const {
    return {.blocks = blocks_, .threads = threads_, .blocks_y = divide_up(channels, chunk)};
  }

  __device__ __forceinline__ Spot<Index> first() const {
    Spot<Index> spot;
    int block = blockIdx.x, thread = threadIdx.x;
    for (int a = 0; a < 3; ++a) {
      const auto outer = across_[a].divide(block);
      const auto inner = tile_[a].divide(thread);
      spot.at[a] = Index{outer.remainder} * span_[a] + inner.remainder;
      block = outer.quotient, thread = inner.quotient;
    }
    spot.image = thread < images ? Index{block} * images + thread : batch_;
    spot.point = (spot.at[2] * size_[1] + spot.at[1]) * size_[0] + spot.at[0];
    return spot;
  }

  // If blocks take one image each.
  __device__ __forceinline__ int image_of_block() const {
    return across_[2].quotient(across_[1].quotient(across_[0].quotient(blockIdx.x)));
  }

  __device__ __forceinline__ void advance(Spot<Index>& spot) const {
    for (int a = 0; a < 3; ++a) spot.at[a] += step_[a];
    spot.point += point_step;
  }

  __device__ __forceinline__ bool holds(const Spot<Index>& spot) const {
    return (spot.image < batch_) & (spot.at[0] < size_[0]) & (spot.at[1] < size_[1]) &
           (spot.at[2] < size_[2]);
  }

  int images;  // in a block
  int rounds = 1;
  Index point_step = 0;  // from one round to the next

 private:
  Divisor<int> tile_[3], across_[3];
  Index size_[3], batch_;
  int span_[3], step_[3] = {}, threads_;
  int64_t blocks_;
};

// The threads that a card runs at once.
inline int64_t resident_threads(const Context& context) {
  return int64_t{device_of(context).multiprocessors} * 2048;
}

// The channels that a block takes, in whole `unit`s: all, unless there would be under `threads`.
inline int64_t channel_chunk(const GridSampler& call, int64_t threads, int unit) {
  const int64_t chunks = divide_up(threads, call.input.batch * call.points());
  return round_up(divide_up(call.input.channels, std::min<int64_t>(chunks, UINT16_MAX)), unit);
}

// A thread that has few channels takes several points, which share the cost of finding its place.
inline int rounds_for(const Context& context, const GridSampler& call) {
  constexpr int64_t kMostRounds = 4, kEnoughChannels = 12;
  const int64_t waves = call.input.batch * call.points() / resident_threads(context);
  return std::clamp<int64_t>(std::min(waves, kEnoughChannels / call.input.channels), 1, kMostRounds);
}

}  // namespace pyops::cuda::grid
