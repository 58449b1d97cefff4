#include "ops/checks.hpp"

#include <climits>
#include <cstdlib>

#include "ops/sampling.hpp"

namespace pyops {
namespace {

void check_range(const char* name, const int64_t* values, int dims, int64_t least) {
  const Dims given(values, dims);
  for (int64_t value : given) {
    require(value >= least && value <= INT32_MAX, name, " must be at least ", least,
            " and below 2^31, got ", given);
  }
}

}  // namespace

void expect_dims(int dims) { require(dims == 2 || dims == 3, "dims must be 2 or 3, got ", dims); }

void read_windows(std::span<Window, 3> windows, int dims, const int64_t* kernel,
                  const int64_t* stride, const int64_t* padding, const int64_t* dilation) {
  check_range("kernel_size", kernel, dims, 1);
  check_range("stride", stride, dims, 1);
  check_range("padding", padding, dims, 0);
  if (dilation) check_range("dilation", dilation, dims, 1);
  for (int a = 0, i = dims - 1; a < dims; ++a, --i) {
    windows[a] = {kernel[i], stride[i], padding[i], dilation ? dilation[i] : 1};
  }
}

DType coordinate_dtype(const Image& input, DType coordinates, int64_t longest) {
  // A tap's offset may be worked out before it is found to lie up to 7 pixels outside.
  int64_t reach = std::max(input.reach(), input.channels * input.pixels());
  for (int a = 0; a < 3; ++a) {
    longest = std::max(longest, input.size[a]);
    if (input.size[a] > 1) reach += 7 * std::abs(input.stride[a]);
  }
  const bool wide = input.dtype == DType::f64 || coordinates == DType::f64 ||
                    longest > kLongestFloatAxis || reach > INT32_MAX;
  return wide ? DType::f64 : DType::f32;
}

void expect_planes(const Tensor& tensor, int dims) {
  require(tensor.rank() == dims + 1 || tensor.rank() == dims + 2, tensor.name, " must have shape ",
          dims == 2 ? "(N, C, H, W) or (C, H, W)" : "(N, C, D, H, W) or (C, D, H, W)", ", got ",
          tensor.shape);
}

void expect_poolable(const Tensor& data) {
  if (!is_floating(data.dtype) && data.dtype != DType::i32 && data.dtype != DType::i64) {
    fail(PYOPS_ERROR_TYPE, data.name,
         " must be float16, bfloat16, float32, float64, int32 or int64, got ", data.dtype);
  }
}

void expect_indices(const Tensor& indices) {
  if (indices.dtype != DType::i32 && indices.dtype != DType::i64) {
    fail(PYOPS_ERROR_TYPE, indices.name, " must be int32 or int64, got ", indices.dtype);
  }
}

Tensor batched(const Tensor& tensor, int dims) {
  return tensor.rank() == dims + 1 ? tensor.with_axis(0) : tensor;
}

Tensor planes_like(const Tensor& like, const Dims& size) {
  const int leading = like.rank() - size.rank;
  Tensor result = Tensor::dense("the result", like.dtype, like.shape.slice(0, leading) + size);
  if (batched(like, size.rank).order() == Order::channels_last) {
    const Dims shape = batched(result, size.rank).shape;
    result.strides =
        Tensor::dense("", like.dtype, shape, Order::channels_last).strides.from(2 - leading);
  }
  return result;
}

}  // namespace pyops
