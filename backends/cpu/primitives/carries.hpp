// Long sums in float.
//
// A running sum rounds each term to its own last bit, so n equal terms lose up to n / 2^25 of it.
// Here a sum *carries* after every few hundred terms: it moves to a second number, and keeps only
// what that addition rounded away. The kernel that adds the terms need not know.
#pragma once

#include <cmath>
#include <cstring>

#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"

namespace pyops::cpu {

// Sums of at most this many terms keep five digits as they are.
inline constexpr int64_t kShortSum = 256;

// sums[i] + carried[i] stays the same. If this is the `first` carry, `carried` is not read.
template <class Real>
[[gnu::noinline]] void carry(Real* sums, Real* carried, int64_t count, bool first) {
  using V = Vec<Real>;
  for_each_vector<V::kSize>(count, [&](int64_t i, auto... tail) {
    const V sum = V::load(sums + i, tail...), before = first ? V(0) : V::load(carried + i, tail...);
    const V after = before + sum;
    after.store(carried + i, tail...);
    select(fabs(after) < V(INFINITY), sum - (after - before), V(0)).store(sums + i, tail...);
  });
}

// Completes sums that have carried.
template <class Real>
[[gnu::noinline]] void add_carried(Real* sums, const Real* carried, int64_t count) {
  using V = Vec<Real>;
  for_each_vector<V::kSize>(count, [&](int64_t i, auto... tail) {
    (V::load(sums + i, tail...) + V::load(carried + i, tail...)).store(sums + i, tail...);
  });
}

// Bits that look random, from which to choose a sample that no regular pattern of terms escapes.
PYOPS_INLINE uint64_t hash_of(uint64_t number) {
  constexpr uint64_t kGoldenFraction = 0x9e3779b97f4a7c15;
  const auto mix = [](uint64_t bits) { return bits *= kGoldenFraction, bits ^ bits >> 32; };
  return mix(mix(number));
}

// Carries for a scatter, in which any pixel may turn out to receive a million terms.
//
// Counting them all would cost as much as adding them. So the scatter tallies a sample of its
// terms, and a pixel carries when its tally is full. Most pixels never do, and their part of
// `carried` is never touched.
template <class Real>
struct PixelCarries {
  // Null if the sums need no carries.
  std::uint8_t* marks = nullptr;  // one for each pixel: its tally, and kHasCarried
  Real *sums, *carried;           // `pitch` for each pixel
  int64_t pixels, pitch;

  explicit operator bool() const { return marks; }

  void start() const { std::memset(marks, 0, pixels); }

  // Adds 0 or 1. Returns whether the tally has come to `full`, and then starts it again.
  PYOPS_INLINE bool tally(int64_t pixel, int count, int full) const {
    if (((marks[pixel] += count) & ~kHasCarried) < full) [[likely]] {
      return false;
    }
    marks[pixel] &= kHasCarried;
    return true;
  }

  void carry_at(int64_t pixel) const {
    carry(sums + pixel * pitch, carried + pixel * pitch, pitch, !(marks[pixel] & kHasCarried));
    marks[pixel] |= kHasCarried;
  }

  void finish() const {
    constexpr int64_t kRun = 256;  // of pixels that are ruled out together
    for (int64_t first = 0; first < pixels; first += kRun) {
      const int64_t end = std::min(first + kRun, pixels);
      std::uint8_t any = 0;
      for (int64_t pixel = first; pixel < end; ++pixel) any |= marks[pixel];
      for (int64_t pixel = first; any & kHasCarried && pixel < end; ++pixel) {
        if (!(marks[pixel] & kHasCarried)) continue;
        add_carried(sums + pixel * pitch, carried + pixel * pitch, pitch);
      }
    }
  }

 private:
  static constexpr int kHasCarried = 0x80;
};

}  // namespace pyops::cpu
