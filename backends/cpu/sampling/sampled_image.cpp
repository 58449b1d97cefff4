#include "cpu/sampling/sampled_image.hpp"

#include <vector>

#include "cpu/sampling/pixels.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::sampling {
namespace {

// The channels that are staged at a time. Samples of a copy go to planes, which want long runs of
// points. Those of a channels-last input go to pixels, which want all their channels together.
constexpr int kCopyChunk = 32, kPixelChunk = 256;
// Images are copied in rounds that stay in the L3 cache until they are sampled.
constexpr int64_t kRoundBytes = 8 << 20;
// A thread copies this many pixels at a time.
constexpr int64_t kCopyRun = 1024;
// An image up to this size stays in the L2 cache, however it is read.
constexpr int64_t kCachedBytes = 1 << 20;
// Rows between a prefetch and its use. They cover the slope of a field within a group.
constexpr int kRowsAhead = 3;

int64_t padded_channels(const Image& input) {
  const int lanes = kVectorBytes / size_of(sum_dtype(input.dtype));
  return round_up(input.channels,
                  input.channels <= kQuad && lanes == kLanes<float> ? kQuad : lanes);
}

// Whether most of some consecutive points are many rows from the one before them.
bool is_scattered(const Sampler& sampler) {
  constexpr int64_t kPoints = 32, kRows = 16;
  if (sampler.points() < kPoints) return false;
  const Locator locator(sampler, sampler.input, false);
  std::vector<Group<float>> groups(locator.capacity<float>(kPoints));
  const Tile middle{0, (sampler.points() - kPoints) / 2, kPoints};
  const int64_t far = kRows * sampler.input.size[0], slice = std::abs(locator.footprint.stride[2]);
  int jumps = 0;
  for (const Group<float>& group : locator.locate(middle, groups.data()).groups) {
    for (int p = 1; p < group.count && !group.adds; ++p) {
      jumps += std::abs(group.origin[p] - group.origin[p - 1]) > far + 2 * slice;
    }
  }
  return 2 * jumps > kPoints;
}

// Whether the input is planes that can be made channels-last with 32-bit offsets.
bool can_copy(const Image& input) {
  return is_floating(input.dtype) && !input.channels_last() && input.stride[0] == 1 &&
         input.pixels() > 1 && input.pixels() * padded_channels(input) <= INT32_MAX;
}

// With channels in lanes a tap costs a fraction of what it does in a plane. Scattered taps miss the
// cache in every plane, and one of them then costs as much as copying a few pixels.
bool copy_pays(const Sampler& sampler) {
  // Fewer channels leave too many lanes empty: of a quad, and of whole vectors.
  constexpr int64_t kFewestScatteredChannels = 3, kFewestChannels = 8;
  // What the copy and the transposition of the result cost for each pixel.
  constexpr int64_t kCopyTaps = 6;
  const Image& input = sampler.input;
  if (sampler.mode == Mode::nearest || input.channels < kFewestScatteredChannels) return false;
  const int64_t pixels = (input.batch_stride ? input.batch : 1) * input.pixels();
  const int64_t points = input.batch * sampler.points();
  // The copy may be as large as the input and the result together.
  if (input.pixels() * padded_channels(input) > (pixels + points) * input.channels) return false;
  const int side = taps_of(sampler.mode);
  const int64_t taps = points * side * side * (sampler.dims == 3 ? side : 1);
  if (input.channels >= kFewestChannels && taps >= kCopyTaps * pixels) return true;
  return input.pixels() * input.channels * size_of(input.dtype) > kCachedBytes &&
         taps * input.channels >= pixels * padded_channels(input) && is_scattered(sampler);
}

template <class Real>
void copy_images(const Image& input, int64_t first, int64_t images, const Image& copy) {
  // Rows that follow each other in memory count as one.
  int64_t size[3] = {input.size[0], input.size[1], input.size[2]};
  for (int a = 1; a < 3 && (size[a] == 1 || input.stride[a] == size[0]); ++a) {
    size[0] *= std::exchange(size[a], 1);
  }
  const int64_t runs = divide_up(size[0], kCopyRun), rows = size[1] * size[2];
  const int64_t tasks = images * rows * runs;
  const int team = team_size(tasks, images * input.pixels() * input.channels);
  parallel_for(team, tasks, [&](int64_t task, int) {
    const int64_t x = task % runs * kCopyRun, row = task / runs % rows, n = task / runs / rows;
    const Strip from = strip_of(input, first + n, x)
                           .from(row % size[1] * input.stride[1] + row / size[1] * input.stride[2]);
    Real* to = copy.as<Real>() + n * copy.batch_stride + (row * size[0] + x) * copy.stride[0];
    read_pixels(from, Pixels<Real>{to, int(input.channels), int(copy.stride[0]),
                                   std::min(kCopyRun, size[0] - x)});
  });
}

}  // namespace

SampledImage::SampledImage(const Context& context, const Sampler& sampler)
    : input_(sampler.input), image_(sampler.input), round_(input_.batch) {
  if (can_copy(input_) && copy_pays(sampler)) {
    image_.dtype = sum_dtype(input_.dtype);
    image_.channel_stride = 1;
    int64_t elements = padded_channels(input_);
    for (int a = 0; a < 3; elements *= image_.size[a++]) image_.stride[a] = elements;
    const int64_t bytes = elements * size_of(image_.dtype);
    if (input_.batch_stride) {
      image_.batch_stride = elements;
      round_ = std::clamp<int64_t>(kRoundBytes / bytes, 1, input_.batch);
    }
    copy_ = Workspace<char>(context, input_.batch_stride ? round_ * bytes : bytes);
    image_.data = copy_.get();
  }
  chunk_ =
      static_cast<int>(std::min<int64_t>(input_.channels, copy_.get() ? kCopyChunk : kPixelChunk));
}

int64_t SampledImage::load(int64_t batch) {
  const int64_t images = std::min(round_, input_.batch - batch);
  if (copy_.get()) {
    first_ = batch;
    const auto copy = image_.dtype == DType::f64 ? copy_images<double> : copy_images<float>;
    copy(input_, batch, input_.batch_stride ? images : 1, image_);
  }
  return images;
}

int64_t SampledImage::last_safe_origin(const Footprint& footprint, int lanes) const {
  int64_t last =
      (copy_.get() ? image_.stride[0] : image_.channels) - round_up(image_.channels, lanes);
  for (int a = 0; a < 3; ++a) last += std::max<int64_t>((image_.size[a] - 1) * image_.stride[a], 0);
  return last - footprint.span;
}

bool SampledImage::has_quads(const Footprint& footprint, Range origins) const {
  return image_.channels_last() && image_.channels <= kQuad &&
         origins.end - 1 <= last_safe_origin(footprint, kQuad);
}

int64_t SampledImage::lookahead(const Footprint& footprint, Range origins) const {
  const int outer = footprint.dims - 1;
  const bool compact = 2 * origins.size() < image_.size[outer] * std::abs(footprint.stride[outer]);
  return compact ? footprint.tap[footprint.taps - 1].offset + kRowsAhead * footprint.stride[1] : 0;
}

}  // namespace pyops::cpu::sampling
