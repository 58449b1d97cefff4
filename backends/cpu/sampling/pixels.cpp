// Reading transposes in registers, straight from the planes. Writing rearranges the pixels in a
// small buffer first, so that each plane, or the whole strip, gets one run of whole cache lines.
#include "cpu/sampling/pixels.hpp"

#include <algorithm>

#include "cpu/primitives/simd.hpp"

namespace pyops::cpu::sampling {
namespace {

// Pixels of a plane in the buffer, which then takes a third of the L1 cache at most.
constexpr int kRun = 256;
template <class Real>
constexpr int kBufferValues = kRun * kLanes<Real>;
// The distance of the prefetches in one stream, and in each of many.
constexpr int64_t kPrefetchBytes = 4096, kPlanePrefetchBytes = 512;

// From a vector of each of kPlanes planes to as many vectors of whole pixels, and back.
template <class Real, int kPlanes>
PYOPS_INLINE void to_pixels(Vec<Real> (&v)[kPlanes]) {
  if constexpr (kPlanes == kLanes<Real>) {
    transpose(v);
  } else {
    for (int round = 0; round < 2; ++round) {
      Vec<Real> even[] = {v[0], v[2]}, odd[] = {v[1], v[3]};
      interleave(even), interleave(odd);
      v[0] = even[0], v[1] = even[1], v[2] = odd[0], v[3] = odd[1];
    }
  }
}
template <class Real, int kPlanes>
PYOPS_INLINE void to_planes(Vec<Real> (&v)[kPlanes]) {
  if constexpr (kPlanes == kLanes<Real>) {
    transpose(v);
  } else {
    for (int round = 0; round < 2; ++round) {
      Vec<Real> even[] = {v[0], v[1]}, odd[] = {v[2], v[3]};
      deinterleave(even), deinterleave(odd);
      v[0] = even[0], v[2] = even[1], v[1] = odd[0], v[3] = odd[1];
    }
  }
}

// Whether a vector holds several whole pixels.
template <class Real>
bool is_narrow(const Pixels<Real>& pixels) {
  return pixels.pitch == kQuad && kQuad < kLanes<Real>;
}

template <class Real>
bool is_dense(const Strip& strip, const Pixels<Real>& pixels) {
  return strip.pixel_stride == pixels.channels &&
         (strip.channel_stride == 1 || pixels.channels == 1);
}

// ---- Reading ----

template <class T, class Real>
[[gnu::noinline]] void read_run(const T* source, int64_t count, Real* values) {
  using V = Vec<Real>;
  for_each_vector<V::kSize>(count, [&](int64_t i, auto... tail) {
    prefetch<2>(source + i, kPrefetchBytes / sizeof(T));
    V::load(source + i, tail...).store(values + i, tail...);
  });
}

// Transposes a vector of each of kPlanes planes, of which only some may be `present`.
template <int kPlanes, class T, class Real>
PYOPS_INLINE void spread(const T* source, int64_t channel_stride, int present, Real* pixels,
                         int64_t pitch, int64_t count) {
  using V = Vec<Real>;
  constexpr int kPixelsPerVector = V::kSize / kPlanes;
  V v[kPlanes];
  unroll<kPlanes>([&](int c) __attribute__((always_inline)) {
    v[c] = 0;
    if (c >= present) return;
    prefetch<2>(source, c * channel_stride + kPlanePrefetchBytes / sizeof(T));
    v[c] = V::load(source + c * channel_stride);
  });
  to_pixels(v);
  unroll<kPlanes>([&](int i) __attribute__((always_inline)) {
    // Nothing may spill: in a copy of the image, the next pixels are another task's.
    const int64_t first = i * kPixelsPerVector, left = count - first;
    if (left >= kPixelsPerVector) {
      v[i].store(pixels + first * pitch);
    } else if (left > 0) {
      v[i].store(pixels + first * pitch, static_cast<int>(left * kPlanes));
    }
  });
}

template <int kPlanes, class T, class Real>
[[gnu::noinline]] void read_planes(const T* source, int64_t channel_stride,
                                   const Pixels<Real> pixels) {
  constexpr int kWidth = kLanes<Real>;
  T rest[kPlanes][kWidth];
  for (int channel = 0; channel < pixels.pitch; channel += kPlanes) {
    const int present = std::min(kPlanes, pixels.channels - channel);
    for (int64_t p = 0; p < pixels.count; p += kWidth) {
      const T* planes = source + channel * channel_stride + p;
      int64_t stride = channel_stride;
      const int64_t count = pixels.count - p;
      if (count < kWidth) [[unlikely]] {
#pragma GCC unroll 1
        for (int c = 0; c < present; ++c) {
          Vec<Real>::load(planes + c * stride, static_cast<int>(count)).store(rest[c]);
        }
        planes = rest[0], stride = kWidth;
      }
      spread<kPlanes>(planes, stride, present, pixels.data + p * pixels.pitch + channel,
                      pixels.pitch, count);
    }
  }
}

template <class T, class Real>
[[gnu::noinline]] void read_interleaved(const T* source, int64_t pixel_stride,
                                        const Pixels<Real> pixels) {
  using V = Vec<Real>;
  using Index = typename V::Index;
  const auto [data, channels, pitch, count] = pixels;
  const int64_t ahead = divide_up(kPrefetchBytes, pitch * sizeof(T)) * pixel_stride;
  if (is_narrow(pixels) && pixel_stride == channels) {
    constexpr int kStep = std::max(V::kSize / kQuad, 1);
    const Index channel = Index::iota() & (kQuad - 1);
    const Index from = (Index::iota() >> 2) * channels + channel;
    for (int64_t p = 0, left = count * channels; p < count; p += kStep, left -= kStep * channels) {
      const T* first = source + p * channels;
      prefetch<2>(first, ahead);
      const V values = left < V::kSize ? V::load(first, left) : V::load(first);
      select(channel < channels, permute(values, from), V(0)).store(data + p * kQuad);
    }
    return;
  }
  if (pitch == 1) {
    for (int64_t p = 0; p < count; ++p) data[p] = widen(source[p * pixel_stride]);
    return;
  }
  for (int64_t p = 0; p < count; ++p, source += pixel_stride) {
    for (int c = 0; c < pitch; c += V::kSize) {
      prefetch<2>(source + c, ahead);
      const int left = std::max(channels - c, 0);
      (left < V::kSize ? V::load(source + c, left) : V::load(source + c))
          .store(data + p * pitch + c);
    }
  }
}

// ---- Writing ----

template <class T, class Real>
void write_values(const Real* values, int64_t count, const Strip& destination, int64_t offset) {
  using V = Vec<Real>;
  write_run<V>(destination.array.as<T>() + offset, count, destination.streamed,
               [&](int64_t i, auto... tail) { return V::load(values + i, tail...); });
}

// All that depends on the type of the destination.
template <class Real>
using RunWriter = void (*)(const Real*, int64_t, const Strip&, int64_t);

template <int kPlanes, class Real>
[[gnu::noinline]] void write_planes(const Pixels<Real> pixels, const Strip& destination,
                                    RunWriter<Real> write) {
  using V = Vec<Real>;
  constexpr int kPixelsPerVector = V::kSize / kPlanes, kLength = kBufferValues<Real> / kPlanes;
  // The odd pitch keeps the planes out of each other's cache sets.
  alignas(kVectorBytes) Real planes[kPlanes][kLength + kCacheLine / sizeof(Real)];
  for (int64_t first = 0; first < pixels.count; first += kLength) {
    const int count = static_cast<int>(std::min<int64_t>(kLength, pixels.count - first));
    for (int channel = 0; channel < pixels.channels; channel += kPlanes) {
      const Real* source = pixels.data + first * pixels.pitch + channel;
      for (int p = 0; p < count; p += V::kSize) {
        V v[kPlanes];
        unroll<kPlanes>([&](int i) {
          v[i] = V::load(source + std::min(p + i * kPixelsPerVector, count - 1) * pixels.pitch);
        });
        to_planes(v);
        unroll<kPlanes>([&](int c) { v[c].store(planes[c] + p); });
      }
      for (int c = 0; c < std::min(kPlanes, pixels.channels - channel); ++c) {
        write(planes[c], count, destination, (channel + c) * destination.channel_stride + first);
      }
    }
  }
}

// Closes the gaps between the pixels. Each vector overwrites what spilled from the one before.
template <class Real>
[[gnu::noinline]] void write_packed(const Pixels<Real> pixels, const Strip& destination,
                                    RunWriter<Real> write) {
  using V = Vec<Real>;
  const int channels = pixels.channels, pitch = pixels.pitch;
  alignas(kVectorBytes) Real packed[kBufferValues<Real> + V::kSize];
  typename V::Index from = 0;
  for (int i = 0, lane = 0; is_narrow(pixels) && i < V::kSize; ++i) {
    if (i % kQuad < channels) from.raw[lane++] = i;
  }
  const int64_t length = kBufferValues<Real> / pitch;
  for (int64_t first = 0; first < pixels.count; first += length) {
    const int count = static_cast<int>(std::min(length, pixels.count - first));
    const Real* source = pixels.data + first * pitch;
    if (is_narrow(pixels)) {
      for (int p = 0; p < count; p += V::kSize / kQuad) {
        permute(V::load(source + p * kQuad), from).store(packed + p * channels);
      }
    } else {
      for (int p = 0; p < count; ++p) {
        for (int c = 0; c < channels; c += V::kSize) {
          V::load(source + p * pitch + c).store(packed + p * channels + c);
        }
      }
    }
    write(packed, count * channels, destination, first * channels);
  }
}

}  // namespace

template <class Real>
void read_pixels(const Strip& source, const Pixels<Real>& pixels) {
  const auto read = [&]<class T>(T) {
    const T* data = source.array.as<T>();
    if (is_dense(source, pixels) && pixels.pitch == pixels.channels) {
      return read_run(data, pixels.count * pixels.pitch, pixels.data);
    }
    if constexpr (std::is_same_v<SumType<T>, Real>) {
      if (source.channel_stride == 1 || pixels.pitch == 1) {
        read_interleaved(data, source.pixel_stride, pixels);
      } else if (pixels.pitch == kQuad) {
        read_planes<std::min(kQuad, kLanes<Real>)>(data, source.channel_stride, pixels);
      } else {
        read_planes<kLanes<Real>>(data, source.channel_stride, pixels);
      }
    }
  };
  if constexpr (std::is_same_v<Real, float>) {
    with_type<float, Half, BFloat16>(source.array.dtype, read);
  } else {
    with_floating_type(source.array.dtype, read);
  }
}

template <class Real>
void write_pixels(const Pixels<Real>& pixels, const Strip& destination) {
  RunWriter<Real> write = write_values<Real, Real>;
  if constexpr (std::is_same_v<Real, float>) {
    with_type<float, Half, BFloat16, double, std::uint8_t, std::int8_t, std::uint16_t,
              std::int16_t>(destination.array.dtype, [&]<class T>(T) { write = write_values<T>; });
  }
  const bool dense = is_dense(destination, pixels);
  if (dense && pixels.pitch == pixels.channels) {
    write(pixels.data, pixels.count * pixels.pitch, destination, 0);
  } else if (dense) {
    write_packed(pixels, destination, write);
  } else if (destination.channel_stride == 1 || pixels.pitch == 1) {
    for (int64_t p = 0; p < pixels.count; ++p) {
      write(pixels.data + p * pixels.pitch, pixels.channels, destination,
            p * destination.pixel_stride);
    }
  } else if (pixels.pitch == kQuad) {
    write_planes<std::min(kQuad, kLanes<Real>)>(pixels, destination, write);
  } else {
    write_planes<kLanes<Real>>(pixels, destination, write);
  }
}

template void read_pixels(const Strip&, const Pixels<float>&);
template void read_pixels(const Strip&, const Pixels<double>&);
template void write_pixels(const Pixels<float>&, const Strip&);
template void write_pixels(const Pixels<double>&, const Strip&);

}  // namespace pyops::cpu::sampling
