#include "ops/prefilter.hpp"

#include <cmath>

#include "ops/checks.hpp"

namespace pyops {
namespace {

// SciPy pads by this many pixels, and matching its values takes the same.
constexpr int kMargin = 12;

// The roots within the unit circle of each order's sampled B-spline, from order 2 on. 0 is no pole.
constexpr double kPoles[][2] = {{-0.17157287525380990, 0},
                                {-0.26794919243112271, 0},
                                {-0.36134122590022018, -0.013725429297339121},
                                {-0.43057534709997379, -0.043096288203264654}};

SplineStages stages_of(int order, DType real) {
  const double rounding = real == DType::f64 ? 0x1p-53 : 0x1p-24;
  SplineStages stages;
  for (double z : kPoles[order - 2]) {
    for (int step = 1; std::fabs(z) > rounding; step *= 2, z *= z) {
      // 1 + z S + z^2 S^2 leaves z^3, where 1 + z S leaves z^2.
      const bool ends = z * z > rounding && std::fabs(z * z * z) <= rounding;
      const double second = ends ? z * z : 0, gain = (1 + z + second) * (1 + z + second);
      const SplineStage stage{step, z * (1 + second) / gain, second / gain};
      stages.at[stages.count++] = stage, stages.reach += stage.reach();
      if (ends) break;
    }
  }
  return stages;
}

// A request for a dense source, with no arrays or stages yet.
SplineFilter along(const Tensor& source, Order order, int axis, const SplineLine& line) {
  int64_t inner = 1;
  const Dims axes = memory_order(source.rank(), order);
  for (int i = source.rank() - 1; axes[i] != axis; --i) inner *= source.shape[axes[i]];
  return {.outer = source.shape.product() / (line.sources() * inner), .inner = inner, .line = line};
}

Tensor channels_of(Tensor image, int64_t first, int64_t count) {
  image.data += first * image.strides[1] * size_of(image.dtype);
  image.shape[1] = count;
  return image;
}

}  // namespace

void expect_spline_order(int64_t order) {
  require(order >= 2 && order <= 5, "order must be from 2 to 5, got ", order,
          order == 0 || order == 1 ? "; lower orders are the modes 'nearest' and 'linear'" : "");
}

void expect_filterable(const Tensor& tensor) {
  if (is_interpolable(tensor.dtype)) return;
  fail(PYOPS_ERROR_TYPE, tensor.name, " must be floating or an 8- or 16-bit integer, got ",
       tensor.dtype);
}

Prefilter::Prefilter(int64_t order, Extension extension)
    : order_(static_cast<int>(order)), extension_(extension) {
  expect_spline_order(order);
}

int Prefilter::margin() const { return order_ && extension_ >= Extension::edge ? kMargin : 0; }

std::vector<SplineWindow> Prefilter::whole_windows(const Tensor& image) const {
  std::vector<SplineWindow> windows;
  for (int axis = 2; axis < image.rank(); ++axis) {
    windows.push_back({axis, -margin(), image.shape[axis] + 2 * margin()});
  }
  return windows;
}

Tensor Prefilter::allocate(Call& call, const Tensor& input, DType dtype) const {
  Dims shape = input.shape;
  for (const SplineWindow& window : whole_windows(input)) shape[window.axis] = window.count;
  return call.allocate("the coefficients", dtype, shape, input.order());
}

Tensor Prefilter::coefficients(Call& call, const Tensor& input, DType dtype,
                               std::span<const double> fills) const {
  const Tensor result = allocate(call, input, dtype);
  const std::vector<SplineWindow> windows = whole_windows(input);
  if (fills.size() <= 1 || extension_ != Extension::fill) {
    filter(call, input, result, dtype, windows, fills.empty() ? 0 : fills[0]);
    return result;
  }
  for (int64_t first = 0, end; first < std::ssize(fills); first = end) {
    for (end = first + 1; end < std::ssize(fills) && fills[end] == fills[first];) ++end;
    const Tensor some = channels_of(input, first, end - first), part = allocate(call, some, dtype);
    filter(call, some, part, dtype, windows, fills[first]);
    call.assign(part, channels_of(result, first, end - first));
  }
  return result;
}

void Prefilter::carry_back(Call& call, const Tensor& grad_coefficients,
                           const Tensor& grad_input) const {
  carry_back(call, grad_coefficients, grad_input, sum_dtype(grad_coefficients.dtype),
             whole_windows(grad_input));
}

std::vector<Prefilter::Step> Prefilter::plan(const Dims& shape,
                                             std::span<const SplineWindow> windows) const {
  std::vector<Step> steps;
  const int pad = margin();
  for (const auto [axis, first, count] : windows) {
    const int64_t length = shape[axis];
    if (pad == 0) {
      steps.push_back({axis, {length, first, count, extension_}, order_ > 0});
      continue;
    }
    // The part of the window that is within the margin, or the position nearest to it.
    const int64_t low = std::clamp<int64_t>(first, -pad, length + pad - 1);
    const int64_t within = std::clamp<int64_t>(first + count - 1, low, length + pad - 1) - low + 1;
    steps.push_back({axis, {length, low, within, extension_, pad}, true});
    if (low != first || within != count) {
      steps.push_back({axis, {within, first - low, count, extension_}, false});
    }
  }
  return steps;
}

void Prefilter::filter(Call& call, const Tensor& input, const Tensor& coefficients, DType real,
                       std::span<const SplineWindow> windows, double fill) const {
  run(call, input, coefficients, real, plan(input.shape, windows), fill);
}

void Prefilter::carry_back(Call& call, const Tensor& grad_coefficients, const Tensor& grad_input,
                           DType real, std::span<const SplineWindow> windows) const {
  std::vector<Step> steps;
  for (Step step : plan(grad_input.shape, windows)) {
    SplineLine& line = step.line;
    line.adjoint = true;
    if (line.extension == Extension::edge && line.margin > 0) {
      // The margin's gradient is summed into the edge after the filter.
      const int64_t padded = line.length + 2 * line.margin;
      steps.push_back({step.axis, {line.length, -line.margin, padded, line.extension, 0, true}});
      line = {padded, line.first + line.margin, line.count, Extension::reflect, 0, true};
    }
    steps.push_back(step);
  }
  std::ranges::reverse(steps);
  run(call, grad_coefficients, grad_input, real, steps, 0);
}

void Prefilter::run(Call& call, Tensor source, const Tensor& result, DType real,
                    std::span<const Step> steps, double fill) const {
  if (result.empty()) return;
  const Order order = source.order();
  if (!call.is_resident(source) || !source.is_dense(order)) {
    source = call.copy(source, source.dtype, order);
  }
  const Tensor target = call.result(result, result.dtype, order);
  if (steps.empty()) {
    const int64_t count = source.shape.product();
    return call.run_part(SplineFilter{.source = {source.data, source.dtype},
                                      .target = {target.data, target.dtype},
                                      .outer = 1,
                                      .inner = 1,
                                      .line = {count, 0, count},
                                      .real = real});
  }

  // Steps write to two buffers in turn. The target is one of them, if it is large enough.
  const auto side_of = [&](const Step& step) { return (&steps.back() - &step) % 2; };
  int64_t needs[2] = {};
  for (Dims shape = source.shape; const Step& step : steps.first(steps.size() - 1)) {
    shape[step.axis] = step.line.targets();
    const int64_t bytes = Tensor::dense("the coefficients", real, shape).bytes();
    needs[side_of(step)] = std::max(needs[side_of(step)], bytes);
  }
  const auto buffer = [&](int64_t bytes) {
    return call.allocate("the coefficients", real, {bytes / size_of(real)}, {}).data;
  };
  const bool lends = target.dtype == real && target.bytes() >= needs[0];
  char* const buffers[] = {lends ? target.data : buffer(needs[0]), buffer(needs[1])};

  for (const Step& step : steps) {
    SplineFilter request = along(source, order, step.axis, step.line);
    request.source = {source.data, source.dtype};
    if (&step == &steps.back()) {
      source = target;
    } else {
      source.data = buffers[side_of(step)], source.dtype = real;
      source.shape[step.axis] = step.line.targets();
    }
    request.target = {source.data, source.dtype};
    if (step.filters) request.stages = stages_of(order_, real);
    request.real = real, request.fill = fill;
    call.run_part(request);
  }
}

}  // namespace pyops
