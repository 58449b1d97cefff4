#include "runtime/call.hpp"

using namespace pyops;

namespace {

using Options = pyops_cross_options;

enum class Kind { integer, real, complex };

Kind kind_of(const Tensor& tensor) {
  if (is_floating(tensor.dtype)) return Kind::real;
  if (is_complex(tensor.dtype)) return Kind::complex;
  if (tensor.dtype == DType::i32 || tensor.dtype == DType::i64) return Kind::integer;
  fail(PYOPS_ERROR_TYPE, tensor.name, " must be floating, complex, int32 or int64, got ",
       tensor.dtype);
}

// NumPy's promotion. The two half types meet in float32.
DType promote(const Tensor& x, const Tensor& y) {
  const Kind kind = std::max(kind_of(x), kind_of(y));
  if (x.dtype == y.dtype) return x.dtype;
  if (kind == Kind::integer) return DType::i64;
  const auto fits_float = [](DType dtype) { return dtype <= DType::f32 || dtype == DType::c64; };
  const bool single = fits_float(x.dtype) && fits_float(y.dtype);
  if (kind == Kind::real) return single ? DType::f32 : DType::f64;
  return single ? DType::c64 : DType::c128;
}

int64_t find_axis(const Tensor& x, const Tensor& y) {
  require(x.rank() == y.rank(), "axis=None needs x and y of equal rank, got shapes ", x.shape,
          " and ", y.shape);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.shape[axis] == 3 && y.shape[axis] == 3) return axis;
  }
  fail(PYOPS_ERROR_VALUE, "axis=None needs an axis of length 3 in both x and y, got shapes ",
       x.shape, " and ", y.shape);
}

// The checked operands of either pass.
class Operands {
 public:
  Tensor x, y, expected;

  Operands(const Options* options, const pyops_tensor* x_in, const pyops_tensor* y_in)
      : x(Tensor::required("x", x_in)), y(Tensor::required("y", y_in)) {
    axis_ = sized("options", options).find_axis ? find_axis(x, y) : options->axis;
    for (const Tensor* operand : {&x, &y}) {
      require(axis_ >= -operand->rank() && axis_ < operand->rank(), "axis ", axis_,
              " is out of range for ", operand->name, " of shape ", operand->shape);
      require(operand->shape[axis_in(operand->rank())] == 3, operand->name,
              " must have length 3 on axis ", axis_, ", got shape ", operand->shape);
    }
    rank_ = std::max(x.rank(), y.rank());
    const Tensor left = aligned(x), right = aligned(y);
    Dims shape = left.shape;
    for (int axis = 0; axis < rank_; ++axis) {
      if (shape[axis] == 1) shape[axis] = right.shape[axis];
      require(right.shape[axis] == shape[axis] || right.shape[axis] == 1,
              "x and y must broadcast, got shapes ", x.shape, " and ", y.shape);
    }
    order_ = x.shape == shape ? x.order() : Order::channels_first;
    expected = Tensor::dense("the result", promote(x, y), shape, order_);
  }

  int64_t inner() const { return expected.strides[axis_in(rank_)]; }
  int64_t outer() const { return expected.shape.product() / (3 * inner()); }

  // Whether a gradient must be summed over axes that its operand was broadcast along.
  bool sums(const Tensor& grad) const { return grad && aligned(grad).shape != expected.shape; }

  Vectors argument(Call& call, const Tensor& tensor, DType dtype) const {
    Tensor view = aligned(tensor);
    if (view.dtype != dtype || !call.is_resident(view)) view = call.copy(view, dtype, order_);
    view = view.broadcast_to(expected.shape);
    const std::optional<Vectors> vectors = as_vectors(view);
    return vectors ? *vectors : *as_vectors(call.copy(view, dtype, order_));
  }

  Vectors result(Call& call, const Tensor& tensor, DType dtype) const {
    if (!tensor) return {};
    return *as_vectors(call.result_summed(aligned(tensor), dtype, expected.shape, order_));
  }

 private:
  int axis_in(int rank) const { return static_cast<int>(axis_ < 0 ? axis_ + rank : axis_); }

  // A view with the result's rank: the components on its axis, and the rest aligned to the right.
  Tensor aligned(Tensor tensor) const {
    if (tensor.rank() == rank_) return tensor;
    const int from = axis_in(tensor.rank()) + rank_ - tensor.rank(), to = axis_in(rank_);
    while (tensor.rank() < rank_) tensor = tensor.with_axis(0);
    for (Dims* dims : {&tensor.shape, &tensor.strides}) {
      std::rotate(dims->begin() + to, dims->begin() + from, dims->begin() + from + 1);
    }
    return tensor;
  }

  // Fails to give one if the axes on either side of the components do not merge into one.
  std::optional<Vectors> as_vectors(const Tensor& tensor) const {
    const int components = axis_in(rank_);
    Vectors vectors{{tensor.data, tensor.dtype}, 3 * inner(), tensor.strides[components], 1};
    const Dims axes = memory_order(rank_, order_);
    int64_t* stride = &vectors.inner_stride;
    int64_t merged = 1;
    for (int i = rank_ - 1; i >= 0; --i) {
      const int axis = axes[i];
      if (axis == components) {
        stride = &vectors.outer_stride, merged = 1;
      } else if (tensor.shape[axis] > 1) {
        if (merged == 1) *stride = tensor.strides[axis];
        if (tensor.strides[axis] != *stride * merged) return {};
        merged *= tensor.shape[axis];
      }
    }
    return vectors;
  }

  int64_t axis_;
  int rank_;
  Order order_;
};

}  // namespace

pyops_status pyops_cross_layout(const Options* options, const pyops_tensor* x,
                                const pyops_tensor* y, pyops_layout* output) {
  return guarded("cross", [&] { Operands(options, x, y).expected.describe(output); });
}

pyops_status pyops_cross(const pyops_context* context, const Options* options,
                         const pyops_tensor* x, const pyops_tensor* y,
                         const pyops_tensor* output_in) {
  return guarded("cross", [&] {
    const Operands given(options, x, y);
    const Tensor output = Tensor::required("out", output_in);
    output.expect_like(given.expected);
    Call call(context, {&given.x, &given.y}, {&output}, Use::computes);
    if (output.empty()) return;
    const DType dtype = output.dtype;
    call.run(Cross{given.outer(), given.inner(), given.argument(call, given.x, dtype),
                   given.argument(call, given.y, dtype), given.result(call, output, dtype)});
  });
}

pyops_status pyops_cross_backward(const pyops_context* context, const Options* options,
                                  const pyops_tensor* grad_output_in, const pyops_tensor* x,
                                  const pyops_tensor* y, const pyops_tensor* grad_x_in,
                                  const pyops_tensor* grad_y_in) {
  return guarded("cross_backward", [&] {
    const Operands given(options, x, y);
    const Tensor grad_output = Tensor::required("grad_output", grad_output_in);
    const Tensor grad_x = Tensor::optional("out['x']", grad_x_in);
    const Tensor grad_y = Tensor::optional("out['y']", grad_y_in);
    if (kind_of(given.x) != kind_of(given.y)) {
      fail(PYOPS_ERROR_TYPE, "x and y must both be real, both complex or both integer, got ",
           given.x.dtype, " and ", given.y.dtype);
    }
    if (kind_of(grad_output) > kind_of(given.x)) {
      fail(PYOPS_ERROR_TYPE, "grad_output must convert to the result's dtype ",
           given.expected.dtype, ", got ", grad_output.dtype);
    }
    grad_output.expect_shape(given.expected.shape);
    grad_x.expect_like(given.x);
    grad_y.expect_like(given.y);
    Call call(context, {&given.x, &given.y, &grad_output}, {&grad_x, &grad_y}, Use::computes);
    if (grad_output.empty() || (!grad_x && !grad_y)) return call.clear({&grad_x, &grad_y});

    DType dtype = given.expected.dtype;
    if (given.sums(grad_x) || given.sums(grad_y)) dtype = sum_dtype(dtype);
    call.run(CrossBackward{given.outer(), given.inner(), given.argument(call, grad_output, dtype),
                           given.argument(call, given.x, dtype),
                           given.argument(call, given.y, dtype), given.result(call, grad_x, dtype),
                           given.result(call, grad_y, dtype)});
  });
}
