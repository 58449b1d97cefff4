#include "ops/axes.hpp"

#include <climits>
#include <cstdlib>
#include <utility>

namespace pyops {
namespace {

// A point that reads across the grain of an image costs about as much as copying this many pixels.
constexpr int64_t kPixelsPerPoint = 16;

struct WindowAxis {
  Window window;
  int64_t pixels = 1, windows = 1;

  bool is_one_window() const {
    const bool gapless = window.dilation == 1 || pixels == 1;
    return windows == 1 && gapless && window.position(0, window.kernel - 1) >= pixels - 1;
  }

  // Whether its windows, over rows of `row` pixels, are runs of a length that a Window holds.
  bool can_absorb(int64_t row) const {
    return window.dilation == 1 &&
           std::max({window.kernel, window.stride, window.padding}) <= INT32_MAX / row;
  }

  WindowAxis absorbing(int64_t row) const {
    return {
        {window.kernel * row, window.stride * row, window.padding * row}, pixels * row, windows};
  }
};

void reshape(Image& image, const WindowAxis (&axes)[3], int64_t WindowAxis::* length) {
  for (int a = 0; a < 3; ++a) image.size[a] = axes[a].*length;
  for (int a = 1; a < 3; ++a) image.stride[a] = image.stride[a - 1] * image.size[a - 1];
}

// The axes of an (N, C, ...) tensor, with the spatial ones from the outermost in memory to the
// innermost. Those that are broadcast or of length 1 keep their places.
Dims axes_by_stride(const Tensor& tensor) {
  Dims axes = memory_order(tensor.rank(), Order::channels_first);
  const auto stride = [&](int i) {
    return tensor.shape[axes[i]] > 1 ? std::abs(tensor.strides[axes[i]]) : 0;
  };
  for (int i = 2; i < axes.rank; ++i) {
    for (int j = i + 1; j < axes.rank; ++j) {
      if (stride(i) > 0 && stride(i) < stride(j)) std::swap(axes[i], axes[j]);
    }
  }
  return axes;
}

// A copy of a tensor that is broadcast could be far larger than it.
bool is_worth_transposing(const Tensor& tensor) {
  for (int a = 0; a < tensor.rank(); ++a) {
    if (tensor.shape[a] > 1 && tensor.strides[a] == 0) return false;
  }
  return !std::ranges::is_sorted(axes_by_stride(tensor));
}

Tensor permuted(const Tensor& tensor, const Dims& axes) {
  Tensor view = tensor;
  for (int i = 0; i < axes.rank; ++i) {
    view.shape[i] = tensor.shape[axes[i]], view.strides[i] = tensor.strides[axes[i]];
  }
  return view;
}

// An image one pixel wide with gaps between its rows must be copied to become a row. Where it
// shrinks far, that costs more than the resize. A CPU is fast on a column only with two taps.
bool stays_a_column(const Call& call, const ResizeAxis& y, const Tensor& source,
                    const Tensor& target) {
  constexpr int64_t kSparse = 8;
  const Image image = source.image();
  const bool skips_rows = y.has_two_taps() && y.step >= kSparse && is_floating(source.dtype);
  return (source.device.type == PYOPS_DEVICE_CUDA || skips_rows) && call.is_resident(source) &&
         image.size[0] == 1 && image.stride[0] != 1 && !image.channels_last() &&
         target.bytes() <= source.bytes() / kSparse;
}

// A resize's own axes count from x.
void permute(ResizeAxis (&axis)[3], const Dims& axes) {
  const ResizeAxis before[] = {axis[0], axis[1], axis[2]};
  const int last = axes.rank - 1;
  for (int i = 2; i <= last; ++i) axis[last - i] = before[last - axes[i]];
}

void fill_inner_axes(ResizeAxis (&axis)[3], Image& source, Image& target) {
  int kept = 0;
  for (int a = 0; a < 3; ++a) {
    if (axis[a].input == 1 && axis[a].output == 1) continue;
    axis[kept] = axis[a];
    for (Image* image : {&source, &target}) {
      image->size[kept] = image->size[a], image->stride[kept] = image->stride[a];
    }
    ++kept;
  }
  const bool has_signals = kept == 1 && !source.channels_last();
  for (Image* image : {&source, &target}) {
    for (int a = kept; a < 3; ++a) {
      image->size[a] = 1, image->stride[a] = image->stride[a - 1] * image->size[a - 1];
    }
    if (!has_signals) continue;
    const bool of_channels = image->channels > 1;
    std::swap(image->size[1], of_channels ? image->channels : image->batch);
    image->stride[1] = of_channels ? image->channel_stride : image->batch_stride;
    image->channel_stride = image->stride[2] = image->stride[1] * image->size[1];
    if (image->batch == 1) image->batch_stride = image->channel_stride;
  }
  for (int a = kept; a < 3; ++a) axis[a] = {source.size[a], source.size[a]};
}

}  // namespace

void merge_window_axes(Window (&window)[3], Image& whole, std::initializer_list<Image*> pooled) {
  WindowAxis axes[3];
  for (int a = 0, kept = 0; a < 3; ++a) {
    WindowAxis axis{window[a], whole.size[a], (*pooled.begin())->size[a]};
    if (axis.is_one_window() && axis.pixels == 1) continue;
    if (axis.is_one_window() && axis.pixels <= INT32_MAX) axis.window = {axis.pixels, axis.pixels};
    if (kept > 0 && axes[kept - 1].is_one_window() && axis.can_absorb(axes[kept - 1].pixels)) {
      axis = axis.absorbing(axes[--kept].pixels);
    }
    axes[kept++] = axis;
  }
  for (int a = 0; a < 3; ++a) window[a] = axes[a].window;
  reshape(whole, axes, &WindowAxis::pixels);
  for (Image* image : pooled) {
    if (*image) reshape(*image, axes, &WindowAxis::windows);
  }
}

Image image_to_sample(Call& call, const Tensor& input, DType dtype, int64_t points) {
  const int64_t pixels = input.shape[0] * input.shape.from(2).product();
  if (pixels <= kPixelsPerPoint * points && is_worth_transposing(input)) {
    return call.copy(input, dtype, input.order()).image();
  }
  return call.image(input, dtype, Form::any);
}

ResizedImages images_to_resize(Call& call, ResizeAxis (&axis)[3], Tensor source, Tensor target) {
  if (is_worth_transposing(source)) {
    const Dims axes = axes_by_stride(source);
    if (target.bytes() < source.bytes() || axes == axes_by_stride(target)) {
      source = permuted(source, axes), target = permuted(target, axes);
      permute(axis, axes);
    } else {
      source = call.copy(source, source.dtype, target.order());
    }
  }
  if (stays_a_column(call, axis[1], source, target)) {
    Image column = source.image();
    column.stride[0] = 1;
    return {column, call.result_image(target, source.dtype, Order::channels_first)};
  }
  Image from = call.image(source, source.dtype, Form::linear, target.order());
  Image to = call.result_image(target, source.dtype,
                               from.channels_last() ? Order::channels_last : Order::channels_first);
  fill_inner_axes(axis, from, to);
  return {from, to};
}

}  // namespace pyops
