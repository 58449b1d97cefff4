// Applies a band along x to a batch of lines that lie in scratch memory. There are three methods,
// none with a gather, and all add the same terms in the same order:
//
//   pixels      with many channels, a vector holds channels of one pixel.
//   permuted    where the targets of a vector read neighbouring sources, a term is a contiguous
//               load and a permutation. That covers all enlarging, and mild shrinking.
//   transposed  otherwise a vector holds the same element of several lines, which makes the batch
//               one line of pixels with many channels. The cost does not depend on the ratio.
#pragma once

#include "cpu/ops/resize/band.hpp"
#include "cpu/ops/resize/lines.hpp"
#include "cpu/primitives/simd.hpp"

namespace pyops::cpu::resize {

template <class Real>
class Columns {
  using V = Vec<Real>;
  using Index = typename V::Index;
  static constexpr int kWidth = V::kSize;

 public:
  static constexpr int kMostPermutedTerms = 8;
  // This many lines share each load from the tables.
  static constexpr int kPermutedLines = 4;

  // For lines with these pitches.
  Columns(int64_t channels, bool by_pixels, int64_t source_pitch, int64_t target_pitch,
          Carver& carver)
      : channels_(channels), by_pixels_(by_pixels) {
    if (by_pixels) return;
    const int64_t blocks = target_pitch / kWidth;
    scratch_ = {carver.take<Block>(blocks), carver.take<V>(blocks * kMostPermutedTerms),
                carver.take<V>(source_pitch), carver.take<V>(target_pitch)};
  }

  static bool fills_vectors(int64_t channels) { return 4 * channels >= 3 * kWidth; }

  void prepare(const Band<Real>& band);

  // The size of a batch: a power of two, and at most a vector's width.
  int batch() const {
    return method_ == Method::pixels ? 1 : method_ == Method::transposed ? kWidth : kPermutedLines;
  }

  void apply(Lines<Real> source, Lines<Real> target) const;

 private:
  enum class Method { pixels, one_vector, two_vectors, four_vectors, transposed };

  // The terms of one vector of targets. Lane i sums sources from base + offset[i] on.
  struct Block {
    Index offset;
    int32_t base;
    int32_t full, most;  // In the first `full` terms, no lane has a weight of 0.
  };

  struct Scratch {
    Block* blocks;       // one for each vector of a target line
    V* weights;          // kMostPermutedTerms a block
    V *source, *target;  // one for each element of a line's pitch
  };

  Method tabulate() const;
  template <int kVectors>
  void sum_permuted(Lines<Real> source, Lines<Real> target) const;
  void sum_transposed(Lines<Real> source, Lines<Real> target) const;

  int64_t channels_;
  bool by_pixels_;
  Scratch scratch_{};
  Band<Real> band_;
  Method method_ = Method::pixels;
};

}  // namespace pyops::cpu::resize
