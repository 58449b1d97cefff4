// Builds the loop nests that Copy and Sum take.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include "ops/copy.hpp"

namespace pyops {

struct Loop {
  int64_t size, source_stride, destination_stride;
};

// Sorts the axes into the destination's memory order, or the source's where the destination stands
// still. Those of length 1 are dropped, and those that continue each other on both sides are
// merged.
inline Loops make_loops(std::span<Loop> axes) {
  std::ranges::sort(axes, {}, [](const Loop& axis) {
    return std::pair(std::abs(axis.destination_stride), std::abs(axis.source_stride));
  });
  Loops loops{0, {1}, {1}, {1}};
  for (const auto [size, from, to] : axes) {
    if (size == 1) continue;
    const int last = loops.rank - 1;
    if (last >= 0 && from == loops.source_stride[last] * loops.size[last] &&
        to == loops.destination_stride[last] * loops.size[last]) {
      loops.size[last] *= size;
    } else {
      loops.size[loops.rank] = size;
      loops.source_stride[loops.rank] = from;
      loops.destination_stride[loops.rank++] = to;
    }
  }
  loops.rank = std::max(loops.rank, 1);
  return loops;
}

// Between images of one shape. A destination that the whole batch shares is written once.
inline Copy image_copy(const Image& from, const Image& to) {
  Loop axes[] = {{to.size[0], from.stride[0], to.stride[0]},
                 {to.size[1], from.stride[1], to.stride[1]},
                 {to.size[2], from.stride[2], to.stride[2]},
                 {to.channels, from.channel_stride, to.channel_stride},
                 {to.batch_stride ? to.batch : 1, from.batch_stride, to.batch_stride}};
  return {from, to, make_loops(axes)};
}

}  // namespace pyops
