// splat runs grid_sample's requests, with the image and the samples in each other's places. Its
// result is the gradient of an image, and its own gradients come from sampling grad_output.
#include "ops/grid_pass.hpp"
#include "ops/operators.hpp"

using namespace pyops;

namespace {

constexpr pyops_choice kModes[] = {
    {"bilinear", PYOPS_MODE_LINEAR},  {"linear", PYOPS_MODE_LINEAR},
    {"trilinear", PYOPS_MODE_LINEAR}, {"nearest", PYOPS_MODE_NEAREST},
    {"bicubic", PYOPS_MODE_CUBIC},    {"cubic", PYOPS_MODE_CUBIC}};

// What the two passes share.
struct Splatting : GridPass {
  pyops_splat_options options{};

  const char* forward_name() const override { return "splat"; }

  void read(NamedOptions& named) override {
    options.mode = named.choice("mode", kModes);
    options.padding_mode = named.choice("padding_mode", kGridPaddings);
    options.align_corners = named.flag("align_corners");
    options.coords = named.choice("coords", kGridCoords);
    options.deterministic = named.flag("deterministic");
  }

  void check() override {
    require(options.mode >= 0 && options.mode <= PYOPS_MODE_CUBIC,
            "mode must be PYOPS_MODE_LINEAR, PYOPS_MODE_NEAREST or PYOPS_MODE_CUBIC, got ",
            options.mode);
    check_input(options.coords);
    input.expect_floating();
    const Dims points = input.shape.from(2) + Dims{dims()};
    require(grid.rank() == input.rank() && grid.shape.from(1) == points &&
                (grid.shape[0] == input.shape[0] || grid.shape[0] == 1),
            "grid must have shape ", Dims{input.shape[0]} + points,
            ", or that with a batch of 1, for an input of shape ", input.shape, ", got ",
            grid.shape);
    grid.expect_floating();
    rules.check({.mode = options.mode,
                 .padding_mode = options.padding_mode,
                 .align_corners = options.align_corners},
                input);
    samples = input;
  }

  // An undefined point adds nothing, so its gradients are 0.
  GridSampler splatter(Call& call, const Image& image) const {
    GridSampler splatter = sampler(call, image);
    splatter.nan = 0;
    return splatter;
  }
};

struct Forward : Splatting {
  Tensor& output = result();
  bool size_given = false;
  std::optional<int> size_length;  // if it is a list

  void read(NamedOptions& named) override {
    size_length = named.length("size");
    const int length = size_length.value_or(3);
    require(length == 2 || length == 3,
            "size must be (height, width) or (depth, height, width), got a list of ", length);
    size_given = named.optional_per_axis("size", length, options.output_size);
    Splatting::read(named);
  }

  void check() override {
    Splatting::check();
    require(size_length.value_or(dims()) == dims(), "size has ", size_length.value_or(0),
            " axes, but an input of shape ", input.shape, " has ", dims());
    Dims size(options.output_size, dims());
    if (!size_given && std::ranges::count(size, 0) == dims()) size = input.shape.from(2);
    require(std::ranges::min(size) >= 1, "size must be at least 1 on every axis, got ", size);
    output =
        Tensor::dense("the result", input.dtype, input.shape.slice(0, 2) + size, input.order());
  }

  void compute(Call& call) override {
    if (input.empty()) return call.clear(results());
    const Image sums = call.result_image(output, input.dtype, input.order());
    // Kernels read only the shape of an image whose slopes are not wanted.
    GridSampleBackward request{splatter(call, sums), call.image(input, input.dtype, Form::flat),
                               sums};
    request.deterministic = options.deterministic;
    call.run(request);
  }
};

struct Backward : Splatting {
  Tensor& grad_output = upstream();
  Tensor& grad_input = gradient(input, Layout::like_argument);
  Tensor& grad_grid = gradient(grid, Layout::contiguous);

  void check() override {
    Splatting::check();
    require(grad_output.rank() == input.rank() &&
                grad_output.shape.slice(0, 2) == input.shape.slice(0, 2),
            "grad_output must have the rank, batch and channels of an input of shape ", input.shape,
            ", got ", grad_output.shape);
    grad_output.expect_images(dims());
    grad_output.expect_floating();
  }

  void compute(Call& call) override {
    if (input.empty()) return call.clear(results());
    if (options.mode == PYOPS_MODE_NEAREST) {
      call.clear({&grad_grid, 1});
      grad_grid = {};
      if (!grad_input) return;
    }
    const DType dtype = backward_dtype(input.dtype);
    const GridSampler shared = splatter(call, call.image(grad_output, dtype, Form::any));
    if (grad_input) {
      call.run(GridSample{shared, call.result_image(grad_input, dtype, grad_output.order())});
    }
    if (grad_grid) {
      run_backward(call, GridSampleBackward{shared, call.image(input, dtype, Form::flat)},
                   grad_grid);
    }
  }
};

}  // namespace

constinit const Operator pyops::kSplat = make_operator<Forward, Backward>("splat");

pyops_status pyops_splat_layout(const pyops_splat_options* options, const pyops_tensor* input,
                                const pyops_tensor* grid, pyops_layout* output) {
  return query_layout<Forward>(options, {input, grid}, output);
}

pyops_status pyops_splat(const pyops_context* context, const pyops_splat_options* options,
                         const pyops_tensor* input, const pyops_tensor* grid,
                         const pyops_tensor* output) {
  return run_once<Forward>(context, options, {input, grid}, {output});
}

pyops_status pyops_splat_backward(const pyops_context* context, const pyops_splat_options* options,
                                  const pyops_tensor* grad_output, const pyops_tensor* input,
                                  const pyops_tensor* grid, const pyops_tensor* grad_input,
                                  const pyops_tensor* grad_grid) {
  return run_once<Backward>(context, options, {grad_output, input, grid}, {grad_input, grad_grid});
}
