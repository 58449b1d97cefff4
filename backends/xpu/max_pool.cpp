// Forward, a core holds the best values of a tile of one output row, and fetches each tap of all
// their windows with one strided transfer.
#include "xpu/indexed.hpp"

namespace pyops::xpu {
namespace {

// Three buffers of this many 8-byte elements.
constexpr int64_t kOutputs = kTile / 2;

struct Range {
  int64_t first, last;  // `last` is excluded
};

// The steps i in [0, count) at which start + i * step lies in [low, high).
Range steps_within(int64_t start, int64_t step, int64_t count, int64_t low, int64_t high) {
  const auto reaching = [&](int64_t bound) {
    return std::min(count, divide_up(std::max<int64_t>(bound - start, 0), step));
  };
  return {reaching(low), reaching(high)};
}

// The taps that lie in the input for some of `count` outputs from `first` on.
Range taps_within(const Window& window, int64_t size, int64_t first, int64_t count = 1) {
  return steps_within(window.position(first, 0), window.dilation, window.kernel,
                      -(count - 1) * window.stride, size);
}

template <class T>
void pool(Card& card, const MaxPool& request) {
  const Planes<T> input(card, request.input), output(card, request.output);
  const Planes<int64_t> indices(card, request.indices);
  const Window &across = request.window[0], &down = request.window[1], &deep = request.window[2];

  Launch(card, "max_pool")
      .on_cores(
          4 * input.elements(),
          [&](Core& core) {
            const auto values = core.local<T>(kOutputs), best = core.local<T>(kOutputs);
            const auto where = core.local<int64_t>(kOutputs);
            core.share_tiles(
                output.rows(), output.size[0], kOutputs,
                [&](int64_t row, int64_t first, int64_t count) {
                  const int64_t plane = output.plane_of_row(row);
                  const Pixel pixel = output.pixel_of_row(row, first);
                  const auto compare = [&](int64_t x, int64_t y, int64_t z) {
                    const auto [from, to] = steps_within(x, across.stride, count, 0, input.size[0]);
                    core.read(values, input.plane(plane, {x + from * across.stride, y, z}),
                              to - from, across.stride * input.stride[0]);
                    for (int64_t i = from; i < to; ++i) {
                      if (where[i] >= 0 && !wins(values[i - from], best[i])) continue;
                      best[i] = values[i - from];
                      where[i] = (z * input.size[1] + y) * input.size[0] + x + i * across.stride;
                    }
                  };
                  where.fill(count, -1);
                  const Range zs = taps_within(deep, input.size[2], pixel.at[2]);
                  const Range ys = taps_within(down, input.size[1], pixel.at[1]);
                  const Range xs = taps_within(across, input.size[0], first, count);
                  for (int64_t z = zs.first; z < zs.last; ++z) {
                    for (int64_t y = ys.first; y < ys.last; ++y) {
                      for (int64_t x = xs.first; x < xs.last; ++x) {
                        compare(across.position(first, x), down.position(pixel.at[1], y),
                                deep.position(pixel.at[2], z));
                      }
                    }
                  }
                  core.write(output.plane(plane, pixel), best, count, output.stride[0]);
                  if (indices)
                    core.write(indices.plane(plane, pixel), where, count, indices.stride[0]);
                });
          })
      .finish();
}

bool in_window(const MaxPoolBackward& request, int64_t output, int64_t index) {
  if (index < 0 || index >= request.grad_input.pixels()) return false;
  const Pixel from = pixel_of(output, request.grad_output.size);
  const Pixel to = pixel_of(index, request.grad_input.size);
  for (int a = 0; a < 3; ++a) {
    const Window& window = request.window[a];
    const int64_t distance = to.at[a] - window.position(from.at[a], 0);
    if (distance < 0 || distance >= window.span() || distance % window.dilation != 0) return false;
  }
  return true;
}

}  // namespace

void run(Card& card, const MaxPool& request) {
  with_type<float, int32_t, int64_t>(request.input.dtype,
                                     [&]<class T>(T) { pool<T>(card, request); });
}

void run(Card& card, const MaxPoolBackward& r) {
  with_indexed_types(r.grad_output.dtype, r.indices.dtype, [&]<class T, class Index>(T, Index) {
    const Planes<T> grad(card, r.grad_input);
    clear(card, r.grad_input);
    const auto add = [&](const Visit<T>& at) {
      if (!in_window(r, at.position, at.index)) return false;
      const auto cell = grad.plane(at.plane, {at.index});
      at.core.read(at.spare, cell, 1);
      if constexpr (std::is_integral_v<T>) {
        __builtin_add_overflow(at.spare[0], at.value[0], &at.spare[0]);
      } else {
        at.spare[0] += at.value[0];
      }
      at.core.write(cell, at.spare, 1);
      return true;
    };
    const auto bad = walk_indices<T, Index>(card, "max_pool_backward", Flow::from_small,
                                            r.grad_output, r.indices, r.check_indices, add);
    if (bad) fail_outside_window(*bad);
  });
}

}  // namespace pyops::xpu
