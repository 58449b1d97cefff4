// Cores share out the rows, except in the scatter, where they share out the heads' channels. A tap
// moves a run of at most kTile channels by DMA, and a row's points come kPoints at a time.
#include "ops/deform_attention.hpp"
#include "ops/attention_point.hpp"
#include "xpu/device/total.hpp"
#include "xpu/ops/sampler.hpp"

namespace pyops::xpu {
namespace {

using Located = AttentionPoint<float>;

struct Arguments {
  Arguments(const Card& card, const Attention& request) : request(request) {
    if (request.value.dtype != DType::f32) {
      raise(kNotImplemented,
            "the card's float32 reaches at most 2^21 pixels on an axis, and fewer ",
            "than 2^24 pixels in all levels, or channels or points in all heads");
    }
    value = card.global<float>(request.value);
    locations = card.global<float>(request.locations);
    weights = card.global<float>(request.weights);
  }

  int64_t image_of(int64_t row) const { return row / (request.queries * request.heads); }

  Global<float> value_at(int64_t row, int64_t pixel) const {
    return value + image_of(row) * request.batch_stride + pixel * request.pixel_stride +
           row % request.heads * request.head_stride;
  }

  int64_t work() const { return 16 * request.rows() * request.points * request.channels; }

  const Attention& request;
  Global<float> value, locations, weights;
};

// A core's way through the points of one row after another.
class Cursor {
 public:
  Cursor(Core& core, const Arguments& arguments)
      : core_(core),
        arguments_(arguments),
        locations_(core.local<float>(2 * kPoints)),
        weights_(core.local<float>(kPoints)) {}

  void move_to(int64_t row) {
    first_ = row * arguments_.request.points;
    if (!arguments_.request.softmax) return;
    Total total;
    largest_ = -INFINITY;
    each_given([&](int64_t, float logit) { largest_ = std::max(largest_, logit); });
    each_given([&](int64_t, float logit) { total.add(std::exp(logit - largest_)); });
    scale_ = 1 / total.value();
  }

  // Calls body(place, weight), where `place` counts the points of all rows.
  template <class Body>
  void each_weight(const Body& body) {
    each_given([&](int64_t place, float given) { body(place, weight_of(given)); });
  }

  // Calls body(place, point, first_pixel, weight), with the first pixel of the point's level.
  template <class Body>
  void each_point(const Body& body) {
    const Attention& request = arguments_.request;
    for (const AttentionLevel& level : std::span(request.levels, request.level_count)) {
      for_tiles(level.points, kPoints, [&](int64_t first, int64_t count) {
        const int64_t place = first_ + level.first_point + first;
        core_.read(locations_, arguments_.locations + 2 * place, 2 * count);
        core_.read(weights_, arguments_.weights + place, count);
        for (int64_t i = 0; i < count; ++i) {
          const Located point(float(level.width), float(level.height), request.discrete,
                              locations_[2 * i], locations_[2 * i + 1]);
          body(place + i, point, level.first_pixel, weight_of(weights_[i]));
        }
      });
    }
  }

 private:
  template <class Body>
  void each_given(const Body& body) {
    for_tiles(arguments_.request.points, kPoints, [&](int64_t first, int64_t count) {
      core_.read(weights_, arguments_.weights + first_ + first, count);
      for (int64_t i = 0; i < count; ++i) body(first_ + first + i, weights_[i]);
    });
  }

  float weight_of(float given) const {
    return arguments_.request.softmax ? std::exp(given - largest_) * scale_ : given;
  }

  Core& core_;
  const Arguments& arguments_;
  Local<float> locations_, weights_;
  int64_t first_ = 0;
  float largest_ = 0, scale_ = 1;
};

void point_gradients(Launch& launch, const Arguments& in, const DeformAttentionBackward& request) {
  const auto upstream = launch.card.global<float>(request.grad_output);
  const auto grad_locations = launch.card.global<float>(request.grad_locations);
  const auto grad_weights = launch.card.global<float>(request.grad_weights);
  launch.on_cores(in.work(), [&](Core& core) {
    Cursor cursor(core, in);
    const auto factors = core.local<float>(kTile), pixels = core.local<float>(kTile);
    const auto results = core.local<float>(3);
    const auto product = [&](int64_t row, int64_t pixel) {
      Total total;
      for_tiles(request.channels, kTile, [&](int64_t first, int64_t count) {
        core.read(factors, upstream + row * request.channels + first, count);
        core.read(pixels, in.value_at(row, pixel) + first, count);
        for (int64_t c = 0; c < count; ++c) total.add(factors[c] * pixels[c]);
      });
      return total.value();
    };

    core.share(request.rows(), [&](int64_t row) {
      Total mean;  // of the normalised weights' gradients
      cursor.move_to(row);
      cursor.each_point([&](int64_t place, const Located& point, int64_t origin, float weight) {
        float products[Located::kTaps] = {};
        for (int tap = 0; tap < Located::kTaps; ++tap) {
          if (point.inside(tap)) products[tap] = product(row, origin + point.pixel(tap));
        }
        const auto grads = point.pull_back(products, weight);
        results[0] = grads.x, results[1] = grads.y, results[2] = grads.weight;
        if (grad_locations) core.write(grad_locations + 2 * place, results, 2);
        if (grad_weights) core.write(grad_weights + place, results + 2, 1);
        mean.add(weight * grads.weight);
      });
      if (!request.softmax || !grad_weights) return;
      cursor.each_weight([&](int64_t place, float weight) {
        core.read(results, grad_weights + place, 1);
        results[0] = weight * (results[0] - mean.value());
        core.write(grad_weights + place, results, 1);
      });
    });
  });
}

// `sums` and `rests` are cleared, and the second receives what the first rounds away.
void value_gradient(Launch& launch, const Arguments& in, const DeformAttentionBackward& request,
                    Global<float> sums, Global<float> rests) {
  const auto upstream = launch.card.global<float>(request.grad_output);
  const int64_t heads = request.heads, channels = request.channels;
  const int64_t owned = channels_to_own(launch.card, request.batch * heads * channels);
  launch.on_cores(in.work(), [&](Core& core) {
    Cursor cursor(core, in);
    const auto factors = core.local<float>(kTile), sum = core.local<float>(kTile),
               rest = core.local<float>(kTile);
    core.share_tiles(request.batch * heads, channels, owned, [&](Piece piece) {
      const int64_t image = piece.row / heads, head = piece.row % heads;
      const auto add = [&](int64_t pixel, float factor) {
        const int64_t at =
            ((image * request.pixels + pixel) * heads + head) * channels + piece.first;
        core.read(sum, sums + at, piece.count), core.read(rest, rests + at, piece.count);
        for (int64_t c = 0; c < piece.count; ++c)
          add_compensated(sum[c], rest[c], factor * factors[c]);
        core.write(sums + at, sum, piece.count), core.write(rests + at, rest, piece.count);
      };
      for (int64_t query = 0; query < request.queries; ++query) {
        const int64_t row = (image * request.queries + query) * heads + head;
        core.read(factors, upstream + row * channels + piece.first, piece.count);
        cursor.move_to(row);
        cursor.each_point([&](int64_t, const Located& point, int64_t origin, float weight) {
          for (int tap = 0; tap < Located::kTaps; ++tap) {
            if (point.counts(tap)) add(origin + point.pixel(tap), point.factor(tap, weight));
          }
        });
      }
    });
  });
}

}  // namespace

void run(Card& card, const DeformAttention& request) {
  const Arguments in(card, request);
  const auto output = card.global<float>(request.output);
  run_kernel(card, "deform_attention", in.work(), [&](Core& core) {
    Cursor cursor(core, in);
    const auto pixels = core.local<float>(kTile), sum = core.local<float>(kTile),
               rest = core.local<float>(kTile);
    core.share_tiles(request.rows(), request.channels, kTile, [&](Piece piece) {
      sum.fill(piece.count, 0), rest.fill(piece.count, 0);
      cursor.move_to(piece.row);
      cursor.each_point([&](int64_t, const Located& point, int64_t origin, float weight) {
        for (int tap = 0; tap < Located::kTaps; ++tap) {
          if (point.counts(tap)) {
            core.read(pixels, in.value_at(piece.row, origin + point.pixel(tap)) + piece.first,
                      piece.count);
          } else {
            pixels.fill(piece.count, 0);
          }
          const float factor = point.factor(tap, weight);
          for (int64_t c = 0; c < piece.count; ++c)
            add_compensated(sum[c], rest[c], factor * pixels[c]);
        }
      });
      core.write(output + piece.row * request.channels + piece.first, sum, piece.count);
    });
  });
}

void run(Card& card, const DeformAttentionBackward& request) {
  const Arguments in(card, request);
  const int64_t count = request.batch * request.pixels * request.heads * request.channels;
  const Buffer<float> rests(card.memory, request.grad_value ? count : 0);
  clear(card, request.grad_value, count);
  clear(card, Array{rests.address()}, count);
  Launch launch(card, "deform_attention_backward");
  if (request.grad_locations || request.grad_weights) point_gradients(launch, in, request);
  if (request.grad_value) {
    value_gradient(launch, in, request, card.global<float>(request.grad_value), rests.global());
  }
  launch.finish();
}

}  // namespace pyops::xpu
