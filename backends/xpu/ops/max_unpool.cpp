// Each value makes one transfer of its own, to or from the large plane.
#include "ops/max_unpool.hpp"
#include "xpu/ops/indexed.hpp"

namespace pyops::xpu {
namespace {

void move_values(Card& card, const Walk& walk, const Image& large_image) {
  with_indexed_types(walk.small.dtype, walk.indices.dtype, [&]<class T, class Index>(T, Index) {
    const Planes<T> large(card, large_image);
    const auto bad = walk_indices<T, Index>(card, walk, [&](const Visit<T>& at) {
      if (at.index < 0 || at.index >= large.pixels()) return false;
      const auto cell = large.plane(at.plane, {at.index});
      walk.flow == Flow::from_small ? at.core.write(cell, at.value, 1)
                                    : at.core.read(at.value, cell, 1);
      return true;
    });
    if (bad) fail_outside_plane(*bad, large.pixels());
  });
}

}  // namespace

void run(Card& card, const MaxUnpool& r) {
  clear(card, r.output);
  move_values(card, {"max_unpool", Flow::from_small, r.input, r.indices, r.check_indices},
              r.output);
}

void run(Card& card, const MaxUnpoolBackward& r) {
  const Walk walk{"max_unpool_backward", Flow::to_small, r.grad_input, r.indices, r.check_indices};
  move_values(card, walk, r.grad_output);
}

}  // namespace pyops::xpu
