// The input's gradient in fixed point, so that the order of its atomics does not matter.
//
// `scatter` finds each sum's scale by computing its terms twice, which would repeat a matrix
// product here. A bound needs none: no column gradient of a point exceeds the sum over the filters
// of |upstream| times the filter's largest weight. Each pixel of each segment takes its scale from
// the largest bound that reaches it, so a faint region keeps its precision next to a strong one.
// Infinities and NaN are left out of the bounds, and added as floats: their order never matters.
#pragma once

#include <cfloat>

#include "cuda/deform_conv/cell.cuh"
#include "cuda/deform_conv/tiling.cuh"
#include "cuda/scatter.cuh"

namespace pyops::cuda::deform {

struct ExactSums {
  unsigned long long* limbs;  // laid out as the float sums; null if those are all there is
  const unsigned* bounds;     // [image][pixel][segment]
  FixedPoint<float> fixed;
};

template <class T>
__device__ __forceinline__ float finite_magnitude(T value) {
  const float magnitude = fabsf(widen(value));
  return magnitude <= FLT_MAX ? magnitude : 0;
}

// A warp for each filter.
template <class T>
__global__ void find_filter_peaks(const T* weight, int filters, int filter_size, float* peaks) {
  const int64_t filter = thread_index() / kWarp;
  if (filter >= filters) return;
  float peak = 0;
#pragma unroll 8
  for (int i = threadIdx.x % kWarp; i < filter_size; i += kWarp) {
    peak = fmaxf(peak, finite_magnitude(fetch(weight + filter * filter_size + i)));
  }
  for (int step = kWarp / 2; step; step /= 2)
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
  if (threadIdx.x % kWarp == 0) peaks[filter] = peak;
}

inline constexpr int kMarkingWarps = 8;

// A block finds the bounds of 32 points of one group, and leaves them at the last corner of each
// cell that they sample, in `marks`: [image][segment][pixel]. Its warps share filters, then taps.
template <class T>
__global__ void __launch_bounds__(kMarkingWarps* kWarp)
    mark_cells(const __grid_constant__ Tiling tiling, Image upstream, const float* peaks,
               Divisor<int> patches, Divisor<int> groups, unsigned* marks) {
  __shared__ float shares[kMarkingWarps][kWarp];
  const DeformLayer& layer = tiling.layer;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const auto [rest, patch] = patches.divide(blockIdx.x);
  const auto [image, group] = groups.divide(rest);
  const OutputPoint point = tiling.point(patch * kWarp + lane);
  const T* values =
      upstream.as<T>() + image * upstream.batch_stride + max(point.index, 0) * upstream.stride[0];
  const int filters = tiling.plan.filters;
  float bound = 0;
#pragma unroll 8
  for (int f = group * filters + warp; f < (group + 1) * filters; f += kMarkingWarps) {
    bound += finite_magnitude(fetch(values + f * upstream.channel_stride)) * fetch(peaks + f);
  }
  shares[warp][lane] = bound;
  __syncthreads();
  if (point.index < 0) return;
  bound = 0;
  for (const auto& share : shares) bound += share[lane];

  const int points = tiling.points.count,
            size[3] = {int(layer.input.size[0]), int(layer.input.size[1]),
                       int(layer.input.size[2])};
#pragma unroll 1
  for (int index = warp; index < tiling.slots.count; index += kMarkingWarps) {
    const Slot slot = tiling.slot(group, index);
    if (slot.start > 0) continue;
    const int64_t first = (image * layer.offset_groups * tiling.taps + slot.offset_tap) * points;
    const float mask = finite_magnitude(mask_at<T>(layer, first + point.index));
    const auto cell =
        locate<T, int>(layer, first * layer.dims + point.index, points,
                       {point.origin[0] + slot.shift[0], point.origin[1] + slot.shift[1],
                        point.origin[2] + slot.shift[2]});
    if (!cell.inside) continue;
    int64_t at = image * tiling.plan.segments + slot.segment;
    for (int a = 2; a >= 0; --a) at = at * size[a] + min(cell.first[a] + 1, size[a] - 1);
    atomicMax(marks + at, __float_as_uint(fminf(bound, FLT_MAX) * mask));
  }
}

// A pixel's bound is the largest mark of the cells that it is a corner of.
__global__ void gather_marks(const unsigned* marks, int64_t count, Divisor<int64_t> segments,
                             Divisor<int64_t> pixels, Divisor<int> width, Divisor<int> height,
                             unsigned* bounds) {
  if (thread_index() >= count) return;
  const auto [rest, segment] = segments.divide(thread_index());
  const auto [image, pixel] = pixels.divide(rest);
  const auto [row, x] = width.divide(pixel);
  const int area = width.value * height.value;
  const int right = x + 1 < width.value;
  const int down = height.divide(row).remainder + 1 < height.value ? width.value : 0;
  const int behind = pixel + area < pixels.value ? area : 0;
  marks += (image * segments.value + segment) * pixels.value + pixel;
  unsigned bound = 0;
#pragma unroll 1
  for (int plane = 0; plane <= behind; plane += area) {
    for (int c = 0; c < 4; ++c)
      bound = max(bound, marks[plane + (c & 1) * right + (c >> 1) * down]);
  }
  bounds[thread_index()] = min(bound, __float_as_uint(FLT_MAX));
}

// A thread for every four sums.
__global__ void add_limbs(ExactSums exact, int64_t count, Divisor<int64_t> segment, float* sums) {
  const int64_t first = 4 * thread_index();
  if (first >= count) return;
  const unsigned bound = exact.bounds[segment.quotient(first)];
  const auto limbs = fetch_pack<4>(reinterpret_cast<const long long*>(exact.limbs) + first);
  Pack<float, 4> total = load_pack<4>(sums + first);
  for (int e = 0; e < 4; ++e) total[e] += exact.fixed.decode({limbs[e]}, bound);
  store_pack(sums + first, total);
}

// Has queue(exact) launch the kernel that adds to the limbs, and then adds those to `sums`.
template <class T, class Queue>
void add_exactly(const Context& context, const DeformConvBackward& op, const Tiling& tiling,
                 float* sums, Queue&& queue) {
  const Plan& plan = tiling.plan;
  const Image& input = op.input;
  const int64_t scales = input.batch * input.pixels() * plan.segments;
  const int64_t count = scales * plan.padded_segment;
  const Workspace<unsigned long long> limbs(context, count);
  const Workspace<unsigned> bounds(context, scales);
  const Workspace<float> peaks(context, op.filters);

  // The marks borrow the memory of the limbs.
  unsigned* const marks = reinterpret_cast<unsigned*>(limbs.get());
  submit(context, Clear{marks, scales * sizeof(unsigned)});
  launch(context, find_filter_peaks<T>, cover(op.filters * kWarp), op.weight.as<T>(), op.filters,
         input.channels / op.groups * op.taps(), peaks.get());
  const int64_t patches = divide_up(op.points(), kWarp);
  launch(context, mark_cells<T>, {input.batch * op.groups * patches, kMarkingWarps * kWarp}, tiling,
         op.grad_output, peaks.get(), patches, op.groups, marks);
  launch(context, gather_marks, cover(scales), marks, scales, plan.segments, input.pixels(),
         input.size[0], input.size[1], bounds.get());

  submit(context, Clear{limbs.get(), count * sizeof(unsigned long long)});
  const ExactSums exact{limbs.get(), bounds.get(), FixedPoint<float>(op.points() * op.taps())};
  queue(exact);
  launch(context, add_limbs, cover(count / 4), exact, count, plan.padded_segment, sums);
}

}  // namespace pyops::cuda::deform
