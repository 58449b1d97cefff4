// The common modes with double coordinates: float64 images, and those with a very long axis.
//
// A thread takes a point. Doubles leave room for few threads, so each must have all its loads in
// flight: offsets have 32 bits, and a tap outside reads a pixel that exists and then drops it. The
// input's gradient goes straight to global memory, since doubles keep their digits there.
#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/grid_sample/grid_gradient.cuh"
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kThreads = 128;

// The blocks that must fit a multiprocessor, which sets a kernel's registers.
template <class K>
constexpr int kSamplingBlocks = K::kTaps == 4   ? 8
                                : K::kTaps == 8 ? 6
                                                : 4;
template <class K>
constexpr int kDifferentiatingBlocks = K::kTaps == 1   ? 8
                                       : K::kTaps == 4 ? 6
                                       : K::kTaps == 8 ? 4
                                                       : 3;

// More taps leave no registers for the next point's coordinates.
template <class K>
constexpr bool kTakesRounds = K::kTaps == 4;

// Where a stencil's taps lie in a plane.
template <class K>
class Places {
  using Tap = typename Stencil<double, K>::Tap;

 public:
  __device__ __forceinline__ Places(const Stencil<double, K>& stencil, const Image& image) {
    for (int a = 0; a < K::kDims; ++a) {
      for (int k = 0; k < K::kSide; ++k) {
        steps_[a][k] = max(int(stencil.index[a][k]), 0) * int(image.stride[a]);
      }
    }
    stencil.each_row([&](int y, int z) {
      for (int x = 0; x < K::kSide; ++x) inside_ |= stencil.inside({x, y, z}) << number({x, y, z});
    });
  }

  static __device__ __forceinline__ int number(Tap tap) {
    return (tap.z * K::kSide + tap.y) * K::kSide + tap.x;
  }
  __device__ __forceinline__ bool inside(Tap tap) const { return inside_ >> number(tap) & 1; }
  __device__ __forceinline__ bool any() const { return inside_ != 0; }

  template <class T>
  __device__ __forceinline__ T* at(T* plane, Tap tap) const {
    const int slice = K::kDims == 3 ? steps_[K::kDims - 1][tap.z] : 0;
    return cuda::shifted(plane, steps_[0][tap.x] + (steps_[1][tap.y] + slice));
  }

  template <class T>
  __device__ __forceinline__ double read(const T* plane, Tap tap) const {
    const auto value = widen(fetch(at(plane, tap)));
    return inside(tap) ? value : 0;
  }

 private:
  int steps_[K::kDims][K::kSide];
  unsigned inside_ = 0;
};

// Other types than double come with a long axis, which volumes seldom have.
template <class K, class Action>
__device__ __forceinline__ void with_element(DType dtype, const Action& action) {
  if constexpr (K::kDims == 2) {
    switch_floating(dtype, action);
  } else {
    action(double{});
  }
}

template <class T>
__device__ __forceinline__ T* plane_of(const Image& image, int64_t number, int64_t channel) {
  return image.as<T>() + number * image.batch_stride + channel * image.channel_stride;
}

// Where channels are consecutive, teams of 2^team_bits lanes go through the warp's points, and take
// turns along their channels.
template <class K>
__global__ void __launch_bounds__(kThreads, kSamplingBlocks<K>)
    sample_in_double(const __grid_constant__ GridLocator<double> locator,
                     const __grid_constant__ Tiling<double> tiling, Image input, Image output,
                     int chunk, int team_bits) {
  const int end = min(input.channels, (blockIdx.y + int64_t{1}) * chunk);
  const auto sample_point = [&](const Stencil<double, K>& stencil, int64_t image, int64_t point,
                                int first, int step) {
    const Places<K> places(stencil, input);
    with_element<K>(input.dtype, [&]<class T>(T) {
      const T* plane = plane_of<T>(input, image, first);
      T* sample = plane_of<T>(output, image, first) + point * output.stride[0];
#pragma unroll 1
      for (int channel = first; channel < end; channel += step) {
        const auto read = [&](auto tap) { return places.read(plane, tap); };
        *sample = narrow<T>(places.any() ? stencil.sample(read) : stencil.background);
        plane += step * input.channel_stride, sample += step * output.channel_stride;
      }
    });
  };
  const auto sample_warp = [&](const auto& spot, const auto& located) {
    const auto own = located.pruned();
    if constexpr (K::kMode == Mode::linear) {
      const int lane = threadIdx.x % kWarp, team = 1 << team_bits;
#pragma unroll 1
      for (int base = 0; team > 1 && base < kWarp; base += kWarp >> team_bits) {
        const int owner = base + (lane >> team_bits);
        const auto stencil = own.template of_lane<false>(owner);
        const int64_t image = __shfl_sync(kAllLanes, spot.image, owner);
        const int64_t point = __shfl_sync(kAllLanes, spot.live ? spot.point : -1, owner);
        const int first = blockIdx.y * chunk + (lane & (team - 1));
        if (point >= 0) sample_point(stencil, image, point, first, team);
      }
      if (team > 1) return;
    }
    if (spot.live) sample_point(own, spot.image, spot.point, blockIdx.y * chunk, 1);
  };
  const auto spot = tiling.first<K::kDims>();
  if constexpr (kTakesRounds<K>) {
    locator.each_point<Any, K, true>(tiling, spot, sample_warp);
  } else {
    sample_warp(spot, locator.locate<Any, K>(spot));
  }
}

// A term of a sum in global memory, or of none.
template <class Sum>
struct Addend {
  Sum* sum;
  Sum term;
};

// Adds the terms of two neighbouring pixels. Atomics cost a sector each, so two lanes add those of
// one of them together, and then those of the other. The lanes of `live` call this.
template <class Sum>
__device__ __forceinline__ void add_neighbours(Addend<Sum> first, Addend<Sum> second,
                                               unsigned live) {
  const int lane = threadIdx.x % kWarp;
  Addend<Sum> given = lane % 2 ? first : second;
  given.sum =
      reinterpret_cast<Sum*>(__shfl_xor_sync(live, reinterpret_cast<uint64_t>(given.sum), 1));
  given.term = __shfl_xor_sync(live, given.term, 1);
  if (live >> (lane ^ 1) & 1) {
    if (lane % 2)
      first = given;
    else
      second = given;
  }
  for (const auto& [sum, term] : {first, second}) atomic_add_if(sum != nullptr, sum, term);
}

template <class K>
__global__ void __launch_bounds__(kThreads, kDifferentiatingBlocks<K>)
    differentiate_in_double(const __grid_constant__ GridLocator<double> locator,
                            const __grid_constant__ Tiling<double> tiling, Image input,
                            Image upstream, Image sums, GridGradient grad_grid, int chunk) {
  const auto spot = tiling.first<K::kDims>();
  const auto stencil = locator.locate<Any, K>(spot);
  const unsigned live = __ballot_sync(kAllLanes, spot.live);
  if (!spot.live) return;
  const int first = blockIdx.y * chunk, count = min(chunk, int(input.channels) - first);
  const bool sloped = K::kMode != Mode::nearest && grad_grid;
  const Places<K> pixels(stencil, input), targets(stencil.pruned(), sums);
  double dots[K::kTaps] = {}, total = 0;  // of the upstream gradient with each tap, and with 1

  with_element<K>(input.dtype, [&]<class T>(T) {
    const T* plane = plane_of<T>(input, spot.image, first);
    const T* gradient = plane_of<T>(upstream, spot.image, first) + spot.point * upstream.stride[0];
    int64_t target = spot.image * sums.batch_stride + first * sums.channel_stride;
#pragma unroll 1
    for (int c = 0; c < count; ++c) {
      const double grad = widen(fetch(gradient));
      const auto each_tap = [&](const auto& visit) {
        stencil.each_row([&](int y, int z) {
          for (int x = 0; x < K::kSide; ++x) visit(typename Stencil<double, K>::Tap{x, y, z});
        });
      };
      if (sloped && pixels.any()) {
        each_tap([&](auto tap) { dots[pixels.number(tap)] += grad * pixels.read(plane, tap); });
      }
      const auto add_to = [&]<class Sum>(Sum* totals) {
        const auto addend = [&](typename Stencil<double, K>::Tap tap) {
          const double term = grad * stencil.row_weight(tap.y, tap.z) * stencil.weight[0][tap.x];
          return Addend<Sum>{targets.inside(tap) ? targets.at(totals, tap) : nullptr, Sum(term)};
        };
        // On a very long axis, the points of a warp are seldom neighbours themselves.
        if constexpr (K::kTaps == 4 && sizeof(T) < sizeof(double)) {
          const bool upright = sums.size[0] == 1;
          const auto across = addend({1, 0}), below = addend({0, 1});
          add_neighbours(addend({0, 0}), upright ? below : across, live);
          add_neighbours(upright ? across : below, addend({1, 1}), live);
        } else {
          each_tap([&](auto tap) {
            atomic_add_if(targets.inside(tap), targets.at(totals, tap), addend(tap).term);
          });
        }
      };
      if (sums && sums.dtype == DType::f64) {
        add_to(sums.as<double>() + target);
      } else if (sums && sizeof(T) < sizeof(double)) {
        add_to(sums.as<float>() + target);
      }
      total += grad;
      plane += input.channel_stride, gradient += upstream.channel_stride;
      target += sums.channel_stride;
    }
  });
  if (!sloped) return;
  double slopes[K::kDims] = {};
  stencil.template add_slopes<true>(
      total, [&](auto tap) { return dots[pixels.number(tap)]; }, slopes);
  grad_grid.write<Any>(spot, slopes);
}

// Clears the float sums under a point's taps, or with a `result` copies them to that.
template <class K>
__global__ void __launch_bounds__(kThreads)
    visit_sums(const __grid_constant__ GridLocator<double> locator,
               const __grid_constant__ Tiling<double> tiling, Image sums, Image result, int chunk) {
  const auto spot = tiling.first<K::kDims>();
  const auto stencil = locator.locate<Any, K>(spot);
  const int end = min(sums.channels, (blockIdx.y + int64_t{1}) * chunk);
#pragma unroll 1
  for (int channel = blockIdx.y * chunk; channel < end; ++channel) {
    const int64_t plane = spot.image * sums.batch_stride + channel * sums.channel_stride;
    stencil.each_row([&](int y, int z) {
      for (int x = 0; x < K::kSide; ++x) {
        if (!stencil.inside({x, y, z})) continue;
        const int64_t at = plane + stencil.offset({x, y, z}, sums.stride);
        if (result) {
          Picture<Any, double>(result, 0).write(at, sums.as<float>()[at]);
        } else {
          sums.as<float>()[at] = 0;
        }
      }
    });
  }
}

int chunk_of(const Context& context, const GridSampler& call) {
  constexpr int kFewestChannels = 4;  // fewer would not pay for locating a point again
  return channel_chunk(output_of(call), device_of(context).resident_threads, kFewestChannels);
}

void launch_visits(const Context& context, const GridSampler& call, const Image& sums,
                   const Image& result) {
  const int chunk = chunk_of(context, call);
  const Tiling<double> tiling(output_of(call), kThreads, kWarp);
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
    if constexpr (K::kDims == 2) {
      launch(context, visit_sums<K>, tiling.grid(call.input.channels, chunk),
             locator_of<double>(call), tiling, sums, result, chunk);
    }
  });
}

}  // namespace

void clear_taps(const Context& context, const GridSampleBackward& call, const Image& sums) {
  launch_visits(context, call, sums, {});
}

void deliver_taps(const Context& context, const GridSampleBackward& call, const Image& sums) {
  launch_visits(context, call, sums, call.grad_input);
}

bool suits_doubles(const GridSampler& call) {
  const Image& input = call.input;
  const bool known = call.mode == Mode::nearest || call.mode == Mode::linear ||
                     (call.mode == Mode::cubic && call.dims == 2);
  const bool typed = call.dims == 2 ? is_floating(input.dtype) : input.dtype == DType::f64;
  return call.coordinate == DType::f64 && known && typed && input.reach() < kNarrowLimit &&
         input.channels * input.pixels() < kNarrowLimit;
}

void sample_doubles(const Context& context, const GridSample& call) {
  constexpr int kFewestTeamed = 4, kLargestTeam = 8;  // one sector of doubles, and two
  const int chunk = chunk_of(context, call);
  const int64_t channels =
      call.input.channels_last() ? std::min<int64_t>(call.input.channels, chunk) : 1;
  const int team_bits =
      channels < kFewestTeamed
          ? 0
          : std::bit_width<uint64_t>(std::min<int64_t>(channels, kLargestTeam)) - 1;
  with_kind<Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
    if constexpr (K::kTaps <= 16) {
      const int rounds = kTakesRounds<K> ? rounds_for(context, output_of(call), call.mode) : 1;
      const Tiling<double> tiling(output_of(call), kThreads, kWarp, rounds);
      launch(context, sample_in_double<K>, tiling.grid(call.input.channels, chunk),
             locator_of<double>(call), tiling, call.input, call.output, chunk, team_bits);
    }
  });
}

void differentiate_doubles(const Context& context, const GridSampleBackward& call) {
  const int chunk = chunk_of(context, call);
  const Tiling<double> tiling(output_of(call), kThreads, kWarp);
  with_grid_gradient<double>(context, call, chunk, [&](const GridGradient& grad_grid) {
    with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call.dims, call.mode, [&]<class K>(K) {
      if constexpr (K::kTaps <= 16) {
        launch(context, differentiate_in_double<K>, tiling.grid(call.input.channels, chunk),
               locator_of<double>(call), tiling, call.input, call.grad_output, call.grad_input,
               grad_grid, chunk);
      }
    });
  });
}

}  // namespace pyops::cuda::grid
