// The gradient of the grid. The loop over channels only sums upstream gradient times pixel, for
// each tap of each point, with the forward pass's two ways of reading. Weights and slopes are
// applied to those sums afterwards, once a point.
#include "cpu/grid_sample/fetch.hpp"
#include "cpu/grid_sample/gradients.hpp"
#include "cpu/grid_sample/sweep.hpp"

namespace pyops::cpu::grid {
namespace {

struct Job {
  const GridSampleBackward& request;
  const Source& source;
  const Footprint& footprint;
};

// A group has a sum for each tap, and then one of the upstream gradient alone.
template <class G>
constexpr int kSums = G::kTaps + 1;

// ---- A point in each lane ----

template <bool kAdjacent, class G, class T>
void sum_planes(const Job& job, const Located<G>& tile) {
  using V = typename G::V;
  using Real = typename G::Real;
  const Image& input = job.source.image();
  alignas(kVectorBytes) Real upstream[kLargestTile + V::kSize];
  V(0).store(upstream + tile.count);
  for (int64_t c = 0; c < input.channels; ++c) {
    const T* plane = job.source.data<T>(tile.batch) + c * input.channel_stride;
    read_pixels(strip_of(job.request.grad_output, tile.batch, c, tile.first),
                Pixels<Real>{upstream, 1, 1, tile.count});
    V* sums = tile.scratch;
    for (const G& group : tile.groups) {
      const V gradient = V::load(upstream + group.first);
#pragma GCC unroll 1
      for (int row = 0; row < G::kTaps / G::kSide; row += 2) {
        V values[2][G::kSide];
        fetch_rows<kAdjacent>(plane, job.footprint, group, row / G::kSide, row % G::kSide, values);
        unroll<2 * G::kSide>([&](int i) __attribute__((always_inline)) {
          V& sum = sums[row * G::kSide + i];
          sum = fma(gradient, values[i / G::kSide][i % G::kSide], c ? sum : V(0));
        });
      }
      if (!group.whole) sums[G::kTaps] = gradient + (c ? sums[G::kTaps] : V(0));
      sums += kSums<G>;
    }
  }
}

// ---- Channels in the lanes ----

// Taps that are summed together, which share the loads of the upstream gradient.
constexpr int kTapsAtOnce = 4;

template <class G, class T>
void sum_group(const T* image, const Footprint& footprint, int64_t last_safe_origin, const G& group,
               const Pixels<typename G::Real>& upstream, typename G::V* sums) {
  using V = typename G::V;
  const int whole = upstream.channels / V::kSize * V::kSize, rest = upstream.channels - whole;
  const int pitch = upstream.pitch, count = group.count;
  const auto* gradients = upstream.data + group.first * pitch;
  const auto in_rest = V::first(rest);
  V products[kTapsAtOnce][G::kPoints];
  for (int p = count; p < G::kPoints; ++p) {
    for (auto& row : products) row[p] = 0;
  }

  for (int tap = 0; tap < G::kTaps; tap += kTapsAtOnce) {
    const T* taps[kTapsAtOnce];
    for (int t = 0; t < kTapsAtOnce; ++t) taps[t] = image + footprint.tap[tap + t];
    for (int p = 0; p < count; ++p) {
      const int64_t origin = group.origin[p];
      V dots[kTapsAtOnce] = {};
      const auto add = [&](int c, const auto& load) __attribute__((always_inline)) {
        const V gradient = V::load(gradients + p * pitch + c);
        for (int t = 0; t < kTapsAtOnce; ++t)
          dots[t] = fma(gradient, load(taps[t] + origin + c), dots[t]);
      };
      for (int c = 0; c < whole; c += V::kSize) add(c, [](const T* at) { return V::load(at); });
      if (rest && origin <= last_safe_origin) {
        add(whole, [&](const T* at) { return select(in_rest, V::load(at), V(0)); });
      } else if (rest) {
        add(whole, [&](const T* at) { return V::load(at, rest); });
      }
      for (int t = 0; t < kTapsAtOnce; ++t) products[t][p] = dots[t];
    }
    for (int t = 0; t < kTapsAtOnce; ++t) {
      V rows[G::kPoints];
      unroll<G::kPoints>([&](int p) { rows[p] = products[t][p]; });
      sums[tap + t] += reduce_sums(rows);
    }
  }
}

template <class G, class T>
void sum_pixels(const Job& job, const Located<G>& tile) {
  using V = typename G::V;
  using Real = typename G::Real;
  const Image& grad_output = job.request.grad_output;
  const int64_t last_safe_origin = job.source.last_safe_origin(job.footprint, V::kSize);
  alignas(kVectorBytes) Real buffer[kStagedValues];
  std::fill_n(tile.scratch, tile.groups.size() * kSums<G>, V(0));
  for (int64_t c = 0; c < grad_output.channels; c += job.source.chunk()) {
    const int channels =
        static_cast<int>(std::min<int64_t>(job.source.chunk(), grad_output.channels - c));
    const Pixels<Real> upstream{buffer, channels, int(round_up(channels, V::kSize)), tile.count};
    read_pixels(strip_of(grad_output, tile.batch, c, tile.first), upstream);
    V* sums = tile.scratch;
    for (const G& group : tile.groups) {
      sum_group(job.source.data<T>(tile.batch) + c, job.footprint, last_safe_origin, group,
                upstream, sums);
      for (int p = 0; p < group.count && !group.whole && job.request.fill != 0; ++p) {
        const Real* pixel = buffer + (group.first + p) * upstream.pitch;
        V total = 0;
        for (int i = 0; i < channels; i += V::kSize) total += V::load(pixel + i);
        sums[G::kTaps].raw[p] += reduce_sum(total);
      }
      sums += kSums<G>;
    }
  }
}

// ---- From the sums to the gradient ----

// Contracts the first kAxes axes of `sums`. Element a of the result has the slope of axis a in the
// place of its weight, and element kAxes has weights alone.
template <int kAxes, bool kWhole, class G>
PYOPS_INLINE auto contract(const G& group, const typename G::V* sums) {
  using V = typename G::V;
  std::array<V, kAxes + 1> result{};
  if constexpr (kAxes == 0) {
    result[0] = *sums;
  } else {
    constexpr int kAxis = kAxes - 1, kStride = kAxis == 0   ? 1
                                               : kAxis == 1 ? G::kSide
                                                            : G::kSide * G::kSide;
    for (int k = 0; k < G::kSide; ++k) {
      auto inner = contract<kAxis, kWhole>(group, sums + k * kStride);
      for (int a = 0; a < kAxes && !kWhole; ++a) inner[a] = group.keep_touched(inner[a], kAxis, k);
      const V weight = V::load(group.weight[kAxis][k]);
      for (int a = 0; a < kAxis; ++a) result[a] = fma(inner[a], weight, result[a]);
      // Not fused, so that equal neighbours cancel exactly.
      result[kAxis] += inner[kAxis] * V::load(group.slope[kAxis][k]);
      result[kAxes] = fma(inner[kAxis], weight, result[kAxes]);
    }
  }
  return result;
}

template <class G>
void write_gradient(const GridSampleBackward& request, const Located<G>& tile) {
  using V = typename G::V;
  using Real = typename G::Real;
  constexpr int kDims = G::kDims;
  alignas(kVectorBytes) Real buffer[kLargestTile * kDims + V::kSize];
  const V* sums = tile.scratch;
  std::array<V, kDims + 1> total{};
  for (const G& group : tile.groups) {
    if (group.whole) {
      total = contract<kDims, true>(group, sums);
    } else {
      const auto piece = contract<kDims, false>(group, sums);
      // Without a fill, the background's slope is 0 or NaN whatever comes from upstream.
      const V upstream = request.fill != 0 ? sums[G::kTaps] : V(1);
      for (int a = 0; a < kDims; ++a) {
        const V slope = V::load(group.background_slope[a]);
        total[a] = piece[a] + (group.adds ? total[a] : select(slope != 0, slope * upstream, 0));
      }
    }
    V points[kDims];
    for (int a = 0; a < kDims; ++a) points[a] = total[a];
    interleave(points);
    for (int a = 0; a < kDims; ++a) points[a].store(buffer + group.first * kDims + a * V::kSize);
    sums += kSums<G>;
  }
  write_pixels(
      Pixels<Real>{buffer, 1, 1, tile.count * kDims},
      Strip{request.grad_grid, 1, 1}.from((tile.batch * request.points() + tile.first) * kDims));
}

template <class G>
auto choose_kernel(const Job& job) {
  void (*kernel)(const Job&, const Located<G>&) = nullptr;
  const auto choose = [&]<class T>(T) {
    if (job.source.channels_in_lanes())
      kernel = sum_pixels<G, T>;
    else if (has_adjacent_slots(job.footprint, G::kSide))
      kernel = sum_planes<true, G, T>;
    else
      kernel = sum_planes<false, G, T>;
  };
  if constexpr (std::is_same_v<typename G::Real, double>)
    choose(double{});
  else
    with_type<float, Half, BFloat16>(job.source.image().dtype, choose);
  return kernel;
}

}  // namespace

void grid_gradient(const Context& context, const GridSampleBackward& request) {
  Source source(context, request);
  const Locator locator(request, source.image(), true);
  const Job job{request, source, locator.footprint};
  const auto differentiate = [&]<class G>(std::type_identity<G>) {
    const auto kernel = choose_kernel<G>(job);
    sweep<G>(context, locator, source, kSums<G>, [&](const Located<G>& tile) {
      kernel(job, tile);
      write_gradient(request, tile);
    });
  };
  if (request.input.dtype == DType::f64) {
    with_group<double, Mode::linear, Mode::cubic>(request, differentiate);
  } else {
    with_group<float, Mode::linear, Mode::cubic>(request, differentiate);
  }
}

}  // namespace pyops::cpu::grid
