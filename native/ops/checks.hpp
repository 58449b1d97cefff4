// Argument checks that several operators share.
#pragma once

#include <span>

#include "ops/window.hpp"
#include "runtime/options.hpp"

namespace pyops {

void expect_dims(int dims);

// Turns options, which are in the order of the shape, into checked windows for x, y and z.
// A null `dilation` means 1.
void read_windows(std::span<Window, 3> windows, int dims, const int64_t* kernel,
                  const int64_t* stride, const int64_t* padding, const int64_t* dilation);

// The type of a sampler's coordinates, as ImageSampler::coordinate describes it. `longest` bounds
// the origins that the operator adds to them.
DType coordinate_dtype(const Image& input, DType coordinates, int64_t longest);

// Kernels take a grid or offsets in the input's dtype or in that of the coordinates.
inline DType storage_dtype(DType given, DType input, DType coordinate) {
  return given == input ? given : coordinate;
}

// Whether kernels can weigh and sum elements of this type.
inline bool is_interpolable(DType dtype) {
  return is_floating(dtype) || (size_of(dtype) <= 2 && dtype != DType::boolean);
}

// The options of pooling's windows, which by default lie side by side.
template <class Options>
void read_pooling(NamedOptions& named, Options& options) {
  const int dims = options.dims = named.dims("kernel_size");
  named.per_axis("kernel_size", dims, options.kernel_size, 0);
  if (!named.optional_per_axis("stride", dims, options.stride)) {
    std::ranges::copy(options.kernel_size, options.stride);
  }
  named.per_axis("padding", dims, options.padding, 0);
}

// For the pooling operators, whose batch axis may be missing.
void expect_planes(const Tensor& tensor, int dims);
void expect_poolable(const Tensor& data);
void expect_indices(const Tensor& indices);
Tensor batched(const Tensor& tensor, int dims);
// A dense result with the leading axes, dtype and order of `like`.
Tensor planes_like(const Tensor& like, const Dims& size);

}  // namespace pyops
