// The separable resampling behind pyops.ndimage: a resize whose positions, boundary rule and result
// type are the caller's own. Along each axis, output o lies at (o + lead) * step + start.
#include <cmath>

#include "ops/named_axes.hpp"
#include "ops/operators.hpp"
#include "ops/spline_resize.hpp"

using namespace pyops;

namespace {

// Each one's value is its place in the enum.
constexpr pyops_choice kExtensions[] = {
    {"mirror", 0}, {"reflect", 1}, {"wrap", 2}, {"edge", 3}, {"fill", 4}};
constexpr pyops_choice kResultTypes[] = {{"float32", int(DType::f32)}, {"float64", int(DType::f64)},
                                         {"int8", int(DType::i8)},     {"int16", int(DType::i16)},
                                         {"uint8", int(DType::u8)},    {"uint16", int(DType::u16)}};

struct Forward : Pass {
  Tensor& input = argument("input");
  Tensor& output = result();
  NamedAxes axes;
  int dims;
  int64_t size[3], order;
  double lead[3] = {}, step[3] = {1, 1, 1}, start[3] = {}, fill;
  bool prefilter;
  Extension extension;
  std::optional<int32_t> dtype;  // of the result, if it is not the input's
  ResizeAxis axis[3];

  const char* forward_name() const override { return "zoom"; }

  void read(NamedOptions& named) override {
    dims = std::clamp(named.length("size").value_or(3), 1, 3);
    named.per_axis("size", dims, size, 0);
    named.optional_per_axis("lead", dims, lead);
    named.optional_per_axis("step", dims, step);
    named.optional_per_axis("start", dims, start);
    order = named.optional_integer("order").value_or(kDefaultSplineOrder);
    prefilter = named.flag("prefilter", true);
    extension = static_cast<Extension>(named.choice("extension", kExtensions));
    fill = named.number("fill_value").value;
    dtype = named.optional_choice("dtype", kResultTypes);
    axes.read(named);
  }

  void check() override {
    require(axes.check(input, 1) == dims, "size must have a length for each spatial axis");
    require(order >= 0 && order <= 5, "order must be from 0 to 5, got ", order);
    if (!moves()) expect_filterable(input);
    const Dims shape = axes.batched(input).shape;
    for (int a = 0, i = dims - 1; i >= 0; ++a, --i) {
      require(size[i] >= 1, "size must be at least 1 on every axis, got ", Dims(size, dims));
      const double farthest = (std::fabs(lead[i]) + size[i]) * step[i] + std::fabs(start[i]);
      require(step[i] >= 0 && farthest <= 0x1p52, "positions must rise, and stay within 2^52");
      axis[a] = {.input = shape[i + 2], .output = size[i], .step = step[i], .start = start[i]};
      axis[a].lead = lead[i];
    }
    output = axes.dense("the result", dtype ? DType(*dtype) : input.dtype,
                        shape.slice(0, 2) + Dims(size, dims), input);
  }

  bool moves() const { return order == 0 && extension == Extension::edge && !dtype; }
  Use use() const override { return moves() ? Use::moves : Use::computes; }

  // Integers are rounded from double, so that they come out as SciPy's do.
  void compute(Call& call) override {
    const bool single = output.dtype == DType::f32 && input.dtype != DType::f64;
    SplineResize(std::span(axis, dims), order, prefilter, extension)
        .forward(call, as_image(axes.batched(input)), as_image(axes.batched(output)),
                 single ? DType::f32 : DType::f64, fill);
  }
};

}  // namespace

constinit const Operator pyops::kZoom = make_operator<Forward>("zoom");
