// The data movement with which native/ brings tensors into the form that an operator asks for.
#pragma once

#include <cstddef>

#include "runtime/image.hpp"

namespace pyops {

// A loop nest, innermost first, with axes merged where they can be. Strides count elements.
struct Loops {
  int rank = 0;  // at least 1
  int64_t size[PYOPS_MAX_RANK], source_stride[PYOPS_MAX_RANK], destination_stride[PYOPS_MAX_RANK];

  PYOPS_INLINE int64_t count() const {
    int64_t product = 1;
    for (int a = 0; a < rank; ++a) product *= size[a];
    return product;
  }
};

// Loops follow the destination's memory order. A change between channels-first and channels-last
// thus shows as destination_stride[0] == 1 with source_stride[1] == 1.
//
// If the dtypes differ, both are among floating, complex, int32 and int64, and the value keeps its
// kind or moves up the order integer, real, complex.
struct Copy {
  Array source, destination;
  Loops loops;
};

// Each destination element is the sum of the source over `summed`, in an order that is always the
// same. Both have one dtype: float32, float64, complex, int32 or int64, which wrap.
struct Sum : Copy {
  Loops summed;
};

// Sets bytes to zero.
struct Clear {
  void* memory;
  std::size_t bytes;
};

}  // namespace pyops
