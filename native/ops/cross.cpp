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

  // The elements that `argument` and `result` would allocate, or a few more.
  int64_t argument_copies(const Call& call, const Tensor& tensor, DType dtype) const {
    if (!tensor) return 0;
    Tensor view = aligned(tensor);
    const bool converts = view.dtype != dtype || !call.is_resident(view);
    if (converts) view = Tensor::dense(view.name, dtype, view.shape, order_);
    const bool expands = !as_vectors(view.broadcast_to(expected.shape));
    return converts * view.shape.product() + expands * expected.shape.product();
  }
  int64_t result_copies(const Call& call, const Tensor& tensor, DType dtype) const {
    if (sums(tensor)) return expected.shape.product() + tensor.shape.product();
    return !tensor || call.is_ready(aligned(tensor), dtype, order_) ? 0 : tensor.shape.product();
  }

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

  // The outermost axis that has several vectors. There must be one.
  int outer_axis() const { return outermost_axis(expected.shape, order_, axis_in(rank_)); }

  Order order() const { return order_; }

  // The operands of part of the result.
  Operands slice(int axis, int64_t first, int64_t count) const {
    Operands part = *this;
    part.x = aligned(x).slice(axis, first, count), part.y = aligned(y).slice(axis, first, count);
    part.expected.shape[axis] = count;
    part.expected = Tensor::dense(expected.name, expected.dtype, part.expected.shape, order_);
    return part;
  }

 private:
  int axis_in(int rank) const { return static_cast<int>(axis_ < 0 ? axis_ + rank : axis_); }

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

// A broadcast operand and its gradient may each take a copy as large as the result. If that is too
// much workspace, a pass goes in halves.
struct Pass {
  const Operands& given;
  DType dtype;
  Tensor upstream;    // absent in the forward pass
  Tensor results[2];  // the output, or the gradients of x and y

  void run(Call& call) const {
    call.with_temporaries([&] { fits(call) ? run_whole(call) : run_halves(call); });
  }

 private:
  bool fits(const Call& call) const {
    if (given.expected.shape.product() * size_of(dtype) <= kSmallWorkspace) return true;
    int64_t copies = 0;
    for (const Tensor* argument : {&given.x, &given.y, &upstream}) {
      copies += given.argument_copies(call, *argument, dtype);
    }
    for (const Tensor& result : results) copies += given.result_copies(call, result, dtype);
    return copies * size_of(dtype) <= call.spare_bytes();
  }

  void run_whole(Call& call) const {
    const auto argument = [&](const Tensor& tensor) { return given.argument(call, tensor, dtype); };
    const auto result = [&](int i) { return given.result(call, results[i], dtype); };
    const int64_t outer = given.outer(), inner = given.inner();
    if (!upstream) {
      return call.run(Cross{outer, inner, argument(given.x), argument(given.y), result(0)});
    }
    call.run(CrossBackward{outer, inner, argument(upstream), argument(given.x), argument(given.y),
                           result(0), result(1)});
  }

  // A gradient that is summed along the axis of the cut gets a share from each half.
  void run_halves(Call& call) const {
    const int axis = given.outer_axis();
    Tensor wholes[2], shares[2];
    for (const int i : {0, 1}) {
      if (!results[i]) continue;
      wholes[i] = given.aligned(results[i]);
      Dims shape = wholes[i].shape;
      if (shape[axis] > 1) continue;
      shape[axis] = 2;
      shares[i] = call.allocate(wholes[i].name, dtype, shape, given.order());
    }
    const int64_t length = given.expected.shape[axis];
    for (const int half : {0, 1}) {
      const int64_t first = length * half / 2, count = length * (half + 1) / 2 - first;
      const auto part = [&](int i) {
        return shares[i] ? shares[i].slice(axis, half, 1) : wholes[i].slice(axis, first, count);
      };
      const Operands some = given.slice(axis, first, count);
      Pass{some, dtype, upstream.slice(axis, first, count), {part(0), part(1)}}.run(call);
    }
    for (const int i : {0, 1}) {
      if (shares[i]) call.assign(shares[i], call.result(wholes[i], dtype, given.order()));
    }
    call.deliver();
  }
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
    Pass{given, output.dtype, {}, {output}}.run(call);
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
    Pass{given, dtype, grad_output, {grad_x, grad_y}}.run(call);
  });
}
