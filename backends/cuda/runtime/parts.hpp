// Results to which several blocks contribute without atomics: each leaves a part, and the parts are
// summed in a fixed order.
#pragma once

#include <algorithm>

#include "cuda/runtime/device.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {

// Up to this many parts are added in a single pass.
inline constexpr int64_t kFewParts = 64;

// The number of parts that fills the card, if each part takes `blocks` blocks and a whole sum takes
// `steps` steps.
inline int64_t count_parts(const Context& context, int64_t blocks, int64_t steps) {
  constexpr int64_t kBlocksPerMultiprocessor = 16, kFewestSteps = 8;
  const int64_t filling = kBlocksPerMultiprocessor * device_of(context).multiprocessors / blocks;
  return std::clamp<int64_t>(std::min(filling, steps / kFewestSteps), 1, UINT16_MAX);
}

// `arrays` is (parts, count) floats or doubles, and `total` of any floating type.
void add_arrays(const Context&, const Array& arrays, int64_t parts, int64_t count,
                const Array& total);

// queue(Array) writes (parts, count) elements, whose sum becomes `result`. A single part is written
// straight to `result`, unless `queue` reads it back and would lose digits there.
template <class Real, class Queue>
void sum_in_parts(const Context& context, const Array& result, int64_t parts, int64_t count,
                  const Queue& queue, bool reads_back = false) {
  const bool in_place = parts == 1 && (!reads_back || result.dtype == dtype_of<Real>());
  if (!result || in_place) return queue(result);
  const Workspace<Real> memory(context, parts * count);
  const Array partial{memory.get(), dtype_of<Real>()};
  queue(partial);
  add_arrays(context, partial, parts, count, result);
}

}  // namespace pyops::cuda
