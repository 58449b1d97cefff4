// The windows of a pooling, as both of its passes see them.
#pragma once

#include "cuda/primitives/planes.cuh"
#include "cuda/runtime/operators.hpp"
#include "ops/window.hpp"

namespace pyops::cuda::pooling {

template <class Int>
struct Range {
  Int first, last;  // inclusive
};

template <class Int>
struct WindowAxis {
  WindowAxis(const Window& window, int64_t inputs, int64_t outputs)
      : padding(window.padding),
        span(window.span()),
        stride(window.stride),
        dilation(window.dilation),
        inputs(inputs),
        outputs(outputs) {}

  // The input positions, `dilation` apart, that an output reads.
  __device__ __forceinline__ Range<Int> taps(Int output) const {
    Int first = output * stride.value - padding;
    const Int last = min(first + span, inputs.value) - 1;
    if (first < 0) first += dilation.quotient(dilation.value - 1 - first) * dilation.value;
    return {first, last};
  }

  // The first output whose window reaches an input position, or lies beyond it.
  __device__ __forceinline__ Int first_reaching(Int input) const {
    const Int before = input + padding - span;
    return before < 0 ? 0 : stride.quotient(before) + 1;
  }

  // The last one whose window begins at an input position, or before it.
  __device__ __forceinline__ Int last_reaching(Int input) const {
    return min(stride.quotient(input + padding), outputs.value - 1);
  }

  __device__ __forceinline__ bool reads(Int output, Int input) const {
    const Int distance = input + padding - output * stride.value;
    return distance >= 0 && distance < span &&
           (dilation.value == 1 || dilation.divide(distance).remainder == 0);
  }

  Int padding, span;
  Divisor<Int> stride, dilation, inputs, outputs;
};

template <class Int>
struct Pooling {
  struct Pixel {
    Int x, y, z;
  };

  Pooling(const Window (&w)[3], const Image& large, const Image& small, const Image& indices)
      : x(w[0], large.size[0], small.size[0]),
        y(w[1], large.size[1], small.size[1]),
        z(w[2], large.size[2], small.size[2]),
        large(large),
        small(small),
        indices(indices) {}

  static __device__ __forceinline__ Pixel split(Int pixel, const Divisor<Int>& width,
                                                const Divisor<Int>& height) {
    const auto [row, x] = width.divide(pixel);
    const auto [z, y] = height.divide(row);
    return {x, y, z};
  }
  __device__ __forceinline__ Pixel input(Int p) const { return split(p, x.inputs, y.inputs); }
  __device__ __forceinline__ Pixel output(Int p) const { return split(p, x.outputs, y.outputs); }

  __device__ __forceinline__ bool reads(const Pixel& output, const Pixel& input) const {
    return x.reads(output.x, input.x) && y.reads(output.y, input.y) && z.reads(output.z, input.z);
  }

  WindowAxis<Int> x, y, z;
  Planes<Int> large, small, indices;
};

inline bool windows_fit_32_bits(const Window (&windows)[3]) {
  for (const Window& window : windows) {
    if (window.span() + window.stride + window.dilation + window.padding >= kNarrowLimit / 2) {
      return false;
    }
  }
  return true;
}

// Integers are too rare for two kernels each.
template <class T, class Action>
void with_counter_for(bool narrow, const Action& action) {
  if constexpr (!std::is_integral_v<T>) {
    with_counter(narrow, action);
  } else {
    action(int64_t{});
  }
}

}  // namespace pyops::cuda::pooling
