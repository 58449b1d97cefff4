// Reads the corners of cells from the bordered copy of the input, and interpolates them in float.
//
// A quad reads 64 bytes of a pixel, and two neighbouring quads start with corners of opposite
// parity, so whichever pixels they sample, the banks of the L1 cache do not clash.
#pragma once

#include "cuda/ops/deform_conv/locator.cuh"

namespace pyops::cuda::deform {

// The two sides of a cell along one axis, starting with the one that has the parity of `lead`.
struct Sides {
  __device__ __forceinline__ Sides(const Cell& cell, int axis, int lead)
      : flip((cell.first[axis] ^ lead) & 1),
        at{cell.first[axis] + flip, cell.first[axis] + 1 - flip} {
    const float upper = cell.fraction[axis], lower = 1 - upper;
    weight[0] = flip ? upper : lower, weight[1] = flip ? lower : upper;
  }

  int flip, at[2];
  float weight[2];
};

// The number of a lane's quad in its warp.
__device__ __forceinline__ int quad_index() { return threadIdx.x % kWarp / kQuad; }

__device__ __forceinline__ float plane_weight(const Cell& cell, int z) {
  return z ? cell.fraction[2] : 1 - cell.fraction[2];
}

// An octet at the four corners in one plane of a cell. Corner c is the pixel
// rows[c / 2] + columns[c % 2].
template <class T>
struct Corners {
  Corners() = default;

  __device__ __forceinline__ Corners(const Source& source, int piece, const int (&columns)[2],
                                     const int (&rows)[2]) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int64_t bytes = int64_t{rows[c / 2] + columns[c % 2]} * source.pixel_bytes;
      for (int i = 0; i < kArrays; ++i) {
        const uint4* first = source.buffers.image + i * source.plan.pieces + piece;
        bits[c][i] =
            __ldg(reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(first) + bytes));
      }
    }
  }

  __device__ __forceinline__ Octet operator[](int c) const {
    return widen(reinterpret<Pack<T, kOctet>>(bits[c]));
  }

  static constexpr int kArrays = sizeof(T) * kOctet / kPackBytes;
  Pack<uint4, kArrays> bits[4];
};

// What it takes to sample one plane of a cell. It is also an entry of Buffers::blends.
struct alignas(16) Blend {
  Blend() = default;

  // `lead` has the parity of the quad that will sample it.
  __device__ __forceinline__ Blend(const Source& source, const Cell& cell, int lead)
      : pixel(cell.first[2] * source.plane + cell.first[1] * source.plan.pitch + cell.first[0]),
        leading(Sides(cell, 0, lead).weight[0]),
        rows{(1 - cell.fraction[1]) * cell.mask, cell.fraction[1] * cell.mask} {}

  int pixel;
  float leading, rows[2];  // the weights of the column that is read first, and of both rows
};

// A pipeline over a lane's samples, whose offsets are on their way while the step before runs. With
// kListed, the blends are not worked out but looked up. With kEarly, their corners are requested
// before the product too. The compiler then has them wait for the next blends as well, which would
// be too long for offsets that come from DRAM.
template <class T, Variant kVariant, bool kListed, bool kEarly = false>
class Sampler {
 public:
  // `index` is the pair's.
  __device__ __forceinline__ Sampler(const Source& source, int index, Pair pair, Slot slot)
      : source_(source), locator_(source) {
    aim(index, pair, slot);
    request();
  }

  // Moves on to the samples that were named last, and names those after them.
  __device__ __forceinline__ void advance(int index, Pair pair, Slot slot) {
    for (int p = 0; p < 2; ++p) {
      if constexpr (kListed) {
        piece_ = next_piece_, blends_[p] = next_blends_[p];
      } else {
        const Cell cell = locator_.find(p);
        piece_ = cell.piece, blends_[p] = {source_, cell, quad_index()},
        depths_[p] = cell.fraction[2];
      }
    }
    aim(index, pair, slot);
    if constexpr (kEarly) corners_[0] = read(0, 0), corners_[1] = read(1, 0);
    request();
  }

  __device__ __forceinline__ Octet sample(int point) const {
    const Blend& blend = blends_[point];
    Octet sums = {};
    const auto add = [&](const Corners<T>& corners, float share) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float weight =
            (c % 2 ? 1 - blend.leading : blend.leading) * (share * blend.rows[c / 2]);
        const Octet corner = corners[c];
        for (int e = 0; e < kOctet; ++e) sums[e] = fmaf(weight, corner[e], sums[e]);
      }
    };
    const Corners<T> lower = kEarly ? corners_[point] : read(point, 0);
    if (dims_of<kVariant>(source_) == 3) add(read(point, source_.plane), depths_[point]);
    add(lower, kAxes<kVariant> == 2 ? 1 : 1 - depths_[point]);
    return sums;
  }

 private:
  __device__ __forceinline__ void aim(int index, Pair pair, Slot slot) {
    if constexpr (kListed) {
      next_piece_ = pair.image * source_.image_pieces + slot.piece;
      entry_ = slot.tap * source_.pairs + index;
    } else {
      locator_.aim(pair, slot);
    }
  }

  __device__ __forceinline__ void request() {
    if constexpr (kListed) {
      const auto* entries =
          reinterpret_cast<const Pack<Blend, 2>*>(source_.buffers.blends) + entry_;
      for (int p = 0; p < 2; ++p) next_blends_[p] = fetch(entries->at + p);
    } else {
      locator_.request();
    }
  }

  __device__ __forceinline__ Corners<T> read(int point, int plane) const {
    const int pixel = blends_[point].pixel, flip = (pixel ^ quad_index()) & 1;
    return {source_, piece_, {pixel + flip, pixel + 1 - flip}, {plane, plane + source_.plan.pitch}};
  }

  const Source& source_;
  Locator<T, kVariant> locator_;
  int piece_, next_piece_, entry_;
  Blend blends_[2], next_blends_[2];
  float depths_[2];  // the weights of the upper planes
  Corners<T> corners_[2];
};

}  // namespace pyops::cuda::deform
