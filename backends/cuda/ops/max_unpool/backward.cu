// The gradient of max_unpool, which is a gather.
//
// Memory delivers 64 bytes at the least, so with small windows nearly all of grad_output is read.
// Neighbouring threads pick from the same few lines at the same time, and then let them go.
#include "cuda/primitives/planes.cuh"
#include "cuda/primitives/streaming.cuh"
#include "cuda/runtime/operators.hpp"
#include "ops/max_unpool.hpp"

namespace pyops::cuda {
namespace {

// Of one thread. With one there are too few loads under way, and with more, lines that two warps
// share leave the cache between their visits.
constexpr int kElements = 2;

// A plane is a channel of an image, or all of them if `lanes` are interleaved.
struct DensePlanes {
  Divisor<int32_t> lanes, plane_inputs;
  int count, pixels, plane_outputs;
};

template <class T, class Index>
__global__ void gather_dense(const T* grad_output, const Index* indices, T* grad_input,
                             DensePlanes p, IndexCheck::Reporter reporter) {
  const StreamReader read;
  const auto gradient = [&](int element, int64_t index) {
    if (static_cast<uint64_t>(index) >= p.pixels) return reporter.report(index), T{};
    return read(grad_output + (p.plane_inputs.quotient(element) * p.plane_outputs +
                               int(index) * p.lanes.value + p.lanes.divide(element).remainder));
  };
  const int first = thread_index() * kElements;
  if (first + kElements <= p.count) {
    const auto pack = reinterpret<Pack<Index, kElements>>(read.word<kElements>(indices + first));
    Pack<T, kElements> values;
    for (int k = 0; k < kElements; ++k) values[k] = gradient(first + k, pack[k]);
    emit_pack(grad_input + first, values);
  } else if (first < p.count) {
    static_assert(kElements == 2);
    grad_input[first] = gradient(first, indices[first]);
  }
}

// Any strides and sizes.
template <class T>
__global__ void gather(Planes<int64_t> grad_output, Planes<int64_t> indices, T* grad_input,
                       Order<int64_t> order, IndexCheck::Reporter reporter) {
  if (thread_index() >= order.count) return;
  const Position<int64_t> at = order.position(thread_index());
  const int64_t index = read_index(indices, indices.offset(at));
  const bool inside = grad_output.holds(index);
  const int64_t offset = grad_output.offset({at.image, at.channel, inside ? index : 0});
  grad_input[thread_index()] = inside ? fetch(grad_output.as<T>() + offset) : 0;
  if (!inside) reporter.report(index);
}

template <class T>
void launch_gather(const Context& context, const MaxUnpoolBackward& r, const IndexCheck& check) {
  const Image &g = r.grad_output, &indices = r.indices, &result = r.grad_input;
  const bool last = g.channels_last() || result.channels_last();
  const int64_t lanes = last ? g.channels : 1, count = result.elements();
  const auto packs = [](const Array& a) {
    return is_aligned(a.data, kElements * size_of(a.dtype));
  };
  if (is_dense(g, last) && is_dense(indices, last) && fit_32_bits(g, indices) && packs(indices) &&
      packs(result)) {
    const DensePlanes p{lanes, indices.pixels() * lanes, int(count), int(g.pixels()),
                        int(g.pixels() * lanes)};
    with_type<int32_t, int64_t>(indices.dtype, [&]<class Index>(Index) {
      launch(context, gather_dense<T, Index>, cover(divide_up(count, kElements)), g.as<T>(),
             indices.as<Index>(), result.as<T>(), p, check.reporter());
    });
  } else {
    launch(context, gather<T>, cover(count), g, indices, result.as<T>(),
           {result, result.channels_last()}, check.reporter());
  }
}

}  // namespace

void run(const Context& context, const MaxUnpoolBackward& r) {
  const IndexCheck check(context, r.check_indices);
  with_type<std::uint16_t, std::uint32_t, uint64_t>(
      bits_dtype(r.grad_input.dtype), [&]<class T>(T) { launch_gather<T>(context, r, check); });
  if (const auto index = check.bad_index()) fail_outside_plane(*index, r.grad_output.pixels());
}

}  // namespace pyops::cuda
