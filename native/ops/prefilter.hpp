// An image's spline coefficients, and the way back through them, for every pass that samples
// splines.
#pragma once

#include <span>
#include <vector>

#include "ops/spline_filter.hpp"
#include "runtime/call.hpp"

namespace pyops {

inline constexpr int kDefaultSplineOrder = 3;

void expect_spline_order(int64_t order);
// Fails unless the prefilter can read the tensor.
void expect_filterable(const Tensor& tensor);

// The positions at which an axis of the coefficients is wanted. Pixel 0 is at position 0.
struct SplineWindow {
  int axis;
  int64_t first, count;
};

class Prefilter {
 public:
  // Of order 2 to 5.
  Prefilter(int64_t order, Extension extension);
  // For an image that holds its coefficients already, and is only extended and converted.
  explicit Prefilter(Extension extension) : extension_(extension) {}

  // Under `edge` and `fill`, the image is padded by so many pixels before it is filtered.
  int margin() const;

  // ---- Whole images (N, C, ...). On every spatial axis, pixel i is coefficient i + margin(). ----

  // A dense temporary in the input's order, of f32 or f64. `fills` has no value, which means 0, or
  // one, or one for each channel.
  Tensor coefficients(Call& call, const Tensor& input, DType dtype,
                      std::span<const double> fills = {}) const;
  // The same, uninitialised: room for their gradient.
  Tensor allocate(Call& call, const Tensor& input, DType dtype) const;
  // The adjoint. Like the two below, it leaves call.deliver() to the pass.
  void carry_back(Call& call, const Tensor& grad_coefficients, const Tensor& grad_input) const;

  // ---- Windows on any axes, which are taken in turn. `real` is the type of the arithmetic. ----

  // Past the margin, `edge` repeats the last coefficient, and `fill` gives the fill. With no window
  // at all, this converts.
  void filter(Call& call, const Tensor& input, const Tensor& coefficients, DType real,
              std::span<const SplineWindow> windows, double fill = 0) const;
  void carry_back(Call& call, const Tensor& grad_coefficients, const Tensor& grad_input, DType real,
                  std::span<const SplineWindow> windows) const;

 private:
  struct Step {
    int axis;
    SplineLine line;
    bool filters;
  };

  std::vector<SplineWindow> whole_windows(const Tensor& image) const;
  std::vector<Step> plan(const Dims& shape, std::span<const SplineWindow> windows) const;
  void run(Call& call, Tensor source, const Tensor& result, DType real, std::span<const Step> steps,
           double fill) const;

  int order_ = 0;
  Extension extension_;
};

}  // namespace pyops
