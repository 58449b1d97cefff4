// Each value makes one transfer of its own, to or from the large plane.
#include "xpu/indexed.hpp"

namespace pyops::xpu {
namespace {

void move_values(Card& card, const char* name, Flow flow, const Image& small, const Image& indices,
                 const Image& large_image, bool check) {
  with_indexed_types(small.dtype, indices.dtype, [&]<class T, class Index>(T, Index) {
    const Planes<T> large(card, large_image);
    if (flow == Flow::from_small) clear(card, large_image);
    const auto bad =
        walk_indices<T, Index>(card, name, flow, small, indices, check, [&](const Visit<T>& at) {
          if (at.index < 0 || at.index >= large.pixels()) return false;
          const auto cell = large.plane(at.plane, {at.index});
          flow == Flow::from_small ? at.core.write(cell, at.value, 1)
                                   : at.core.read(at.value, cell, 1);
          return true;
        });
    if (bad) fail_outside_plane(*bad, large.pixels());
  });
}

}  // namespace

void run(Card& card, const MaxUnpool& r) {
  move_values(card, "max_unpool", Flow::from_small, r.input, r.indices, r.output, r.check_indices);
}

void run(Card& card, const MaxUnpoolBackward& r) {
  move_values(card, "max_unpool_backward", Flow::to_small, r.grad_input, r.indices, r.grad_output,
              r.check_indices);
}

}  // namespace pyops::xpu
