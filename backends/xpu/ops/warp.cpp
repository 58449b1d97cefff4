// warp: the passes of points.hpp, with coordinates from a matrix. Pairs of floats stand in for the
// doubles of ops/transform.hpp.
#include <utility>

#include "ops/tangent.hpp"
#include "xpu/device/float_pair.hpp"
#include "xpu/device/total.hpp"
#include "xpu/ops/points.hpp"

namespace pyops::xpu {
namespace {

struct Matrices : Points {
  Matrices(const Card& card, const Warper& call, const Array& direction = {})
      : Points(call),
        call(call),
        geometry(call),
        moves(direction),
        start(card.global<float>(call.matrix)),
        directions(card.global<float>(direction)) {}

  class Reader {
   public:
    Reader(Core& core, const Matrices& source)
        : core_(core), source_(source), given_(core.local<float>(kMostEntries)) {}

    void load(int64_t image, int64_t, int64_t) {
      const Warper& call = source_.call;
      const int64_t number = call.matrices > 1 ? image : 0;
      if (std::exchange(loaded_, number) == number) return;
      core_.read(given_, source_.start + number * call.entries(), call.entries());
      for (int e = 0; e < call.entries(); ++e) matrix_[e] = given_[e];
      source_.geometry.to_pixels(matrix_);
      if (!source_.moves) return;
      core_.read(given_, source_.directions + number * call.entries(), call.entries());
      for (int e = 0; e < call.entries(); ++e) direction_[e] = given_[e];
    }

    void move(Sampler& sampler, int64_t point) {
      constexpr float kFar = kFarPosition<float>;
      const Warper& call = source_.call;
      const Pixel own = pixel_of(point, call.size);
      const FloatPair pixel[] = {float(own.at[0]), float(own.at[1]), float(own.at[2])};
      const auto product = [&](int r) {
        return call.dims == 2 ? row_product<2>(matrix_ + 3 * r, pixel)
                              : row_product<3>(matrix_ + 4 * r, pixel);
      };
      const FloatPair divisor = call.projective ? product(call.dims) : 1;
      inverse = divisor.high == 0 ? 0 : 1 / divisor.high;
      float rest[3] = {};
      Pixel whole{};
      for (int a = 0; a < call.dims; ++a) {
        const FloatPair above = product(a);
        const FloatPair at = divisor.high == 0 ? projected(above.high, 0.0f) : above / divisor;
        const float near = clip(at.high, -kFar, kFar);
        whole.at[a] = std::lrint(near), position[a] = at.high;
        rest[a] = !std::isfinite(at.high) ? at.high
                  : near != at.high       ? 0
                                          : (near - whole.at[a]) + at.low;
      }
      if (!source_.moves) return sampler.locate(rest, whole);
      call.dims == 2 ? sampler.locate(rest, whole, motion<2>(own).velocity)
                     : sampler.locate(rest, whole, motion<3>(own).velocity);
    }

    // Of the last point, which is that of the output's pixel `own`.
    template <int kDims>
    Motion<kDims, float> motion(const Pixel& own) const {
      const float pixel[] = {float(own.at[0]), float(own.at[1]), float(own.at[2])};
      float at[kDims];
      std::copy_n(position, kDims, at);
      return {source_.geometry, direction_, pixel, at, inverse};
    }

    float position[3], inverse;  // of the last point, as Geometry::pull_back takes them

   private:
    Core& core_;
    const Matrices& source_;
    Local<float> given_;
    FloatPair matrix_[kMostEntries];
    float direction_[kMostEntries];
    int64_t loaded_ = -1;
  };

  const Warper& call;
  Geometry<float> geometry;
  bool moves;
  Global<float> start, directions;
};

template <int kDims>
void add_point(const Matrices& source, const Matrices::Reader& at, const Pixel& pixel,
               const Pullback& point, Total (&sums)[kMostEntries]) {
  float slopes[kDims], position[kDims], by_row[kDims + 1], more[kDims + 1] = {};
  std::copy_n(point.slope, kDims, slopes), std::copy_n(at.position, kDims, position);
  source.geometry.pull_back(slopes, position, at.inverse, by_row);
  if (source.moves && source.call.projective) {
    std::copy_n(point.resting_slope, kDims, slopes);
    at.motion<kDims>(pixel).pull_back_change(source.geometry, slopes, position, at.inverse, more);
  }
  for (int e = 0; e < source.call.entries(); ++e) {
    const int r = e / (kDims + 1), b = e % (kDims + 1);
    const float factor = b < kDims ? source.geometry.output.coordinate(b, pixel.at[b]) : 1;
    sums[e].add((by_row[r] + more[r]) * factor);
  }
}

// A core owns whole matrices.
void matrix_gradient(Launch& launch, const Matrices& source, const WarpBackward& request) {
  const Planes<float> input(launch.card, request.input), upstream(launch.card, request.grad_output);
  const auto grad = launch.card.global<float>(request.grad_matrix);
  const auto add = request.dims == 2 ? add_point<2> : add_point<3>;
  launch.on_cores(source.work(), [&](Core& core) {
    Cursor cursor(core, source);
    const auto values = core.local<float>(kTile);
    core.share(request.matrices, [&](int64_t matrix) {
      Total sums[kMostEntries];
      for (int64_t image = matrix; image < input.batch; image += request.matrices) {
        cursor.walk_image(image, [&](int64_t point) {
          Pullback sum;
          for_tiles(input.channels, kTile, [&](int64_t first, int64_t count) {
            core.read(values, upstream.at(image, first, {point}), count, upstream.channel_stride);
            cursor.pull_back(input, {image, first, count}, values, sum);
          });
          add(source, cursor.reader, pixel_of(point, request.size), sum, sums);
        });
      }
      for (int e = 0; e < request.entries(); ++e) values[e] = sums[e].value();
      core.write(grad + matrix * request.entries(), values, request.entries());
    });
  });
}

void forward(Card& card, const char* name, const Matrices& source, const Warp& request) {
  Launch launch(card, name);
  sample(launch, source, request);
  launch.finish();
}

void backward(Card& card, const char* name, const Matrices& source, const WarpBackward& request) {
  clear(card, request.grad_input);
  Launch launch(card, name);
  if (request.grad_matrix) matrix_gradient(launch, source, request);
  if (request.grad_input) input_gradient(launch, source, request);
  launch.finish();
}

}  // namespace

void run(Card& card, const Warp& request) { forward(card, "warp", {card, request}, request); }

void run(Card& card, const WarpBackward& request) {
  backward(card, "warp_backward", {card, request}, request);
}

void run(Card& card, const WarpTangent& request) {
  forward(card, "warp_tangent", {card, request, request.direction}, request);
}

void run(Card& card, const WarpSecond& request) {
  backward(card, "warp_tangent_backward", {card, request, request.direction}, request);
}

}  // namespace pyops::xpu
