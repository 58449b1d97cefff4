#include "runtime/tensor.hpp"

#include <functional>
#include <numeric>

namespace pyops {
namespace {

DType parse_dtype(const char* name, pyops_dtype dtype) {
  for (const DTypeInfo& known : kDTypes) {
    if (known.code == dtype.code && known.bits == dtype.bits && dtype.lanes == 1) {
      return static_cast<DType>(&known - kDTypes);
    }
  }
  fail(PYOPS_ERROR_TYPE, name, " has an unknown dtype: code ", int{dtype.code}, ", ",
       int{dtype.bits}, " bits, ", dtype.lanes, " lanes");
}

// An axis of length 0 counts as 1, so that every partial product is in range too.
void check_size(const char* name, const Dims& shape) {
  int64_t count = 1;
  for (int64_t size : shape) {
    require(size >= 0, name, " must have no negative size, got shape ", shape);
    const bool overflows = __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count);
    require(!overflows && count <= kMaxElements, name,
            " is too large: the limit is 2^48 elements, got shape ", shape);
  }
}

}  // namespace

Dims Dims::operator+(const Dims& tail) const {
  Dims joined = *this;
  for (int64_t value : tail) joined[joined.rank++] = value;
  return joined;
}

int64_t Dims::product() const {
  return std::accumulate(begin(), end(), int64_t{1}, std::multiplies<>());
}

Text& operator<<(Text& text, const Dims& dims) {
  text << "(";
  for (int axis = 0; axis < dims.rank; ++axis) text << (axis ? ", " : "") << dims[axis];
  return text << (dims.rank == 1 ? ",)" : ")");
}

Dims memory_order(int rank, Order order) {
  Dims axes;
  axes.rank = rank;
  std::iota(axes.begin(), axes.end(), 0);
  if (order == Order::channels_last) std::rotate(&axes[1], &axes[2], axes.end());
  return axes;
}

Tensor Tensor::required(const char* name, const pyops_tensor* source) {
  require(source, name, " must not be null");
  const int rank = source->ndim;
  require(rank >= 0 && rank <= PYOPS_MAX_RANK, name, " must have at most ", int{PYOPS_MAX_RANK},
          " axes, got ", rank);
  require(rank == 0 || source->shape, name, " has a null shape");
  Tensor tensor = dense(name, parse_dtype(name, source->dtype), Dims(source->shape, rank));
  tensor.device = source->device;
  if (source->data) {
    tensor.data = reinterpret_cast<char*>(reinterpret_cast<std::uintptr_t>(source->data) +
                                          source->byte_offset);
  }
  if (!source->strides || tensor.empty()) return tensor;
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;  // Its stride is never used, and may be anything.
    int64_t reach;
    const int64_t stride = tensor.strides[axis] = source->strides[axis];
    const bool overflows = __builtin_mul_overflow(stride, tensor.shape[axis] - 1, &reach);
    require(!overflows && reach <= kMaxElements && reach >= -kMaxElements, name,
            " has a stride that reaches past 2^48 elements: ", stride, " on axis ", axis);
  }
  return tensor;
}

Tensor Tensor::optional(const char* name, const pyops_tensor* source) {
  return source ? required(name, source) : Tensor{name};
}

Tensor Tensor::dense(const char* name, DType dtype, const Dims& shape, Order order) {
  check_size(name, shape);
  Tensor tensor{name, true, nullptr, dtype, {}, shape, shape};
  const Dims axes = memory_order(shape.rank, order);
  int64_t stride = 1;
  for (int i = shape.rank - 1; i >= 0; --i) {
    tensor.strides[axes[i]] = stride;
    stride *= std::max<int64_t>(shape[axes[i]], 1);
  }
  return tensor;
}

Order Tensor::order() const {
  const bool last = (rank() == 4 || rank() == 5) && strides[1] == 1 && shape[1] > 1 &&
                    shape.from(2).product() > 1;
  return last ? Order::channels_last : Order::channels_first;
}

bool Tensor::is_dense(Order order, int first) const {
  const Dims axes = memory_order(rank(), order);
  int64_t stride = 1;
  for (int i = rank() - 1; i >= first; --i) {
    if (shape[axes[i]] != 1 && strides[axes[i]] != stride) return false;
    stride *= shape[axes[i]];
  }
  return true;
}

Tensor Tensor::with_axis(int position) const {
  Tensor view = *this;
  view.shape = shape.slice(0, position) + Dims{1} + shape.from(position);
  view.strides = strides.slice(0, position) + Dims{0} + strides.from(position);
  return view;
}

Tensor Tensor::broadcast_to(const Dims& target) const {
  Tensor view = *this;
  view.shape = target;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != target[axis]) view.strides[axis] = 0;
  }
  return view;
}

// Axes of length 1 get the strides that they would have if the image were dense.
Image Tensor::image() const {
  Image image{{data, dtype}, shape[0], shape[1]};
  int64_t next = 1;
  for (int axis = 2; axis < rank(); ++axis) next = shape[axis] > 1 ? strides[axis] : next;
  for (int a = 0; a < 3; ++a) {
    const int axis = rank() - 1 - a;
    image.size[a] = axis >= 2 ? shape[axis] : 1;
    image.stride[a] = image.size[a] > 1 ? strides[axis] : next;
    next = image.stride[a] * image.size[a];
  }
  image.channel_stride = image.channels > 1 ? strides[1] : image.pixels();
  image.batch_stride = image.batch > 1 ? strides[0] : image.channels * image.pixels();
  return image;
}

void Tensor::expect_shape(const Dims& expected) const {
  require(shape == expected, name, " must have shape ", expected, ", got ", shape);
}

void Tensor::expect_floating() const {
  if (present && !is_floating(dtype)) {
    fail(PYOPS_ERROR_TYPE, name, " must be float16, bfloat16, float32 or float64, got ", dtype);
  }
}

void Tensor::expect_like(const Tensor& model) const {
  if (!present) return;
  require(model.present, name, " is wanted, but there is no ", model.name);
  expect_shape(model.shape);
  if (dtype != model.dtype) {
    fail(PYOPS_ERROR_TYPE, name, " must have dtype ", model.dtype, ", got ", dtype);
  }
}

void Tensor::expect_images(int dims) const {
  require(rank() == dims + 2, name, " must have shape ",
          dims == 2 ? "(N, C, H, W)" : "(N, C, D, H, W)", ", got ", shape);
  require(shape.from(2).product() > 0, name, " must have no empty spatial axis, got shape ", shape);
}

void Tensor::describe(pyops_layout* layout) const {
  require(layout, "the layout must not be null");
  *layout = {present ? rank() : -1, {info(dtype).code, info(dtype).bits, 1}};
  std::copy(shape.begin(), shape.end(), layout->shape);
  std::copy(strides.begin(), strides.end(), layout->strides);
}

}  // namespace pyops
