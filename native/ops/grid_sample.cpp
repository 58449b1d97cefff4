#include "ops/checks.hpp"
#include "ops/image_rules.hpp"
#include "ops/operators.hpp"

using namespace pyops;

namespace {

using Options = pyops_grid_sample_options;

constexpr pyops_choice kPaddingModes[] = {{"zeros", PYOPS_PADDING_ZEROS},
                                          {"border", PYOPS_PADDING_BORDER},
                                          {"reflection", PYOPS_PADDING_REFLECTION},
                                          {"constant", PYOPS_PADDING_CONSTANT},
                                          {"wrap", PYOPS_PADDING_WRAP}};
constexpr pyops_choice kCoords[] = {{"normalized", PYOPS_COORDS_NORMALIZED},
                                    {"pixel", PYOPS_COORDS_PIXEL},
                                    {"displacement", PYOPS_COORDS_DISPLACEMENT}};
constexpr pyops_choice kTies[] = {{"even", PYOPS_TIES_EVEN}, {"up", PYOPS_TIES_UP}};

// Whether a grid is a dense (N, dims, ...) in memory, with x first or, as SciPy has it, last.
bool lies_in_planes(const Tensor& grid) {
  const int last = grid.rank() - 1;
  int64_t step = 1;
  for (int axis = last - 1; axis > 0; step *= grid.shape[axis--]) {
    if (grid.shape[axis] > 1 && grid.strides[axis] != step) return false;
  }
  return std::abs(grid.strides[last]) == step &&
         (grid.shape[0] == 1 || grid.strides[0] == step * grid.shape[last]);
}

// What the two passes share.
struct Sampling : Pass {
  Tensor& input = argument("input");
  Tensor& grid = argument("grid");
  Options options{};
  ImageRules rules;
  Tensor expected;  // the forward pass's result
  bool as_scipy = false;

  const char* forward_name() const override { return as_scipy ? "map_coordinates" : "grid_sample"; }

  void read(NamedOptions& named) override {
    as_scipy ? rules.read_as_scipy(named, options)
             : rules.read(named, {kPaddingModes, kCoords, kTies}, options);
  }

  void check() override {
    require(options.coords >= 0 && options.coords <= PYOPS_COORDS_DISPLACEMENT,
            "coords must be a PYOPS_COORDS_* value, got ", options.coords);
    require(input.rank() == 4 || input.rank() == 5,
            "input must have shape (N, C, H, W) or (N, C, D, H, W), got ", input.shape);
    input.expect_images(dims());
    require(grid.rank() == input.rank() && grid.shape[dims() + 1] == dims(),
            "grid must have shape ", dims() == 2 ? "(N, Ho, Wo, 2)" : "(N, Do, Ho, Wo, 3)",
            " for an input of shape ", input.shape, ", got ", grid.shape);
    const int64_t batch = input.shape[0] == 1 ? grid.shape[0] : input.shape[0];
    require(grid.shape[0] == batch || grid.shape[0] == 1, "grid must have input's batch of ", batch,
            " or a batch of 1, got shape ", grid.shape);
    rules.check(options, input);
    grid.expect_floating();
    expected =
        Tensor::dense("the result", input.dtype,
                      Dims{batch, input.shape[1]} + grid.shape.slice(1, dims() + 1), input.order());
  }

  int dims() const { return input.rank() - 2; }
  int64_t batch() const { return expected.shape[0]; }

  // `source` is the input as the kernels take it. Some `take_planes` of coordinates as they lie.
  GridSampler sampler(Call& call, const Image& source, bool take_planes = false) const {
    const bool displacement = options.coords == PYOPS_COORDS_DISPLACEMENT;
    const int64_t longest = displacement ? std::ranges::max(expected.shape.from(2)) : 0;
    GridSampler sampler{rules.sampler(source, expected, grid.dtype, longest)};
    sampler.normalized = options.coords == PYOPS_COORDS_NORMALIZED;
    sampler.displacement = displacement;

    const DType stored = storage_dtype(grid.dtype, source.dtype, sampler.coordinate);
    const bool dense = grid.is_dense(Order::channels_first, 1);
    const bool planes =
        take_planes && !dense && grid.dtype == sampler.coordinate && lies_in_planes(grid);
    const bool usable = call.is_resident(grid) && grid.dtype == stored && (dense || planes);
    const Tensor points = usable ? grid : call.copy(grid, stored, Order::channels_first);
    sampler.grid = {points.data, stored};
    sampler.grid_batch_stride = points.shape[0] == batch() ? points.strides[0] : 0;
    sampler.grid_plane_stride = usable && planes ? grid.strides[dims() + 1] : 0;
    return sampler;
  }
};

// Each image has a share of a shared grid's gradient. With few channels these take far more than
// the arguments do, so only this many images go at a time. Most of the workspace is left to the
// backend, which may copy the input and its gradient into padded floats, unless they are float64.
int64_t images_at_once(const Call& call, const GridSampleBackward& request) {
  constexpr int64_t kPaddedFloatBytes = 6;
  constexpr int64_t kLeastBytes = 1 << 20;  // not worth cutting up, however little is spare
  const Image& input = request.input;
  const int64_t copies = input.dtype == DType::f64 ? 0 : 1 + bool(request.grad_input);
  const int64_t room = call.spare_bytes() - copies * input.elements() * kPaddedFloatBytes;
  const int64_t share = request.points() * request.dims * size_of(request.coordinate);
  const int64_t most = std::max<int64_t>(std::max(room / 4, kLeastBytes) / share, 1);
  return divide_up(input.batch, divide_up(input.batch, most));  // so that rounds are about equal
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
    const Image source = rules.source(call, input, rules.kernel_dtype(input.dtype), expected);
    rules.sample(call, GridSample{sampler(call, source, options.mode == PYOPS_MODE_SPLINE),
                                  call.result_image(output, input.dtype, input.order())});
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

    const DType dtype = rules.kernel_dtype(backward_dtype(input.dtype));
    const Tensor sums = rules.source_gradient(call, input, grad_input, dtype);
    GridSampleBackward request{
        sampler(call, rules.backward_source(call, input, dtype, expected, sums, bool(grad_grid)))};
    request.deterministic = options.deterministic;
    request.grad_output = rules.upstream(call, grad_output, dtype, grad_grid);
    request.grad_input = sums ? sums.image() : Image{};
    if (request.grad_input.batch != batch()) request.grad_input.batch_stride = 0;
    rules.differentiate(call, request, grad_grid, request.coordinate,
                        [&](const auto& part, const Tensor& grad) { finish(call, part, grad); });
    rules.carry_back(call, sums, grad_input);
  }

  void finish(Call& call, GridSampleBackward request, const Tensor& grad) const {
    if (grad && grad.shape[0] < batch()) {
      const int64_t group = images_at_once(call, request);
      if (group < batch()) return sum_groups(call, request, group, grad);
    }
    const Dims shape = Dims{batch()} + grid.shape.from(1);
    const bool as_stored = shape == grid.shape && grad.dtype == grid.dtype;
    const DType slopes = as_stored ? request.grid.dtype : request.coordinate;
    request.grad_grid = {call.result_summed(grad, slopes, shape, Order::channels_first).data,
                         slopes};
    call.run(request);
  }
};

}  // namespace

constinit const Operator pyops::kGridSample = make_operator<Forward, Backward>("grid_sample");
constinit const Operator pyops::kMapCoordinates =
    make_operator<AsScipy<Forward>>("map_coordinates");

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
