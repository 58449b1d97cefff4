// max_unpool as a plain scatter, for any strides, and the order of its writes.
//
// That order matters only if duplicates differ, which those from pooling do not. After the boxes, a
// deterministic call therefore compares the result with its inputs, and orders the writes only if
// that fails.
#pragma once

#include <algorithm>

#include "cuda/follow.cuh"
#include "cuda/planes.cuh"

namespace pyops::cuda {

// What a deterministic call has found so far. Each is a reason for more work.
struct Findings {
  unsigned strays, conflicts;
};

template <class Action>
__device__ __forceinline__ auto with_bits(DType dtype, const Action& action) {
  return dtype == DType::u16   ? action(std::uint16_t{})
         : dtype == DType::u32 ? action(std::uint32_t{})
                               : action(uint64_t{});
}

__device__ __forceinline__ uint64_t read_bits(const Array& array, int64_t offset) {
  return with_bits(array.dtype, [&]<class T>(T) -> uint64_t { return array.as<T>()[offset]; });
}

__device__ __forceinline__ void write_bits(const Array& array, int64_t offset, uint64_t bits) {
  with_bits(array.dtype, [&]<class T>(T) { array.as<T>()[offset] = bits; });
}

// For the last duplicate to win, all inputs bid for their output with their own pixel's number.
enum class Step { write, compare, open_bids, bid, write_winners };

struct Scatter {
  Planes<int64_t> input, indices, output;
  Order<int64_t> order;
  unsigned long long* bids;
  Findings* findings;  // null if the boxes were not used
  IndexCheck::Reporter reporter;
};

static __global__ void scatter(Scatter s, Step step) {
  admit_follower();
  await_leader();
  if (s.findings && !(step == Step::compare ? s.findings->strays : s.findings->conflicts)) return;
  const bool reads = step != Step::open_bids && step != Step::bid;
  bool conflict = false;
#pragma unroll 1
  for (int64_t i = thread_index(); i < s.order.count; i += int64_t{gridDim.x} * blockDim.x) {
    const Position<int64_t> at = s.order.position(i);
    const int64_t index = read_index(s.indices, s.indices.offset(at));
    const uint64_t value = reads ? read_bits(s.input, s.input.offset(at)) : 0;
    if (!s.output.holds(index)) {
      s.reporter.report(index);
      continue;
    }
    const int64_t target = s.output.offset({at.image, at.channel, index});
    if (step == Step::compare) {
      conflict |= read_bits(s.output, target) != value;
    } else if (step == Step::open_bids) {
      s.bids[target] = 0;
    } else if (step == Step::bid) {
      atomicMax(s.bids + target, at.pixel);
    } else if (step == Step::write || s.bids[target] == at.pixel) {
      write_bits(s.output, target, value);
    }
  }
  if (conflict) s.findings->conflicts = 1;
}

// With `findings`, this follows place_strays.
inline void launch_scatter(const Context& context, const MaxUnpool& r, unsigned long long* bids,
                           Findings* findings, const IndexCheck& check) {
  const Scatter s{r.input, r.indices, r.output,        {r.input, r.input.channels_last()},
                  bids,    findings,  check.reporter()};
  // One wave of blocks, which is quick to leave when there is nothing to do.
  const Grid grid = cover(std::min(r.input.elements(), device_of(context).resident_threads));
  if (!r.deterministic) return launch(context, scatter, grid, s, Step::write);
  if (findings) {
    launch_follower(context, scatter, grid, s, Step::compare);
    launch_follower(context, scatter, grid, s, Step::open_bids);
  } else {
    launch(context, scatter, grid, s, Step::open_bids);
  }
  for (const Step step : {Step::bid, Step::write_winners}) {
    launch_follower(context, scatter, grid, s, step);
  }
}

}  // namespace pyops::cuda
