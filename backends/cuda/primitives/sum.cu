// Sums over broadcast axes and of whole arrays, in an order that depends on the shape alone.
//
// When there are too few results to fill the card, each is split into interleaved parts, and the
// parts are summed by the same kernel in turn. Floats are summed in double, unless they are a few
// whole arrays.
#include <algorithm>

#include "cuda/primitives/element.cuh"
#include "cuda/primitives/loops.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/parts.hpp"

namespace pyops::cuda {
namespace {

constexpr int64_t kEnoughThreads = 1 << 18;
constexpr int64_t kFewestTerms = 32;  // that are worth a thread of their own
constexpr int kBatch = 16;            // terms whose loads are in flight together

// Threads are numbered as their terms lie in the source: by result within a run, then by part, then
// by run. With several parts, the destination is dense: (parts, results).
template <class T>
__global__ void sum_parts(const T* source, T* destination, Divisor<int64_t> run,
                          Divisor<int64_t> parts, const __grid_constant__ Nest results,
                          const __grid_constant__ Nest terms) {
  allow_dependent_launch();
  wait_for_primary();
  const auto [line, within] = run.divide(thread_index());
  const auto [runs, part] = parts.divide(line);
  const int64_t result = runs * run.value + within;
  if (result >= results.count) return;
  const Nest::Offsets offsets = results.offsets(result);
  source += offsets.source;
  std::conditional_t<std::is_integral_v<T>, T, double> sum = 0;
  int64_t term = part;
  const auto add_batch = [&]<int kCount>(std::integral_constant<int, kCount>) {
    const int64_t step = parts.value * terms.source_step();
    const T* next = source + term * terms.source_step();
    T values[kCount];
    for (T& value : values)
      value = term < terms.count ? *next : 0, next += step, term += parts.value;
    for (const T value : values) sum += value;
  };
  if (terms.is_line()) {
    while (term + kBatch / 2 * parts.value < terms.count)
      add_batch(std::integral_constant<int, kBatch>{});
    while (term < terms.count) add_batch(std::integral_constant<int, kBatch / 4>{});
  }
#pragma unroll 1
  for (; term < terms.count; term += parts.value) sum += source[terms.offsets(term).source];
  destination[parts.value > 1 ? part * results.count + result : offsets.destination] = sum;
}

template <class T>
void sum(const Context& context, const T* source, T* destination, Loops loops, const Nest& terms) {
  const int64_t count = loops.count();
  int64_t run = 1;  // the results that lie between one term and the next
  for (int a = 0; a < loops.rank && loops.source_stride[a] < terms.source_step(); ++a) {
    run *= loops.size[a];
  }
  const int64_t wanted = std::max(divide_up(kEnoughThreads, count), kWarp / run);
  const int64_t parts = std::clamp<int64_t>(divide_up(terms.count, kFewestTerms), 1, wanted);
  const Workspace<T> partial(context, parts > 1 ? parts * count : 0);
  launch_as_dependent(context, sum_parts<T>, cover(count * parts), source,
                      parts > 1 ? partial.get() : destination, run, parts, Nest(loops), terms);
  if (parts == 1) return;
  for (int64_t a = 0, stride = 1; a < loops.rank; stride *= loops.size[a++]) {
    loops.source_stride[a] = stride;
  }
  sum(context, partial.get(), destination, loops, Nest(Loops{1, {parts}, {count}, {0}}));
}

template <class Real, class To>
__global__ void add_few_arrays(const Real* arrays, int parts, int64_t count, To* total) {
  allow_dependent_launch();
  wait_for_primary();
  const int64_t i = thread_index();
  if (i >= count) return;
  Real sum = 0;
#pragma unroll 4
  for (int part = 0; part < parts; ++part) sum += arrays[part * count + i];
  total[i] = narrow<To>(sum);
}

Loops doubled_strides(Loops loops) {
  for (int a = 0; a < loops.rank; ++a)
    loops.source_stride[a] *= 2, loops.destination_stride[a] *= 2;
  return loops;
}

}  // namespace

void add_arrays(const Context& context, const Array& arrays, int64_t parts, int64_t count,
                const Array& total) {
  with_type<float, double>(arrays.dtype, [&]<class Real>(Real) {
    const bool many = parts > kFewParts;
    const Workspace<Real> merged(context, many ? count : 0);
    if (many) {
      sum(context, arrays.as<Real>(), merged.get(), Loops{1, {count}, {1}, {1}},
          Nest(Loops{1, {parts}, {count}, {0}}));
    }
    with_floating_type(total.dtype, [&]<class To>(To) {
      launch_as_dependent(context, add_few_arrays<Real, To>, cover(count),
                          many ? merged.get() : arrays.as<Real>(), many ? 1 : parts, count,
                          total.as<To>());
    });
  });
}

void run(const Context& context, const Sum& request) {
  const DType dtype = request.source.dtype;
  if (is_complex(dtype)) {
    with_type<Complex<float>, Complex<double>>(dtype, [&]<class Real>(Complex<Real>) {
      for (const int part : {0, 1}) {
        sum(context, request.source.as<Real>() + part, request.destination.as<Real>() + part,
            doubled_strides(request.loops), Nest(doubled_strides(request.summed)));
      }
    });
    return;
  }
  with_type<float, double, std::uint32_t, uint64_t>(
      is_floating(dtype) ? dtype : bits_dtype(dtype), [&]<class T>(T) {
        sum(context, request.source.as<T>(), request.destination.as<T>(), request.loops,
            Nest(request.summed));
      });
}

}  // namespace pyops::cuda
