// The pixels of the whole batch are cut into a fixed number of shares. Each is summed in float64,
// which a loop that waits for memory can afford.
#include "cpu/ops/deform_conv/bias.hpp"

#include "cpu/ops/deform_conv/packing.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::deform {
namespace {

using V = Vec<double>;

constexpr int64_t kMostShares = 32, kFewestPixels = 1024, kChannelsPerTask = 64;

template <class S>
void add_planes(Matrix<const S> values, int64_t pixels, int64_t channels, double* sums) {
  for (int64_t c = 0; c < channels; ++c) {
    const S* plane = values.at(0, c);
    V sum = 0.0;
    int64_t p = 0;
    for (; p + V::kSize <= pixels; p += V::kSize) sum += V::load(plane + p);
    sums[c] += reduce_sum(sum + V::load(plane + p, pixels - p));
  }
}

template <class S>
void add_pixels(Matrix<const S> values, int64_t pixels, int64_t channels, double* sums) {
  for (int64_t p = 0; p < pixels; ++p) {
    for (int64_t c = 0; c < channels; c += V::kSize) {
      const int count = std::min<int64_t>(V::kSize, channels - c);
      (V::load(sums + c) + V::load(values.at(p, c), count)).store(sums + c);
    }
  }
}

template <class S>
void sum_channels(const Context& context, const Image& image, SumType<S>* sums) {
  const Range all{0, image.batch * image.pixels()};
  const int64_t shares = std::clamp<int64_t>(all.size() / kFewestPixels, 1, kMostShares);
  const int64_t blocks = divide_up(image.channels, kChannelsPerTask), tasks = shares * blocks;
  const Workspace<double> partials(context, tasks * kChannelsPerTask);
  const auto add = image.channels_last() ? add_pixels<S> : add_planes<S>;

  parallel_for(team_size(tasks, image.elements()), tasks, [&](int64_t task, int) {
    const Range channels = piece(task % blocks, kChannelsPerTask, image.channels);
    const Range share = all.share(task / blocks, shares);
    double* partial = partials.get() + task * kChannelsPerTask;
    std::fill_n(partial, kChannelsPerTask, 0.0);
    for (int64_t at = share.begin; at < share.end;) {
      const int64_t pixel = at % image.pixels();
      const int64_t count = std::min(image.pixels() - pixel, share.end - at);
      const Matrix<const S> values{image.as<S>() + at / image.pixels() * image.batch_stride,
                                   image.stride[0], image.channel_stride};
      add(values.from(pixel, channels.begin), count, channels.size(), partial);
      at += count;
    }
  });
  for (int64_t c = 0; c < image.channels; ++c) {
    double sum = 0;
    for (int64_t s = 0; s < shares; ++s) sum += partials.get()[s * blocks * kChannelsPerTask + c];
    sums[c] = sum;
  }
}

}  // namespace

void sum_channels(const Context& context, const Image& image, const Array& sums) {
  with_floating_type(image.dtype,
                     [&]<class S>(S) { sum_channels<S>(context, image, sums.as<SumType<S>>()); });
}

}  // namespace pyops::cpu::deform
