// warp, as backends receive it. transform.hpp says how its matrices give positions.
#pragma once

#include "ops/image_sampler.hpp"

namespace pyops {

// What the two passes share.
struct Warper : ImageSampler {
  // (matrices, rows(), dims + 1), in f32 or f64. Either the batch shares one, or each has its own.
  Array matrix;
  int64_t matrices;
  bool projective, normalized;

  PYOPS_INLINE int rows() const { return dims + projective; }
  PYOPS_INLINE int entries() const { return rows() * (dims + 1); }

  // A position reaches the sampler as a whole pixel and a displacement from it.
  template <class Real>
  PYOPS_INLINE Axis<Real> axis(int a) const {
    return axis_in<Real>(Coords::displacement, a);
  }
};

inline constexpr int kMostFrameChannels = 4;

struct Warp : Warper {
  // Channels-last if the input is and there are several points. Its images may lie apart.
  Image output;
  // `fill` and `nan` as exact elements of the input's type, in the low bytes, for `nearest`.
  uint64_t fill_bits, nan_bits;
  // Whether the images are frames as a decoder leaves them: 2-D and uint8, with several packed
  // pixels of 3 or 4 channels, in rows that follow one another. They are interpolated, and
  // `coordinate` is f32. Byte c of `fill_bits` and of `nan_bits` then serves channel c, and `fill`
  // and `nan` mean nothing.
  bool frames;
};

// At least one gradient is wanted. Under `nearest`, that is grad_input alone.
struct WarpBackward : Warper {
  Image grad_output;  // flat, in either layout, with the input's dtype
  // Channels-last if the input is. Its `batch` is 1 if the image is shared, and it then receives
  // the sum over the call's batch.
  Image grad_input;
  Array grad_matrix;  // with the shape and the dtype of `matrix`
  bool deterministic;
};

}  // namespace pyops
