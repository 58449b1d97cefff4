// grid_sample: the passes of points.hpp, with coordinates from a grid.
#include "ops/tangent.hpp"
#include "xpu/ops/points.hpp"

namespace pyops::xpu {
namespace {

struct Grid : Points {
  Grid(const Card& card, const GridSampler& call, const GridDirection& direction = {})
      : Points(call),
        call(call),
        direction(direction),
        start(card.global<float>(call.grid)),
        velocities(card.global<float>(direction)) {}

  class Reader {
   public:
    Reader(Core& core, const Grid& grid)
        : core_(core),
          grid_(grid),
          tile_(core.local<float>(3 * kPoints)),
          plane_(core.local<float>(grid.call.grid_plane_stride ? kPoints : 0)),
          velocities_(core.local<float>(grid.direction ? 3 * kPoints : 0)) {}

    void load(int64_t image, int64_t first, int64_t count) {
      const GridSampler& call = grid_.call;
      const auto start = grid_.start + image * call.grid_batch_stride;
      first_ = first;
      if (grid_.direction) {
        const int64_t offset = image * grid_.direction.batch_stride + first * call.dims;
        core_.read(velocities_, grid_.velocities + offset, count * call.dims);
      }
      if (!call.grid_plane_stride)
        return core_.read(tile_, start + first * call.dims, count * call.dims);
      for (int a = 0; a < call.dims; ++a) {
        core_.read(plane_, start + a * call.grid_plane_stride + first, count);
        for (int64_t p = 0; p < count; ++p) tile_[p * call.dims + a] = plane_[p];
      }
    }

    void move(Sampler& sampler, int64_t point) const {
      const GridSampler& call = grid_.call;
      float coordinate[3] = {}, velocity[3];
      for (int64_t a = 0, at = (point - first_) * call.dims; a < call.dims; ++a, ++at) {
        coordinate[a] = tile_[at];
        if (grid_.direction) velocity[a] = velocities_[at];
      }
      sampler.locate(coordinate, call.displacement ? pixel_of(point, call.size) : Pixel{},
                     grid_.direction ? velocity : nullptr);
    }

   private:
    Core& core_;
    const Grid& grid_;
    Local<float> tile_, plane_, velocities_;
    int64_t first_ = 0;
  };

  const GridSampler& call;
  GridDirection direction;  // null for points at rest
  Global<float> start, velocities;
};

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

void forward(Card& card, const char* name, const Grid& grid, const GridSample& request) {
  Launch launch(card, name);
  sample(launch, grid, request);
  launch.finish();
}

void backward(Card& card, const char* name, const Grid& grid, const GridSampleBackward& request) {
  clear(card, request.grad_input);
  Launch launch(card, name);
  if (request.grad_grid) grid_gradient(launch, grid, request);
  if (request.grad_input) input_gradient(launch, grid, request);
  launch.finish();
}

}  // namespace

void run(Card& card, const GridSample& request) {
  forward(card, "grid_sample", {card, request}, request);
}

void run(Card& card, const GridSampleBackward& request) {
  backward(card, "grid_sample_backward", {card, request}, request);
}

void run(Card& card, const GridSampleTangent& request) {
  forward(card, "grid_sample_tangent", {card, request, request.direction}, request);
}

void run(Card& card, const GridSampleSecond& request) {
  backward(card, "grid_sample_tangent_backward", {card, request, request.direction}, request);
}

}  // namespace pyops::xpu
