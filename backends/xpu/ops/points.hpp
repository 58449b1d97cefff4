// The passes that grid_sample and warp share, over the points of any source.
//
// Cores share out the points, except in the scatter, where they share out the channels. A source
// is a Points with a class Reader, of which each core has one:
//
//   Reader(core, source)
//   load(image, first, count)   fetches what at most kPoints points need
//   move(sampler, point)        locates one of those
#pragma once

#include "xpu/ops/sampler.hpp"

namespace pyops::xpu {

struct Points {
  template <class Request>
  explicit Points(const Request& request)
      : request(request),
        options{request.dims,
                request.mode,
                {request.template axis<float>(0), request.template axis<float>(1),
                 request.template axis<float>(2)},
                static_cast<float>(request.fill),
                static_cast<float>(request.nan)} {
    expect_float32_reach(request.coordinate);
  }

  int64_t work() const {
    return 16 * request.input.batch * request.input.channels * request.points();
  }

  const ImageSampler& request;
  SamplerOptions options;
};

// A core's sampler, moved from one point to the next.
template <class Source>
class Cursor : public Sampler {
 public:
  Cursor(Core& core, const Source& source)
      : Sampler(core, source.options),
        reader(core, source),
        core_(core),
        request_(source.request) {}

  // Calls body(point) with the sampler at each of at most kPoints points.
  template <class Body>
  void walk(int64_t image, int64_t first, int64_t count, const Body& body) {
    reader.load(image, first, count);
    for (int64_t point = first; point < first + count; ++point) {
      reader.move(*this, point);
      body(point);
    }
  }

  // The same at all of an image's points.
  template <class Body>
  void walk_image(int64_t image, const Body& body) {
    for_tiles(request_.points(), kPoints,
              [&](int64_t first, int64_t count) { walk(image, first, count, body); });
  }

  // Calls body(run, point) for every run of channels at this core's share of the points.
  template <class Body>
  void walk_share(const Body& body) {
    const Image& input = request_.input;
    core_.share_tiles(input.batch, request_.points(), kPoints, [&](Piece piece) {
      walk(piece.row, piece.first, piece.count, [&](int64_t point) {
        for_tiles(input.channels, kTile, [&](int64_t channel, int64_t channels) {
          body(Run{piece.row, channel, channels}, point);
        });
      });
    });
  }

  typename Source::Reader reader;

 private:
  Core& core_;
  const ImageSampler& request_;
};

template <class Bits, class Source, class Request>
void copy_nearest(Launch& launch, const Source& source, const Request& request) {
  const Planes<Bits> input(launch.card, request.input), output(launch.card, request.output);
  launch.on_cores(source.work(), [&](Core& core) {
    Cursor cursor(core, source);
    const auto values = core.local<Bits>(kTile);
    cursor.walk_share([&](const Run& run, int64_t point) {
      if (const auto pixel = cursor.nearest()) {
        core.read(values, input.at(run.image, run.first, *pixel), run.count, input.channel_stride);
      } else {
        values.fill(run.count, cursor.undefined() ? request.nan_bits : request.fill_bits);
      }
      core.write(output.at(run.image, run.first, {point}), values, run.count,
                 output.channel_stride);
    });
  });
}

template <class Source, class Request>
void interpolate(Launch& launch, const Source& source, const Request& request) {
  const Planes<float> input(launch.card, request.input), output(launch.card, request.output);
  launch.on_cores(source.work(), [&](Core& core) {
    Cursor cursor(core, source);
    const auto values = core.local<float>(kTile);
    cursor.walk_share([&](const Run& run, int64_t point) {
      cursor.sample(input, run, values);
      core.write(output.at(run.image, run.first, {point}), values, run.count,
                 output.channel_stride);
    });
  });
}

template <class Source, class Request>
void sample(Launch& launch, const Source& source, const Request& request) {
  if (request.mode != Mode::nearest) return interpolate(launch, source, request);
  with_type<uint8_t, uint16_t, uint32_t, uint64_t>(
      bits_dtype(request.input.dtype),
      [&]<class Bits>(Bits) { copy_nearest<Bits>(launch, source, request); });
}

// The gradient must have been cleared.
template <class Source, class Request>
void input_gradient(Launch& launch, const Source& source, const Request& request) {
  const ScatterTarget target(launch.card, request.grad_input);
  const Planes<float> upstream(launch.card, request.grad_output), &grad = target.sums;
  target.clear_rests(launch);
  const int64_t owned = channels_to_own(launch.card, grad.planes());
  launch.on_cores(source.work(), [&](Core& core) {
    Cursor cursor(core, source);
    const auto values = core.local<float>(kTile);
    core.share_tiles(grad.batch, grad.channels, owned, [&](Piece piece) {
      const Run run{piece.row, piece.first, piece.count};
      // A shared image receives from the whole batch.
      for (int64_t image = run.image; image < upstream.batch; image += grad.batch) {
        cursor.walk_image(image, [&](int64_t point) {
          core.read(values, upstream.at(image, run.first, {point}), run.count,
                    upstream.channel_stride);
          cursor.scatter(target, run, values);
        });
      }
    });
  });
}

}  // namespace pyops::xpu
