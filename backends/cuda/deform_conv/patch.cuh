// A block's sums for the pixels around its tile, in shared memory.
//
// The taps of neighbouring points land on the same pixels many times over, and shared memory adds
// ten times as fast as the L2 cache. It does so only for integers, so the sums are in fixed point,
// which also makes them the same on every run. The scale comes from the block's first column
// gradients, and is a guess that results do not depend on:
//
//   - A cell that is outside the patch, too large for the scale, or too faint, is not taken.
//   - Each cell's load, the sum of its terms' magnitudes, tells afterwards if a sum may have
//   wrapped.
//
// Pixels are stored in squares of 2 x 2. The eight quads of a warp go through the four corners and
// each two channels in eight different orders, and so never meet in a bank.
#pragma once

#include "cuda/deform_conv/sampler.cuh"

namespace pyops::cuda::deform {

// The larger magnitude, or NaN if either is.
__device__ __forceinline__ float larger_magnitude(float a, float b) {
  if constexpr (kAmpereCode) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
  } else {
    return __int_as_float(max(__float_as_int(a) & INT32_MAX, __float_as_int(b) & INT32_MAX));
  }
}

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

template <int kOctets, bool kFlat>
class Patch {
  static constexpr float kLoadUnit = 0x1p18f;   // loads cannot wrap themselves
  static constexpr float kMaskSlack = 0x1p-4f;  // a mask is one number, and often small by chance

 public:
  struct alignas(16) Memory {
    int sums[kOctet / 2][kOctets][2];
    unsigned loads[kOctets];
    unsigned peaks[4];  // of the gradients and of the mask
  };
  static_assert(sizeof(Memory) == patch_bytes(kOctets));

  // `corner` is the tile's first pair. The block must meet before it uses the patch.
  __device__ __forceinline__ Patch(const Source& source, const PatchRules& rules, Memory& memory,
                                   const Pair& corner)
      : source_(source), rules_(rules), memory_(memory) {
    const Plan& plan = source.plan;
    for (int a = 0; a < 3; ++a) {
      const int size = source.size[a], start = int(corner.origin[a]) - plan.margin[a];
      origin_[a] = a < dims() ? max(min(start, size + 1 - plan.patch[a]), -1) : 0;
      last_[a] = a < dims() ? min(plan.patch[a] - 2, size - 1 - origin_[a]) : 0;
    }
    if (!exists()) return;
    auto* const pieces = reinterpret_cast<uint4*>(&memory);
#pragma unroll 4
    for (int i = threadIdx.x; i < sizeof memory / kPackBytes; i += blockDim.x) pieces[i] = {};
  }

  __device__ __forceinline__ bool exists() const {
    return source_.buffers.sums && source_.plan.patch[0] > 0;
  }

  // The whole block calls this, with the largest magnitudes that each thread has.
  __device__ __forceinline__ void choose_scale(float gradient, float mask) {
    for (int step = kWarp / 2; step; step /= 2) {
      gradient = fmaxf(gradient, __shfl_xor_sync(kAllLanes, gradient, step));
      mask = fmaxf(mask, __shfl_xor_sync(kAllLanes, mask, step));
    }
    const int lane = threadIdx.x % kWarp;
    if (lane < 2) atomicMax(memory_.peaks + lane, __float_as_uint(lane ? mask : gradient));
    __syncthreads();
    gradient = __uint_as_float(memory_.peaks[0]), mask = __uint_as_float(memory_.peaks[1]);
    const float load = gradient * mask * rules_.headroom;
    if (!(load > 0x1p-90f && load < 0x1p120f)) return;
    scale_ = __uint_as_float(__float_as_uint(__fdividef(rules_.capacity, load)) & 0x7f800000u);
    faint_gradient_ = gradient * rules_.faint, faint_mask_ = mask * rules_.faint * kMaskSlack;
  }

  // `peak` is the largest magnitude among the cell's column gradients.
  __device__ __forceinline__ bool takes(const Cell& cell, float peak) const {
    bool takes = peak >= faint_gradient_ && fabsf(cell.mask) >= faint_mask_ &&
                 peak * fabsf(cell.mask * scale_) < rules_.capacity;
    for (int a = 0; a < (kFlat ? 2 : 3); ++a) {
      takes &= unsigned(cell.first[a] - origin_[a]) <= unsigned(last_[a]);
    }
    return takes;
  }

  // `x` and `y` are led by the low two bits of the quad's number.
  __device__ __forceinline__ void add(const Cell& cell, const Sides& x, const Sides& y,
                                      const Octet& gradients, float peak) const {
    const int turn = threadIdx.x / (4 * kQuad) % 2;
    const int octet = cell.piece & (source_.plan.width - 1);
    const float factor = cell.mask * scale_;
    int quarters[kOctet];
    for (int e = 0; e < kOctet; ++e) {
      quarters[e] = __float2int_rn(factor * (turn ? gradients[e ^ 1] : gradients[e]));
    }
    atomicAdd(memory_.loads + index(cell.first[0], cell.first[1], cell.first[2]) + octet,
              __float2uint_ru(peak * fabsf(factor) * (1 / kLoadUnit)));
    Sampler<float, kFlat>::for_each_plane(source_, cell, [&](int z, float share, int) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int weight = __float2int_rn(x.weight[c % 2] * (y.weight[c / 2] * (share * 0x1p30f)));
        const int at = index(x.at[c % 2], y.at[c / 2], cell.first[2] + z) + octet;
        for (int e = 0; e < kOctet; ++e) {
          const int64_t product = int64_t{quarters[e]} * weight + (int64_t{1} << 31);
          atomicAdd(&memory_.sums[e / 2][at][e % 2 ^ turn], int(product >> 32));
        }
      }
    });
  }

  // The whole block calls this, once it has met after its last addition.
  __device__ __forceinline__ bool overloaded() const {
    unsigned largest = 0;
    for (int i = threadIdx.x; i < kOctets; i += blockDim.x)
      largest = max(largest, memory_.loads[i]);
    return __syncthreads_or(largest * kLoadUnit > rules_.capacity);
  }

  // Calls action(pixel, octet, sums) for this thread's share of the sums that are not zero.
  template <class Action>
  __device__ __forceinline__ void for_each_sum(Divisor<int> width, Divisor<int> height,
                                               const Action& action) const {
    const Plan& plan = source_.plan;
    const int octet = threadIdx.x & (plan.width - 1), shift = __ffs(plan.width) - 1;
    const int pixels = plan.patch[0] * plan.patch[1] * plan.patch[2];
    const float unit = __fdividef(4, scale_);
#pragma unroll 1
    for (int i = threadIdx.x >> shift; i < pixels; i += blockDim.x >> shift) {
      const auto [row, u] = width.divide(i);
      const auto [w, v] = height.divide(row);
      const int x = origin_[0] + u, y = origin_[1] + v, z = origin_[2] + w;
      Octet sums;
      int any = 0;
      for (int e = 0; e < kOctet; e += 2) {
        const auto two = load_pack<2>(memory_.sums[e / 2][index(x, y, z) + octet]);
        any |= two[0] | two[1];
        sums[e] = two[0] * unit, sums[e + 1] = two[1] * unit;
      }
      if (any) action(z * source_.plane + y * plan.pitch + x, octet, sums);
    }
  }

 private:
  __device__ __forceinline__ int dims() const { return Sampler<float, kFlat>::dims(source_); }

  __device__ __forceinline__ int index(int x, int y, int z) const {
    const Plan& plan = source_.plan;
    const int row = (kFlat ? 0 : (z - origin_[2]) * plan.patch[1]) + y - origin_[1];
    return ((row & ~1) * plan.patch[0] + (row & 1) + 2 * (x - origin_[0])) * plan.width;
  }

  const Source& source_;
  const PatchRules& rules_;
  Memory& memory_;
  int origin_[3], last_[3];                        // the first pixel, and the last cell from there
  float scale_ = 1;                                // from a term to quarter units
  float faint_gradient_ = NAN, faint_mask_ = NAN;  // without a scale, no cell is taken
};

}  // namespace pyops::cuda::deform
