// Adds a block's column gradients to the input's gradient, with few atomics.
//
// The taps of neighbouring points land on the same pixels several times over, and the L2 cache's
// rate of atomics would bound the whole pass. So the block sorts its corners by pixel, in shared
// memory. Groups of lanes then walk equal stretches of that list, sum in registers, and touch
// global memory only where the pixel changes. The sort is by a hash that is exact for a patch of
// the image: far-flung offsets merge less, and need no special care.
#pragma once

#include "cuda/deform_conv/sampler.cuh"

namespace pyops::cuda::deform {

// One corner of one site of a block.
struct Entry {
  std::uint16_t bits;

  static __device__ __forceinline__ Entry of(int site, int plane, int corner) {
    return {std::uint16_t(site << 3 | plane << 2 | corner)};
  }
  __device__ __forceinline__ int slot() const { return (bits >> 3) / kTile; }
  __device__ __forceinline__ int row() const { return (bits >> 3) % kTile; }
  __device__ __forceinline__ int plane() const { return bits >> 2 & 1; }
  __device__ __forceinline__ int corner() const { return bits & 3; }
};

// The column gradients of a block, in shared memory: [point][slot][channel].
struct ColumnGradients {
  // The padding lets tensor-core results and the pieces of two neighbouring rows avoid each other.
  static PYOPS_INLINE int pitch(int warpgroups) { return warpgroups * kTile + 4; }

  __device__ __forceinline__ float* row(int point) const {
    return values + point * pitch(blockDim.x / kWarpgroup);
  }

  float* values;
};

class Merger {
 public:
  // A patch of pixels with a bin each: a tile and a margin of a few pixels for its offsets.
  static constexpr int kPatchWidth = 32, kPatchBins = kPatchWidth * 16;

  static PYOPS_INLINE int list_bytes(const Tiling& tiling, int warpgroups) {
    return warpgroups * tiling.slots_per_unit * kTile * (tiling.volume() ? 8 : 4) * sizeof(Entry);
  }

  // What `sort` needs while it runs.
  static PYOPS_INLINE int scratch_bytes(const Tiling& tiling, int warpgroups) {
    return (bin_count(tiling) + kWarp) * sizeof(unsigned) + list_bytes(tiling, warpgroups);
  }

  __device__ __forceinline__ Merger(const Tiling& tiling, const Sites& sites, const Slot* slots,
                                    Entry* list)
      : tiling_(tiling), sites_(sites), slots_(slots), list_(list) {}

  // A counting sort by the whole block, of sites that its threads may still be writing. If
  // `stable`, the list is the same on every run.
  __device__ __forceinline__ void sort(unsigned* bins, bool stable) {
    const int count = bin_count(tiling_);
    Entry* const unordered = stable ? reinterpret_cast<Entry*>(bins + count + kWarp) : list_;
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x) store_pack(bins + i, Piece{});
    __syncthreads();
    for_each_corner([&](int bin, Entry) { atomicAdd(bins + bin, 1); });
    __syncthreads();
    place_bins(bins, count);
    __syncthreads();
    for_each_corner(
        [&](int bin, Entry entry) { unordered[atomicAdd(bins + bin, 1) & 0xffff] = entry; });
    __syncthreads();
    if (!stable) return;
    for_each_corner([&](int bin, Entry entry) {
      const int first = bins[bin] >> 16, end = bins[bin] & 0xffff;
      int place = first;
#pragma unroll 1
      for (int i = first; i < end; ++i) place += unordered[i].bits < entry.bits;
      list_[place] = entry;
    });
    __syncthreads();
  }

  // Calls target.add(target.find(pixel, slot), channel, sums) for packs of Target::kWidth channels.
  template <class Target>
  __device__ __forceinline__ void add_to(const Target& target, ColumnGradients gradients) const {
    constexpr int kWidth = Target::kWidth, kPacks = kShortestRun / kWidth;
    const int lanes_shift = max(tiling_.run_shift - 3, Target::kFewestLanesShift);
    const int lanes = 1 << lanes_shift, own = (threadIdx.x & (lanes - 1)) * kWidth;
    const int walkers = blockDim.x >> lanes_shift;
    const int stretch = (length_ + walkers - 1) / walkers;
    const int first = (threadIdx.x >> lanes_shift) * stretch,
              last = min(first + stretch, length_) - 1;
    if (first > last) return;

    struct Term {
      int pixel, channel, count;
      float weight;
      const float* values;
      typename Target::Place place;
    };
    const auto read = [&](int i) {
      const Entry entry = list_[i];
      const int index = entry.slot() * Sites::kPitch + entry.row();
      const int right = entry.corner() & 1, down = entry.corner() >> 1;
      const Site site = sites_.lower[index];
      const Plane plane = sites_.plane(index, site, entry.plane());
      const Slot& slot = slots_[entry.slot()];
      const int pixel = plane.corners.first() + right + down * tiling_.width.value;
      return Term{pixel,
                  slot.channel,
                  slot.count,
                  side_weight(site.tx, right) * side_weight(site.ty, down) * plane.share,
                  gradients.row(entry.row()) + (entry.slot() << tiling_.run_shift) + own,
                  target.find(pixel, slot)};
    };

    Pack<float, kWidth> sums[kPacks] = {};
    Term term = read(first);
#pragma unroll 2
    for (int i = first; i <= last; ++i) {
      const Term next = read(min(i + 1, last));
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (own + k * lanes * kWidth >= term.count) continue;
        const auto values = load_pack<kWidth>(term.values + k * lanes * kWidth);
        for (int e = 0; e < kWidth; ++e) sums[k][e] = fmaf(term.weight, values[e], sums[k][e]);
      }
      if (i == last || next.pixel != term.pixel || next.channel != term.channel) {
#pragma unroll
        for (int k = 0; k < kPacks; ++k) {
          const int within = own + k * lanes * kWidth;
          if (within < term.count)
            target.add(term.place, term.pixel, term.channel + within, sums[k]);
          sums[k] = {};
        }
      }
      term = next;
    }
  }

 private:
  static PYOPS_INLINE int bin_count(const Tiling& tiling) { return tiling.band_spans * kPatchBins; }

  // Calls action(bin, entry) for this thread's share of the corners that are pixels.
  template <class Action>
  __device__ __forceinline__ void for_each_corner(const Action& action) const {
    const int count = blockDim.x / kWarpgroup * tiling_.slots_per_unit * kTile;
    const int width = tiling_.width.value;
#pragma unroll 1
    for (int item = threadIdx.x; item < count * sites_.planes(); item += blockDim.x) {
      const int plane = item >= count, site = item - plane * count;
      const int slot = site / kTile, index = slot * Sites::kPitch + site % kTile;
      const Corners corners = plane ? sites_.upper[index].corners : sites_.lower[index].corners;
      const int patch = (slots_[slot].span & (tiling_.band_spans - 1)) * kPatchBins;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int pixel = corners.first() + (c & 1) + (c >> 1) * width;
        const unsigned bin =
            pixel + unsigned(tiling_.width.quotient(pixel)) * (kPatchWidth - width);
        if (corners.inside(c)) action(patch + bin % kPatchBins, Entry::of(site, plane, c));
      }
    }
  }

  // Turns each bin's count into its start in the list, in both halves of the word.
  __device__ __forceinline__ void place_bins(unsigned* bins, int count) {
    unsigned* const warp_totals = bins + count;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    unsigned own = 0;
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x) {
      for (const unsigned size : load_pack<4>(bins + i).at) own += size;
    }
    const auto running_sum = [&](unsigned value) {
      for (int step = 1; step < kWarp; step *= 2) {
        const unsigned before = __shfl_up_sync(kAllLanes, value, step);
        if (lane >= step) value += before;
      }
      return value;
    };
    unsigned start = running_sum(own);
    if (lane == kWarp - 1) warp_totals[warp] = start;
    __syncthreads();
    const unsigned total = lane < blockDim.x / kWarp ? warp_totals[lane] : 0;
    const unsigned totals = running_sum(total);
    start += __shfl_sync(kAllLanes, totals - total, warp) - own;
    length_ = __shfl_sync(kAllLanes, totals, kWarp - 1);
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x) {
      const Piece sizes = load_pack<4>(bins + i);
      Piece starts;
      for (int k = 0; k < 4; start += sizes[k++]) starts[k] = start * 0x10001;
      store_pack(bins + i, starts);
    }
  }

  const Tiling& tiling_;
  const Sites& sites_;
  const Slot* slots_;
  Entry* list_;
  int length_ = 0;
};

}  // namespace pyops::cuda::deform
