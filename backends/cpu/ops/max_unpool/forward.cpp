// Max-unpooling: a scatter.
//
// Indices nearly always lie in their own pooling windows. So a task owns a band of the result that
// fits the cache: it clears the band, and scatters into it from the inputs whose windows meet it.
// The result goes to memory once, no two threads write the same place, and the last duplicate wins.
// If any index strays too far for that, whole planes are scattered again, in order. Small planes
// go that way at once, several to a task.
//
// Channels-last, a band would be too large for the cache. But if the windows tile the result, each
// pixel of it is its window's values where their indices name it: a comparison for many channels.
#include <cstring>

#include "cpu/ops/max_unpool/pooled.hpp"
#include "cpu/primitives/stream.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace unpool {
namespace {

// With overlapping windows, a band is this many times the slabs that it reads again.
constexpr int64_t kBandPerHalo = 4;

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

// Whether spread_windows() can serve, and pays: it compares every index for each pixel of a window.
bool windows_are_tiles(const MaxUnpool& request, const Planes& planes) {
  for (int a = 0; a < 3; ++a) {
    const Window& window = request.window[a];
    if (window.kernel != window.stride || window.padding != 0) return false;
    if (request.output.size[a] != request.input.size[a] * window.stride) return false;
  }
  constexpr int64_t kMostTaps = 16;
  return request.output.pixels() <= kMostTaps * request.input.pixels() &&
         planes.channels >= kLanes<int32_t> && request.output.pixels() <= INT32_MAX;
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
  V missing = 0;       // in sum, the values that no pixel has claimed
  Index all_bits = 0;  // The comparisons see only the low 32 bits of an index.
  for (int64_t x = columns.begin; x < columns.end; ++x) {
    const int64_t p = row * request.input.size[0] + x;
    const T* values = pooled.values + p * pooled.value_pitch;
    const Index* indices = pooled.indices + p * pooled.index_pitch;
    for (int64_t c = 0; c < channels; c += kGroup) {
      prefetch(indices + c, kAhead), prefetch(values + c, kAhead);
    }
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

// Returns whether every index that is not bad lay close enough to its window.
template <class T, class Index>
bool scatter_bands(const Context& context, const MaxUnpool& request, const Planes& planes,
                   const Pattern& pattern, const Checker& checker) {
  const Image &input = request.input, &output = request.output;
  const Bands bands(request, planes.channels * sizeof(T));
  const int64_t tasks = planes.count * bands.count();
  const int team = team_size(tasks, input.elements() + output.elements() / 4);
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
    if (strays.load(std::memory_order_relaxed)) return;
    T* const target = staged ? scratch.get() + thread * room : result;
    std::memset(target, 0, count * sizeof(T));

    const NextBand next =
        staged ? NextBand() : NextBand(result + count, count, output.pixels(), input.pixels());
    const auto share = [&](Range pixels, Range expected) {
      return pixels.size() == 0 ||
             pooled.scatter_shared(pattern, pixels, target, owned, expected, checker);
    };
    bool held = band == 0 || share(bands.overhang(band - 1), checker.whole);
    held &= pooled.scatter(pattern, bands.inner(band), target, owned, next, checker);
    held &= share(bands.overhang(band), {owned.begin, bands.owned(band + 1).end});
    if (!held) strays = true;
    if (staged) write_bytes(result, target, count * sizeof(T), true);
  });
  return !strays;
}

// A task takes whole planes, so its indices may lie anywhere.
template <class T, class Index>
void scatter_planes(const Context& context, const MaxUnpool& request, const Planes& planes,
                    const Pattern& pattern, const Checker& checker) {
  const Image &input = request.input, &output = request.output;
  const int64_t tasks = divide_up(planes.count, pattern.group);
  const int team = team_size(tasks, input.elements() + output.elements() / 4);
  const bool staged = pattern.group > 1 && is_streamed(output);
  const Workspace<T> scratch(context, staged ? team * kBandBytes / sizeof(T) : 0);
  parallel_for(team, tasks, [&](int64_t task, int thread) {
    const Range some = piece(task, pattern.group, planes.count);
    const int64_t bytes = some.size() * output.pixels() * planes.channels * sizeof(T);
    T* const result = planes.start<T>(output, some.begin);
    T* const target = staged ? scratch.get() + thread * kBandBytes / sizeof(T) : result;
    std::memset(target, 0, bytes);
    Pooled<T, Index>(planes, some.begin, input, request.indices)
        .scatter(pattern, {0, some.size() * input.pixels()}, target, checker.whole, {}, checker);
    if (staged) write_bytes(result, target, bytes, true);
  });
}

template <class T, class Index>
void scatter(const Context& context, const MaxUnpool& request) {
  const Image &input = request.input, &output = request.output;
  const Planes planes(output, input);
  const int64_t plane_bytes = output.pixels() * planes.channels * sizeof(T);
  const Pattern pattern(planes, input, request.indices, output, kBandBytes / plane_bytes);
  const bool grouped = pattern.group > 1;
  if constexpr (sizeof(T) <= 4) {
    if (!grouped && windows_are_tiles(request, planes) &&
        spread_windows<T, Index>(request, planes)) {
      return;
    }
  }
  const Checker checker{{0, output.pixels()}, request.check_indices};
  if (grouped || !scatter_bands<T, Index>(context, request, planes, pattern, checker)) {
    scatter_planes<T, Index>(context, request, planes, pattern, checker);
  }
  checker.finish();
}

}  // namespace
}  // namespace unpool

void run(const Context& context, const MaxUnpool& request) {
  unpool::with_types(
      request.input.dtype, request.indices.dtype,
      [&]<class T, class Index>(T, Index) { unpool::scatter<T, Index>(context, request); });
}

}  // namespace pyops::cpu
