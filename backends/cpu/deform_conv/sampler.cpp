// The side of sampling that is vectorised over channels.
//
// A vector of points is located once, at several taps, into a small table. The loops here then take
// one sample at a time: a corner is a plain load from a plane, or a load and a store. They have no
// gathers and no branches, since corners outside the image go to the plane's spare pixel.
#include "cpu/deform_conv/sampler.hpp"

#include "cpu/deform_conv/corners.hpp"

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
};

// The columns of some samples: a row for each point, and a column for each tap.
template <class T>
Matrix<T> columns_of(T* columns, const Slab& slab, const Segment& segment, Samples samples) {
  return Matrix<T>{columns + segment.column, slab.pitch, segment.tap_stride}.from(samples.point,
                                                                                  samples.tap);
}

template <int kWidth, class T, int kDims>
[[gnu::noinline]] void interpolate(const Corners<T, kDims>& corners, Samples samples,
                                   const Segment& segment, const T* plane, Matrix<T> columns) {
  using C = Channels<T, kWidth>;
  constexpr int kCorners = 1 << kDims;
  const int64_t pitch = C::pitch(segment);
  for (int p = 0; p < samples.points; ++p) {
    for (int t = 0; t < samples.taps; ++t) {
      const T* pixels[kCorners];
      typename C::Raw weights[kCorners];
      unroll<kCorners>([&](int k) {
        pixels[k] = plane + corners.tap[t].offset[k][p];
        weights[k] = C::broadcast(corners.tap[t].weight[k][p]);
      });
      int64_t c = 0;
      do {
        auto sum = weights[0] * C::load(pixels[0] + c);
        unroll<kCorners - 1>(
            [&](int k) { sum = C::fma(weights[k + 1], C::load(pixels[k + 1] + c), sum); });
        C::store(columns.at(p, t) + c, sum);
      } while ((c += kWidth) < pitch);
    }
  }
}

// The transpose of interpolate(). What follows a segment's columns lands in the plane's padding.
template <int kWidth, class T, int kDims>
[[gnu::noinline]] void scatter(const Corners<T, kDims>& corners, Samples samples,
                               const Segment& segment, Matrix<const T> columns, T* plane) {
  using C = Channels<T, kWidth>;
  constexpr int kCorners = 1 << kDims;
  const int64_t pitch = C::pitch(segment);
  for (int p = 0; p < samples.points; ++p) {
    for (int t = 0; t < samples.taps; ++t) {
      T* pixels[kCorners];
      typename C::Raw weights[kCorners];
      unroll<kCorners>([&](int k) {
        pixels[k] = plane + corners.tap[t].offset[k][p];
        weights[k] = C::broadcast(corners.tap[t].weight[k][p]);
      });
      int64_t c = 0;
      do {
        const auto column = C::load(columns.at(p, t) + c);
        unroll<kCorners>([&](int k) {
          C::store(pixels[k] + c, C::fma(weights[k], column, C::load(pixels[k] + c)));
        });
      } while ((c += kWidth) < pitch);
    }
  }
}

// Lane i is the sum of the ith run of kWidth values.
template <int kWidth, class T>
PYOPS_INLINE Vec<T> sum_runs(const T* values) {
  if constexpr (kWidth == 1) {
    return Vec<T>::load(values);
  } else {
    Vec<T> halves[2] = {sum_runs<kWidth / 2>(values),
                        sum_runs<kWidth / 2>(values + kWidth / 2 * kLanes<T>)};
    deinterleave(halves);
    return halves[0] + halves[1];
  }
}

// Multiplies each corner's pixel by the columns' gradient. The sums over a vector's channels wait
// until there is a vector of points, where one tree of shuffles does them all.
template <int kWidth, class T, int kDims, class Finish>
[[gnu::noinline]] void correlate(const Corners<T, kDims>& corners, Samples samples,
                                 const Segment& segment, const T* plane, Matrix<const T> columns,
                                 const Finish& finish) {
  using C = Channels<T, kWidth>;
  constexpr int kCorners = 1 << kDims;
  const int64_t last = C::pitch(segment) - kWidth;
  // The padding is zeros, but what lies beside it in the columns might not be finite.
  T lanes[kLanes<T>];
  Vec<T>::iota().store(lanes);
  const auto is_channel = C::load(lanes) < C::broadcast(segment.width - last);

  alignas(64) T products[kCorners][kLanes<T> * kWidth];
  if (samples.points < kLanes<T>) std::memset(products, 0, sizeof products);
  for (int t = 0; t < samples.taps; ++t) {
    for (int p = 0; p < samples.points; ++p) {
      const T *row = columns.at(p, t), *pixels[kCorners];
      const auto tail = is_channel ? C::load(row + last) : C::broadcast(0);
      typename C::Raw sums[kCorners];
      unroll<kCorners>([&](int k) {
        pixels[k] = plane + corners.tap[t].offset[k][p];
        sums[k] = tail * C::load(pixels[k] + last);
      });
      for (int64_t c = 0; c < last; c += kWidth) {
        const auto column = C::load(row + c);
        unroll<kCorners>([&](int k) { sums[k] = C::fma(column, C::load(pixels[k] + c), sums[k]); });
      }
      unroll<kCorners>([&](int k) { C::store(products[k] + p * kWidth, sums[k]); });
    }
    Vec<T> dots[kCorners];
    for (int k = 0; k < kCorners; ++k) dots[k] = sum_runs<kWidth>(products[k]);
    finish(t, dots);
  }
}

// Copies the corners' pixels from the input to a patch, which then serves as their plane.
template <class T, int kDims>
void fetch_corners(const Image& input, int64_t image, const Segment& segment, Samples samples,
                   const Planes<T>& patch, Corners<T, kDims>& corners) {
  int64_t used = segment.pitch;
  std::fill_n(patch.data, (1 + (samples.taps * samples.points << kDims)) * segment.pitch, T(0));
  for (int t = 0; t < samples.taps; ++t) {
    for (auto& offsets : corners.tap[t].offset) {
      for (int p = 0; p < samples.points; ++p) {
        if (offsets[p] == 0) continue;
        const int64_t pixel = offsets[p] / segment.pitch - 1 + patch.pixels.first;
        read_region<T>(input, {image, {segment.channel, segment.width}, {pixel, 1}},
                       {patch.data + used, segment.pitch});
        offsets[p] = used, used += segment.pitch;
      }
    }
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

template <int kDims, class T>
void sweep_samples(const DeformLayer& layer, const Blocking& blocking, const Slab& slab,
                   const Segment& segment, const Tile& tile, const Sweep<T>& sweep,
                   Samples samples) {
  Corners<T, kDims> corners;
  const auto find = blocking.wide ? locate<double, T, kDims> : locate<T, T, kDims>;
  find(layer, segment, tile, sweep.input.pixels.first, samples, corners);
  weigh(layer, segment, tile, samples, corners);

  const auto finish = [&](int t, Vec<T>(&dots)[1 << kDims]) __attribute__((noinline)) {
    store_offset_gradients<T, kDims>(corners.tap[t], dots, sweep.grad, samples.tap + t,
                                     tile.points.first + samples.point, samples.points,
                                     layer.points());
  };
  const auto gradient = [&] { return columns_of(sweep.grad_columns, slab, segment, samples); };
  with_width<T>(segment.pitch, [&](auto width) {
    if (sweep.grad_input.data) {
      scatter<width>(corners, samples, segment, gradient(), sweep.grad_input.of(segment));
    }
    if (!sweep.input.data) return;
    if (blocking.sparse) {
      fetch_corners(layer.input, tile.image, segment, samples, sweep.input, corners);
    }
    const T* plane = blocking.sparse ? sweep.input.data : sweep.input.of(segment);
    if (sweep.columns) {
      interpolate<width>(corners, samples, segment, plane,
                         columns_of(sweep.columns, slab, segment, samples));
    }
    if (sweep.grad.offset || sweep.grad.mask) {
      correlate<width>(corners, samples, segment, plane, gradient(), finish);
    }
  });
}

}  // namespace

Tile::Tile(const DeformLayer& layer, int64_t image, Span points) : image(image), points(points) {
  const int64_t row = points.first / layer.size[0];
  int64_t at[3] = {points.first % layer.size[0], row % layer.size[1], row / layer.size[1]};
  for (int p = 0; p < round_up(points.count, kLanes<float>); ++p) {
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
  const auto sweep_some = layer.dims == 2 ? sweep_samples<2, T> : sweep_samples<3, T>;
  const int64_t taps = layer.taps();
  for (int point = 0; point < tile.points.count; point += kLanes<T>) {
    const int points = std::min<int>(kLanes<T>, tile.points.count - point);
    for (int64_t tap = 0; tap < taps; tap += kTapBatch) {
      const int batch = std::min<int64_t>(kTapBatch, taps - tap);
      sweep_some(layer, blocking, slab, segment, tile, sweep, {point, points, tap, batch});
    }
  }
}

template int64_t patch_size<float>(const DeformLayer&, const Blocking&);
template int64_t patch_size<double>(const DeformLayer&, const Blocking&);
template void sweep_segment(const DeformLayer&, const Blocking&, const Slab&, const Segment&,
                            const Tile&, const Sweep<float>&);
template void sweep_segment(const DeformLayer&, const Blocking&, const Slab&, const Segment&,
                            const Tile&, const Sweep<double>&);

}  // namespace pyops::cpu::deform
