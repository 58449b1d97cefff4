// Brings a warp's matrices into pixels, and chooses its kernels.
#include "cuda/ops/tangent/passes.hpp"
#include "cuda/ops/warp/passes.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "ops/transform.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {
namespace {

using namespace warp;

// The whole call waits for this kernel. With a known shape, its matrix stays in registers.
template <int kDims, bool kProjective>
__global__ void convert_matrices(Array given, int64_t count,
                                 const __grid_constant__ Geometry<double> geometry,
                                 double* converted) {
  constexpr int kEntries = (kDims + kProjective) * (kDims + 1);
  if (thread_index() >= count) return;
  const int64_t first = thread_index() * kEntries;
  double matrix[kEntries];
  if (given.dtype == DType::f32) {
    for (int e = 0; e < kEntries; ++e) matrix[e] = given.as<float>()[first + e];
  } else {
    for (int e = 0; e < kEntries; ++e) matrix[e] = given.as<double>()[first + e];
  }
  geometry.to_pixels(matrix, kDims, kProjective);
  for (int e = 0; e < kEntries; ++e) converted[first + e] = matrix[e];
}

// Gives a request the form that passes.hpp describes, for as long as the result lasts.
Workspace<double> prepare(const Context& context, Warper& call) {
  const int64_t widest = std::max(call.input.batch, call.input.channels);
  if (widest * call.points() >= kNarrowLimit) call.coordinate = DType::f64;
  if (call.matrix.dtype == DType::f64 && !call.normalized) return {};
  Workspace<double> converted(context, call.matrices * call.entries());
  const auto flat = call.projective ? convert_matrices<2, true> : convert_matrices<2, false>;
  const auto solid = call.projective ? convert_matrices<3, true> : convert_matrices<3, false>;
  launch(context, call.dims == 2 ? flat : solid, cover(call.matrices, kWarp), call.matrix,
         call.matrices, Geometry<double>(call), converted.get());
  call.matrix = {converted.get(), DType::f64};
  return converted;
}

}  // namespace

void run(const Context& context, const Warp& request) {
  Warp call = request;
  const auto matrices = prepare(context, call);
  if (call.frames) return sample_frames(context, call);
  const bool linear = call.mode == Mode::linear && call.coordinate == DType::f32;
  linear ? sample_linearly(context, call) : sample_points(context, call);
}

void run(const Context& context, const WarpBackward& request) {
  WarpBackward call = request;
  const auto matrices = prepare(context, call);
  if (call.grad_matrix) find_matrix_gradient(context, call);
  if (call.grad_input) find_input_gradient(context, call);
}

void run(const Context& context, const WarpTangent& request) {
  WarpTangent call = request;
  const auto matrices = prepare(context, call);
  tangent::find_tangent(context, call);
}

void run(const Context& context, const WarpSecond& request) {
  WarpSecond call = request;
  const auto matrices = prepare(context, call);
  tangent::find_gradients(context, call);
}

}  // namespace pyops::cuda
