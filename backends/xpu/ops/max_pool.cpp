// Forward, a core holds the best values of a tile of one output row, and fetches each tap of all
// their windows with one strided transfer.
#include "ops/max_pool.hpp"
#include "xpu/device/total.hpp"
#include "xpu/ops/indexed.hpp"

namespace pyops::xpu {
namespace {

// Three buffers of this many 8-byte elements.
constexpr int64_t kOutputs = kTile / 2;

// Sums of at most this many terms keep five digits as they are.
constexpr int64_t kShortSum = 256;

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

// Calls body(x, y, z) with each tap of the first of `count` windows in a row, in row-major order,
// if that tap of some of them lies in the input.
template <class Body>
void for_taps(const MaxPool& request, const Pixel& output, int64_t count, const Body& body) {
  const auto& [across, down, deep] = request.window;
  const Range xs = taps_within(across, request.input.size[0], output.at[0], count);
  const Range ys = taps_within(down, request.input.size[1], output.at[1]);
  const Range zs = taps_within(deep, request.input.size[2], output.at[2]);
  for (int64_t z = zs.first; z < zs.last; ++z) {
    for (int64_t y = ys.first; y < ys.last; ++y) {
      for (int64_t x = xs.first; x < xs.last; ++x) {
        body(across.position(output.at[0], x), down.position(output.at[1], y),
             deep.position(output.at[2], z));
      }
    }
  }
}

template <class T>
void pool(Card& card, const MaxPool& request) {
  const Planes<T> input(card, request.input), output(card, request.output);
  const Planes<int64_t> indices(card, request.indices);
  const int64_t step = request.window[0].stride;

  run_kernel(card, "max_pool", 4 * input.elements(), [&](Core& core) {
    const auto values = core.local<T>(kOutputs), best = core.local<T>(kOutputs);
    const auto where = core.local<int64_t>(kOutputs);
    core.share_tiles(output.rows(), output.size[0], kOutputs, [&](Piece piece) {
      const int64_t plane = output.plane_of(piece);
      const Pixel pixel = output.start_of(piece);
      where.fill(piece.count, -1);
      for_taps(request, pixel, piece.count, [&](int64_t x, int64_t y, int64_t z) {
        const auto [from, to] = steps_within(x, step, piece.count, 0, input.size[0]);
        core.read(values, input.plane(plane, {x + from * step, y, z}), to - from,
                  step * input.stride[0]);
        for (int64_t i = from; i < to; ++i) {
          if (where[i] >= 0 && !wins(values[i - from], best[i])) continue;
          best[i] = values[i - from];
          where[i] = (z * input.size[1] + y) * input.size[0] + x + i * step;
        }
      });
      core.write(output.plane(plane, pixel), best, piece.count, output.stride[0]);
      if (indices) core.write(indices.plane(plane, pixel), where, piece.count, indices.stride[0]);
    });
  });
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

// Whether one pixel may lie in more windows than a short sum has terms.
bool has_long_sums(const MaxPoolBackward& request) {
  int64_t terms = 1;
  for (int a = 0; a < 3; ++a) {
    const Window& window = request.window[a];
    terms *= std::min(
        {window.kernel, divide_up(window.span(), window.stride), request.grad_output.size[a]});
  }
  return terms > kShortSum;
}

}  // namespace

void run(Card& card, const MaxPool& request) {
  with_type<float, int32_t, int64_t>(request.input.dtype,
                                     [&]<class T>(T) { pool<T>(card, request); });
}

void run(Card& card, const MaxPoolBackward& r) {
  const Walk walk{"max_pool_backward", Flow::from_small, r.grad_output, r.indices, r.check_indices};
  with_indexed_types(r.grad_output.dtype, r.indices.dtype, [&]<class T, class Index>(T, Index) {
    const Planes<T> grad(card, r.grad_input);
    clear(card, r.grad_input);
    // What the additions of long sums round away, laid out as the gradient is.
    const bool compensated = !std::is_integral_v<T> && has_long_sums(r);
    const Buffer<T> memory(card.memory, compensated ? grad.elements() : 0);
    Image rest_image = r.grad_input;
    rest_image.data = memory.address();
    const Planes<T> rests(card, rest_image);
    clear(card, rest_image);
    const auto add = [&](const Visit<T>& at) {
      if (!in_window(r, at.position, at.index)) return false;
      const auto cell = grad.plane(at.plane, {at.index});
      at.core.read(at.spare, cell, 1);
      if constexpr (std::is_integral_v<T>) {
        __builtin_add_overflow(at.spare[0], at.value[0], &at.spare[0]);
      } else if (compensated) {
        const auto rest = rests.plane(at.plane, {at.index});
        at.core.read(at.spare + 1, rest, 1);
        add_compensated(at.spare[0], at.spare[1], at.value[0]);
        at.core.write(rest, at.spare + 1, 1);
      } else {
        at.spare[0] += at.value[0];
      }
      at.core.write(cell, at.spare, 1);
      return true;
    };
    if (const auto bad = walk_indices<T, Index>(card, walk, add)) fail_outside_window(*bad);
  });
}

}  // namespace pyops::xpu
