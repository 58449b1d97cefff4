// The side of sampling that is vectorised over channels.
//
// A vector of points is located once, at several taps, into a small table. The loops here then take
// one sample at a time: a corner is a plain load from a plane, or a load and a store. They have no
// gathers and no tests, since corners outside the image go to the plane's spare pixel. All taps of
// a point come before the next point, so that the pixels around it are found in the L1 cache.
//
// Corners of weight 0 go there too, if a NaN or an infinity could otherwise meet them.
#include "cpu/ops/deform_conv/sampler.hpp"

#include "cpu/ops/deform_conv/corners.hpp"

namespace pyops::cpu::deform {
namespace {

// kWidth channels: a whole vector, a narrower one, or a scalar.
template <class T, int kWidth>
struct Channels {
  using Raw = std::conditional_t<kWidth == 1, T, isa::Raw<T, kWidth>>;
  typedef Raw Unaligned __attribute__((aligned(sizeof(T))));

  static PYOPS_INLINE Raw load(const T* source) {
    return *reinterpret_cast<const Unaligned*>(source);
  }
  static PYOPS_INLINE void store(T* destination, Raw values) {
    *reinterpret_cast<Unaligned*>(destination) = values;
  }
  static PYOPS_INLINE Raw broadcast(T value) { return value - Raw{}; }
  static PYOPS_INLINE Raw fma(Raw a, Raw b, Raw c) { return isa::multiply_add(a, b, c); }

  // Known at compile time for a narrow segment.
  static PYOPS_INLINE int64_t pitch(const Segment& segment) {
    return kWidth < kLanes<T> ? kWidth : segment.pitch;
  }

  // Stores partial sums of the lanes of kCount vectors in as few as will hold them: element i
  // belongs to vector i % kCount.
  template <int kCount, int kDistance = 1>
  static PYOPS_INLINE void store_folded(T* destination, Raw* values) {
    if constexpr (kCount == 1 || kDistance == kWidth) {
      unroll<kCount>([&](int i) { store(destination + i * kWidth, values[i]); });
    } else {
      unroll<kCount / 2>([&](int i) {
        values[i] = fold<kDistance>(values[2 * i], values[2 * i + 1],
                                    std::make_integer_sequence<int, kWidth>{});
      });
      store_folded<kCount / 2, 2 * kDistance>(destination, values);
    }
  }

 private:
  // Adds the lanes that are kDistance apart. Those of `a` go to the lower one of each pair.
  template <int kDistance, int... kI>
  static PYOPS_INLINE Raw fold(Raw a, Raw b, std::integer_sequence<int, kI...>) {
    return __builtin_shufflevector(a, b, (kI & kDistance ? kI + kWidth : kI)...) +
           __builtin_shufflevector(a, b, ((kI & kDistance ? kI + kWidth : kI) ^ kDistance)...);
  }
};

// The columns of some samples: a row for each point, and a column for each tap.
template <class T>
Matrix<T> columns_of(T* columns, const Slab& slab, const Segment& segment, const auto& samples) {
  const Matrix<T> all{columns, slab.pitch, segment.tap_stride};
  return {columns ? all.at(samples.point, samples.tap) + segment.column : nullptr, all.row_stride,
          all.column_stride};
}

template <int kWidth, class S, class T = typename S::Lane>
[[gnu::noinline]] void interpolate(const S& samples, const Segment& segment, const T* plane,
                                   Matrix<T> columns) {
  using C = Channels<T, kWidth>;
  const int64_t pitch = C::pitch(segment);
  for (int p = 0; p < samples.points; ++p) {
    for (int t = 0; t < samples.taps; ++t) {
      const T* pixels[S::kCorners];
      typename C::Raw weights[S::kCorners];
      unroll<S::kCorners>([&](int k) {
        pixels[k] = plane + samples.at[t].offset[k][p];
        weights[k] = C::broadcast(samples.at[t].weight[k][p]);
      });
      int64_t c = 0;
      do {
        auto sum = weights[0] * C::load(pixels[0] + c);
        unroll<S::kCorners - 1>(
            [&](int k) { sum = C::fma(weights[k + 1], C::load(pixels[k + 1] + c), sum); });
        C::store(columns.at(p, t) + c, sum);
      } while ((c += kWidth) < pitch);
    }
  }
}

// What backpropagate() reads and writes. Whatever is null is left out.
template <class T>
struct Operands {
  Matrix<const T> grad_columns;
  T* grad_plane;
  // These go together. The columns, which the weights' gradient needs, come with them for free.
  const T* plane;
  T* products;  // for each tap and point, from Channels::store_folded()
  Matrix<T> columns;
};

// Scatters the columns' gradient to the corners, and multiplies it by their pixels.
template <int kWidth, class S, class T = typename S::Lane>
[[gnu::noinline]] void backpropagate(const S& samples, const Segment& segment,
                                     const Operands<T> operands) {
  using C = Channels<T, kWidth>;
  const auto grad_columns = operands.grad_columns;
  const auto columns = operands.columns;
  T *const grad_plane = operands.grad_plane, *const products = operands.products;
  const T* const plane = operands.plane;
  const int64_t pitch = C::pitch(segment);
  // What lies past a segment's columns need not be finite, and must not meet the plane's padding.
  T lanes[kLanes<T>];
  (Vec<T>(T(segment.width)) - Vec<T>::iota()).store(lanes);
  const auto channels_left = C::load(lanes), zero = C::broadcast(0);

  for (int p = 0; p < samples.points; ++p) {
    for (int t = 0; t < samples.taps; ++t) {
      int64_t offsets[S::kCorners];
      typename C::Raw weights[S::kCorners], sums[S::kCorners], left = channels_left;
      unroll<S::kCorners>([&](int k) {
        offsets[k] = samples.at[t].offset[k][p];
        weights[k] = C::broadcast(samples.at[t].weight[k][p]);
        sums[k] = zero;
      });
      int64_t c = 0;
      do {
        const auto gradient = left > zero ? C::load(grad_columns.at(p, t) + c) : zero;
        left -= T(kWidth);
        if (plane) {
          auto column = zero;
          unroll<S::kCorners>([&](int k) {
            const auto pixel = C::load(plane + c + offsets[k]);
            column = k == 0 ? weights[k] * pixel : C::fma(weights[k], pixel, column);
            sums[k] = C::fma(gradient, pixel, sums[k]);
          });
          if (columns.data) C::store(columns.at(p, t) + c, column);
        }
        if (grad_plane) {
          unroll<S::kCorners>([&](int k) {
            T* pixel = grad_plane + c + offsets[k];
            C::store(pixel, C::fma(weights[k], gradient, C::load(pixel)));
          });
        }
      } while ((c += kWidth) < pitch);
      if (plane) {
        C::template store_folded<S::kCorners>(
            products + (t * kLanes<T> + p) * std::max(kWidth, S::kCorners), sums);
      }
    }
  }
}

// Takes values in units of kUnit, and sums each run of kRun units until they fill a vector.
template <int kRun, int kUnit, class T>
PYOPS_INLINE Vec<T> sum_runs(const T* values) {
  if constexpr (kRun == 1) {
    return Vec<T>::load(values);
  } else {
    const Vec<T> a = sum_runs<kRun / 2, kUnit>(values);
    const Vec<T> b = sum_runs<kRun / 2, kUnit>(values + kRun / 2 * kLanes<T>);
    return shuffle(a, b, [](int i) { return 2 * i - i % kUnit; }) +
           shuffle(a, b, [](int i) { return 2 * i - i % kUnit + kUnit; });
  }
}

// Finishes the sums of one tap's products, as a vector of points for each corner.
template <int kWidth, int kCorners, class T>
PYOPS_INLINE void sum_products(const T* products, Vec<T> (&dots)[kCorners]) {
  constexpr int kRun = std::max(kWidth / kCorners, 1);
  unroll<kCorners>(
      [&](int k) { dots[k] = sum_runs<kRun, kCorners>(products + k * kRun * kLanes<T>); });
  unroll<std::countr_zero(unsigned(kCorners))>([&](int) {
    Vec<T> pairs[kCorners / 2][2];
    unroll<kCorners>([&](int k) { pairs[k / 2][k % 2] = dots[k]; });
    unroll<kCorners / 2>([&](int k) {
      deinterleave(pairs[k]);
      dots[k] = pairs[k][0], dots[k + kCorners / 2] = pairs[k][1];
    });
  });
}

// Copies the corners' pixels from the input to a patch, which then serves as their plane.
template <class S, class T>
[[gnu::noinline]] void fetch_corners(const Image& input, int64_t image, const Segment& segment,
                                     const PackedPlanes<T>& patch, S& samples) {
  int64_t used = segment.pitch;
  std::fill_n(patch.data, (1 + samples.taps * samples.points * S::kCorners) * segment.pitch, T(0));
  for (int t = 0; t < samples.taps; ++t) {
    for (int i = 0; i < samples.points * S::kCorners; ++i) {
      auto& offset = samples.at[t].offset[i % S::kCorners][i / S::kCorners];
      if (offset == 0) continue;
      const int64_t pixel = offset / segment.pitch - 1 + patch.pixels.begin;
      read_region<T>(input, {image, segment.channels(), {pixel, pixel + 1}},
                     {patch.data + used, segment.pitch});
      offset = used, used += segment.pitch;
    }
  }
}

// Whether the gradient of some samples' columns, and their mask, are finite.
template <int kWidth, class S, class T>
[[gnu::noinline]] bool is_finite(const S& samples, const Segment& segment,
                                 Matrix<const T> grad_columns) {
  using C = Channels<T, kWidth>;
  using V = Vec<T>;
  // A sum is finite only if its terms are. What lies past the columns can only raise a false alarm.
  V total = T(0);
  for (int t = 0; t < samples.taps; ++t) {
    auto sum = C::broadcast(0);
    for (int64_t c = 0; c < segment.width; c += kWidth) {
      for (int p = 0; p < samples.points; ++p) sum += C::load(grad_columns.at(p, t) + c);
    }
    T lanes[kLanes<T>] = {};
    C::store(lanes, sum);
    total += V::load(lanes) + V::load(samples.given.mask[t] + samples.point);
  }
  return !has_nan(total - total);
}

// Tallies one corner of one sample at each tap.
template <int kWidth, class S, class T>
void tally(const S& samples, const Segment& segment, int64_t first_point,
           const PixelCarries<T> carries) {
  constexpr unsigned kChoices = kLanes<T> * S::kCorners;
  constexpr int kFull = std::max<int>(kShortSum / kChoices, 2);
  static_assert(kTapBatch * std::countr_zero(kChoices) <= 64);
  const typename S::Offset pitch = Channels<T, kWidth>::pitch(segment);
  uint64_t choices = hash_of(first_point + samples.point);
  for (int t = 0, taps = samples.taps, points = samples.points; t < taps;
       ++t, choices /= kChoices) {
    const int k = choices % kChoices / kLanes<T>, p = choices % kLanes<T>;
    const auto pixel = p < points ? samples.at[t].offset[k][p] / pitch : 0;
    if (carries.tally(pixel, pixel > 0, kFull)) carries.carry_at(pixel);
  }
}

// Calls action(width) with the widest vector that divides a segment's pitch.
template <class T, int kWidth = kLanes<T>, class Action>
PYOPS_INLINE void with_width(int64_t pitch, const Action& action) {
  if constexpr (kWidth > 1) {
    constexpr int kNext = kWidth > kNarrowestVector ? kWidth / 2 : 1;
    if (pitch < kWidth) return with_width<T, kNext>(pitch, action);
  }
  action(std::integral_constant<int, kWidth>{});
}

template <class T>
struct Sweeper {
  const DeformLayer& layer;
  const Blocking& blocking;
  const Slab& slab;
  const Segment& segment;
  const Tile& tile;
  const Sweep<T>& sweep;

  template <class Real, int kDims>
  [[gnu::noinline]] void sweep_tile() const {
    Samples<T, Real, kDims> samples;
    const int64_t count = tile.points.size(), taps = layer.taps(), length = layer.points();
    if (!layer.mask) std::fill_n(&samples.given.mask[0][0], kTapBatch * kTilePoints, T(1));

    for (samples.tap = 0; samples.tap < taps; samples.tap += kTapBatch) {
      samples.taps = std::min<int64_t>(kTapBatch, taps - samples.tap);
      const auto rows_of = [&](Array array, int64_t group, int per_tap) {
        const int64_t row = (group * taps + samples.tap) * per_tap;
        return Rows{array, row * length + tile.points.begin, length, samples.taps * per_tap, count};
      };
      const int64_t group = tile.image * layer.offset_groups + segment.offset_group;
      const Rows offsets = rows_of(layer.offset, group, kDims),
                 masks = rows_of(layer.mask, group, 1);
      const Rows grad_offsets = rows_of(sweep.grad.offset, 0, kDims);
      const Rows grad_masks = rows_of(sweep.grad.mask, 0, 1);
      const Rows* const all_rows[] = {&offsets, &masks, &grad_offsets, &grad_masks};
      samples.given.read(offsets, masks);
      if (sweep.grad.add) samples.gradients.read(grad_offsets, grad_masks);
      for (samples.point = 0; samples.point < count; samples.point += kLanes<T>) {
        samples.points = std::min<int>(kLanes<T>, count - samples.point);
        if (samples.point * sizeof(T) % kCacheLine == 0) {
          const int64_t in_next_tile = kTilePoints + samples.point + kLanes<T> - 1;
          for (const Rows* rows : all_rows) rows->prefetch_at(in_next_tile);
        }
        samples.locate(layer, segment, tile, sweep.input.pixels.begin);
        samples.weigh();
        with_width<T>(segment.pitch, [&](auto width) { visit<width>(samples); });
      }
      samples.gradients.write(grad_offsets, grad_masks);
    }
  }

 private:
  template <int kWidth, class S>
  void visit(S& samples) const {
    const bool correlates = sweep.grad.offset || sweep.grad.mask;
    Operands<T> operands{columns_of(sweep.grad_columns, slab, segment, samples)};
    if (sweep.grad_input.data) operands.grad_plane = sweep.grad_input.of(segment);
    if (sweep.carries) tally<kWidth>(samples, segment, tile.points.begin, sweep.carries);
    // The scatter goes alone unless it can share its offsets with the products.
    if (operands.grad_plane && samples.has_zeros &&
        !is_finite<kWidth>(samples, segment, operands.grad_columns)) [[unlikely]] {
      scatter_without_zeros<kWidth>(samples, operands);
      operands.grad_plane = nullptr;
    } else if (operands.grad_plane && (blocking.sparse || !correlates)) {
      backpropagate<kWidth>(samples, segment, operands);
      operands.grad_plane = nullptr;
    }
    if (!sweep.input.data) return;

    if (blocking.sparse) fetch_corners(layer.input, tile.image, segment, sweep.input, samples);
    operands.plane = blocking.sparse ? sweep.input.data : sweep.input.of(segment);
    operands.columns = columns_of(sweep.columns, slab, segment, samples);
    const bool has_columns = correlates && correlate<kWidth>(samples, operands);
    if (operands.columns.data && !has_columns) {
      if (samples.has_zeros) samples.drop_zeros();
      interpolate<kWidth>(samples, segment, operands.plane, operands.columns);
    }
  }

  // Not for finite values, as all samples would wait for each other at the spare pixel.
  template <int kWidth, class S>
  [[gnu::noinline]] void scatter_without_zeros(S& samples, const Operands<T>& operands) const {
    typename S::Tap located[kTapBatch];
    std::copy_n(samples.at, samples.taps, located);
    samples.drop_zeros();
    backpropagate<kWidth>(samples, segment, operands);
    std::copy_n(located, samples.taps, samples.at);
  }

  // Finds the gradients of the offsets and the mask. Returns false if the columns that come with
  // them may have a NaN from a corner of weight 0.
  template <int kWidth, class S>
  bool correlate(S& samples, Operands<T> operands) const {
    alignas(kCacheLine) T products[kTapBatch][kLanes<T> * std::max(kWidth, S::kCorners)];
    if (samples.points < kLanes<T>) std::memset(products, 0, sizeof products);
    operands.products = &products[0][0];
    backpropagate<kWidth>(samples, segment, operands);
    Vec<T> total = T(0);
    for (int t = 0; t < samples.taps; ++t) {
      Vec<T> dots[S::kCorners];
      sum_products<kWidth>(products[t], dots);
      if (samples.has_zeros) unroll<S::kCorners>([&](int k) { total += dots[k]; });
      samples.store_gradients(t, dots, sweep.grad.add);
    }
    return !has_nan(total - total);
  }
};

}  // namespace

Tile::Tile(const DeformLayer& layer, int64_t image, Range points) : image(image), points(points) {
  const int64_t row = points.begin / layer.size[0];
  int64_t at[3] = {points.begin % layer.size[0], row % layer.size[1], row / layer.size[1]};
  for (int p = 0; p < round_up(points.size(), kLanes<float>); ++p) {
    for (int a = 0; a < 3; ++a) origin[a][p] = layer.window[a].position(at[a], 0);
    for (int a = 0; a < 3 && ++at[a] == layer.size[a]; ++a) at[a] = 0;
  }
}

template <class T>
int64_t patch_size(const DeformLayer& layer, const Blocking& blocking) {
  return (1 + (kTapBatch * kLanes<T> << layer.dims)) * blocking.most_planes;
}

template <class T>
void sweep_segment(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                   const Segment& segment, const Tile& tile, const Sweep<T>& sweep) {
  const Sweeper<T> sweeper{layer, blocking, slab, segment, tile, sweep};
  const auto sweep_with = [&]<class Real>(Real) {
    layer.dims == 2 ? sweeper.template sweep_tile<Real, 2>()
                    : sweeper.template sweep_tile<Real, 3>();
  };
  blocking.wide ? sweep_with(double{}) : sweep_with(T{});
}

template int64_t patch_size<float>(const DeformLayer&, const Blocking&);
template int64_t patch_size<double>(const DeformLayer&, const Blocking&);
template void sweep_segment(const DeformLayer&, const Blocking&, const Slab&, const Segment&,
                            const Tile&, const Sweep<float>&);
template void sweep_segment(const DeformLayer&, const Blocking&, const Slab&, const Segment&,
                            const Tile&, const Sweep<double>&);

}  // namespace pyops::cpu::deform
