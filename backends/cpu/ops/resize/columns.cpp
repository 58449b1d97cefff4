#include "cpu/ops/resize/columns.hpp"

#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/matrix.hpp"

namespace pyops::cpu::resize {
namespace {

// Four vectors beat a transposition if two permutations cover them, and the terms are this few.
constexpr int kMostFourVectorTerms = 5;

template <int kVectors, bool kHasZeros, class Real>
PYOPS_INLINE void sum_channels(const Terms<Real>& terms, const Real* source, int64_t step,
                               Real* target) {
  using V = Vec<Real>;
  V sum[kVectors];
  unroll<kVectors>([&](int i) { sum[i] = V(0); });
  for (int64_t k = 0; k < terms.count; ++k, source += step) {
    if (kHasZeros && terms.weights[k] == 0) continue;
    const V weight = terms.weights[k];
    unroll<kVectors>([&](int i) { sum[i] = fma(weight, V::load(source + i * V::kSize), sum[i]); });
  }
  unroll<kVectors>([&](int i) { sum[i].store(target + i * V::kSize); });
}

// One vector of a target with many terms, added in pairs so that it keeps its digits.
template <class Real>
[[gnu::noinline]] Vec<Real> sum_by_halves(const Real* weights, int64_t count, const Real* source,
                                          int64_t step) {
  using V = Vec<Real>;
  if (count > kShortSum / 2) {
    const int64_t half = count / 2;
    return sum_by_halves(weights, half, source, step) +
           sum_by_halves(weights + half, count - half, source + half * step, step);
  }
  V sum = 0;
  for (int64_t k = 0; k < count; ++k) {
    if (weights[k] != 0) sum = fma(weights[k], V::load(source + k * step), sum);
  }
  return sum;
}

// A pixel's last vector runs over into the next pixel, which is written after it.
template <bool kHasZeros, class Real>
[[gnu::noinline]] void sum_pixels(const Band<Real>& band, const Real* source, Real* target,
                                  int64_t channels) {
  constexpr int kWidth = kLanes<Real>;
  const Terms<Real>* next = band.terms;
  const Terms<Real>* const end = next + band.targets.size();
  if (channels <= kWidth && band.most_terms <= kShortSum) {
    for (; next < end; ++next, target += channels) {
      sum_channels<1, kHasZeros>(*next, source + next->first * channels, channels, target);
    }
  }
  for (; next < end; ++next, target += channels) {
    const Terms<Real> terms = *next;
    const Real* pixel = source + terms.first * channels;
    int64_t c = 0;
    for (; terms.count > kShortSum && c < channels; c += kWidth) {
      sum_by_halves(terms.weights, terms.count, pixel + c, channels).store(target + c);
    }
    for (; c + 3 * kWidth < channels; c += 4 * kWidth) {
      sum_channels<4, kHasZeros>(terms, pixel + c, channels, target + c);
    }
    if (c + 2 * kWidth < channels) {
      sum_channels<3, kHasZeros>(terms, pixel + c, channels, target + c);
      continue;
    }
    for (; c + kWidth < channels; c += 2 * kWidth) {
      sum_channels<2, kHasZeros>(terms, pixel + c, channels, target + c);
    }
    if (c < channels) sum_channels<1, kHasZeros>(terms, pixel + c, channels, target + c);
  }
}

template <class Real>
void sum_pixels(const Band<Real>& band, const Real* source, Real* target, int64_t channels) {
  band.has_zeros ? sum_pixels<true>(band, source, target, channels)
                 : sum_pixels<false>(band, source, target, channels);
}

}  // namespace

template <class Real>
void Columns<Real>::prepare(const Band<Real>& band) {
  if (band.targets == band_.targets) return;
  band_ = band;
  method_ = by_pixels_ ? Method::pixels : tabulate();
}

template <class Real>
void Columns<Real>::apply(Lines<Real> source, Lines<Real> target) const {
  switch (method_) {
    case Method::pixels:
      return sum_pixels(band_, source.data, target.data, channels_);
    case Method::one_vector:
      return sum_permuted<1>(source, target);
    case Method::two_vectors:
      return sum_permuted<2>(source, target);
    case Method::four_vectors:
      return sum_permuted<4>(source, target);
    case Method::transposed:
      return sum_transposed(source, target);
  }
}

// Fills in the blocks, if they can serve.
template <class Real>
auto Columns<Real>::tabulate() const -> Method {
  // The 128-bit instruction sets have no variable permutation to speak of.
  if (kVectorBytes == 16 || band_.most_terms > kMostPermutedTerms) return Method::transposed;
  const Terms<Real>* terms = band_.terms;
  const Terms<Real>* const end = terms + band_.targets.size();
  V* weights = scratch_.weights;
  const int widest = kVectorBytes == 64 && band_.most_terms <= kMostFourVectorTerms ? 4 : 2;
  int64_t channel = 0, reach = 0;
  for (Block* block = scratch_.blocks; terms < end; weights += block++->most) {
    *block = {Index(0), int32_t(terms->first * channels_), kMostPermutedTerms, 0};
    std::fill_n(weights, band_.most_terms, V(0));
    for (int lane = 0; lane < kWidth && terms < end; ++lane) {
      const int64_t offset = terms->first * channels_ + channel - block->base;
      const auto count = static_cast<int32_t>(terms->count);
      reach = std::max(reach, offset + 1);
      block->offset.raw[lane] = offset;
      block->most = std::max(block->most, count);
      block->full = std::min(block->full, count);
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        weights[k].raw[lane] = terms->weights[k];
        if (terms->weights[k] == 0) block->full = std::min(block->full, k);
      }
      if (++channel == channels_) channel = 0, ++terms;
    }
    if (reach > widest * kWidth) return Method::transposed;
  }
  if (reach > 2 * kWidth) return Method::four_vectors;
  return reach > kWidth ? Method::two_vectors : Method::one_vector;
}

template <class Real>
template <int kVectors>
[[gnu::noinline]] void Columns<Real>::sum_permuted(Lines<Real> source, Lines<Real> target) const {
  const int64_t elements = band_.targets.size() * channels_, step = channels_;
  const Block* block = scratch_.blocks;
  const V* weight = scratch_.weights;
  for (int64_t x = 0; x < elements; x += kWidth, ++block) {
    const Index offset = block->offset;
    const Real* window = source.data + block->base;
    const auto term = [&](int line) __attribute__((always_inline)) {
      const Real* at = window + line * source.pitch;
      if constexpr (kVectors == 1) return permute(V::load(at), offset);
      const V low = permute(V::load(at), V::load(at + kWidth), offset);
      if constexpr (kVectors == 2) return low;
      const V high = permute(V::load(at + 2 * kWidth), V::load(at + 3 * kWidth), offset);
      return select(offset < 2 * kWidth, low, high);
    };
    V sum[kPermutedLines];
    unroll<kPermutedLines>([&](int i) { sum[i] = V(0); });
    int k = 0;
    for (; k < block->full; ++k, ++weight, window += step) {
      unroll<kPermutedLines>([&](int i) { sum[i] = fma(*weight, term(i), sum[i]); });
    }
    // A weight of 0 must not meet an infinity.
    for (; k < block->most; ++k, ++weight, window += step) {
      const auto goes_on = *weight != V(0);
      unroll<kPermutedLines>(
          [&](int i) { sum[i] = select(goes_on, fma(*weight, term(i), sum[i]), sum[i]); });
    }
    unroll<kPermutedLines>([&](int i) { sum[i].store(target[i] + x); });
  }
}

template <class Real>
[[gnu::noinline]] void Columns<Real>::sum_transposed(Lines<Real> source, Lines<Real> target) const {
  Real* const from = reinterpret_cast<Real*>(scratch_.source);
  Real* const to = reinterpret_cast<Real*>(scratch_.target);
  for (int64_t x = 0; x < band_.sources.size() * channels_; x += kWidth) {
    transpose_block<V, Real, Real>({source.data + x, 1, source.pitch}, {from + x * kWidth, kWidth},
                                   kWidth, kWidth);
  }
  sum_pixels(band_, from, to, channels_ * kWidth);
  for (int64_t x = 0; x < band_.targets.size() * channels_; x += kWidth) {
    transpose_block<V, Real, Real>({to + x * kWidth, 1, kWidth}, {target.data + x, target.pitch},
                                   kWidth, kWidth);
  }
}

template class Columns<float>;
template class Columns<double>;

}  // namespace pyops::cpu::resize
