#include "cpu/ops/deform_attention/gradients.hpp"
#include "cpu/ops/deform_attention/softmax.hpp"
#include "cpu/runtime/operators.hpp"

namespace pyops::cpu {

void run(const Context& context, const DeformAttentionBackward& given) {
  DeformAttentionBackward request = given;
  const auto weights = attention::normalise(context, request);
  if (request.grad_locations || request.grad_weights) attention::point_gradients(request);
  if (request.grad_weights && request.softmax) attention::pull_back_softmax(request);
  if (request.grad_value) attention::value_gradient(context, request);
}

}  // namespace pyops::cpu
