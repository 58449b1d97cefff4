// Brings a call's arguments into the forms that the tiled kernels read, and their sums back.
//
// Each direction is one launch. A thread moves one octet, which is a piece on one side and eight
// elements on the other, where the L1 cache joins the accesses of neighbouring threads.

#include <utility>

#include "cuda/deform_conv/sampler.cuh"
#include "cuda/deform_conv/tiling.cuh"
#include "cuda/deform_conv/totals.cuh"
#include "cuda/follow.cuh"

namespace pyops::cuda::deform {
namespace {

// ---- Packing ----

constexpr int kClearedPieces = 4;  // by one thread

struct Packing {
  Image upstream;
  Buffers buffers;
  Divisor<int> pairs, group_slots, area, pitch, rows, point_slices, filter_octets;
  Divisor<int> weight_steps, weight_octets;  // padded as the pass needs them
  Divisor<int> slab_steps;                   // in whole rounds
};

// Zeros follow the first `count`.
template <class T>
__device__ __forceinline__ Pack<T, kOctet> gather(const T* first, int64_t stride, int count) {
  if (stride == 1 && count >= kOctet && is_aligned(first)) return fetch_pack<kOctet>(first);
  Pack<T, kOctet> values;
  for (int e = 0; e < kOctet; ++e) values[e] = e < count ? fetch(first + e * stride) : T{};
  return values;
}

template <class T>
__device__ __forceinline__ void store_terms(uint4* at, const Pack<T, kOctet>& values) {
  if constexpr (kIsHalf<T>) {
    *at = reinterpret<uint4>(values);
  } else {
    const Terms<T> terms = split<T>(values);
    for (int t = 0; t < kTerms<T>; ++t) at[t * kSlice] = reinterpret<uint4>(terms[t]);
  }
}

template <class T>
__device__ __forceinline__ void pack_image(const Tiling& tiling, const Packing& op, int piece) {
  const Image& input = tiling.layer.input;
  const auto [plane, pixel] = op.area.divide(piece >> tiling.width_shift);
  const auto [stacked_group, slab] = tiling.slabs.divide(plane);
  const auto [image, group] = tiling.groups.divide(stacked_group);
  const auto [row, u] = op.pitch.divide(pixel);
  const auto [w, v] = op.rows.divide(row);
  const int x = u - kBorder, y = v - kBorder, z = tiling.layer.dims == 3 ? w - kBorder : 0;
  const int width = tiling.plan.width;
  const Channels channels = tiling.channels(slab * width + (piece & (width - 1)));
  const bool inside = min(min(x, y), z) >= 0 && x < int(input.size[0]) && image < int(input.batch);
  const T* first = input.as<T>() + image * input.batch_stride + x * input.stride[0] +
                   y * input.stride[1] + z * input.stride[2] +
                   (group * tiling.group_channels.value + channels.first) * input.channel_stride;
  const auto pieces = reinterpret<Pack<uint4, sizeof(T) / 2>>(
      gather(first, input.channel_stride, inside ? channels.count : 0));
  for (int i = 0; i < sizeof(T) / 2; ++i)
    op.buffers.image[i * tiling.plan.pieces + piece] = pieces[i];
}

template <class T>
__device__ __forceinline__ void pack_upstream(const Tiling& tiling, const Packing& op, int index) {
  const Image& upstream = op.upstream;
  const int row = index % kSlice, point = row / 8 % 2;
  const auto [stacked_slice, octet] = op.filter_octets.divide(index / kSlice);
  const auto [group, slice] = op.point_slices.divide(stacked_slice);
  const Pair pair = tiling.pair(slice * (kSlice / 2) + row / 16 * 8 + row % 8);
  const T* first = upstream.as<T>() + pair.image * upstream.batch_stride +
                   (group * tiling.plan.filters + octet * kOctet) * upstream.channel_stride +
                   (pair.index() + point) * upstream.stride[0];
  const int count = point < pair.count() && group < tiling.groups.value
                        ? tiling.plan.filters - octet * kOctet
                        : 0;
  store_terms(op.buffers.upstream + int64_t{index / kSlice} * kOctetPieces<T> + row,
              gather(first, upstream.channel_stride, count));
}

// A thread takes eight filters of one column. Those are an operand's columns in the forward pass,
// and positions along its inner axis in the backward one.
template <class T>
__device__ __forceinline__ void pack_weights(const Tiling& tiling, const Packing& op, int index) {
  const Plan& plan = tiling.plan;
  const int position = index % kSlice;
  const auto [stacked_octet, padded_step] = op.weight_steps.divide(index / kSlice);
  const auto [group, octet] = op.weight_octets.divide(stacked_octet);
  int step = padded_step, to;
  bool exists = true;
  if (op.upstream) {
    const auto [slab, within] = op.slab_steps.divide(padded_step);
    step = slab * plan.slab_steps + within;
    exists = within < plan.slab_steps;
    const int round = (group * op.weight_steps.value + padded_step) / 2;
    const int column = padded_step % 2 * kSlice + position;
    to = (round * plan.filter_slices() + octet / kQuad) * kOperandPieces<T> +
         column / kOctet * kOctetPieces<T> + octet % kQuad * kOctet + column % kOctet;
  } else {
    const int octets = plan.filter_sides * kSide / kOctet;
    const int block = group * plan.filter_blocks + octet / octets;
    to = ((block * plan.steps + step) * octets + octet % octets) * kOctetPieces<T> + position;
  }

  const Holder holder = holder_of(position);
  const Tiling::Column column = tiling.column(step * kQuad + holder.lane);
  const Channels channels = tiling.channels(column.octet);
  exists &= holder.element < channels.count;
  const int filter_size = tiling.group_channels.value * tiling.taps.value;
  const T* weights = tiling.layer.weight.as<T>() + group * plan.filters * filter_size +
                     (channels.first + holder.element) * tiling.taps.value + column.tap;
  Pack<T, kOctet> values;
  for (int e = 0; e < kOctet; ++e) {
    const Holder inner = holder_of(octet % kQuad * kOctet + e);
    const int filter = op.upstream ? octet / kQuad * kSlice + inner.lane * kOctet + inner.element
                                   : octet * kOctet + e;
    values[e] = exists && filter < plan.filters ? fetch(weights + filter * filter_size) : T{};
  }
  store_terms(op.buffers.weights + to, values);
}

template <class T>
__device__ __forceinline__ void list_blends(const Tiling& tiling, const Source& source,
                                            const Packing& op, int index) {
  const auto [image_tap, pair] = op.pairs.divide(index);
  const auto [offset_group, tap] = tiling.taps.divide(image_tap);
  Locator<T, true> locator(source);
  locator.request(tiling.pair(pair), tiling.tap_slot(offset_group, tap));

  for (int p = 0; p < 2; ++p) {
    op.buffers.blends[2 * index + p] = reinterpret<uint4>(Blend(source, locator.find(p), pair));
  }
}

// A warp for each filter.
template <class T>
__device__ __forceinline__ void find_peak(const Tiling& tiling, float* peaks, int index) {
  const int filter = index / kWarp, size = tiling.group_channels.value * tiling.taps.value;
  float peak = 0;
#pragma unroll 8
  for (int i = index % kWarp; i < size; i += kWarp) {
    peak = fmaxf(peak, finite_magnitude(fetch(tiling.layer.weight.as<T>() + filter * size + i)));
  }
  for (int step = kWarp / 2; step; step /= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
  }
  if (index % kWarp == 0) peaks[filter] = peak;
}

template <class T>
__global__ void pack_arguments(const __grid_constant__ Tiling tiling,
                               const __grid_constant__ Source source,
                               const __grid_constant__ Packing op,
                               const __grid_constant__ Jobs<8> jobs) {
  admit_follower();
  const Buffers& buffers = op.buffers;
  jobs.run([&](int i) { find_peak<T>(tiling, buffers.peaks, i); },
           [&](int i) { pack_weights<T>(tiling, op, i); },
           [&](int i) {
             if constexpr (kIsHalf<T>) list_blends<T>(tiling, source, op, i);
           },
           [&](int i) { pack_image<T>(tiling, op, i); },
           [&](int i) { pack_upstream<T>(tiling, op, i); },
           [&](int i) { buffers.pairs[i] = tiling.pair(i); },
           [&](int i) {
             const auto [group, slot] = op.group_slots.divide(i);
             buffers.slots[i] = tiling.slot(min(group, source.groups - 1), tiling.column(slot));
           },
           [&](int i) {
             const int64_t share = buffers.zeroed_bytes / (kClearedPieces * kPackBytes);
             auto* const pieces = reinterpret_cast<uint4*>(buffers.sums);
             for (int k = 0; k < kClearedPieces; ++k) pieces[k * share + i] = {};
           });
}

// ---- Bounds on the terms of the input's gradient ----

constexpr int kSlicePairs = kSlice / 2, kMarkers = 16;

// No column gradient of a point exceeds the sum over the filters of |upstream| times the filter's
// largest weight. A block finds that for a slice of points, and leaves it at the last corner of
// each of their cells. The threads of a pair share the filters, and then the taps.
template <class T>
__global__ void __launch_bounds__(kSlicePairs* kMarkers)
    mark_cells(const __grid_constant__ Tiling tiling, const __grid_constant__ Source source,
               Divisor<int> point_slices) {
  using Term = std::conditional_t<kIsHalf<T>, T, BFloat16>;
  __shared__ float shares[kMarkers][2][kSlicePairs];
  const Plan& plan = source.plan;
  const Buffers& buffers = source.buffers;
  const int own = threadIdx.x % kSlicePairs, marker = threadIdx.x / kSlicePairs;
  const auto [group, slice] = point_slices.divide(blockIdx.x);
  const Pair pair = source.pair(slice * kSlicePairs + own);

  float bounds[2] = {};
#pragma unroll 1
  for (int octet = marker; octet < plan.filter_octets(); octet += kMarkers) {
    const uint4* first = buffers.upstream + own / 8 * 16 + own % 8 +
                         int64_t{blockIdx.x * plan.filter_octets() + octet} * kOctetPieces<T>;
    const int filter = octet * kOctet;
    const Octet peaks =
        gather(buffers.peaks + group * plan.filters + filter, 1, plan.filters - filter);
    for (int p = 0; p < 2; ++p) {
      const auto values = reinterpret<Pack<Term, kOctet>>(__ldg(first + 8 * p));
      for (int e = 0; e < kOctet; ++e) bounds[p] += finite_magnitude(values[e]) * peaks[e];
    }
  }
  for (int p = 0; p < 2; ++p) shares[marker][p][own] = std::exchange(bounds[p], 0);
  __syncthreads();
  for (const auto& share : shares) bounds[0] += share[0][own], bounds[1] += share[1][own];

  unsigned* const marks = buffers.marks + (pair.image * source.groups + group) * plan.area +
                          plan.lead + plan.lead / kBorder;
  Locator<T, false> locator(source);
#pragma unroll 1
  for (int i = marker; i < tiling.group_segments * tiling.taps.value; i += kMarkers) {
    const auto [segment, tap] = tiling.taps.divide(i);
    const Slot slot = tiling.slot(group, {segment * plan.segment_octets, tap});
    locator.request(pair, slot);

#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Cell cell = locator.find(p);
      if (!touches_image<false>(source, cell)) continue;
      unsigned* mark =
          marks + cell.first[2] * source.plane + cell.first[1] * plan.pitch + cell.first[0];
      // Up to the next power of two, which most marks have reached already.
      const unsigned bound =
          __float_as_uint(fminf(bounds[p], FLT_MAX) * finite_magnitude(cell.mask)) | 0x7fffffu;
      if (bound > *mark) atomicMax(mark, bound);
    }
  }
}

// A pixel's bound is the largest mark of the cells that it is a corner of.
__global__ void gather_marks(const unsigned* marks, int count, int pitch, int plane,
                             unsigned* bounds) {
  if (thread_index() >= count) return;
  marks += thread_index();
  unsigned bound = 0;
  for (int c = 0; c < 8; ++c) {
    bound = max(bound, fetch(marks + (c & 1) + (c >> 1 & 1) * pitch + (c >> 2) * plane));
  }
  bounds[thread_index()] = bound;
}

// ---- Unpacking ----

struct Unpacking {
  Totals totals;
  Buffers buffers;
  Image input;
  Array offset, mask;
  float* weight;
  bool first;
  int samples;
  Divisor<int> pixel_runs, width, height;
};

constexpr int kRun = 16;  // pixels in neighbouring lanes, which fill a sector of halves

template <class T>
__device__ __forceinline__ void unpack_input(const Tiling& tiling, const Unpacking& op, int index) {
  const Plan& plan = tiling.plan;
  const Image& result = op.input;
  const int own = index & (kRun * plan.width - 1);
  const bool last = result.channel_stride == 1;
  const auto [plane, run] = op.pixel_runs.divide(index / kRun >> tiling.width_shift);
  const auto [stacked_group, slab] = tiling.slabs.divide(plane);
  const auto [image, group] = tiling.groups.divide(stacked_group);
  const int pixel = run * kRun + (last ? own >> tiling.width_shift : own % kRun);
  const int octet = slab * plan.width + (last ? own & (plan.width - 1) : own / kRun);
  const auto [row, x] = op.width.divide(pixel);
  const auto [z, y] = op.height.divide(row);
  if (z >= int(result.size[2]) || octet >= plan.octets) return;

  const int at = (z * plan.rows + y) * plan.pitch + x;
  const auto values =
      narrow<T>(op.totals.read(tiling.first_piece(stacked_group, octet) + at * plan.width,
                               stacked_group * plan.area + plan.lead + at));
  const Channels channels = tiling.channels(octet);
  T* to = result.as<T>() + image * result.batch_stride + pixel * result.stride[0] +
          (group * tiling.group_channels.value + channels.first) * result.channel_stride;
  if (last && channels.count == kOctet && is_aligned(to)) return emit_pack(to, values);
  for (int e = 0; e < kOctet; ++e) {
    if (e < channels.count) to[e * result.channel_stride] = values[e];
  }
}

// Always in the same order.
__device__ __forceinline__ float add_parts(const float* first, int parts, int64_t stride) {
  constexpr int kBatch = 8;  // loads in flight
  float sum = 0;
#pragma unroll 1
  for (; parts > 0; parts -= kBatch, first += kBatch * stride) {
    for (const float part : gather(first, stride, parts).at) sum += part;
  }
  return sum;
}

__device__ __forceinline__ void unpack_weight(const Tiling& tiling, const Unpacking& op,
                                              int index) {
  const Plan& plan = tiling.plan;
  const auto [rest, tap] = tiling.taps.divide(index);
  const auto [filter, channel] = tiling.group_channels.divide(rest);
  const auto [segment, within] = tiling.segment.divide(channel);
  const int slot = tiling.slot_index({segment * plan.segment_octets + within / kOctet, tap});
  const int64_t columns = plan.rounds() * kSide;
  const float sum = add_parts(op.buffers.parts + filter * columns + slot * kOctet + within % kOctet,
                              plan.weight_parts, tiling.layer.filters * columns);
  op.weight[index] = op.first ? sum : op.weight[index] + sum;
}

template <class T>
__global__ void unpack_gradients(const __grid_constant__ Tiling tiling,
                                 const __grid_constant__ Unpacking op,
                                 const __grid_constant__ Jobs<4> jobs) {
  const auto unpack_taps = [&](const Array& result, const float* parts, int count, int i) {
    const float sum = add_parts(parts + i, tiling.plan.tap_parts, count);
    if (result.dtype == DType::f32) {
      result.as<float>()[i] = sum;
    } else {
      result.as<T>()[i] = narrow<T>(sum);
    }
  };
  jobs.run([&](int i) { unpack_weight(tiling, op, i); },
           [&](int i) {
             unpack_taps(op.offset, op.buffers.offset_parts, op.samples * tiling.layer.dims, i);
           },
           [&](int i) { unpack_taps(op.mask, op.buffers.mask_parts, op.samples, i); },
           [&](int i) { unpack_input<T>(tiling, op, i); });
}

}  // namespace

void pack(const Context& context, const DeformLayer& layer, const Image& upstream, const Plan& plan,
          const Buffers& buffers) {
  const int64_t slab_steps = 2 * plan.slab_rounds();
  const int64_t steps = upstream ? plan.slabs * slab_steps : plan.steps;
  const int64_t octets = upstream ? plan.filter_slices() * kQuad : plan.filter_octets();
  const int64_t points = int64_t{plan.tiles} * kTilePoints;
  const Source source(layer, plan, buffers);
  const Jobs<8> jobs({buffers.peaks ? layer.filters * kWarp : 0,
                      buffers.weights ? layer.groups * octets * steps * kSlice : 0,
                      buffers.blends ? source.image_taps * points / 2 : 0,
                      buffers.image ? plan.pieces : 0,
                      upstream ? layer.groups * points * plan.filter_octets() + kSlice : 0,
                      points / 2, (layer.groups * plan.steps + kSpareSteps) * kQuad,
                      buffers.zeroed_bytes / (kClearedPieces * kPackBytes)});
  const Packing packing{upstream,   buffers,   points / 2,          plan.steps * kQuad,   plan.area,
                        plan.pitch, plan.rows, plan.point_slices(), plan.filter_octets(), steps,
                        octets,     slab_steps};
  with_type<float, Half, BFloat16>(layer.input.dtype, [&]<class T>(T) {
    launch(context, pack_arguments<T>, jobs.grid(), {layer, plan}, source, packing, jobs);
  });
}

void find_bounds(const Context& context, const DeformLayer& layer, const Plan& plan,
                 const Buffers& buffers) {
  const int64_t pixels = layer.input.batch * layer.groups * plan.area + plan.lead;
  const Source source(layer, plan, buffers);
  with_type<float, Half, BFloat16>(layer.input.dtype, [&]<class T>(T) {
    launch(context, mark_cells<T>, {layer.groups * plan.point_slices(), kSlicePairs * kMarkers},
           {layer, plan}, source, plan.point_slices());
  });
  launch(context, gather_marks, cover(pixels), buffers.marks, pixels, plan.pitch,
         source.volume ? source.plane : 0, buffers.bounds);
}

void unpack(const Context& context, const DeformConvBackward& op, const Plan& plan,
            const Buffers& buffers, bool first) {
  const Image& input = op.input;
  const int samples = input.batch * op.offset_groups * op.taps() * op.points();
  const int64_t runs = divide_up(input.pixels(), kRun);
  const Jobs<4> jobs(
      {op.grad_weight ? op.filters * (input.channels / op.groups) * op.taps() : 0,
       buffers.offset_parts ? samples * op.dims : 0, buffers.mask_parts ? samples : 0,
       op.grad_input ? input.batch * op.groups * plan.slabs * runs * kRun * plan.width : 0});
  const Unpacking unpacking{{op, plan, buffers},
                            buffers,
                            op.grad_input,
                            op.grad_offset,
                            op.grad_mask,
                            op.grad_weight.as<float>(),
                            first,
                            samples,
                            runs,
                            input.size[0],
                            input.size[1]};
  with_type<float, Half, BFloat16>(input.dtype, [&]<class T>(T) {
    launch(context, unpack_gradients<T>, jobs.grid(), {op, plan}, unpacking, jobs);
  });
}

}  // namespace pyops::cuda::deform
