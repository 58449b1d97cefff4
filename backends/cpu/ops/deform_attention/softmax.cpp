#include "cpu/ops/deform_attention/softmax.hpp"

#include <cmath>

#include "cpu/primitives/range.hpp"
#include "runtime/half.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::attention {
namespace {

// Calls body(first) with the place of each row's first weight.
template <class Body>
void for_each_row(const Attention& request, const Body& body) {
  constexpr int64_t kRowsPerTask = 64, kWorkPerWeight = 8;
  const int64_t tasks = divide_up(request.rows(), kRowsPerTask);
  const int team = team_size(tasks, request.rows() * request.points * kWorkPerWeight);
  parallel_for(team, tasks, [&](int64_t task, int) {
    const Range rows = piece(task, kRowsPerTask, request.rows());
    for (int64_t row = rows.begin; row < rows.end; ++row) body(row * request.points);
  });
}

template <class T, class Real>
void softmax(const T* logits, Real* weights, int64_t count) {
  Real largest = -INFINITY;
  for (int64_t k = 0; k < count; ++k) largest = std::max(largest, weights[k] = widen(logits[k]));
  double total = 0;
  for (int64_t k = 0; k < count; ++k) total += weights[k] = std::exp(weights[k] - largest);
  const Real scale = 1 / total;
  for (int64_t k = 0; k < count; ++k) weights[k] *= scale;
}

template <class Real>
void pull_back(const Real* weights, Real* grads, int64_t count) {
  double mean = 0;
  for (int64_t k = 0; k < count; ++k) mean += double{weights[k]} * grads[k];
  for (int64_t k = 0; k < count; ++k) grads[k] = weights[k] * (grads[k] - mean);
}

}  // namespace

Workspace<char> normalise(const Context& context, Attention& request) {
  if (!request.softmax) return {};
  const Array logits = request.weights;
  const DType dtype = sum_dtype(logits.dtype);
  Workspace<char> memory(context, request.rows() * request.points * size_of(dtype));
  request.weights = {memory.get(), dtype};
  with_floating_type(logits.dtype, [&]<class T>(T) {
    for_each_row(request, [&](int64_t first) {
      softmax(logits.as<T>() + first, request.weights.as<SumType<T>>() + first, request.points);
    });
  });
  return memory;
}

void pull_back_softmax(const DeformAttentionBackward& request) {
  with_type<float, double>(request.weights.dtype, [&]<class Real>(Real) {
    for_each_row(request, [&](int64_t first) {
      pull_back(request.weights.as<Real>() + first, request.grad_weights.as<Real>() + first,
                request.points);
    });
  });
}

}  // namespace pyops::cpu::attention
