// max_pool and its gradient, with one thread for each element of the result.
//
// The gradient is a gather: an input element visits the windows that cover it, in the outputs'
// order. It thus needs no atomics and no clearing, and its sums are the same on every run.
#include "cuda/primitives/planes.cuh"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda {
namespace {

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

  // The outputs whose windows span an input position.
  __device__ __forceinline__ Range<Int> covering(Int input) const {
    const Int before = input + padding - span;
    return {before < 0 ? 0 : stride.quotient(before) + 1,
            min(stride.quotient(input + padding), outputs.value - 1)};
  }

  __device__ __forceinline__ bool reads(Int output, Int input) const {
    const Int distance = input + padding - output * stride.value;
    return distance >= 0 && distance < span && dilation.divide(distance).remainder == 0;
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

template <class T, class Int>
__global__ void pool(Pooling<Int> p, Order<Int> order) {
  if (thread_index() >= order.count) return;
  const Position<Int> at = order.position(thread_index());
  const auto output = p.output(at.pixel);
  const Range<Int> xs = p.x.taps(output.x), ys = p.y.taps(output.y), zs = p.z.taps(output.z);
  const T* const plane = p.large.template as<T>() + p.large.offset({at.image, at.channel, 0});
  const auto row_of = [&](Int z, Int y) { return (z * p.y.inputs.value + y) * p.x.inputs.value; };

  Int best_pixel = row_of(zs.first, ys.first) + xs.first;
  T best = fetch(plane + best_pixel * p.large.pixel_stride);
#pragma unroll 1
  for (Int z = zs.first; z <= zs.last; z += p.z.dilation.value) {
#pragma unroll 1
    for (Int y = ys.first; y <= ys.last; y += p.y.dilation.value) {
      const Int row = row_of(z, y);
#pragma unroll 1
      for (Int pixel = row + xs.first; pixel <= row + xs.last; pixel += p.x.dilation.value) {
        const T value = fetch(plane + pixel * p.large.pixel_stride);
        if (wins(widen(value), widen(best))) best = value, best_pixel = pixel;
      }
    }
  }
  p.small.template as<T>()[p.small.offset(at)] = best;
  if (p.indices) p.indices.template as<int64_t>()[p.indices.offset(at)] = best_pixel;
}

template <class T, class Int, class Sum>
__global__ void gather_gradient(Pooling<Int> p, Order<Int> order) {
  if (thread_index() >= order.count) return;
  const Position<Int> at = order.position(thread_index());
  const auto input = p.input(at.pixel);
  const Range<Int> xs = p.x.covering(input.x), ys = p.y.covering(input.y);
  const Range<Int> zs = p.z.covering(input.z);

  Sum sum = 0;
#pragma unroll 1
  for (Int z = zs.first; z <= zs.last; ++z) {
#pragma unroll 1
    for (Int y = ys.first; y <= ys.last; ++y) {
#pragma unroll 1
      for (Int x = xs.first; x <= xs.last; ++x) {
        const Position<Int> output{at.image, at.channel,
                                   (z * p.y.outputs.value + y) * p.x.outputs.value + x};
        const int64_t index = read_index(p.indices, p.indices.offset(output));
        const T gradient = fetch(p.small.template as<T>() + p.small.offset(output));
        if (index == at.pixel && p.reads({x, y, z}, input)) sum += widen(gradient);
      }
    }
  }
  p.large.template as<T>()[p.large.offset(at)] = narrow<T>(sum);
}

__global__ void check_windows(Pooling<int64_t> p, Order<int64_t> order,
                              IndexCheck::Reporter reporter) {
  if (thread_index() >= order.count) return;
  const Position<int64_t> at = order.position(thread_index());
  const int64_t index = read_index(p.indices, p.indices.offset(at));
  if (!p.large.holds(index) || !p.reads(p.output(at.pixel), p.input(index))) reporter.report(index);
}

bool windows_fit_32_bits(const Window (&windows)[3]) {
  for (const Window& window : windows) {
    if (window.span() + window.stride + window.dilation + window.padding >= kNarrowLimit / 2) {
      return false;
    }
  }
  return true;
}

// Whether an input lies in so many windows that a float would lose digits over their gradients.
bool has_long_sums(const Window (&windows)[3]) {
  constexpr int kLongestFloatSum = 128;
  double covering = 1;
  for (const Window& window : windows) covering *= divide_up(window.span(), window.stride);
  return covering > kLongestFloatSum;
}

// Integers and doubles are too rare for two kernels each.
template <class T, class Action>
void with_counter_for(bool narrow, const Action& action) {
  if constexpr (std::is_same_v<Wide<T>, float>) {
    with_counter(narrow, action);
  } else {
    action(int64_t{});
  }
}

}  // namespace

void run(const Context& context, const MaxPool& r) {
  const bool narrow = fit_32_bits(r.input, r.output) && windows_fit_32_bits(r.window);
  with_type<float, double, Half, BFloat16, int32_t, int64_t>(r.input.dtype, [&]<class T>(T) {
    with_counter_for<T>(narrow, [&]<class Int>(Int) {
      launch(context, pool<T, Int>, cover(r.output.elements()),
             {r.window, r.input, r.output, r.indices}, {r.output, r.output.channels_last()});
    });
  });
}

void run(const Context& context, const MaxPoolBackward& r) {
  const IndexCheck check(context, r.check_indices);
  if (r.check_indices) {
    launch(context, check_windows, cover(r.indices.elements()),
           {r.window, r.grad_input, r.grad_output, r.indices},
           {r.indices, r.indices.channels_last()}, check.reporter());
  }
  const DType dtype = r.grad_input.dtype;
  const bool narrow =
      fit_32_bits(r.grad_input, r.grad_output, r.indices) && windows_fit_32_bits(r.window);
  with_type<float, double, Half, BFloat16, std::uint32_t, uint64_t>(
      is_floating(dtype) ? dtype : bits_dtype(dtype), [&]<class T>(T) {
        const auto gather = [&]<class Int, class Sum>(Int, Sum) {
          launch(context, gather_gradient<T, Int, Sum>, cover(r.grad_input.elements()),
                 {r.window, r.grad_input, r.grad_output, r.indices},
                 {r.grad_input, r.grad_input.channels_last()});
        };
        if constexpr (std::is_same_v<T, float>) {
          if (has_long_sums(r.window)) return gather(int64_t{}, double{});
        }
        with_counter_for<T>(narrow, [&](auto counter) { gather(counter, Wide<T>{}); });
      });
  if (const auto index = check.bad_index()) fail_outside_window(*index);
}

}  // namespace pyops::cuda
