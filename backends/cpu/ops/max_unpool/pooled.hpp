// What both passes of unpooling share: a walk over the small tensors, in which each index leads to
// an element of the large image.
#pragma once

#include "cpu/primitives/planes.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "ops/max_unpool.hpp"

namespace pyops::cpu::unpool {

// Of the large image. A band and the inputs for it fit the L1 cache.
inline constexpr int64_t kBandBytes = 16384;
// Elements between prefetches, and how far ahead those are in the small tensors.
inline constexpr int kGroup = 8, kAhead = 256;

// Prefetches the large image's next band in step with the work on this one. Its accesses are too
// irregular for the processor to foresee. Several streams at once come faster than one.
struct NextBand {
  // Past this, most lines are not touched at all.
  static constexpr int64_t kMostBytesPerGroup = 8 * kCacheLine;
  static constexpr int kStreams = 4;

  const char* base = nullptr;
  int64_t bytes_per_group = 0, stream_bytes = 0, done = 0, due = 0;

  NextBand() = default;
  template <class T>
  NextBand(const T* start, int64_t count, int64_t large_pixels, int64_t small_pixels)
      : base(reinterpret_cast<const char*>(start)),
        bytes_per_group(kGroup * sizeof(T) * large_pixels / small_pixels),
        stream_bytes(count * sizeof(T) / kStreams) {
    const bool fits = kStreams * stream_bytes <= kStagedBytes;
    if (bytes_per_group > kMostBytesPerGroup || !fits) bytes_per_group = 0;
  }

  PYOPS_INLINE void advance() {
    for (due += bytes_per_group; kStreams * done < due; done += kCacheLine) {
      unroll<kStreams>([&](int s) { prefetch(base, s * stream_bytes + done); });
    }
  }
};

// Tests the indices that the loops do not expect.
struct Checker {
  Range whole;
  bool reports;
  mutable BadIndex bad;

  [[gnu::cold, gnu::noinline]] bool accepts(int64_t index) const {
    if (reports && !whole.contains(index)) bad.report(index);
    return whole.contains(index);
  }
  void finish() const {
    if (bad) fail_outside_plane(bad.value(), whole.end);
  }
};

// One plane of the small tensors: the values or their gradient, and the indices.
template <class T, class Index>
struct Pooled {
  T* values;
  const Index* indices;
  int64_t value_pitch, index_pitch, channels;

  Pooled(const Planes& planes, int64_t plane, const Image& image, const Image& index_image)
      : values(planes.start<T>(image, plane)),
        indices(planes.start<Index>(index_image, plane)),
        value_pitch(planes.pitch(image)),
        index_pitch(planes.pitch(index_image)),
        channels(planes.channels) {}

  // Calls visit(value, index, offset) on a range of pixels, in order. `offset` is that of the
  // element which the index names, in a plane of that pitch.
  template <class Visit>
  PYOPS_INLINE void for_each(Range pixels, uint64_t pitch, NextBand next, Visit visit) const {
    const auto run = [&](T* value, const Index* index, int64_t count,
                         auto offset_of) __attribute__((always_inline)) {
      const auto step = [&](int64_t i) __attribute__((always_inline)) {
        const int64_t pixel = index[i];
        visit(value[i], pixel, offset_of(pixel, i));
      };
      int64_t i = 0;
      for (; i + kGroup <= count; i += kGroup) {
        prefetch(index + i, kAhead), prefetch(value + i, kAhead), next.advance();
#pragma GCC unroll 8
        for (int k = 0; k < kGroup; ++k) step(i + k);
      }
#pragma GCC unroll 1
      for (; i < count; ++i) step(i);
    };
    if (channels == 1) {
      return run(values + pixels.begin, indices + pixels.begin, pixels.size(),
                 [](uint64_t pixel, int64_t) { return pixel; });
    }
    for (int64_t p = pixels.begin; p < pixels.end; ++p) {
      run(values + p * value_pitch, indices + p * index_pitch, channels,
          [=](uint64_t pixel, int64_t channel) { return pixel * pitch + channel; });
    }
  }

  // Writes the values whose indices are `owned`, which `band` holds. Any other index must be one
  // that is `expected` elsewhere, or else be bad. Returns whether that held.
  [[gnu::noinline]] bool scatter(Range pixels, T* band, Range owned, Range expected, NextBand next,
                                 const Checker& checker) const {
    const uint64_t first = owned.begin * channels;
    bool held = true;
    for_each(pixels, channels, next, [=, &held, &checker](T value, int64_t index, uint64_t offset) {
      if (owned.contains(index)) [[likely]] {
        band[offset - first] = value;
      } else if (!expected.contains(index) && checker.accepts(index)) {
        held = false;
      }
    });
    return held;
  }
};

template <class Action>
void with_types(DType data, DType index, const Action& action) {
  with_type<std::uint16_t, std::uint32_t, uint64_t>(bits_dtype(data), [&]<class T>(T) {
    with_type<int32_t, int64_t>(index, [&]<class Index>(Index) { action(T{}, Index{}); });
  });
}

}  // namespace pyops::cpu::unpool
