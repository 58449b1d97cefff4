// The rate at which samples change as their points move: a sum over the taps, as a sample is, with
// each weight's rate of change in its place. teams.cuh shares out the work.
#include "cuda/ops/tangent/passes.hpp"
#include "cuda/ops/tangent/teams.cuh"

namespace pyops::cuda {
namespace tangent {
namespace {

template <class F, class Real = typename F::Real>
__global__ void __launch_bounds__(kPointThreads)
    sample_changes(const __grid_constant__ Field<Real> field, const __grid_constant__ Teams teams,
                   const __grid_constant__ Image input, const __grid_constant__ Image output) {
  constexpr int kPack = F::kPack;
  const auto own = teams.member();
  if (!own.live) return;
  const typename F::Point point(field, own.image, own.point);
  const int64_t sample = own.image * output.batch_stride + own.point * output.stride[0];
#pragma unroll 1
  for (int64_t c = own.lane * kPack; c < input.channels; c += teams.lanes * kPack) {
    const Real* plane =
        input.as<Real>() + own.image * input.batch_stride + c * input.channel_stride;
    Real sums[kPack];
    for (Real& sum : sums) sum = point.background.weight.change;
    point.each_tap([&](const TapWeight<Real>& tap, const auto& offset) {
      const auto pixel = fetch_pack<kPack>(plane + offset(input));
      for (int i = 0; i < kPack; ++i) sums[i] += weighted(tap.weight.change, pixel[i]);
    });
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (c + i >= input.channels) break;
      write_element(output, sample + (c + i) * output.channel_stride, sums[i]);
    }
  }
}

template <class Request>
void sample(const Context& context, const Request& call) {
  const Teams teams(context, call);
  Image input = call.input;
  const Scratch copy = teams.stage(context, input, call.coordinate);
  with_form(call, teams, [&]<class F>(F) {
    launch(context, sample_changes<F>, teams.grid(),
           field_of<typename F::Real>(call, call.direction), teams, input, call.output);
  });
}

}  // namespace

void find_tangent(const Context& context, const WarpTangent& call) { sample(context, call); }

}  // namespace tangent

void run(const Context& context, const GridSampleTangent& request) {
  tangent::sample(context, request);
}

}  // namespace pyops::cuda
