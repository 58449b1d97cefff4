#include "ops/cross.hpp"
#include "ops/operators.hpp"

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

bool is_on_gpu(const Tensor& tensor) { return tensor.device.type == PYOPS_DEVICE_CUDA; }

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

// What the two passes share.
class Product : public Pass {
 public:
  Tensor& x = argument("x");
  Tensor& y = argument("y");
  Options options{};
  Tensor expected;  // the forward pass's result

  const char* forward_name() const override { return "cross"; }
  Use use() const override { return Use::computes; }

  void read(NamedOptions& named) override {
    const std::optional<int64_t> axis = named.optional_integer("axis");
    options.find_axis = !axis, options.axis = axis.value_or(0);
  }

  void check() override {
    axis_ = options.find_axis ? find_axis(x, y) : options.axis;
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

  Vectors read_vectors(Call& call, const Tensor& tensor, DType dtype) const {
    Tensor view = aligned(tensor);
    if (view.dtype != dtype || !call.is_resident(view)) view = call.copy(view, dtype, order_);
    view = view.broadcast_to(expected.shape);
    const std::optional<Vectors> vectors = as_vectors(view);
    return vectors ? *vectors : *as_vectors(call.copy(view, dtype, order_));
  }

  Vectors written_vectors(Call& call, const Tensor& tensor, DType dtype) const {
    if (!tensor) return {};
    return *as_vectors(call.result_summed(aligned(tensor), dtype, expected.shape, order_));
  }

 private:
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

  int axis_in(int rank) const { return static_cast<int>(axis_ < 0 ? axis_ + rank : axis_); }

  // Fails to give one if the axes on either side of the components do not merge into one, or on a
  // GPU into two.
  std::optional<Vectors> as_vectors(const Tensor& tensor) const {
    const int components = axis_in(rank_);
    Vectors vectors{{tensor.data, tensor.dtype}, 3 * inner(), tensor.strides[components], 1};
    const Dims axes = memory_order(rank_, order_);
    int64_t* stride = &vectors.inner_stride;
    Fold* fold = &vectors.inner_fold;
    int64_t merged = 1;
    for (int i = rank_ - 1; i >= 0; --i) {
      const int axis = axes[i];
      if (axis == components) {
        stride = &vectors.outer_stride, fold = &vectors.outer_fold, merged = 1;
      } else if (tensor.shape[axis] > 1) {
        if (merged == 1) *stride = tensor.strides[axis];
        if (tensor.strides[axis] != *stride * merged) {
          if (!is_on_gpu(tensor) || fold->period) return {};
          *fold = {merged, tensor.strides[axis]};
          stride = &fold->stride, merged = 1;
        }
        merged *= tensor.shape[axis];
      }
    }
    return vectors;
  }

  int64_t axis_;
  int rank_;
  Order order_;
};

struct Forward : Product {
  Tensor& output = result();

  void check() override {
    Product::check();
    output = expected;
  }

  void compute(Call& call) override {
    if (output.empty()) return;
    const DType dtype = output.dtype;
    call.run(Cross{outer(), inner(), read_vectors(call, x, dtype), read_vectors(call, y, dtype),
                   written_vectors(call, output, dtype)});
  }
};

struct Backward : Product {
  Tensor& grad_output = upstream();
  Tensor& grad_x = gradient(x, Layout::like_argument);
  Tensor& grad_y = gradient(y, Layout::like_argument);

  void check() override {
    Product::check();
    if (kind_of(x) != kind_of(y)) {
      fail(PYOPS_ERROR_TYPE, "x and y must both be real, both complex or both integer, got ",
           x.dtype, " and ", y.dtype);
    }
    if (kind_of(grad_output) > kind_of(x)) {
      fail(PYOPS_ERROR_TYPE, "grad_output must convert to the result's dtype ", expected.dtype,
           ", got ", grad_output.dtype);
    }
    grad_output.expect_shape(expected.shape);
  }

  void compute(Call& call) override {
    if (grad_output.empty()) return call.clear(results());
    DType dtype = backward_dtype(expected.dtype);
    const DType summed = sum_dtype(dtype);
    const bool mixes = is_on_gpu(grad_output) && call.is_resident(grad_output);
    if (!mixes && (sums(grad_x) || sums(grad_y))) dtype = summed;
    call.run(CrossBackward{outer(), inner(), read_vectors(call, grad_output, dtype),
                           read_vectors(call, x, dtype), read_vectors(call, y, dtype),
                           written_vectors(call, grad_x, sums(grad_x) ? summed : dtype),
                           written_vectors(call, grad_y, sums(grad_y) ? summed : dtype)});
  }
};

}  // namespace

constinit const Operator pyops::kCross = make_operator<Forward, Backward>("cross");

pyops_status pyops_cross_layout(const Options* options, const pyops_tensor* x,
                                const pyops_tensor* y, pyops_layout* output) {
  return query_layout<Forward>(options, {x, y}, output);
}

pyops_status pyops_cross(const pyops_context* context, const Options* options,
                         const pyops_tensor* x, const pyops_tensor* y, const pyops_tensor* output) {
  return run_once<Forward>(context, options, {x, y}, {output});
}

pyops_status pyops_cross_backward(const pyops_context* context, const Options* options,
                                  const pyops_tensor* grad_output, const pyops_tensor* x,
                                  const pyops_tensor* y, const pyops_tensor* grad_x,
                                  const pyops_tensor* grad_y) {
  return run_once<Backward>(context, options, {grad_output, x, y}, {grad_x, grad_y});
}
