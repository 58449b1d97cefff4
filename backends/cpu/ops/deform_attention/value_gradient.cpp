// The gradient of the value.
//
// A task owns one head of one level of one image, since only that level's points of that head add
// to it. It sums into a buffer that holds the head's channels alone. That is a fraction of the
// pixels' memory, and unlike them it spreads over all sets of the cache.
//
// Where there are too few such tasks, a level is cut into bands of pixels, each of which looks at
// all its points. A pixel receives its terms in the same order, however the level is cut.
#include <span>
#include <vector>

#include "cpu/ops/deform_attention/gradients.hpp"
#include "cpu/ops/deform_attention/locate.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/stream.hpp"
#include "runtime/carver.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::attention {
namespace {

struct Band {
  const AttentionLevel* level;
  Range pixels;  // among those of all levels
};

// Sums of this many elements stay in the L2 cache, and are too few to count against the workspace.
constexpr int64_t kFreeElements = 1 << 17;
// Up to this many channels are added one by one, which beats a masked load and store.
constexpr int64_t kFewChannels = 4;

// No band of one head has more than a thread's share of the points. To bound the buffers, none has
// more than half a thread's share of the pixels either, unless it is small.
std::vector<Band> cut_bands(const Attention& request, int team) {
  const double heads = request.batch * request.heads;
  std::vector<Band> bands;
  for (const AttentionLevel& level : std::span(request.levels, request.level_count)) {
    const Range pixels{level.first_pixel, level.first_pixel + level.height * level.width};
    const double by_points = double(level.points) / request.points * team / heads;
    const double by_pixels = 2.0 * pixels.size() / request.pixels * team / heads;
    const double by_size = double(pixels.size()) * request.channels / kFreeElements;
    const double shares = std::max(by_points, std::min(by_pixels, by_size));
    const int64_t count = team == 1 ? 1 : std::min<int64_t>(std::ceil(shares), pixels.size());
    for (int64_t i = 0; i < count; ++i) bands.push_back({&level, pixels.share(i, count)});
  }
  return bands;
}

// A thread's scratch space.
template <class Real>
class BandSums {
  using V = Vec<Real>;

 public:
  // For bands of up to `pixels`.
  BandSums(Carver& carve, int64_t pixels, int64_t channels)
      : table_(carve.take<TapTable<Real>>(1)), channels_(channels) {
    carries_.pitch = channels < V::kSize ? channels : round_up(channels, V::kSize);
    carve(carries_.marks, pixels);
    carve(carries_.sums, pixels * carries_.pitch);
    carve(carries_.carried, pixels * carries_.pitch);
  }

  // `head` counts those of all images.
  template <class T>
  void run(const DeformAttentionBackward& request, int64_t head, const Band& band) {
    const int64_t image = head / request.heads, heads = request.heads;
    const int64_t first_row = image * request.queries * heads + head % heads;
    const Range points{band.level->first_point, band.level->first_point + band.level->points};
    const bool whole_level = band.pixels.size() == band.level->height * band.level->width;
    carries_.pixels = band.pixels.size();
    carries_.start();
    std::fill_n(carries_.sums, carries_.pixels * carries_.pitch, 0);

    for (int64_t query = 0; query < request.queries; query += V::kSize) {
      const Rows rows{first_row + query * heads, heads,
                      int(std::min<int64_t>(V::kSize, request.queries - query))};
      for (int64_t run = 0; run * table_->kPoints < points.size(); ++run) {
        table_->fill(request, band.level, points.piece(run, table_->kPoints), rows);
        for (int lane = 0; lane < rows.count; ++lane) {
          prefetch_row(request, rows[lane + V::kSize], points.begin);
          scatter(request.grad_output.as<T>() + rows[lane] * channels_,
                  pick(lane, band.pixels, whole_level));
        }
      }
    }

    carries_.finish();
    T* result = request.grad_value.as<T>() +
                ((image * request.pixels + band.pixels.begin) * heads + head % heads) * channels_;
    const bool streamed =
        request.batch * request.pixels * heads * channels_ * int64_t{sizeof(T)} >= kStreamedBytes;
    for (int64_t pixel = 0; pixel < carries_.pixels; ++pixel, result += heads * channels_) {
      const Real* const sums = carries_.sums + pixel * carries_.pitch;
      write_run<V>(result, channels_, streamed,
                   [&](int64_t c, auto... tail) { return V::load(sums + c, tail...); });
    }
  }

 private:
  struct Term {
    Real* sums;
    Real factor;
  };

  // One head's rows lie too far apart for the processor to foresee them.
  PYOPS_INLINE void prefetch_row(const DeformAttentionBackward& request, int64_t row,
                                 int64_t point) const {
    const auto ask = [](const Array& array, int64_t element) {
      prefetch(array.as<char>(), element * size_of(array.dtype));
    };
    ask(request.locations, 2 * (row * request.points + point));
    ask(request.weights, row * request.points + point);
    ask(request.grad_output, row * channels_);
    ask(request.grad_output, (row + 1) * channels_ - 1);
  }

  // The taps of one lane that fall in the band.
  [[gnu::noinline]] std::span<const Term> pick(int lane, Range band, bool whole_level) {
    constexpr int kFullTally = 127;
    const PixelCarries<Real> carries = carries_;
    const TapTable<Real>& table = *table_;
    int count = 0;
    const auto take = [&](int tap) __attribute__((always_inline)) {
      const int64_t pixel = table.pixel[tap][lane] - band.begin;
      if (carries.tally(pixel, 1, kFullTally)) carries.carry_at(pixel);
      terms_[count++] = {carries.sums + pixel * carries.pitch, table.factor[tap][lane]};
    };
    if (whole_level) {
      for (int tap = 0, taps = table.count; tap < taps; ++tap) {
        if (table.pixel[tap][lane] >= 0) take(tap);
      }
    } else {  // Which band a tap falls in is a toss-up, so they are sorted out with no branch.
      int own[TapTable<Real>::kCapacity], owned = 0;
      for (int tap = 0, taps = table.count; tap < taps; ++tap) {
        own[owned] = tap, owned += band.contains(table.pixel[tap][lane]);
      }
      for (int i = 0; i < owned; ++i) take(own[i]);
    }
    return {terms_, std::size_t(count)};
  }

  template <class T>
  PYOPS_INLINE void scatter(const T* upstream, std::span<const Term> terms) const {
    if (channels_ <= kFewChannels) {
      for (int64_t c = 0; c < channels_; ++c) {
        const Real gradient = widen(upstream[c]);
        for (const Term term : terms) term.sums[c] += term.factor * gradient;
      }
      return;
    }
    for_each_run<Real>(channels_, [&](int64_t c, auto vectors, auto... tail) {
      V held[vectors];
      unroll<vectors>([&](int v) { held[v] = V::load(upstream + c + v * V::kSize, tail...); });
      for (const Term term : terms) {
        unroll<vectors>([&](int v) __attribute__((always_inline)) {
          Real* const at = term.sums + c + v * V::kSize;
          fma(V(term.factor), held[v], V::load(at, tail...)).store(at, tail...);
        });
      }
    });
  }

  TapTable<Real>* table_;
  int64_t channels_;
  PixelCarries<Real> carries_;
  Term terms_[TapTable<Real>::kCapacity];
};

}  // namespace

void value_gradient(const Context& context, const DeformAttentionBackward& request) {
  const int64_t heads = request.batch * request.heads, channels = request.channels;
  const int64_t work = (request.rows() * request.points + heads * request.pixels) * channels;
  const int team = team_size(heads * request.pixels, work);
  const std::vector<Band> bands = cut_bands(request, team);
  int64_t longest = 0;
  for (const Band& band : bands) longest = std::max(longest, band.pixels.size());

  with_floating_type(request.value.dtype, [&]<class T>(T) {
    Carver measure(kCacheLine);
    BandSums<SumType<T>>(measure, longest, channels);
    const Workspace<char> memory(context, team * measure.bytes());
    parallel_for(team, heads * std::ssize(bands), [&](int64_t task, int thread) {
      Carver carve(kCacheLine, memory.get() + thread * measure.bytes());
      BandSums<SumType<T>>(carve, longest, channels)
          .template run<T>(request, task / std::ssize(bands), bands[task % bands.size()]);
    });
  });
}

}  // namespace pyops::cpu::attention
