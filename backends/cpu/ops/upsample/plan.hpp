// How a resize is cut into tiles and tasks, and in which order it takes its axes.
#pragma once

#include "cpu/ops/upsample/band.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::upsample {

// The most elements along a tile's y and z, and that one target may read along x. A thread's
// scratch stays under 8 MB, unless one target reads more rows or slices than this.
inline constexpr int64_t kTileLength = 16384;
// The elements of a line, so that a batch of them, or one alone, stays in the L2 cache.
inline constexpr int64_t kBatchedLineLength = 4096, kLoneLineLength = 65536;
// Enough to balance the load. Each task repeats a line of its neighbour and ends on a short batch.
inline constexpr int64_t kTasksPerThread = 16;
// Backward, a step safely over 1 puts at most two outputs within reach of an input.
inline constexpr double kTwoTermStep = 1.0625;

// One axis, cut into tiles.
struct Tiling {
  Resize resize;
  int64_t length, count, most_sources = 0;

  Tiling() = default;
  // Tiles have at most `limit` targets, and about as many sources at most.
  Tiling(const Resize& whole, int64_t limit) : resize(whole) {
    const int64_t targets = resize.targets(), longer = std::max(targets, resize.sources());
    if (longer <= limit) {
      length = targets, count = 1, most_sources = resize.sources();
      return;
    }
    length = divide_up(targets, divide_up(longer, std::max<int64_t>(limit, 1)));
    count = divide_up(targets, length);
    for (int64_t i = 0; i < count; ++i) {
      most_sources = std::max(most_sources, resize.sources_of(tile(i)).size());
    }
  }

  Range tile(int64_t number) const { return piece(number, length, resize.targets()); }
};

// The call as planes of rows. Channels-last, a plane is a whole image with `channels` to a pixel.
struct Plan {
  Image source, target;
  int64_t planes, planes_per_image, channels;
  Tiling tiling[3];
  bool y_after;    // the x step comes before the sums along y
  bool by_pixels;  // the x step has channels in its lanes
  int team;
  int64_t tasks_per_tile;

  Plan(const Image& from, const Image& to, const ResizeAxis (&axis)[3], bool backward, int lanes)
      : source(from), target(to) {
    channels = source.channels_last() ? source.channels : 1;
    planes_per_image = source.channels_last() ? 1 : source.channels;
    planes = source.batch * planes_per_image;
    team = team_size(target.elements(), (source.elements() + target.elements()) / 4);

    const Resize x{axis[0], backward}, y{axis[1], backward};
    y_after = y.targets() > y.sources() && (!backward || axis[1].step > kTwoTermStep);
    tiling[1] = Tiling(y, kTileLength);
    tiling[2] = Tiling({axis[2], backward}, kTileLength);

    const bool fills_vectors = 4 * channels >= 3 * lanes;
    // Lines must hold all the sources of one target, however many those are.
    const bool too_long_for_batches = 2 * channels * x.sources() / kTileLength > x.targets();
    by_pixels = fills_vectors || too_long_for_batches;
    int64_t limit = (by_pixels ? kLoneLineLength : kBatchedLineLength) / channels;
    // With few rows, the threads share out the columns too.
    const int64_t rows = planes * target.size[2] * target.size[1];
    const int64_t wanted = team == 1 ? 1 : team * kTasksPerThread;
    if (rows < 2 * team && team > 1) {
      limit = std::min(limit, std::max(x.sources(), x.targets()) / divide_up(2 * team, rows));
    }
    tiling[0] = Tiling(x, limit);
    tasks_per_tile = divide_up(wanted, tiles());
  }

  int64_t tiles() const { return tiling[0].count * tiling[1].count * tiling[2].count; }
};

}  // namespace pyops::cpu::upsample
