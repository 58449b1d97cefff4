#include "ops/along.hpp"
#include "ops/grid_pass.hpp"
#include "ops/operators.hpp"

using namespace pyops;

namespace {

using Options = pyops_grid_sample_options;

constexpr pyops_choice kTies[] = {{"even", PYOPS_TIES_EVEN}, {"up", PYOPS_TIES_UP}};

// What the two passes share.
struct Sampling : GridPass {
  Options options{};
  bool as_scipy = false;

  const char* forward_name() const override { return as_scipy ? "map_coordinates" : "grid_sample"; }

  void read(NamedOptions& named) override {
    as_scipy ? rules.read_as_scipy(named, options)
             : rules.read(named, {kGridPaddings, kGridCoords, kTies}, options);
  }

  void check() override {
    check_input(options.coords);
    input.expect_images(dims());
    require(grid.rank() == input.rank() && grid.shape[dims() + 1] == dims(),
            "grid must have shape ", dims() == 2 ? "(N, Ho, Wo, 2)" : "(N, Do, Ho, Wo, 3)",
            " for an input of shape ", input.shape, ", got ", grid.shape);
    const int64_t batch = input.shape[0] == 1 ? grid.shape[0] : input.shape[0];
    require(grid.shape[0] == batch || grid.shape[0] == 1, "grid must have input's batch of ", batch,
            " or a batch of 1, got shape ", grid.shape);
    rules.check(options, input);
    grid.expect_floating();
    samples =
        Tensor::dense("the result", input.dtype,
                      Dims{batch, input.shape[1]} + grid.shape.slice(1, dims() + 1), input.order());
  }
};

struct Forward : Sampling {
  Tensor& output = result();

  void check() override {
    Sampling::check();
    output = samples;
  }

  Use use() const override {
    return options.mode == PYOPS_MODE_NEAREST ? Use::moves : Use::computes;
  }

  void compute(Call& call) override {
    if (output.empty()) return;
    const Image source = rules.source(call, input, rules.kernel_dtype(input.dtype), samples);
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
    grad_output.expect_shape(samples.shape);
    grad_output.expect_floating();
  }

  void compute(Call& call) override {
    if (grad_output.empty()) return call.clear(results());
    if (options.mode == PYOPS_MODE_NEAREST) {
      call.clear({&grad_grid, 1});
      grad_grid = {};
      if (!grad_input) return;
    }
    differentiate<GridSampleBackward>(call);
  }

  // `more` completes a request that extends the ordinary one.
  template <class Request>
  void differentiate(Call& call, const auto&... more) {
    const DType dtype = rules.gradient_dtype(call, backward_dtype(input.dtype), grad_input);
    const Tensor sums = rules.source_gradient(call, input, grad_input, dtype);
    Request request{
        GridSampleBackward{sampler(
            call, rules.backward_source(call, input, dtype, samples, sums, bool(grad_grid)))},
        more...};
    request.deterministic = options.deterministic;
    request.grad_output = rules.upstream(call, grad_output, dtype, grad_grid);
    request.grad_input = sums ? sums.image() : Image{};
    if (request.grad_input.batch != batch()) request.grad_input.batch_stride = 0;
    rules.differentiate(
        call, request, grad_grid, request.coordinate,
        [&](const auto& part, const Tensor& grad) { run_backward(call, part, grad); });
    rules.carry_back(call, sums, grad_input);
  }
};

template <class Base>
struct AlongGrid : Along<Base> {
  const char* forward_name() const override { return "grid_sample_tangent"; }
  const Tensor& points() const override { return this->grid; }

  // For kernels that take the input in `dtype`.
  GridDirection velocities(Call& call, DType dtype) const {
    const Dims& shape = this->direction.shape;
    return {call.array(this->direction, sum_dtype(dtype)),
            shape[0] == this->batch() ? shape.from(1).product() : 0};
  }
};

struct Tangent : AlongGrid<Forward> {
  void compute(Call& call) override {
    if (output.empty() || options.mode == PYOPS_MODE_NEAREST) return call.clear(results());
    const Image source = rules.source(call, input, rules.kernel_dtype(input.dtype), samples);
    rules.sample(call, GridSampleTangent{{sampler(call, source),
                                          call.result_image(output, input.dtype, input.order())},
                                         velocities(call, input.dtype)});
  }
};

struct Second : AlongGrid<Backward> {
  void compute(Call& call) override {
    if (grad_output.empty() || options.mode == PYOPS_MODE_NEAREST) return call.clear(results());
    const DType dtype = rules.gradient_dtype(call, backward_dtype(input.dtype), grad_input);
    differentiate<GridSampleSecond>(call, velocities(call, dtype));
  }
};

}  // namespace

constinit const Operator pyops::kGridSample = make_operator<Forward, Backward>("grid_sample");
constinit const Operator pyops::kGridSampleTangent =
    make_operator<Tangent, Second>("grid_sample_tangent");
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
