// How the tiled kernels cut up a layer, and the arrays that they share.
//
// The column matrix of a group has a row for each output point, and a column for each channel and
// tap. It exists only in registers: a warp holds 16 points by 32 columns at a time.
//
//   piece    16 bytes
//   segment  channels that share both their group and their offset group
//   octet    eight channels of a segment, padded with zeros
//   slab     up to four octets of a group, which lie side by side in the copy of the input
//   slot     one octet under one tap: what one lane samples
//   step     four slots, one for each lane of a quad. A slab goes through all taps before the next.
//   pair     two points that are neighbours along x. A quad has one.
//   tile     a box of points. In 2-D, its third axis runs over the batch: small images share one.
//   slice    32 elements of a product's inner axis: a step, or as many filters or points
//   round    two steps, which fill a warpgroup's sums in the backward pass
//   band     a group that is no wider than an octet, with as many filters as channels. In a banded
//            plan, "group" means as many bands as fill a slab.
#pragma once

#include <cmath>

#include "cuda/primitives/access.hpp"
#include "cuda/runtime/device.hpp"
#include "ops/deform_conv.hpp"

namespace pyops::cuda::deform {

inline constexpr int kOctet = 8, kQuad = 4, kSlice = kQuad * kOctet, kSlicePairs = kSlice / 2;
inline constexpr int kSide = 64;        // of the matrix of sums of a warpgroup
inline constexpr int kWarpgroup = 128;  // threads

// Zero pixels before each row, plane and volume of the input's copy. Positions are clamped to this
// border, so every corner can be read and added to without a test.
inline constexpr int kBorder = 2;

// The largest tile fills a multiprocessor, with 128 registers for each thread.
inline constexpr int kMostTileThreads = 4 * kWarpgroup;
inline constexpr int kWeightWarpgroups = 3;  // six steps, which divide those of most 3 x 3 layers

// Whether the layer gets the kernels for 2-D alone, which exist only for Hopper.
inline bool has_flat_kernels(const DeformLayer& layer, const Device& device) {
  return device.hopper && layer.dims == 2;
}

// The x of the pairs and slots that are padding. They borrow the offsets of real ones.
inline constexpr float kNowhere = -INFINITY;

struct alignas(16) Pair {
  int place;  // four times the first point's index, plus the number of points that exist
  int image;
  float origin[3];  // the position of its first tap

  PYOPS_INLINE int index() const { return place >> 2; }
  PYOPS_INLINE int count() const { return place & 3; }
};

// Loops read slots this many steps ahead, and need not stop at the last.
inline constexpr int kSpareSteps = 3;

struct alignas(16) Slot {
  int piece;       // of the octet's first pixel, in the copy of one image
  int tap;         // among those of all offset groups
  float shift[3];  // from the position of a point's first tap
  int part;        // of the sum over the offset group's channels, or -1 for padding
};

// The workspace. What a call does not need is null. Operands are described in product.cuh.
struct Buffers {
  Pair* pairs;      // [tile][pair]
  Slot* slots;      // [group][step][lane]
  uint4* blends;    // [tap][tile][point], if many channels share them
  uint4* image;     // [image][group][slab][pixel][octet]; floats take two such arrays
  uint4* weights;   // right operands: [group][filter block][step], or [group][slab][round][slice];
                    // or the diagonals of bands.cuh: [group][step][diagonal]
  uint4* upstream;  // right operands: [group][slice of points], then an octet of zeros
  float* parts;     // of the output, or of the weight's gradient: [part][filter][column]
  float *offset_parts, *mask_parts;

  // The input's gradient: see totals.cuh. These three are adjacent, and start as zeros.
  float* sums;
  float* errors;              // for float32, unless deterministic
  unsigned long long* limbs;  // if deterministic
  int64_t zeroed_bytes;
};

struct Plan {
  Plan(const DeformConv& op, int band, const Device& device);
  Plan(const DeformConvBackward& op, int band, const Device& device);

  int band;                           // its channels, or 0 if the plan is not banded
  int terms;                          // 16-bit numbers that make up an element
  int segment, segment_octets;        // its channels, and their octets
  int octets, slabs, steps, filters;  // of a group
  int width, last_width, slab_steps;  // octets in a slab and in the last one
  bool lists_blends;                  // whether Buffers::blends pays
  int sharing;                        // lanes of a quad that sample the same positions
  int tap_parts;                      // sums that make up the gradient of one offset
  int pitch, rows, area, lead;        // of the copy, in pixels; `lead` precede the first
  int box[3], boxes[3];               // points in a tile, and tiles along each axis
  int tiles, tile_pairs;              // of the batch; the pairs fill whole warpgroups
  int patch[3] = {}, margin[3] = {};  // in pixels, or 0 if blocks keep no sums
  int patch_octets = 0;               // that a patch has room for
  bool slopes_apart = false;  // whether the offsets' and the mask's gradients get their own launch
  bool narrowed = false;      // whether slabs gave up width to leave the patch more pixels
  int step_parts;             // blocks that share the steps of a tile's filters or slab
  int filter_sides, filter_blocks;  // of the forward pass or the weight's gradient
  int weight_warpgroups = 0, weight_parts = 0;
  int64_t pieces;  // of one array of the copy

  PYOPS_INLINE int filter_octets() const { return (filters + kOctet - 1) / kOctet; }
  // Slices of halves are so short that a product of the data's gradients takes two.
  static PYOPS_INLINE constexpr int stage_slices(int terms) { return terms == 1 ? 2 : 1; }
  PYOPS_INLINE int filter_slices() const {
    return terms == 1 ? (filters + 2 * kSlice - 1) / (2 * kSlice) * 2
                      : (filters + kSlice - 1) / kSlice;
  }
  PYOPS_INLINE int rounds() const { return (steps + 1) / 2; }
  PYOPS_INLINE int slab_rounds() const { return (slab_steps + 1) / 2; }
  PYOPS_INLINE int point_slices() const { return tiles * tile_slices(); }
  PYOPS_INLINE int tile_slices() const { return unsigned(tile_pairs) / kSlicePairs; }
  PYOPS_INLINE int patch_pixels() const { return patch[0] * patch[1] * patch[2]; }
  int tile_threads() const { return tile_pairs * kQuad; }
  int64_t points() const { return int64_t{2} * tiles * tile_pairs; }  // with padding
  // The length of the weight's second axis.
  int64_t filter_channels(const DeformLayer& layer) const {
    return band ? band : layer.input.channels / layer.groups;
  }

 private:
  // `wide_products` take twice the filters for each sample, where the registers allow it.
  Plan(const DeformLayer& layer, int band, const Device& device, bool wide_products);

  template <class Time>
  void choose_box(const DeformLayer& layer, const Time& time);
  void choose_patch(const DeformConvBackward& op, const Device& device);
  bool fit_patch(const DeformLayer& layer, int pixels, int narrowest_margin);
  void cut_slabs(const DeformLayer& layer, const Device& device, int slab_octets);
  void share_weight_gradient(const DeformLayer& layer, const Device& device);
};

// Both place the buffers in `memory`, which may be null, and return their size in bytes.
int64_t lay_out(const DeformConv& op, const Plan& plan, char* memory, Buffers& buffers);
int64_t lay_out(const DeformConvBackward& op, const Plan& plan, char* memory, Buffers& buffers);

// The most points in a batch for which a plan can be made.
inline constexpr int64_t kMostPoints = 1 << 26;

// The channels of a group if the layer can have a banded plan, and otherwise 0.
int band_of(const DeformLayer& layer);

// The number of groups that a banded plan takes the layer to have.
int64_t merged_groups(const DeformLayer& layer);

// Whether the tiled kernels can serve one image of a layer, and are the faster choice for it.
bool suits_tiles(const DeformLayer& layer);

// Whether 32 bits can count everything in the whole batch.
bool fits_indices(const DeformLayer& layer, const Plan& plan);

}  // namespace pyops::cuda::deform
