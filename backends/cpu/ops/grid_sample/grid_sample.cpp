// grid_sample: the shared sampling passes, with coordinates from a grid.
#include "cpu/ops/grid_sample/moving_grid.hpp"
#include "cpu/ops/grid_sample/stack.hpp"
#include "cpu/runtime/operators.hpp"
#include "cpu/sampling/grid_source.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/pixels.hpp"

namespace pyops::cpu {
namespace {

using namespace sampling;

Sampler sampler_of(const GridSampler& request, const CoordinateSource& source) {
  const Coords in_pixels = request.displacement ? Coords::displacement : Coords::pixel;
  return {request, source, request.normalized ? Coords::normalized : in_pixels};
}

SlopeSink grid_writer(const GridSampleBackward& request) {
  return [&request](const Tile& tile, const Array& slopes) {
    const int64_t values = request.points() * request.dims, count = tile.count * request.dims;
    const int64_t bytes = request.input.batch * values * size_of(request.grad_grid.dtype);
    const Strip strip = Strip{request.grad_grid, 1, 1, bytes >= kStreamedBytes}.from(
        tile.batch * values + tile.first * request.dims);
    with_type<float, double>(slopes.dtype, [&]<class Real>(Real) {
      write_pixels(Pixels<Real>{slopes.as<Real>(), 1, 1, count}, strip);
    });
  };
}

void sample(const Context& context, const GridSampler& request, const Image& output,
            FillBits bits) {
  const GridSource source(request.grid, request.grid_batch_stride, request.grid_plane_stride);
  const Sampler sampler = sampler_of(request, source);
  if (request.mode == Mode::nearest) {
    copy_nearest(context, sampler, output, bits);
  } else {
    interpolate(context, sampler, output);
  }
}

bool scatters_in_place(const GridSampleBackward& request) {
  const int side = taps_of(request.mode), taps = side * side * (request.dims == 3 ? side : 1);
  return request.grad_input &&
         suits_scatter_in_place(request.grad_output, request.grad_input, taps);
}

// A band must lie in one image, so scatter() takes a stack only if its image is shared.
void differentiate_stack(const Context& context, const GridSampleBackward& request) {
  Stack stack(context, request);
  const GridSource source(stack.sampler().grid, 0);
  const Sampler sampler = sampler_of(stack.sampler(), source);
  const bool shared = request.grad_input && request.grad_input.batch == 1;
  const Image upstream =
      request.grad_grid || shared ? stack.upstream(request.grad_output) : Image{};
  Reaches reaches = shared ? Reaches(context, sampler) : Reaches();
  if (request.grad_grid) find_slopes(context, sampler, upstream, grid_writer(request), reaches);
  if (shared) {
    scatter(context, sampler, upstream, request.grad_input, reaches);
  } else if (request.grad_input) {
    scatter_in_place(context, sampler, request.grad_output, request.grad_input);
  }
}

}  // namespace

void run(const Context& context, const GridSample& request) {
  const FillBits bits{request.fill_bits, request.nan_bits};
  if (!Stack::suits(request)) return sample(context, request, request.output, bits);
  Stack stack(context, request);
  sample(context, stack.sampler(), stack.output(request.output), bits);
  stack.deliver(request.output);
}

void run(const Context& context, const GridSampleBackward& request) {
  const bool in_place = scatters_in_place(request);
  if (Stack::suits(request) && (in_place || !request.grad_input || request.grad_input.batch == 1)) {
    return differentiate_stack(context, request);
  }
  const GridSource source(request.grid, request.grid_batch_stride);
  const Sampler sampler = sampler_of(request, source);
  Reaches reaches = request.grad_input && !in_place ? Reaches(context, sampler) : Reaches();
  if (request.grad_grid) {
    find_slopes(context, sampler, request.grad_output, grid_writer(request), reaches);
  }
  if (in_place) {
    scatter_in_place(context, sampler, request.grad_output, request.grad_input);
  } else if (request.grad_input) {
    scatter(context, sampler, request.grad_output, request.grad_input, reaches);
  }
}

void run(const Context& context, const GridSampleTangent& request) {
  const GridSource at_rest(request.grid, request.grid_batch_stride);
  const MovingGrid source(at_rest, request.dims, request.direction);
  interpolate(context, sampler_of(request, source), request.output);
}

void run(const Context& context, const GridSampleSecond& request) {
  const GridSource at_rest(request.grid, request.grid_batch_stride);
  const MovingGrid source(at_rest, request.dims, request.direction);
  const Sampler sampler = sampler_of(request, source);
  Reaches reaches = request.grad_input ? Reaches(context, sampler) : Reaches();
  if (request.grad_grid) {
    find_slopes(context, sampler, request.grad_output, grid_writer(request), reaches);
  }
  if (request.grad_input) {
    scatter(context, sampler, request.grad_output, request.grad_input, reaches);
  }
}

}  // namespace pyops::cpu
