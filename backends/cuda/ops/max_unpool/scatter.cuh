// max_unpool as a plain scatter, for any strides, and the order of its writes.
//
// That order matters only if duplicates differ, which those from pooling do not. After the boxes, a
// deterministic call therefore compares the result with its inputs, and orders the writes only if
// that fails.
#pragma once

#include <algorithm>

#include "cuda/primitives/planes.cuh"
#include "cuda/primitives/streaming.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "ops/max_unpool.hpp"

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
  Findings* findings;  // null if the boxes were not used
  IndexCheck::Reporter reporter;
  unsigned long long* bids;  // one for each output
};

static __global__ void scatter(Scatter s, Step step) {
  allow_dependent_launch();
  wait_for_primary();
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
    if (step == Step::write) {
      write_bits(s.output, target, value);
    } else if (step == Step::compare) {
      conflict |= read_bits(s.output, target) != value;
    } else if (step == Step::open_bids) {
      s.bids[target] = 0;
    } else if (step == Step::bid) {
      atomicMax(s.bids + target, at.pixel);
    } else if (s.bids[target] == at.pixel) {
      write_bits(s.output, target, value);
    }
  }
  if (conflict) s.findings->conflicts = 1;
}

inline constexpr int kScatterThreads = 256, kScattered = 4;  // inputs of one thread

// Step::write alone, in 32 bits. Its primary only clears the output, so its loads need not wait.
template <class T>
__global__ void __launch_bounds__(kScatterThreads)
    write_inputs(Planes<int> input, Planes<int> indices, Planes<int> output, Order<int> order,
                 IndexCheck::Reporter reporter) {
  const int first = blockIdx.x * kScattered * kScatterThreads + threadIdx.x;
  int64_t pixels[kScattered];
  T values[kScattered];
  int planes[kScattered];
  for (int k = 0; k < kScattered; ++k) {
    const Position<int> at = order.position(min(first + k * kScatterThreads, order.count - 1));
    pixels[k] = read_index(indices, indices.offset(at));
    values[k] = fetch_once(input.as<T>() + input.offset(at));
    planes[k] = output.offset({at.image, at.channel, 0});
  }
  wait_for_primary();
  for (int k = 0; k < kScattered && first + k * kScatterThreads < order.count; ++k) {
    if (output.holds(pixels[k])) {
      output.as<T>()[planes[k] + int(pixels[k]) * output.pixel_stride] = values[k];
    } else {
      reporter.report(pixels[k]);
    }
  }
}

// With `findings`, this is a dependent of place_strays.
inline void launch_scatter(const Context& context, const MaxUnpool& r, Findings* findings,
                           const IndexCheck& check) {
  Scatter s{r.input,  r.indices,       r.output, {r.input, r.input.channels_last()},
            findings, check.reporter()};
  // One wave of blocks, which is quick to leave when there is nothing to do.
  const Grid grid = cover(std::min(r.input.elements(), device_of(context).resident_threads));
  if (!r.deterministic) return launch(context, scatter, grid, s, Step::write);
  if (findings) launch_as_dependent(context, scatter, grid, s, Step::compare);

  const Workspace<unsigned long long> bids(context, r.output.elements());
  s.bids = bids.get();
  for (const Step step : {Step::open_bids, Step::bid, Step::write_winners}) {
    launch_as_dependent(context, scatter, grid, s, step);
  }
}

}  // namespace pyops::cuda
