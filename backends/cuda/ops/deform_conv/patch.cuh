// A block's sums for the pixels around its tile, in shared memory.
//
// The taps of neighbouring points land on the same pixels many times over, and shared memory adds
// ten times as fast as the L2 cache. It does so only for integers, which also makes the sums the
// same on every run: see accumulate/guessed_scale.cuh. Each channel has a scale of its own, which
// is guessed from the block's first column gradients. A cell that does not fit the scales is not
// taken, nor is one outside the patch.
#pragma once

#include "cuda/accumulate/guessed_scale.cuh"
#include "cuda/ops/deform_conv/budget.hpp"
#include "cuda/ops/deform_conv/frame.cuh"
#include "cuda/ops/deform_conv/sampler.cuh"
#include "cuda/ops/deform_conv/totals.cuh"

namespace pyops::cuda::deform {

template <class T>
using PatchFormat = std::conditional_t<patch_words(kTerms<T>) == 1, OneWord, TwoWords>;

// Rows are interleaved in twos, so that pixels are stored in squares of 2 x 2:
//
//            u = 0  1  2  3
//   v = 0        0  2  4  6
//   v = 1        1  3  5  7
//   v = 2        8 10 12 14
//
// A cell's four corners then have four different places modulo 4, wherever it lies. Lanes that go
// through their corners in different orders do not meet in a bank.
__device__ __forceinline__ int swizzle(const Plan& plan, int u, int v, int w) {
  return (w * plan.patch[1] + (v & ~1)) * plan.patch[0] + 2 * u + (v & 1);
}

// The patch starts kStart bytes into the block's shared memory, on a row of banks. After a header:
//
//   sums    [word][run of channels][swizzled pixel][octet][channel of the run]
//   loads   [pixel][octet], of the cells whose first corner that is
//
// Lanes also go through a run in different orders. The wide slabs of 2-D layers need runs of two
// to keep to their own banks. Volumes have narrow slabs, and a run is the whole octet.
template <Variant kVariant, class Format, int kStart>
class Patch {
  static constexpr int kRun = kVariant == Variant::volume ? kOctet : 2;
  static constexpr int kRunBytes = kRun * sizeof(int);

  struct Header {
    unsigned peaks[kQuad][kOctet];  // the bits of the largest column gradients seen
    float scales[kQuad][kOctet];
    unsigned mask_peak;
  };
  static_assert(sizeof(Header) <= kPatchHeaderBytes);
  static_assert(patch_octet_bytes(Format::kWords) ==
                Format::kWords * sizeof(Octet) + sizeof(typename Format::Load));

 public:
  // `corner` is the tile's first pair, and `own` this lane's. `memory` is the shared_address of
  // the block's. The block must meet before it uses the patch.
  __device__ __forceinline__ Patch(const Source& source, const Format& format, unsigned memory,
                                   const Pair& corner, const Pair& own)
      : source_(source), format_(format), frame_(source, corner, own) {
    for (int side = 0; side < 2; ++side) rows_[side] = memory + row_origin((lead(1) ^ side) & 1);
    if (!exists()) return;
    const int bytes = kPatchHeaderBytes + octets() * patch_octet_bytes(Format::kWords);
#pragma unroll 4
    for (int i = threadIdx.x; i < bytes / kPackBytes; i += blockDim.x) {
      at<uint4>(0)[i] = {};
    }
  }

  __device__ __forceinline__ bool exists() const { return source_.plan.patch_octets > 0; }

  // In the order in which this lane adds to them, which also suits its loads.
  __device__ __forceinline__ Sides sides(const Cell& cell, int axis) const {
    return {cell, axis, lead(axis)};
  }

  // Takes note of a step's column gradients, which belong to the octet at `piece`.
  __device__ __forceinline__ void observe(int piece, const Sums& sums) const {
    Octet peaks;
    for (int e = 0; e < kOctet; ++e) {
      peaks[e] = fmaxf(fabsf(sums.octet(0)[e]), fabsf(sums.octet(1)[e]));
    }
    peaks = permute_pack<kOctet>(peaks, quad_index());
    for (int e = 0; e < kOctet; ++e) {
      atomicMax(header().peaks[octet_of(piece)] + (e ^ quad_index()), __float_as_uint(peaks[e]));
    }
  }

  // The whole block calls this, with its first cells, once it has observed their gradients.
  __device__ __forceinline__ void choose_scales(const Cell (&cells)[2]) const {
    float mask = 0;
    for (const Cell& cell : cells) {
      if (touches_image<kVariant>(source_, cell)) mask = fmaxf(mask, fabsf(cell.mask));
    }
    const unsigned mask_peak = warp_max(__float_as_int(mask));
    if (threadIdx.x % kWarp == 0) atomicMax(&header().mask_peak, mask_peak);
    __syncthreads();
    if (threadIdx.x < kSlice) {
      const int octet = threadIdx.x / kOctet, e = threadIdx.x % kOctet;
      const float largest =
          __uint_as_float(header().peaks[octet][e]) * __uint_as_float(header().mask_peak);
      header().scales[octet][e] = guess_scale(format_, largest);
    }
    __syncthreads();
  }

  // Returns whether the patch takes the cell. If it does, and unless `only_asks`, adds the cell.
  __device__ __forceinline__ bool offer(const Cell& cell, const Octet& gradients,
                                        bool only_asks) const {
    Octet values = load_pack<kOctet>(header().scales[octet_of(cell.piece)]);
    const float least = format_.least(lightest_weight(cell));
    bool takes = frame_.holds(cell);
    for (int e = 0; e < kOctet; ++e) {
      values[e] = gradients[e] * values[e] * cell.mask;
      takes &= (fabsf(values[e]) >= least) | (gradients[e] == 0);
    }
    const float peak = largest_magnitude(values);
    takes &= peak < format_.capacity;
    if (takes && !only_asks) add(cell, values, peak);
    return takes;
  }

  // The whole block calls this, after its last addition.
  __device__ __forceinline__ bool overloaded() const {
    __syncthreads();
    unsigned largest = 0;
    for (int i = threadIdx.x; i < octets(); i += blockDim.x)
      largest = max(largest, unsigned{loads()[i]});
    return __syncthreads_or(largest > format_.most_load);
  }

  // Calls action(PatchPixel, octet, sums) for this thread's share of the sums that are not zero.
  template <class Action>
  __device__ __forceinline__ void for_each_sum(const PatchPixels& pixels,
                                               const Action& action) const {
    const Plan& plan = source_.plan;
    const int octet = octet_of(threadIdx.x);
    Octet units = load_pack<kOctet>(header().scales[octet]);
    for (float& unit : units.at) unit = __fdividef(1, unit);
    frame_.for_each_pixel(source_, pixels, [&](const PatchPixel& pixel) {
      const int place = swizzle(plan, pixel.at[0], pixel.at[1], pixel.at[2]) * plan.width + octet;
      Octet totals;
      int any = 0;
      for (int first = 0; first < kOctet; first += kRun) {
        const int* const run = sums() + first * octets() + place * kRun;
        const auto high = load_pack<kRun>(run);
        const auto low = Format::kWords > 1 ? load_pack<kRun>(run + word_stride()) : high;
        for (int e = 0; e < kRun; ++e) {
          any |= high[e] | low[e];
          totals[first + e] = format_.total(high[e], low[e]) * units[first + e];
        }
      }
      if (any) action(pixel, octet, totals);
    });
  }

 private:
  // `values` are on their scales, and `peak` is the largest of them.
  __device__ __forceinline__ void add(const Cell& cell, const Octet& values, float peak) const {
    const Sides x = sides(cell, 0), y = sides(cell, 1);
    const Plan& plan = source_.plan;
    const int octet = octet_of(cell.piece);
    const Octet permuted = permute_pack<kRun>(values, first_channel());
    decltype(Format::prepare(0)) prepared[kOctet];
    for (int e = 0; e < kOctet; ++e) prepared[e] = Format::prepare(permuted[e]);
    add_load(loads(), frame_.place(plan, cell) * plan.width + octet, format_.load(peak));

    const int pixel_bytes = kRunBytes * plan.width, row_bytes = pixel_bytes * plan.patch[0];
#pragma unroll 1
    for (int z = 0; z < dims_of<kVariant>(source_) - 1; ++z) {
      for (auto& value : prepared) Format::pin(value);
      const int plane = kVariant == Variant::flat ? 0 : (cell.first[2] + z) * plan.patch[1];
      const float share = cell.weight(2, z) * Format::kWeightScale;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const auto weight = Format::prepare(x.weight[c % 2] * (y.weight[c / 2] * share));
        const unsigned address =
            x.at[c % 2] * (2 * pixel_bytes) +
            ((plane + y.at[c / 2]) * row_bytes + (rows_[c / 2] + kRunBytes * octet));
        for (int e = 0; e < kOctet; ++e) {
          int* const sum = shared_pointer<int>(address ^ e % kRun * int{sizeof(int)});
          format_.add(sum + e / kRun * kRun * octets(), word_stride(), prepared[e], weight);
        }
      }
    }
  }

  // The least weight of the cell's corners that is not 0.
  static __device__ __forceinline__ float lightest_weight(const Cell& cell) {
    float weight = 1;
    for (int a = 0; a < kAxes<kVariant>; ++a) {
      weight *= cell.upper[a] == 0 ? 1 : fminf(cell.lower[a], cell.upper[a]);
    }
    return weight;
  }

  // Among the image's rows of one parity, swizzle() is linear in x, y and z. This is the offset
  // that it would give this lane's first channel at the image's origin.
  __device__ __forceinline__ unsigned row_origin(int parity) const {
    const Plan& plan = source_.plan;
    const auto& origin = frame_.origin;
    const int place =
        swizzle(plan, -origin[0], parity - origin[1], -origin[2]) - parity * plan.patch[0];
    return kStart + kPatchHeaderBytes + kRunBytes * plan.width * place +
           int{sizeof(int)} * first_channel();
  }

  // The parity of the side at which this lane starts along x or y.
  __device__ __forceinline__ int lead(int axis) const {
    if constexpr (kRun < kOctet) return quad_index() >> axis;
    const int order = threadIdx.x >> (__ffs(source_.plan.width) - 1);
    return axis == 0 ? order ^ order >> 1 : order;
  }

  // Which channel of each run this lane adds first.
  static __device__ __forceinline__ int first_channel() { return quad_index() / (kOctet / kRun); }

  __device__ __forceinline__ int octet_of(int piece) const {
    return piece & (source_.plan.width - 1);
  }

  __device__ __forceinline__ int octets() const {
    constexpr int kHopperOctets = most_patch_octets(Format::kWords, true);
    return kOnHopper<kVariant> ? kHopperOctets : source_.plan.patch_octets;
  }
  __device__ __forceinline__ int word_stride() const { return kOctet * octets(); }

  // If this used shared_pointer too, nvcc 13.0 would never finish compiling.
  template <class Element>
  static __device__ __forceinline__ Element* at(int bytes) {
    return reinterpret_cast<Element*>(shared_memory<char>() + kStart + bytes);
  }
  __device__ __forceinline__ Header& header() const { return *at<Header>(0); }
  __device__ __forceinline__ int* sums() const { return at<int>(kPatchHeaderBytes); }
  __device__ __forceinline__ typename Format::Load* loads() const {
    return reinterpret_cast<typename Format::Load*>(sums() + Format::kWords * word_stride());
  }

  const Source& source_;
  const Format& format_;
  Frame<kVariant> frame_;
  unsigned rows_[2];  // the address of the row_origin of each side of this lane's cells
};

}  // namespace pyops::cuda::deform
