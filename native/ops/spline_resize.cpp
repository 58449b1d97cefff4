#include "ops/spline_resize.hpp"

#include <cmath>

namespace pyops {

SplineResize::SplineResize(std::span<const ResizeAxis> axes, int order, bool prefilter,
                           Extension extension)
    : prefilter_(order > 1 && prefilter ? Prefilter(order, extension) : Prefilter(extension)),
      order_(order),
      extension_(extension) {
  for (int a = 0; a < std::ssize(axes); ++a) {
    ResizeAxis& own = axis_[a] = axes[a];
    if (order > 0 || own.step == 1) own.start += own.lead * own.step, own.lead = 0;
    if (order == 0 && own.step == 1) own.start = std::floor(own.start + 0.5);
    const bool constant = own.input == 1 && own.output == 1 && extension != Extension::fill;
    if (constant || (own.copies() && (order < 2 || prefilter))) {
      own = {own.input, own.output};
    } else {
      own.filter = order == 0 ? Filter::rounded : Filter::spline, own.order = order;
    }
  }
}

// All that the taps of an axis read.
SplineWindow SplineResize::taps_of(int a, int rank) const {
  const ResizeAxis& axis = axis_[a];
  const auto position = [&](int64_t o) { return (o + axis.lead) * axis.step + axis.start; };
  const double low = position(0), high = position(axis.output - 1), reach = (order_ + 1) / 2.0;
  const double first = order_ ? std::floor(low - reach) + 1 : std::floor(low + 0.5);
  const double last = order_ ? std::ceil(high + reach) - 1 : std::floor(high + 0.5);
  return {rank - 1 - a, int64_t(first), int64_t(std::max(first, last) - first) + 1};
}

bool SplineResize::needs_window(int a) const {
  if (axis_[a].filter == Filter::linear) return false;  // It is only copied.
  if (order_ > 1) return true;
  const SplineWindow taps = taps_of(a, 3);
  const bool inside = taps.first >= 0 && taps.first + taps.count <= axis_[a].input;
  if (inside || extension_ != Extension::edge) return !inside;
  // A table repeats the edge itself, but its size assumes that the outputs span no more than the
  // input.
  return order_ == 1 && (axis_[a].output - 1) * axis_[a].step > axis_[a].input;
}

// The outermost axis goes first and always has a window, so that a slab of the result costs only
// its share of the input.
SplineResize::Parts SplineResize::parts(const Tensor& input) const {
  Parts parts{{}, input.shape, {axis_[0], axis_[1], axis_[2]}};
  for (int a = 2; a >= 0; --a) {
    ResizeAxis& axis = parts.axis[a];
    if (axis.filter == Filter::linear) continue;
    if (!needs_window(a) && !parts.windows.empty()) continue;
    const SplineWindow window = parts.windows.emplace_back(taps_of(a, input.rank()));
    axis.input = parts.shape[window.axis] = window.count;
    axis.start -= window.first;
  }
  return parts;
}

void SplineResize::forward(Call& call, const Tensor& input, const Tensor& output, DType real,
                           double fill) const {
  if (output.empty()) return;
  const bool extends = needs_window(0) || needs_window(1) || needs_window(2);
  const bool copies = std::ranges::all_of(axis_, &ResizeAxis::copies);
  if (!extends && input.dtype == output.dtype && (order_ == 0 || copies || input.dtype == real)) {
    return run_resize(call, axis_, input, output);
  }
  const Parts parts = this->parts(input);
  if (std::ranges::all_of(parts.axis, &ResizeAxis::copies)) {
    prefilter_.filter(call, input, output, real, parts.windows, fill);
    return call.deliver();
  }
  const Tensor coefficients = call.allocate("the coefficients", real, parts.shape, input.order());
  prefilter_.filter(call, input, coefficients, real, parts.windows, fill);
  if (output.dtype == real) return run_resize(call, parts.axis, coefficients, output);
  const Tensor values = call.allocate("the result", real, output.shape, input.order());
  run_resize(call, parts.axis, coefficients, values);
  prefilter_.filter(call, values, output, real, {});
  call.deliver();
}

void SplineResize::backward(Call& call, const Tensor& grad_output, const Tensor& grad_input) const {
  if (grad_input.empty()) return;
  const Parts parts = this->parts(grad_input);
  const DType real = sum_dtype(grad_output.dtype);
  const Order order = grad_output.order();
  const Tensor grad_coefficients = call.allocate("the coefficients", real, parts.shape, order);
  run_resize_backward(call, parts.axis,
                      grad_output.dtype == real ? grad_output : call.copy(grad_output, real, order),
                      grad_coefficients);
  prefilter_.carry_back(call, grad_coefficients, grad_input, real, parts.windows);
  call.deliver();
}

}  // namespace pyops
