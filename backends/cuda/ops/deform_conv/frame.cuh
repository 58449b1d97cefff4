// Where a block's patch lies: the pixels around its tile, whose gradient it sums in shared memory.
#pragma once

#include "cuda/ops/deform_conv/locator.cuh"

namespace pyops::cuda::deform {

struct PatchPixels {
  PatchPixels(const Plan& plan)
      : width(std::max(plan.patch[0], 1)), height(std::max(plan.patch[1], 1)) {}

  Divisor<int> width, height;
};

struct PatchPixel {
  int at[3];     // in the patch
  int image;     // counted from the tile's first
  int in_image;  // of the copy
};

template <Variant kVariant>
struct Frame {
  // `corner` is the tile's first pair, and `own` this lane's.
  __device__ __forceinline__ Frame(const Source& source, const Pair& corner, const Pair& own) {
    const Plan& plan = source.plan;
    for (int a = 0; a < 3; ++a) {
      const int size = source.size[a], start = int(corner.origin[a]) - plan.margin[a];
      const bool spatial = a < dims_of<kVariant>(source);
      origin[a] =
          spatial ? max(min(start, size + 1 - plan.patch[a]), -1) : corner.image - own.image;
      last[a] = spatial ? min(plan.patch[a] - 2, size - 1 - origin[a]) : plan.patch[a];
    }
  }

  __device__ __forceinline__ bool holds(const Cell& cell) const {
    bool holds = true;
    for (int a = 0; a < kAxes<kVariant>; ++a) {
      holds &= unsigned(cell.first[a] - origin[a]) <= unsigned(last[a]);
    }
    return holds;
  }

  // Of the cell's first corner.
  __device__ __forceinline__ int place(const Plan& plan, const Cell& cell) const {
    const int row = (cell.first[2] - origin[2]) * plan.patch[1] + cell.first[1] - origin[1];
    return row * plan.patch[0] + cell.first[0] - origin[0];
  }

  // Calls action(PatchPixel) for this thread's share of the patch. Neighbouring threads have the
  // octets of one pixel.
  template <class Action>
  __device__ __forceinline__ void for_each_pixel(const Source& source, const PatchPixels& pixels,
                                                 const Action& action) const {
    const Plan& plan = source.plan;
    const int shift = __ffs(plan.width) - 1;
    const bool volume = dims_of<kVariant>(source) == 3;
#pragma unroll 1
    for (int i = threadIdx.x >> shift; i < plan.patch_pixels(); i += blockDim.x >> shift) {
      const auto [row, u] = pixels.width.divide(i);
      const auto [w, v] = pixels.height.divide(row);
      const int x = origin[0] + u, y = origin[1] + v, z = volume ? origin[2] + w : 0;
      action(PatchPixel{{u, v, w}, volume ? 0 : w, z * source.plane + y * plan.pitch + x});
    }
  }

  int origin[3], last[3];  // the first pixel, and the last cell from there
};

}  // namespace pyops::cuda::deform
