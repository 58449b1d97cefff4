// Cores share out the points, except in the scatter, where they share out the channels.
#include "xpu/ops/sampler.hpp"

namespace pyops::xpu {
namespace {

struct Grid {
  Grid(const Card& card, const GridSampler& request)
      : request(request),
        start(card.global<float>(request.grid)),
        options{request.dims,
                request.mode,
                {request.axis<float>(0), request.axis<float>(1), request.axis<float>(2)},
                static_cast<float>(request.fill),
                static_cast<float>(request.nan)} {
    expect_float32_reach(request.coordinate);
  }

  int64_t work() const {
    return 16 * request.input.batch * request.input.channels * request.points();
  }

  const GridSampler& request;
  Global<float> start;
  SamplerOptions options;
};

// A core's sampler, moved from one point of the grid to the next.
class Cursor : public Sampler {
 public:
  Cursor(Core& core, const Grid& grid)
      : Sampler(core, grid.options),
        core_(core),
        grid_(grid),
        tile_(core.local<float>(3 * kPoints)) {}

  // Calls body(point) with the sampler at each of at most kPoints points.
  template <class Body>
  void walk(int64_t image, int64_t first, int64_t count, const Body& body) {
    const GridSampler& request = grid_.request;
    const int dims = request.dims;
    core_.read(tile_, grid_.start + image * request.grid_batch_stride + first * dims, count * dims);
    for (int64_t i = 0; i < count; ++i) {
      float coordinate[3] = {};
      for (int a = 0; a < dims; ++a) coordinate[a] = tile_[i * dims + a];
      locate(coordinate, request.displacement ? pixel_of(first + i, request.size) : Pixel{});
      body(first + i);
    }
  }

  // Calls body(run, point) for every run of channels at this core's share of the points.
  template <class Body>
  void walk_share(const Body& body) {
    const Image& input = grid_.request.input;
    core_.share_tiles(input.batch, grid_.request.points(), kPoints, [&](Piece piece) {
      walk(piece.row, piece.first, piece.count, [&](int64_t point) {
        for_tiles(input.channels, kTile, [&](int64_t channel, int64_t channels) {
          body(Run{piece.row, channel, channels}, point);
        });
      });
    });
  }

 private:
  Core& core_;
  const Grid& grid_;
  Local<float> tile_;
};

template <class Bits>
void copy_nearest(Launch& launch, const Grid& grid, const GridSample& request) {
  const Planes<Bits> input(launch.card, request.input), output(launch.card, request.output);
  launch.on_cores(grid.work(), [&](Core& core) {
    Cursor cursor(core, grid);
    const auto values = core.local<Bits>(kTile);
    cursor.walk_share([&](const Run& run, int64_t point) {
      if (const Pixel* pixel = cursor.nearest()) {
        core.read(values, input.at(run.image, run.first, *pixel), run.count, input.channel_stride);
      } else {
        values.fill(run.count, cursor.undefined() ? request.nan_bits : request.fill_bits);
      }
      core.write(output.at(run.image, run.first, {point}), values, run.count,
                 output.channel_stride);
    });
  });
}

void interpolate(Launch& launch, const Grid& grid, const GridSample& request) {
  const Planes<float> input(launch.card, request.input), output(launch.card, request.output);
  launch.on_cores(grid.work(), [&](Core& core) {
    Cursor cursor(core, grid);
    const auto values = core.local<float>(kTile);
    cursor.walk_share([&](const Run& run, int64_t point) {
      cursor.sample(input, run, values);
      core.write(output.at(run.image, run.first, {point}), values, run.count,
                 output.channel_stride);
    });
  });
}

void grid_gradient(Launch& launch, const Grid& grid, const GridSampleBackward& request) {
  const Planes<float> input(launch.card, request.input), upstream(launch.card, request.grad_output);
  const auto grad = launch.card.global<float>(request.grad_grid);
  launch.on_cores(grid.work(), [&](Core& core) {
    Cursor cursor(core, grid);
    const auto values = core.local<float>(kTile);
    Pullback sum;
    cursor.walk_share([&](const Run& run, int64_t point) {
      core.read(values, upstream.at(run.image, run.first, {point}), run.count,
                upstream.channel_stride);
      cursor.pull_back(input, run, values, sum);
      if (run.first + run.count < input.channels) return;
      for (int a = 0; a < request.dims; ++a) values[a] = sum.slope[a];
      core.write(grad + (run.image * request.points() + point) * request.dims, values,
                 request.dims);
      sum = {};
    });
  });
}

void input_gradient(Launch& launch, const Grid& grid, const GridSampleBackward& request) {
  const ScatterTarget target(launch.card, request.grad_input);
  const Planes<float> upstream(launch.card, request.grad_output), &grad = target.sums;
  target.clear_rests(launch);
  const int64_t owned = channels_to_own(launch.card, grad.planes());
  launch.on_cores(grid.work(), [&](Core& core) {
    Cursor cursor(core, grid);
    const auto values = core.local<float>(kTile);
    core.share_tiles(grad.batch, grad.channels, owned, [&](Piece piece) {
      const Run run{piece.row, piece.first, piece.count};
      // A shared image receives from the whole batch.
      for (int64_t image = run.image; image < upstream.batch; image += grad.batch) {
        for_tiles(request.points(), kPoints, [&](int64_t first, int64_t count) {
          cursor.walk(image, first, count, [&](int64_t point) {
            core.read(values, upstream.at(image, run.first, {point}), run.count,
                      upstream.channel_stride);
            cursor.scatter(target, run, values);
          });
        });
      }
    });
  });
}

}  // namespace

void run(Card& card, const GridSample& request) {
  const Grid grid(card, request);
  Launch launch(card, "grid_sample");
  if (request.mode == Mode::nearest) {
    with_type<uint8_t, uint16_t, uint32_t, uint64_t>(
        bits_dtype(request.input.dtype),
        [&]<class Bits>(Bits) { copy_nearest<Bits>(launch, grid, request); });
  } else {
    interpolate(launch, grid, request);
  }
  launch.finish();
}

void run(Card& card, const GridSampleBackward& request) {
  const Grid grid(card, request);
  clear(card, request.grad_input);
  Launch launch(card, "grid_sample_backward");
  if (request.grad_grid) grid_gradient(launch, grid, request);
  if (request.grad_input) input_gradient(launch, grid, request);
  launch.finish();
}

}  // namespace pyops::xpu
