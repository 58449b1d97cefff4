// What the tiled kernels have in common: their view of a layer, and their variants.
#pragma once

#include "cuda/ops/deform_conv/passes.hpp"
#include "cuda/ops/deform_conv/product.cuh"
#include "cuda/runtime/hopper.cuh"

namespace pyops::cuda::deform {

// The forward kernels are dependents of the one that fills the buffers, so nothing `fetch`es those.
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
        pairs(plan.tiles * plan.tile_pairs),
        plane(plan.pitch * plan.rows),
        pixel_bytes(plan.width * sizeof(Piece)),
        stride(layer.window[0].stride),
        size{float(layer.input.size[0]), float(layer.input.size[1]), float(layer.input.size[2])},
        volume(layer.dims == 3),
        tf32(layer.allow_tf32 && !plan.band) {}

  __device__ __forceinline__ Pair pair(int index) const { return load(buffers.pairs + index); }
  // This lane's. Steps count through all groups, and a little further.
  __device__ __forceinline__ Slot slot(int step) const {
    return load(buffers.slots + (step * kQuad + quad_lane()));
  }

  Plan plan;
  Buffers buffers;
  Array offset, mask;
  std::uint32_t unit_mask;  // the bits of 1
  int groups, points, image_taps, image_pieces, pairs, plane, pixel_bytes;
  float stride, size[3];
  bool volume, tf32;
};

// Hopper has kernels for 2-D layers and for 3-D ones. Those of other cards take both.
enum class Variant { general, flat, volume };

template <Variant kVariant>
inline constexpr bool kOnHopper = kVariant != Variant::general;
// Whether the target that is being compiled can run the variant. Otherwise its kernels are empty.
template <Variant kVariant>
inline constexpr bool kCompiled = kHopperCode || !kOnHopper<kVariant>;
// The most spatial axes that a layer of the variant can have.
template <Variant kVariant>
inline constexpr int kAxes = kVariant == Variant::flat ? 2 : 3;

template <Variant kVariant>
__device__ __forceinline__ int dims_of(const Source& source) {
  return kOnHopper<kVariant> || source.volume ? kAxes<kVariant> : 2;
}

// Calls action.operator()<T, kVariant>().
template <class Action>
void with_variant(const Context& context, const DeformLayer& layer, Action&& action) {
  const Device& device = device_of(context);
  with_type<float, Half, BFloat16>(layer.input.dtype, [&]<class T>(T) {
    if (has_flat_kernels(layer, device)) return action.template operator()<T, Variant::flat>();
    if (device.hopper) return action.template operator()<T, Variant::volume>();
    action.template operator()<T, Variant::general>();
  });
}

// Calls action(integral_constant<int, kSides>{}, bool_constant<kListed>{}) for a variant that takes
// several sides of filters if kWide, and listed blends if kLists.
template <bool kWide, bool kLists, class Action>
void with_options(const Plan& plan, Action&& action) {
  const auto with_sides = [&](auto listed) {
    if constexpr (kWide) {
      if (plan.filter_sides == 2) return action(std::integral_constant<int, 2>{}, listed);
    }
    action(std::integral_constant<int, 1>{}, listed);
  };
  plan.lists_blends ? with_sides(std::bool_constant<kLists>{}) : with_sides(std::false_type{});
}

}  // namespace pyops::cuda::deform
