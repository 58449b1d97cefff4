#include <cstdlib>

#include "ops/checks.hpp"
#include "ops/deform_attention.hpp"
#include "ops/operators.hpp"
#include "ops/sampling.hpp"

using namespace pyops;

namespace {

using Options = pyops_deform_attention_options;

constexpr pyops_choice kModes[] = {{"bilinear", PYOPS_ATTENTION_BILINEAR},
                                   {"discrete", PYOPS_ATTENTION_DISCRETE}};

// What the two passes share.
struct Attending : Pass {
  Tensor& value = argument("value");
  Tensor& locations = argument("locations");
  Tensor& weights = argument("weights");
  Options options{};
  Tensor expected;  // the forward pass's result

  const char* forward_name() const override { return "deform_attention"; }

  void read(NamedOptions& named) override {
    shapes_ = named.list("shapes");
    auto points = named.optional_list("points");
    options.mode = named.choice("mode", kModes);
    options.softmax = named.flag("softmax");
    read_more(named);

    require(shapes_.size() % 2 == 0, "shapes must hold a height and a width for each level, got ",
            shapes_.size(), " numbers");
    options.levels = shapes_.size() / 2, options.shapes = shapes_.data();
    if (!points) return;
    require(std::ssize(*points) == options.levels, "points has ", points->size(),
            " counts, but shapes has ", options.levels, " levels");
    counts_ = std::move(*points);
    counts_.push_back(0);  // so that an empty list is not null
    options.points = counts_.data();
  }

  virtual void read_more(NamedOptions&) {}

  void check() override {
    require(options.mode == PYOPS_ATTENTION_BILINEAR || options.mode == PYOPS_ATTENTION_DISCRETE,
            "mode must be a PYOPS_ATTENTION_* value, got ", options.mode);
    require(options.levels >= 0, "levels must not be negative, got ", options.levels);
    require(options.shapes || options.levels == 0, "shapes must not be null");
    check_tensors();
    check_levels();
    expected = Tensor::dense("the result", value.dtype,
                             {value.shape[0], locations.shape[1], heads() * value.shape[3]});
  }

  int64_t heads() const { return value.shape[2]; }
  int64_t points() const { return weights.shape.from(3).product(); }

  // The dtype in which kernels take the value, if its numbers need at least `narrowest`.
  DType working_dtype(DType narrowest) const {
    const auto is_long = [](const AttentionLevel& level) {
      return std::max(level.height, level.width) > kLongestFloatAxis;
    };
    const int64_t items = std::max(value.shape[1], heads() * std::max(points(), value.shape[3]));
    const bool wide = locations.dtype == DType::f64 || weights.dtype == DType::f64 ||
                      items >= Attention::kFloatLimit || locations.shape[1] >= 1 << 30 ||
                      std::ranges::any_of(levels_, is_long);
    return wide ? DType::f64 : narrowest;
  }

  Attention attention(Call& call, DType dtype) const {
    const bool usable = call.is_resident(value) && value.dtype == dtype &&
                        (value.strides[3] == 1 || value.shape[3] == 1) &&
                        std::abs(value.strides[1]) < Attention::kFloatLimit;
    const Tensor pixels = usable ? value : call.copy(value, dtype, Order::channels_first);
    const auto stored = [&](const Tensor& tensor) {
      return storage_dtype(tensor.dtype, dtype, sum_dtype(dtype));
    };
    Array pairs = call.array(locations, stored(locations));
    if (reinterpret_cast<std::uintptr_t>(pairs.data) % (2 * size_of(pairs.dtype)) != 0) {
      pairs.data = call.copy(locations, pairs.dtype, Order::channels_first).data;
    }
    return {.batch = value.shape[0],
            .queries = locations.shape[1],
            .heads = heads(),
            .channels = value.shape[3],
            .pixels = value.shape[1],
            .points = points(),
            .levels = levels_.data(),
            .level_count = std::ssize(levels_),
            .value = {pixels.data, dtype},
            .batch_stride = pixels.strides[0],
            .pixel_stride = pixels.strides[1],
            .head_stride = pixels.strides[2],
            .locations = pairs,
            .weights = call.array(weights, stored(weights)),
            .discrete = options.mode == PYOPS_ATTENTION_DISCRETE,
            .softmax = options.softmax != 0};
  }

 private:
  void check_tensors() const {
    require(value.rank() == 4, "value must have shape (N, S, M, D), got ", value.shape);
    const int rank = options.points ? 5 : 6;
    require(locations.rank() == rank && locations.shape[rank - 1] == 2,
            "locations must have shape ",
            options.points ? "(N, Q, M, K, 2) if points is given"
                           : "(N, Q, M, L, P, 2), or (N, Q, M, K, 2) with points",
            ", got ", locations.shape);
    require(locations.shape[0] == value.shape[0], "locations has a batch of ", locations.shape[0],
            ", but value has ", value.shape[0]);
    require(locations.shape[2] == heads(), "locations has ", locations.shape[2],
            " heads, but value has ", heads());
    require(options.points || locations.shape[3] == options.levels, "locations has ",
            locations.shape[3], " levels, but shapes has ", options.levels);
    weights.expect_shape(locations.shape.slice(0, rank - 1));
    for (const Tensor* tensor : {&value, &locations, &weights}) tensor->expect_floating();
  }

  void check_levels() {
    int64_t pixels = 0, counted = 0;
    for (int64_t l = 0; l < options.levels; ++l) {
      const int64_t height = options.shapes[2 * l], width = options.shapes[2 * l + 1];
      const int64_t count = options.points ? options.points[l] : locations.shape[4];
      require(height > 0 && width > 0, "shapes must be positive, got ", Dims{height, width},
              " for level ", l);
      require(count >= 0, "points must not be negative, got ", count, " for level ", l);
      require(height <= (kMaxElements - pixels) / width, "shapes add up to over 2^48 pixels, but ",
              "value has ", value.shape[1]);
      require(count <= kMaxElements - counted, "points add up to over 2^48");
      levels_.push_back({height, width, pixels, counted, count});
      pixels += height * width, counted += count;
    }
    require(pixels == value.shape[1], "shapes add up to ", pixels, " pixels, but value has ",
            value.shape[1]);
    require(counted == points(), "points add up to ", counted, ", but locations has ", points());
  }

  std::vector<int64_t> shapes_, counts_;  // of options that came by name
  std::vector<AttentionLevel> levels_;
};

struct Forward : Attending {
  Tensor& output = result();

  void check() override {
    Attending::check();
    output = expected;
  }

  void compute(Call& call) override {
    if (output.empty() || weights.empty()) return call.clear(results());
    const DType dtype = working_dtype(value.dtype);
    call.run(DeformAttention{attention(call, dtype), call.result_array(output, dtype)});
  }
};

struct Backward : Attending {
  Tensor& grad_output = upstream();
  Tensor& grad_value = gradient(value, Layout::contiguous);
  Tensor& grad_locations = gradient(locations, Layout::contiguous);
  Tensor& grad_weights = gradient(weights, Layout::contiguous);

  void read_more(NamedOptions& named) override {
    options.deterministic = named.flag("deterministic");
  }

  void check() override {
    Attending::check();
    grad_output.expect_shape(expected.shape);
    grad_output.expect_floating();
  }

  void compute(Call& call) override {
    if (grad_output.empty() || weights.empty()) return call.clear(results());
    if (options.mode == PYOPS_ATTENTION_DISCRETE) {
      call.clear({&grad_locations, 1});
      grad_locations = {};
      if (!grad_value && !grad_weights) return;
    }

    const DType dtype = working_dtype(backward_dtype(value.dtype));
    DeformAttentionBackward request{attention(call, dtype), call.array(grad_output, dtype)};
    request.grad_value = call.result_array(grad_value, dtype);
    request.grad_locations = call.result_array(grad_locations, request.locations.dtype);
    request.grad_weights =
        call.result_array(grad_weights, request.softmax ? sum_dtype(dtype) : request.weights.dtype);
    request.deterministic = options.deterministic;
    call.run(request);
  }
};

}  // namespace

constinit const Operator pyops::kDeformAttention =
    make_operator<Forward, Backward>("deform_attention");

pyops_status pyops_deform_attention_layout(const Options* options, const pyops_tensor* value,
                                           const pyops_tensor* locations,
                                           const pyops_tensor* weights, pyops_layout* output) {
  return query_layout<Forward>(options, {value, locations, weights}, output);
}

pyops_status pyops_deform_attention(const pyops_context* context, const Options* options,
                                    const pyops_tensor* value, const pyops_tensor* locations,
                                    const pyops_tensor* weights, const pyops_tensor* output) {
  return run_once<Forward>(context, options, {value, locations, weights}, {output});
}

pyops_status pyops_deform_attention_backward(
    const pyops_context* context, const Options* options, const pyops_tensor* grad_output,
    const pyops_tensor* value, const pyops_tensor* locations, const pyops_tensor* weights,
    const pyops_tensor* grad_value, const pyops_tensor* grad_locations,
    const pyops_tensor* grad_weights) {
  return run_once<Backward>(context, options, {grad_output, value, locations, weights},
                            {grad_value, grad_locations, grad_weights});
}
