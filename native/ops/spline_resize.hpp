// Resizing with B-splines, for resize and zoom.
//
// The prefilter writes the coefficients at just the positions that the taps read, past the image's
// ends too. So the resize's tables know no boundary rule, and stay banded under all of them.
#pragma once

#include "ops/prefilter.hpp"
#include "ops/resize.hpp"

namespace pyops {

// A batch of signals as images one pixel high, which is how everything here takes it.
inline Tensor as_image(const Tensor& batch) {
  return batch.rank() == 3 ? batch.with_axis(2) : batch;
}

// A resize of any filter between tensors of one dtype. Each ends with call.deliver().
void run_resize(Call& call, const ResizeAxis (&axis)[3], const Tensor& input, const Tensor& output);
void run_resize_backward(Call& call, const ResizeAxis (&axis)[3], const Tensor& grad_output,
                         const Tensor& grad_input);

class SplineResize {
 public:
  // Of the axes, from x on, only the lengths and positions count. `order` is from 0 to 5.
  SplineResize(std::span<const ResizeAxis> axes, int order, bool prefilter, Extension extension);

  // Either tensor may have any type that the prefilter takes. `real` is that of the arithmetic.
  // Order 0 also copies any other type, if the output has it too and nothing lies past the edges.
  void forward(Call& call, const Tensor& input, const Tensor& output, DType real,
               double fill = 0) const;
  // For the orders from 2.
  void backward(Call& call, const Tensor& grad_output, const Tensor& grad_input) const;

 private:
  // The windows of the coefficients, and the resize that starts from those.
  struct Parts {
    std::vector<SplineWindow> windows;
    Dims shape;
    ResizeAxis axis[3];
  };

  SplineWindow taps_of(int a, int rank) const;
  bool needs_window(int a) const;
  Parts parts(const Tensor& input) const;

  ResizeAxis axis_[3];
  Prefilter prefilter_;
  int order_;
  Extension extension_;
};

}  // namespace pyops
