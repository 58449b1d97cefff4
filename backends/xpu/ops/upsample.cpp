// A core makes a tile of one result row at a time, from segments of the rows that it depends on.
// Backward gathers too, so that every element has one writer.
#include "xpu/device/total.hpp"
#include "xpu/operators.hpp"
#include "xpu/ops/planes.hpp"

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

// A core's share of the backward pass. The rows that read a piece are summed into columns, a
// segment at a time, and the columns are then summed into the piece.
class Gatherer {
 public:
  Gatherer(Core& core, const ResizeAxis (&axis)[3], const Planes<float>& upstream)
      : core_(core), axis_(axis), upstream_(upstream) {}

  // The gradient of `count` inputs in a row from `pixel` on. It lasts until the next call.
  Local<float> gather(int64_t plane, const Pixel& pixel, int64_t count) {
    const int64_t first = pixel.at[0], begin = first_output(axis_[0], 1, first);
    const int64_t readers = first_output(axis_[0], 0, first + count) - begin;
    sum_.fill(count, {});
    for_tiles(readers, kTile, [&](int64_t skipped, int64_t width) {
      sum_rows(plane, pixel, begin + skipped, width);
      for (int64_t i = 0; i < width; ++i) {
        for_sources(axis_[0], begin + skipped + i, [&](int64_t x, float weight) {
          if (x >= first && x < first + count) sum_[x - first].add(weight * columns_[i].value());
        });
      }
    });
    for (int64_t i = 0; i < count; ++i) segment_[i] = sum_[i].value();
    return segment_;
  }

 private:
  void sum_rows(int64_t plane, const Pixel& pixel, int64_t left, int64_t width) {
    columns_.fill(width, {});
    for_readers(axis_[2], pixel.at[2], [&](int64_t z, float z_weight) {
      for_readers(axis_[1], pixel.at[1], [&](int64_t y, float y_weight) {
        core_.read(segment_, upstream_.plane(plane, {left, y, z}), width, upstream_.stride[0]);
        for (int64_t i = 0; i < width; ++i) columns_[i].add(z_weight * y_weight * segment_[i]);
      });
    });
  }

  Core& core_;
  const ResizeAxis (&axis_)[3];
  const Planes<float>& upstream_;
  Local<float> segment_ = core_.local<float>(kTile);
  Local<Total> columns_ = core_.local<Total>(kTile), sum_ = core_.local<Total>(kTile);
};

}  // namespace

void run(Card& card, const Upsample& request) {
  const Planes<float> input(card, request.input), output(card, request.output);
  const ResizeAxis& across = request.axis[0];
  // As many outputs as have their sources in one segment: n of them read under n * step + 3.
  const auto tile = static_cast<int64_t>(std::max((kTile - 3) / std::max(across.step, 1.0), 1.0));

  run_kernel(card, "upsample", 8 * output.elements(), [&](Core& core) {
    const auto segment = core.local<float>(kTile), sum = core.local<float>(kTile);
    core.share_tiles(output.rows(), across.output, tile, [&](Piece piece) {
      const int64_t plane = output.plane_of(piece);
      const Pixel pixel = output.start_of(piece);
      const int64_t left = across.taps<float>(piece.first).index[0];
      const int64_t right = across.taps<float>(piece.first + piece.count - 1).index[1];
      sum.fill(piece.count, 0);
      for_sources(request.axis[2], pixel.at[2], [&](int64_t z, float z_weight) {
        for_sources(request.axis[1], pixel.at[1], [&](int64_t y, float y_weight) {
          core.read(segment, input.plane(plane, {left, y, z}), right - left + 1, input.stride[0]);
          for (int64_t i = 0; i < piece.count; ++i) {
            for_sources(across, piece.first + i, [&](int64_t x, float x_weight) {
              sum[i] += z_weight * y_weight * x_weight * segment[x - left];
            });
          }
        });
      });
      core.write(output.plane(plane, pixel), sum, piece.count, output.stride[0]);
    });
  });
}

void run(Card& card, const UpsampleBackward& request) {
  const Planes<float> upstream(card, request.grad_output), grad(card, request.grad_input);
  run_kernel(card, "upsample_backward", 8 * upstream.elements(), [&](Core& core) {
    Gatherer gatherer(core, request.axis, upstream);
    core.share_tiles(grad.rows(), grad.size[0], kTile, [&](Piece piece) {
      const int64_t plane = grad.plane_of(piece);
      const Pixel pixel = grad.start_of(piece);
      const auto values = gatherer.gather(plane, pixel, piece.count);
      core.write(grad.plane(plane, pixel), values, piece.count, grad.stride[0]);
    });
  });
}

}  // namespace pyops::xpu
