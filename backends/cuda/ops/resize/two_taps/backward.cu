// The gradient of a resize with two taps: no atomics, and the same bits on every run.
//
// It is normally a gather (tiles.cuh). Where every axis shrinks so far that no two outputs share an
// input, most of it is 0: it is cleared, and each output writes its own few inputs.
#include <algorithm>

#include "cuda/ops/resize/passes.hpp"
#include "cuda/ops/resize/two_taps/tiles.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda {
namespace two_taps {
namespace {

struct Spread {
  ResizeAxis axis[3];
  Image upstream, gradient;
  Divisor<int> lanes, size[3], planes_per_image;  // of `upstream`
  int count;
};

// Its primary only clears the gradient.
template <class T>
__global__ void spread(const __grid_constant__ Spread s) {
  using Real = SumType<T>;
  const int index = thread_index();
  if (index >= s.count) return wait_for_primary();
  const auto [pixel, lane] = s.lanes.divide(index);
  const auto [row, x] = s.size[0].divide(pixel);
  const auto [slice, y] = s.size[1].divide(row);
  const auto [plane, z] = s.size[2].divide(slice);
  const auto [image, channel] = s.planes_per_image.divide(plane);
  const auto offset = [&](const Image& of, int x, int y, int z) {
    return image * int(of.batch_stride) + (channel + lane) * int(of.channel_stride) +
           x * int(of.stride[0]) + y * int(of.stride[1]) + z * int(of.stride[2]);
  };
  const Real value = widen(fetch(s.upstream.as<T>() + offset(s.upstream, x, y, z)));

  // Calls body(input, weight). Two taps on one input count as one.
  const auto for_taps = [](const ResizeTaps<Real>& taps, const auto& body) {
    const bool single = taps.index[0] == taps.index[1];
    body(int(taps.index[0]), single ? 1 : taps.weight[0]);
    if (!single) body(int(taps.index[1]), taps.weight[1]);
  };
  const ResizeTaps<Real> xs = s.axis[0].taps<Real>(x), ys = s.axis[1].taps<Real>(y);
  wait_for_primary();
  for_taps(s.axis[2].taps<Real>(z), [&](int k, Real z_weight) {
    for_taps(ys, [&](int j, Real y_weight) {
      for_taps(xs, [&](int i, Real x_weight) {
        s.gradient.as<T>()[offset(s.gradient, i, j, k)] =
            narrow<T>(z_weight * y_weight * x_weight * value);
      });
    });
  });
}

bool can_spread(const ResizeBackward& r) {
  const auto apart = [](const ResizeAxis& a) { return a.copies() || a.output == 1 || a.step >= 2; };
  return std::ranges::all_of(r.axis, apart) && fit_32_bits(r.grad_output, r.grad_input);
}

// With many inputs for each output, spreading adds little to the time of clearing. Tiles are slower
// on images with few rows or columns, and most of all on signals.
bool spreading_pays(const ResizeBackward& r) {
  constexpr int kSparseInputs = 48, kFewRows = 8;
  const int64_t rows = r.grad_input.size[1];
  const bool thin = std::min(rows, r.grad_input.stride[1]) <= kFewRows;
  const int64_t inputs = rows == 1 ? 1 : thin ? kFewRows : kSparseInputs;
  return r.grad_input.pixels() >= inputs * r.grad_output.pixels();
}

// Whether a table would be about as large as the image, or leave a block only one row. A thread
// works out each weight that it uses, so with several axes it pays only for the thinnest images.
bool is_thin(const ResizeBackward& r) {
  const Image& image = r.grad_input;
  const int64_t lines = image.elements() / std::ranges::max(image.size);
  const bool one_axis = std::ranges::count_if(r.axis, &ResizeAxis::copies) == 2;
  return one_axis ? lines <= 4 || image.size[1] == 1 : lines <= 2;
}

void clear_and_spread(const Context& context, const ResizeBackward& r) {
  const Image &from = r.grad_output, &to = r.grad_input;
  run(context, Clear{to.data, std::size_t(to.elements() * size_of(to.dtype))});
  const int64_t lanes = from.channels_last() ? from.channels : 1;
  with_floating_type(from.dtype, [&]<class T>(T) {
    launch_as_dependent(context, spread<T>, cover(from.elements()),
                        {.axis = {r.axis[0], r.axis[1], r.axis[2]},
                         .upstream = from,
                         .gradient = to,
                         .lanes = lanes,
                         .size = {from.size[0], from.size[1], from.size[2]},
                         .planes_per_image = from.channels / lanes,
                         .count = int(from.elements())});
  });
}

void reduce_in_tiles(const Context& context, const ResizeBackward& r, const Tiles& t) {
  with_type<float, Half, BFloat16>(r.grad_output.dtype, [&]<class T>(T) {
    const auto queue = [&](const Array& parts) {
      launch(context, t.packed ? reduce_tiles<T, true> : reduce_tiles<T, false>, t.grid,
             r.grad_output.as<T>(), parts.data, t);
    };
    sum_in_parts<float>(context, r.grad_input, t.splits.value, r.grad_input.elements(), queue);
  });
}

}  // namespace
}  // namespace two_taps

bool resizing::resize_two_taps(const Context& context, const ResizeBackward& r) {
  using namespace two_taps;
  const bool spreads = can_spread(r);
  if (!spreads || !spreading_pays(r)) {
    if (const auto tiles = plan_tiles(context, r)) {
      reduce_in_tiles(context, r, *tiles);
      return true;
    }
  }
  if (spreads) clear_and_spread(context, r);
  return spreads || (is_thin(r) && resize_by_elements(context, r));
}

}  // namespace pyops::cuda
