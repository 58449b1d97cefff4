// A resize with one or two taps an axis, as a list of each output's inputs and weights.
//
// The axes outside the last one that is resized only repeat the same work, and count *units*. An
// *entry* is one output element of a unit, or a whole pixel if that has many channels.
#pragma once

#include "cpu/ops/resize/plan.hpp"
#include "ops/copy.hpp"

namespace pyops::cpu::resize {

// `input` and `output` are meant as in the forward pass, whichever this is.
struct Entries {
  struct Axis {
    int64_t count, pitch;  // its outputs, and the entries from one to the next
    int64_t stride;        // in the input
    const Table* table;    // null if it is copied
  };

  Image input, output;
  int64_t width;  // of an entry, in elements
  int64_t per_unit;
  Loops units;  // from the input to the output
  // The `blended` ones, which have two taps, come first and in their order.
  Axis axes[4];
  int blended = 0, resized = 0, count = 0;
  Axis outermost;
  bool dense_output = true;

  Entries(const Problem& problem, bool by_pixels);
};

// The taps of some consecutive entries. Bit a of a tap's number chooses its side on axis a.
template <class Real>
struct TapList {
  // With three axes, it fits the L1 cache beside the data.
  static constexpr int64_t kLongest = 256;

  alignas(kCacheLine) int64_t offsets[8][kLongest];
  alignas(kCacheLine) Real weights[3][2][kLongest];

  // Entries count on into further units. Offsets count from the start of `band`, which is a range
  // of the outermost axis, and are negative outside it.
  void build(const Entries& entries, Range some, Range band);
};

}  // namespace pyops::cpu::resize
