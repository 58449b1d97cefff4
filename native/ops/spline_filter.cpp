#include "ops/operators.hpp"
#include "ops/prefilter.hpp"

using namespace pyops;

namespace {

using Options = pyops_spline_filter_options;

// Under the other paddings, the coefficients are larger than the image.
constexpr pyops_choice kPaddingModes[] = {{"reflection", PYOPS_PADDING_REFLECTION},
                                          {"wrap", PYOPS_PADDING_WRAP}};

// What the two passes share.
struct Filtering : Pass {
  Options options{};
  std::optional<Dims> listed_axes;
  std::vector<SplineWindow> windows;

  const char* forward_name() const override { return "spline_filter"; }
  Use use() const override { return Use::computes; }

  void read(NamedOptions& named) override {
    const int64_t order = named.optional_integer("order").value_or(kDefaultSplineOrder);
    expect_spline_order(order);
    options.order = static_cast<int32_t>(order);
    options.padding_mode = named.choice("padding_mode", kPaddingModes);
    options.align_corners = named.flag("align_corners");
    listed_axes = named.optional_integers("axes");
  }

  Prefilter prefilter() const {
    const int order = options.order ? options.order : kDefaultSplineOrder;
    if (options.padding_mode == PYOPS_PADDING_WRAP) return {order, Extension::wrap};
    require(options.padding_mode == PYOPS_PADDING_REFLECTION,
            "padding_mode must be PYOPS_PADDING_REFLECTION or PYOPS_PADDING_WRAP, got ",
            options.padding_mode);
    return {order, options.align_corners ? Extension::mirror : Extension::reflect};
  }

  // A bit for each axis.
  uint32_t chosen_axes(const Tensor& tensor) const {
    const int rank = tensor.rank();
    if (!listed_axes) {
      require(options.axes >> rank == 0, "axes has a bit past the ", rank, " axes of ",
              tensor.name);
      require(options.axes || rank > 2, tensor.name, " must have shape (N, C, ...) unless axes is ",
              "given, got ", tensor.shape);
      return options.axes ? options.axes : (1u << rank) - 4;
    }
    uint32_t chosen = 0;
    for (const int64_t axis : *listed_axes) {
      require(axis >= -rank && axis < rank, "axes must be from ", -rank, " to ", rank - 1, " for ",
              tensor.name, " of shape ", tensor.shape, ", got ", *listed_axes);
      const uint32_t bit = 1u << (axis + rank) % rank;
      require(!(chosen & bit), "axes must name no axis twice, got ", *listed_axes);
      chosen |= bit;
    }
    return chosen;
  }

  Tensor plan_result(const Tensor& tensor, DType dtype) {
    prefilter();
    const uint32_t chosen = chosen_axes(tensor);
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (chosen >> axis & 1 && tensor.shape[axis] > 1) {
        windows.push_back({axis, 0, tensor.shape[axis]});
      }
    }
    return Tensor::dense("the result", dtype, tensor.shape, tensor.order());
  }
};

struct Forward : Filtering {
  Tensor& input = argument("input");
  Tensor& output = result();

  void check() override {
    expect_filterable(input);
    output = plan_result(input, is_floating(input.dtype) ? input.dtype : DType::f32);
  }

  void compute(Call& call) override {
    prefilter().filter(call, input, output, sum_dtype(output.dtype), windows);
    call.deliver();
  }
};

struct Backward : Filtering {
  Tensor& grad_output = upstream();
  Tensor& grad_input = result("input");

  void check() override {
    grad_output.expect_floating();
    grad_input = plan_result(grad_output, grad_output.dtype);
  }

  void compute(Call& call) override {
    prefilter().carry_back(call, grad_output, grad_input, sum_dtype(grad_input.dtype), windows);
    call.deliver();
  }
};

}  // namespace

constinit const Operator pyops::kSplineFilter = make_operator<Forward, Backward>("spline_filter");

pyops_status pyops_spline_filter_layout(const Options* options, const pyops_tensor* input,
                                        pyops_layout* output) {
  return query_layout<Forward>(options, {input}, output);
}

pyops_status pyops_spline_filter(const pyops_context* context, const Options* options,
                                 const pyops_tensor* input, const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input}, {output});
}

pyops_status pyops_spline_filter_backward(const pyops_context* context, const Options* options,
                                          const pyops_tensor* grad_output,
                                          const pyops_tensor* grad_input) {
  return run_once<Backward>(context, options, {grad_output}, {grad_input});
}
