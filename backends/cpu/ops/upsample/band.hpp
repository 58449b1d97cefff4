// One axis of upsampling as a banded matrix, whose transpose is the backward pass. Either way, a
// target is a weighted sum of consecutive sources, and later targets read later sources.
#pragma once

#include "cpu/primitives/range.hpp"
#include "ops/upsample.hpp"

namespace pyops::cpu::upsample {

struct Resize {
  ResizeAxis axis;
  bool backward = false;

  int64_t targets() const { return backward ? axis.input : axis.output; }
  int64_t sources() const { return backward ? axis.output : axis.input; }

  // What a range of targets reads.
  Range sources_of(Range range) const {
    if (backward) return {first_reaching(1, range.begin), first_reaching(0, range.end)};
    return {axis.taps<float>(range.begin).index[0], axis.taps<float>(range.end - 1).index[1] + 1};
  }

 private:
  // The first output whose tap of that number lies at or past `input`.
  int64_t first_reaching(int tap, int64_t input) const {
    if (input == 0) return 0;
    int64_t low = input < axis.input ? 0 : axis.output;
    for (int64_t high = axis.output; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (axis.taps<float>(middle).index[tap] < input)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }
};

// What one target sums. Backward, that may be nothing.
template <class Real>
struct Terms {
  int64_t first, count;  // counted from the band's first source
  const Real* weights;

  PYOPS_INLINE int64_t end() const { return first + count; }
};

// The matrix's rows for a range of targets.
template <class Real>
struct Band {
  Terms<Real>* terms;  // room for one a target
  Real* weights;       // room for two an output of the forward pass
  Range targets, sources;
  int64_t most_terms = 0;

  void build(const Resize& resize, Range range) {
    if (range == targets) return;
    targets = range;
    sources = resize.sources_of(range);
    most_terms = 0;
    Real* free = weights;
    int64_t first = sources.begin;
    for (int64_t target = range.begin; target < range.end; ++target) {
      const int64_t count = resize.backward ? column(resize.axis, target, first, free)
                                            : row(resize.axis, target, first, free);
      terms[target - range.begin] = {first - sources.begin, count, free};
      most_terms = std::max(most_terms, count);
      free += count;
    }
  }

 private:
  // These two move `first` to the target's first source, write its weights and return their count.
  static int64_t row(const ResizeAxis& axis, int64_t output, int64_t& first, Real* free) {
    const auto taps = axis.taps<Real>(output);
    const bool single = taps.index[0] == taps.index[1];
    first = taps.index[0];
    free[0] = single ? 1 : taps.weight[0];
    free[1] = taps.weight[1];
    return single ? 1 : 2;
  }

  int64_t column(const ResizeAxis& axis, int64_t input, int64_t& first, Real* free) const {
    while (first < sources.end && axis.taps<Real>(first).index[1] < input) ++first;
    int64_t count = 0;
    for (; first + count < sources.end; ++count) {
      const auto taps = axis.taps<Real>(first + count);
      if (taps.index[0] > input) break;
      free[count] = taps.index[0] == taps.index[1] ? 1 : taps.weight[taps.index[1] == input];
    }
    return count;
  }
};

}  // namespace pyops::cpu::upsample
