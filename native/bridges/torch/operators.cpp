// PyTorch's and torchvision's operators, in terms of pyops' passes.
//
// Each function has its operator's arguments, and gives the stock kernel's dtypes and strides.
// libpyops does the checking, so a function itself declines only what libpyops would accept or
// misread: an option that pyops lacks, or a call that PyTorch rejects.
#include <algorithm>
#include <cmath>

#include "replacement.hpp"

namespace pyops::bridge {
namespace {

// The reasons. pyops/torch/_run.py has the same words.
constexpr char kInvalid[] = "invalid call";
constexpr char kDtype[] = "dtype";
constexpr char kEmpty[] = "empty tensor";
constexpr char kScale[] = "scale_factor";
constexpr char kCapture[] = "CUDA graph capture";

// An option points to its value, so a temporary one lasts only for its statement.
pyops_option option(const char* name, const int64_t& value) {
  return {name, PYOPS_INT, PYOPS_SCALAR, &value};
}
pyops_option option(const char* name, std::span<const int64_t> values) {
  return {name, PYOPS_INT, static_cast<int32_t>(values.size()), values.data()};
}
pyops_option option(const char* name, const char* word) {
  return {name, PYOPS_WORD, PYOPS_SCALAR, word};
}

// Stands for an option that is left out, at the end of a list.
constexpr pyops_option kNone{};

Results run(const char* pass, const Arguments& arguments,
            std::initializer_list<pyops_option> options, std::initializer_list<Form> forms) {
  const auto count = std::ranges::count_if(options, &pyops_option::name);
  pyops_torch_recipe recipe{pass, options.begin(), static_cast<int32_t>(count)};
  std::ranges::copy(forms, recipe.forms);
  return bridge::run(recipe, arguments);
}

// The reason to decline tensors that should all have elements of one floating type, if any.
const char* unfit(std::initializer_list<const View*> tensors) {
  for (const View* tensor : tensors) {
    if (!tensor) continue;
    if (!tensor->is_floating() || !tensor->has_dtype((*tensors.begin())->dtype)) return kDtype;
    if (tensor->elements() == 0) return kEmpty;
  }
  return nullptr;
}

// ---- grid_sample ----

// In the order of PyTorch's codes.
constexpr const char* kModes[] = {"bilinear", "nearest", "bicubic"};
constexpr const char* kPaddings[] = {"zeros", "border", "reflection"};

bool is_sampling(int dims, const View& input, const View& grid, int64_t mode, int64_t padding) {
  return input.ndim == dims + 2 && grid.ndim == dims + 2 && input.shape[0] == grid.shape[0] &&
         mode >= 0 && mode < (dims == 2 ? 3 : 2) && padding >= 0 && padding < 3;
}

template <int kDims>
Answer sample(const View& input, const View& grid, int64_t mode, int64_t padding,
              bool align_corners) {
  if (const char* reason = unfit({&input, &grid})) return reason;
  if (!is_sampling(kDims, input, grid, mode, padding)) return kInvalid;
  return run("grid_sample", {&input, &grid},
             {option("mode", kModes[mode]), option("padding_mode", kPaddings[padding]),
              option("align_corners", align_corners)},
             {kContiguous});
}

template <int kDims>
Answer sample_backward(const View& grad_output, const View& input, const View& grid, int64_t mode,
                       int64_t padding, bool align_corners, const List& needs) {
  if (const char* reason = unfit({&grad_output, &input, &grid})) return reason;
  if (!is_sampling(kDims, input, grid, mode, padding) || needs.length != 2) return kInvalid;
  const auto form = [&](int i) { return needs.values[i] ? kContiguous : kUnwanted; };
  Results grads = run(
      "grid_sample_backward", {&grad_output, &input, &grid},
      {option("mode", kModes[mode]), option("padding_mode", kPaddings[padding]),
       option("align_corners", align_corners), option("deterministic", pytorch->deterministic())},
      {form(0), form(1)});
  // The stock kernel always has this gradient, and its callers count on a tensor.
  if (!grads[1]) grads[1] = zeros_like(grid);
  return grads;
}

// On CUDA, grid_sampler sends bilinear calls with zeros and aligned corners to cuDNN.
Answer cudnn_sample(const View& input, const View& grid) {
  return sample<2>(input, grid, 0, 0, true);
}

Answer cudnn_sample_backward(const View& input, const View& grid, const View& grad_output) {
  return sample_backward<2>(grad_output, input, grid, 0, 0, true, {2, {true, true}});
}

// ---- interpolate ----

using Scale = std::optional<double>;

struct Mode {
  const char* name;
  bool antialias = false;
  bool follows_upstream = false;  // in the layout of its gradient, which is otherwise contiguous
};

constexpr Mode kLinear{"linear", false, true}, kSmoothLinear{"linear", true, true};
constexpr Mode kCubic{"cubic"}, kSmoothCubic{"cubic", true}, kLanczos{"lanczos", true};
constexpr Mode kNearest{"nearest"}, kNearestExact{"nearest-exact"};

template <const Mode& kMode>
constexpr bool kIsNearest = &kMode == &kNearest || &kMode == &kNearestExact;

// The sizes set the step between samples, unless corners are not aligned and there are scales.
template <std::size_t kDims>
struct Scales {
  Scales(std::span<const int64_t> input, std::span<const int64_t> output, bool align_corners,
         bool nearest, const std::array<Scale, kDims>& given) {
    const auto counts = [](Scale scale) { return scale > 0; };
    if (align_corners || std::ranges::none_of(given, counts)) return;
    used = true;
    for (std::size_t i = 0; i < kDims; ++i) {
      values[i] = given[i].value_or(0);
      // PyTorch's kernels differ on whether the scale counts for these sizes.
      const bool ambiguous = (output[i] == input[i] && values[i] != 1) ||
                             (nearest && output[i] == 2 * input[i] && values[i] != 2);
      usable &= !ambiguous && std::floor(input[i] * values[i]) == output[i];
    }
  }

  pyops_option as_option() const { return {"scale_factor", PYOPS_FLOAT, kDims, values}; }

  double values[kDims];
  bool used = false, usable = true;
};

// PyTorch interpolates bytes in fixed point, and their levels would change.
template <const Mode& kMode, class... Axes>
Answer resize(const View& input, const List& size, bool align_corners, Axes... given) {
  constexpr std::size_t kDims = sizeof...(Axes);
  const bool labels = kIsNearest<kMode> && input.has_dtype({PYOPS_UINT, 8}) && input.elements() > 0;
  if (const char* reason = labels ? nullptr : unfit({&input})) return reason;
  if (input.ndim != kDims + 2 || size.length != kDims) return kInvalid;
  const Scales<kDims> scales(input.sizes().last(kDims), size.span(), align_corners,
                             kIsNearest<kMode>, {given...});
  if (!scales.usable) return kScale;
  return run("resize", {&input},
             {option("mode", kMode.name), option("antialias", kMode.antialias),
              option("align_corners", align_corners),
              scales.used ? scales.as_option() : option("size", size.span())},
             {input.suggested_form()});
}

template <const Mode& kMode, class... Axes>
Answer resize_backward(const View& grad_output, const List& size, const List& input_shape,
                       bool align_corners, Axes... given) {
  constexpr std::size_t kDims = sizeof...(Axes);
  if (const char* reason = unfit({&grad_output})) return reason;
  if (grad_output.ndim != kDims + 2 || input_shape.length != kDims + 2 ||
      !std::ranges::equal(grad_output.sizes().last(kDims), size.span())) {
    return kInvalid;
  }
  const Scales<kDims> scales(input_shape.span().last(kDims), size.span(), align_corners,
                             kIsNearest<kMode>, {given...});
  if (!scales.usable) return kScale;
  const bool follows = kMode.follows_upstream || (kIsNearest<kMode> && kDims == 2);
  return run("resize_backward", {&grad_output},
             {option("mode", kMode.name), option("antialias", kMode.antialias),
              option("align_corners", align_corners), option("input_shape", input_shape.span()),
              scales.used ? scales.as_option() : kNone},
             {follows ? grad_output.suggested_form() : kContiguous});
}

template <const Mode& kMode, class... Axes>
Answer pick(const View& input, const List& size, Axes... given) {
  return resize<kMode>(input, size, false, given...);
}

template <const Mode& kMode, class... Axes>
Answer pick_backward(const View& grad_output, const List& size, const List& input_shape,
                     Axes... given) {
  return resize_backward<kMode>(grad_output, size, input_shape, false, given...);
}

// The mode "area" is adaptive average pooling, whose batch axis may be missing.
template <int kDims>
Answer average(const char* pass, const View& first, const View& input, const pyops_option& size) {
  if (const char* reason = unfit({&first, &input})) return reason;
  const bool batched = input.ndim == kDims + 2;
  const char* layout = (kDims == 2 ? "NCHW" : "NCDHW") + !batched;
  return run(pass, {&first}, {option("mode", "area"), option("layout", layout), size},
             {kDims == 2 && batched ? input.suggested_form() : kContiguous});
}

template <int kDims>
Answer area(const View& input, const List& size) {
  return average<kDims>("resize", input, input, option("size", size.span()));
}

template <int kDims>
Answer area_backward(const View& grad_output, const View& input) {
  return average<kDims>("resize_backward", grad_output, input,
                        option("input_shape", input.sizes()));
}

// ---- max_unpool ----

// PyTorch's kernels are not told the pooling window. To pyops' it is a hint that only affects
// speed, so this is the likeliest one that gives the sizes.
struct GuessedWindow {
  GuessedWindow(std::span<const int64_t> pooled, std::span<const int64_t> size) {
    for (std::size_t i = 0; i < size.size(); ++i) {
      const int64_t length = std::clamp<int64_t>(size[i], 1, INT32_MAX);
      stride[i] = std::max<int64_t>((length + pooled[i] / 2) / pooled[i], 1);
      const int64_t excess = length - stride[i] * pooled[i];
      kernel[i] = stride[i] + std::abs(excess);
      padding[i] = std::max<int64_t>(-excess, 0);
    }
  }

  int64_t kernel[3], stride[3], padding[3];
};

Answer unpool(std::size_t dims, const View& input, const View& indices, const List& size,
              Form form) {
  if (const char* reason = unfit({&input})) return reason;
  if (!indices.has_dtype({PYOPS_INT, 64})) return kDtype;
  if (size.length != dims || input.sizes().size() <= dims) return kInvalid;
  if (is_capturing(input)) return kCapture;  // Checking the indices waits for the device.
  const GuessedWindow window(input.sizes().last(dims), size.span());
  return run("max_unpool", {&input, &indices},
             {option("kernel_size", {window.kernel, dims}), option("stride", {window.stride, dims}),
              option("padding", {window.padding, dims}), option("output_size", size.span()),
              option("deterministic", pytorch->deterministic())},
             {form});
}

// Of the stock kernels, only this one on the CPU keeps a channels-last layout.
Answer unpool2d(const View& input, const View& indices, const List& size) {
  const bool keeps = input.device.type == PYOPS_DEVICE_CPU;
  return unpool(2, input, indices, size, keeps ? input.suggested_form() : kContiguous);
}

Answer unpool3d(const View& input, const View& indices, const List& size, const List& stride,
                const List& padding) {
  if (stride.length != 3 || padding.length != 3 || std::ranges::min(stride.span()) < 1) {
    return kInvalid;
  }
  return unpool(3, input, indices, size, kContiguous);
}

// ---- cross ----

Answer cross(const View& x, const View& y, int64_t axis) {
  if (!x.has_dtype(y.dtype)) return kDtype;
  if (x.elements() == 0 || y.elements() == 0) return kEmpty;
  if (x.ndim != y.ndim) return kInvalid;
  return run("cross", {&x, &y}, {option("axis", axis)}, {kContiguous});
}

// ---- deform_conv2d ----

// libpyops works out both kinds of groups from the shapes.
bool has_groups(const View& input, const View& weight, const View& offset, int64_t groups,
                int64_t offset_groups) {
  if (input.ndim != 4 || weight.ndim != 4 || offset.ndim != 4) return false;
  return input.shape[1] / weight.shape[1] == groups &&
         offset.shape[1] / (2 * weight.shape[2] * weight.shape[3]) == offset_groups;
}

Answer deform(const View& input, const View& weight, const View& offset, const View& mask,
              const View& bias, int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w,
              int64_t dilation_h, int64_t dilation_w, int64_t groups, int64_t offset_groups,
              bool use_mask) {
  const View* used_mask = use_mask ? &mask : nullptr;
  if (const char* reason = unfit({&input, &weight, &offset, &bias, used_mask})) return reason;
  if (!has_groups(input, weight, offset, groups, offset_groups)) return kInvalid;
  return run("deform_conv", {&input, &offset, &weight, &bias, used_mask},
             {option("stride", std::array{stride_h, stride_w}),
              option("padding", std::array{pad_h, pad_w}),
              option("dilation", std::array{dilation_h, dilation_w})},
             {kContiguous});
}

Answer deform_backward(const View& grad_output, const View& input, const View& weight,
                       const View& offset, const View& mask, const View& bias, int64_t stride_h,
                       int64_t stride_w, int64_t pad_h, int64_t pad_w, int64_t dilation_h,
                       int64_t dilation_w, int64_t groups, int64_t offset_groups, bool use_mask) {
  const View* used_mask = use_mask ? &mask : nullptr;
  if (const char* reason = unfit({&grad_output, &input, &weight, &offset, &bias, used_mask})) {
    return reason;
  }
  if (!has_groups(input, weight, offset, groups, offset_groups)) return kInvalid;
  Results grads =
      run("deform_conv_backward", {&grad_output, &input, &offset, &weight, &bias, used_mask},
          {option("stride", std::array{stride_h, stride_w}),
           option("padding", std::array{pad_h, pad_w}),
           option("dilation", std::array{dilation_h, dilation_w}),
           option("deterministic", pytorch->deterministic())},
          {kContiguous, kContiguous, kContiguous, kContiguous, kContiguous});
  enum { kInput, kOffset, kWeight, kBias, kMask };
  if (!use_mask) grads[kMask] = zeros_like(mask);
  std::swap(grads[kOffset], grads[kWeight]);  // into torchvision's order
  std::swap(grads[kBias], grads[kMask]);
  return grads;
}

Replacement* const kReplacements[] = {
    replace<sample<2>>("aten::grid_sampler_2d"),
    replace<sample<3>>("aten::grid_sampler_3d"),
    replace<cudnn_sample>("aten::cudnn_grid_sampler"),
    replace<sample_backward<2>>("aten::grid_sampler_2d_backward"),
    replace<sample_backward<3>>("aten::grid_sampler_3d_backward"),
    replace<cudnn_sample_backward>("aten::cudnn_grid_sampler_backward"),
    replace<&resize<kLinear, Scale>>("aten::upsample_linear1d"),
    replace<&resize_backward<kLinear, Scale>>("aten::upsample_linear1d_backward"),
    replace<&resize<kLinear, Scale, Scale>>("aten::upsample_bilinear2d"),
    replace<&resize_backward<kLinear, Scale, Scale>>("aten::upsample_bilinear2d_backward"),
    replace<&resize<kLinear, Scale, Scale, Scale>>("aten::upsample_trilinear3d"),
    replace<&resize_backward<kLinear, Scale, Scale, Scale>>("aten::upsample_trilinear3d_backward"),
    replace<&resize<kCubic, Scale, Scale>>("aten::upsample_bicubic2d"),
    replace<&resize_backward<kCubic, Scale, Scale>>("aten::upsample_bicubic2d_backward"),
    replace<&resize<kSmoothLinear, Scale, Scale>>("aten::_upsample_bilinear2d_aa"),
    replace<&resize_backward<kSmoothLinear, Scale, Scale>>(
        "aten::_upsample_bilinear2d_aa_backward"),
    replace<&resize<kSmoothCubic, Scale, Scale>>("aten::_upsample_bicubic2d_aa"),
    replace<&resize_backward<kSmoothCubic, Scale, Scale>>("aten::_upsample_bicubic2d_aa_backward"),
    replace<&resize<kLanczos, Scale, Scale>>("aten::_upsample_lanczos2d_aa"),
    replace<&resize_backward<kLanczos, Scale, Scale>>("aten::_upsample_lanczos2d_aa_backward"),
    replace<&pick<kNearest, Scale>>("aten::upsample_nearest1d"),
    replace<&pick_backward<kNearest, Scale>>("aten::upsample_nearest1d_backward"),
    replace<&pick<kNearest, Scale, Scale>>("aten::upsample_nearest2d"),
    replace<&pick_backward<kNearest, Scale, Scale>>("aten::upsample_nearest2d_backward"),
    replace<&pick<kNearest, Scale, Scale, Scale>>("aten::upsample_nearest3d"),
    replace<&pick_backward<kNearest, Scale, Scale, Scale>>("aten::upsample_nearest3d_backward"),
    replace<&pick<kNearestExact, Scale>>("aten::_upsample_nearest_exact1d"),
    replace<&pick_backward<kNearestExact, Scale>>("aten::_upsample_nearest_exact1d_backward"),
    replace<&pick<kNearestExact, Scale, Scale>>("aten::_upsample_nearest_exact2d"),
    replace<&pick_backward<kNearestExact, Scale, Scale>>(
        "aten::_upsample_nearest_exact2d_backward"),
    replace<&pick<kNearestExact, Scale, Scale, Scale>>("aten::_upsample_nearest_exact3d"),
    replace<&pick_backward<kNearestExact, Scale, Scale, Scale>>(
        "aten::_upsample_nearest_exact3d_backward"),
    replace<area<2>>("aten::_adaptive_avg_pool2d"),
    replace<area_backward<2>>("aten::_adaptive_avg_pool2d_backward"),
    replace<area<3>>("aten::_adaptive_avg_pool3d"),
    replace<area_backward<3>>("aten::_adaptive_avg_pool3d_backward"),
    replace<unpool2d>("aten::max_unpool2d"),
    replace<unpool3d>("aten::max_unpool3d"),
    replace<cross>("aten::linalg_cross"),
    replace<deform>("torchvision::deform_conv2d"),
    replace<deform_backward>("torchvision::_deform_conv2d_backward"),
};

}  // namespace

std::span<Replacement* const> replacements() { return kReplacements; }

}  // namespace pyops::bridge
