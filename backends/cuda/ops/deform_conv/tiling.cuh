// Where the points, channels and taps of a layer are among its tiles and slots. See plan.hpp.
#pragma once

#include <bit>

#include "cuda/ops/deform_conv/source.cuh"

namespace pyops::cuda::deform {

// Zeros follow the first `count`.
template <class T>
__device__ __forceinline__ Pack<T, kOctet> gather(const T* first, int64_t stride, int count) {
  if (stride == 1 && count >= kOctet && is_aligned(first)) return fetch_pack<kOctet>(first);
  Pack<T, kOctet> values;
  for (int e = 0; e < kOctet; ++e) values[e] = e < count ? fetch(first + e * stride) : T{};
  return values;
}

// Consecutive channels of one group.
struct Channels {
  int first, count;
};

struct Tiling {
  Tiling(const DeformLayer& layer, const Plan& plan)
      : layer(layer),
        plan(plan),
        group_channels(layer.input.channels / layer.groups),
        filter_channels(plan.filter_channels(layer)),
        taps(layer.taps()),
        groups(layer.groups),
        slabs(plan.slabs),
        segment(plan.segment),
        segment_octets(plan.segment_octets),
        group_segments(group_channels.value / plan.segment),
        width_shift(std::countr_zero(unsigned(plan.width))),
        offset_segments_(layer.input.channels / layer.offset_groups / plan.segment),
        slab_slots_(plan.slab_steps * kQuad),
        last_width_(plan.last_width),
        tile_pairs_(plan.tile_pairs),
        kernel_{layer.window[0].kernel, layer.window[1].kernel},
        box_{plan.box[0] / 2, plan.box[1]},
        boxes_{plan.boxes[0], plan.boxes[1], plan.boxes[2]} {}

  __device__ __forceinline__ Pair pair(int index) const {
    const auto [tile, within] = tile_pairs_.divide(index);
    const auto [line, tile_x] = boxes_[0].divide(tile);
    const auto [level, tile_y] = boxes_[1].divide(line);
    const auto [volume, tile_z] = boxes_[2].divide(level);
    const auto [row, u] = box_[0].divide(within);
    const auto [w, v] = box_[1].divide(row);
    const int depth = tile_z * plan.box[2] + w, image = layer.dims == 3 ? volume : depth;
    const int at[3] = {tile_x * plan.box[0] + 2 * u, tile_y * plan.box[1] + v,
                       layer.dims == 3 ? depth : 0};
    const int size[3] = {int(layer.size[0]), int(layer.size[1]), int(layer.size[2])};
    bool exists = w < plan.box[2] && image < int(layer.input.batch);
    for (int a = 0; a < 3; ++a) exists &= at[a] < size[a];
    if (!exists) return {0, 0, {kNowhere}};
    Pair pair{4 * ((at[2] * size[1] + at[1]) * size[0] + at[0]) + min(size[0] - at[0], 2), image};
    for (int a = 0; a < 3; ++a) {
      pair.origin[a] = at[a] * int(layer.window[a].stride) - int(layer.window[a].padding);
    }
    return pair;
  }

  // Of a group. An octet past the last stands for padding.
  struct Column {
    int octet, tap;
  };

  __device__ __forceinline__ Column column(int slot) const {
    const auto [slab, within] = slab_slots_.divide(slot);
    const int tap = slab == plan.slabs - 1 ? last_width_.quotient(within) : within >> width_shift;
    if (tap >= taps.value) return {plan.octets, 0};
    return {slab * plan.width + within - tap * width_of(slab), tap};
  }

  __device__ __forceinline__ int slot_index(Column column) const {
    const int slab = column.octet >> width_shift;
    return slab * slab_slots_.value + column.tap * width_of(slab) + column.octet -
           slab * plan.width;
  }

  __device__ __forceinline__ Channels channels(int octet) const {
    const auto [index, within] = segment_octets.divide(octet);
    const int count = min(kOctet, plan.segment - within * kOctet);
    return {index * plan.segment + within * kOctet, octet < plan.octets ? count : 0};
  }

  // In the copy of one image.
  __device__ __forceinline__ int first_piece(int group, int octet) const {
    const int slab = group * plan.slabs + (octet >> width_shift);
    return (slab * plan.area + plan.lead) * plan.width + (octet & (plan.width - 1));
  }

  __device__ __forceinline__ Slot slot(int group, Column column) const {
    const bool padding = column.octet >= plan.octets;
    if (padding) column.octet = 0;
    const auto [index, within] = segment_octets.divide(column.octet);
    const auto [offset_group, before] = offset_segments_.divide(group * group_segments + index);
    Slot slot = tap_slot(offset_group, column.tap);
    slot.piece = first_piece(group, column.octet);
    slot.part = padding ? -1 : (before * plan.segment_octets + within) >> (__ffs(plan.sharing) - 1);
    if (padding) slot.shift[0] = kNowhere;
    return slot;
  }

  // Enough of a slot to find its cells.
  __device__ __forceinline__ Slot tap_slot(int offset_group, int tap) const {
    const auto [row, x] = kernel_[0].divide(tap);
    const auto [z, y] = kernel_[1].divide(row);
    const auto shift = [&](int a, int at) { return float(at * int(layer.window[a].dilation)); };
    return {0, offset_group * taps.value + tap, {shift(0, x), shift(1, y), shift(2, z)}};
  }

  DeformLayer layer;
  Plan plan;
  Divisor<int> group_channels, filter_channels, taps, groups, slabs, segment, segment_octets;
  int group_segments, width_shift;

 private:
  __device__ __forceinline__ int width_of(int slab) const {
    return slab == plan.slabs - 1 ? plan.last_width : plan.width;
  }

  Divisor<int> offset_segments_, slab_slots_, last_width_, tile_pairs_;
  Divisor<int> kernel_[2], box_[2], boxes_[3];
};

// One launch does several jobs that are too short to be worth one each. Each has its own blocks.
template <int kCount>
class Jobs {
 public:
  static constexpr int kThreads = 256;

  explicit Jobs(const int64_t (&threads)[kCount]) {
    for (int job = 0; job < kCount; ++job) {
      threads_[job] = threads[job];
      first_block_[job + 1] = first_block_[job] + divide_up(threads[job], kThreads);
    }
  }

  Grid grid() const { return {first_block_[kCount], kThreads}; }

  // Takes a function for each job, and calls this thread's with its index in that job.
  template <class... Actions>
  __device__ __forceinline__ void run(const Actions&... actions) const {
    static_assert(sizeof...(actions) == kCount);
    int job = 0;
    const auto attempt = [&](const auto& action) {
      if (blockIdx.x >= first_block_[++job]) return false;
      const int index = (blockIdx.x - first_block_[job - 1]) * kThreads + threadIdx.x;
      if (index < threads_[job - 1]) action(index);
      return true;
    };
    (attempt(actions) || ...);
  }

 private:
  int threads_[kCount], first_block_[kCount + 1] = {};
};

}  // namespace pyops::cuda::deform
