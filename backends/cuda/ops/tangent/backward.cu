// Both gradients of the samples' rate of change, in one visit to each tap. teams.cuh shares out the
// work.
//
// A lane takes the product of the upstream gradient with a tap once, and weighs it for every axis.
// It adds to the image's gradient by atomics: floats, doubles where sums may run long, or integers
// in fixed point if the call is deterministic. Each block sums its share of a matrix's gradient,
// and the shares are then added in an order that depends on the shapes alone.
#include "cuda/accumulate/packs.cuh"
#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/tangent/passes.hpp"
#include "cuda/ops/tangent/teams.cuh"

namespace pyops::cuda {
namespace tangent {
namespace {

template <class Real>
struct Gradients {
  Image upstream;
  Image sums;               // of the image's gradient, or null
  Accumulator<Real> exact;  // takes the terms instead, unless its pass is the `only` one
  Array by_points;          // the grid's gradient, each block's share of a matrix's, or null
  bool hopper;
};

template <class Real, int kPack>
__device__ __forceinline__ void add_terms(const Gradients<Real>& to, int64_t index, Real weight,
                                          const Real (&upstream)[kPack]) {
  if (to.exact.pass != Accumulator<Real>::Pass::only) {
    for (int i = 0; i < kPack; ++i) to.exact.add_by_call(index + i, weight * upstream[i]);
    return;
  }
  with_sums(to.sums, 0, [&]<class Sum>(Sum* sums) {
    Pack<Sum, kPack> terms;
    for (int i = 0; i < kPack; ++i) terms[i] = weight * upstream[i];
    atomic_add(sums + index, terms, to.hopper);
  });
}

// The gradient of a point's position, with its rate of change.
template <class Real>
struct Slopes {
  Dual<Real> along[3] = {};

  __device__ __forceinline__ void add(const TapWeight<Real>& tap, Real product, int dims) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      if (a == dims) break;
      along[a].value += weighted(tap.slope[a].value, product);
      along[a].change += weighted(tap.slope[a].change, product);
    }
  }
};

// The whole block calls this. `shares` is (blocks, entries).
template <int kDims, class Real>
__device__ __noinline__ void sum_matrix_share(const Field<Real>& field, Teams::Member own,
                                              Slopes<Real> slopes, Array shares) {
  constexpr int kColumns = kDims + 1;
  const Geometry<double>& geometry = *field.geometry;
  const MatrixPoint<kDims> at(field, own.image, own.point);
  double values[kDims], changes[kDims], by_row[kColumns], more[kColumns] = {};
  for (int a = 0; a < kDims; ++a) {
    values[a] = slopes.along[a].value, changes[a] = slopes.along[a].change;
  }
  geometry.pull_back(changes, at.position, at.inverse, by_row);
  if (geometry.projective) {
    at.motion(field, own.image).pull_back_change(geometry, values, at.position, at.inverse, more);
  }

  __shared__ Real sums[kPointThreads / kWarp][kMostEntries];
  const int entries = (kDims + geometry.projective) * kColumns;
#pragma unroll
  for (int e = 0; e < kColumns * kColumns; ++e) {
    if (e == entries) break;
    const int r = e / kColumns, b = e % kColumns;
    const double factor = b < kDims ? geometry.output.coordinate(b, at.pixel[b]) : 1;
    const Real sum = team_sum(own.live ? Real((by_row[r] + more[r]) * factor) : 0);
    if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp][e] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= entries) return;
  Real total = 0;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) total += sums[warp][threadIdx.x];
  write_element(shares, int64_t{blockIdx.x} * entries + threadIdx.x, total);
}

template <class F, class Real = typename F::Real>
__global__ void __launch_bounds__(kPointThreads)
    differentiate_changes(const __grid_constant__ Field<Real> field,
                          const __grid_constant__ Teams teams, const __grid_constant__ Image input,
                          const __grid_constant__ Gradients<Real> to) {
  constexpr int kPack = F::kPack;
  const auto own = teams.member();
  const typename F::Point point(field, own.image, own.point);
  const Image& upstream = to.upstream;
  const int64_t sample = own.image * upstream.batch_stride + own.point * upstream.stride[0];
  const bool sloped = to.by_points && to.exact.last;
  Slopes<Real> slopes;
#pragma unroll 1
  for (int64_t c = own.lane * kPack; own.live && c < input.channels; c += teams.lanes * kPack) {
    Real grads[kPack] = {}, total = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (c + i >= input.channels) break;
      total += grads[i] = read_element<Real>(upstream, sample + (c + i) * upstream.channel_stride);
    }
    const auto plane = [&](const Image& image) {
      return own.image * image.batch_stride + c * image.channel_stride;
    };
    // In two rounds, so that no load waits behind an atomic.
    if (sloped) {
      slopes.add(point.background, total, point.dims);
      point.each_tap([&](const TapWeight<Real>& tap, const auto& offset) {
        const auto pixel = fetch_pack<kPack>(input.as<Real>() + plane(input) + offset(input));
        Real product = grads[0] * pixel[0];
        for (int i = 1; i < kPack; ++i) product += grads[i] * pixel[i];
        slopes.add(tap, product, point.dims);
      });
    }
    if (to.sums) {
      point.each_tap([&](const TapWeight<Real>& tap, const auto& offset) {
        const Real weight = tap.weight.change;
        if (weight != 0) add_terms(to, plane(to.sums) + offset(to.sums), weight, grads);
      });
    }
  }
  if (!sloped) return;
  if (field.geometry) {
    return point.dims == 2 ? sum_matrix_share<2>(field, own, slopes, to.by_points)
                           : sum_matrix_share<3>(field, own, slopes, to.by_points);
  }
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    if (a == point.dims) break;
    const Real sum = teams.sum(slopes.along[a].change);
    const int64_t number = own.image * upstream.pixels() + own.point;
    if (own.live && own.lane == 0) write_element(to.by_points, number * point.dims + a, sum);
  }
}

// A pixel may get a tap from every point under `border`, which piles points on the corners, and
// from a matrix.
template <class Request>
bool sums_run_long(const Request& call) {
  const bool may_pile_up = std::is_same_v<Request, WarpSecond> || call.padding == Padding::border;
  return taps_per_pixel(call) * (may_pile_up ? call.input.pixels() : 1) > kMostFloatTerms;
}

template <class Request>
void differentiate(const Context& context, const Request& call, const Teams& teams,
                   const Array& by_points) {
  Image input = call.input;
  const Scratch copy = by_points ? teams.stage(context, input, call.coordinate) : Scratch();
  const Image& result = call.grad_input;
  const DType dtype = !call.deterministic && sums_run_long(call) ? DType::f64 : call.coordinate;
  const Scratch room =
      result && !teams.take(result, dtype) ? teams.room_for(context, result, dtype) : Scratch();
  const Image& sums = room ? room : result;
  const std::size_t bytes = room ? room.bytes : result.elements() * size_of(dtype);

  with_form(call, teams, [&]<class F>(F) {
    using Real = typename F::Real;
    const auto queue = [&](const Accumulator<Real>& exact) {
      launch(context, differentiate_changes<F>, teams.grid(), field_of<Real>(call, call.direction),
             teams, input, {call.grad_output, sums, exact, by_points, device_of(context).hopper});
    };
    if (result && call.deterministic) {
      const int64_t terms = call.input.batch * call.points() * taps_per_point(call);
      return scatter(context, sums.as<Real>(), bytes / sizeof(Real), true, terms, queue);
    }
    if (result) run(context, Clear{sums.data, bytes});
    queue({});
  });
  if (room) run(context, image_copy(room, result));
}

}  // namespace

void find_gradients(const Context& context, const WarpSecond& call) {
  const Teams teams(context, call);
  if (!call.grad_matrix) return differentiate(context, call, teams, {});
  const int64_t blocks = teams.grid().blocks, each = blocks / call.matrices,
                entries = call.entries();
  const Workspace<char> memory(context, blocks * entries * size_of(call.grad_matrix.dtype));
  const Array shares{memory.get(), call.grad_matrix.dtype};
  differentiate(context, call, teams, shares);
  Loop kept[] = {{entries, 1, 1}, {call.matrices, each * entries, entries}};
  Loop summed[] = {{each, entries, 0}};
  run(context, Sum{{shares, call.grad_matrix, make_loops(kept)}, make_loops(summed)});
}

}  // namespace tangent

void run(const Context& context, const GridSampleSecond& request) {
  tangent::differentiate(context, request, tangent::Teams(context, request), request.grad_grid);
}

}  // namespace pyops::cuda
