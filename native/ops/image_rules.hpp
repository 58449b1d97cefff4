// What the passes of grid_sample and warp share: the options by which they read an image.
//
// Kernels know one fill value. Channels with different ones are sampled in runs, a request each.
#pragma once

#include <functional>
#include <vector>

#include "ops/image_sampler.hpp"
#include "runtime/call.hpp"
#include "runtime/options.hpp"

namespace pyops {

inline constexpr pyops_choice kSamplingModes[] = {
    {"bilinear", PYOPS_MODE_LINEAR},  {"linear", PYOPS_MODE_LINEAR},
    {"trilinear", PYOPS_MODE_LINEAR}, {"nearest", PYOPS_MODE_NEAREST},
    {"bicubic", PYOPS_MODE_CUBIC},    {"cubic", PYOPS_MODE_CUBIC}};

// Consecutive channels with one fill value, in the forms that requests have.
struct FillRun {
  int64_t first, count;
  double fill, nan;
  uint64_t fill_bits, nan_bits;

  Image of(Image image) const {
    image.data = image.as<char>() + first * image.channel_stride * size_of(image.dtype);
    image.channels = count;
    return image;
  }
};

class ImageRules {
 public:
  using Options = pyops_grid_sample_options;

  template <class AnyOptions>
  void read_fill(NamedOptions& named, AnyOptions& options) {
    const auto [value, remainder] = named.number("fill_value");
    options.fill_value = value, options.fill_remainder = remainder;
    listed_ = named.optional_numbers("fill_values");
  }

  // `input` is (N, C, ...). The options `coords` and `deterministic` are left to the pass.
  void check(const Options& options, const Tensor& input);

  std::span<const FillRun> runs() const { return runs_; }

  // `dtype` is the one in which the kernels take the input, and `output` describes the samples.
  // The caller sets `coordinate`.
  ImageSampler sampler(Call& call, const Tensor& input, DType dtype, const Tensor& output) const;

  // Runs a forward request.
  template <class Request>
  void sample(Call& call, const Request& whole) const {
    in_runs(call, whole.output, [&](const FillRun& run, const Image& output) {
      Request part = whole;
      part.input = run.of(whole.input), part.output = output;
      part.fill = run.fill, part.nan = run.nan;
      part.fill_bits = run.fill_bits, part.nan_bits = run.nan_bits;
      call.run_part(part);
    });
    call.deliver();
  }

  // grad_output, in the form that differentiate() needs for the gradient `by_points`.
  Image upstream(Call& call, const Tensor& grad_output, DType dtype, const Tensor& by_points) const;

  // Runs a backward request through finish(request, gradient), which has it write the gradient of
  // the grid or the matrix to a tensor like `by_points`. Runs are summed in `sum_type`.
  template <class Request, class Finish>
  void differentiate(Call& call, const Request& whole, const Tensor& by_points, DType sum_type,
                     const Finish& finish) const {
    if (runs_.size() == 1 || !by_points) return finish(whole, by_points);
    if (whole.grad_input) finish(whole, Tensor{});
    sum_runs(call, by_points, sum_type, [&](const FillRun& run, const Tensor& share) {
      Request part = whole;
      part.input = run.of(whole.input), part.grad_output = run.of(whole.grad_output);
      part.grad_input = {}, part.fill = run.fill;
      finish(part, share);
    });
  }

 private:
  template <class Result>
  using PerRun = std::function<void(const FillRun&, const Result&)>;

  void in_runs(Call& call, const Image& output, const PerRun<Image>& write) const;
  void sum_runs(Call& call, const Tensor& total, DType dtype, const PerRun<Tensor>& write) const;

  Options options_;
  std::optional<std::vector<NamedOptions::Number>> listed_;
  std::vector<FillRun> runs_;
};

}  // namespace pyops
