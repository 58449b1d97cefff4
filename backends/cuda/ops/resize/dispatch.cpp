// Which kernels a resize takes.
#include <algorithm>

#include "cuda/ops/resize/passes.hpp"
#include "cuda/runtime/operators.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {
namespace resizing {
namespace {

// A longer sum along one axis, or along y and z together, leaves too few threads with too much to
// do.
constexpr int64_t kLongSum = 128, kLongSumOfRows = 1024;

// The outermost axis that should be summed on its own, or -1.
int long_axis(const Problem& p) {
  const auto terms = [&](int a) { return p.table[a].most_sources(); };
  if (terms(2) * terms(1) > kLongSumOfRows) return terms(2) >= terms(1) ? 2 : 1;
  for (int a = 2; a >= 0; --a) {
    if (terms(a) > kLongSum) return a;
  }
  return -1;
}

void resize(const Context& context, const Problem& p);

// Sums along one axis into a small image of floats, and resizes that along the others.
void resize_in_steps(const Context& context, const Problem& p, int a) {
  Problem first = p, rest = p;
  for (int other = 0; other < 3; ++other) {
    const int64_t size = other == a ? p.target.size[a] : p.source.size[other];
    (other == a ? rest : first).table[other] = {{size, size}};
    first.target.size[other] = size;
  }
  const auto copies = [](const ResizeTable& table) { return table.axis.copies(); };
  if (std::ranges::all_of(rest.table, copies)) return gather(context, p, a);

  Image& middle = first.target;
  middle.dtype = p.source.dtype == DType::f64 ? DType::f64 : DType::f32;
  middle.stride[0] = p.lanes;
  for (int i = 1; i < 3; ++i) middle.stride[i] = middle.stride[i - 1] * middle.size[i - 1];
  middle.channel_stride = p.lanes > 1 ? 1 : middle.pixels();
  middle.batch_stride = middle.channels * middle.pixels();
  const Workspace<char> memory(context, middle.elements() * size_of(middle.dtype));
  middle.data = memory.get();
  gather(context, first, a);
  rest.source = middle;
  resize(context, rest);
}

void resize(const Context& context, const Problem& p) {
  if (const int a = long_axis(p); a >= 0) return resize_in_steps(context, p, a);
  if (p.table[0].is_sparse() || p.table[1].is_sparse() || !resize_in_tiles(context, p)) {
    gather(context, p, 0);
  }
}

Problem make_problem(const Image& source, const Image& target, const ResizeAxis (&axis)[3],
                     bool backward) {
  return {source,
          target,
          {{axis[0], backward}, {axis[1], backward}, {axis[2], backward}},
          source.channels_last() ? source.channels : 1};
}

bool has_two_taps(const ResizeAxis (&axis)[3], DType dtype) {
  return is_floating(dtype) && std::ranges::all_of(axis, &ResizeAxis::has_two_taps);
}

}  // namespace
}  // namespace resizing

void run(const Context& context, const Resize& r) {
  using namespace resizing;
  const Problem problem = make_problem(r.input, r.output, r.axis, false);
  if (r.moves()) return copy_nearest(context, problem);
  if (has_two_taps(r.axis, r.input.dtype)) return resize_two_taps(context, r);
  resize(context, problem);
}

void run(const Context& context, const ResizeBackward& r) {
  using namespace resizing;
  if (has_two_taps(r.axis, r.grad_input.dtype) && resize_two_taps(context, r)) return;
  resize(context, make_problem(r.grad_output, r.grad_input, r.axis, true));
}

}  // namespace pyops::cuda
