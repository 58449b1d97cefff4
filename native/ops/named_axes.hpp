// The option `layout`, which names the axes of a pass's images as the caller has them: "HWC".
//
// A pass keeps its tensors as they were given, and works on their batched() views. Nothing is
// copied. pyops/_core/layout.py is the same for shape rules.
#pragma once

#include "runtime/options.hpp"

namespace pyops {

class NamedAxes {
 public:
  // Without the option, as in the functions of pyops.h, the axes are (N, C, ...).
  void read(NamedOptions& named);

  // The number of an image's spatial axes. Fails unless the layout fits the image, and it has from
  // `fewest` to 3 of them, none empty.
  int check(const Tensor& image, int fewest) const;

  // The view (N, C, ...) of an image that fits. An absent one stays absent.
  Tensor batched(const Tensor& image) const;

  // Describes a dense result, in the caller's axes, whose batched() view has `shape`. It keeps the
  // order in memory of the image `like`, or is C-contiguous if that has none to speak of.
  Tensor dense(const char* name, DType dtype, const Dims& shape, const Tensor& like) const;

  bool has(char axis) const;

  // Ends a message about the number of spatial axes, whose likely cause is a forgotten layout.
  const char* advice() const {
    return names_ ? "" : "; name its axes with a layout such as 'HWC' if they are not (N, C, ...)";
  }

 private:
  bool ends_in_channels() const;

  const char* names_ = nullptr;
};

}  // namespace pyops
