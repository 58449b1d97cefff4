// The side of sampling that is vectorised over points: from offsets to corners and their weights,
// and from the corners' gradients back to those of the offsets.
#pragma once

#include "cpu/ops/deform_conv/sampler.hpp"

namespace pyops::cpu::deform {

// The taps that are located at once. All of a 3x3 kernel, and a table that stays in the L1 cache.
inline constexpr int kTapBatch = 9;

// The offsets and the mask of a tile at those taps, or their gradients. The caller's rows are often
// a power of two apart, and would evict each other if they were walked side by side.
template <class T, class Real, int kDims>
struct alignas(kCacheLine) Staged {
  Real offset[kTapBatch][kDims][kTilePoints];  // in the caller's order of axes
  T mask[kTapBatch][kTilePoints];

  void read(const Rows& offsets, const Rows& masks) {
    if (offsets.array) read_rows<Real>(offsets, {&offset[0][0][0], kTilePoints});
    if (masks.array) read_rows<T>(masks, {&mask[0][0], kTilePoints});
  }
  void write(const Rows& offsets, const Rows& masks) const {
    if (offsets.array) write_rows<Real>(offsets, {&offset[0][0][0], kTilePoints});
    if (masks.array) write_rows<T>(masks, {&mask[0][0], kTilePoints});
  }
};

// Up to a vector of a tile's points, at up to kTapBatch taps. Bit a of a corner's number says on
// which side of axis a it lies. Real is the type of the positions.
template <class T, class Real, int kDims>
struct Samples {
  using Lane = T;
  using Offset = std::make_unsigned_t<isa::Signed<sizeof(Real)>>;
  static constexpr int kCorners = 1 << kDims;

  struct alignas(kCacheLine) Tap {
    Offset offset[kCorners][kLanes<T>];  // in a plane: 0, the spare pixel, for a corner outside
    T weight[kCorners][kLanes<T>];       // times the mask
    // Each axis' weights. The left one is never 0, and the right one is NaN at an undefined point.
    T left[kDims][kLanes<T>], right[kDims][kLanes<T>];
  } at[kTapBatch];

  Staged<T, Real, kDims> given;
  Staged<T, T, kDims> gradients;
  int point, points;  // within the tile
  int64_t tap;
  int taps;
  bool has_zeros;  // some sample lies on a whole position of some axis

  // Fills in the offsets and the axes' weights, for a plane that starts at `first_pixel`.
  [[gnu::noinline]] void locate(const DeformLayer& layer, const Segment& segment, const Tile& tile,
                                int64_t first_pixel) {
    using V = Vec<Real>;
    Axis<Real> axes[kDims];
    Vec<Offset> strides[kDims];  // Unsigned, as the offsets of corners outside may wrap around.
    int64_t first_tap[kDims], rest = tap, stride = segment.pitch;
    unroll<kDims>([&](int a) {
      axes[a] = make_axis<Real>(layer.input.size[a]);
      strides[a] = Offset(stride), stride *= layer.input.size[a];
      first_tap[a] = rest % layer.window[a].kernel, rest /= layer.window[a].kernel;
    });
    const Vec<Offset> start = Offset((1 - first_pixel) * segment.pitch);

    for (int lane = 0; lane < kLanes<T>; lane += V::kSize) {
      V origins[kDims];
      int64_t position[kDims];
      unroll<kDims>([&](int a) {
        origins[a] = V::load(tile.origin[a] + point + lane), position[a] = first_tap[a];
      });
      for (int t = 0; t < taps; ++t) {
        Point<kDims, Mode::linear, V> sample;
        unroll<kDims>([&](int a) __attribute__((always_inline)) {
          sample.axis[a].locate(axes[a], V::load(given.offset[t][kDims - 1 - a] + point + lane),
                                origins[a] + V(Real(position[a] * layer.window[a].dilation)));
        });
        record(sample, start, strides, at[t], lane);
        for (int a = 0; a < kDims && ++position[a] == layer.window[a].kernel; ++a) position[a] = 0;
      }
    }
  }

  // Fills in the corners' weights.
  void weigh() {
    using V = Vec<T>;
    auto zeros = V::first(0);
    for (int t = 0; t < taps; ++t) {
      V weights[kCorners];
      weights[0] = V::load(given.mask[t] + point);
      unroll<kDims>([&]<class A>(A a) {
        const V left = V::load(at[t].left[a]), right = V::load(at[t].right[a]);
        zeros = zeros | (right == T(0));
        unroll<1 << A{}>([&](int k) {
          weights[k + (1 << a)] = weights[k] * right;
          weights[k] *= left;
        });
      });
      unroll<kCorners>([&](int k) { weights[k].store(at[t].weight[k]); });
    }
    has_zeros = any(zeros & V::first(points));
  }

  // Sends the corners that interpolation gives no weight to the spare pixel, as if they were
  // outside. Slopes need them, so the products with the columns' gradient must have been taken.
  [[gnu::noinline]] void drop_zeros() {
    using V = Vec<Real>;
    for (int t = 0; t < taps; ++t) {
      for (int lane = 0; lane < kLanes<T>; lane += V::kSize) {
        unroll<kCorners>([&](int k) {
          auto offsets = Vec<Offset>::load(at[t].offset[k] + lane);
          unroll<kDims>([&](int a) {
            if (k >> a & 1) offsets = select(V::load(at[t].right[a] + lane) == 0, 0, offsets);
          });
          offsets.store(at[t].offset[k] + lane);
        });
      }
    }
  }

  // `dots` has, for each corner at tap t, its pixel times the columns' gradient, summed over the
  // channels. Interpolating them gives the mask's gradient, and their slopes give the offsets'.
  PYOPS_INLINE void store_gradients(int t, Vec<T> (&dots)[kCorners], bool add) {
    using V = Vec<T>;
    V slopes[kDims][kCorners / 2];
    // Each step removes the highest axis that is left.
    unroll<kDims>([&]<class Step>(Step) {
      constexpr int kAxis = kDims - 1 - Step{}, kHalf = 1 << kAxis;
      const V left = V::load(at[t].left[kAxis]), right = V::load(at[t].right[kAxis]);
      const auto blend = [&](V near, V far) {
        return fma(select(right != T(0), far, T(0)), right, near * left);
      };
      unroll<kHalf>([&](int k) {
        for (int a = kAxis + 1; a < kDims; ++a) {
          slopes[a][k] = blend(slopes[a][k], slopes[a][k + kHalf]);
        }
        slopes[kAxis][k] = dots[k + kHalf] - dots[k];
        dots[k] = blend(dots[k], dots[k + kHalf]);
      });
    });
    const auto store = [&](T* row, V values) {
      (add ? V::load(row + point) + values : values).store(row + point);
    };
    store(gradients.mask[t], dots[0]);
    unroll<kDims>([&](int a) {
      store(gradients.offset[t][kDims - 1 - a], slopes[a][0] * V::load(given.mask[t] + point));
    });
  }

 private:
  static PYOPS_INLINE void record(const Point<kDims, Mode::linear, Vec<Real>>& sample,
                                  Vec<Offset> start, const Vec<Offset> (&strides)[kDims], Tap& tap,
                                  int lane) {
    Vec<Offset> offsets[kCorners];
    typename Vec<Real>::Mask inside[kCorners];
    offsets[0] = start;
    unroll<kDims>([&](int a) {
      offsets[0] += reinterpret<Offset>(sample.axis[a].index[0]) * strides[a];
      sample.axis[a].weight[0].store(tap.left[a] + lane);
      select(sample.undefined(), Vec<Real>(Real(NAN)), sample.axis[a].weight[1])
          .store(tap.right[a] + lane);
    });
    unroll<kDims>([&]<class A>(A a) {
      const auto& sides = sample.axis[a].inside;
      unroll<1 << A{}>([&](int k) {
        offsets[k + (1 << a)] = offsets[k] + strides[a];
        inside[k + (1 << a)] = a == 0 ? sides[1] : inside[k] & sides[1];
        inside[k] = a == 0 ? sides[0] : inside[k] & sides[0];
      });
    });
    unroll<kCorners>(
        [&](int k) { select(inside[k], offsets[k], Vec<Offset>(0)).store(tap.offset[k] + lane); });
  }
};

}  // namespace pyops::cpu::deform
