// What grid_sample and deformable convolution do at one point, for a run of channels.
//
// The taps of each axis are worked out once, into local memory. Each of the point's then moves a
// run of at most kTile channels by DMA, so neither a row, a plane nor a pixel has to fit in the
// core.
#pragma once

#include <optional>

#include "ops/motion.hpp"
#include "xpu/operators.hpp"
#include "xpu/ops/planes.hpp"

namespace pyops::xpu {

// Points whose coordinates are fetched together.
inline constexpr int64_t kPoints = 32;

struct SamplerOptions {
  int dims;
  Mode mode;
  Axis<float> axis[3];
  float fill, nan;
};

// The channels [first, first + count) of one image.
struct Run {
  int64_t image, first, count;
};

// A point's share of its gradients: the sum over channels of upstream * sample, and its slopes.
struct Pullback {
  float value = 0, slope[3] = {};
  float resting_slope[3] = {};  // of a moving point: what `slope` would be at rest
};

// A scatter has no atomics, so a core owns whole channels. Each owner goes through all points, and
// so takes at least this many channels.
inline constexpr int64_t kFewestOwned = 16;

inline int64_t channels_to_own(const Card& card, int64_t planes) {
  return std::clamp(divide_up(planes, card.model.cores()), kFewestOwned, kTile);
}

// `coordinate` is f64 for an image that float32 cannot index.
void expect_float32_reach(DType coordinate);

// An image's gradient, which must be cleared, and beside it what its long sums round away.
class ScatterTarget {
 public:
  ScatterTarget(Card& card, const Image& gradient);

  // The first stage of the first launch that scatters.
  void clear_rests(Launch& launch) const;

 private:
  Buffer<float> memory_;

 public:
  const Planes<float> sums, rests;
};

class Sampler {
 public:
  Sampler(Core& core, const SamplerOptions& options);

  // With a `velocity` for each coordinate, all that follows gives its result's rate of change.
  void locate(const float (&coordinate)[3], const Pixel& origin, const float* velocity = nullptr);
  bool undefined() const { return undefined_; }
  // The only tap under `nearest`, unless it lies outside.
  std::optional<Pixel> nearest() const {
    return count_ ? std::optional(tap_at(0).pixel) : std::nullopt;
  }

  void sample(const Planes<float>& input, const Run& run, Local<float> result);
  void pull_back(const Planes<float>& input, const Run& run, Local<float> upstream, Pullback& sum);
  // Adds upstream * weight to each tap. No other core may be writing these channels.
  void scatter(const ScatterTarget& grad, const Run& run, Local<float> upstream);

 private:
  struct AxisTap {
    int32_t index;
    Factor<float> factor;
  };
  struct Tap : Pullback {  // of an upstream gradient and a pixel of 1
    Pixel pixel;
  };

  template <int kDims, Mode kMode>
  void locate_as(const float (&coordinate)[3], const Pixel& origin, const float* velocity);
  Tap tap_at(int number) const;  // x runs fastest

  Core& core_;
  const SamplerOptions& options_;
  Local<AxisTap> taps_;  // by axis, those inside
  Local<float> pixels_, rests_;
  int counts_[3] = {1, 1, 1}, count_ = 0;
  bool undefined_ = false, moving_ = false;
  Pullback background_;
};

}  // namespace pyops::xpu
