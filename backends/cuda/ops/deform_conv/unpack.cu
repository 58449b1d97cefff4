// Turns the sums that the tiled kernels left into a call's gradients, in one launch.

#include "cuda/ops/deform_conv/tiling.cuh"
#include "cuda/ops/deform_conv/totals.cuh"

namespace pyops::cuda::deform {
namespace {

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
  const Channels channels = tiling.channels(octet);
  const int channel = group * tiling.group_channels.value + channels.first;
  const Octet sums = op.totals.read(tiling.first_piece(stacked_group, octet) + at * plan.width);
  const auto values = narrow<T>(sums);
  T* to = result.as<T>() + image * result.batch_stride + pixel * result.stride[0] +
          channel * result.channel_stride;
  if (last && channels.count == kOctet && is_aligned(to)) return emit_pack(to, values);
  for (int e = 0; e < kOctet; ++e) {
    if (e < channels.count) to[e * result.channel_stride] = values[e];
  }
}

// Always in the same order.
template <class Total>
__device__ __forceinline__ float add_parts(const float* first, int parts, int64_t stride) {
  constexpr int kBatch = 8;  // loads in flight
  Total total = 0;
#pragma unroll 1
  for (; parts > 0; parts -= kBatch, first += kBatch * stride) {
    float sum = 0;
    for (const float part : gather(first, stride, parts).at) sum += part;
    total += sum;
  }
  return total;
}

__device__ __forceinline__ void unpack_weight(const Tiling& tiling, const Unpacking& op,
                                              int index) {
  const Plan& plan = tiling.plan;
  const auto [rest, tap] = tiling.taps.divide(index);
  auto [filter, channel] = tiling.filter_channels.divide(rest);
  // Tensor cores summed each merged group whole, and only its bands are wanted.
  if (plan.band) channel += filter & (plan.filters - plan.band);
  const auto [segment, within] = tiling.segment.divide(channel);
  const int slot = tiling.slot_index({segment * plan.segment_octets + within / kOctet, tap});
  const int64_t columns = plan.rounds() * kSide;
  const float sum =
      add_parts<double>(op.buffers.parts + filter * columns + slot * kOctet + within % kOctet,
                        plan.weight_parts, tiling.layer.filters * columns);
  op.weight[index] = op.first ? sum : op.weight[index] + sum;
}

template <class T>
__global__ void unpack_gradients(const __grid_constant__ Tiling tiling,
                                 const __grid_constant__ Unpacking op,
                                 const __grid_constant__ Jobs<4> jobs) {
  const auto unpack_taps = [&](const Array& result, const float* parts, int count, int i) {
    const float sum = add_parts<float>(parts + i, tiling.plan.tap_parts, count);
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

void unpack(const Context& context, const DeformConvBackward& op, const Plan& plan,
            const Buffers& buffers, bool first) {
  const Image& input = op.input;
  const int samples = input.batch * op.offset_groups * op.taps() * op.points();
  const int64_t runs = divide_up(input.pixels(), kRun);
  const Jobs<4> jobs(
      {op.grad_weight ? op.filters * plan.filter_channels(op) * op.taps() : 0,
       buffers.offset_parts ? samples * op.dims : 0, buffers.mask_parts ? samples : 0,
       op.grad_input ? input.batch * op.groups * plan.slabs * runs * kRun * plan.width : 0});
  const Unpacking unpacking{.totals = {op, plan, buffers},
                            .buffers = buffers,
                            .input = op.grad_input,
                            .offset = op.grad_offset,
                            .mask = op.grad_mask,
                            .weight = op.grad_weight.as<float>(),
                            .first = first,
                            .samples = samples,
                            .pixel_runs = runs,
                            .width = input.size[0],
                            .height = input.size[1]};
  with_type<float, Half, BFloat16>(input.dtype, [&]<class T>(T) {
    launch(context, unpack_gradients<T>, jobs.grid(), {op, plan}, unpacking, jobs);
  });
}

}  // namespace pyops::cuda::deform
