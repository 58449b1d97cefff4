// Chooses between the tiled and the direct kernels, and how many images the former take at a time.

#include <algorithm>
#include <optional>

#include "cuda/ops/deform_conv/passes.hpp"
#include "cuda/runtime/operators.hpp"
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
  op.input = op.input.select(first, count);
  skip(op.offset, image_samples(op) * op.dims);
  skip(op.mask, image_samples(op));
  if constexpr (kBackward<Op>) {
    op.grad_output = op.grad_output.select(first, count);
    op.grad_input = op.grad_input.select(first, count);
    skip(op.grad_offset, image_samples(op) * op.dims);
    skip(op.grad_mask, image_samples(op));
  } else {
    op.output = op.output.select(first, count);
  }
  return op;
}

// How the tiled kernels take a call: with merged groups if it is banded, and some images at a time.
template <class Op>
class Batches {
 public:
  Batches(const Context& context, const Op& op) : context_(context), op_(op), band_(band_of(op)) {
    if (band_) op_.groups = merged_groups(op);
    if (!suits_tiles(op_)) return;
    // The images that are left over get a plan of their own, which may need more.
    const int64_t batch = op.input.batch;
    for (images_ = std::min(batch, kMostPoints / op.points()); images_ > 0;) {
      const int64_t rest = batch % images_;
      const bool fits = make_plan(whole_, images_) && (!rest || make_plan(rest_, rest));
      if (fits && !is_worth_halving()) break;
      images_ = images_ > 1 ? divide_up(images_, 2) : 0;
    }
  }

  // False if the layer is one for the direct kernels.
  explicit operator bool() const { return images_ > 0; }

  Op starting_at(int64_t first) const {
    return select_images(op_, first, std::min(images_, op_.input.batch - first));
  }
  const Plan& plan_at(int64_t first) const {
    return op_.input.batch - first < images_ ? *rest_ : *whole_;
  }

 private:
  // Plans for `images` images, and returns whether all the indices of that plan fit 32 bits.
  bool make_plan(std::optional<Plan>& plan, int64_t images) const {
    const Op some = select_images(op_, 0, images);
    return fits_indices(some, plan.emplace(some, band_, device_of(context_)));
  }

  int64_t workspace_bytes(const Plan& plan, int64_t images) const {
    Buffers unused{};
    return lay_out(select_images(op_, 0, images), plan, nullptr, unused);
  }

  // Whether the workspace is more than is spare, and mostly the images' own. What the weights need
  // does not shrink with the batch.
  bool is_worth_halving() const {
    constexpr int64_t kSmallBytes = 64 << 20;  // which are not worth more launches
    const int64_t bytes = workspace_bytes(*whole_, images_), half = divide_up(images_, 2);
    if (images_ == 1 || bytes <= std::max(context_.spare_bytes, kSmallBytes)) return false;
    std::optional<Plan> smaller;
    return make_plan(smaller, half) && workspace_bytes(*smaller, half) <= bytes / 4 * 3;
  }

  const Context& context_;
  Op op_;
  int band_;
  int64_t images_ = 0;
  std::optional<Plan> whole_, rest_;
};

void run_tiled(const Context& context, const DeformConv& op, const Plan& plan,
               const Buffers& buffers, bool) {
  pack(context, op, {}, plan, buffers);
  tiled_forward(context, op, plan, buffers);
}

void run_tiled(const Context& context, const DeformConvBackward& op, const Plan& plan,
               const Buffers& buffers, bool first) {
  pack(context, op, op.grad_output, plan, buffers);
  if (buffers.weights) tiled_data_gradients(context, op, plan, buffers);
  if (op.grad_weight) tiled_weight_gradient(context, op, plan, buffers);
  unpack(context, op, plan, buffers, first);
}

void run_direct(const Context& context, const DeformConv& op) {
  (suits_double_products(op) ? double_forward : direct_forward)(context, op);
}

void run_direct(const Context& context, const DeformConvBackward& op) {
  if (op.grad_weight) {
    (suits_double_products(op) ? double_weight_gradient : direct_weight_gradient)(context, op);
  }
  const Image& result = op.grad_input;
  // A pixel may get any number of terms, and floats that are added one by one lose digits.
  const bool long_float_sums = result.dtype == DType::f32 && !op.deterministic;
  if (result && (is_half(result.dtype) || long_float_sums)) {
    const DType wider = is_half(result.dtype) ? DType::f32 : DType::f64;
    const Workspace<char> sums(context, result.elements() * size_of(wider));
    direct_data_gradients(context, op, {sums.get(), wider});
    run(context, Copy{{sums.get(), wider}, result, {1, {result.elements()}, {1}, {1}}});
  } else if (result || op.grad_offset || op.grad_mask) {
    direct_data_gradients(context, op, result);
  }
}

template <class Op>
void run_pass(const Context& context, const Op& op, const Batches<Op>& batches) {
  if (!batches) return run_direct(context, op);
  for (int64_t first = 0; first < op.input.batch;) {
    const Op some = batches.starting_at(first);
    const Plan& plan = batches.plan_at(first);
    Buffers buffers{};
    const Workspace<char> memory(context, lay_out(some, plan, nullptr, buffers));
    lay_out(some, plan, memory.get(), buffers);
    run_tiled(context, some, plan, buffers, first == 0);
    first += some.input.batch;
  }
}

// A patch may need narrow slabs. Floats are slow to sample from those of a volume, and the offsets'
// gradient then has more parts, which 32 bits may not count. In both cases the gradients
// that take samples get a pass of their own, with wide slabs.
void run_backward(const Context& context, const DeformConvBackward& op) {
  const bool samples = op.grad_offset || op.grad_mask || op.grad_weight;
  if (!samples && !op.grad_input) return;
  const Batches batches(context, op);
  const bool float_volume = op.dims == 3 && op.input.dtype == DType::f32;
  if (samples && op.grad_input && (!batches || (float_volume && batches.plan_at(0).narrowed))) {
    DeformConvBackward sampling = op, spreading = op;
    sampling.grad_input = {};
    spreading.grad_offset = spreading.grad_mask = spreading.grad_weight = {};
    const Batches first(context, sampling), second(context, spreading);
    if (batches || (first && second)) {
      run_pass(context, sampling, first);
      return run_pass(context, spreading, second);
    }
  }
  run_pass(context, op, batches);
}

}  // namespace
}  // namespace pyops::cuda::deform

namespace pyops::cuda {

void run(const Context& context, const DeformConv& op) {
  deform::run_pass(context, op, {context, op});
}

void run(const Context& context, const DeformConvBackward& op) {
  if (op.grad_bias) deform::bias_gradient(context, op);
  deform::run_backward(context, op);
}

}  // namespace pyops::cuda
