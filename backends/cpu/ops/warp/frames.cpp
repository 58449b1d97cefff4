// 8-bit frames of 3 or 4 channels, with a point in each lane and a whole pixel in a 32-bit word.
//
// A row of taps is then one load, and nothing is staged between locating and blending. Tiles of the
// output keep a rotation in the cache. A *span* is one row of a tile. Only its first position is
// worked out in double, and the others are floats that count from there.
#include "cpu/ops/warp/frames.hpp"

#include "cpu/ops/warp/matrix_source.hpp"
#include "cpu/sampling/fetch.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::warp {
namespace {

using V = Vec<float>;
using Index = V::Index;
using Words = Vec<std::uint32_t>;

// A tile's pixels, at any angle, fit the L1 cache.
constexpr int kSpan = 128, kTileRows = 32;
// Floats keep a span's positions to 2e-4 of a pixel if these bound its step, and the relative
// change of its divisor.
constexpr double kLongestStep = 8, kMostBend = 0.25;

PYOPS_INLINE V byte_of(Words words, int number) {
  return convert<float>(reinterpret<int32_t>(words >> 8 * number & 0xff));
}

// Rounds to even, and saturates if the weights can be negative.
template <Mode kMode, int kChannels>
PYOPS_INLINE Words to_pixels(const V (&samples)[kChannels]) {
  constexpr float kWhole = 0x1p23f;  // a sum with this has a whole number in its low bits
  Words pixels = 0;
  unroll<kChannels>([&](int c) __attribute__((always_inline)) {
    const V sample = kMode == Mode::cubic ? clip(samples[c], 0, 255) : samples[c];
    const Words bits = reinterpret<std::uint32_t>(sample + kWhole);
    pixels = pixels | (c == 0 ? bits & 0xff : bits << 8 * c);
  });
  return pixels;
}

// Closes the gaps between pixels of three bytes: |abc.|def.|ghi.|jkl.| becomes |abcd|efgh|ijkl|.
PYOPS_INLINE Words in_threes(Words pixels) {
  const Words own = shuffle(pixels, pixels, [](int i) { return i + i / 3; });
  const Words next = shuffle(pixels, pixels, [](int i) { return i + i / 3 + 1; });
  const Words::Raw gone = Words::iota().raw % 3 * 8;
  return own.raw >> gone | next.raw << (24 - gone);
}

// Returns false, and places nothing, for a span that floats cannot follow.
PYOPS_INLINE bool place_span(const PixelMatrix& matrix, bool projective, int64_t x, int64_t y,
                             Positions<float>& positions) {
  const double pixel[3] = {double(x), double(y)}, *last_row = matrix.entries + 6;
  const double divisor = projective ? row_product<2>(last_row, pixel) : 1;
  const double bend = projective ? last_row[0] / divisor : 0;
  if (!(std::fabs(bend) * kSpan <= kMostBend)) return false;
  V whole[2], rest[2], step[2];
  for (int a = 0; a < 2; ++a) {
    double start = row_product<2>(matrix.entries + 3 * a, pixel), rate = matrix.entries[3 * a];
    if (projective) start /= divisor, rate = rate / divisor - start * bend;
    if (!(std::fabs(start) < kLongestFloatAxis && std::fabs(rate) <= kLongestStep)) return false;
    const double pixels = static_cast<int>(start);
    whole[a] = float(pixels), rest[a] = float(start - pixels), step[a] = float(rate);
  }
  for (int point = 0; point < kSpan; point += V::kSize) {
    V along = V::iota() + float(point);
    if (projective) along = along / fma(along, float(bend), 1);
    for (int a = 0; a < 2; ++a) {
      whole[a].store(positions.whole[a] + point);
      fma(along, step[a], rest[a]).store(positions.rest[a] + point);
    }
  }
  return true;
}

template <Mode kMode, int kChannels>
class Frame {
  static constexpr int kSide = taps_of(kMode), kBefore = (kSide - 1) / 2;
  static constexpr int kRowBytes = 4 * kSide;  // that are loaded for a row of taps

 public:
  Frame(const Warp& request, int64_t image)
      : request_(request),
        pixels_(request.input.as<std::uint8_t>() + image * request.input.batch_stride),
        width_(request.input.size[0]),
        height_(request.input.size[1]),
        stride_(height_ > 1 ? request.input.stride[1] : 0),
        bytes_((height_ - 1) * stride_ + width_ * kChannels) {}

  // Writes `count` pixels, and up to a vector after them. The next tile's pixels are about `ahead`
  // bytes further on. `lane` is the one in each vector that asks for them.
  PYOPS_INLINE void sample(const Positions<float>& positions, int count, std::uint8_t* results,
                           int64_t ahead, int lane) const {
    const bool fills = request_.padding == Padding::constant;
    const V last_x = float(width_ - kSide), last_y = float(height_ - kSide);
    const int64_t last_origin = bytes_ - kRowBytes - int64_t{kSide - 1} * stride_;
    const Index last_safe = static_cast<int32_t>(std::max<int64_t>(last_origin, -1));
    for (int point = 0; point < count; point += V::kSize) {
      const Displacement<V> dx(V::load(positions.rest[0] + point));
      const Displacement<V> dy(V::load(positions.rest[1] + point));
      const V x = V::load(positions.whole[0] + point) + (dx.whole - kBefore);
      const V y = V::load(positions.whole[1] + point) + (dy.whole - kBefore);
      const auto inside = (x >= 0) & (x <= last_x) & (y >= 0) & (y <= last_y);
      const Index origin =
          to_index(select(inside, x, 0)) * kChannels + to_index(select(inside, y, 0)) * stride_;
      Words pixels;
      if (all(inside & (origin <= last_safe))) [[likely]] {
        alignas(kVectorBytes) int64_t origins[V::kSize];
        origin.store(origins);
        prefetch<2>(pixels_, origins[lane] + ahead);
        prefetch<2>(pixels_, origins[lane ^ V::kSize / 2] + ahead);
        pixels = blend_inside(origins, dx, dy);
      } else {
        const auto outside = (x <= -kSide) | (x >= width_) | (y <= -kSide) | (y >= height_);
        pixels = fills && all(outside & (x == x) & (y == y))
                     ? Words(static_cast<std::uint32_t>(request_.fill_bits))
                     : blend_anywhere(positions, point);
      }
      const Words packed = kChannels == 3 ? in_threes(pixels) : pixels;
      std::memcpy(results + point * kChannels, &packed, sizeof packed);
    }
  }

  // From the first point of a span to its last, or 0 if that is nowhere near.
  PYOPS_INLINE int64_t distance(const Positions<float>& positions, int count) const {
    const auto moved = [&](int a) {
      const float pixels = positions.rest[a][count - 1] - positions.rest[a][0];
      return std::fabs(pixels) <= kSpan * kLongestStep ? static_cast<int64_t>(pixels) : 0;
    };
    return moved(0) * kChannels + moved(1) * stride_;
  }

 private:
  PYOPS_INLINE Words blend_inside(const int64_t* origins, const Displacement<V>& dx,
                                  const Displacement<V>& dy) const {
    Taps<kMode, V> across, down;
    across.weigh(dx.t, dx.u, 0), down.weigh(dy.t, dy.u, 0);
    V sums[kChannels];
    unroll<kSide / 2>([&](int pair) __attribute__((always_inline)) {
      asm volatile("" : "+r"(origins) : : "memory");  // Loads are cheaper than extracting lanes.
      const std::uint8_t* upper = pixels_ + int64_t{2} * pair * stride_;
      V words[2][kSide];
      load_words<kRowBytes>(Pair{upper, upper + stride_}, origins, words);
      unroll<2 * kChannels>([&](int i) __attribute__((always_inline)) {
        const int r = i / kChannels, c = i % kChannels, y = 2 * pair + r;
        V row;
        unroll<kSide>([&](int x) __attribute__((always_inline)) {
          const int at = x * kChannels + c;
          const V value = byte_of(reinterpret<std::uint32_t>(words[r][at / 4]), at % 4);
          row = x == 0 ? value * across.weight[0] : fma(value, across.weight[x], row);
        });
        sums[c] = y == 0 ? row * down.weight[0] : fma(row, down.weight[y], sums[c]);
      });
    });
    return to_pixels<kMode>(sums);
  }

  [[gnu::noinline]] Words blend_anywhere(const Positions<float>& positions, int first) const {
    Point<2, kMode, V> point;
#pragma GCC unroll 1
    for (int a = 0; a < 2; ++a) {
      point.axis[a].locate(request_.axis<float>(a), V::load(positions.rest[a] + first),
                           V::load(positions.whole[a] + first));
    }
    const auto &across = point.axis[0], &down = point.axis[1];
    const Words fill = static_cast<std::uint32_t>(request_.fill_bits);
    const V outside = point.background(1.0f, 0.0f);
    V sums[kChannels];
    unroll<kChannels>([&](int c) { sums[c] = outside * byte_of(fill, c); });
#pragma GCC unroll 1
    for (int tap = 0; tap < kSide * kSide; ++tap) {
      const int x = tap % kSide, y = tap / kSide;
      const auto inside = across.inside[x] & down.inside[y];
      const Index offset = select(inside, across.index[x] * kChannels + down.index[y] * stride_, 0);
      const Words pixels = select(inside, read(offset), Words(0));
      const V weight = across.weight[x] * down.weight[y];
      unroll<kChannels>([&](int c) { sums[c] = fma(byte_of(pixels, c), weight, sums[c]); });
    }
    return select(point.undefined(), Words(static_cast<std::uint32_t>(request_.nan_bits)),
                  to_pixels<kMode>(sums));
  }

  // The image's last three bytes are read with the one before them.
  PYOPS_INLINE Words read(Index offset) const {
    const Index start = min(offset, Index(bytes_ - 4));
    alignas(kVectorBytes) int32_t starts[V::kSize];
    alignas(kVectorBytes) std::uint32_t loaded[V::kSize];
    start.store(starts);
    for (int p = 0; p < V::kSize; ++p) std::memcpy(loaded + p, pixels_ + starts[p], 4);
    const Words words = Words::load(loaded);
    return select(start == offset, words, words >> 8);
  }

  const Warp& request_;
  const std::uint8_t* pixels_;
  int32_t width_, height_, stride_, bytes_;
};

template <Mode kMode, int kChannels>
void warp_tile(const Warp& request, const MatrixSource& source, int64_t image, Range columns,
               Range rows) {
  const Frame<kMode, kChannels> frame(request, image);
  const PixelMatrix matrix = source.matrix_of(image);
  const int count = static_cast<int>(columns.size());
  std::uint8_t* const output =
      request.output.as<std::uint8_t>() + image * request.output.batch_stride;
  Positions<float> positions;
  alignas(kVectorBytes) std::uint8_t results[kSpan * kChannels + kVectorBytes];
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    const int64_t first = y * request.size[0] + columns.begin;
    if (!place_span(matrix, request.projective, columns.begin, y, positions)) {
      source.place(Tile{image, first, count}, positions);
    }
    for (int at = 0; at < count * kChannels; at += kCacheLine) {
      prefetch<2>(output, (first + kSpan) * kChannels + at);
    }
    // The lane that prefetches moves on from row to row, so that no cache line is left out.
    frame.sample(positions, count, results, frame.distance(positions, count), y * 5 % V::kSize);
    std::memcpy(output + first * kChannels, results, count * kChannels);
  }
}

}  // namespace

void warp_frames(const Warp& request) {
  const bool three = request.input.channels == 3;
  const auto linear = three ? warp_tile<Mode::linear, 3> : warp_tile<Mode::linear, 4>;
  const auto cubic = three ? warp_tile<Mode::cubic, 3> : warp_tile<Mode::cubic, 4>;
  const auto kernel = request.mode == Mode::linear ? linear : cubic;
  const MatrixSource source(request);
  const int64_t width = request.size[0], height = request.size[1], side = taps_of(request.mode);
  const int64_t across = divide_up(width, kSpan), down = divide_up(height, kTileRows);
  const int64_t tasks = request.input.batch * across * down;
  const int team = team_size(tasks, request.output.elements() * side * side);
  parallel_for(team, tasks, [&](int64_t task, int) {
    kernel(request, source, task / across / down, piece(task % across, kSpan, width),
           piece(task / across % down, kTileRows, height));
  });
}

}  // namespace pyops::cpu::warp
