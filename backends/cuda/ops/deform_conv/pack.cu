// Brings a call's arguments into the forms that the tiled kernels read, in one launch.
//
// A thread moves one octet, which is a piece on one side and eight elements on the other, where the
// L1 cache joins the accesses of neighbouring threads.

#include "cuda/ops/deform_conv/bands.cuh"
#include "cuda/ops/deform_conv/sampler.cuh"
#include "cuda/ops/deform_conv/tiling.cuh"
#include "cuda/runtime/dependent_launch.cuh"

namespace pyops::cuda::deform {
namespace {

constexpr int kClearedPieces = 4;  // by one thread

struct Packing {
  Image upstream;
  Buffers buffers;
  Divisor<int> pairs, group_slots, area, pitch, rows, point_slices, filter_octets;
  Divisor<int> weight_steps, weight_octets;  // padded as the pass needs them
  Divisor<int> slab_steps;                   // in whole rounds
  bool tf32;
};

template <class T>
__device__ __forceinline__ void store_terms(uint4* at, const Pack<T, kOctet>& values, bool tf32) {
  if constexpr (kIsHalf<T>) {
    *at = reinterpret<uint4>(values);
  } else {
    Terms<T> terms = split<T>(values);
    if (tf32) fold_last_term(terms[1], terms[2]);
    for (int t = 0; t < kTerms<T>; ++t) at[t * kSlice] = reinterpret<uint4>(terms[t]);
  }
}

// A thread takes two pixels, which keeps twice the loads in flight. Rows hold whole such twos.
template <class T>
__device__ __forceinline__ void pack_image(const Tiling& tiling, const Packing& op, int index) {
  const Image& input = tiling.layer.input;
  const int width = tiling.plan.width, octet = index & (width - 1), piece = 2 * index - octet;
  const auto [plane, pixel] = op.area.divide(piece >> tiling.width_shift);
  const auto [stacked_group, slab] = tiling.slabs.divide(plane);
  const auto [image, group] = tiling.groups.divide(stacked_group);
  const auto [row, u] = op.pitch.divide(pixel);
  const auto [w, v] = op.rows.divide(row);
  const int x = u - kBorder, y = v - kBorder, z = tiling.layer.dims == 3 ? w - kBorder : 0;
  const Channels channels = tiling.channels(slab * width + octet);
  const bool inside = min(min(x, y), z) >= 0 && image < int(input.batch);
  const T* first = input.as<T>() + image * input.batch_stride + x * input.stride[0] +
                   y * input.stride[1] + z * input.stride[2] +
                   (group * tiling.group_channels.value + channels.first) * input.channel_stride;
  constexpr int kArrays = Corners<T>::kArrays;
  Pack<T, kOctet> values[2];
  for (int p = 0; p < 2; ++p) {
    const int count = inside && x + p < int(input.size[0]) ? channels.count : 0;
    values[p] = gather(first + p * input.stride[0], input.channel_stride, count);
  }
  for (int p = 0; p < 2; ++p) {
    const auto pieces = reinterpret<Pack<uint4, kArrays>>(values[p]);
    for (int i = 0; i < kArrays; ++i) {
      op.buffers.image[i * tiling.plan.pieces + piece + p * width] = pieces[i];
    }
  }
}

template <class T>
__device__ __forceinline__ void pack_upstream(const Tiling& tiling, const Packing& op, int index) {
  const Image& upstream = op.upstream;
  const int row = index % kSlice, point = row / kWarpQuads % 2;
  const auto [stacked_slice, octet] = op.filter_octets.divide(index / kSlice);
  const auto [group, slice] = op.point_slices.divide(stacked_slice);
  const Pair pair =
      tiling.pair(slice * kSlicePairs + row / (2 * kWarpQuads) * kWarpQuads + row % kWarpQuads);
  const T* first = upstream.as<T>() + pair.image * upstream.batch_stride +
                   (group * tiling.plan.filters + octet * kOctet) * upstream.channel_stride +
                   (pair.index() + point) * upstream.stride[0];
  const int count = point < pair.count() && group < tiling.groups.value
                        ? tiling.plan.filters - octet * kOctet
                        : 0;
  store_terms(op.buffers.upstream + int64_t{index / kSlice} * kOctetPieces<T> + row,
              gather(first, upstream.channel_stride, count), op.tf32);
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
  store_terms(op.buffers.weights + to, values, op.tf32);
}

// A thread takes one diagonal of one slot.
template <class T>
__device__ __forceinline__ void pack_bands(const Tiling& tiling, const Packing& op, int index) {
  const Plan& plan = tiling.plan;
  const auto [stacked_slot, d] = tiling.filter_channels.divide(index);
  const auto [group, slot] = op.group_slots.divide(stacked_slot);
  const Tiling::Column column = tiling.column(slot);
  Octet weights = {};
  for (int e = 0; e < kOctet && column.octet < plan.octets; ++e) {
    const int filter = group * plan.filters + column.octet * kOctet + (e ^ d);
    const int at = (filter * plan.band + (e & (plan.band - 1))) * tiling.taps.value + column.tap;
    weights[e] = widen(fetch(tiling.layer.weight.as<T>() + at));
  }
  uint4* const to =
      op.buffers.weights + diagonal_piece(plan, stacked_slot / kQuad, d, slot % kQuad);
  for (int half = 0; half < 2; ++half)
    to[half * kQuad] = reinterpret<Pack<uint4, 2>>(weights)[half];
}

template <class T>
__device__ __forceinline__ void list_blends(const Tiling& tiling, const Source& source,
                                            const Packing& op, int index) {
  const auto [image_tap, pair] = op.pairs.divide(index);
  const auto [offset_group, tap] = tiling.taps.divide(image_tap);
  Locator<T, Variant::flat> locator(source);
  locator.request(tiling.pair(pair), tiling.tap_slot(offset_group, tap));
  for (int p = 0; p < 2; ++p) {
    op.buffers.blends[2 * index + p] =
        reinterpret<uint4>(ListedBlend({source, locator.find(p), pair}));
  }
}

template <class T>
__global__ void pack_arguments(const __grid_constant__ Tiling tiling,
                               const __grid_constant__ Source source,
                               const __grid_constant__ Packing op,
                               const __grid_constant__ Jobs<7> jobs) {
  allow_dependent_launch();
  const Buffers& buffers = op.buffers;
  jobs.run(
      [&](int i) {
        tiling.plan.band ? pack_bands<T>(tiling, op, i) : pack_weights<T>(tiling, op, i);
      },
      [&](int i) {
        if constexpr (kIsHalf<T>) list_blends<T>(tiling, source, op, i);
      },
      [&](int i) { pack_image<T>(tiling, op, i); }, [&](int i) { pack_upstream<T>(tiling, op, i); },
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

}  // namespace

void pack(const Context& context, const DeformLayer& layer, const Image& upstream, const Plan& plan,
          const Buffers& buffers) {
  const int64_t slab_steps = 2 * plan.slab_rounds();
  const int64_t steps = upstream ? plan.slabs * slab_steps : plan.steps;
  const int64_t octets = upstream ? plan.filter_slices() * kQuad : plan.filter_octets();
  const int64_t points = plan.points();
  const int64_t weights =
      layer.groups * (plan.band ? plan.steps * kQuad * plan.band : octets * steps * kSlice);
  const Source source(layer, plan, buffers);
  const Jobs<7> jobs({buffers.weights ? weights : 0,
                      buffers.blends ? source.image_taps * points / 2 : 0,
                      buffers.image ? plan.pieces / 2 : 0,
                      upstream ? layer.groups * points * plan.filter_octets() + kSlice : 0,
                      points / 2, (layer.groups * plan.steps + kSpareSteps) * kQuad,
                      buffers.zeroed_bytes / (kClearedPieces * kPackBytes)});
  const Packing packing{.upstream = upstream,
                        .buffers = buffers,
                        .pairs = points / 2,
                        .group_slots = plan.steps * kQuad,
                        .area = plan.area,
                        .pitch = plan.pitch,
                        .rows = plan.rows,
                        .point_slices = plan.point_slices(),
                        .filter_octets = plan.filter_octets(),
                        .weight_steps = steps,
                        .weight_octets = octets,
                        .slab_steps = slab_steps,
                        .tf32 = source.tf32};
  with_type<float, Half, BFloat16>(layer.input.dtype, [&]<class T>(T) {
    launch(context, pack_arguments<T>, jobs.grid(), {layer, plan}, source, packing, jobs);
  });
}

}  // namespace pyops::cuda::deform
