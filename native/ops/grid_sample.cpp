#include "ops/checks.hpp"
#include "ops/operators.hpp"
#include "runtime/half.hpp"

using namespace pyops;

namespace {

using Options = pyops_grid_sample_options;

constexpr pyops_choice kModes[] = {
    {"bilinear", PYOPS_MODE_LINEAR},  {"linear", PYOPS_MODE_LINEAR},
    {"trilinear", PYOPS_MODE_LINEAR}, {"nearest", PYOPS_MODE_NEAREST},
    {"bicubic", PYOPS_MODE_CUBIC},    {"cubic", PYOPS_MODE_CUBIC}};
constexpr pyops_choice kPaddingModes[] = {{"zeros", PYOPS_PADDING_ZEROS},
                                          {"border", PYOPS_PADDING_BORDER},
                                          {"reflection", PYOPS_PADDING_REFLECTION},
                                          {"constant", PYOPS_PADDING_CONSTANT},
                                          {"wrap", PYOPS_PADDING_WRAP}};
constexpr pyops_choice kCoords[] = {{"normalized", PYOPS_COORDS_NORMALIZED},
                                    {"pixel", PYOPS_COORDS_PIXEL},
                                    {"displacement", PYOPS_COORDS_DISPLACEMENT}};

void check_options(const Options& options) {
  require(options.mode >= 0 && options.mode <= PYOPS_MODE_CUBIC,
          "mode must be a PYOPS_MODE_* value, got ", options.mode);
  require(options.padding_mode >= 0 && options.padding_mode <= PYOPS_PADDING_WRAP,
          "padding_mode must be a PYOPS_PADDING_* value, got ", options.padding_mode);
  require(options.coords >= 0 && options.coords <= PYOPS_COORDS_DISPLACEMENT,
          "coords must be a PYOPS_COORDS_* value, got ", options.coords);
}

void check_input_dtype(const Options& options, DType dtype) {
  if (is_complex(dtype)) {
    fail(PYOPS_ERROR_TYPE, "input must be floating, integer or bool, got ", dtype);
  }
  const bool interpolates = is_floating(dtype) || (dtype != DType::boolean && size_of(dtype) <= 2);
  if (options.mode != PYOPS_MODE_NEAREST && !interpolates) {
    fail(PYOPS_ERROR_TYPE, "input must be floating or an 8- or 16-bit integer to be interpolated, ",
         "got ", dtype, "; use mode='nearest' or convert it");
  }
}

// The fill value of an integer or bool image, in two's complement.
uint64_t integer_fill(const Options& options, DType dtype) {
  const bool is_signed = info(dtype).code == PYOPS_INT;
  const int bits = dtype == DType::boolean ? 1 : info(dtype).bits - is_signed;
  const __int128 limit = __int128{1} << bits;
  const double value = options.fill_value;
  const bool whole = std::fabs(value) <= 0x1p64 && value == std::floor(value);
  const __int128 exact = whole ? static_cast<__int128>(value) + options.fill_remainder : limit;
  require(exact >= (is_signed ? -limit : 0) && exact < limit,
          "fill_value must be a value that input's dtype ", dtype, " can hold, got ", value);
  return static_cast<uint64_t>(exact);
}

uint64_t floating_bits(double value, DType dtype) {
  switch (dtype) {
    case DType::f16:
      return narrow<Half>(value).bits;
    case DType::bf16:
      return narrow<BFloat16>(value).bits;
    case DType::f32:
      return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    default:
      return std::bit_cast<uint64_t>(value);
  }
}

// What the two passes share.
struct Sampling : Pass {
  Tensor& input = argument("input");
  Tensor& grid = argument("grid");
  Options options{};
  Tensor expected;  // the forward pass's result

  const char* forward_name() const override { return "grid_sample"; }

  void read(NamedOptions& named) override {
    options.mode = named.choice("mode", kModes);
    options.padding_mode = named.choice("padding_mode", kPaddingModes);
    options.align_corners = named.flag("align_corners");
    options.coords = named.choice("coords", kCoords);
    const auto [value, remainder] = named.number("fill_value");
    options.fill_value = value, options.fill_remainder = remainder;
  }

  void check() override {
    check_options(options);
    require(input.rank() == 4 || input.rank() == 5,
            "input must have shape (N, C, H, W) or (N, C, D, H, W), got ", input.shape);
    input.expect_images(dims());
    require(grid.rank() == input.rank() && grid.shape[dims() + 1] == dims(),
            "grid must have shape ", dims() == 2 ? "(N, Ho, Wo, 2)" : "(N, Do, Ho, Wo, 3)",
            " for an input of shape ", input.shape, ", got ", grid.shape);
    const int64_t batch = input.shape[0] == 1 ? grid.shape[0] : input.shape[0];
    require(grid.shape[0] == batch || grid.shape[0] == 1, "grid must have input's batch of ", batch,
            " or a batch of 1, got shape ", grid.shape);
    check_input_dtype(options, input.dtype);
    grid.expect_floating();
    if (!is_floating(input.dtype)) integer_fill(options, input.dtype);
    expected =
        Tensor::dense("the result", input.dtype,
                      Dims{batch, input.shape[1]} + grid.shape.slice(1, dims() + 1), input.order());
  }

  int dims() const { return input.rank() - 2; }
  int64_t batch() const { return expected.shape[0]; }

  // `dtype` is the one in which the kernels take the input.
  GridSampler sampler(Call& call, DType dtype) const {
    constexpr Padding kPaddings[] = {Padding::constant, Padding::border, Padding::reflection,
                                     Padding::constant, Padding::wrap};
    GridSampler sampler{dims(), call.image(input, dtype, Form::any)};
    if (input.shape[0] != batch()) sampler.input.batch = batch(), sampler.input.batch_stride = 0;
    std::ranges::copy(expected.image().size, sampler.size);
    sampler.mode = static_cast<Mode>(options.mode);
    sampler.padding = kPaddings[options.padding_mode];
    sampler.normalized = options.coords == PYOPS_COORDS_NORMALIZED;
    sampler.displacement = options.coords == PYOPS_COORDS_DISPLACEMENT;
    sampler.align_corners = options.align_corners;
    sampler.fill = options.padding_mode == PYOPS_PADDING_CONSTANT ? options.fill_value : 0;
    sampler.nan = is_floating(input.dtype) ? NAN : options.fill_value;
    sampler.coordinate = coordinate_dtype(
        sampler.input, grid.dtype, sampler.displacement ? std::ranges::max(sampler.size) : 0);

    const DType stored = storage_dtype(grid.dtype, dtype, sampler.coordinate);
    const bool usable =
        call.is_resident(grid) && grid.dtype == stored && grid.is_dense(Order::channels_first, 1);
    const Tensor points = usable ? grid : call.copy(grid, stored, Order::channels_first);
    sampler.grid = {points.data, stored};
    sampler.grid_batch_stride = points.shape[0] == batch() ? points.strides[0] : 0;
    return sampler;
  }
};

// Each image has a share of a shared grid's gradient. With few channels these take far more than
// the arguments do, so only this many images go at a time. Most of the workspace is left to the
// backend, which may copy the input and its gradient into padded floats, unless they are float64.
int64_t images_at_once(const Call& call, const GridSampleBackward& request) {
  constexpr int64_t kPaddedFloatBytes = 6;
  const Image& input = request.input;
  const int64_t copies = input.dtype == DType::f64 ? 0 : 1 + bool(request.grad_input);
  const int64_t room = call.spare_bytes() - copies * input.elements() * kPaddedFloatBytes;
  const int64_t share = request.points() * request.dims * size_of(request.coordinate);
  return items_at_once(input.batch, share, room / 4);
}

// The gradient so far joins each group's shares as one more.
void sum_groups(Call& call, const GridSampleBackward& whole, int64_t group,
                const Tensor& grad_grid) {
  const Tensor total = call.result(grad_grid, whole.coordinate);
  Tensor shares = call.allocate(total.name, total.dtype, Dims{group + 1} + total.shape.from(1),
                                Order::channels_first);
  for (int64_t first = 0; first < whole.input.batch; first += group) {
    const int64_t count = std::min(group, whole.input.batch - first);
    GridSampleBackward part = whole.select(first, count);
    part.grad_grid = {shares.data, shares.dtype};
    call.run_part(part);
    if (first > 0) {
      Tensor so_far = total;
      so_far.data = shares.data + count * total.bytes();
      call.assign(total, so_far);
    }
    shares.shape[0] = count + (first > 0);
    call.assign(shares, total);
  }
  call.deliver();
}

struct Forward : Sampling {
  Tensor& output = result();

  void check() override {
    Sampling::check();
    output = expected;
  }

  Use use() const override {
    return options.mode == PYOPS_MODE_NEAREST ? Use::moves : Use::computes;
  }

  void compute(Call& call) override {
    if (output.empty()) return;
    const DType dtype = input.dtype;
    GridSample request{sampler(call, dtype), call.result_image(output, dtype, input.order())};
    if (is_floating(dtype)) {
      request.fill_bits = floating_bits(request.fill, dtype);
      request.nan_bits = floating_bits(request.nan, dtype);
    } else {
      request.nan_bits = integer_fill(options, dtype);
      request.fill_bits = options.padding_mode == PYOPS_PADDING_CONSTANT ? request.nan_bits : 0;
    }
    call.run(request);
  }
};

struct Backward : Sampling {
  Tensor& grad_output = upstream();
  Tensor& grad_input = gradient(input, Layout::like_argument);
  Tensor& grad_grid = gradient(grid, Layout::contiguous);

  void read(NamedOptions& named) override {
    Sampling::read(named);
    options.deterministic = named.flag("deterministic");
  }

  void check() override {
    Sampling::check();
    input.expect_floating();
    grad_output.expect_shape(expected.shape);
    grad_output.expect_floating();
  }

  void compute(Call& call) override {
    if (grad_output.empty()) return call.clear(results());
    if (options.mode == PYOPS_MODE_NEAREST) {
      call.clear({&grad_grid, 1});
      grad_grid = {};
      if (!grad_input) return;
    }

    const DType dtype = backward_dtype(input.dtype);
    GridSampleBackward request{sampler(call, dtype)};
    request.deterministic = options.deterministic;
    request.grad_output = call.image(grad_output, dtype, Form::flat);
    request.grad_input = call.result_image(grad_input, dtype, input.order());
    if (request.grad_input.batch != batch()) request.grad_input.batch_stride = 0;
    if (grad_grid && grad_grid.shape[0] < batch()) {
      const int64_t group = images_at_once(call, request);
      if (group < batch()) return sum_groups(call, request, group, grad_grid);
    }
    const Dims shape = Dims{batch()} + grid.shape.from(1);
    const DType slopes = shape == grid.shape ? request.grid.dtype : request.coordinate;
    request.grad_grid = {call.result_summed(grad_grid, slopes, shape, Order::channels_first).data,
                         slopes};
    call.run(request);
  }
};

}  // namespace

constinit const Operator pyops::kGridSample = make_operator<Forward, Backward>("grid_sample");

pyops_status pyops_grid_sample_layout(const Options* options, const pyops_tensor* input,
                                      const pyops_tensor* grid, pyops_layout* output) {
  return query_layout<Forward>(options, {input, grid}, output);
}

pyops_status pyops_grid_sample(const pyops_context* context, const Options* options,
                               const pyops_tensor* input, const pyops_tensor* grid,
                               const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input, grid}, {output});
}

pyops_status pyops_grid_sample_backward(const pyops_context* context, const Options* options,
                                        const pyops_tensor* grad_output, const pyops_tensor* input,
                                        const pyops_tensor* grid, const pyops_tensor* grad_input,
                                        const pyops_tensor* grad_grid) {
  return run_once<Backward>(context, options, {grad_output, input, grid}, {grad_input, grad_grid});
}
