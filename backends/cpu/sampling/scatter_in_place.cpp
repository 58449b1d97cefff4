// The gradient of images that have few points each.
//
// scatter.cpp would spend its time on setting up bands, and on moving their zeros. Here the result
// is cleared, and the terms are added where they belong, in the order of the points. A task takes a
// tile, which is one image or a part of a stack. No pixel receives enough terms to need a carry.
#include <cstring>

#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/gather.hpp"
#include "cpu/primitives/matrix.hpp"
#include "cpu/primitives/stream.hpp"
#include "cpu/runtime/operators.hpp"
#include "cpu/sampling/passes.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::sampling {
namespace {

// A task clears its own images if they have at most this many elements, which then stay in the L2
// cache. It is also the size of the scratch in which halves and streamed results are summed.
constexpr int64_t kTaskElements = 16384;
constexpr int kMostTaps = kLongestSide * kLongestSide * kLongestSide;

// The upstream gradient of a tile's points.
template <class T>
struct Upstream {
  const T* data;
  const int64_t* offsets;  // of each point, in whole groups
  int64_t channels, channel_stride;
};

// With a point in each lane. A term of weight 0 is 0, and is added all the same.
template <int kBatch, class T, class Real>
[[gnu::noinline]] void add_planes(const Group<Real>& group, const Footprint& footprint,
                                  const Upstream<T>& upstream, Real* sums, int64_t channel_stride) {
  using V = Vec<Real>;
  V weights[kMostTaps], terms[kMostTaps];
  const int taps = footprint.taps;
  for (int t = 0; t < taps; ++t) weights[t] = group.tap_weight(footprint, t);
  for (int64_t c = 0; c < upstream.channels; ++c, sums += channel_stride) {
    const V gradient =
        load_each<V>(upstream.data + c * upstream.channel_stride, upstream.offsets + group.first);
    for (int t = 0; t < taps; ++t) terms[t] = weighted(weights[t], gradient);
    for (int t = 0; t < taps; t += kBatch) {
      Real* slots[kBatch];
      unroll<kBatch>([&](int k) { slots[k] = sums + footprint.tap[t + k].offset; });
#pragma GCC unroll 1
      for (int p = 0, count = group.count; p < count; ++p) {
        const int64_t origin = group.origin[p];
        unroll<kBatch>([&](int k) { slots[k][origin] += terms[t + k][p]; });
      }
    }
  }
}

// With channels in the lanes, which both sides must have adjacent.
template <class T, class Real>
[[gnu::noinline]] void add_pixels(const Group<Real>& group, const Footprint& footprint,
                                  const Upstream<T>& upstream, Real* sums, int64_t) {
  using V = Vec<Real>;
  for (int t = 0; t < footprint.taps; ++t) {
    const V weights = group.tap_weight(footprint, t);
    for (unsigned left = ((weights != 0) & V::first(group.count)).bits(); left; left &= left - 1) {
      const int p = std::countr_zero(left);
      const T* gradient = upstream.data + upstream.offsets[group.first + p];
      Real* pixel = sums + group.origin[p] + footprint.tap[t].offset;
      for_each_vector<V::kSize>(upstream.channels, [&](int64_t c, auto... tail) {
        fma(V::load(gradient + c, tail...), V(weights[p]), V::load(pixel + c, tail...))
            .store(pixel + c, tail...);
      });
    }
  }
}

bool adds_whole_pixels(const Image& upstream, const Image& result) {
  constexpr int64_t kManyChannels = 8;
  return result.channel_stride == 1 && upstream.channel_stride == 1 &&
         result.channels >= kManyChannels;
}

template <class T, class Real = SumType<T>>
void add_in_place(const Context& context, const Sampler& sampler, const Image& upstream,
                  const Image& result) {
  const int64_t points = upstream.pixels(), elements = result.channels * result.pixels();
  const Locator locator(sampler, sampler.is_stack() ? stacked(result) : result, false);
  const int64_t fitting = std::min(kLargestTile / points, kTaskElements / elements);
  const int64_t images = sampler.is_stack() ? std::clamp<int64_t>(fitting, 1, result.batch) : 1;
  const int64_t tasks = divide_up(result.batch, images);
  const bool large = elements > kTaskElements;
  const bool staged = kIsHalf<T> || (!large && is_streamed(result));
  if (large) run(context, Clear{result.data, result.elements() * sizeof(T)});
  const int64_t terms = 2 * upstream.elements() * locator.footprint.taps;
  const int team = team_size(tasks, terms + (large ? 0 : result.elements() / 4));

  int64_t offsets[kLargestTile];
  for (int64_t i = 0; i < round_up(images * points, kLanes<Real>); ++i) {
    const int64_t point = std::min(i, images * points - 1);
    offsets[i] = point / points * upstream.batch_stride + point % points * upstream.stride[0];
  }
  const int64_t capacity = locator.capacity<Real>(images * points);
  const Workspace<Group<Real>> groups(context, team * capacity);
  const Workspace<Real> scratch(context, staged ? team * kTaskElements : 0);
  const auto add = adds_whole_pixels(upstream, result) ? add_pixels<T, Real>
                   : locator.footprint.taps == 1       ? add_planes<1, T, Real>
                                                       : add_planes<kTapBatch, T, Real>;

  parallel_for(team, tasks, [&](int64_t task, int thread) {
    const Range own = piece(task, images, result.batch);
    const int count = static_cast<int>(own.size() * points);
    T* const destination = result.as<T>() + own.begin * elements;
    Real* const sums =
        staged ? scratch.get() + thread * kTaskElements : reinterpret_cast<Real*>(destination);
    if (!large) std::memset(sums, 0, own.size() * elements * sizeof(Real));

    int64_t last_offsets[kLargestTile];  // Spare lanes must not read past the last image.
    if (own.size() < images) {
      for (int i = 0; i < kLargestTile; ++i) last_offsets[i] = offsets[std::min(i, count - 1)];
    }
    const Upstream<T> from{upstream.as<T>() + own.begin * upstream.batch_stride,
                           own.size() < images ? last_offsets : offsets, upstream.channels,
                           upstream.channel_stride};
    const Tile tile =
        sampler.is_stack() ? Tile{0, own.begin * points, count} : Tile{own.begin, 0, count};
    const Located<Real> located = locator.locate(tile, groups.get() + thread * capacity, own.begin);
    for (const Group<Real>& group : located.groups) {
      add(group, locator.footprint, from, sums, result.channel_stride);
    }
    if constexpr (kIsHalf<T>) {
      copy_rows<Real, T>({sums, 0}, {destination, 0}, 1, own.size() * elements);
    } else if (staged) {
      write_bytes(destination, sums, own.size() * elements * sizeof(T), true);
    }
  });
}

}  // namespace

bool suits_scatter_in_place(const Image& upstream, const Image& result, int taps) {
  // A band of scatter.cpp costs as much to set up as this many terms cost here. With one channel it
  // adds its terms faster, and so pays sooner.
  constexpr int64_t kTermsPerBand = 768, kTermsPerPlainBand = 256;
  // One term costs as much as moving so many of a band's elements, or adding so many channels.
  constexpr int64_t kElementsPerTerm = 64, kChannelsPerTerm = 4;
  const int64_t elements = result.channels * result.pixels();
  const bool fits = size_of(result.dtype) >= 4 || elements <= kTaskElements;
  if (result.batch != upstream.batch || upstream.pixels() > kShortSum || !fits) return false;
  const int64_t terms = upstream.pixels() * taps * result.channels /
                        (adds_whole_pixels(upstream, result) ? kChannelsPerTerm : 1);
  return terms <=
         (result.channels == 1 ? kTermsPerPlainBand : kTermsPerBand) + elements / kElementsPerTerm;
}

void scatter_in_place(const Context& context, const Sampler& sampler, const Image& upstream,
                      const Image& result) {
  with_floating_type(result.dtype,
                     [&]<class T>(T) { add_in_place<T>(context, sampler, upstream, result); });
}

}  // namespace pyops::cpu::sampling
