// Chooses between the tiled and the direct kernels, and brings images into the form they need.

#include "cuda/deform_conv/passes.hpp"
#include "cuda/operators.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda::deform {
namespace {

struct Loop {
  int64_t size, source_stride, destination_stride;
};

// Copies over the loops, which are in the destination's order, merging those that can be.
void copy(const Context& context, Array source, Array destination,
          std::initializer_list<Loop> nest) {
  Loops loops{0, {1}, {1}, {1}};
  for (const Loop& loop : nest) {
    if (loop.size == 1) continue;
    const int last = loops.rank - 1;
    if (last >= 0 && loop.source_stride == loops.size[last] * loops.source_stride[last] &&
        loop.destination_stride == loops.size[last] * loops.destination_stride[last]) {
      loops.size[last] *= loop.size;
    } else {
      loops.size[loops.rank] = loop.size;
      loops.source_stride[loops.rank] = loop.source_stride;
      loops.destination_stride[loops.rank++] = loop.destination_stride;
    }
  }
  if (loops.rank == 0) loops.rank = 1;
  run(context, Copy{source, destination, loops});
}

// The input, or a copy of it in `memory`, channels-last with its segments padded by zeros.
TiledLayer tiled_input(const Context& context, const Image& input, const Plan& plan,
                       Workspace<char>& memory) {
  if (is_readable_in_place(input, plan)) {
    return {plan, input.data, input.batch_stride, input.stride[0]};
  }
  const int64_t pixel = plan.padded_channels(), image = pixel * input.pixels();
  const int64_t bytes = input.batch * image * size_of(input.dtype);
  memory = {context, bytes};
  const bool padded = plan.segment != plan.padded_segment;
  if (padded) run(context, Clear{memory.get(), std::size_t(bytes)});
  const Loop channels{padded ? plan.segment : input.channels, input.channel_stride, 1};
  const Loop segments{padded ? plan.segments : 1, plan.segment * input.channel_stride,
                      plan.padded_segment};
  copy(context, input, {memory.get(), input.dtype},
       {channels,
        {input.size[0], input.stride[0], pixel},
        {input.size[1], input.stride[1], pixel * input.size[0]},
        {input.size[2], input.stride[2], pixel * input.size[0] * input.size[1]},
        segments,
        {input.batch, input.batch_stride, image}});
  return {plan, memory.get(), image, pixel};
}

// Rounds sums that are laid out as a tiled input, and puts them in the result's layout.
void store_tiled_sums(const Context& context, float* sums, const Plan& plan, const Image& result) {
  const int64_t pixel = plan.padded_channels();
  const Array source{sums, DType::f32};
  const Loop pixels{result.pixels(), pixel, result.channels_last() ? result.channels : 1};
  const Loop channels{plan.segment, 1, result.channel_stride};
  const Loop segments{plan.segments, plan.padded_segment, plan.segment * result.channel_stride};
  const Loop images{result.batch, pixel * result.pixels(), result.batch_stride};
  if (result.channels_last())
    return copy(context, source, result, {channels, segments, pixels, images});
  copy(context, source, result, {pixels, channels, segments, images});
}

void tiled_backward(const Context& context, const DeformConvBackward& op, const Plan& plan) {
  const bool taps_wanted = op.grad_offset || op.grad_mask;
  Workspace<char> input;
  const TiledLayer layer = taps_wanted || op.grad_weight
                               ? tiled_input(context, op.input, plan, input)
                               : TiledLayer{plan};
  if (op.grad_weight) tiled_weight_gradient(context, op, layer);
  const Image& result = op.grad_input;
  if (!result) {
    if (taps_wanted) tiled_data_gradients(context, op, layer, nullptr);
  } else if (result.dtype == DType::f32 && is_readable_in_place(result, plan)) {
    tiled_data_gradients(context, op, layer, result.as<float>());
  } else {
    const Workspace<float> sums(context, result.batch * result.pixels() * plan.padded_channels());
    tiled_data_gradients(context, op, layer, sums.get());
    store_tiled_sums(context, sums.get(), plan, result);
  }
}

void direct_backward(const Context& context, const DeformConvBackward& op) {
  if (op.grad_weight) direct_weight_gradient(context, op);
  const Image& result = op.grad_input;
  if (result && is_half(result.dtype)) {
    const Workspace<float> sums(context, result.elements());
    direct_data_gradients(context, op, sums.get());
    copy(context, {sums.get(), DType::f32}, result, {{result.elements(), 1, 1}});
  } else if (result || op.grad_offset || op.grad_mask) {
    direct_data_gradients(context, op, result.data);
  }
}

}  // namespace
}  // namespace pyops::cuda::deform

namespace pyops::cuda {

void run(const Context& context, const DeformConv& op) {
  using namespace deform;
  const Plan plan(op);
  if (!suits_tiles(op, plan) || !fits_workspace(op, plan)) return direct_forward(context, op);
  Workspace<char> input;
  tiled_forward(context, op, tiled_input(context, op.input, plan, input));
}

void run(const Context& context, const DeformConvBackward& op) {
  using namespace deform;
  const Plan plan(op);
  if (op.grad_bias) bias_gradient(context, op);
  if (!suits_tiles(op, plan) || !fits_workspace(op, plan)) return direct_backward(context, op);
  tiled_backward(context, op, plan);
}

}  // namespace pyops::cuda
