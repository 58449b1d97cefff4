// A core makes a tile of one result row at a time, from segments of the rows that it depends on.
// Backward gathers too, so that every element has one writer.
#include "xpu/operators.hpp"
#include "xpu/planes.hpp"
#include "xpu/total.hpp"

namespace pyops::xpu {
namespace {

// The first output whose tap on `side` reads `input` or beyond.
int64_t first_output(const ResizeAxis& axis, int side, int64_t input) {
  int64_t low = 0, high = axis.output;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    axis.taps<float>(middle).index[side] < input ? low = middle + 1 : high = middle;
  }
  return low;
}

// Calls body(input, weight) for what an output reads. Two taps on one input count as one.
template <class Body>
void for_sources(const ResizeAxis& axis, int64_t output, const Body& body) {
  const auto taps = axis.taps<float>(output);
  if (taps.index[0] == taps.index[1]) return body(taps.index[0], 1.0f);
  for (int side = 0; side < 2; ++side) body(taps.index[side], taps.weight[side]);
}

// Calls body(output, weight) for the outputs that read an input.
template <class Body>
void for_readers(const ResizeAxis& axis, int64_t input, const Body& body) {
  const int64_t last = first_output(axis, 0, input + 1);
  for (int64_t output = first_output(axis, 1, input); output < last; ++output) {
    for_sources(axis, output, [&](int64_t source, float weight) {
      if (source == input) body(output, weight);
    });
  }
}

}  // namespace

void run(Card& card, const Upsample& request) {
  const Planes<float> input(card, request.input), output(card, request.output);
  const ResizeAxis& across = request.axis[0];
  // As many outputs as have their sources in one segment.
  const auto tile = static_cast<int64_t>(std::max((kTile - 3) / std::max(across.step, 1.0), 1.0));

  Launch(card, "upsample")
      .on_cores(8 * output.elements(),
                [&](Core& core) {
                  const auto segment = core.local<float>(kTile), sum = core.local<float>(kTile);
                  core.share_tiles(
                      output.rows(), across.output, tile,
                      [&](int64_t row, int64_t first, int64_t count) {
                        const int64_t plane = output.plane_of_row(row);
                        const Pixel pixel = output.pixel_of_row(row, first);
                        const int64_t left = across.taps<float>(first).index[0];
                        const int64_t right = across.taps<float>(first + count - 1).index[1];
                        sum.fill(count, 0);
                        for_sources(request.axis[2], pixel.at[2], [&](int64_t z, float z_weight) {
                          for_sources(request.axis[1], pixel.at[1], [&](int64_t y, float y_weight) {
                            core.read(segment, input.plane(plane, {left, y, z}), right - left + 1,
                                      input.stride[0]);
                            for (int64_t i = 0; i < count; ++i) {
                              for_sources(across, first + i, [&](int64_t x, float x_weight) {
                                sum[i] += z_weight * y_weight * x_weight * segment[x - left];
                              });
                            }
                          });
                        });
                        core.write(output.plane(plane, pixel), sum, count, output.stride[0]);
                      });
                })
      .finish();
}

void run(Card& card, const UpsampleBackward& request) {
  const Planes<float> upstream(card, request.grad_output), grad(card, request.grad_input);
  const ResizeAxis& across = request.axis[0];

  Launch(card, "upsample_backward")
      .on_cores(
          8 * upstream.elements(),
          [&](Core& core) {
            const auto segment = core.local<float>(kTile);
            const auto columns = core.local<Total>(kTile), sum = core.local<Total>(kTile);
            core.share_tiles(
                grad.rows(), across.input, kTile, [&](int64_t row, int64_t first, int64_t count) {
                  const int64_t plane = grad.plane_of_row(row);
                  const Pixel pixel = grad.pixel_of_row(row, first);
                  const int64_t begin = first_output(across, 1, first);
                  sum.fill(count, {});
                  for_tiles(
                      first_output(across, 0, first + count) - begin, kTile,
                      [&](int64_t skipped, int64_t width) {
                        const int64_t left = begin + skipped;
                        columns.fill(width, {});
                        for_readers(request.axis[2], pixel.at[2], [&](int64_t z, float z_weight) {
                          for_readers(request.axis[1], pixel.at[1], [&](int64_t y, float y_weight) {
                            core.read(segment, upstream.plane(plane, {left, y, z}), width,
                                      upstream.stride[0]);
                            for (int64_t i = 0; i < width; ++i)
                              columns[i].add(z_weight * y_weight * segment[i]);
                          });
                        });
                        for (int64_t i = 0; i < width; ++i) {
                          for_sources(across, left + i, [&](int64_t x, float weight) {
                            if (x >= first && x < first + count)
                              sum[x - first].add(weight * columns[i].value());
                          });
                        }
                      });
                  for (int64_t i = 0; i < count; ++i) segment[i] = sum[i].value();
                  core.write(grad.plane(plane, pixel), segment, count, grad.stride[0]);
                });
          })
      .finish();
}

}  // namespace pyops::xpu
