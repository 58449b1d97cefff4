// Finds the cells in which a pair of points samples one slot.
//
// Each lane finds its own, so narrow offset groups need no exchange between lanes. The loads start
// a step before they are needed.
#pragma once

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/ops/deform_conv/source.cuh"

namespace pyops::cuda::deform {

// The pixels around a position, which is clamped to the border.
struct Cell {
  int piece;  // of the octet's first pixel
  int first[3];
  // The weights of the two sides. Within the image, only an upper one can be 0. If the position is
  // undefined, the lower ones are NaN.
  float lower[3] = {1, 1, 1}, upper[3];
  float mask;

  __device__ __forceinline__ float weight(int axis, int side) const {
    return side ? upper[axis] : lower[axis];
  }
};

template <Variant kVariant>
__device__ __forceinline__ bool touches_image(const Source& source, const Cell& cell) {
  bool touches = true;
  for (int a = 0; a < kAxes<kVariant>; ++a) {
    touches &= unsigned(cell.first[a] + 1) <= unsigned(source.size[a]);
  }
  return touches;
}

template <class T, Variant kVariant>
class Locator {
 public:
  __device__ __forceinline__ explicit Locator(const Source& source) : source_(source) {
    bits_[0][kMask] = bits_[1][kMask] = source.unit_mask;
  }

  // Once `find` is done with the last slot, these two choose the next and start its loads.
  __device__ __forceinline__ void aim(Pair pair, Slot slot) {
    piece_ = pair.image * source_.image_pieces + slot.piece;
    both_ = pair.count() == 2;
    for (int a = 0; a < 3; ++a) origin_[a] = pair.origin[a] + slot.shift[a];
    second_origin_ = both_ ? origin_[0] + source_.stride : kNowhere;
    const int row = (pair.image * source_.image_taps + slot.tap) * source_.points;
    mask_index_ = row + pair.index();
    offset_index_ = row * dims_of<kVariant>(source_) + pair.index();
  }

  __device__ __forceinline__ void request() {
    const auto load_offsets = [&](const auto* offsets) {
      const int dims = dims_of<kVariant>(source_);
      for (int a = 0; a < kAxes<kVariant>; ++a) {
        if (a < dims) load(a, offsets + (offset_index_ + (dims - 1 - a) * source_.points));
      }
    };
    has_float_offsets() ? load_offsets(source_.offset.as<float>())
                        : load_offsets(source_.offset.as<T>());
    if (source_.mask) load(kMask, source_.mask.as<T>() + mask_index_);
  }

  __device__ __forceinline__ void request(Pair pair, Slot slot) { aim(pair, slot), request(); }

  __device__ __forceinline__ Cell find(int point) const {
    Cell cell{.piece = piece_, .mask = decode(bits_[point][kMask])};
    bool undefined = false;
    for (int a = 0; a < 3; ++a) {
      if (a == dims_of<kVariant>(source_)) break;
      const std::uint32_t bits = bits_[point][a];
      const float offset = has_float_offsets() ? __uint_as_float(bits) : decode(bits);
      const float origin = a == 0 && point ? second_origin_ : origin_[a];
      const Displacement<float> shift(offset);
      const float first = clip(shift.whole + origin, float(-kBorder), source_.size[a]);
      cell.first[a] = __float_as_int(first + kWhole) - __float_as_int(kWhole);
      // An infinite offset has NaN here, which this turns into 0.
      cell.lower[a] = __saturatef(shift.u), cell.upper[a] = __saturatef(shift.t);
      undefined |= offset != offset;
    }
    for (int a = 0; a < kAxes<kVariant> && undefined; ++a) cell.lower[a] = NAN;
    return cell;
  }

 private:
  static constexpr int kMask = 3;  // its word follows those of the axes

  __device__ __forceinline__ bool has_float_offsets() const {
    return !kIsHalf<T> || source_.offset.dtype == DType::f32;
  }

  // A second point that does not exist keeps its bits. Any will do, as it is nowhere.
  template <class Element>
  __device__ __forceinline__ void load(int word, const Element* at) {
    if constexpr (kIsHalf<Element>) {
      asm volatile(
          "{ .reg .pred both; setp.ne.b32 both, %3, 0;"
          "  ld.global.nc.L2::128B.u16 %0, [%2]; @both ld.global.nc.L2::128B.u16 %1, [%2 + 2]; }"
          : "=r"(bits_[0][word]), "+r"(bits_[1][word])
          : "l"(at), "r"(int{both_}));
    } else {
      asm volatile(
          "{ .reg .pred both; setp.ne.b32 both, %3, 0;"
          "  ld.global.nc.L2::128B.b32 %0, [%2]; @both ld.global.nc.L2::128B.b32 %1, [%2 + 4]; }"
          : "=r"(bits_[0][word]), "+r"(bits_[1][word])
          : "l"(at), "r"(int{both_}));
    }
  }

  static __device__ __forceinline__ float decode(std::uint32_t bits) {
    return widen(reinterpret<T>(static_cast<Word<sizeof(T)>>(bits)));
  }

  const Source& source_;
  Piece bits_[2] = {};
  float origin_[3], second_origin_;
  int piece_, offset_index_, mask_index_;
  bool both_;
};

}  // namespace pyops::cuda::deform
