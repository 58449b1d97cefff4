// A core makes a piece of one target row at a time. The rows that it depends on are summed into
// columns, a segment at a time, and the columns are then summed into the piece. Backward is the
// same gather, so every element has one writer.
#include "ops/resize_table.hpp"
#include "xpu/device/total.hpp"
#include "xpu/operators.hpp"
#include "xpu/ops/planes.hpp"

namespace pyops::xpu {
namespace {

// The weights of one axis. It remembers the totals of the last few outputs, which may be long sums.
class Weights {
 public:
  Weights(Core& core, const ResizeAxis& axis, bool backward)
      : table{axis, backward}, totals_(core.local<Known>(kKnown)) {}

  // Calls body(target, source, weight) for the weights between these that are not 0.
  template <class Body>
  void for_each(Span targets, Span sources, const Body& body) {
    const Span outputs = table.backward ? sources : targets;
    const Span inputs = table.backward ? targets : sources;
    for (int64_t output = outputs.begin; output < outputs.end; ++output) {
      const ResizeRow row = table.row(output);
      const int64_t end = std::min(inputs.end, row.inputs.end);
      for (int64_t input = std::max(inputs.begin, row.inputs.begin); input < end; ++input) {
        const auto weight = static_cast<float>(row.weight(input) / total(output));
        if (weight != 0) table.backward ? body(input, output, weight) : body(output, input, weight);
      }
    }
  }

  // The same for all the sources of one target, as body(source, weight).
  template <class Body>
  void for_sources(int64_t target, const Body& body) {
    const Span one{target, target + 1};
    for_each(one, table.sources_of(one),
             [&](int64_t, int64_t source, float weight) { body(source, weight); });
  }

  const ResizeTable table;

 private:
  struct Known {
    int64_t output = -1;
    double total;
  };
  // More outputs than reach one input of an axis that shrinks.
  static constexpr int kKnown = 8;

  double total(int64_t output) {
    if (!table.is_normalized()) return 1;
    Known& known = totals_[output % kKnown];
    if (known.output != output) known = {output, table.row(output).total()};
    return known.total;
  }

  Local<Known> totals_;
};

class Gatherer {
 public:
  Gatherer(Core& core, const ResizeAxis (&axis)[3], bool backward, const Planes<float>& source)
      : core_(core),
        x_(core, axis[0], backward),
        y_(core, axis[1], backward),
        z_(core, axis[2], backward),
        source_(source) {}

  // `count` targets in a row from `pixel` on. They last until the next call.
  Local<float> gather(int64_t plane, const Pixel& pixel, int64_t count) {
    const Span targets{pixel.at[0], pixel.at[0] + count}, sources = x_.table.sources_of(targets);
    sum_.fill(count, {});
    for_tiles(sources.size(), kTile, [&](int64_t skipped, int64_t width) {
      const int64_t left = sources.begin + skipped;
      sum_rows(plane, pixel, left, width);
      x_.for_each(targets, {left, left + width}, [&](int64_t target, int64_t x, float weight) {
        sum_[target - targets.begin].add(weight * columns_[x - left].value());
      });
    });
    for (int64_t i = 0; i < count; ++i) segment_[i] = sum_[i].value();
    return segment_;
  }

 private:
  void sum_rows(int64_t plane, const Pixel& pixel, int64_t left, int64_t width) {
    columns_.fill(width, {});
    z_.for_sources(pixel.at[2], [&](int64_t z, float z_weight) {
      y_.for_sources(pixel.at[1], [&](int64_t y, float y_weight) {
        core_.read(segment_, source_.plane(plane, {left, y, z}), width, source_.stride[0]);
        for (int64_t i = 0; i < width; ++i) columns_[i].add(z_weight * y_weight * segment_[i]);
      });
    });
  }

  Core& core_;
  Weights x_, y_, z_;
  const Planes<float>& source_;
  Local<float> segment_ = core_.local<float>(kTile);
  Local<Total> columns_ = core_.local<Total>(kTile), sum_ = core_.local<Total>(kTile);
};

void gather(Card& card, const char* name, const Image& from, const Image& to,
            const ResizeAxis (&axis)[3], bool backward) {
  const Planes<float> source(card, from), target(card, to);
  // As many targets as have their sources in about one segment.
  const int64_t tile = std::clamp<int64_t>(kTile * to.size[0] / from.size[0], 1, kTile);
  run_kernel(card, name, 8 * (from.elements() + to.elements()), [&](Core& core) {
    Gatherer gatherer(core, axis, backward, source);
    core.share_tiles(target.rows(), target.size[0], tile, [&](Piece piece) {
      const int64_t plane = target.plane_of(piece);
      const Pixel pixel = target.start_of(piece);
      const auto values = gatherer.gather(plane, pixel, piece.count);
      core.write(target.plane(plane, pixel), values, piece.count, target.stride[0]);
    });
  });
}

template <class T>
void move(Card& card, const Resize& request) {
  const Planes<T> input(card, request.input), output(card, request.output);
  run_kernel(card, "resize", 4 * output.elements(), [&](Core& core) {
    const auto values = core.local<T>(kTile);
    core.share_tiles(output.rows(), output.size[0], kTile, [&](Piece piece) {
      const int64_t plane = output.plane_of(piece);
      const Pixel pixel = output.start_of(piece);
      Pixel nearest;
      for (int a = 1; a < 3; ++a) {
        nearest.at[a] = ResizeRow::nearest_input(request.axis[a], pixel.at[a]);
      }
      for (int64_t i = 0; i < piece.count; ++i) {
        nearest.at[0] = ResizeRow::nearest_input(request.axis[0], piece.first + i);
        core.read(values + i, input.plane(plane, nearest), 1);
      }
      core.write(output.plane(plane, pixel), values, piece.count, output.stride[0]);
    });
  });
}

}  // namespace

void run(Card& card, const Resize& r) {
  if (!r.moves()) return gather(card, "resize", r.input, r.output, r.axis, false);
  with_type<uint8_t, uint16_t, uint32_t, uint64_t>(bits_dtype(r.input.dtype),
                                                   [&]<class T>(T) { move<T>(card, r); });
}

void run(Card& card, const ResizeBackward& r) {
  gather(card, "resize_backward", r.grad_output, r.grad_input, r.axis, true);
}

}  // namespace pyops::xpu
