// A block's sums for the pixels around its tile, in a banded and deterministic plan.
//
// As in patch.cuh they are integers in shared memory. But here the channels are unrelated, and one
// may be huge at a point where the others are faint. So each channel has a scale of its own, and
// each sum two words: one for the whole parts of its terms, and one for their fractions. Both have
// room for every term that the block could add. A cell is taken if it fits the scales, and if the
// bound on its faintest channel's terms would keep kDigits bits.
//
// The quads of a warp go through the channels in different orders, so in a slab of four octets each
// lane has a bank to itself, whichever pixel it adds to.
#pragma once

#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/ops/deform_conv/frame.cuh"
#include "cuda/ops/deform_conv/sampler.cuh"
#include "cuda/ops/deform_conv/totals.cuh"

namespace pyops::cuda::deform {

struct BandRules {
  BandRules(const DeformLayer& layer, const Plan& plan) {
    constexpr int kDigits = 20;
    constexpr int kMostBits = 21;  // that a float rounds to a whole number by one addition
    const int64_t terms = std::min<int64_t>(2 * plan.tile_pairs * layer.taps(), kMostBandTerms);
    const int bits = std::min(kMostBits, 31 - int(std::bit_width(uint64_t(terms))));
    capacity = std::ldexp(1.0f, bits);
    fraction = std::ldexp(1.0f, -bits - 1);
    faint = plan.patch[0] ? std::ldexp(fraction, kDigits) : NAN;
  }

  // In units of the first word: the largest term, the unit of the second word, and the smallest
  // bound on a term. Without a patch that is NaN, and no cell is taken.
  float capacity, fraction, faint;
};

class BandPatch {
  static constexpr Variant kVariant = Variant::general;
  static constexpr int kLine = 128;       // bytes: lines of whole parts and of fractions take turns
  static constexpr float kUsualMask = 2;  // the most that the scales allow for
  static constexpr float kFaintestPeak = 0x1p-80f;  // below, a float could not hold the scale

 public:
  static PYOPS_INLINE int bytes(const Plan& plan) {
    return kBandScaleBytes + plan.patch_pixels() * plan.width * kBandOctetBytes;
  }

  // The whole block calls this. `bounds` are those of the column gradients at this lane's points.
  __device__ __forceinline__ BandPatch(const Source& source, const BandRules& rules,
                                       const Frame<kVariant>& frame, const Octet (&bounds)[2])
      : source_(source), rules_(rules), frame_(frame) {
    const int pieces = bytes(source.plan) / kPackBytes;
#pragma unroll 4
    for (int i = threadIdx.x; i < pieces; i += blockDim.x) shared_memory<uint4>()[i] = {};
    Octet peaks;
    for (int e = 0; e < kOctet; ++e) peaks[e] = fmaxf(bounds[0][e], bounds[1][e]);
    peaks = turn_pack<kOctet>(peaks, quad_index());
    __syncthreads();
    for (int e = 0; e < kOctet; ++e) {
      atomicMax(own_peaks() + (e ^ quad_index()), __float_as_uint(peaks[e]));
    }
    __syncthreads();
    scales_ = scales();
    for (int p = 0; p < 2; ++p) {
      faintest_[p] = FLT_MAX;
      for (int e = 0; e < kOctet; ++e) {
        const float scaled = bounds[p][e] * scales_[e];
        faintest_[p] = fminf(faintest_[p], bounds[p][e] != 0 ? scaled : FLT_MAX);
      }
    }
  }

  // Returns whether it took the cell, which is that of this lane's point p.
  __device__ __forceinline__ bool add(int p, const Cell& cell, const Octet& gradients) const {
    const Plan& plan = source_.plan;
    const float mask = fabsf(cell.mask);
    Octet scaled;
    for (int e = 0; e < kOctet; ++e) scaled[e] = gradients[e] * scales_[e];
    const bool fits = largest_magnitude(scaled) * mask <= rules_.capacity;
    if (!(fits & (faintest_[p] * mask >= rules_.faint) & frame_.holds(cell))) return false;

    scaled = turn_pack<kOctet>(scaled, quad_index());
    const float fine = kWhole * rules_.fraction;  // as kWhole, for the fractions
    const int first = frame_.place(plan, cell) * plan.width + own_octet();
#pragma unroll 1
    for (int z = 0; z < dims_of<kVariant>(source_) - 1; ++z) {
      const float share = cell.mask * plane_weight(cell, z);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float weight = (c % 2 ? cell.fraction[0] : 1 - cell.fraction[0]) *
                             ((c / 2 ? cell.fraction[1] : 1 - cell.fraction[1]) * share);
        const int pixel = (z * plan.patch[1] + c / 2) * plan.patch[0] + c % 2;
        const unsigned at = offset_of(first + pixel * plan.width) + quad_index() * sizeof(int);
        for (int e = 0; e < kOctet; ++e) {
          const float whole = fmaf(weight, scaled[e], kWhole);
          const float rest = fmaf(weight, scaled[e], kWhole + fine - whole);
          int* const sum = word(at ^ e * int{sizeof(int)});
          atomicAdd(sum, __float_as_int(whole) - __float_as_int(kWhole));
          atomicAdd(sum + kLine / sizeof(int), __float_as_int(rest) - __float_as_int(fine));
        }
      }
    }
    return true;
  }

  // The whole block calls this, after its last addition. Calls action(PatchPixel, octet, sums) for
  // this thread's share of the sums that are not zero.
  template <class Action>
  __device__ __forceinline__ void for_each_sum(const PatchPixels& pixels,
                                               const Action& action) const {
    Octet units;
    for (int e = 0; e < kOctet; ++e) units[e] = inverse(scales_[e]);
    __syncthreads();
    frame_.for_each_octet(source_, pixels, [&](const PatchPixel& pixel, int octet) {
      const unsigned at = offset_of(pixel.place * source_.plan.width + octet);
      const auto wholes = load_pack<kOctet>(word(at));
      const auto rests = load_pack<kOctet>(word(at + kLine));
      Octet sums;
      int any = 0;
      for (int e = 0; e < kOctet; ++e) {
        any |= wholes[e] | rests[e];
        sums[e] = fmaf(rests[e], rules_.fraction, wholes[e]) * units[e];
      }
      if (any) action(pixel, octet, sums);
    });
  }

 private:
  // Of the power of two at or below a number.
  static __device__ __forceinline__ float inverse(float value) {
    return __uint_as_float(0x7f000000u - (__float_as_uint(value) & 0x7f800000u));
  }

  __device__ __forceinline__ int own_octet() const {
    return threadIdx.x & (source_.plan.width - 1);
  }

  __device__ __forceinline__ unsigned* own_peaks() const {
    return shared_memory<unsigned>() + own_octet() * kOctet;
  }

  __device__ __forceinline__ Octet scales() const {
    Octet scales = reinterpret<Octet>(load_pack<kOctet>(own_peaks()));
    for (float& scale : scales.at) {
      scale = rules_.capacity / kUsualMask / 2 * inverse(clip(scale, kFaintestPeak, 0x1p126f));
    }
    return scales;
  }

  // In bytes, of the whole parts of an octet, by its place in the patch.
  __device__ __forceinline__ unsigned offset_of(int piece) const {
    const int bytes = piece * kOctet * sizeof(int);
    return bytes + (bytes & -kLine);
  }

  static __device__ __forceinline__ int* word(unsigned offset) {
    return reinterpret_cast<int*>(shared_memory<char>() + kBandScaleBytes + offset);
  }

  const Source& source_;
  const BandRules& rules_;
  Frame<kVariant> frame_;
  Octet scales_;       // from a term to units of the first word
  float faintest_[2];  // of each point's scaled bounds that are not zero
};

}  // namespace pyops::cuda::deform
