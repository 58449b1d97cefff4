// Chooses between the tiled and the direct kernels, and how many images the former take at a time.

#include <algorithm>

#include "cuda/deform_conv/passes.hpp"
#include "cuda/operators.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda::deform {
namespace {

template <class Op>
constexpr bool kBackward = std::is_same_v<Op, DeformConvBackward>;

int64_t image_samples(const DeformLayer& layer) {
  return layer.offset_groups * layer.taps() * layer.points();
}

// The same call for some of its images.
template <class Op>
Op select_images(Op op, int64_t first, int64_t count) {
  const auto skip = [&](Array& array, int64_t stride) {
    if (array) array.data = array.as<char>() + first * stride * size_of(array.dtype);
  };
  const auto select = [&](Image& image) {
    skip(image, image.batch_stride);
    image.batch = count;
  };
  select(op.input);
  skip(op.offset, image_samples(op) * op.dims);
  skip(op.mask, image_samples(op));
  if constexpr (kBackward<Op>) {
    select(op.grad_output);
    select(op.grad_input);
    skip(op.grad_offset, image_samples(op) * op.dims);
    skip(op.grad_mask, image_samples(op));
  } else {
    select(op.output);
  }
  return op;
}

// Twice the call's own arrays in float32, plus most of 64 MB. The weight's gradient does not count,
// because its float sums may be workspace already.
template <class Op>
double allowed_bytes(const Op& op) {
  constexpr double kFixedBytes = 60e6;
  const double batch = op.input.batch, samples = batch * image_samples(op);
  const double weight = double(op.filters) * (op.input.channels / op.groups) * op.taps();
  double elements = op.input.elements() + batch * op.points() * op.filters + weight +
                    samples * (op.dims + bool(op.mask));
  if constexpr (kBackward<Op>) {
    elements += samples * (op.dims * bool(op.grad_offset) + bool(op.grad_mask));
    if (op.grad_input) elements += op.input.elements();
  }
  return 2 * sizeof(float) * elements + kFixedBytes;
}

// 0 if the layer is one for the direct kernels.
template <class Op>
int64_t images_at_a_time(const Device& device, const Op& op) {
  if (!suits_tiles(op)) return 0;
  for (int64_t images = std::min(op.input.batch, kMostPoints / op.points());;
       images = divide_up(images, 2)) {
    const Op some = select_images(op, 0, images);
    const Plan plan(some, device, kBackward<Op>);
    Buffers unused{};
    if (fits_indices(some, plan) && lay_out(some, plan, nullptr, unused) <= allowed_bytes(op)) {
      return images;
    }
    if (images == 1) return 0;
  }
}

void run_tiled(const Context& context, const DeformConv& op, const Plan& plan,
               const Buffers& buffers, bool) {
  pack(context, op, {}, plan, buffers);
  tiled_forward(context, op, plan, buffers);
}

void run_tiled(const Context& context, const DeformConvBackward& op, const Plan& plan,
               const Buffers& buffers, bool first) {
  pack(context, op, op.grad_output, plan, buffers);
  if (buffers.bounds) find_bounds(context, op, plan, buffers);
  if (buffers.weights) tiled_data_gradients(context, op, plan, buffers);
  if (op.grad_weight) tiled_weight_gradient(context, op, plan, buffers);
  unpack(context, op, plan, buffers, first);
}

template <class Op>
bool try_tiles(const Context& context, const Op& op) {
  const Device& device = device_of(context);
  const int64_t images = images_at_a_time(device, op);
  if (images == 0) return false;
  for (int64_t first = 0; first < op.input.batch; first += images) {
    const Op some = select_images(op, first, std::min(images, op.input.batch - first));
    const Plan plan(some, device, kBackward<Op>);
    Buffers buffers{};
    const Workspace<char> memory(context, lay_out(some, plan, nullptr, buffers));
    lay_out(some, plan, memory.get(), buffers);
    run_tiled(context, some, plan, buffers, first == 0);
  }
  return true;
}

void direct_backward(const Context& context, const DeformConvBackward& op) {
  if (op.grad_weight) direct_weight_gradient(context, op);
  const Image& result = op.grad_input;
  if (result && is_half(result.dtype)) {
    const Workspace<float> sums(context, result.elements());
    direct_data_gradients(context, op, sums.get());
    run(context, Copy{{sums.get(), DType::f32}, result, {1, {result.elements()}, {1}, {1}}});
  } else if (result || op.grad_offset || op.grad_mask) {
    direct_data_gradients(context, op, result.data);
  }
}

}  // namespace
}  // namespace pyops::cuda::deform

namespace pyops::cuda {

void run(const Context& context, const DeformConv& op) {
  if (!deform::try_tiles(context, op)) deform::direct_forward(context, op);
}

void run(const Context& context, const DeformConvBackward& op) {
  if (op.grad_bias) deform::bias_gradient(context, op);
  if (!op.grad_input && !op.grad_offset && !op.grad_mask && !op.grad_weight) return;
  if (!deform::try_tiles(context, op)) deform::direct_backward(context, op);
}

}  // namespace pyops::cuda
