// The gradients of the input, the offsets and the mask, with no column buffer.
//
// A block takes one slab at one tile of points. In each round, tensor cores multiply the upstream
// gradient by the weights of two steps, which leaves each lane the column gradients of its own slot
// and points. Their products with the cell's corners give the gradients of the offsets and the
// mask. For the input's gradient they go to the block's patch (patch.cuh), which is added to the
// totals once, at the end. The few cells that the patch does not take go there directly, and so
// do all those of a plan that has no patch.

#include "cuda/ops/deform_conv/bands.cuh"
#include "cuda/ops/deform_conv/patch.cuh"
#include "cuda/ops/deform_conv/pipeline.cuh"
#include "cuda/ops/deform_conv/share.cuh"
#include "cuda/ops/deform_conv/slopes.cuh"

namespace pyops::cuda::deform {
namespace {

template <class T>
constexpr int kStageSlices = Plan::stage_slices(kTerms<T>);
template <class T, bool kHopper>
using WeightPipeline = Pipeline<Kernel::data_gradients, T, kHopper, kStageSlices<T>>;

struct DataGradients {
  Totals totals;
  Array offset, mask;  // the gradients, or arrays of their parts
  int part_size;       // of the mask's
  bool paired;         // whether every pair is whole, and aligned in both
  int stages;          // of a round
  int zeros;           // a piece of Buffers::upstream
  Shares shares;
  PatchPixels pixels;
};

template <class T>
__device__ __forceinline__ Fragment<T> load_upstream(const uint4* first) {
  Fragment<T> fragment;
  for (int point = 0; point < 2; ++point) {
    Terms<T> terms;
    for (int t = 0; t < kTerms<T>; ++t) {
      asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(terms[t][0]), "=r"(terms[t][1]), "=r"(terms[t][2]), "=r"(terms[t][3])
                   : "l"(first + t * kSlice + kWarpQuads * point));
    }
    fragment.set_row(point, terms);
  }
  return fragment;
}

// Each lane of a quad loads its own octet of each slice of filters, from piece `upstream` on.
template <class T, bool kHopper>
__device__ __forceinline__ Sums multiply(const Source& source, const DataGradients& op,
                                         int upstream, const WeightPipeline<T, kHopper>& weights,
                                         int round) {
  constexpr int kSlices = kStageSlices<T>;
  constexpr int kBatch = kIsHalf<T> && kHopper ? 2 : 1;  // stages whose loads overlap
  const int stages = op.stages;
  Sums sums[1];
#pragma unroll 1
  for (int first = 0; first < stages; first += kBatch) {
    Fragment<T> left[kBatch][kSlices];
#pragma unroll
    for (int k = 0; k < kBatch * kSlices; ++k) {
      const int octet = (first * kSlices + k) * kQuad;
      const bool exists = (octet + quad_lane()) * kOctet < source.plan.filters;
      left[k / kSlices][k % kSlices] = load_upstream<T>(
          source.buffers.upstream + (exists ? upstream + octet * kOctetPieces<T> : op.zeros));
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b == stages) break;
      const int stage = round * stages + first + b;
      Product<T, kHopper, Along::inner>::add(sums, left[b], weights.take(stage), source.tf32);
      weights.release(stage);
    }
  }
  return sums[0];
}

// The derivatives of the sum over an octet of column gradient times column. The `value` is the one
// by the mask.
template <class T, Variant kVariant>
__device__ __forceinline__ Slopes<float> find_slopes(const Source& source, const Cell& cell,
                                                     const Sides& x, const Sides& y,
                                                     const Octet& gradients) {
  constexpr int kPlanes = kIsHalf<T> && kOnHopper<kVariant> ? 2 : 1;  // whose loads overlap
  Slopes<float> slopes;
#pragma unroll(kPlanes)
  for (int z = 0; z < dims_of<kVariant>(source) - 1; ++z) {
    const int plane = (cell.first[2] + z) * source.plane, pitch = source.plan.pitch;
    const Corners<T> corners(source, cell.piece, x.at,
                             {plane + y.at[0] * pitch, plane + y.at[1] * pitch});
    float dots[4] = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Octet corner = corners[c];
      for (int e = 0; e < kOctet; ++e) dots[c] = fmaf(gradients[e], corner[e], dots[c]);
    }
    slopes.add_plane(z, dots, x.weight, y.weight, cell.weight(2, z));
  }
  slopes.along[0] *= x.flip ? -cell.mask : cell.mask;
  slopes.along[1] *= y.flip ? -cell.mask : cell.mask;
  slopes.along[2] *= cell.mask;
  return slopes;
}

// Calls action(elements) if the array, of T or of floats, is wanted.
template <class T, class Action>
__device__ __forceinline__ void with_elements(const Array& array, const Action& action) {
  if (!array) return;
  if (kIsHalf<T> && array.dtype != DType::f32) return action(array.as<T>());
  action(array.as<float>());
}

// Sums the slopes of the lanes that share a cell, and stores them.
template <class T, Variant kVariant>
__device__ __forceinline__ void store_slopes(const Source& source, const DataGradients& op,
                                             Pair pair, Slot slot, Slopes<float> (&slopes)[2]) {
  const int dims = dims_of<kVariant>(source), sharing = source.plan.sharing;
#pragma unroll 1
  for (int lanes = 1; lanes < sharing; lanes *= 2) {
    for (Slopes<float>& own : slopes) {
      own.value += __shfl_xor_sync(kAllLanes, own.value, lanes);
      for (int a = 0; a < kAxes<kVariant>; ++a) {
        own.along[a] += __shfl_xor_sync(kAllLanes, own.along[a], lanes);
      }
    }
  }
  if (slot.part < 0 || pair.count() == 0 || threadIdx.x & (sharing - 1)) return;
  const int row =
      slot.part * op.part_size + (pair.image * source.image_taps + slot.tap) * source.points;
  const auto store = [&](auto* to, int index, float first, float second) {
    const auto two = narrow<std::remove_pointer_t<decltype(to)>>(Pack<float, 2>{first, second});
    if (op.paired) return store_pack(to + index, two);
    to[index] = two[0];
    if (pair.count() == 2) to[index + 1] = two[1];
  };
  with_elements<T>(op.offset, [&](auto* to) {
    for (int a = 0; a < kAxes<kVariant>; ++a) {
      const int index = row * dims + pair.index() + (dims - 1 - a) * source.points;
      if (a < dims) store(to, index, slopes[0].along[a], slopes[1].along[a]);
    }
  });
  with_elements<T>(
      op.mask, [&](auto* to) { store(to, row + pair.index(), slopes[0].value, slopes[1].value); });
}

// Whether a cell that goes straight to the totals may be one of very many at its pixels. Only such
// cells are compensated, since that makes a warp wait for memory. A pixel is safe if its cells come
// from nearby points, and if few of those bypass the patch. `company` is the number of the warp's
// lanes that do.
template <Variant kVariant>
__device__ __forceinline__ bool may_be_crowded(Pair pair, Slot slot, const Cell& cell,
                                               int company) {
  constexpr float kNear = 8;  // pixels
  bool crowded = company > kWarp / 4;
  for (int a = 0; a < kAxes<kVariant>; ++a) {
    crowded |= fabsf(cell.first[a] - (pair.origin[a] + slot.shift[a])) > kNear;
  }
  return crowded;
}

template <class T, Variant kVariant>
__global__ void __launch_bounds__(kMostTileThreads, 1)
    spread_tiles(const __grid_constant__ Source source, const __grid_constant__ DataGradients op,
                 const __grid_constant__ PatchFormat<T> format) {
  if constexpr (kCompiled<kVariant>) {
    constexpr bool kHopper = kOnHopper<kVariant>;
    using Weights = WeightPipeline<T, kHopper>;
    constexpr int kStage = kStageSlices<T> * kOperandPieces<T>;
    const Plan& plan = source.plan;
    const Share share(plan, op.shares);
    if (share.steps <= 0) return;
    const int upstream = share.upstream<T>(plan);
    const Pair pair = share.pair(source);
    const unsigned memory = shared_address(shared_memory<char>());
    const Patch<kVariant, PatchFormat<T>, Weights::kBytes> patch(source, format, memory,
                                                                 share.corner(source), pair);
    Locator<T, kVariant> locator(source);
    locator.request(pair, source.slot(share.first));
    Weights weights(memory, source.buffers.weights + share.round * op.stages * kStage, kStage,
                    kStage, (share.steps + 1) / 2 * op.stages);

    // A band's column gradients have too few terms for one tap to tell the size of the others.
    if (plan.band && patch.exists()) {
      const BandUpstream band = BandUpstream::load<T>(source, upstream);
#pragma unroll 1
      for (int step = 1; step < share.steps; ++step) {
        patch.observe(quad_lane(), band.weigh(source, share.first + step));
      }
    }

    // If the patch turns out overloaded, a second pass adds the cells that it took directly.
#pragma unroll 1
    for (bool again = false;; again = true) {
      Sums sums;
#pragma unroll 1
      for (int step = 0; step < share.steps; ++step) {
        if (plan.band) {
          sums = BandUpstream::load<T>(source, upstream).weigh(source, share.first + step);
        } else if (step % 2 == 0) {
          sums = multiply<T, kHopper>(source, op, upstream, weights, step / 2);
        } else {
          for (int i = 0; i < Sums::kCount / 2; ++i) sums.at[i] = sums.at[Sums::kCount / 2 + i];
        }
        const Slot slot = source.slot(share.first + step),
                   next = source.slot(share.first + step + 1);
        const Cell cells[2] = {locator.find(0), locator.find(1)};
        if (op.offset || op.mask) {
          Slopes<float> slopes[2];
#pragma unroll
          for (int p = 0; p < 2; ++p) {
            slopes[p] = find_slopes<T, kVariant>(source, cells[p], patch.sides(cells[p], 0),
                                                 patch.sides(cells[p], 1), sums.octet(p));
          }
          store_slopes<T, kVariant>(source, op, pair, slot, slopes);
        }
        locator.request(pair, next);
        if (!source.buffers.sums) continue;

        if (step == 0 && !again && patch.exists()) {
          patch.observe(cells[0].piece, sums);
          patch.choose_scales(cells);
        }
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          const Octet gradients = sums.octet(p);
          const bool taken = patch.exists() && patch.offer(cells[p], gradients, again);
          const bool direct = taken == again && touches_image<kVariant>(source, cells[p]);
          const unsigned company = kIsHalf<T> ? 0 : __ballot_sync(kAllLanes, direct);
          if (direct && largest_magnitude(gradients) * cells[p].mask != 0) {
            const bool crowded =
                !kIsHalf<T> && may_be_crowded<kVariant>(pair, slot, cells[p], __popc(company));
            add_directly<kVariant>(source, op.totals, cells[p], gradients, crowded);
          }
          __syncwarp();
        }
      }
      if (again || !patch.exists()) return;
      if (!patch.overloaded()) break;
      locator.request(pair, source.slot(share.first));
      weights.rewind();
    }

    const int first_image = share.corner(source).image;
    patch.for_each_sum(op.pixels, [&](const PatchPixel& pixel, int octet, const Octet& sums) {
      const int image = first_image + pixel.image;
      op.totals.add(share.piece(source, image, pixel.in_image, octet), sums, false, kHopper);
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
  const Array offset = destination(op.grad_offset, buffers.offset_parts);
  const Array mask = destination(op.grad_mask, buffers.mask_parts);
  const auto aligned = [](const Array& array) {
    return is_aligned(array.data, 2 * size_of(array.dtype));
  };
  const int batch = op.input.batch;
  const DataGradients gradients{
      .totals = {op, plan, buffers},
      .offset = offset,
      .mask = mask,
      .part_size = batch * source.image_taps * source.points,
      .paired = op.size[0] % 2 == 0 && aligned(offset) && aligned(mask),
      .stages = plan.band ? 0 : plan.filter_slices() / Plan::stage_slices(plan.terms),
      .zeros = source.groups * plan.point_slices() * plan.filter_octets() * plan.terms * kSlice,
      .shares = {op, plan},
      .pixels = plan};
  with_variant(context, op, [&]<class T, Variant kVariant>() {
    using Format = PatchFormat<T>;
    const auto spread = [&](const Source& source, const DataGradients& wanted) {
      const int bytes = WeightPipeline<T, kOnHopper<kVariant>>::kBytes + kPatchHeaderBytes +
                        source.plan.patch_octets * patch_octet_bytes(Format::kWords);
      launch(context, spread_tiles<T, kVariant>, wanted.shares.grid(plan, bytes), source, wanted,
             Format(1 << op.dims, op.taps()));
    };
    DataGradients input_only = gradients;
    input_only.offset = input_only.mask = {};
    if (buffers.limbs) {
      DataGradients bounds = input_only;
      bounds.totals = gradients.totals.measuring();
      spread(source, bounds);
    }
    if (!plan.slopes_apart) return spread(source, gradients);
    spread(source, input_only);
    Source without_input = source;
    without_input.buffers.sums = nullptr, without_input.plan.patch_octets = 0;
    spread(without_input, gradients);
  });
}

}  // namespace pyops::cuda::deform
