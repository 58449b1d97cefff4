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

// Lets one loop run over the pixels of few channels, and on through several small planes: it holds
// what each element of such a run adds to the offset that its index gives.
class Pattern {
  static constexpr int64_t kLongest = 1024, kManyChannels = 32;

 public:
  // A group may have up to `most_planes` of the large image.
  Pattern(const Planes& planes, const Image& small, const Image& indices, const Image& large,
          int64_t most_planes) {
    const int64_t channels = planes.channels, elements = small.pixels() * channels;
    if (planes.are_gapless(small) && planes.are_gapless(indices) &&
        planes.are_evenly_spaced(large)) {
      group = std::max<int64_t>(std::min({kLongest / elements, most_planes, planes.count}), 1);
    }
    const bool packed = planes.pitch(small) == channels && planes.pitch(indices) == channels;
    if (group == 1 && (channels == 1 || channels >= kManyChannels || !packed)) return;
    const int64_t each = std::min(small.pixels(), kLongest / channels);
    pixels = group * each;
    int64_t* next = offsets;
    for (int64_t plane = 0, spacing = planes.spacing(large); plane < group; ++plane) {
      for (int64_t i = 0, c = 0; i < each * channels; ++i, c = c + 1 < channels ? c + 1 : 0) {
        *next++ = plane * spacing + c;
      }
    }
  }

  int64_t group = 1;   // of planes that go together
  int64_t pixels = 0;  // in a run, or 0 if there is no use for a pattern
  int64_t offsets[kLongest];
};

// One plane of the small tensors, or a pattern's group: the values or their gradient, and the
// indices.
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
  PYOPS_INLINE void for_each(const Pattern& pattern, Range pixels, uint64_t pitch, NextBand next,
                             Visit visit) const {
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
    if (pattern.pixels > 0) {
      for (int64_t p = pixels.begin; p < pixels.end; p += pattern.pixels) {
        run(values + p * channels, indices + p * channels,
            std::min(pattern.pixels, pixels.end - p) * channels,
            [&](uint64_t pixel, int64_t i) { return pixel * pitch + pattern.offsets[i]; });
      }
      return;
    }
    if (channels == 1) {
      return run(values + pixels.begin, indices + pixels.begin, pixels.size(),
                 [](uint64_t pixel, int64_t) { return pixel; });
    }
    for (int64_t p = pixels.begin; p < pixels.end; ++p) {
      run(values + p * value_pitch, indices + p * index_pitch, channels,
          [=](uint64_t pixel, int64_t channel) { return pixel * pitch + channel; });
    }
  }

  // Writes the values whose indices are `owned`, which `band` holds. Any other index must be bad.
  // Returns whether that held.
  [[gnu::noinline]] bool scatter(const Pattern& pattern, Range pixels, T* band, Range owned,
                                 NextBand next, const Checker& checker) const {
    const uint64_t first = owned.begin * channels;
    bool held = true;
    for_each(pattern, pixels, channels, next,
             [=, &held, &checker](T value, int64_t index, uint64_t offset) {
               if (owned.contains(index)) [[likely]] {
                 band[offset - first] = value;
               } else if (checker.accepts(index)) {
                 held = false;
               }
             });
    return held;
  }

  // The same for windows that two bands share, so that an index may be anywhere in `expected`.
  // Which band it names is a toss-up, and takes no branch.
  [[gnu::noinline]] bool scatter_shared(const Pattern& pattern, Range pixels, T* band, Range owned,
                                        Range expected, const Checker& checker) const {
    const uint64_t first = owned.begin * channels;
    bool held = true;
    T elsewhere;
    const auto spare = reinterpret_cast<std::uintptr_t>(&elsewhere);
    const auto start = reinterpret_cast<std::uintptr_t>(band);
    for_each(pattern, pixels, channels, {},
             [=, &held, &checker](T value, int64_t index, uint64_t offset) {
               const std::uintptr_t own = -std::uintptr_t{owned.contains(index)};
               *reinterpret_cast<T*>(((start + (offset - first) * sizeof(T)) & own) |
                                     (spare & ~own)) = value;
               if (!expected.contains(index) && checker.accepts(index)) held = false;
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
