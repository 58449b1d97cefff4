// Max-unpooling: a scatter forward, and a gather backward.
//
// Indices nearly always lie in their own pooling windows. So a task owns a band of the result that
// fits the cache: it clears the band, and scatters into it from the inputs whose windows meet it.
// The result goes to memory once, no two threads write the same place, and the last duplicate wins.
// If any index strays too far for that, whole planes are scattered again, in order.
//
// Channels-last, a band would be too large for the cache. But if the windows tile the result, each
// pixel of it is its window's values where their indices name it: a comparison for many channels.
#include <cstring>

#include "cpu/operators.hpp"
#include "cpu/planes.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/stream.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace {

// Of the large image. A band and the inputs for it fit the L1 cache.
constexpr int64_t kBandBytes = 16384;
// With overlapping windows, a band is this many times the slabs that it reads again.
constexpr int64_t kBandPerHalo = 4;
// Elements between prefetches, and how far ahead those are in the small tensors.
constexpr int kGroup = 8, kAhead = 256;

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

// Cuts a plane into bands along the result's outermost axis.
class Bands {
 public:
  Bands(const MaxUnpool& request, int64_t pixel_bytes) {
    const int a = slab_axis(request.output);
    const Image &input = request.input, &output = request.output;
    window_ = request.window[a];
    input_slabs_ = input.size[a], input_slab_ = input.pixels() / input_slabs_;
    output_slabs_ = output.size[a], output_slab_ = output.pixels() / output_slabs_;
    halo_ = std::min((window_.kernel - 1) / window_.stride, input_slabs_);
    const int64_t fitting = kBandBytes / pixel_bytes / output_slab_ / window_.stride;
    length_ = std::max({int64_t{1}, fitting, kBandPerHalo * halo_});
    count_ = divide_up(input_slabs_, length_);
  }

  int64_t count() const { return count_; }

  int64_t most_pixels() const {
    int64_t most = 0;
    for (int64_t band = 0; band < count_; ++band) most = std::max(most, owned(band).size());
    return most;
  }

  // The pixels of the result. Bands start where a window does.
  Range owned(int64_t band) const { return {start(band), start(band + 1)}; }
  // The band's own inputs. Those of `inner` have their windows within the band, and those of
  // `overhang` reach into the next.
  Range inner(int64_t band) const { return {band * length_ * input_slab_, overhang(band).begin}; }
  Range overhang(int64_t band) const {
    const int64_t end = piece(band, length_, input_slabs_).end;
    return {(band + 1 < count_ ? end - halo_ : end) * input_slab_, end * input_slab_};
  }

 private:
  int64_t start(int64_t band) const {
    if (band == 0) return 0;
    const int64_t slab = band < count_ ? window_.position(band * length_, 0) : output_slabs_;
    return std::clamp<int64_t>(slab, 0, output_slabs_) * output_slab_;
  }

  Window window_;
  int64_t input_slabs_, input_slab_, output_slabs_, output_slab_;  // their count, and pixels in one
  int64_t length_, halo_, count_;                                  // in slabs of the input
};

// Whether spread_windows() can serve.
bool windows_are_tiles(const MaxUnpool& request, const Planes& planes) {
  for (int a = 0; a < 3; ++a) {
    const Window& window = request.window[a];
    if (window.kernel != window.stride || window.padding != 0) return false;
    if (request.output.size[a] != request.input.size[a] * window.stride) return false;
  }
  return planes.channels >= kLanes<int32_t> && request.output.pixels() <= INT32_MAX;
}

// Writes the windows of some pixels of an input's row. Returns whether every index was in its own.
template <class T, class Index>
bool spread_row(const MaxUnpool& request, const Pooled<T, Index> pooled, T* plane, int64_t row,
                Range columns) {
  using V = Vec<int32_t>;
  const int64_t *size = request.output.size, channels = pooled.channels;
  const int64_t width = request.window[0].stride, height = request.window[1].stride;
  const int64_t depth = request.window[2].stride, rows = request.input.size[1];
  const int64_t first = (row / rows * depth * size[1] + row % rows * height) * size[0];
  const bool streamed = is_streamed(request.output) && channels * sizeof(T) % kCacheLine == 0;
  V missing = 0;
  Index all_bits = 0;
  for (int64_t x = columns.begin; x < columns.end; ++x) {
    const int64_t p = row * request.input.size[0] + x;
    const T* values = pooled.values + p * pooled.value_pitch;
    const Index* indices = pooled.indices + p * pooled.index_pitch;
    for (int64_t c = 0; c < channels; c += kGroup)
      prefetch(indices + c, kAhead), prefetch(values + c, kAhead);
    for (int64_t c = 0; c < channels; ++c) all_bits |= indices[c];
    missing.raw[0] += channels;
    for (int64_t k = 0; k < depth * size[1]; k += size[1]) {
      for (int64_t j = 0; j < height; ++j) {
        const int64_t left = first + (k + j) * size[0] + x * width;
        for (int64_t pixel = left; pixel < left + width; ++pixel) {
          const auto value = [&](int64_t c, auto... tail) __attribute__((always_inline)) {
            auto here = V::load(indices + c, tail...) == static_cast<int32_t>(pixel);
            ((here = here & V::first(tail)), ...);
            missing = select(here, missing - 1, missing);
            return select(here, V::load(values + c, tail...), 0);
          };
          write_run<V>(plane + pixel * channels, channels, streamed, value);
        }
      }
    }
  }
  return reduce_sum(missing) == 0 && all_bits >> 31 == 0;
}

template <class T, class Index>
bool spread_windows(const MaxUnpool& request, const Planes& planes) {
  const Image& input = request.input;
  const int64_t length = divide_up(kBandBytes, planes.channels * sizeof(T));
  const int64_t pieces = divide_up(input.size[0], length), rows = input.size[1] * input.size[2];
  const int64_t tasks = planes.count * rows * pieces;
  std::atomic<bool> strays = false;
  parallel_for(team_size(tasks, request.output.elements() / 4), tasks, [&](int64_t task, int) {
    const int64_t plane = task / pieces / rows;
    if (strays.load(std::memory_order_relaxed)) return;
    if (!spread_row(request, Pooled<T, Index>(planes, plane, input, request.indices),
                    planes.start<T>(request.output, plane), task / pieces % rows,
                    piece(task % pieces, length, input.size[0]))) {
      strays = true;
    }
  });
  return !strays;
}

template <class T, class Index>
void unpool(const Context& context, const MaxUnpool& request) {
  const Image &input = request.input, &output = request.output;
  const Planes planes(output, input);
  if constexpr (sizeof(T) <= 4) {
    if (windows_are_tiles(request, planes) && spread_windows<T, Index>(request, planes)) return;
  }
  const Bands bands(request, planes.channels * sizeof(T));
  const Range whole{0, output.pixels()};
  const int64_t tasks = planes.count * bands.count();
  const int team = team_size(tasks, input.elements() + output.elements() / 8);
  const Checker checker{whole, request.check_indices};
  std::atomic<bool> strays = false;

  const int64_t room = round_up(bands.most_pixels() * planes.channels, kCacheLine);
  const bool staged = is_streamed(output) && room * int64_t{sizeof(T)} <= kStagedBytes;
  const Workspace<T> scratch(context, staged ? team * room : 0);

  parallel_for(team, tasks, [&](int64_t task, int thread) {
    const int64_t plane = task / bands.count(), band = task % bands.count();
    const Pooled<T, Index> pooled(planes, plane, input, request.indices);
    const Range owned = bands.owned(band);
    const int64_t count = owned.size() * planes.channels;
    T* const result = planes.start<T>(output, plane) + owned.begin * planes.channels;
    if (strays.load(std::memory_order_relaxed))
      return void(std::memset(result, 0, count * sizeof(T)));
    T* const target = staged ? scratch.get() + thread * room : result;
    std::memset(target, 0, count * sizeof(T));

    const NextBand next =
        staged ? NextBand() : NextBand(result + count, count, output.pixels(), input.pixels());
    const auto scatter = [&](Range pixels, Range expected, NextBand next) {
      if (pixels.size() > 0 && !pooled.scatter(pixels, target, owned, expected, next, checker)) {
        strays = true;
      }
    };
    if (band > 0) scatter(bands.overhang(band - 1), whole, {});
    scatter(bands.inner(band), owned, next);
    scatter(bands.overhang(band), bands.owned(band + 1), {});
    if (staged) write_bytes(result, target, count * sizeof(T), true);
  });

  if (strays) {
    parallel_for(team_size(planes.count, input.elements()), planes.count, [&](int64_t plane, int) {
      const Pooled<T, Index> pooled(planes, plane, input, request.indices);
      pooled.scatter({0, input.pixels()}, planes.start<T>(output, plane), whole, whole, {},
                     checker);
    });
  }
  checker.finish();
}

template <class T, class Index>
void gather(const MaxUnpoolBackward& request) {
  const Image &large = request.grad_output, &small = request.grad_input;
  const Planes planes(large, small);
  const int64_t pitch = planes.pitch(large), pixels = small.pixels();
  const Range whole{0, large.pixels()};
  const double ratio = static_cast<double>(whole.end) / pixels;

  const int64_t slab = pixels / small.size[slab_axis(small)];
  const int64_t fitting = static_cast<int64_t>(kBandBytes / (ratio * planes.channels * sizeof(T)));
  const int64_t length = round_up(std::max<int64_t>(1, fitting), slab);
  const int64_t bands = divide_up(pixels, length), tasks = planes.count * bands;
  const Checker checker{whole, request.check_indices};

  parallel_for(team_size(tasks, small.elements()), tasks, [&](int64_t task, int) {
    const Pooled<T, Index> pooled(planes, task / bands, small, request.indices);
    const T* const source = planes.start<T>(large, task / bands);
    const Range band = piece(task % bands, length, pixels);
    const int64_t likely_end = std::min(whole.end - 1, static_cast<int64_t>(band.end * ratio));
    const NextBand next(source + likely_end * pitch,
                        static_cast<int64_t>(band.size() * ratio) * pitch, whole.end, pixels);
    pooled.for_each(band, pitch, next,
                    [&, source, whole](T& value, int64_t index, uint64_t offset) {
                      if (whole.contains(index)) [[likely]] {
                        value = source[static_cast<int64_t>(offset)];
                      } else {
                        value = 0;
                        checker.accepts(index);
                      }
                    });
  });
  checker.finish();
}

template <class Action>
void with_types(DType data, DType index, const Action& action) {
  with_type<std::uint16_t, std::uint32_t, uint64_t>(bits_dtype(data), [&]<class T>(T) {
    with_type<int32_t, int64_t>(index, [&]<class Index>(Index) { action(T{}, Index{}); });
  });
}

}  // namespace

void run(const Context& context, const MaxUnpool& request) {
  with_types(request.input.dtype, request.indices.dtype,
             [&]<class T, class Index>(T, Index) { unpool<T, Index>(context, request); });
}

void run(const Context&, const MaxUnpoolBackward& request) {
  with_types(request.grad_output.dtype, request.indices.dtype,
             [&]<class T, class Index>(T, Index) { gather<T, Index>(request); });
}

}  // namespace pyops::cpu
