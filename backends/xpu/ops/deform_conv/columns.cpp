// Cores share out the points, except in the scatter, where they share out the channels.
#include "xpu/ops/deform_conv/columns.hpp"

namespace pyops::xpu {
namespace {

// A tile of points, for one tap of one offset group.
struct Strip {
  int64_t image, group, tap, first, count;
};

struct Layer : DeformLayer {
  Layer(const Card& card, const DeformLayer& layer, const Chunk& chunk)
      : DeformLayer(layer),
        chunk(chunk),
        planes(card, input),
        offsets(card.global<float>(offset)),
        masks(card.global<float>(mask)),
        options{2,
                Mode::linear,
                {make_axis<float>(input.size[0]), make_axis<float>(input.size[1])},
                0,
                NAN} {}

  int64_t group_channels() const { return input.channels / offset_groups; }
  int64_t work() const { return 16 * chunk.images * input.channels * taps() * points(); }

  // Where a strip begins in a mask (one plane a tap) or in the offsets (two: dy, then dx).
  int64_t position(const Strip& strip, int planes_per_tap, int plane = 0) const {
    const int64_t tap = (strip.image * offset_groups + strip.group) * taps() + strip.tap;
    return (tap * planes_per_tap + plane) * points() + strip.first;
  }

  // The run's values lie taps() apart from here.
  Global<float> column(const Strip& strip, int64_t i, const Run& run) const {
    const int64_t point = (strip.image - chunk.first) * points() + strip.first + i;
    return chunk.columns + (point * input.channels + run.first) * taps() + strip.tap;
  }

  Chunk chunk;
  Planes<float> planes;
  Global<float> offsets, masks;
  SamplerOptions options;
};

// A core's sampler, moved from one point of a strip to the next.
class Cursor : public Sampler {
 public:
  Cursor(Core& core, const Layer& layer)
      : Sampler(core, layer.options),
        core_(core),
        layer_(layer),
        dy_(core.local<float>(kPoints)),
        dx_(core.local<float>(kPoints)),
        mask_(core.local<float>(kPoints)) {}

  // Calls body(i, mask) with the sampler at each point.
  template <class Body>
  void walk(const Strip& strip, const Body& body) {
    core_.read(dy_, layer_.offsets + layer_.position(strip, 2, 0), strip.count);
    core_.read(dx_, layer_.offsets + layer_.position(strip, 2, 1), strip.count);
    layer_.masks ? core_.read(mask_, layer_.masks + layer_.position(strip, 1), strip.count)
                 : mask_.fill(strip.count, 1);
    const Window &across = layer_.window[0], &down = layer_.window[1];
    for (int64_t i = 0; i < strip.count; ++i) {
      const Pixel output = pixel_of(strip.first + i, layer_.size);
      locate({dx_[i], dy_[i]}, {across.position(output.at[0], strip.tap % across.kernel),
                                down.position(output.at[1], strip.tap / across.kernel)});
      body(i, mask_[i]);
    }
  }

  // Calls body(strip) for this core's share of the chunk.
  template <class Body>
  void share_strips(const Body& body) {
    core_.share_tiles(layer_.chunk.images, layer_.points(), kPoints, [&](Piece piece) {
      for (int64_t group = 0; group < layer_.offset_groups; ++group) {
        for (int64_t tap = 0; tap < layer_.taps(); ++tap) {
          body(Strip{layer_.chunk.first + piece.row, group, tap, piece.first, piece.count});
        }
      }
    });
  }

  // Calls body(run) for the channels of the strip's offset group.
  template <class Body>
  void for_runs(const Strip& strip, const Body& body) {
    for_tiles(layer_.group_channels(), kTile, [&](int64_t first, int64_t count) {
      body(Run{strip.image, strip.group * layer_.group_channels() + first, count});
    });
  }

 private:
  Core& core_;
  const Layer& layer_;
  Local<float> dy_, dx_, mask_;
};

}  // namespace

void sample_columns(Launch& launch, const DeformLayer& request, const Chunk& chunk) {
  const Layer layer(launch.card, request, chunk);
  launch.on_cores(layer.work(), [&](Core& core) {
    Cursor cursor(core, layer);
    const auto values = core.local<float>(kTile);
    cursor.share_strips([&](const Strip& strip) {
      cursor.walk(strip, [&](int64_t i, float mask) {
        cursor.for_runs(strip, [&](const Run& run) {
          cursor.sample(layer.planes, run, values);
          for (int64_t c = 0; c < run.count; ++c) values[c] *= mask;
          core.write(layer.column(strip, i, run), values, run.count, layer.taps());
        });
      });
    });
  });
}

void offset_and_mask_gradients(Launch& launch, const DeformConvBackward& request,
                               const Chunk& chunk) {
  const Layer layer(launch.card, request, chunk);
  const auto grad_offset = launch.card.global<float>(request.grad_offset);
  const auto grad_mask = launch.card.global<float>(request.grad_mask);
  launch.on_cores(layer.work(), [&](Core& core) {
    Cursor cursor(core, layer);
    const auto upstream = core.local<float>(kTile), by_mask = core.local<float>(kPoints);
    const auto by_dy = core.local<float>(kPoints), by_dx = core.local<float>(kPoints);
    cursor.share_strips([&](const Strip& strip) {
      cursor.walk(strip, [&](int64_t i, float mask) {
        Pullback sum;
        cursor.for_runs(strip, [&](const Run& run) {
          core.read(upstream, layer.column(strip, i, run), run.count, layer.taps());
          cursor.pull_back(layer.planes, run, upstream, sum);
        });
        by_mask[i] = sum.value, by_dx[i] = mask * sum.slope[0], by_dy[i] = mask * sum.slope[1];
      });
      if (grad_mask) core.write(grad_mask + layer.position(strip, 1), by_mask, strip.count);
      if (!grad_offset) return;
      core.write(grad_offset + layer.position(strip, 2, 0), by_dy, strip.count);
      core.write(grad_offset + layer.position(strip, 2, 1), by_dx, strip.count);
    });
  });
}

void input_gradient(Launch& launch, const DeformLayer& request, const Chunk& chunk,
                    const ScatterTarget& grad) {
  const Layer layer(launch.card, request, chunk);
  if (chunk.first == 0) grad.clear_rests(launch);
  const int64_t groups = layer.offset_groups, channels = layer.group_channels();
  const int64_t owned = channels_to_own(launch.card, chunk.images * grad.sums.channels);
  launch.on_cores(layer.work(), [&](Core& core) {
    Cursor cursor(core, layer);
    const auto upstream = core.local<float>(kTile);
    const auto scatter = [&](const Strip& strip, const Run& run) {
      cursor.walk(strip, [&](int64_t i, float mask) {
        core.read(upstream, layer.column(strip, i, run), run.count, layer.taps());
        for (int64_t c = 0; c < run.count; ++c) upstream[c] *= mask;
        cursor.scatter(grad, run, upstream);
      });
    };
    core.share_tiles(chunk.images * groups, channels, owned, [&](Piece piece) {
      const int64_t image = chunk.first + piece.row / groups, group = piece.row % groups;
      const Run run{image, group * channels + piece.first, piece.count};
      for_tiles(layer.points(), kPoints, [&](int64_t first, int64_t points) {
        for (int64_t tap = 0; tap < layer.taps(); ++tap) {
          scatter({image, group, tap, first, points}, run);
        }
      });
    });
  });
}

}  // namespace pyops::xpu
