// max_pool, with a thread for each output, or a team of them where windows are wide.
//
// The members of a team take turns along x. With channels last, a run of neighbouring outputs lies
// between them, so that a warp still reads consecutive elements:
//
//   thread = (run of outputs * team + member) * run length + place in the run
#include <algorithm>

#include "cuda/ops/max_pool/windows.cuh"
#include "ops/max_pool.hpp"

namespace pyops::cuda {
namespace pooling {
namespace {

constexpr int kThreads = 256, kMostThreads = 1024;

struct Teams {
  int team_bits = 0, run_bits = 0;
};

template <class T, class Int>
struct Maximum {
  T value;
  Int pixel;

  // As if the two had been met in row-major order.
  __device__ __forceinline__ void merge(const Maximum& other) {
    const bool follows = other.pixel > pixel;
    if (follows ? wins(widen(other.value), widen(value)) : !wins(widen(value), widen(other.value)))
      *this = other;
  }
};

// The input's strides along y and z.
template <class Int>
struct Strides {
  Int row, slice;
};

// The loads of kBatch taps are in flight together.
template <class T, int kBatch, class Int>
__device__ __forceinline__ Maximum<T, Int> scan(const Pooling<Int>& p, const Strides<Int>& strides,
                                                const Position<Int>& at, int member,
                                                int team_bits) {
  const auto output = p.output(at.pixel);
  const Range<Int> xs = p.x.taps(output.x), ys = p.y.taps(output.y), zs = p.z.taps(output.z);
  const T* const plane = p.large.template as<T>() + p.large.offset({at.image, at.channel, 0});
  const auto row_of = [&](Int z, Int y) { return (z * p.y.inputs.value + y) * p.x.inputs.value; };
  const auto read = [&](Int z, Int y, Int x) {
    return fetch(plane + (z * strides.slice + y * strides.row + x * p.large.pixel_stride));
  };
  const Int step = p.x.dilation.value << team_bits;

  Maximum<T, Int> best{read(zs.first, ys.first, xs.first), row_of(zs.first, ys.first) + xs.first};
#pragma unroll 1
  for (Int z = zs.first; z <= zs.last; z += p.z.dilation.value) {
#pragma unroll 1
    for (Int y = ys.first; y <= ys.last; y += p.y.dilation.value) {
      const Int row = row_of(z, y);
#pragma unroll 1
      for (Int x = xs.first + member * p.x.dilation.value; x <= xs.last;) {
        T values[kBatch] = {};
        for (int k = 0; k < kBatch; ++k) {
          if (k == 0 || x + k * step <= xs.last) values[k] = read(z, y, x + k * step);
        }
        for (const T value : values) {
          if ((x <= xs.last) & wins(widen(value), widen(best.value))) best = {value, row + x};
          x += step;
        }
      }
    }
  }
  return best;
}

template <class T, class Int>
__global__ void __launch_bounds__(kMostThreads)
    pool(const __grid_constant__ Pooling<Int> p, Strides<Int> strides, Order<Int> order,
         Teams teams) {
  const auto write = [&](const Position<Int>& at, const Maximum<T, Int>& best) {
    p.small.template as<T>()[p.small.offset(at)] = best.value;
    if (p.indices) p.indices.template as<int64_t>()[p.indices.offset(at)] = best.pixel;
  };
  const auto [team_bits, run_bits] = teams;
  if (team_bits == 0) {
    if (thread_index() >= order.count) return;
    const Position<Int> at = order.position(thread_index());
    return write(at, scan<T, 1>(p, strides, at, 0, 0));
  }
  const int run = 1 << run_bits, team = 1 << team_bits;
  const int member = threadIdx.x >> run_bits & (team - 1);
  const Int number =
      (thread_index() >> (run_bits + team_bits) << run_bits) + (threadIdx.x & (run - 1));
  const Position<Int> at = order.position(min(number, order.count - 1));
  Maximum<T, Int> best = scan<T, 3>(p, strides, at, member, team_bits);

  auto* const shared = shared_memory<Maximum<T, Int>>();
#pragma unroll 1
  for (int distance = team / 2; distance > 0; distance /= 2) {
    if (member >= distance && member < 2 * distance) shared[threadIdx.x] = best;
    __syncthreads();
    if (member < distance) best.merge(shared[threadIdx.x + distance * run]);
  }
  if (member == 0 && number < order.count) write(at, best);
}

// Enough threads to fill the card and a warp's loads, if each is left with a few taps of a row.
Teams choose_teams(const Context& context, const MaxPool& r) {
  constexpr int64_t kFewestTaps = 6;
  const int64_t lanes = r.input.channels_last() ? r.input.channels : 1;
  const int64_t run = std::bit_ceil<uint64_t>(std::min<int64_t>(lanes, kWarp));
  const int64_t filling = 2 * device_of(context).resident_threads / r.output.elements();
  // The windows of neighbouring threads share their sectors if they overlap that much.
  const int64_t coalescing = r.window[0].stride >= kFewestTaps ? kWarp / run : 1;
  const int64_t team = std::min(
      {std::max(filling, coalescing), r.window[0].kernel / kFewestTaps, kMostThreads / run});
  if (team < 2) return {};
  return {int(std::bit_width<uint64_t>(team)) - 1, std::countr_zero<uint64_t>(run)};
}

}  // namespace
}  // namespace pooling

void run(const Context& context, const MaxPool& r) {
  using namespace pooling;
  const bool narrow = fit_32_bits(r.input, r.output) && windows_fit_32_bits(r.window);
  const Teams teams = choose_teams(context, r);
  Grid grid = cover(round_up(r.output.elements(), 1 << teams.run_bits) << teams.team_bits,
                    std::max(kThreads, 1 << (teams.run_bits + teams.team_bits)));
  with_type<float, double, Half, BFloat16, int32_t, int64_t>(r.input.dtype, [&]<class T>(T) {
    with_counter_for<T>(narrow, [&]<class Int>(Int) {
      grid.shared_bytes = teams.team_bits ? grid.threads * sizeof(Maximum<T, Int>) : 0;
      launch(context, pool<T, Int>, grid, {r.window, r.input, r.output, r.indices},
             {Int(r.input.stride[1]), Int(r.input.stride[2])}, {r.output, r.output.channels_last()},
             teams);
    });
  });
}

}  // namespace pyops::cuda
