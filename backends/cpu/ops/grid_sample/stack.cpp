#include "cpu/ops/grid_sample/stack.hpp"

#include "cpu/runtime/operators.hpp"
#include "cpu/sampling/sampler.hpp"
#include "runtime/loops.hpp"

namespace pyops::cpu {
namespace {

// With more points, or more values, an image makes up for a tile of its own.
constexpr int64_t kMostPoints = 64, kMostValues = 1024, kFewestImages = 8;
// The planes of a stack's samples need a copy, which costs more than it saves if they are many.
constexpr int64_t kMostPlanes = 8, kShortRun = 6;

bool have_same_layout(const Image& a, const Image& b) {
  return a.batch_stride == b.batch_stride &&
         (a.channels == 1 || a.channel_stride == b.channel_stride) &&
         (a.pixels() == 1 || a.stride[0] == b.stride[0]);
}

}  // namespace

bool Stack::suits(const GridSampler& request) {
  const Image& input = request.input;
  const int64_t points = request.points();
  const bool copies_long_runs =
      !input.channels_last() && input.channels > kMostPlanes && points > kShortRun;
  return request.dims == 2 && !request.grid_plane_stride && input.batch >= kFewestImages &&
         points <= kMostPoints && points * input.channels <= kMostValues && !copies_long_runs;
}

Stack::Stack(const Context& context, const GridSampler& request)
    : context_(context), sampler_(request) {
  const int64_t batch = request.input.batch, values = 2 * request.points();
  sampler_.input = sampling::stacked(request.input);
  sampler_.size[2] = batch;
  if (request.grid_batch_stride == values) return;
  grid_ = Workspace<char>(context, batch * values * size_of(request.grid.dtype));
  sampler_.grid.data = grid_.get();
  Loop axes[] = {{values, 1, 1}, {batch, request.grid_batch_stride, values}};
  run(context, Copy{request.grid, sampler_.grid, make_loops(axes)});
}

Image Stack::output(const Image& output) {
  const bool last = sampler_.input.channels_last();
  packed_ = output;
  packed_.stride[0] = last ? output.channels : 1;
  packed_.stride[1] = packed_.stride[0] * output.size[0];
  packed_.batch_stride = packed_.stride[0] * output.pixels();
  packed_.channel_stride = last ? 1 : output.batch * output.pixels();
  if (!have_same_layout(packed_, output)) {
    samples_ = Workspace<char>(context_, output.elements() * size_of(output.dtype));
    packed_.data = samples_.get();
  }
  return sampling::stacked(packed_);
}

void Stack::deliver(const Image& output) const {
  if (samples_.get()) run(context_, image_copy(packed_, output));
}

Image Stack::upstream(const Image& grad_output) {
  const Image stacked = output(grad_output);
  if (samples_.get()) run(context_, image_copy(grad_output, packed_));
  return stacked;
}

}  // namespace pyops::cpu
