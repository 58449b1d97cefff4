// grid_sample. Planes are sampled with a point in each lane, one plane at a time for a whole tile.
// Channels-last images are sampled one point at a time, with its channels in the lanes, so that a
// tap is a plain load. Source (sweep.hpp) chooses between the two.
#include "cpu/grid_sample/fetch.hpp"
#include "cpu/grid_sample/sweep.hpp"
#include "cpu/operators.hpp"

namespace pyops::cpu {
namespace grid {
namespace {

struct Job {
  const GridSample& request;
  const Source& source;
  const Footprint& footprint;
};

// ---- A point in each lane ----

// The fast form needs adjacent slots, and lets a NaN or an infinity in an untouched slot through.
template <bool kFast, class G, class T>
PYOPS_INLINE auto blend_plane(const T* plane, const Footprint& footprint, const G& group) {
  using V = typename G::V;
  const auto add = [&](V sum, V value, int axis, int slot) __attribute__((always_inline)) {
    if constexpr (!kFast) value = group.keep_touched(value, axis, slot);
    const V weight = V::load(group.weight[axis][slot]);
    return slot == 0 ? value * weight : fma(value, weight, sum);
  };
  V volume = 0;
#pragma GCC unroll 1
  for (int z = 0; z < (G::kDims == 3 ? G::kSide : 1); ++z) {
    V slice = 0;
#pragma GCC unroll 1
    for (int y = 0; y < G::kSide; y += 2) {
      V values[2][G::kSide];
      fetch_rows<kFast>(plane, footprint, group, z, y, values);
      unroll<2>([&](int r) __attribute__((always_inline)) {
        V row = 0;
        for (int x = 0; x < G::kSide; ++x) row = add(row, values[r][x], 0, x);
        slice = add(slice, row, 1, y + r);
      });
    }
    if constexpr (G::kDims == 3)
      volume = add(volume, slice, 2, z);
    else
      volume = slice;
  }
  return volume;
}

template <class G, class T>
[[gnu::noinline]] auto blend_plane_with_care(const T* plane, const Footprint& footprint,
                                             const G& group) {
  return blend_plane<false>(plane, footprint, group);
}

template <class G, class T>
void sample_planes(const Job& job, const Located<G>& tile) {
  using V = typename G::V;
  const Image &input = job.source.image(), &output = job.request.output;
  const Footprint& footprint = job.footprint;
  const bool adjacent = has_adjacent_slots(footprint, G::kSide);
  for (int64_t c = 0; c < input.channels; ++c) {
    const T* plane = job.source.data<T>(tile.batch) + c * input.channel_stride;
    T* results = strip_of(output, tile.batch, c, tile.first).array.template as<T>();
    V previous = 0;
    for (const G& group : tile.groups) {
      V sum = adjacent ? blend_plane<true>(plane, footprint, group) : V(0);
      if (!adjacent || (!group.whole && any(sum != sum))) [[unlikely]] {
        sum = blend_plane_with_care(plane, footprint, group);
      }
      if (!group.whole) sum += group.adds ? previous : V::load(group.background);
      previous = sum;
      if (group.count == G::kPoints)
        sum.store(results + group.first);
      else
        sum.store(results + group.first, group.count);
    }
  }
}

// ---- Channels in the lanes ----

// Whole vectors are stored, and each point overwrites what spilled from the one before.
template <class G, class T>
void blend_pixels(const T* image, const Footprint& footprint, int64_t last_safe_origin,
                  const G& group, const Pixels<typename G::Real>& staged) {
  using V = typename G::V;
  alignas(kVectorBytes) typename G::Real weights[G::kTaps][G::kPoints];
  group.multiply_weights(weights);
  int64_t taps[G::kTaps];
  std::copy_n(footprint.tap, G::kTaps, taps);
  const int channels = staged.channels, pitch = staged.pitch;
  auto* results = staged.data + group.first * pitch;

  for (int p = 0, count = group.count; p < count; ++p, results += pitch) {
    const T* block = image + group.origin[p];
    const auto blend = [&](const auto& load) __attribute__((always_inline)) {
      V sums[2] = {load(0) * V(weights[0][p]), load(1) * V(weights[1][p])};
#pragma GCC unroll 14
      for (int t = 2; t < G::kTaps; ++t) sums[t % 2] = fma(load(t), V(weights[t][p]), sums[t % 2]);
      return sums[0] + sums[1];
    };
    const auto flags = group.flags[p];
    if (flags == G::kAllTouched && group.origin[p] <= last_safe_origin && !group.adds) [[likely]] {
      const V background = group.background[p];
      for (int c = 0; c < channels; c += V::kSize) {
        (blend([&](int t) { return V::load(block + taps[t] + c); }) + background)
            .store(results + c);
      }
      continue;
    }
    for (int c = 0; c < channels; c += V::kSize) {
      const int lanes = std::min(V::kSize, channels - c);
      const V sum = blend([&](int t) {
        return V::load(block + taps[t] + c, ~flags & G::tap_flags(t) ? 0 : lanes);
      });
      if (group.adds)
        (sum + V::load(results + c)).store(results + c, lanes);
      else
        (sum + V(group.background[p])).store(results + c);
    }
  }
}

template <class G, class T>
void sample_pixels(const Job& job, const Located<G>& tile) {
  using Real = typename G::Real;
  const Image& output = job.request.output;
  const int64_t last_safe_origin = job.source.last_safe_origin(job.footprint, kLanes<Real>);
  alignas(kVectorBytes) Real buffer[kStagedValues + kLanes<Real>];
  for (int64_t c = 0; c < output.channels; c += job.source.chunk()) {
    const int channels =
        static_cast<int>(std::min<int64_t>(job.source.chunk(), output.channels - c));
    const int pitch = output.channel_stride == 1 ? channels : round_up(channels, kLanes<Real>);
    const Pixels<Real> staged{buffer, channels, pitch, tile.count};
    for (const G& group : tile.groups) {
      blend_pixels(job.source.data<T>(tile.batch) + c, job.footprint, last_safe_origin, group,
                   staged);
    }
    write_pixels(staged, strip_of(output, tile.batch, c, tile.first));
  }
}

// ---- Nearest, which copies bits ----

// Shorter pixels are copied by element, which beats a call of memcpy.
constexpr int64_t kLongPixelBytes = 32;

template <class G, class T>
void copy_nearest(const Job& job, const Located<G>& tile) {
  const Image &input = job.source.image(), &output = job.request.output;
  const T* image = job.source.data<T>(tile.batch);
  T* results = strip_of(output, tile.batch, 0, tile.first).array.template as<T>();
  const int64_t channels = input.channels, step = output.stride[0];
  const T fill = static_cast<T>(job.request.fill_bits), nan = static_cast<T>(job.request.nan_bits);
  const auto outside = [&](auto flags) { return flags & G::kUndefined ? nan : fill; };

  if (input.channels_last() && channels * int64_t{sizeof(T)} >= kLongPixelBytes) {
    for (const G& group : tile.groups) {
      for (int p = 0; p < group.count; ++p) {
        T* pixel = results + (group.first + p) * step;
        if (group.flags[p] == G::kAllTouched)
          std::copy_n(image + group.origin[p], channels, pixel);
        else
          std::fill_n(pixel, channels, outside(group.flags[p]));
      }
    }
    return;
  }
  for (int64_t c = 0; c < channels; ++c) {
    const T* plane = image + c * input.channel_stride;
    for (const G& group : tile.groups) {
      T* run = results + c * output.channel_stride + group.first * step;
      if (group.whole && group.count == G::kPoints) {
        unroll<G::kPoints>([&](int p) { run[p * step] = plane[group.origin[p]]; });
        continue;
      }
      for (int p = 0; p < group.count; ++p) {
        const T pixel = plane[group.origin[p]];
        run[p * step] = group.flags[p] == G::kAllTouched ? pixel : outside(group.flags[p]);
      }
    }
  }
}

template <class G>
auto choose_kernel(const Source& source) {
  using std::int16_t, std::int8_t, std::uint16_t, std::uint32_t, std::uint8_t;
  void (*kernel)(const Job&, const Located<G>&) = nullptr;
  const DType dtype = source.image().dtype;
  if constexpr (G::kMode == Mode::nearest) {
    with_type<uint8_t, uint16_t, uint32_t, uint64_t>(
        bits_dtype(dtype), [&]<class T>(T) { kernel = copy_nearest<G, T>; });
  } else {
    const auto choose = [&]<class T>(T) {
      kernel = source.channels_in_lanes() ? sample_pixels<G, T> : sample_planes<G, T>;
    };
    if constexpr (std::is_same_v<typename G::Real, double>)
      choose(double{});
    else
      with_type<float, Half, BFloat16, uint8_t, int8_t, uint16_t, int16_t>(dtype, choose);
  }
  return kernel;
}

}  // namespace
}  // namespace grid

void run(const Context& context, const GridSample& request) {
  grid::Source source(context, request);
  const grid::Locator locator(request, source.image(), false);
  const grid::Job job{request, source, locator.footprint};
  const auto sample = [&]<class G>(std::type_identity<G>) {
    const auto kernel = grid::choose_kernel<G>(source);
    grid::sweep<G>(context, locator, source, 0, [&](const auto& tile) { kernel(job, tile); });
  };
  if (request.input.dtype == DType::f64 && request.mode != Mode::nearest) {
    grid::with_group<double, Mode::linear, Mode::cubic>(request, sample);
  } else {
    grid::with_group<float, Mode::nearest, Mode::linear, Mode::cubic>(request, sample);
  }
}

}  // namespace pyops::cpu
