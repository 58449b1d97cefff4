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
    weight[0] = cell.weight(axis, flip), weight[1] = cell.weight(axis, !flip);
  }

  int flip, at[2];
  float weight[2];
};

// The number of a lane's quad in its warp.
__device__ __forceinline__ int quad_index() { return threadIdx.x % kWarp / kQuad; }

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
            load(reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(first) + bytes));
      }
    }
  }

  __device__ __forceinline__ Octet operator[](int c) const {
    return widen(reinterpret<Pack<T, kOctet>>(bits[c]));
  }

  static constexpr int kArrays = sizeof(T) * kOctet / kPackBytes;
  Pack<uint4, kArrays> bits[4];
};

// What it takes to sample a cell.
//
// A side of weight 0 must add nothing, even if it is not finite. So it is not read: the other side
// is read in its place, with a weight that is too small to change a sum, and that keeps an infinity
// what it is. That costs less than a test for each corner.
struct Blend {
  static constexpr float kNegligible = 0x1p-30f;

  Blend() = default;

  // `lead` has the parity of the quad that will sample it.
  __device__ __forceinline__ Blend(const Source& source, const Cell& cell, int lead) {
    const auto upper = [&](int a) { return cell.upper[a] == 0 ? kNegligible : cell.upper[a]; };
    const int pixel =
        cell.first[2] * source.plane + cell.first[1] * source.plan.pitch + cell.first[0];
    const int step = cell.upper[0] != 0, flip = (pixel ^ lead) & step;
    pixels[0] = pixel + flip, pixels[1] = pixel + step - flip;
    columns[0] = flip ? upper(0) : cell.lower[0], columns[1] = flip ? cell.lower[0] : upper(0);
    row_step = cell.upper[1] == 0 ? 0 : source.plan.pitch;
    rows[0] = cell.lower[1] * cell.mask, rows[1] = upper(1) * cell.mask;
    plane_step = cell.upper[2] == 0 ? 0 : source.plane;
    planes[0] = cell.lower[2], planes[1] = upper(2);
  }

  // Makes the compiler finish the blend here. It would otherwise request the next offsets first,
  // into other registers, and then wait for them only to move them.
  __device__ __forceinline__ void pin() {
    asm volatile(""
                 : "+r"(pixels[0]), "+r"(pixels[1]), "+r"(row_step), "+f"(columns[0]),
                   "+f"(columns[1]), "+f"(rows[0]), "+f"(rows[1]));
  }

  int pixels[2], row_step, plane_step;   // the first row's two, in the order in which they are read
  float columns[2], rows[2], planes[2];  // their weights
};

// An entry of Buffers::blends: the Blend of a 2-D cell, in one piece.
class alignas(16) ListedBlend {
 public:
  ListedBlend() = default;

  __device__ __forceinline__ explicit ListedBlend(const Blend& blend)
      : place_(8 * blend.pixels[0] + 4 * (blend.row_step != 0) +
               (blend.pixels[1] - blend.pixels[0] + 1)),
        lighter_(blend.columns[0] < blend.columns[1] ? blend.columns[0] : -blend.columns[1]),
        rows_{blend.rows[0], blend.rows[1]} {}

  __device__ __forceinline__ Blend unpack(const Source& source) const {
    Blend blend;
    blend.pixels[0] = place_ >> 3, blend.pixels[1] = blend.pixels[0] + (place_ & 3) - 1;
    blend.row_step = place_ & 4 ? source.plan.pitch : 0;
    blend.columns[0] = lighter_ > 0 ? lighter_ : 1 + lighter_;
    blend.columns[1] = lighter_ > 0 ? 1 - lighter_ : -lighter_;
    blend.rows[0] = rows_[0], blend.rows[1] = rows_[1];
    return blend;
  }

 private:
  int place_;      // from the top: the first pixel, a bit for the row step, two for the column step
  float lighter_;  // of the columns' weights, which sum to 1; negative for the second
  float rows_[2];
};

// Goes through a lane's samples, and loads each step's offsets during the step before.
//
// With kListed, the blends are looked up and not worked out. With kEarly, their corners are
// requested before the product too. That needs kListed: the compiler makes the corners wait for the
// next blends, and offsets from DRAM would take too long.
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
        piece_ = next_piece_, blends_[p] = next_blends_[p].unpack(source_);
      } else {
        const Cell cell = locator_.find(p);
        piece_ = cell.piece, blends_[p] = {source_, cell, quad_index()};
        if constexpr (kIsHalf<T>) blends_[p].pin();  // floats have no registers to spare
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
        const float weight = blend.columns[c % 2] * (share * blend.rows[c / 2]);
        const Octet corner = corners[c];
        for (int e = 0; e < kOctet; ++e) sums[e] = fmaf(weight, corner[e], sums[e]);
      }
    };
    const Corners<T> lower = kEarly ? corners_[point] : read(point, 0);
    if (dims_of<kVariant>(source_) == 3) add(read(point, blend.plane_step), blend.planes[1]);
    add(lower, kAxes<kVariant> == 2 ? 1 : blend.planes[0]);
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
          reinterpret_cast<const Pack<ListedBlend, 2>*>(source_.buffers.blends) + entry_;
      for (int p = 0; p < 2; ++p) next_blends_[p] = load(entries->at + p);
    } else {
      locator_.request();
    }
  }

  __device__ __forceinline__ Corners<T> read(int point, int plane) const {
    return {source_, piece_, blends_[point].pixels, {plane, plane + blends_[point].row_step}};
  }

  const Source& source_;
  Locator<T, kVariant> locator_;
  int piece_, next_piece_, entry_;
  Blend blends_[2];
  ListedBlend next_blends_[2];
  Corners<T> corners_[2];
};

}  // namespace pyops::cuda::deform
