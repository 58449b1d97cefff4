// A resize with two taps, and its gradient, with a thread for each element of a plane.
//
// The other kernels share the work of finding taps along rows and down columns. Thin images and
// signals have too few of one or the other, and small results would only wait for the set-up. Here
// a thread finds its own taps, and shares them among a few planes.
#include <algorithm>

#include "cuda/ops/resize/passes.hpp"
#include "cuda/ops/resize/two_taps/segments.cuh"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda {
namespace two_taps {
namespace {

// Numbers the elements of a dense target. With channels last, a plane is a whole image.
template <class Int>
struct Elements {
  struct Place {
    Int at[3], lane, element, first_plane;
  };

  Elements(const Image& source, const Image& target, int64_t thread_planes)
      : lanes(target.channels_last() ? target.channels : 1),
        width(target.size[0]),
        height(target.size[1]),
        plane_elements(lanes.value * target.pixels()),
        image_planes(target.channels / lanes.value),
        planes(target.batch * image_planes.value),
        plane_step(divide_up(planes, thread_planes)),
        batch_stride(source.batch_stride),
        channel_stride(source.channel_stride),
        stride{Int(source.stride[0]), Int(source.stride[1]), Int(source.stride[2])} {}

  Grid grid() const { return cover(int64_t{plane_step} * plane_elements.value); }

  __device__ __forceinline__ Place place() const {
    const auto [plane, element] = plane_elements.divide(thread_index());
    const auto [pixel, lane] = lanes.divide(element);
    const auto [row, x] = width.divide(pixel);
    const auto [z, y] = height.divide(row);
    return {{x, y, z}, lane, element, plane < plane_step ? plane : planes};
  }

  __device__ __forceinline__ Int source_offset(Int plane, Int lane) const {
    const auto [image, channel] = image_planes.divide(plane);
    return image * batch_stride + (channel + lane) * channel_stride;
  }

  Divisor<Int> lanes, width, height, plane_elements, image_planes;
  Int planes, plane_step;                       // from one of a thread's planes to its next
  Int batch_stride, channel_stride, stride[3];  // of the source
};

template <class Axis>
struct AxesOf {
  Axis at[3];
};

template <class T, class Int>
__global__ void interpolate(const T* __restrict__ input, T* __restrict__ output,
                            const __grid_constant__ Elements<Int> e,
                            const __grid_constant__ AxesOf<ResizeAxis> axes) {
  using Real = SumType<T>;
  const auto place = e.place();
  Int corner = 0, step[3];
  Real weight[3][2];
  for (int a = 0; a < 3; ++a) {
    const auto taps = axes.at[a].template taps<Real>(place.at[a]);
    corner += Int(taps.index[0]) * e.stride[a];
    step[a] = Int(taps.index[1] - taps.index[0]) * e.stride[a];
    weight[a][0] = taps.weight[0], weight[a][1] = taps.weight[1];
  }
  const auto blend = [&](int a, Real first, Real second) {
    return fma(weight[a][0], first, weight[a][1] * second);
  };
  const auto in_row = [&](Int at) {
    return blend(0, widen(fetch(input + at)), widen(fetch(input + (at + step[0]))));
  };
  const auto in_slice = [&](Int at) { return blend(1, in_row(at), in_row(at + step[1])); };
  const auto each_plane = [&](const auto& sample) {
#pragma unroll 2
    for (Int plane = place.first_plane; plane < e.planes; plane += e.plane_step) {
      output[plane * e.plane_elements.value + place.element] =
          narrow<T>(sample(corner + e.source_offset(plane, place.lane)));
    }
  };
  if (axes.at[2].copies()) return axes.at[1].copies() ? each_plane(in_row) : each_plane(in_slice);
  each_plane([&](Int at) { return blend(2, in_slice(at), in_slice(at + step[2])); });
}

// The sum of weight * term(output) over the outputs that read an input, from `first` on.
template <class Real, class Term>
__device__ __forceinline__ Real sum_along(const Segments& axis, int input, int first,
                                          const Term& term) {
  Real sum = 0;
  const int end = axis.copies() ? input + 1 : axis.output;
#pragma unroll 1
  for (int output = first; output < end; ++output) {
    const auto shares = axis.shares<Real>(output);
    if (shares.segment > input) break;
    const Real weight = shares.segment == input ? shares.own : shares.next;
    if (weight != 0) sum = fma(weight, term(output), sum);
  }
  return sum;
}

template <class T>
__global__ void collect(const T* grad_output, T* grad_input,
                        const __grid_constant__ Elements<int> e,
                        const __grid_constant__ AxesOf<Segments> axes) {
  using Real = SumType<T>;
  const auto place = e.place();
  if (place.first_plane >= e.planes) return;
  int first[3];
  for (int a = 0; a < 3; ++a) first[a] = axes.at[a].begin(place.at[a] - !axes.at[a].copies());
  const auto along = [&](int a, const auto& term) {
    return sum_along<Real>(axes.at[a], place.at[a], first[a], term);
  };
  const T* const plane = grad_output + e.source_offset(place.first_plane, place.lane);
  grad_input[thread_index()] = narrow<T>(along(2, [&](int z) {
    return along(1, [&](int y) {
      const T* const row = plane + (z * e.stride[2] + y * e.stride[1]);
      return along(0, [&](int x) { return widen(fetch(row + x * e.stride[0])); });
    });
  }));
}

}  // namespace
}  // namespace two_taps

void resizing::resize_by_elements(const Context& context, const Resize& r) {
  using namespace two_taps;
  constexpr int64_t kMostPlanes = 8, kWaves = 2;
  const int64_t planes = std::clamp<int64_t>(
      r.output.elements() / (kWaves * device_of(context).resident_threads), 1, kMostPlanes);
  with_floating_type(r.input.dtype, [&]<class T>(T) {
    with_counter(fit_32_bits(r.input, r.output), [&]<class Int>(Int) {
      const Elements<Int> elements(r.input, r.output, planes);
      launch(context, interpolate<T, Int>, elements.grid(), r.input.as<T>(), r.output.as<T>(),
             elements, {{r.axis[0], r.axis[1], r.axis[2]}});
    });
  });
}

bool resizing::resize_by_elements(const Context& context, const ResizeBackward& r) {
  using namespace two_taps;
  constexpr int kMostTerms = 16;  // along an axis, for one thread
  const auto is_short = [](const Segments& axis) { return axis.most_outputs(2) <= kMostTerms; };
  const AxesOf<Segments> axes{{r.axis[0], r.axis[1], r.axis[2]}};
  if (!std::ranges::all_of(axes.at, is_short) || !fit_32_bits(r.grad_output, r.grad_input)) {
    return false;
  }
  const Elements<int> elements(r.grad_output, r.grad_input, 1);
  with_floating_type(r.grad_output.dtype, [&]<class T>(T) {
    launch(context, collect<T>, elements.grid(), r.grad_output.as<T>(), r.grad_input.as<T>(),
           elements, axes);
  });
  return true;
}

}  // namespace pyops::cuda
