// DMA splits a tile of vectors into its three components. Backward is one launch for each gradient.
#include "ops/cross.hpp"
#include "xpu/operators.hpp"

namespace pyops::xpu {
namespace {

// Seven buffers of this many floats.
constexpr int64_t kVectors = kTile / 2;

void cross(Card& card, const char* name, const Cross& job) {
  const bool along_outer = job.inner == 1;
  const int64_t rows = along_outer ? 1 : job.outer, length = along_outer ? job.outer : job.inner;
  const auto step = [&](const Vectors& v) { return along_outer ? v.outer_stride : v.inner_stride; };
  const auto x_start = card.global<float>(job.x), y_start = card.global<float>(job.y);
  const auto output_start = card.global<float>(job.output);

  run_kernel(card, name, 9 * rows * length, [&](Core& core) {
    const auto x = core.local<float>(3 * kVectors), y = core.local<float>(3 * kVectors);
    const auto product = core.local<float>(kVectors);
    core.share_tiles(rows, length, kVectors, [&](Piece piece) {
      const auto offset = [&](const Vectors& v, int k) {
        return piece.row * v.outer_stride + piece.first * step(v) + k * v.component_stride;
      };
      for (int k = 0; k < 3; ++k) {
        core.read(x + k * kVectors, x_start + offset(job.x, k), piece.count, step(job.x));
        core.read(y + k * kVectors, y_start + offset(job.y, k), piece.count, step(job.y));
      }
      for (int k = 0; k < 3; ++k) {
        const int64_t a = (k + 1) % 3 * kVectors, b = (k + 2) % 3 * kVectors;
        for (int64_t i = 0; i < piece.count; ++i) {
          product[i] = x[a + i] * y[b + i] - x[b + i] * y[a + i];
        }
        core.write(output_start + offset(job.output, k), product, piece.count, step(job.output));
      }
    });
  });
}

}  // namespace

void run(Card& card, const Cross& request) { cross(card, "cross", request); }

void run(Card& card, const CrossBackward& r) {
  if (r.grad_x) cross(card, "cross_backward", {r.outer, r.inner, r.y, r.grad_output, r.grad_x});
  if (r.grad_y) cross(card, "cross_backward", {r.outer, r.inner, r.grad_output, r.x, r.grad_y});
}

}  // namespace pyops::xpu
