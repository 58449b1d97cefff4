// The walk that pooling's backward pass and both passes of unpooling share: through a small tensor
// and its indices into a large one.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "xpu/operators.hpp"
#include "xpu/ops/planes.hpp"

namespace pyops::xpu {

// Calls action(T{}, Index{}) with the types of the data and the indices.
template <class Action>
void with_indexed_types(DType data, DType indices, const Action& action) {
  with_type<float, int32_t, int64_t>(data, [&](auto value) {
    with_type<int32_t, int64_t>(indices, [&](auto index) { action(value, index); });
  });
}

// One element of the small tensor.
template <class T>
struct Visit {
  Core& core;
  Local<T> value, spare;  // `spare` has room for two
  int64_t plane, position, index;
};

enum class Flow { from_small, to_small };

struct Walk {
  const char* name;
  Flow flow;
  Image small, indices;
  bool check;
};

// A core owns whole planes and goes through them in order, so the last writer is well defined.
// `visit` returns whether the index was good. Returns the first bad index, if the walk checks.
template <class T, class Index, class Visitor>
std::optional<int64_t> walk_indices(Card& card, const Walk& walk, const Visitor& visit) {
  const Planes<T> small(card, walk.small);
  const Planes<Index> indices(card, walk.indices);
  struct Verdict {
    int64_t bad, index;
  };
  std::vector<Verdict> verdicts(walk.check ? card.model.cores() : 0);
  const Buffer<Verdict> mailbox(card.memory, verdicts.size());
  const auto slots = mailbox.global();

  run_kernel(card, walk.name, 8 * small.elements(), [&](Core& core) {
    const auto values = core.local<T>(kTile), spare = core.local<T>(2);
    const auto targets = core.local<Index>(kTile);
    const auto verdict = core.local<Verdict>(1);
    verdict[0] = {};
    core.share(small.planes(), [&](int64_t plane) {
      for_tiles(small.pixels(), kTile, [&](int64_t first, int64_t count) {
        const auto tile = small.plane(plane, {first});
        core.read(targets, indices.plane(plane, {first}), count, indices.stride[0]);
        walk.flow == Flow::from_small ? core.read(values, tile, count, small.stride[0])
                                      : values.fill(count, 0);
        for (int64_t i = 0; i < count; ++i) {
          const bool good = visit(Visit<T>{core, values + i, spare, plane, first + i, targets[i]});
          if (!good && !verdict[0].bad) verdict[0] = {true, targets[i]};
        }
        if (walk.flow == Flow::to_small) core.write(tile, values, count, small.stride[0]);
      });
    });
    if (walk.check) core.write(slots + core.id, verdict, 1);
  });

  if (!walk.check) return {};
  card.copy_with_host(mailbox.address(), verdicts.data(), verdicts.size() * sizeof(Verdict), false);
  const auto first = std::ranges::find_if(verdicts, &Verdict::bad);
  return first == verdicts.end() ? std::nullopt : std::optional(first->index);
}

}  // namespace pyops::xpu
