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

__global__ void convert_matrices(Array given, int64_t count, int entries,
                                 const __grid_constant__ Geometry<double> geometry,
                                 double* converted) {
  if (thread_index() >= count) return;
  const int64_t first = thread_index() * entries;
  double matrix[kMostEntries];
  for (int e = 0; e < entries; ++e) {
    matrix[e] =
        given.dtype == DType::f32 ? given.as<float>()[first + e] : given.as<double>()[first + e];
  }
  geometry.to_pixels(matrix);
  for (int e = 0; e < entries; ++e) converted[first + e] = matrix[e];
}

// Gives a request the form that passes.hpp describes, for as long as the result lasts.
Workspace<double> prepare(const Context& context, Warper& call) {
  const int64_t widest = std::max(call.input.batch, call.input.channels);
  if (widest * call.points() >= kNarrowLimit) call.coordinate = DType::f64;
  if (call.matrix.dtype == DType::f64 && !call.normalized) return {};
  Workspace<double> converted(context, call.matrices * call.entries());
  launch(context, convert_matrices, cover(call.matrices, kWarp), call.matrix, call.matrices,
         call.entries(), Geometry<double>(call), converted.get());
  call.matrix = {converted.get(), DType::f64};
  return converted;
}

}  // namespace

void run(const Context& context, const Warp& request) {
  Warp call = request;
  const auto matrices = prepare(context, call);
  call.frames ? sample_frames(context, call) : sample_points(context, call);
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
