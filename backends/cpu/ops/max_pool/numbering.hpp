// From the numbers of elements to their positions, a vector at a time.
//
// With this, lanes can take consecutive elements whatever the lengths of the rows and the planes.
// Vectors have no integer division, so the numbers are floating, and are multiplied by an inverse.
#pragma once

#include "cpu/primitives/simd.hpp"
#include "runtime/image.hpp"

namespace pyops::cpu {

// Below this, float lanes divide exactly. Double lanes do for every number of elements.
inline constexpr int64_t kFloatNumbers = 1 << 21;

template <class Real>
class Radix {
  using V = Vec<Real>;

 public:
  Radix(int64_t size) : size_(Real(size)), inverse_(1 / Real(size)), half_(inverse_ * V(0.5)) {}

  // Returns the remainder, and leaves the quotient. The half keeps that clear of whole numbers.
  PYOPS_INLINE V take(V& number) const {
    const V whole = number;
    number = floor(fma(whole, inverse_, half_));
    return fma(-number, size_, whole);
  }

 private:
  V size_, inverse_, half_;
};

// The outermost axis on which the input or the output is longer than 1.
inline int outermost_axis(const Image& input, const Image& output) {
  int axis = 2;
  while (axis > 0 && input.size[axis] == 1 && output.size[axis] == 1) --axis;
  return axis;
}

// Counts through pixels of that size, and from one plane on to the next.
template <class Real>
class Numbering {
  using V = Vec<Real>;

 public:
  Numbering(const int64_t (&size)[3], int outermost, bool several_planes)
      : radix_{size[0], size[1], size[2]},
        outermost_(outermost),
        divided_(outermost + several_planes) {}

  // Calls visit(axis, position) from x to the outermost axis, and returns the plane.
  template <class Visit>
  PYOPS_INLINE V split(V number, const Visit& visit) const {
    unroll<3>([&](auto a) __attribute__((always_inline)) {
      if (a <= outermost_)
        visit(a, a < divided_ ? radix_[a].take(number) : std::exchange(number, 0));
    });
    return number;
  }

 private:
  Radix<Real> radix_[3];
  int outermost_, divided_;
};

}  // namespace pyops::cpu
