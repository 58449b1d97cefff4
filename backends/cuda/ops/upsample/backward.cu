// The gradient of upsample, as a separable gather: no atomics, and the same bits on every run.
//
// All axes normally go through one kernel (tiles.cuh). float64, and what is blown up too far for a
// tile, is reduced by the kernel here, one axis at a time, through sums in workspace.
#include <algorithm>
#include <array>

#include "cuda/ops/upsample/tiles.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/parts.hpp"
#include "runtime/loops.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {
namespace {

using namespace upsampling;

constexpr int kThreads = 256;
constexpr int kShortSum = 32;  // terms that are summed in float, before they join a sum in double

// Dense (outer, outputs, inner) to dense (outer, inputs, inner).
struct Reduction {
  Segments axis;
  int64_t outer, inner;
  Divisor<int64_t> groups, inputs;
  int split_bits;  // so many threads, as a power of two, share each sum
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    reduce_axis(const T* source, Array result, Reduction p) {
  using Real = SumType<T>;
  __shared__ Real partial[kColumns][kThreads];
  const int items = kThreads >> p.split_bits, splits = 1 << p.split_bits;
  const int split = threadIdx.x / items;
  const auto [line, group] = p.groups.divide(int64_t{blockIdx.x} * items + threadIdx.x % items);
  const auto [outer, i] = p.inputs.divide(line);
  const auto column = [&](int j) { return group + j * p.groups.value; };
  const bool exists = outer < p.outer;

  double long_sums[kColumns] = {};
  const int64_t end = exists ? p.axis.begin(i + 1) : 0;
#pragma unroll 1
  for (int64_t o = p.axis.begin(i - 1) + split; o < end;) {
    Real short_sums[kColumns] = {};
    const int64_t pause = min(end, o + int64_t{kShortSum} * splits);
#pragma unroll 2
    for (; o < pause; o += splits) {
      const T* const row = source + (outer * p.axis.output + o) * p.inner;
      const Shares<Real> s = p.axis.shares<Real>(o);
      const Real weight = s.segment == i ? s.own : s.next;
      for (int j = 0; j < kColumns; ++j) {
        short_sums[j] =
            add_weighted(short_sums[j], weight, widen(row[min(column(j), p.inner - 1)]));
      }
    }
    for (int j = 0; j < kColumns; ++j) long_sums[j] += short_sums[j];
  }
  Real sums[kColumns];
  for (int j = 0; j < kColumns; ++j) sums[j] = long_sums[j];

#pragma unroll 1
  for (int half = kThreads / 2; half >= items; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
      for (int j = 0; j < kColumns; ++j) partial[j][threadIdx.x] = sums[j];
    }
    __syncthreads();
    if (threadIdx.x < half) {
      for (int j = 0; j < kColumns; ++j) sums[j] += partial[j][threadIdx.x + half];
    }
  }
  if (!exists || split > 0) return;
  for (int j = 0; j < kColumns && column(j) < p.inner; ++j) {
    const int64_t offset = line * p.inner + column(j);
    if (sizeof(Real) == 4 && result.dtype == DType::f16) {
      result.as<Half>()[offset] = narrow<Half>(sums[j]);
    } else if (sizeof(Real) == 4 && result.dtype == DType::bf16) {
      result.as<BFloat16>()[offset] = narrow<BFloat16>(sums[j]);
    } else {
      result.as<Real>()[offset] = sums[j];
    }
  }
}

void launch_reduction(const Context& context, const Array& source, const Array& result,
                      int64_t outer, const Segments& axis, int64_t inner) {
  // Split the sums while the card is not full, and each thread still has a few terms.
  const int64_t groups = divide_up(inner, kColumns);
  const int64_t items = outer * axis.input * groups, terms = axis.most_outputs(2);
  constexpr int kFewestTerms = 4;
  const int64_t enough_threads = device_of(context).resident_threads;
  int bits = 0;
  while (1 << bits < kThreads && items << bits < enough_threads && terms >> bits >= kFewestTerms) {
    ++bits;
  }
  const Grid grid = cover(items << bits, kThreads);
  with_floating_type(source.dtype, [&]<class T>(T) {
    launch(context, reduce_axis<T>, grid, source.as<T>(), result,
           {axis, outer, inner, groups, axis.input, bits});
  });
}

using Axes = std::array<int, 3>;

// The gradient on its way: dense, in grad_output's layout, with some axes already reduced.
class Gradient {
 public:
  Gradient(const Context& context, const UpsampleBackward& request)
      : context_(context), r_(request), values_(request.grad_output) {
    const Image& g = r_.grad_output;
    std::copy_n(g.size, 3, size_);
    const int64_t row = g.size[0] * lanes(), slice = row * g.size[1];
    Image dense = g;
    dense.stride[0] = lanes(), dense.stride[1] = row, dense.stride[2] = slice;
    dense.channel_stride = g.channels_last() ? 1 : g.pixels();
    dense.batch_stride = g.channels * g.pixels();
    packing_ = image_copy(g, dense);
  }

  void reduce_all(const Axes& order) {
    if (packed_bytes() > 0) {
      storage_ = Workspace<char>(context_, packed_bytes());
      values_.data = packing_.destination.data = storage_.get();
      run(context_, packing_);
    }
    for (const int a : order) {
      if (!reduced(a)) reduce(a);
    }
  }

 private:
  // Of a copy of grad_output, if that has gaps to close.
  int64_t packed_bytes() const {
    const bool dense = packing_.loops.rank == 1 && packing_.loops.source_stride[0] == 1;
    return dense ? 0 : r_.grad_output.elements() * size_of(r_.grad_output.dtype);
  }

  void reduce(int a) {
    int64_t inner = lanes();
    for (int below = 0; below < a; ++below) inner *= size_[below];
    size_[a] = r_.axis[a].input;
    const bool done = reduced(0) && reduced(1) && reduced(2);
    const DType dtype = sum_dtype(values_.dtype);
    Workspace<char> storage(context_, done ? 0 : elements() * size_of(dtype));
    const Array result = done ? Array(r_.grad_input) : Array{storage.get(), dtype};
    launch_reduction(context_, values_, result, elements() / (inner * size_[a]), r_.axis[a], inner);
    values_ = result, storage_ = std::move(storage);
  }

  bool reduced(int a) const { return size_[a] == r_.axis[a].input; }
  int64_t lanes() const { return r_.grad_output.channels_last() ? r_.grad_output.channels : 1; }
  int64_t elements() const {
    return r_.grad_output.batch * r_.grad_output.channels * size_[0] * size_[1] * size_[2];
  }

  const Context& context_;
  const UpsampleBackward& r_;
  Copy packing_;
  Array values_;
  Workspace<char> storage_;
  int64_t size_[3];
};

void reduce_in_tiles(const Context& context, const UpsampleBackward& r, const Tiles& t) {
  with_type<float, Half, BFloat16>(r.grad_output.dtype, [&]<class T>(T) {
    const auto queue = [&](const Array& parts) {
      launch(context, t.packed ? reduce_tiles<T, true> : reduce_tiles<T, false>, t.grid,
             r.grad_output.as<T>(), parts.data, t);
    };
    sum_in_parts<float>(context, r.grad_input, t.splits.value, r.grad_input.elements(), queue);
  });
}

}  // namespace

void run(const Context& context, const UpsampleBackward& r) {
  if (const auto tiles = plan_tiles(context, r)) return reduce_in_tiles(context, r, *tiles);
  // Outer axes go first, since a warp then reads along rows, but those that grow the gradient last.
  const auto growth = [&](int a) { return double(r.axis[a].input) / r.axis[a].output; };
  Axes order{2, 1, 0};
  std::ranges::stable_partition(order, [&](int a) { return growth(a) < 1; });
  Gradient(context, r).reduce_all(order);
}

}  // namespace pyops::cuda
