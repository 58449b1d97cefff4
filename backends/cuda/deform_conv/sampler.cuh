// Samples one slot at a pair of points, from the bordered copy of the input.
//
// Each lane finds its own cells, so narrow offset groups cost no more instructions than wide ones.
// The offsets are requested one step before they are used. A quad reads 64 bytes of a pixel, and
// two neighbouring quads start with corners of opposite parity, so whichever pixels they sample,
// the banks of the L1 cache do not clash.
#pragma once

#include "cuda/deform_conv/passes.hpp"
#include "cuda/deform_conv/product.cuh"

namespace pyops::cuda::deform {

// What the tiled kernels know of a layer.
struct Source {
  Source(const DeformLayer& layer, const Plan& plan, const Buffers& buffers)
      : plan(plan),
        buffers(buffers),
        offset(layer.offset),
        mask(layer.mask),
        unit_mask(layer.input.dtype == DType::f16    ? 0x3c00
                  : layer.input.dtype == DType::bf16 ? 0x3f80
                                                     : 0x3f800000),
        groups(layer.groups),
        points(layer.points()),
        image_taps(layer.offset_groups * layer.taps()),
        image_pieces(groups * plan.slabs * plan.area * plan.width),
        plane(plan.pitch * plan.rows),
        pixel_bytes(plan.width * sizeof(Piece)),
        stride(layer.window[0].stride),
        size{float(layer.input.size[0]), float(layer.input.size[1]), float(layer.input.size[2])},
        volume(layer.dims == 3),
        tf32(layer.allow_tf32) {}

  __device__ __forceinline__ Pair pair(int index) const { return fetch(buffers.pairs + index); }
  __device__ __forceinline__ Slot slot(int group, int step) const {
    return fetch(buffers.slots + (group * plan.steps + step) * kQuad + quad_lane());
  }

  Plan plan;
  Buffers buffers;
  Array offset, mask;
  std::uint32_t unit_mask;  // the bits of 1
  int groups, points, image_taps, image_pieces, plane, pixel_bytes;
  float stride, size[3];
  bool volume, tf32;
};

// The pixels around a position. Its fractions are NaN if it is undefined.
struct Cell {
  int piece;  // of the octet's first pixel
  int first[3];
  float fraction[3], mask;
};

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

// kFlat promises a 2-D layer.
template <class T, bool kFlat>
class Sampler {
 public:
  __device__ __forceinline__ explicit Sampler(const Source& source)
      : mask_{source.unit_mask, source.unit_mask} {}

  // Starts to load the offsets and the mask, from which `cell` works.
  __device__ __forceinline__ void request(const Source& source, int image, Pair pair, Slot slot) {
    piece_ = image * source.image_pieces + slot.piece;
    const bool both = pair.count() == 2;
    for (int a = 0; a < 3; ++a) origin_[a] = pair.origin[a] + slot.shift[a];
    second_origin_ = both ? origin_[0] + source.stride : kNowhere;
    const int row = (image * source.image_taps + slot.tap) * source.points;
    const auto load_offsets = [&](const auto* offsets) {
      offsets += row * dims(source) + pair.index();
      for (int a = kFlat ? 1 : 2; a >= 0; --a) {
        if (a >= dims(source)) continue;
        load(offset_[a], offsets, both);
        offsets += source.points;
      }
    };
    if (has_float_offsets(source)) {
      load_offsets(source.offset.as<float>());
    } else {
      load_offsets(source.offset.as<T>());
    }
    if (source.mask) load(mask_, source.mask.as<T>() + (row + pair.index()), both);
  }

  static __device__ __forceinline__ int dims(const Source& source) {
    return !kFlat && source.volume ? 3 : 2;
  }

  __device__ __forceinline__ float mask(int point) const { return decode(mask_[point]); }

  __device__ __forceinline__ Cell cell(const Source& source, int point) const {
    constexpr float kWhole = 0x1.8p23f;  // a sum with this has a whole number in its low bits
    Cell cell{.piece = piece_, .mask = mask(point)};
    bool undefined = false;
    for (int a = 0; a < 3; ++a) {
      if (a == dims(source)) break;
      const std::uint32_t bits = offset_[a][point];
      const float offset = has_float_offsets(source) ? __uint_as_float(bits) : decode(bits);
      const float origin = a == 0 && point ? second_origin_ : origin_[a];
      const float position = clip(offset + origin, float(-kBorder), source.size[a]);
      const float whole = __fadd_rd(position, kWhole);
      cell.first[a] = __float_as_int(whole) - __float_as_int(kWhole);
      cell.fraction[a] = position - (whole - kWhole);
      undefined |= offset != offset;
    }
    if (undefined) cell.fraction[0] = cell.fraction[1] = NAN;
    return cell;
  }

  static __device__ __forceinline__ bool touches_image(const Source& source, const Cell& cell) {
    bool touches = true;
    for (int a = 0; a < (kFlat ? 2 : 3); ++a) {
      touches &= unsigned(cell.first[a] + 1) <= unsigned(source.size[a]);
    }
    return touches;
  }

  // The quad's number, whose low bit leads along x.
  static __device__ __forceinline__ int lead() { return threadIdx.x / kQuad; }

  // Calls action(plane, its weight, its first pixel) for each plane of a cell.
  template <class Action>
  static __device__ __forceinline__ void for_each_plane(const Source& source, const Cell& cell,
                                                        const Action& action) {
    if constexpr (kFlat) {
      action(0, 1.0f, 0);
    } else {
#pragma unroll 1
      for (int z = 0; z < dims(source) - 1; ++z) {
        const float weight = z ? cell.fraction[2] : 1 - cell.fraction[2];
        action(z, weight, (cell.first[2] + z) * source.plane);
      }
    }
  }

  static __device__ __forceinline__ Octet read(const Source& source, int piece, int pixel) {
    const auto part = [&](const uint4* array) {
      const char* first = reinterpret_cast<const char*>(array + piece);
      return __ldg(reinterpret_cast<const uint4*>(first + int64_t{pixel} * source.pixel_bytes));
    };
    const uint4* image = source.buffers.image;
    if constexpr (kIsHalf<T>) {
      return widen(reinterpret<Pack<T, kOctet>>(part(image)));
    } else {
      return reinterpret<Octet>(Pack<uint4, 2>{part(image), part(image + source.plan.pieces)});
    }
  }

  static __device__ __forceinline__ Terms<T> sample(const Source& source, const Cell& cell) {
    const Sides x(cell, 0, lead()), y(cell, 1, cell.first[1]);
    Octet sums = {};
    for_each_plane(source, cell, [&](int, float share, int first) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const Octet corner =
            read(source, cell.piece, first + y.at[c / 2] * source.plan.pitch + x.at[c % 2]);
        const float weight = x.weight[c % 2] * (y.weight[c / 2] * (share * cell.mask));
        for (int e = 0; e < kOctet; ++e) sums[e] = fmaf(weight, corner[e], sums[e]);
      }
    });
    return split<T>(sums);
  }

 private:
  static __device__ __forceinline__ bool has_float_offsets(const Source& source) {
    return !kIsHalf<T> || source.offset.dtype == DType::f32;
  }

  static __device__ __forceinline__ float decode(std::uint32_t bits) {
    return widen(reinterpret<T>(static_cast<Word<sizeof(T)>>(bits)));
  }

  // The second keeps its bits unless `both`. Any will do, as that point is nowhere.
  template <class Element>
  static __device__ __forceinline__ void load(std::uint32_t (&bits)[2], const Element* first,
                                              bool both) {
    if constexpr (kIsHalf<Element>) {
      asm volatile(
          "{ .reg .pred both; setp.ne.b32 both, %3, 0;"
          "  ld.global.nc.u16 %0, [%2]; @both ld.global.nc.u16 %1, [%2 + 2]; }"
          : "=r"(bits[0]), "+r"(bits[1])
          : "l"(first), "r"(int{both}));
    } else {
      asm volatile(
          "{ .reg .pred both; setp.ne.b32 both, %3, 0;"
          "  ld.global.nc.b32 %0, [%2]; @both ld.global.nc.b32 %1, [%2 + 4]; }"
          : "=r"(bits[0]), "+r"(bits[1])
          : "l"(first), "r"(int{both}));
    }
  }

  std::uint32_t offset_[3][2] = {}, mask_[2];
  float origin_[3], second_origin_;
  int piece_;
};

// Stores the first `count` of two adjacent results.
template <class To>
__device__ __forceinline__ void store_two(To* at, float first, float second, int count) {
  const Pack<To, 2> values = narrow<To>(Pack<float, 2>{first, second});
  const bool whole = count >= 2 && is_aligned(at, sizeof values);
  if (whole) store_pack(at, values);
  if (!whole && count >= 1) at[0] = values[0];
  if (!whole && count >= 2) at[1] = values[1];
}

// Calls action(T{}, bool_constant<kHopper>{}, bool_constant<kFlat>{}). Only Hopper has kernels of
// their own for 2-D layers.
template <class Action>
void with_variant(const Context& context, const DeformLayer& layer, Action&& action) {
  with_type<float, Half, BFloat16>(layer.input.dtype, [&](auto element) {
    if (!device_of(context).hopper) return action(element, std::false_type{}, std::false_type{});
    if (layer.dims == 3) return action(element, std::true_type{}, std::false_type{});
    action(element, std::true_type{}, std::true_type{});
  });
}

}  // namespace pyops::cuda::deform
