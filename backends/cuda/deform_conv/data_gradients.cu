// The gradients of the input, the offsets and the mask, with no column buffer.
//
// A block takes one tile of points and a few neighbouring units. Tensor cores multiply the weights
// by the upstream gradient, and the column gradients go no further than shared memory. From there
// they are spread over the input's gradient (merge.cuh), and multiplied by the corners of their
// cells, which gives the gradients of the offsets and the mask.

#include "cuda/deform_conv/exact_sums.cuh"
#include "cuda/deform_conv/merge.cuh"

namespace pyops::cuda::deform {
namespace {

constexpr int kMostWarpgroups = 3;  // a row of the usual kernel
constexpr int kStagedSlices = 2;    // of the upstream gradient, between two barriers
template <class T>
constexpr int kOperand = kTerms<T> * kSlicePieces * kTile;

struct DataGradients {
  Image upstream;
  const Piece* weights;  // [group][unit][slice of filters][piece][column]
  int slices;
  Divisor<int> unit_blocks, groups, tiles_per_image;
  float* sums;  // null if the input's gradient is not wanted
  ExactSums exact;
  // If an offset group has several spans, each writes a float array of its own.
  TapGradients taps;
};

// Byte offsets in the block's shared memory. At 0 is the scratch of the sort, then the upstream
// gradient, and then the column gradients.
struct Layout {
  int list, sites, slots, end;
};

template <class T>
Layout lay_out(const Tiling& tiling, int warpgroups) {
  Layout at;
  at.list = std::max<int>({Merger::scratch_bytes(tiling, warpgroups),
                           int{kStagedSlices * kOperand<T> * sizeof(Piece)},
                           kTile * ColumnGradients::pitch(warpgroups) * int{sizeof(float)}});
  at.sites = at.list + Merger::list_bytes(tiling, warpgroups);
  at.slots = at.sites + Sites::bytes(tiling, warpgroups);
  at.end = at.slots + warpgroups * tiling.slots_per_unit * sizeof(Slot);
  return at;
}

template <class T>
__global__ void pack_weights(const __grid_constant__ Tiling tiling, Piece* packed,
                             Divisor<int> units, Divisor<int> pieces) {
  constexpr int kCount = kPackCount<T>;
  // Neighbouring threads take neighbouring units, whose taps are adjacent in a filter.
  const auto [rest, unit] = units.divide(thread_index());
  const int column = rest % kTile;
  const auto [group, piece] = pieces.divide(rest / kTile);
  if (group >= tiling.layer.groups) return;
  const int filters = tiling.plan.filters, index = tiling.weight_index(unit * kTile + column);
  const int64_t filter_size = tiling.layer.input.channels / tiling.layer.groups * tiling.taps;
  const T* weights = tiling.layer.weight.as<T>() + group * filters * filter_size + index;
  Pack<T, kCount> values;
  for (int e = 0; e < kCount; ++e) {
    const int f = interleaved<T>(piece * kCount + e);
    values[e] = index >= 0 && f < filters ? fetch(weights + f * filter_size) : T{};
  }
  packed += ((group * units.value + unit) * int64_t{pieces.value} + piece) * kTile + column;
  store_pack(packed->at, reinterpret<Piece>(values));
}

// The gradients of a warpgroup's columns (the rows of the result) at a tile's points. `upstream` is
// the group's first filter at this thread's point, and `filters` is 0 if there is no such point.
template <class T, bool kHopper>
__device__ __forceinline__ Sums multiply(const DataGradients& op, const Piece* weights,
                                         const T* upstream, int filters, bool tf32) {
  constexpr int kCount = kPackCount<T>, kBatch = 3;
  Piece* const stage = shared_memory<Piece>();
  const int64_t stride = op.upstream.channel_stride;
  const int step = blockDim.x / kTile;
  weights += quad_lane() * kTile + quad_row();
  Sums sums[1];
#pragma unroll 1
  for (int first = 0; first < op.slices; first += kStagedSlices) {
    const int slices = min(kStagedSlices, op.slices - first), pieces = slices * kSlicePieces;
#pragma unroll 1
    for (int start = threadIdx.x / kTile; start < pieces; start += kBatch * step) {
      Pack<T, kCount> values[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int piece = start + b * step, f = (first * kSlicePieces + piece) * kCount;
        values[b] = load_filters(upstream + f * stride, stride, piece < pieces ? filters - f : 0);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int piece = start + b * step;
        if (piece >= pieces) break;
        Piece* to = stage + piece / kSlicePieces * kOperand<T> + piece % kSlicePieces * kTile;
        store_operand<T>(to + threadIdx.x % kTile, kTile, reinterpret<Piece>(values[b]), tf32);
      }
    }
    publish_operand<kHopper>();
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, weights += kSlicePieces * kTile) {
      Fragment left;
      for (int k = 0; k < 4; ++k) {
        left.at[k / 2][k % 2] = fetch_pack<4>(weights[k / 2 * 8 + k % 2 * 4 * kTile].at);
      }
      Product<T, kHopper, kTile>::add(sums, left, stage + slice * kOperand<T>, tf32);
    }
    __syncthreads();
  }
  return sums[0];
}

// One image's float sums, as Merger's target. Without vector atomics, neighbouring lanes take
// neighbouring channels.
template <bool kHopper>
struct FloatTarget {
  static constexpr int kWidth = kHopper ? 4 : 1, kFewestLanesShift = kHopper ? 1 : 3;
  struct Place {};

  __device__ __forceinline__ Place find(int, const Slot&) const { return {}; }
  __device__ __forceinline__ void add(Place, int pixel, int channel,
                                      Pack<float, kWidth> terms) const {
    atomic_add(sums + int64_t{pixel} * channels + channel, terms, kHopper);
  }

  float* sums;
  int channels;
};

// The same for fixed-point sums. Four lanes fill a sector.
struct ExactTarget {
  static constexpr int kWidth = 1, kFewestLanesShift = 2;
  using Place = unsigned;

  __device__ __forceinline__ Place find(int pixel, const Slot& slot) const {
    return fetch(exact.bounds + int64_t{pixel} * segments + slot.segment);
  }
  __device__ __forceinline__ void add(Place bound, int pixel, int channel,
                                      Pack<float, 1> term) const {
    __builtin_assume(bound <= 0x7f7fffffu);
    const int64_t at = int64_t{pixel} * channels + channel;
    if (isfinite(term[0])) {
      atomicAdd(exact.limbs + at, exact.fixed.encode(term[0], bound)[0]);
    } else {
      atomicAdd(sums + at, term[0]);
    }
  }

  ExactSums exact;
  float* sums;
  int channels, segments;
};

// Replaces each of a warp's sites by the Slopes of its sample, weighted by the column gradients.
template <class T>
__device__ __forceinline__ void find_slopes(const Tiling& tiling, const Sampler<T>& sampler,
                                            ColumnGradients gradients) {
  constexpr int kCount = kPackCount<T>;
  const Sites& sites = sampler.sites;
  const int pieces_per_slot = int(tiling.plan.run) / kCount;
  Slopes<float> slopes[2];
#pragma unroll 1
  for (int step = 0; step < 2 * kSlicesPerTile<T>; ++step) {
    const Column<T> column = sampler.column(step);
    const int index = sampler.site_index(column.slot, quad_row());
    const Site site[2] = {sites.lower[index], sites.lower[index + 8]};
#pragma unroll 1
    for (int p = 0; p < sites.planes(); ++p) {
      Pack<T, kCount> values[2][4];
      Plane plane[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        plane[h] = sites.plane(index + 8 * h, site[h], p);
        sampler.load(values[h], column, plane[h].corners);
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float* own = gradients.row(quad_row() + 8 * h) + threadIdx.x / kWarpgroup * kTile;
        const auto gradient = load_pack<kCount>(own + column.index);
        float dots[4] = {};
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const auto wide = widen(values[h][c]);
          for (int e = 0; e < kCount; ++e) dots[c] = fmaf(gradient[e], wide[e], dots[c]);
          if (!column.exists || !plane[h].corners.inside(c)) dots[c] = 0;
        }
        slopes[h].add_plane(p, dots, site[h].tx, site[h].ty, plane[h].tz);
      }
    }
    if (4 * (step + 1) & (pieces_per_slot - 1)) continue;  // the slot has more pieces

    __syncwarp();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Slopes<float>& total = slopes[h];
#pragma unroll
      for (int lanes = 1; lanes < 4; lanes *= 2) {
        if (lanes >= pieces_per_slot) break;
        total.value += __shfl_xor_sync(kAllLanes, total.value, lanes);
        for (int a = 0; a < 3; ++a) {
          if (a < 2 || sites.volume)
            total.along[a] += __shfl_xor_sync(kAllLanes, total.along[a], lanes);
        }
      }
      for (float& slope : total.along) slope *= site[h].mask;
      if ((quad_lane() & (pieces_per_slot - 1)) == 0) {
        sites.lower[index + 8 * h] = reinterpret<Site>(total);
      }
      total = {};
    }
  }
  __syncwarp();
}

// Writes what find_slopes left, with neighbouring points in neighbouring lanes.
template <class T>
__device__ __forceinline__ void store_slopes(const Tiling& tiling, const Sampler<T>& sampler,
                                             const Slot* slots, int image, TapGradients to) {
  const DeformLayer& layer = tiling.layer;
  const int row = sampler.first_row() + threadIdx.x % kWarpRows, point = sampler.point(row).index;
  const int64_t image_taps = int(layer.offset_groups) * tiling.taps;
  if (point < 0) return;
#pragma unroll 1
  for (int s = threadIdx.x % kWarp / kWarpRows; s < tiling.slots_per_unit; s += kWarp / kWarpRows) {
    const Slot& slot = slots[s];
    if (slot.count == 0) break;
    const int part = tiling.spans_per_offset_group.divide(slot.span).remainder;
    const Site site = sampler.sites.lower[sampler.site_index(s, row)];
    to.store<T>((part * layer.input.batch + image) * image_taps + slot.offset_tap, point,
                tiling.points.count, layer.dims, reinterpret<Slopes<float>>(site));
  }
}

// A split product needs too many registers for two blocks.
template <class T, bool kHopper>
__global__ void __launch_bounds__(kMostWarpgroups* kWarpgroup, kIsHalf<T> ? 2 : 1)
    spread_tiles(const __grid_constant__ Tiling tiling, const __grid_constant__ DataGradients op,
                 const __grid_constant__ Layout layout) {
  if constexpr (kHopperCode || !kHopper) {
    const Plan& plan = tiling.plan;
    const int warpgroup = threadIdx.x / kWarpgroup;
    const auto [rest, unit_block] = op.unit_blocks.divide(blockIdx.x);
    const auto [tile, group] = op.groups.divide(rest);
    const auto [image, place] = op.tiles_per_image.divide(tile);
    const int units = plan.units, unit = unit_block * (blockDim.x / kWarpgroup) + warpgroup;

    char* const memory = shared_memory<char>();
    Slot* const slots = reinterpret_cast<Slot*>(memory + layout.slots);
    Slot* const own_slots = slots + warpgroup * tiling.slots_per_unit;
    Sampler<T> sampler(tiling, memory + layout.sites);
    const Slot slot = tiling.slot(group, unit * tiling.slots_per_unit + sampler.own_slot());
    if (threadIdx.x % kWarpgroup < tiling.slots_per_unit) own_slots[sampler.own_slot()] = slot;
    sampler.start_tile(image, place * kTile);
    sampler.find_cells(slot);

    Merger merger(tiling, sampler.sites, slots, reinterpret_cast<Entry*>(memory + layout.list));
    if (op.sums) merger.sort(shared_memory<unsigned>(), op.exact.limbs);

    const Image& upstream = op.upstream;
    const int point = tiling.point(place * kTile + threadIdx.x % kTile).index;
    const int64_t packed_unit = group * units + min(unit, units - 1);
    const Sums sums = multiply<T, kHopper>(
        op, op.weights + packed_unit * op.slices * kSlicePieces * kTile,
        upstream.as<T>() + image * upstream.batch_stride + point * upstream.stride[0] +
            group * plan.filters * upstream.channel_stride,
        point < 0 ? 0 : plan.filters, tiling.layer.allow_tf32);
    const ColumnGradients gradients{shared_memory<float>()};
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      gradients.row(Sums::column(i))[warpgroup * kTile + Sums::row(i)] = sums.at[i];
    }
    __syncthreads();

    if (op.sums) {
      const int64_t before = image * tiling.layer.input.pixels();
      const int channels = plan.padded_channels();
      float* const image_sums = op.sums + before * channels;
      if (op.exact.limbs) {
        const ExactSums exact{op.exact.limbs + before * channels,
                              op.exact.bounds + before * plan.segments, op.exact.fixed};
        merger.add_to(ExactTarget{exact, image_sums, channels, int(plan.segments)}, gradients);
      } else {
        merger.add_to(FloatTarget<kHopper>{image_sums, channels}, gradients);
      }
    }
    if (!op.taps) return;
    __syncthreads();  // the sites are about to be overwritten
    find_slopes(tiling, sampler, gradients);
    store_slopes(tiling, sampler, own_slots, image, op.taps);
  }
}

// Where the kernel writes the gradient of the offsets or the mask.
class TapGradient {
 public:
  TapGradient(const Context& context, Array result, int64_t count, int64_t parts)
      : result_(result),
        count_(count),
        parts_(parts),
        memory_(context, result && parts > 1 ? parts * count : 0) {}

  Array destination() const { return memory_.get() ? Array{memory_.get(), DType::f32} : result_; }

  void finish(const Context& context) const {
    if (memory_.get()) add_parts(context, destination(), parts_, count_, result_);
  }

 private:
  Array result_;
  int64_t count_, parts_;
  Workspace<float> memory_;
};

template <class T, bool kHopper>
void spread(const Context& context, const DeformConvBackward& op, const Tiling& tiling,
            float* sums) {
  const Plan& plan = tiling.plan;
  const int slices = divide_up(plan.filters, kSliceDepth<T>);
  const int64_t pieces = op.groups * plan.units * slices * kSlicePieces * kTile;
  const Workspace<Piece> weights(context, pieces);
  launch(context, pack_weights<T>, cover(pieces), tiling, weights.get(), plan.units,
         slices * kSlicePieces);

  int warpgroups = std::min<int64_t>(kMostWarpgroups, plan.units);
  while (warpgroups > 1 && lay_out<T>(tiling, warpgroups).end > device_of(context).shared_bytes) {
    --warpgroups;
  }
  const Layout layout = lay_out<T>(tiling, warpgroups);
  const int64_t unit_blocks = divide_up(plan.units, warpgroups);
  const int64_t tiles_per_image = divide_up(op.points(), kTile);
  const Grid grid{op.input.batch * tiles_per_image * op.groups * unit_blocks,
                  warpgroups * kWarpgroup, layout.end};

  const int64_t samples = op.input.batch * op.offset_groups * op.taps() * op.points();
  const TapGradient offset(context, op.grad_offset, samples * op.dims, plan.spans_per_offset_group);
  const TapGradient mask(context, op.grad_mask, samples, plan.spans_per_offset_group);
  const auto queue = [&](const ExactSums& exact) {
    launch(context, spread_tiles<T, kHopper>, grid, tiling,
           {op.grad_output,
            weights.get(),
            slices,
            unit_blocks,
            op.groups,
            tiles_per_image,
            sums,
            exact,
            {offset.destination(), mask.destination()}},
           layout);
  };
  if (sums) {
    const int64_t count = op.input.batch * op.input.pixels() * plan.padded_channels();
    submit(context, Clear{sums, count * sizeof(float)});
  }
  if (sums && op.deterministic) {
    add_exactly<T>(context, op, tiling, sums, queue);
  } else {
    queue(ExactSums{nullptr, nullptr, FixedPoint<float>()});
  }
  offset.finish(context);
  mask.finish(context);
}

}  // namespace

void tiled_data_gradients(const Context& context, const DeformConvBackward& op,
                          const TiledLayer& layer, float* sums) {
  const Tiling tiling(op, layer);
  with_tiled_types(context, op.input.dtype,
                   [&]<class T, bool kHopper>(T, std::bool_constant<kHopper>) {
                     spread<T, kHopper>(context, op, tiling, sums);
                   });
}

}  // namespace pyops::cuda::deform
