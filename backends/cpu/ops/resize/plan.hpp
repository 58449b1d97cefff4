// What the methods of resizing share: the call as planes of rows, and its division into tiles.
#pragma once

#include <cstddef>
#include <new>

#include "cpu/ops/resize/band.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::resize {

// Bounds a tile's length along z, and the elements that one target of a batch reads along x. It
// keeps a thread's scratch under 8 MB, unless one target reads more rows or slices than this.
inline constexpr int64_t kTileLength = 16384;
// Enough to balance the load. Each task repeats a line of its neighbour and ends on a short batch.
inline constexpr int64_t kTasksPerThread = 16;

// Either pass. Channels-last, a plane is a whole image with `channels` to a pixel.
struct Problem {
  Image source, target;
  Table table[3];
  int64_t channels, planes_per_image, planes;

  Problem(const Image& from, const Image& to, const ResizeAxis (&axis)[3], bool backward)
      : source(from),
        target(to),
        table{{{axis[0], backward}}, {{axis[1], backward}}, {{axis[2], backward}}},
        channels(from.channels_last() ? from.channels : 1),
        planes_per_image(from.channels / channels),
        planes(from.batch * planes_per_image) {}

  // Where a plane of the source begins.
  int64_t offset_of(int64_t plane) const {
    return plane / planes_per_image * source.batch_stride +
           plane % planes_per_image * source.channel_stride;
  }

  int team() const {
    return team_size(target.elements(), (source.elements() + target.elements()) / 4);
  }
};

// One axis, cut into tiles.
struct Tiling {
  Table table;
  int64_t length, count, most_sources;

  Tiling() = default;
  // Tiles have at most `limit` targets, and about as many sources at most.
  Tiling(const Table& whole, int64_t limit) : table(whole) {
    const int64_t targets = table.targets(), longer = std::max(targets, table.sources());
    length = divide_up(targets, divide_up(longer, std::max<int64_t>(limit, 1)));
    count = divide_up(targets, length);
    most_sources = count == 1 ? table.sources() : table.most_sources(length);
  }

  Range tile(int64_t number) const { return piece(number, length, table.targets()); }

  template <class Real>
  Band<Real> band(Carver& carver) const {
    return {table, length, most_sources, carver};
  }
};

// The tables and lines of each thread. A State carves them out as it is made.
template <class State>
class PerThread {
 public:
  template <class Plan>
  PerThread(const Context& context, int team, const Plan& plan) {
    Carver sizer(kCacheLine);
    State(plan, sizer);
    memory_ = Workspace<std::byte>(context, team * (sizeof(State) + sizer.bytes()));
    Carver carver(kCacheLine, memory_.get());
    states_ = carver.take<State>(team);
    for (int thread = 0; thread < team; ++thread) new (states_ + thread) State(plan, carver);
  }

  State& operator[](int thread) const { return states_[thread]; }

 private:
  static_assert(alignof(State) == kCacheLine);

  Workspace<std::byte> memory_;
  State* states_;
};

// The methods besides that of resize.cpp.
void copy_nearest(const Context& context, const Problem& problem);
bool suits_direct(const Problem& problem);
void resize_directly(const Context& context, const Problem& problem);
bool has_short_rows(const Problem& problem);
void resize_short_rows(const Context& context, const Problem& problem);

}  // namespace pyops::cpu::resize
