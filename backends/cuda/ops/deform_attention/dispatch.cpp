#include "cuda/ops/deform_attention/passes.hpp"
#include "cuda/runtime/operators.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {
namespace {

// If the request has logits, points it at their softmax, which lasts as long as what is returned.
Workspace<char> normalise(const Context& context, Attention& request) {
  if (!request.softmax) return {};
  const DType dtype = sum_dtype(request.weights.dtype);
  Workspace<char> memory(context, request.rows() * request.points * size_of(dtype));
  attention::softmax(context, request, {memory.get(), dtype});
  request.weights = {memory.get(), dtype};
  return memory;
}

}  // namespace

void run(const Context& context, const DeformAttention& given) {
  DeformAttention request = given;
  const auto weights = normalise(context, request);
  attention::attend(context, request);
}

void run(const Context& context, const DeformAttentionBackward& given) {
  DeformAttentionBackward request = given;
  const auto weights = normalise(context, request);
  if (request.grad_locations || request.grad_weights) attention::point_gradients(context, request);
  if (request.grad_weights && request.softmax) attention::pull_back_softmax(context, request);
  if (request.grad_value) attention::value_gradient(context, request);
}

}  // namespace pyops::cuda
