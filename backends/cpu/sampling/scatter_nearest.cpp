// The gradient of an image with few channels under `nearest`.
//
// Locating a point costs more than adding its one tap, and the bands of scatter.cpp would each
// locate it again. So the whole team first lists every point's pixel. A task then owns a band of
// one plane, and adds the points that name it, in their order. Its sums are double, and need no
// carries.
#include "cpu/primitives/matrix.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/pixels.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::sampling {
namespace {

// A band's share of the L2 cache, in sums.
constexpr int64_t kBandSums = 32768;
// Each band goes through the list of every tile that reaches it, and looks at the reach of all.
constexpr int64_t kBandsPerReach = 4, kMostBands = 512;

using Places = Vec<int32_t>;

// Each point's pixel, or -1 if it has none. Every tile starts at a whole vector.
class PixelList {
 public:
  PixelList(const Context& context, const Sampler& sampler, int team, const Reaches& reaches)
      : tiling_(sampler),
        pitch_(round_up(tiling_.tile_points, Places::kSize)),
        tiles_(sampler.input.batch * tiling_.per_image),
        pixels_(context, tiles_ * pitch_) {
    const Locator locator(sampler, counting_pixels(sampler.input), false);
    const int64_t capacity = locator.capacity<float>(tiling_.tile_points);
    const Workspace<Group<float>> groups(context, team * capacity);
    parallel_for(team, tiles_, [&](int64_t number, int thread) {
      const Located<float> located = locator.locate(tile(number), groups.get() + thread * capacity);
      reaches.tiles.get()[number] = located.origins;
      for (const Group<float>& group : located.groups) {
        const auto named = (group.flags == 0) & Places::first(group.count);
        select(named, Places::load(group.origin), Places(-1)).store(of(number) + group.first);
      }
    });
  }

  int64_t tiles() const { return tiles_; }
  Tile tile(int64_t number) const {
    return tiling_(number / tiling_.per_image, number % tiling_.per_image);
  }
  int32_t* of(int64_t number) const { return pixels_.get() + number * pitch_; }

 private:
  Tiling tiling_;
  int64_t pitch_, tiles_;
  Workspace<int32_t> pixels_;
};

// Adds one channel of the points whose pixels lie in `band`.
template <class Real>
[[gnu::noinline]] void add_points(const int32_t* pixels, const Pixels<Real>& terms, Range band,
                                  double* sums, int64_t pitch) {
  // For scattered points, the end of the loop over a run's own ones is hard to predict.
  constexpr int kRun = 64;
  for (int64_t first = 0; first < terms.count; first += kRun) {
    uint64_t own = 0;
    for (int i = 0; i < kRun && first + i < terms.count; i += Places::kSize) {
      const Places some = Places::load(pixels + first + i);
      own |= uint64_t{((some >= Places(band.begin)) & (some < Places(band.end))).bits()} << i;
    }
    const auto add = [&](int64_t p) __attribute__((always_inline)) {
      sums[(pixels[p] - band.begin) * pitch] += terms.data[p];
    };
    if (own == ~uint64_t{0}) {
#pragma GCC unroll 8
      for (int p = 0; p < kRun; ++p) add(first + p);
    } else {
      for (; own; own &= own - 1) add(first + std::countr_zero(own));
    }
  }
}

template <class Real>
void add_tile(const int32_t* pixels, int count, const Strip& upstream, Range band, double* sums,
              int64_t channels) {
  alignas(kVectorBytes) Real buffer[kLargestTile];
  const Pixels<Real> terms{buffer, 1, 1, count};
  for (int64_t c = 0; c < channels; ++c) {
    read_pixels(upstream.from(c, 0), terms);
    add_points(pixels, terms, band, sums + c, channels);
  }
}

}  // namespace

bool suits_scatter_nearest(const Sampler& sampler) {
  return sampler.mode == Mode::nearest && sampler.input.channels <= kQuad &&
         sampler.input.pixels() <= INT32_MAX;
}

void scatter_nearest(const Context& context, const Sampler& sampler, const Image& upstream,
                     const Image& result, Reaches& reaches) {
  const int team = team_size(upstream.elements(), 2 * upstream.elements() + result.elements() / 4);
  const PixelList list(context, sampler, team, reaches);
  const Range* const reach = reaches.tiles.get();
  double total = 0;
  for (int64_t t = 0; t < list.tiles(); ++t) total += reach[t].size();

  // Channels-last, a plane is a whole image.
  const int64_t channels = result.channels_last() ? result.channels : 1, pixels = result.pixels();
  const int64_t per_image = result.channels / channels, planes = result.batch * per_image;
  const int64_t shortest =
      std::max({kBandSums / channels, static_cast<int64_t>(total / list.tiles()) / kBandsPerReach,
                divide_up(pixels, kMostBands)});
  const int64_t wanted = round_up(planes * divide_up(pixels, shortest), team);
  const int64_t length = divide_up(pixels, divide_up(wanted, planes));
  const int64_t bands = divide_up(pixels, length);
  const int64_t room = round_up(length * channels, kCacheLine), each = list.tiles() / result.batch;
  // Together, the threads' sums are no larger than those of the whole result.
  const int adders = static_cast<int>(std::min<int64_t>(team, planes * bands));
  const Workspace<double> scratch(context, adders * room);
  const auto add = result.dtype == DType::f64 ? add_tile<double> : add_tile<float>;

  parallel_for(adders, planes * bands, [&](int64_t task, int thread) {
    const Range band = piece(task % bands, length, pixels);
    const int64_t plane = task / bands, image = plane / per_image, count = band.size() * channels;
    double* const sums = scratch.get() + thread * room;
    std::fill_n(sums, count, 0.0);
    for (int64_t t = image * each; t < (image + 1) * each; ++t) {
      if (reach[t].end <= band.begin || reach[t].begin >= band.end) continue;
      const Tile tile = list.tile(t);
      add(list.of(t), tile.count,
          strip_of(upstream, tile.batch, tile.first).from(plane % per_image, 0), band, sums,
          channels);
    }
    with_floating_type(result.dtype, [&]<class T>(T) {
      copy_rows<double, T>(
          {sums, 0}, {result.as<T>() + (plane * pixels + band.begin) * channels, 0}, 1, count);
    });
  });
}

}  // namespace pyops::cpu::sampling
