// Chooses grid_sample's kernels, and the layout in which they see the image.
//
// The host never reads the grid, so whether its points are scattered is judged by its shape.
#include <algorithm>

#include "cuda/grid_sample/passes.hpp"
#include "cuda/operators.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {
namespace {

using namespace grid;

constexpr int kPackBytes = 16;
constexpr int64_t kNarrowLimit = 1 << 30;
constexpr int64_t kShortestSide = 24;  // of an output that counts as a picture
constexpr int64_t kManyChannels = 8;   // a sector of floats

int taps_per_point(const GridSampler& call) {
  const int side = taps_of(call.mode);
  return side * side * (call.dims == 3 ? side : 1);
}

double points_per_pixel(const GridSampler& call) {
  const int64_t sharers = call.input.batch_stride == 0 ? call.input.batch : 1;
  return double(call.points()) * sharers / call.input.pixels();
}

double taps_per_pixel(const GridSampler& call) {
  return points_per_pixel(call) * taps_per_point(call);
}

// Whether the output is a picture, rather than lists of queries with a few points each.
bool looks_like_warp(const GridSampler& call) {
  return std::min(call.size[0], call.size[1]) >= kShortestSide;
}

bool suits_pixel_kernels(const GridSampler& call) {
  const Image& input = call.input;
  return call.coordinate == DType::f32 && is_floating(input.dtype) && call.mode != Mode::nearest &&
         input.channels >= kManyChannels && input.channels * input.pixels() < kNarrowLimit;
}

bool is_in_packs(const Image& image, int count) {
  int64_t numbers = image.channels | image.batch_stride;
  for (int a = 0; a < 3; ++a) numbers |= image.size[a] > 1 ? image.stride[a] : 0;
  return image.channel_stride == 1 && numbers % count == 0 &&
         reinterpret_cast<std::uintptr_t>(image.data) % (count * size_of(image.dtype)) == 0;
}

// Two more passes over the image pay if it is read many times over. A scattered tap wastes most of
// a sector in each channel, so a few such taps are enough. The rows of a warp are seldom straight
// in a volume, which costs as much as repacking it for the forward pass in float, and more
// otherwise.
bool repacking_pays(const GridSampler& call, bool forward) {
  if (!looks_like_warp(call) || call.input.channel_stride == 1) return taps_per_pixel(call) >= 0.5;
  const bool bent = call.dims == 3 && (!forward || is_half(call.input.dtype));
  return points_per_pixel(call) >= (bent ? 0.5 : 2);
}

void copy_image(const Context& context, const Image& from, const Image& to) {
  Loops loops;
  const auto add = [&](int64_t size, int64_t source, int64_t destination) {
    const int last = loops.rank - 1;
    if (size == 1) return;
    if (last >= 0 && source == loops.size[last] * loops.source_stride[last] &&
        destination == loops.size[last] * loops.destination_stride[last]) {
      loops.size[last] *= size;
    } else {
      loops.size[loops.rank] = size, loops.source_stride[loops.rank] = source;
      loops.destination_stride[loops.rank++] = destination;
    }
  };
  const bool packed = to.channel_stride == 1;
  if (packed) add(to.channels, from.channel_stride, 1);
  for (int a = 0; a < 3; ++a) add(to.size[a], from.stride[a], to.stride[a]);
  if (!packed) add(to.channels, from.channel_stride, to.channel_stride);
  add(to.batch_stride ? to.batch : 1, from.batch_stride, to.batch_stride);
  if (loops.rank == 0) loops = {1, {1}, {1}, {1}};
  run(context, Copy{from, to, loops});
}

// A dense image in workspace, shaped as another.
struct Scratch : Image {
  Scratch() = default;

  // If `pack` is not 0, it is channels-last, with channels padded to a multiple of that.
  Scratch(const Context& context, const Image& like, DType type, int pack) : Image(like) {
    const int64_t padded = pack ? round_up(channels, pack) : channels;
    stride[0] = pack ? padded : 1, stride[1] = stride[0] * size[0], stride[2] = stride[1] * size[1];
    channel_stride = pack ? 1 : pixels();
    if (batch_stride != 0) batch_stride = padded * pixels();
    bytes = (batch_stride ? batch : 1) * padded * pixels() * size_of(type);
    memory = Workspace<char>(context, bytes);
    data = memory.get(), dtype = type;
  }

  static Scratch repacked(const Context& context, const Image& image, int pack) {
    Scratch scratch(context, image, image.dtype, pack);
    if (image.channels % pack) run(context, Clear{scratch.data, scratch.bytes});
    copy_image(context, image, scratch);
    return scratch;
  }

  std::size_t bytes = 0;
  Workspace<char> memory;
};

template <class Request>
Request countable(Request call) {
  const int64_t widest = std::max(call.input.batch, call.input.channels);
  if (widest * call.points() >= kNarrowLimit) call.coordinate = DType::f64;
  return call;
}

bool by_pixels(const GridSampler& call, int pack, bool forward) {
  return suits_pixel_kernels(call) &&
         (is_in_packs(call.input, pack) || repacking_pays(call, forward));
}

// The grid's gradient, and the input's by floating atomics. `turned` is for differentiate_pixels.
void differentiate(const Context& context, GridSampleBackward call, const Image& turned = {}) {
  const Image result = call.grad_input;
  const bool pixels = by_pixels(call, kQuad, false);
  Scratch input, sums;
  if (pixels && call.grad_grid && !is_in_packs(call.input, kQuad)) {
    call.input = input = Scratch::repacked(context, call.input, kQuad);
  }
  if (result) {
    std::size_t bytes = result.elements() * sizeof(float);
    if (result.dtype != DType::f32 || (pixels && !is_in_packs(result, kQuad))) {
      call.grad_input = sums =
          Scratch(context, result, DType::f32, pixels ? kQuad : result.channels_last());
      bytes = sums.bytes;
    }
    run(context, Clear{call.grad_input.data, bytes});
  }
  pixels ? differentiate_pixels(context, call, turned) : differentiate_planes(context, call);
  if (sums) copy_image(context, sums, result);
}

// Points in one long list are likely to be scattered, and a tile would then read its upstream
// gradients all over their planes. They are turned first, in passing if that is possible.
void differentiate_exactly(const Context& context, GridSampleBackward call) {
  const Image upstream = call.grad_output;
  Scratch turned;
  if (upstream.channels >= kManyChannels && !upstream.channels_last() &&
      call.size[1] * call.size[2] < kShortestSide) {
    Image shape = upstream;
    shape.batch_stride = 1;  // not shared
    turned = Scratch(context, shape, upstream.dtype, kQuad);
  }
  if (call.grad_grid) {
    GridSampleBackward slopes = call;
    slopes.grad_input = {};
    differentiate(context, slopes, turned);
  }
  if (turned) {
    if (!call.grad_grid || !by_pixels(call, kQuad, false)) copy_image(context, upstream, turned);
    call.grad_output = turned;
  }
  sum_tiles(context, call);
}

}  // namespace

void run(const Context& context, const GridSample& request) {
  GridSample call = countable(request);
  if (call.mode == Mode::nearest) return copy_nearest(context, call);
  const int pack = kPackBytes / size_of(call.input.dtype);
  if (!by_pixels(call, pack, true)) return sample_planes(context, call);
  Scratch input;
  if (!is_in_packs(call.input, pack))
    call.input = input = Scratch::repacked(context, call.input, pack);
  sample_pixels(context, call);
}

void run(const Context& context, const GridSampleBackward& request) {
  const GridSampleBackward call = countable(request);
  if (!call.grad_input) return differentiate(context, call);
  const bool single = call.coordinate == DType::f32;
  const bool few_points = single && call.grad_input.batch == call.input.batch &&
                          call.points() * taps_per_point(call) <= kFewTaps;
  // Float sums for a half image cost five times its own traffic, even where no tap lands.
  const bool sparse_half = is_half(call.input.dtype) && taps_per_pixel(call) < 0.25;
  if (few_points && (call.deterministic || sparse_half))
    return differentiate_few_points(context, call);
  call.deterministic || !single ? differentiate_exactly(context, call)
                                : differentiate(context, call);
}

}  // namespace pyops::cuda
