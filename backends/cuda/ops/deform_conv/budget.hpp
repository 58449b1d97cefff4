// What the tiled kernels keep in shared memory. Plans fit it to the card, and kernels lay it out.
#pragma once

#include "cuda/ops/deform_conv/plan.hpp"

namespace pyops::cuda::deform {

inline constexpr int kBankRowBytes = 128;

// ---- Pipelines of right operands: pipeline.cuh ----

enum class Kernel { forward, data_gradients, weight_gradient };

// Stages on Hopper. Other cards have two. More would take the L1 cache that the samples come from.
inline constexpr int kHopperStages[][2] = {
    // halves, floats
    {4, 3},  // forward
    {3, 2},  // data_gradients
    {4, 3},  // weight_gradient
};

constexpr int pipeline_stages(Kernel kernel, int terms, bool hopper) {
  return hopper ? kHopperStages[int(kernel)][terms > 1] : 2;
}

// A stage holds `operands` operands. One more row of banks holds the barriers.
constexpr int pipeline_bytes(Kernel kernel, int terms, bool hopper, int operands) {
  const int operand_bytes = kSide * kSlice * terms * sizeof(std::uint16_t);
  return pipeline_stages(kernel, terms, hopper) * operands * operand_bytes + kBankRowBytes;
}

// ---- A warpgroup's samples on their way to the weight's gradient: weight_gradient.cu ----

inline constexpr int kTransposerPitch = kSlice + 2;  // pieces: two quads store to all the banks

// Two slices of points, for two steps.
constexpr int transposer_bytes(int terms) {
  return 2 * terms * 2 * kQuad * kTransposerPitch * kPackBytes;
}

// ---- A block's sums of the input's gradient: patch.cuh ----

constexpr int patch_words(int terms) { return terms == 1 ? 1 : 2; }  // of one sum

// The most octets of pixels. The rest of the memory serves better as L1 cache. On Hopper a patch
// always has this room, which makes its strides constants.
inline constexpr int kMostPatchOctets[][2] = {
    // one word, two words
    {2048, 2048},  // other cards, if they have as much
    {3840, 3136},  // Hopper, which keeps 92 KB and 28 KB of cache
};

constexpr int most_patch_octets(int words, bool hopper) {
  return kMostPatchOctets[hopper][words - 1];
}

inline constexpr int kPatchHeaderBytes = 3 * kBankRowBytes;
// Each octet has a load besides its sums.
constexpr int patch_octet_bytes(int words) {
  return words * kOctet * sizeof(int) + (words == 1 ? 4 : 2);
}
// With more, a tile's cells could wrap a load.
constexpr int most_patch_taps(int words) { return words == 1 ? 1023 : 255; }

}  // namespace pyops::cuda::deform
