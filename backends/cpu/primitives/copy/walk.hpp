// Stepping through a loop nest.
#pragma once

#include "ops/copy.hpp"

namespace pyops::cpu {

struct Offsets {
  int64_t source = 0, destination = 0;
};

// The offsets of the iteration with that number, counting the axes from `first` outwards.
inline Offsets offsets_of(const Loops& loops, int first, int64_t iteration) {
  Offsets offsets;
  for (int a = first; a < loops.rank && iteration > 0; iteration /= loops.size[a++]) {
    const int64_t position = iteration % loops.size[a];
    offsets.source += position * loops.source_stride[a];
    offsets.destination += position * loops.destination_stride[a];
  }
  return offsets;
}

}  // namespace pyops::cpu
