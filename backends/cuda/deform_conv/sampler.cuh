// Samples the columns of a tile from a channels-last image.
//
// A warp works out the cells of its 16 points once for each slot, and leaves them in shared memory.
// Its lanes then read whole 16-byte pieces of the corners. Any eight neighbouring lanes read eight
// different pieces of a unit, so whichever pixels those are in, the L1 cache's banks do not clash.
#pragma once

#include "cuda/deform_conv/cell.cuh"
#include "cuda/deform_conv/tiling.cuh"

namespace pyops::cuda::deform {

// The four corners in one plane of a cell.
struct Corners {
  int bits;  // the first one's pixel, then a bit for each that is inside

  __device__ __forceinline__ int first() const { return bits >> 4; }
  __device__ __forceinline__ bool inside(int corner) const { return bits >> corner & 1; }
};

struct alignas(16) Site {
  Corners corners;
  float tx, ty, mask;
};

// What a cell has besides in 3-D.
struct alignas(8) UpperPlane {
  Corners corners;
  float tz;
};

// One plane of a cell, and its share of the sample.
struct Plane {
  Corners corners;
  float tz, share;
};

// Where a lane's piece of a unit lies.
template <class T>
struct Column {
  int index;  // within the unit
  int slot;   // the same
  bool exists;
  const T* channel;  // in the first pixel
};

// The cells of a block, in shared memory: [slot][point], for all its warpgroups.
struct Sites {
  // Two more than a tile, so that the slots that neighbouring lanes read are in different banks.
  static constexpr int kPitch = kTile + 2;

  static PYOPS_INLINE int bytes(const Tiling& tiling, int warpgroups) {
    const int each = sizeof(Site) + (tiling.volume() ? sizeof(UpperPlane) : 0);
    return warpgroups * (kTile * sizeof(OutputPoint) + tiling.slots_per_unit * kPitch * each);
  }

  __device__ __forceinline__ Sites(const Tiling& tiling, void* memory)
      : volume(tiling.volume()), points(static_cast<OutputPoint*>(memory)) {
    const int warpgroups = blockDim.x / kWarpgroup;
    lower = reinterpret_cast<Site*>(points + warpgroups * kTile);
    upper = reinterpret_cast<UpperPlane*>(lower + warpgroups * tiling.slots_per_unit * kPitch);
  }

  __device__ __forceinline__ int planes() const { return volume ? 2 : 1; }

  __device__ __forceinline__ Plane plane(int index, const Site& site, int which) const {
    if (!volume) return {site.corners, 0, site.mask};
    const UpperPlane above = upper[index];
    return {which ? above.corners : site.corners, above.tz,
            site.mask * side_weight(above.tz, which)};
  }

  bool volume;
  OutputPoint* points;
  Site* lower;
  UpperPlane* upper;
};

// A warp's access to the rows of its warpgroup's tile.
template <class T>
class Sampler {
 public:
  static constexpr int kCount = kPackCount<T>;
  using Elements = Pack<T, kCount>;

  __device__ __forceinline__ Sampler(const Tiling& tiling, void* memory)
      : sites(tiling, memory), tiling_(tiling) {}

  // Which of a unit's slots this lane passes to find_cells.
  __device__ __forceinline__ int own_slot() const {
    return threadIdx.x & (tiling_.slots_per_unit - 1);
  }

  __device__ __forceinline__ OutputPoint& point(int row) const {
    return sites.points[warpgroup() * kTile + row];
  }

  __device__ __forceinline__ int site_index(int slot, int row) const {
    return (warpgroup() * tiling_.slots_per_unit + slot) * Sites::kPitch + row;
  }

  static __device__ __forceinline__ int first_row() { return quad_row() & -kWarpRows; }

  // `first` is the place of the tile's first point in Tiling's order.
  __device__ __forceinline__ void start_tile(int image, int first) {
    image_ = image;
    const int row = first_row() + threadIdx.x % kWarpRows;
    if (threadIdx.x % kWarp < kWarpRows) point(row) = tiling_.point(first + row);
  }

  __device__ __forceinline__ void find_cells(const Slot& slot) {
    const DeformLayer& layer = tiling_.layer;
    const int points = tiling_.points.count, width = layer.input.size[0];
    const int height = layer.input.size[1];
    const int64_t tap =
        int64_t{image_} * (int(layer.offset_groups) * tiling_.taps) + slot.offset_tap;
    const int64_t first = tap * points;
    channel_ = slot.channel, count_ = slot.count;
    __syncwarp();
#pragma unroll 1
    for (int i = threadIdx.x % kWarp; i < kWarpRows * tiling_.slots_per_unit; i += kWarp) {
      const int row = first_row() + (i << tiling_.run_shift) / kTile;
      const OutputPoint at = point(row);
      Site site{};
      UpperPlane above{};
      if (at.index >= 0 && slot.count > 0) {
        const float mask = mask_at<T>(layer, first + at.index);
        const auto cell =
            locate<T, int>(layer, first * layer.dims + at.index, points,
                           {at.origin[0] + slot.shift[0], at.origin[1] + slot.shift[1],
                            at.origin[2] + slot.shift[2]});
        const unsigned pixel = (cell.first[2] * height + cell.first[1]) * width + cell.first[0];
        site = {{int(pixel << 4 | (cell.inside & 15))}, cell.fraction[0], cell.fraction[1], mask};
        above = {{int((pixel + width * height) << 4 | cell.inside >> 4)}, cell.fraction[2]};
      }
      sites.lower[site_index(own_slot(), row)] = site;
      if (sites.volume) sites.upper[site_index(own_slot(), row)] = above;
    }
    __syncwarp();
  }

  // Odd rows take each two steps in the opposite order: see the head of this file.
  static __device__ __forceinline__ bool reversed() { return threadIdx.x / 4 % 2; }

  // The piece that this lane takes in step `step` through a unit. A step is a piece for each lane
  // of a quad. The whole warp calls this.
  __device__ __forceinline__ Column<T> column(int step) const {
    const int index = (quad_lane() + 4 * (step ^ reversed())) * kCount;
    const int slot = index >> tiling_.run_shift, within = index - (slot << tiling_.run_shift);
    const int channel = __shfl_sync(kAllLanes, channel_, slot) + within;
    const T* image = static_cast<const T*>(tiling_.image) + image_ * tiling_.image_stride;
    return {index, slot, within < __shfl_sync(kAllLanes, count_, slot), image + channel};
  }

  // Zeros stand for the corners outside.
  __device__ __forceinline__ void load(Elements (&values)[4], const Column<T>& column,
                                       Corners corners) const {
    if (!column.exists) corners.bits = 0;
    const T* first = column.channel + int64_t{corners.first()} * tiling_.pixel_stride;
    for (int c = 0; c < 4; ++c) {
      const T* pixel = first + (c & 1) * tiling_.pixel_stride + (c >> 1) * tiling_.row_stride;
      uint4 bits = {};
      if (corners.inside(c)) bits = __ldg(reinterpret_cast<const uint4*>(pixel));
      values[c] = reinterpret<Elements>(bits);
    }
  }

  // A piece of the column matrix in each of this lane's two rows.
  __device__ __forceinline__ void sample(Piece (&pieces)[2], const Column<T>& column) const {
    const int index = site_index(column.slot, quad_row());
    Pack<float, kCount> sums[2] = {};
#pragma unroll 1
    for (int p = 0; p < sites.planes(); ++p) {
      Elements values[2][4];
      float weights[2][4];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Site site = sites.lower[index + 8 * h];
        const Plane plane = sites.plane(index + 8 * h, site, p);
        load(values[h], column, plane.corners);
        for (int c = 0; c < 4; ++c) {
          weights[h][c] =
              side_weight(site.tx, c & 1) * (side_weight(site.ty, c >> 1) * plane.share);
        }
      }
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int h = k / 4, c = k % 4;
        const auto wide = widen(values[h][c]);
        for (int e = 0; e < kCount; ++e) sums[h][e] = fmaf(weights[h][c], wide[e], sums[h][e]);
      }
    }
    for (int h = 0; h < 2; ++h) pieces[h] = reinterpret<Piece>(narrow<T>(sums[h]));
  }

  Sites sites;

 private:
  static __device__ __forceinline__ int warpgroup() { return threadIdx.x / kWarpgroup; }

  const Tiling& tiling_;
  int image_, channel_, count_;
};

}  // namespace pyops::cuda::deform
