// A caller's tensor after its descriptor has been checked.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "runtime/image.hpp"

namespace pyops {

// Small enough that no count of bytes, taps or tiles overflows.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

// A shape, or strides.
struct Dims {
  int rank = 0;
  int64_t values[PYOPS_MAX_RANK] = {};

  Dims() = default;
  Dims(const int64_t* first, int rank) : rank(rank) { std::copy_n(first, rank, values); }
  Dims(std::initializer_list<int64_t> list) : Dims(list.begin(), static_cast<int>(list.size())) {}

  int64_t& operator[](int axis) { return values[axis]; }
  const int64_t& operator[](int axis) const { return values[axis]; }
  int64_t* begin() { return values; }
  int64_t* end() { return values + rank; }
  const int64_t* begin() const { return values; }
  const int64_t* end() const { return values + rank; }
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

  Dims slice(int first, int last) const { return {values + first, last - first}; }
  Dims from(int first) const { return slice(first, rank); }
  Dims operator+(const Dims& tail) const;
  int64_t product() const;
};

Text& operator<<(Text& text, const Dims& dims);

enum class Order { channels_first, channels_last };

// The axes of a dense tensor, from the outermost in memory to the innermost.
Dims memory_order(int rank, Order order);

struct Tensor {
  const char* name = "";
  bool present = false;
  char* data = nullptr;
  DType dtype = DType::f32;
  pyops_device device = {};
  Dims shape, strides;

  // Checks everything but the data pointer and the device, which layout queries do not need.
  static Tensor required(const char* name, const pyops_tensor* tensor);
  static Tensor optional(const char* name, const pyops_tensor* tensor);
  // Describes a result, with no data. Fails if it would be too large.
  static Tensor dense(const char* name, DType dtype, const Dims& shape,
                      Order order = Order::channels_first);

  explicit operator bool() const { return present; }
  int rank() const { return shape.rank; }
  int64_t bytes() const { return shape.product() * size_of(dtype); }
  bool empty() const { return shape.product() == 0; }

  // Channels-last means axis 1 has stride 1, in a batch of several channels and several pixels.
  Order order() const;
  // Whether the axes from `first` on are laid out without gaps.
  bool is_dense(Order order, int first = 0) const;

  Tensor with_axis(int position) const;  // of length 1
  Tensor broadcast_to(const Dims& target) const;
  Image image() const;

  void expect_shape(const Dims& expected) const;
  void expect_floating() const;
  // For a result: its shape and dtype must be those of `model`. An absent one passes.
  void expect_like(const Tensor& model) const;
  // For an image: (N,C) and `dims` spatial axes, none of those empty.
  void expect_images(int dims) const;

  void describe(pyops_layout* layout) const;
};

}  // namespace pyops
