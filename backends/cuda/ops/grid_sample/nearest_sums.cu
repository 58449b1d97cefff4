// The input's gradient of nearest sampling with the same bits on every run, and no lists.
//
// A point has one term for each channel, so where pixels are few, listing it by tile costs more
// than two atomics in L2. One pass finds each sum's largest term, and a second adds the terms as
// 64-bit integers on that scale.
#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/ops/grid_sample/runs.cuh"
#include "cuda/ops/grid_sample/slopes.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda::grid {
namespace {

using Word = TopWord<float>;
using Integer = unsigned long long;

constexpr int kBatch = 3;  // the channels in flight together
// The largest term becomes an integer between this and twice this, so that no sum can wrap.
constexpr float kScale = 0x1p31f;
static_assert(2 * kScale * kNarrowLimit < 0x1p63f);

// These are laid out as the gradient is.
struct Sums {
  Integer* integers;  // or two flags, once a term is not finite
  int* bounds;        // the bits of the largest magnitude
};

__device__ __forceinline__ int exponent_of(int bound) {
  return max(bound & Word::kInfinite, 1 << Word::kShift);
}

template <class T, class K, bool kMeasures>
__global__ void __launch_bounds__(kPointThreads)
    visit_terms(const __grid_constant__ Locator<float> locator,
                const __grid_constant__ Tiling<float> tiling, Image grad_output, Image result,
                Sums sums, int chunk) {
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
      int bounds[count];
      for (int c = 0; c < count; ++c) bounds[c] = Word::of(fabsf(grads[c]));
      runs.gather(bounds, [](int a, int b) { return max(a, b); });
      for (int c = 0; c < count; ++c) {
        if (runs.leads) atomicMax(sums.bounds + place + c * stride, bounds[c]);
      }
    } else {
      Integer addends[count];
      for (int c = 0; c < count; ++c) {
        const int exponent = exponent_of(inside ? sums.bounds[place + c * stride] : 0);
        const float scaled = grads[c] * Word::number(~exponent & Word::kInfinite) * (kScale / 2);
        addends[c] = isfinite(grads[c]) ? __float2ll_rn(scaled) : 0;
      }
      runs.gather(addends);
      for (int c = 0; c < count; ++c) {
        Integer* const sum = sums.integers + place + c * stride;
        if (runs.leads) atomicAdd(sum, addends[c]);
        if (!isfinite(grads[c])) atomicOr(sum, !(grads[c] < 0) + 2 * !(grads[c] > 0));
      }
    }
    place += count * stride;
  });
}

template <class T>
__global__ void write_totals(Sums sums, T* result, int count) {
  wait_for_primary();
  const int at = thread_index();
  if (at >= count) return;
  const int exponent = exponent_of(sums.bounds[at]);
  const int64_t integer = sums.integers[at];
  result[at] = narrow<T>(exponent == Word::kInfinite
                             ? (integer & 1 ? INFINITY : 0) - (integer & 2 ? INFINITY : 0)
                             : integer * (1 / kScale) * Word::number(exponent));
}

}  // namespace

void sum_nearest(const Context& context, const GridSampleBackward& call) {
  const int64_t count = call.grad_input.elements();
  static_assert(kNearestSumBytes == sizeof(Integer) + sizeof(int));
  const int64_t words = divide_up(count * kNearestSumBytes, sizeof(Integer));
  const Workspace<Integer> memory(context, words);
  const Sums sums{memory.get(), reinterpret_cast<int*>(memory.get() + count)};
  run(context, Clear{memory.get(), words * sizeof(Integer)});

  const int64_t chunk = channel_chunk(call, 2 * device_of(context).resident_threads, kBatch);
  with_kind<Mode::nearest>(call, [&]<class K>(K) {
    with_type<float, Half, BFloat16>(call.input.dtype, [&]<class T>(T) {
      const Tiling<float> tiling(call, kPointThreads, kWarp);
      for (auto* kernel : {visit_terms<T, K, true>, visit_terms<T, K, false>}) {
        launch_as_dependent(context, kernel, tiling.grid(call.input.channels, chunk),
                            Locator<float>(call), tiling, call.grad_output, call.grad_input, sums,
                            chunk);
      }
      launch_as_dependent(context, write_totals<T>, cover(count), sums, call.grad_input.as<T>(),
                          count);
    });
  });
}

}  // namespace pyops::cuda::grid
