// Planes are often a power of two apart, so that the lines of many of them compete for one cache
// set. Hence a transposition goes through a small buffer, and touches one plane at a time.
#include "cpu/grid_sample/pixels.hpp"

#include <algorithm>

#include "cpu/simd.hpp"

namespace pyops::cpu::grid {
namespace {

// Pixels in the buffer: a vector's worth of planes then takes a third of the L1 cache, or less.
constexpr int kRun = 256;
// The pitch for few channels.
constexpr int kNarrow = 4;

template <class Real, class From, class To>
PYOPS_INLINE void convert_run(const From* source, int64_t count, To* destination) {
  using V = Vec<Real>;
  int64_t i = 0;
  for (; i + V::kSize <= count; i += V::kSize) V::load(source + i).store(destination + i);
  if (i < count) V::load(source + i, count - i).store(destination + i, count - i);
}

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

// Transposes up to kRun pixels of kPlanes channels, either way.
template <class Real, int kPlanes>
struct Transposer {
  using V = Vec<Real>;
  static constexpr int kPixelsPerVector = V::kSize / kPlanes;
  alignas(kVectorBytes) Real planes[kPlanes][kRun];

  [[gnu::noinline]] void spread(Real* pixels, int64_t pitch, int count) const {
    for (int p = 0; p < count; p += V::kSize) {
      V v[kPlanes];
      unroll<kPlanes>([&](int c) { v[c] = V::load(planes[c] + p); });
      to_pixels(v);
      unroll<kPlanes>([&](int i) {
        const int pixel = p + i * kPixelsPerVector;
        if (pixel < count) v[i].store(pixels + pixel * pitch);
      });
    }
  }

  [[gnu::noinline]] void collect(const Real* pixels, int64_t pitch, int count) {
    for (int p = 0; p < count; p += V::kSize) {
      V v[kPlanes];
      unroll<kPlanes>([&](int i) {
        v[i] = V::load(pixels + std::min(p + i * kPixelsPerVector, count - 1) * pitch);
      });
      to_planes(v);
      unroll<kPlanes>([&](int c) { v[c].store(planes[c] + p); });
    }
  }
};

template <int kPlanes, class T, class Real>
void read_planes(const T* source, int64_t channel_stride, const Pixels<Real> pixels) {
  Transposer<Real, kPlanes> buffer;
  for (int64_t first = 0; first < pixels.count; first += kRun) {
    const int count = static_cast<int>(std::min<int64_t>(kRun, pixels.count - first));
    for (int channel = 0; channel < pixels.pitch; channel += kPlanes) {
      for (int c = 0; c < kPlanes; ++c) {
        if (channel + c >= pixels.channels) {
          std::fill_n(buffer.planes[c], count, Real(0));
        } else {
          convert_run<Real>(source + (channel + c) * channel_stride + first, count,
                            buffer.planes[c]);
        }
      }
      buffer.spread(pixels.data + first * pixels.pitch + channel, pixels.pitch, count);
    }
  }
}

template <int kPlanes, class T, class Real>
void write_planes(const Pixels<Real> pixels, T* destination, int64_t channel_stride) {
  Transposer<Real, kPlanes> buffer;
  for (int64_t first = 0; first < pixels.count; first += kRun) {
    const int count = static_cast<int>(std::min<int64_t>(kRun, pixels.count - first));
    for (int channel = 0; channel < pixels.channels; channel += kPlanes) {
      buffer.collect(pixels.data + first * pixels.pitch + channel, pixels.pitch, count);
      for (int c = 0; c < std::min(kPlanes, pixels.channels - channel); ++c) {
        convert_run<Real>(buffer.planes[c], count,
                          destination + (channel + c) * channel_stride + first);
      }
    }
  }
}

// Whether a vector holds several whole pixels, which are adjacent in the strip.
template <class Real>
bool is_narrow(const Pixels<Real>& pixels, int64_t pixel_stride) {
  return pixels.pitch == kNarrow && kNarrow < kLanes<Real> && pixel_stride == pixels.channels;
}

template <class T, class Real>
void read_interleaved(const T* source, int64_t pixel_stride, const Pixels<Real> pixels) {
  using V = Vec<Real>;
  using Index = typename V::Index;
  const auto [data, channels, pitch, count] = pixels;
  if (is_narrow(pixels, pixel_stride)) {
    constexpr int kStep = std::max(V::kSize / kNarrow, 1);
    const Index channel = Index::iota() & (kNarrow - 1);
    // The last lane is never loaded, and so clears.
    const Index from =
        select(channel < channels, (Index::iota() >> 2) * channels + channel, V::kSize - 1);
    for (int64_t p = 0; p < count; p += kStep) {
      const int n = static_cast<int>(std::min<int64_t>(kStep, count - p)) * channels;
      permute(V::load(source + p * channels, n), from).store(data + p * kNarrow);
    }
    return;
  }
  for (int64_t p = 0; p < count; ++p, source += pixel_stride) {
    int c = 0;
    for (; c + V::kSize <= channels; c += V::kSize) V::load(source + c).store(data + p * pitch + c);
    for (; c < pitch; c += V::kSize) {
      V::load(source + c, std::max(channels - c, 0)).store(data + p * pitch + c);
    }
  }
}

template <class T, class Real>
void write_interleaved(const Pixels<Real> pixels, T* destination, int64_t pixel_stride) {
  using V = Vec<Real>;
  const auto [data, channels, pitch, count] = pixels;
  if (is_narrow(pixels, pixel_stride)) {
    constexpr int kStep = std::max(V::kSize / kNarrow, 1);
    typename V::Index from;
    for (int i = 0; i < V::kSize; ++i) from.raw[i] = i / channels * kNarrow + i % channels;
    for (int64_t p = 0; p < count; p += kStep) {
      const V packed = permute(V::load(data + p * kNarrow), from);
      const int64_t left = (count - p) * channels;
      if (left >= V::kSize)
        packed.store(destination + p * channels);
      else
        packed.store(destination + p * channels, static_cast<int>(left));
    }
    return;
  }
  for (int64_t p = 0; p < count; ++p) {
    convert_run<Real>(data + p * pitch, channels, destination + p * pixel_stride);
  }
}

template <class Real>
bool same_layout(const Strip& strip, const Pixels<Real>& pixels) {
  return pixels.pitch == pixels.channels && strip.pixel_stride == pixels.pitch &&
         (strip.channel_stride == 1 || pixels.channels == 1);
}

}  // namespace

template <class Real>
void read_pixels(const Strip& source, const Pixels<Real>& pixels) {
  const auto read = [&]<class T>(T) {
    const T* data = source.array.as<T>();
    if (same_layout(source, pixels)) {
      convert_run<Real>(data, pixels.count * pixels.pitch, pixels.data);
    } else if (source.channel_stride == 1 || pixels.pitch == 1) {
      read_interleaved(data, source.pixel_stride, pixels);
    } else if (pixels.pitch == kNarrow) {
      read_planes<std::min(kNarrow, kLanes<Real>)>(data, source.channel_stride, pixels);
    } else {
      read_planes<kLanes<Real>>(data, source.channel_stride, pixels);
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
  const auto write = [&]<class T>(T) {
    T* data = destination.array.as<T>();
    if (same_layout(destination, pixels)) {
      convert_run<Real>(pixels.data, pixels.count * pixels.pitch, data);
    } else if (destination.channel_stride == 1 || pixels.pitch == 1) {
      write_interleaved(pixels, data, destination.pixel_stride);
    } else if (pixels.pitch == kNarrow) {
      write_planes<std::min(kNarrow, kLanes<Real>)>(pixels, data, destination.channel_stride);
    } else {
      write_planes<kLanes<Real>>(pixels, data, destination.channel_stride);
    }
  };
  if constexpr (std::is_same_v<Real, float>) {
    with_type<float, Half, BFloat16, double, std::uint8_t, std::int8_t, std::uint16_t,
              std::int16_t>(destination.array.dtype, write);
  } else {
    write(double{});
  }
}

template void read_pixels(const Strip&, const Pixels<float>&);
template void read_pixels(const Strip&, const Pixels<double>&);
template void write_pixels(const Pixels<float>&, const Strip&);
template void write_pixels(const Pixels<double>&, const Strip&);

}  // namespace pyops::cpu::grid
