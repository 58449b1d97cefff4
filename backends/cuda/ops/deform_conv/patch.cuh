// A block's sums for the pixels around its tile, in shared memory.
//
// The taps of neighbouring points land on the same pixels many times over, and shared memory adds
// ten times as fast as the L2 cache. It does so only for integers, so the sums are in fixed point,
// which also makes them the same on every run. The scale comes from the block's first column
// gradients, and is a guess that results do not depend on:
//
//   - A cell that is outside the patch, too large for the scale, or too faint, is not taken.
//   - Each cell's load, the sum of its terms' magnitudes, shows if a sum may have wrapped.
//
// Pixels are stored in squares of 2 x 2. The lanes of a warp go through the corners and through
// runs of channels in different orders, and so do not meet in a bank. The wide slabs of 2-D layers
// need runs of two for that. Volumes have narrow slabs, and a run is the whole octet.
#pragma once

#include "cuda/ops/deform_conv/frame.cuh"
#include "cuda/ops/deform_conv/sampler.cuh"
#include "cuda/ops/deform_conv/totals.cuh"

namespace pyops::cuda::deform {

struct PatchRules {
  PatchRules(const DeformConvBackward& op)
      : capacity(0x1.fcp30f / (op.dims - 1)),
        headroom(12 + op.taps()),
        faint(op.deterministic && !is_half(op.input.dtype) ? 0x1p-5f : 0x1p-10f) {}

  float capacity;  // of a cell, in quarter units: a pixel is a corner of four or eight cells
  float headroom;  // the load that the scale allows for, in largest terms
  float faint;     // the share of the largest gradient below which too few digits would be left
};

constexpr int patch_bytes(int octets) { return octets * (kOctet + 1) * 4 + kPackBytes; }

template <Variant kVariant>
class Patch {
  static constexpr bool kFlat = kVariant == Variant::flat;
  static constexpr int kOctets = patch_octets(kOnHopper<kVariant>, kAmpereCode);
  static constexpr int kRun = kVariant == Variant::volume ? kOctet : 2;
  static constexpr int kRunBytes = kRun * sizeof(int);
  static constexpr float kLoadUnit = 0x1p18f;   // loads cannot wrap themselves
  static constexpr float kMaskSlack = 0x1p-4f;  // a mask is one number, and often small by chance
  // Beyond these, a float could not hold the scale.
  static constexpr float kLightestLoad = 0x1p-90f, kHeaviestLoad = 0x1p120f;

 public:
  struct Memory {
    int sums[kOctet / kRun][kOctets][kRun];
    unsigned loads[kOctets];
    unsigned peaks[4];  // of the gradients and of the mask
  };
  static_assert(sizeof(Memory) == patch_bytes(kOctets));

  // `corner` is the tile's first pair, and `own` this lane's. `address` starts a row of banks. The
  // block must meet before it uses the patch.
  __device__ __forceinline__ Patch(const Source& source, const PatchRules& rules, unsigned address,
                                   const Pair& corner, const Pair& own)
      : source_(source),
        rules_(rules),
        memory_(*shared_pointer<Memory>(address)),
        frame_(source, corner, own) {
    const Plan& plan = source.plan;
    const auto& origin = frame_.origin;
    for (int side = 0; side < 2; ++side) {
      const int odd = (lead(1) ^ side ^ origin[1]) & 1;
      const int rows = origin[2] * plan.patch[1] + origin[1] + odd;
      rows_[side] = address + int{sizeof(int)} * turn() +
                    kRunBytes * plan.width * (odd - 2 * origin[0] - rows * plan.patch[0]);
    }
    if (!exists()) return;
#pragma unroll 4
    for (int i = threadIdx.x; i < sizeof(Memory) / kPackBytes; i += blockDim.x) {
      shared_pointer<uint4>(address)[i] = {};
    }
  }

  __device__ __forceinline__ bool exists() const {
    return source_.buffers.sums && source_.plan.patch[0] > 0;
  }

  // In the order in which this lane adds to them, which also suits its loads.
  __device__ __forceinline__ Sides sides(const Cell& cell, int axis) const {
    return {cell, axis, lead(axis)};
  }

  // The whole block calls this, with its first column gradients and cells.
  __device__ __forceinline__ void choose_scale(const Sums& sums, const Cell (&cells)[2]) {
    float gradient = 0, mask = 0;
    for (const float sum : sums.at) gradient = fmaxf(gradient, fabsf(sum));
    for (const Cell& cell : cells) {
      if (touches_image<kVariant>(source_, cell)) mask = fmaxf(mask, fabsf(cell.mask));
    }
    gradient = warp_max(gradient), mask = warp_max(mask);
    const int lane = threadIdx.x % kWarp;
    if (lane < 2) atomicMax(memory_.peaks + lane, __float_as_uint(lane ? mask : gradient));
    __syncthreads();
    gradient = __uint_as_float(memory_.peaks[0]), mask = __uint_as_float(memory_.peaks[1]);
    const float load = gradient * mask * rules_.headroom;
    if (!(load > kLightestLoad && load < kHeaviestLoad)) return;
    scale_ = __uint_as_float(__float_as_uint(__fdividef(rules_.capacity, load)) & 0x7f800000u);
    faint_gradient_ = gradient * rules_.faint, faint_mask_ = mask * rules_.faint * kMaskSlack;
  }

  // `peak` is the largest magnitude among the cell's column gradients.
  __device__ __forceinline__ bool takes(const Cell& cell, float peak) const {
    bool takes = peak * fabsf(cell.mask * scale_) < rules_.capacity;
    takes &= peak >= faint_gradient_;
    takes &= fabsf(cell.mask) >= faint_mask_;
    return takes & frame_.holds(cell);
  }

  __device__ __forceinline__ void add(const Cell& cell, const Octet& gradients, float peak) const {
    const Sides x = sides(cell, 0), y = sides(cell, 1);
    const Plan& plan = source_.plan;
    const int octet = cell.piece & (plan.width - 1);
    const float factor = cell.mask * scale_;
    int quarters[kOctet];
    const Octet turned = turn_pack<kRun>(gradients, turn());
    for (int e = 0; e < kOctet; ++e) quarters[e] = __float2int_rn(factor * turned[e]);
    atomicAdd(memory_.loads + (frame_.place(plan, cell) * plan.width + octet),
              __float2uint_ru(peak * fabsf(factor) * (1 / kLoadUnit)));

    const int pixel_bytes = kRunBytes * plan.width, row_bytes = pixel_bytes * plan.patch[0];
#pragma unroll 1
    for (int z = 0; z < dims() - 1; ++z) {
      // Widened before the loop, they would take four instructions for each product.
      for (int& quarter : quarters) asm volatile("" : "+r"(quarter));
      const int plane = kFlat ? 0 : (cell.first[2] + z) * plan.patch[1];
      const float share = plane_weight(cell, z) * 0x1p30f;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int weight = __float2int_rn(x.weight[c % 2] * (y.weight[c / 2] * share));
        const unsigned at = x.at[c % 2] * (2 * pixel_bytes) + ((plane + y.at[c / 2]) * row_bytes +
                                                               (rows_[c / 2] + kRunBytes * octet));
        for (int e = 0; e < kOctet; ++e) {
          const int64_t product = int64_t{quarters[e]} * weight + (int64_t{1} << 31);
          int* const sum = shared_pointer<int>(at ^ e % kRun * int{sizeof(int)});
          atomicAdd(sum + e / kRun * kRun * kOctets, int(product >> 32));
        }
      }
    }
  }

  // The whole block calls this, after its last addition.
  __device__ __forceinline__ bool overloaded() const {
    __syncthreads();
    unsigned largest = 0;
    for (int i = threadIdx.x; i < kOctets; i += blockDim.x) {
      largest = max(largest, memory_.loads[i]);
    }
    return __syncthreads_or(largest * kLoadUnit > rules_.capacity);
  }

  // Calls action(PatchPixel, octet, sums) for this thread's share of the sums that are not zero.
  template <class Action>
  __device__ __forceinline__ void for_each_sum(const PatchPixels& pixels,
                                               const Action& action) const {
    const float unit = __fdividef(4, scale_);
    frame_.for_each_octet(source_, pixels, [&](const PatchPixel& pixel, int octet) {
      Octet sums;
      int any = 0;
      for (int first = 0; first < kOctet; first += kRun) {
        const auto run = load_pack<kRun>(memory_.sums[first / kRun][index(pixel) + octet]);
        for (int e = 0; e < kRun; ++e) any |= run[e], sums[first + e] = run[e] * unit;
      }
      if (any) action(pixel, octet, sums);
    });
  }

 private:
  __device__ __forceinline__ int dims() const { return dims_of<kVariant>(source_); }

  // The parity of the side at which this lane starts along x or y.
  __device__ __forceinline__ int lead(int axis) const {
    if constexpr (kRun < kOctet) return quad_index() >> axis;
    const int order = threadIdx.x >> (__ffs(source_.plan.width) - 1);
    return axis == 0 ? order ^ order >> 1 : order;
  }

  // Which channel of each run this lane adds first.
  static __device__ __forceinline__ int turn() { return quad_index() / (kOctet / kRun); }

  // Of a pixel's first octet, by its place in the patch.
  __device__ __forceinline__ int index(const PatchPixel& pixel) const {
    const Plan& plan = source_.plan;
    const auto [u, v, w] = pixel.at;
    return ((w * plan.patch[1] + (v & ~1)) * plan.patch[0] + (v & 1) + 2 * u) * plan.width;
  }

  const Source& source_;
  const PatchRules& rules_;
  Memory& memory_;
  Frame<kVariant> frame_;
  // The rows on each side of this lane's cells have one parity, so their addresses are linear.
  unsigned rows_[2];                               // at the image's origin
  float scale_ = 1;                                // from a term to quarter units
  float faint_gradient_ = NAN, faint_mask_ = NAN;  // without a scale, no cell is taken
};

}  // namespace pyops::cuda::deform
