// The softmax over each row's weights, as a pass of its own: they are few beside the taps'
// channels. A team of lanes takes a row, and what it reads again comes from L1.
#include "cuda/ops/deform_attention/layer.cuh"

namespace pyops::cuda::attention {
namespace {

struct Rows {
  static constexpr int kWeightsPerLane = 4;

  explicit Rows(const Attention& request)
      : count(request.rows()),
        points(request.points),
        shift(std::bit_width(
            uint64_t(std::min<int64_t>(divide_up(points, kWeightsPerLane), kWarp) - 1))) {}

  Grid grid() const { return cover(count << shift); }

  // Calls body(place) for this lane's weights.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    const int64_t row = thread_index() >> shift, end = min(row + 1, count) * points;
#pragma unroll 1
    for (int64_t at = row * points + threadIdx.x % (1 << shift); at < end; at += 1 << shift)
      body(at);
  }

  // Over the team.
  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T own, const Combine& combine) const {
    for (int step = 1; step < 1 << shift; step *= 2) {
      own = combine(own, __shfl_xor_sync(kAllLanes, own, step));
    }
    return own;
  }

  template <class T>
  __device__ __forceinline__ T sum(T own) const {
    return reduce(own, [](T a, T b) { return a + b; });
  }

  int64_t count, points;
  int shift;  // the logarithm of a team's lanes
};

template <class Real>
__global__ void normalise_rows(Rows rows, Array logits, Real* weights) {
  const auto logit = [&](int64_t at) { return Fetched<Real, 1>(logits, at).widened(logits)[0]; };
  Real largest = -INFINITY;
  rows.each([&](int64_t at) { largest = fmax(largest, logit(at)); });
  largest = rows.reduce(largest, [](Real a, Real b) { return fmax(a, b); });
  double total = 0;
  rows.each([&](int64_t at) { total += exp(logit(at) - largest); });
  const Real scale = 1 / rows.sum(Real(total));
  rows.each([&](int64_t at) { weights[at] = exp(logit(at) - largest) * scale; });
}

template <class Real>
__global__ void pull_back_rows(Rows rows, const Real* weights, Real* grads) {
  double total = 0;
  rows.each([&](int64_t at) { total += weights[at] * grads[at]; });
  const Real mean = rows.sum(Real(total));
  rows.each([&](int64_t at) { grads[at] = weights[at] * (grads[at] - mean); });
}

}  // namespace

void softmax(const Context& context, const Attention& request, const Array& weights) {
  const Rows rows(request);
  with_type<float, double>(weights.dtype, [&]<class Real>(Real) {
    launch(context, normalise_rows<Real>, rows.grid(), rows, request.weights, weights.as<Real>());
  });
}

void pull_back_softmax(const Context& context, const DeformAttentionBackward& request) {
  const Rows rows(request);
  with_type<float, double>(request.weights.dtype, [&]<class Real>(Real) {
    launch(context, pull_back_rows<Real>, rows.grid(), rows, request.weights.as<Real>(),
           request.grad_weights.as<Real>());
  });
}

}  // namespace pyops::cuda::attention
