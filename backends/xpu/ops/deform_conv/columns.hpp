// The cores' part of deformable convolution: between images and their column buffer.
#pragma once

#include "ops/deform_conv.hpp"
#include "xpu/ops/sampler.hpp"

namespace pyops::xpu {

// Some consecutive images of the batch, and their columns as (images, points, channels, taps).
struct Chunk {
  int64_t first, images;
  Global<float> columns;
};

// Fills the columns with the masked samples.
void sample_columns(Launch& launch, const DeformLayer& layer, const Chunk& chunk);

// These two read the gradient of the columns.
void offset_and_mask_gradients(Launch& launch, const DeformConvBackward& request,
                               const Chunk& chunk);
void input_gradient(Launch& launch, const DeformLayer& layer, const Chunk& chunk,
                    const ScatterTarget& grad);

}  // namespace pyops::xpu
