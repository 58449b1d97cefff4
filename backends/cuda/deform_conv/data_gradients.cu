// The gradients of the input, the offsets and the mask, with no column buffer.
//
// A block takes one slab at one tile of points. In each round, tensor cores multiply the upstream
// gradient by the weights of two steps, which leaves each lane the column gradients of its own slot
// and points. Their products with the cell's corners give the gradients of the offsets and the
// mask. For the input's gradient they go to the block's patch (patch.cuh), which is added to the
// totals once, at the end. The few cells that the patch does not take go there directly.

#include "cuda/deform_conv/patch.cuh"
#include "cuda/deform_conv/ring.cuh"
#include "cuda/deform_conv/totals.cuh"

namespace pyops::cuda::deform {
namespace {

template <class T, bool kHopper>
using WeightRing = Ring<kHopper, kOperandPieces<T>, kIsHalf<T> ? 6 : 2>;

struct DataGradients {
  Totals totals;
  PatchRules rules;
  Array offset, mask;  // the gradients, or arrays of their parts
  int64_t part_size;   // of the mask's
  int batch;
  Divisor<int> slabs, groups, tiles, patch_width, patch_height;
};

// Each lane of a quad loads its own octet of filters, of which there are `octets` from its first.
template <class T>
__device__ __forceinline__ Fragment<T> load_upstream(const uint4* first, int octets) {
  Fragment<T> fragment;
  for (int point = 0; point < 2; ++point) {
    Terms<T> terms = {};
    for (int t = 0; t < kTerms<T> && octets > 0; ++t) {
      asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(terms[t][0]), "=r"(terms[t][1]), "=r"(terms[t][2]), "=r"(terms[t][3])
                   : "l"(first + t * kSlice + 8 * point));
    }
    fragment.set_row(point, terms);
  }
  return fragment;
}

template <class T, bool kHopper>
__device__ __forceinline__ Sums multiply(const Source& source, const uint4* upstream,
                                         const WeightRing<T, kHopper>& weights, int round) {
  constexpr int kBatch = kIsHalf<T> && kHopper ? 4 : 1;  // slices whose loads overlap
  const int slices = source.plan.filter_slices();
  Sums sums[1];
#pragma unroll 1
  for (int first = 0; first < slices; first += kBatch) {
    Fragment<T> left[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int octet = (first + b) * kQuad;
      left[b] = load_upstream<T>(upstream + octet * kOctetPieces<T>,
                                 source.plan.filter_octets() - octet - quad_lane());
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b == slices) break;
      const int stage = round * slices + first + b;
      Product<T, kHopper, Along::inner>::add(sums, left[b], weights.take(stage), source.tf32);
      weights.release(stage);
    }
  }
  return sums[0];
}

// The derivatives of the sum over an octet of column gradient times column.
struct Slopes {
  float along[3], mask;
};

template <class T, bool kFlat>
__device__ __forceinline__ Slopes find_slopes(const Source& source, const Cell& cell,
                                              const Sides& x, const Sides& y,
                                              const Octet& gradients) {
  Slopes slopes{};
  Sampler<T, kFlat>::for_each_plane(source, cell, [&](int z, float share, int first) {
    float dots[4] = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Octet corner = Sampler<T, kFlat>::read(
          source, cell.piece, first + y.at[c / 2] * source.plan.pitch + x.at[c % 2]);
      for (int e = 0; e < kOctet; ++e) dots[c] = fmaf(gradients[e], corner[e], dots[c]);
    }
    const float near = x.weight[0] * dots[0] + x.weight[1] * dots[1];
    const float far = x.weight[0] * dots[2] + x.weight[1] * dots[3];
    const float sample = y.weight[0] * near + y.weight[1] * far;
    slopes.along[0] +=
        share * (y.weight[0] * (dots[1] - dots[0]) + y.weight[1] * (dots[3] - dots[2]));
    slopes.along[1] += share * (far - near);
    slopes.along[2] += z ? sample : -sample;
    slopes.mask += share * sample;
  });
  slopes.along[0] *= x.flip ? -cell.mask : cell.mask;
  slopes.along[1] *= y.flip ? -cell.mask : cell.mask;
  slopes.along[2] *= cell.mask;
  return slopes;
}

// Sums the slopes of the lanes that share a cell, and stores them.
template <class T, bool kFlat>
__device__ __forceinline__ void store_slopes(const Source& source, const DataGradients& op,
                                             int image, Pair pair, Slot slot, Slopes (&slopes)[2]) {
  const int dims = Sampler<T, kFlat>::dims(source), sharing = source.plan.sharing;
#pragma unroll 1
  for (int lanes = 1; lanes < sharing; lanes *= 2) {
    for (Slopes& own : slopes) {
      own.mask += __shfl_xor_sync(kAllLanes, own.mask, lanes);
      for (int a = 0; a < (kFlat ? 2 : 3); ++a) {
        own.along[a] += __shfl_xor_sync(kAllLanes, own.along[a], lanes);
      }
    }
  }
  if (slot.part < 0 || threadIdx.x & (sharing - 1)) return;
  const int64_t row =
      slot.part * op.part_size + (image * source.image_taps + slot.tap) * source.points;
  const auto store_offset = [&](auto* to) {
    to += row * dims + pair.index();
    for (int a = (kFlat ? 1 : 2); a >= 0; --a) {
      if (a >= dims) continue;
      store_two(to, slopes[0].along[a], slopes[1].along[a], pair.count());
      to += source.points;
    }
  };
  const auto store_mask = [&](auto* to) {
    store_two(to + row + pair.index(), slopes[0].mask, slopes[1].mask, pair.count());
  };
  const auto store = [](const Array& array, const auto& action) {
    if (!array) return;
    kIsHalf<T>&& array.dtype != DType::f32 ? action(array.as<T>()) : action(array.as<float>());
  };
  store(op.offset, store_offset);
  store(op.mask, store_mask);
}

// `pixel` is the image's first, as Totals counts them.
template <bool kHopper, bool kFlat>
__device__ __forceinline__ void add_directly(const Source& source, const Totals& totals, int pixel,
                                             const Cell& cell, const Octet& gradients) {
  const int dims = Sampler<float, kFlat>::dims(source);
  if (!Sampler<float, kFlat>::touches_image(source, cell)) return;
#pragma unroll 1
  for (int c = 0; c < 1 << dims; ++c) {
    float weight = cell.mask;
    int at = 0;
    for (int a = 0; a < (kFlat ? 2 : 3); ++a) {
      weight *= c >> a & 1 ? cell.fraction[a] : 1 - cell.fraction[a];
      at += (cell.first[a] + (c >> a & 1)) * (a == 0   ? 1
                                              : a == 1 ? source.plan.pitch
                                                       : source.plane);
    }
    Octet terms;
    for (int e = 0; e < kOctet; ++e) terms[e] = weight * gradients[e];
    totals.add(cell.piece + at * source.plan.width, pixel + at, terms, kHopper);
  }
}

template <class T, bool kHopper, bool kFlat>
__global__ void __launch_bounds__(kTileThreads)
    spread_tiles(const __grid_constant__ Source source, const __grid_constant__ DataGradients op) {
  if constexpr (kHopperCode || !kHopper) {
    using Weights = WeightRing<T, kHopper>;
    using TilePatch = Patch<patch_octets(kHopper, kAmpereCode ? 80 : 75), kFlat>;
    const Plan& plan = source.plan;
    const auto [rest, slab] = op.slabs.divide(blockIdx.x);
    const auto [stacked_tile, group] = op.groups.divide(rest);
    const auto [image, tile] = op.tiles.divide(stacked_tile);
    const int slab_steps = min(plan.slab_steps, plan.steps - slab * plan.slab_steps);
    const int first_round = plan.slab_rounds() * blockIdx.y / gridDim.y;
    const int end_round = plan.slab_rounds() * (blockIdx.y + 1) / gridDim.y;
    const int first = slab * plan.slab_steps + 2 * first_round;
    const int steps = min(2 * end_round, slab_steps) - 2 * first_round;
    if (steps <= 0) return;
    const int plane = image * source.groups + group, first_pixel = plane * plan.area + plan.lead;
    const Pair pair = source.pair(tile * kTilePairs + threadIdx.x / kQuad);
    const auto slot_of = [&](int step) { return source.slot(group, first + min(step, steps - 1)); };

    const int slices = plan.filter_slices();
    const uint4* const operands =
        source.buffers.weights + ((group * plan.slabs + slab) * plan.slab_rounds() + first_round) *
                                     slices * kOperandPieces<T>;
    const int point_slice =
        ((group * op.batch + image) * plan.tiles + tile) * (kTilePoints / kSlice) +
        threadIdx.x / (2 * kWarp);
    const uint4* const upstream =
        source.buffers.upstream + quad_row() % kSlice +
        int64_t{point_slice * plan.filter_octets() + quad_lane()} * kOctetPieces<T>;
    TilePatch patch(
        source, op.rules,
        *reinterpret_cast<typename TilePatch::Memory*>(shared_memory<Piece>() + Weights::kPieces),
        source.pair(tile * kTilePairs));

    // If the patch turns out overloaded, a second pass adds the cells that it took directly.
#pragma unroll 1
    for (bool again = false;; again = true) {
      Sampler<T, kFlat> sampler(source);
      sampler.request(source, image, pair, slot_of(0));
      const Weights weights(shared_memory<Piece>(), operands, kOperandPieces<T>, kOperandPieces<T>,
                            (steps + 1) / 2 * slices);
      Sums sums;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const Slot next = slot_of(step + 1);
        if (step % 2 == 0) {
          sums = multiply<T, kHopper>(source, upstream, weights, step / 2);
        } else {
          for (int i = 0; i < Sums::kCount / 2; ++i) sums.at[i] = sums.at[Sums::kCount / 2 + i];
        }
        if (step == 0 && !again && patch.exists()) {
          float peak = 0;
          for (const float sum : sums.at) peak = fmaxf(peak, fabsf(sum));
          patch.choose_scale(peak, fmaxf(fmaxf(0, fabsf(sampler.mask(0))), fabsf(sampler.mask(1))));
        }

        const Cell cells[2] = {sampler.cell(source, 0), sampler.cell(source, 1)};
        sampler.request(source, image, pair, next);
        const auto sides = [&](int point, int axis) {
          return Sides(cells[point], axis, sampler.lead() >> axis);
        };
        Octet gradients[2];
        for (int i = 0; i < 2 * kOctet; ++i) gradients[i / 2 % 2][i / 4 * 2 + i % 2] = sums.at[i];

        if (op.offset || op.mask) {
          Slopes slopes[2];
#pragma unroll
          for (int p = 0; p < 2; ++p) {
            slopes[p] =
                find_slopes<T, kFlat>(source, cells[p], sides(p, 0), sides(p, 1), gradients[p]);
          }
          store_slopes<T, kFlat>(source, op, image, pair, slot_of(step), slopes);
        }
        if (!source.buffers.sums) continue;
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          float peak = gradients[p][0];
          for (int e = 1; e < kOctet; ++e) peak = larger_magnitude(peak, gradients[p][e]);
          const bool taken = patch.takes(cells[p], peak);
          if (taken && !again) {
            patch.add(cells[p], sides(p, 0), sides(p, 1), gradients[p], peak);
          } else if (taken == again && peak * cells[p].mask != 0) {
            add_directly<kHopper, kFlat>(source, op.totals, first_pixel, cells[p], gradients[p]);
          }
          __syncwarp();
        }
      }
      if (again || !patch.exists()) return;
      weights.close();
      if (!patch.overloaded()) break;
    }

    const int first_piece = ((plane * plan.slabs + slab) * plan.area + plan.lead) * plan.width;
    patch.for_each_sum(op.patch_width, op.patch_height,
                       [&](int pixel, int octet, const Octet& sums) {
                         op.totals.add(first_piece + pixel * plan.width + octet,
                                       first_pixel + pixel, sums, kHopper);
                       });
  }
}

}  // namespace

void tiled_data_gradients(const Context& context, const DeformConvBackward& op, const Plan& plan,
                          const Buffers& buffers) {
  const Source source(op, plan, buffers);
  const auto destination = [](const Array& gradient, float* parts) {
    return parts ? Array{parts, DType::f32} : gradient;
  };
  const DataGradients gradients{{op, plan, buffers},
                                op,
                                destination(op.grad_offset, buffers.offset_parts),
                                destination(op.grad_mask, buffers.mask_parts),
                                op.input.batch * source.image_taps * source.points,
                                int(op.input.batch),
                                plan.slabs,
                                op.groups,
                                plan.tiles,
                                std::max(plan.patch[0], 1),
                                std::max(plan.patch[1], 1)};
  const Device& device = device_of(context);
  const int octets = buffers.sums && plan.patch[0] ? patch_octets(device.hopper, device.arch) : 0;
  with_variant(context, op, [&]<class T>(T, auto hopper, auto flat) {
    constexpr bool kHopper = decltype(hopper)::value, kFlat = decltype(flat)::value;
    const Grid grid{op.input.batch * plan.tiles * op.groups * plan.slabs, kTileThreads,
                    WeightRing<T, kHopper>::kPieces * kPackBytes + patch_bytes(octets),
                    plan.step_parts};
    launch(context, spread_tiles<T, kHopper, kFlat>, grid, source, gradients);
  });
}

}  // namespace pyops::cuda::deform
