#include "cpu/grid_sample/sweep.hpp"
#include <cstdlib>
namespace pyops::cpu::grid {
namespace {
int knob(const char* n, int d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}

// Long enough for a plane's rows to stream, and short enough for the groups to stay in L1.
constexpr int kPlanarTile = 512;
// A copy is sampled into planes, which want long runs of points; the input into pixels, which want
// all their channels together.
constexpr int kCopyChunk = 32, kPixelChunk = 256, kChannelsTile = 256;
// Images are copied in rounds that stay in the L3 cache until they are sampled.
constexpr int64_t kRoundBytes = 8 << 20;
// A thread copies this many pixels at a time.
constexpr int64_t kCopyRun = 1024;

int64_t padded_channels(const Image& input) {
  return round_up(input.channels, kVectorBytes / size_of(sum_dtype(input.dtype)));
}

// With channels in lanes a tap costs a fraction of what it does in a plane, but the copy and the
// transposition of the result cost about as much as two taps for each pixel and point.
bool copy_pays(const GridSampler& sampler) {
  const Image& input = sampler.input;
  if (input.channels_last() || !is_floating(input.dtype) || sampler.mode == Mode::nearest)
    return false;
  if (input.stride[0] != 1 || input.pixels() == 1 || input.channels > (1 << 20)) return false;
  if (input.channels < 8 || input.pixels() * padded_channels(input) > INT32_MAX) return false;
  const int64_t images = input.batch_stride ? input.batch : 1,
                points = input.batch * sampler.points();
  // The copy may be as large as the input and the result together.
  if (input.pixels() * padded_channels(input) > (images * input.pixels() + points) * input.channels)
    return false;
  const int side = taps_of(sampler.mode), taps = side * side * (sampler.dims == 3 ? side : 1);
  return points * taps >= knob("K_PAYS", 6) * images * input.pixels();
}

template <class Real>
void copy_images(const Image& input, int64_t first, int64_t images, const Image& copy) {
  // Rows that follow each other in memory count as one.
  int64_t size[3] = {input.size[0], input.size[1], input.size[2]};
  for (int a = 1; a < 3 && (size[a] == 1 || input.stride[a] == size[0]); ++a)
    size[0] *= std::exchange(size[a], 1);
  const int64_t runs = divide_up(size[0], kCopyRun), rows = size[1] * size[2],
                tasks = images * rows * runs;
  const int team = team_size(tasks, images * input.pixels() * input.channels);
  parallel_for(team, tasks, [&](int64_t task, int) {
    const int64_t x = task % runs * kCopyRun, row = task / runs % rows, n = task / runs / rows;
    const Strip from = strip_of(input, first + n, 0, x)
                           .from(row % size[1] * input.stride[1] + row / size[1] * input.stride[2]);
    Real* to = copy.as<Real>() + n * copy.batch_stride + (row * size[0] + x) * copy.stride[0];
    read_pixels(from, Pixels<Real>{to, int(input.channels), int(copy.stride[0]),
                                   std::min(kCopyRun, size[0] - x)});
  });
}

}  // namespace

Source::Source(const Context& context, const GridSampler& sampler)
    : input_(sampler.input), image_(sampler.input), round_(input_.batch) {
  if (copy_pays(sampler)) {
    image_.dtype = sum_dtype(input_.dtype);
    image_.channel_stride = 1;
    int64_t elements = padded_channels(input_);
    for (int a = 0; a < 3; elements *= image_.size[a++]) image_.stride[a] = elements;
    const int64_t bytes = elements * size_of(image_.dtype);
    if (input_.batch_stride) {
      image_.batch_stride = elements;
      round_ = std::clamp<int64_t>(knob("K_ROUND", kRoundBytes) / bytes, 1, input_.batch);
    }
    copy_ = Workspace<char>(context, input_.batch_stride ? round_ * bytes : bytes);
    image_.data = copy_.get();
  }
  chunk_ =
      static_cast<int>(std::min<int64_t>(input_.channels, copy_.get() ? kCopyChunk : kPixelChunk));
  const int fitting =
      kStagedValues / round_up(chunk_, kLanes<float>) / kLanes<float> * kLanes<float>;
  tile_points_ =
      channels_in_lanes() ? std::min(kChannelsTile, fitting) : knob("K_TILE", kPlanarTile);
}

int64_t Source::load(int64_t batch) {
  const int64_t images = std::min(round_, input_.batch - batch);
  if (copy_.get()) {
    first_ = batch;
    const auto copy = image_.dtype == DType::f64 ? copy_images<double> : copy_images<float>;
    copy(input_, batch, input_.batch_stride ? images : 1, image_);
  }
  return images;
}

int64_t Source::last_safe_origin(const Footprint& footprint, int lanes) const {
  int64_t last = copy_.get() ? 0 : image_.channels - round_up(image_.channels, lanes);
  for (int a = 0; a < 3; ++a) last += std::max<int64_t>((image_.size[a] - 1) * image_.stride[a], 0);
  return last - footprint.span;
}

}  // namespace pyops::cpu::grid
