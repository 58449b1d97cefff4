// What the passes of grid_sample and warp share: the options by which they read an image.
//
// Kernels see a spline only as its coefficients, so the prefilter and its adjoint run from here.
// They know one fill value. Channels with different ones are sampled in runs, a request each.
#pragma once

#include <functional>
#include <vector>

#include "ops/image_sampler.hpp"
#include "ops/prefilter.hpp"
#include "runtime/call.hpp"
#include "runtime/options.hpp"

namespace pyops {

// The words of the options whose defaults, which come first, differ from one operator to the next.
struct SamplingWords {
  std::span<const pyops_choice> paddings, coords, ties;
};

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

  // Either of these fills in `options`. The second has the modes of scipy.ndimage for paddings,
  // and takes coordinates in pixels.
  void read(NamedOptions& named, const SamplingWords& words, Options& options);
  void read_as_scipy(NamedOptions& named, Options& options);

  // `input` is (N, C, ...). The options `coords` and `deterministic` are left to the pass.
  void check(const Options& options, const Tensor& input);

  std::span<const FillRun> runs() const { return runs_; }

  // The dtype in which kernels take an input of `dtype`. A spline's coefficients are never narrow.
  DType kernel_dtype(DType dtype) const {
    return prefilter_ && dtype != DType::f64 ? DType::f32 : dtype;
  }

  // The same in a backward pass.
  DType gradient_dtype(const Call& call, DType dtype, const Tensor& grad_input) const;

  // What kernels read for `input`: its pixels, or its spline's coefficients. `dtype` is theirs, and
  // `output` describes the samples.
  Image source(Call& call, const Tensor& input, DType dtype, const Tensor& output) const;

  // The gradient of source(), for kernels to overwrite. It is absent if grad_input is, and
  // carry_back() must follow them.
  Tensor source_gradient(Call& call, const Tensor& input, const Tensor& grad_input,
                         DType dtype) const;
  void carry_back(Call& call, const Tensor& gradient, const Tensor& grad_input) const;
  // source(), for a backward pass. Unless the kernels find `slopes` they read only its shape, so
  // its gradient stands in for coefficients.
  Image backward_source(Call& call, const Tensor& input, DType dtype, const Tensor& output,
                        const Tensor& gradient, bool slopes) const {
    return prefilter_ && !slopes ? gradient.image() : source(call, input, dtype, output);
  }

  // `points` is the coordinates' dtype. `longest` bounds the origins that the pass adds to them.
  ImageSampler sampler(const Image& source, const Tensor& output, DType points,
                       int64_t longest) const;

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

  void read_fill(NamedOptions& named, Options& options);
  void read_spline(NamedOptions& named, Options& options);
  void check_spline();

  Options options_;
  bool as_scipy_ = false;
  std::optional<int64_t> named_order_;
  int dims_;
  int order_ = 0;  // as in Axis
  Padding padding_;
  std::optional<Prefilter> prefilter_;
  std::optional<std::vector<NamedOptions::Number>> listed_;
  std::vector<FillRun> runs_;
};

// A pass whose options are those of scipy.ndimage.
template <class Base>
struct AsScipy : Base {
  AsScipy() { this->as_scipy = true; }
};

}  // namespace pyops
