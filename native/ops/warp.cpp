#include "ops/along.hpp"
#include "ops/checks.hpp"
#include "ops/image_rules.hpp"
#include "ops/named_axes.hpp"
#include "ops/operators.hpp"

using namespace pyops;

namespace {

using Options = pyops_warp_options;

// The defaults, which come first, are not grid_sample's.
constexpr pyops_choice kPaddingModes[] = {{"constant", PYOPS_PADDING_CONSTANT},
                                          {"zeros", PYOPS_PADDING_ZEROS},
                                          {"border", PYOPS_PADDING_BORDER},
                                          {"reflection", PYOPS_PADDING_REFLECTION},
                                          {"wrap", PYOPS_PADDING_WRAP}};
constexpr pyops_choice kCoords[] = {{"pixel", PYOPS_COORDS_PIXEL},
                                    {"normalized", PYOPS_COORDS_NORMALIZED}};
constexpr pyops_choice kTies[] = {{"up", PYOPS_TIES_UP}, {"even", PYOPS_TIES_EVEN}};

// The options that warp has in common with grid_sample.
template <class From, class To>
void copy_shared(const From& from, To& to) {
  to.mode = from.mode, to.order = from.order, to.prefiltered = from.prefiltered;
  to.padding_mode = from.padding_mode, to.align_corners = from.align_corners;
  to.coords = from.coords, to.ties = from.ties;
  to.fill_value = from.fill_value, to.fill_remainder = from.fill_remainder;
  to.fill_values = from.fill_values, to.fill_count = from.fill_count;
}

bool has_frames(const Warper& call) {
  const Image& input = call.input;
  return call.dims == 2 && input.dtype == DType::u8 && call.mode != Mode::nearest &&
         call.order == 0 && !call.as_scipy && call.coordinate == DType::f32 &&
         input.channels_last() && input.channels >= 3 && input.channels <= kMostFrameChannels &&
         input.stride[0] == input.channels && input.stride[1] >= input.size[0] * input.channels;
}

// What the two passes share.
struct Warping : Pass {
  Tensor& input = argument("input");
  Tensor& matrix = argument("matrix");
  Options options{};
  NamedAxes axes;
  ImageRules rules;
  int dims;
  Tensor expected;  // the forward pass's result
  bool as_scipy = false;

  const char* forward_name() const override { return as_scipy ? "affine_transform" : "warp"; }

  void read(NamedOptions& named) override {
    ImageRules::Options shared{};
    as_scipy ? rules.read_as_scipy(named, shared)
             : rules.read(named, {kPaddingModes, kCoords, kTies}, shared);
    copy_shared(shared, options);
    axes.read(named);
  }

  void check_arguments() {
    require(options.coords == PYOPS_COORDS_NORMALIZED || options.coords == PYOPS_COORDS_PIXEL,
            "coords must be PYOPS_COORDS_NORMALIZED or PYOPS_COORDS_PIXEL, got ", options.coords);
    dims = axes.check(input, 2);
    const int rank = matrix.rank();
    const bool fits = (rank == 2 || rank == 3) && matrix.shape[rank - 1] == dims + 1 &&
                      (matrix.shape[rank - 2] == dims || matrix.shape[rank - 2] == dims + 1);
    require(fits, "matrix must have shape ", Dims{dims, dims + 1}, " or ", Dims{dims + 1, dims + 1},
            ", or a batch of those, for the ", dims, " spatial axes of an input of shape ",
            input.shape, ", got ", matrix.shape);
    if (matrix.dtype != DType::i32 && matrix.dtype != DType::i64) matrix.expect_floating();
    const Tensor image = axes.batched(input);
    require(matrices() == 1 || axes.has('N'), "a batch of ", matrices(),
            " matrices needs an input whose layout begins with 'N'");
    require(matrices() == 1 || image.shape[0] == 1 || matrices() == image.shape[0],
            "matrix must have input's batch of ", image.shape[0], " or a batch of 1, got shape ",
            matrix.shape);
    ImageRules::Options shared{};
    copy_shared(options, shared);
    rules.check(shared, image);
  }

  void expect_size(const Dims& size) {
    const Dims shape = axes.batched(input).shape;
    const int64_t batch = shape[0] == 1 ? matrices() : shape[0];
    expected = axes.dense("the result", input.dtype, Dims{batch, shape[1]} + size, input);
  }

  int64_t matrices() const { return matrix.rank() == 3 ? matrix.shape[0] : 1; }

  // `source` is the input as the kernels take it.
  Warper warper(Call& call, const Image& source) const {
    const Tensor samples = axes.batched(expected);
    Warper warper{
        rules.sampler(source, samples, DType::f32, std::ranges::max(samples.shape.from(2)))};
    warper.matrix =
        call.array(matrix, is_floating(matrix.dtype) ? sum_dtype(matrix.dtype) : DType::f64);
    warper.matrices = matrices();
    warper.projective = matrix.shape[matrix.rank() - 2] > dims;
    warper.normalized = options.coords == PYOPS_COORDS_NORMALIZED;
    return warper;
  }

  Image result_image(Call& call, const Tensor& result, DType dtype) const {
    return call.result_image(axes.batched(result), dtype, axes.batched(input).order());
  }
};

struct Forward : Warping {
  Tensor& output = result();
  bool size_given = false;
  std::optional<int> size_length;  // if it is a list

  void read(NamedOptions& named) override {
    size_length = named.length("size");
    const bool usable = size_length.value_or(3) == 2 || size_length.value_or(3) == 3;
    require(usable, "size must be (height, width) or (depth, height, width), got a list of ",
            size_length.value_or(0));
    size_given = named.optional_per_axis("size", size_length.value_or(3), options.output_size);
    Warping::read(named);
  }

  void check() override {
    check_arguments();
    require(size_length.value_or(dims) == dims, "size has ", size_length.value_or(0),
            " axes, but an input of shape ", input.shape, " has ", dims, axes.advice());
    Dims size(options.output_size, dims);
    if (!size_given && std::ranges::count(size, 0) == dims)
      size = axes.batched(input).shape.from(2);
    require(std::ranges::min(size) >= 1, "size must be at least 1 on every axis, got ", size);
    expect_size(size);
    output = expected;
  }

  Use use() const override {
    return options.mode == PYOPS_MODE_NEAREST ? Use::moves : Use::computes;
  }

  void compute(Call& call) override {
    if (output.empty()) return;
    const Image source = rules.source(call, axes.batched(input), rules.kernel_dtype(input.dtype),
                                      axes.batched(expected));
    Warp request{warper(call, source), result_image(call, output, input.dtype)};
    request.frames = has_frames(request);
    if (!request.frames) return rules.sample(call, request);
    for (const FillRun& run : rules.runs()) {
      for (int64_t c = run.first; c < run.first + run.count; ++c) {
        request.fill_bits |= run.fill_bits << 8 * c, request.nan_bits |= run.nan_bits << 8 * c;
      }
    }
    call.run(request);
  }
};

struct Backward : Warping {
  Tensor& grad_output = upstream();
  Tensor& grad_input = result("input", "out['input']", Need::optional);
  Tensor& grad_matrix = gradient(matrix, Layout::contiguous);

  void read(NamedOptions& named) override {
    Warping::read(named);
    options.deterministic = named.flag("deterministic");
  }

  void check() override {
    check_arguments();
    input.expect_floating();
    matrix.expect_floating();
    require(grad_output.rank() == input.rank(), "grad_output must have ", input.rank(),
            " axes, as input has, got shape ", grad_output.shape);
    axes.check(grad_output, 2);
    expect_size(axes.batched(grad_output).shape.from(2));
    grad_output.expect_shape(expected.shape);
    grad_output.expect_floating();
    grad_input = axes.dense(input.name, input.dtype, axes.batched(input).shape, input);
  }

  void compute(Call& call) override {
    if (grad_output.empty()) return call.clear(results());
    if (options.mode == PYOPS_MODE_NEAREST) {
      call.clear({&grad_matrix, 1});
      grad_matrix = {};
      if (!grad_input) return;
    }
    differentiate<WarpBackward>(call);
  }

  // `more` completes a request that extends the ordinary one.
  template <class Request>
  void differentiate(Call& call, const auto&... more) {
    const DType dtype = rules.gradient_dtype(call, backward_dtype(input.dtype), grad_input);
    const Tensor image = axes.batched(input),
                 grad_image = grad_input ? axes.batched(grad_input) : Tensor{};
    const Tensor sums = rules.source_gradient(call, image, grad_image, dtype);
    Request request{
        WarpBackward{warper(call, rules.backward_source(call, image, dtype, axes.batched(expected),
                                                        sums, bool(grad_matrix)))},
        more...};
    request.deterministic = options.deterministic;
    request.grad_output = rules.upstream(call, axes.batched(grad_output), dtype, grad_matrix);
    request.grad_input = sums ? sums.image() : Image{};
    if (request.grad_input.batch != request.input.batch) request.grad_input.batch_stride = 0;
    rules.differentiate(call, request, grad_matrix, request.matrix.dtype,
                        [&](Request part, const Tensor& grad) {
                          part.grad_matrix = call.result_array(grad, part.matrix.dtype);
                          call.run(part);
                        });
    rules.carry_back(call, sums, grad_image);
  }
};

template <class Base>
struct AlongMatrix : Along<Base> {
  const char* forward_name() const override { return "warp_tangent"; }
  const Tensor& points() const override { return this->matrix; }

  Array change(Call& call) const {
    return call.array(this->direction, sum_dtype(this->matrix.dtype));
  }
};

struct Tangent : AlongMatrix<Forward> {
  void compute(Call& call) override {
    if (output.empty() || options.mode == PYOPS_MODE_NEAREST) return call.clear(results());
    const Image source = rules.source(call, axes.batched(input), rules.kernel_dtype(input.dtype),
                                      axes.batched(expected));
    rules.sample(call, WarpTangent{{warper(call, source), result_image(call, output, input.dtype)},
                                   change(call)});
  }
};

struct Second : AlongMatrix<Backward> {
  void compute(Call& call) override {
    if (grad_output.empty() || options.mode == PYOPS_MODE_NEAREST) return call.clear(results());
    differentiate<WarpSecond>(call, change(call));
  }
};

}  // namespace

constinit const Operator pyops::kWarp = make_operator<Forward, Backward>("warp");
constinit const Operator pyops::kWarpTangent = make_operator<Tangent, Second>("warp_tangent");
constinit const Operator pyops::kAffineTransform =
    make_operator<AsScipy<Forward>>("affine_transform");

pyops_status pyops_warp_layout(const Options* options, const pyops_tensor* input,
                               const pyops_tensor* matrix, pyops_layout* output) {
  return query_layout<Forward>(options, {input, matrix}, output);
}

pyops_status pyops_warp(const pyops_context* context, const Options* options,
                        const pyops_tensor* input, const pyops_tensor* matrix,
                        const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input, matrix}, {output});
}

pyops_status pyops_warp_backward(const pyops_context* context, const Options* options,
                                 const pyops_tensor* grad_output, const pyops_tensor* input,
                                 const pyops_tensor* matrix, const pyops_tensor* grad_input,
                                 const pyops_tensor* grad_matrix) {
  return run_once<Backward>(context, options, {grad_output, input, matrix},
                            {grad_input, grad_matrix});
}
