// The side of sampling that is vectorised over points: from offsets to corners and their weights,
// and from the corners' gradients back to those of the offsets.
#pragma once

#include "cpu/deform_conv/sampler.hpp"

namespace pyops::cpu::deform {

// The taps that are located at once. All of a 3x3 kernel, and a table that stays in the L1 cache.
inline constexpr int kTapBatch = 9;

// Up to a vector of a tile's points, at up to kTapBatch taps.
struct Samples {
  int point, points;
  int64_t tap;
  int taps;
};

// Bit a of a corner's number says on which side of axis a it lies.
template <class T, int kDims>
struct Corners {
  static constexpr int kCount = 1 << kDims;

  struct alignas(64) Tap {
    int64_t offset[kCount][kLanes<T>];  // in a plane: 0, the spare pixel, for a corner outside
    T weight[kCount][kLanes<T>];        // times the mask
    T fraction[kDims][kLanes<T>];       // NaN at an undefined point
    T mask[kLanes<T>];
  } tap[kTapBatch];
};

// Offsets may be float64 beside an input of any type.
template <class Action>
PYOPS_INLINE void with_element(const Array& array, int64_t index, const Action& action) {
  if (array.dtype == DType::f32) return action(array.as<float>() + index);
  if (array.dtype == DType::f64) return action(array.as<double>() + index);
  if (array.dtype == DType::f16) return action(array.as<Half>() + index);
  action(array.as<BFloat16>() + index);
}

// There are too many rows of offsets for the hardware to follow, so each access to one asks for the
// same place in the next tile.
PYOPS_INLINE void prefetch_next_tile(const auto* element) {
  __builtin_prefetch(element + kTilePoints, 0, 2);
}

template <class T>
PYOPS_INLINE Vec<T> load_points(const Array& array, int64_t index, int count) {
  Vec<T> values;
  with_element(array, index, [&](const auto* source) __attribute__((always_inline)) {
    prefetch_next_tile(source);
    values = count == kLanes<T> ? Vec<T>::load(source) : Vec<T>::load(source, count);
  });
  return values;
}

template <class T>
PYOPS_INLINE void store_points(const Array& array, int64_t index, int count, Vec<T> values,
                               bool add) {
  if (add) values += load_points<T>(array, index, count);
  with_element(array, index, [&](auto* destination) __attribute__((always_inline)) {
    prefetch_next_tile(destination);
    count == kLanes<T> ? values.store(destination) : values.store(destination, count);
  });
}

// Fills in the offsets and the fractions, for a plane that starts at `first_pixel`.
template <class Real, class T, int kDims>
[[gnu::noinline]] void locate(const DeformLayer& layer, const Segment& segment, const Tile& tile,
                              int64_t first_pixel, Samples samples, Corners<T, kDims>& corners) {
  using V = Vec<Real>;
  // The offsets of corners outside may wrap around.
  using Unsigned = std::make_unsigned_t<typename V::Index::Lane>;
  using Offset = Vec<Unsigned>;
  Axis<Real> axes[kDims];
  Offset strides[kDims];
  int64_t position[kDims], rest = samples.tap, stride = segment.pitch;
  for (int a = 0; a < kDims; ++a) {
    axes[a] = make_axis<Real>(layer.input.size[a]);
    strides[a] = Unsigned(stride), stride *= layer.input.size[a];
    position[a] = rest % layer.window[a].kernel, rest /= layer.window[a].kernel;
  }
  const Offset start = Unsigned((1 - first_pixel) * segment.pitch);
  const int64_t points = layer.points();
  const int64_t group = tile.image * layer.offset_groups + segment.offset_group;
  int64_t index =
      (group * layer.taps() + samples.tap) * kDims * points + tile.points.first + samples.point;

  for (int t = 0; t < samples.taps; ++t, index += kDims * points) {
    auto& tap = corners.tap[t];
    for (int lane = 0; lane < kLanes<T>; lane += V::kSize) {
      const int count = std::clamp(samples.points - lane, 0, V::kSize);
      Point<kDims, Mode::linear, V> point;
      Offset along[kDims][2];
#pragma GCC unroll 3
      for (int a = 0; a < kDims; ++a) {
        const V offset =
            load_points<Real>(layer.offset, index + (kDims - 1 - a) * points + lane, count);
        const V origin = V::load(tile.origin[a] + samples.point + lane) +
                         V(Real(position[a] * layer.window[a].dilation));
        point.axis[a].locate(axes[a], offset, origin);
        along[a][0] = reinterpret<Unsigned>(point.axis[a].index[0]) * strides[a];
        along[a][1] = along[a][0] + strides[a];
      }
#pragma GCC unroll 3
      for (int a = 0; a < kDims; ++a) {
        select(point.undefined(), V(Real(NAN)), point.axis[a].weight[1])
            .store(tap.fraction[a] + lane);
      }
#pragma GCC unroll 8
      for (int k = 0; k < corners.kCount; ++k) {
        Offset offset = start + along[0][k & 1];
        auto inside = point.axis[0].inside[k & 1];
#pragma GCC unroll 3
        for (int a = 1; a < kDims; ++a) {
          offset += along[a][k >> a & 1];
          inside = inside & point.axis[a].inside[k >> a & 1];
        }
        select(inside, offset, Offset(0)).store(tap.offset[k] + lane);
      }
    }
    for (int a = 0; a < kDims && ++position[a] == layer.window[a].kernel; ++a) position[a] = 0;
  }
}

// Fills in the masks and the weights.
template <class T, int kDims>
[[gnu::noinline]] void weigh(const DeformLayer& layer, const Segment& segment, const Tile& tile,
                             Samples samples, Corners<T, kDims>& corners) {
  using V = Vec<T>;
  const int64_t points = layer.points();
  const int64_t group = tile.image * layer.offset_groups + segment.offset_group;
  int64_t index = (group * layer.taps() + samples.tap) * points + tile.points.first + samples.point;
  for (int t = 0; t < samples.taps; ++t, index += points) {
    auto& tap = corners.tap[t];
    V weights[1 << kDims];
    weights[0] = layer.mask ? load_points<T>(layer.mask, index, samples.points) : V(T(1));
    weights[0].store(tap.mask);
    unroll<kDims>([&]<class A>(A a) {
      const V fraction = V::load(tap.fraction[a]);
      unroll<1 << A{}>([&](int k) {
        weights[k + (1 << a)] = weights[k] * fraction;
        weights[k] *= V(T(1)) - fraction;
      });
    });
    unroll<1 << kDims>([&](int k) { weights[k].store(tap.weight[k]); });
  }
}

// `dots` has, for each corner, its pixel times the columns' gradient, summed over the channels.
// Interpolating them gives the mask's gradient, and their slopes give the offsets'.
template <class T, int kDims>
PYOPS_INLINE void store_offset_gradients(const typename Corners<T, kDims>::Tap& tap,
                                         Vec<T> (&dots)[1 << kDims], const OffsetGradients& grad,
                                         int64_t tap_row, int64_t point, int count,
                                         int64_t points) {
  using V = Vec<T>;
  V slopes[kDims][1 << (kDims - 1)];
  // Each step removes the highest axis that is left.
  unroll<kDims>([&]<class Step>(Step) {
    constexpr int kAxis = kDims - 1 - Step{}, kHalf = 1 << kAxis;
    const V right = V::load(tap.fraction[kAxis]), left = V(T(1)) - right;
    unroll<kHalf>([&](int k) {
      for (int a = kAxis + 1; a < kDims; ++a) {
        slopes[a][k] = fma(slopes[a][k + kHalf], right, slopes[a][k] * left);
      }
      slopes[kAxis][k] = dots[k + kHalf] - dots[k];
      dots[k] = fma(dots[k + kHalf], right, dots[k] * left);
    });
  });
  if (grad.mask) store_points(grad.mask, tap_row * points + point, count, dots[0], grad.add);
  if (!grad.offset) return;
  for (int a = 0; a < kDims; ++a) {
    store_points(grad.offset, (tap_row * kDims + kDims - 1 - a) * points + point, count,
                 slopes[a][0] * V::load(tap.mask), grad.add);
  }
}

}  // namespace pyops::cpu::deform
