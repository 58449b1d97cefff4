// The input's gradient of nearest sampling with the same bits on every run, and no lists.
//
// A point has one term for each channel, so where pixels are few, listing it by tile costs more
// than two atomics in L2. One pass finds each sum's largest term, and a second adds the terms as
// 64-bit integers on that scale.
#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/accumulate/runs.cuh"
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/sampling/slopes.cuh"
#include "runtime/carver.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kBatch = 3;  // the channels in flight together

// These are laid out as the gradient is.
struct NearestSums {
  unsigned long long* integers;
  unsigned* bounds;
  FixedPoint<float> fixed;
};

template <class T, class K, bool kMeasures>
__global__ void __launch_bounds__(kPointThreads)
    visit_terms(const __grid_constant__ GridLocator<float> locator,
                const __grid_constant__ Tiling<float> tiling, Image grad_output, Image result,
                NearestSums sums, int chunk) {
  allow_dependent_launch();
  const auto spot = tiling.first<K::kDims>();
  const auto stencil = locator.locate<T, K>(spot);
  const Upstream<T, float> upstream(grad_output, spot, chunk);
  const bool inside = stencil.inside({});
  const int stride = result.channel_stride;
  int channel = upstream.first;
  int place =
      spot.image * int(result.batch_stride) + channel * stride + stencil.offset({}, result.stride);
  const Runs runs(inside ? sums.bounds + place : nullptr);
  each_group<kBatch>(upstream.count, [&](auto count) {
    float grads[count];
    for (float& grad : grads) grad = upstream.read(channel++, inside);
    wait_for_primary();
    if constexpr (kMeasures) {
      unsigned bounds[count];
      for (int c = 0; c < count; ++c) bounds[c] = sums.fixed.magnitude(grads[c]);
      runs.gather(bounds, [](unsigned a, unsigned b) { return max(a, b); });
      for (int c = 0; c < count; ++c) {
        if (runs.leads) atomicMax(sums.bounds + place + c * stride, bounds[c]);
      }
    } else {
      long long addends[count];
      for (int c = 0; c < count; ++c) {
        addends[c] = sums.fixed.encode(grads[c], inside ? sums.bounds[place + c * stride] : 0)[0];
      }
      runs.gather(addends);
      for (int c = 0; c < count; ++c) {
        if (runs.leads) atomicAdd(sums.integers + place + c * stride, addends[c]);
      }
    }
    place += count * stride;
  });
}

template <class T>
__global__ void write_totals(NearestSums sums, T* result, int count) {
  wait_for_primary();
  const int at = thread_index();
  if (at >= count) return;
  const long long total = sums.integers[at];
  result[at] = narrow<T>(sums.fixed.decode({total}, sums.bounds[at]));
}

}  // namespace

void sum_nearest(const Context& context, const GridSampleBackward& call) {
  const int64_t count = call.grad_input.elements();
  const Workspace<char> memory(context, count * kNearestSumBytes);
  Carver carver(sizeof(unsigned), memory.get());
  const NearestSums sums{carver.take<unsigned long long>(count), carver.take<unsigned>(count),
                         FixedPoint<float>(call.input.batch * call.points())};
  run(context, Clear{memory.get(), std::size_t(carver.bytes())});

  const int64_t chunk =
      channel_chunk(output_of(call), 2 * device_of(context).resident_threads, kBatch);
  with_kind<Mode::nearest>(call.dims, call.mode, [&]<class K>(K) {
    with_type<float, Half, BFloat16>(call.input.dtype, [&]<class T>(T) {
      const Tiling<float> tiling(output_of(call), kPointThreads, kWarp);
      for (auto* kernel : {visit_terms<T, K, true>, visit_terms<T, K, false>}) {
        launch_as_dependent(context, kernel, tiling.grid(call.input.channels, chunk),
                            locator_of<float>(call), tiling, call.grad_output, call.grad_input,
                            sums, chunk);
      }
      launch_as_dependent(context, write_totals<T>, cover(count), sums, call.grad_input.as<T>(),
                          count);
    });
  });
}

}  // namespace pyops::cuda::grid
