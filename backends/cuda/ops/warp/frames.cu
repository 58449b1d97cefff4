// 8-bit frames of 3 or 4 channels. A thread reads a row of taps as a few aligned words, and lanes
// trade bytes so that they store whole words too. Byte by byte, the L1 cache would set the pace.
#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/ops/warp/locator.cuh"

namespace pyops::cuda::warp {
namespace {

// A warp takes two rows of a tile at a time. In a narrower tile its stores would fill no sectors,
// and in a wider one its loads would cross more rows of a rotated image.
constexpr int kWidth = 16, kRowsAtOnce = kPointThreads / kWidth;
constexpr int64_t kMostRounds = 8;

template <Mode kMode>
constexpr int kBlocks = std::min(kMode == Mode::linear ? 6 : 4, int{kMostResidentBlocks});

struct Frames {
  Matrices matrices;
  Axis<float> axis[2];
  const std::uint8_t* input;
  std::uint8_t* output;
  int64_t input_step, output_step;   // from image to image
  int width, height, stride, bytes;  // of an input image
  int size[2];                       // of the output
  Divisor<int> across, down;         // its tiles
  unsigned fill, nan;
  bool in_words;  // whether every row of the output starts at one
  int rounds;     // points of a thread
};

// A conversion instruction has a quarter of the rate of these two.
__device__ __forceinline__ float byte_of(unsigned word, int number) {
  constexpr float kBase = 0x1p23f;  // the low bits of its mantissa count ones
  return __uint_as_float(__byte_perm(word, __float_as_uint(kBase), 0x7440 + number)) - kBase;
}

// Rounds to even, and saturates if the weights can be negative.
template <Mode kMode, int kChannels>
__device__ __forceinline__ unsigned to_pixel(const float (&samples)[kChannels]) {
  unsigned pixel = 0;
  for (int c = 0; c < kChannels; ++c) {
    const float sample = kMode == Mode::cubic ? clip(samples[c], 0.0f, 255.0f) : samples[c];
    pixel = __byte_perm(pixel, __float_as_uint(sample + kWhole), 0x3210 + ((4 - c) << 4 * c));
  }
  return pixel;
}

// Reads up to three bytes before and after each row of taps.
template <Mode kMode, int kChannels>
__device__ __forceinline__ unsigned blend_inside(const std::uint8_t* corner, int stride,
                                                 const float (&fraction)[2]) {
  constexpr int kSide = taps_of(kMode), kBytes = kSide * kChannels, kWords = divide_up(kBytes, 4);
  Taps<kMode, float> across, down;
  across.weigh(fraction[0], 1 - fraction[0], 0), down.weigh(fraction[1], 1 - fraction[1], 0);
  float sums[kChannels] = {};
#pragma unroll
  for (int y = 0; y < kSide; ++y, corner += stride) {
    const unsigned skipped = reinterpret_cast<std::uintptr_t>(corner) % 4;
    const auto* aligned = reinterpret_cast<const unsigned*>(corner - skipped);
    unsigned words[kWords + 1];
    for (int w = 0; w < kWords; ++w) words[w] = fetch(aligned + w);
    words[kWords] = skipped + kBytes > 4 * kWords ? fetch(aligned + kWords) : 0;
    for (int w = 0; w < kWords; ++w)
      words[w] = __funnelshift_r(words[w], words[w + 1], 8 * skipped);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float row = across.weight[0] * byte_of(words[0], c);
#pragma unroll
      for (int x = 1, at = kChannels + c; x < kSide; ++x, at += kChannels) {
        row = fmaf(across.weight[x], byte_of(words[at / 4], at % 4), row);
      }
      sums[c] = fmaf(down.weight[y], row, sums[c]);
    }
  }
  return to_pixel<kMode>(sums);
}

template <Mode kMode, int kChannels>
__device__ __noinline__ unsigned blend_anywhere(const Frames& frames, int image, int x, int y) {
  constexpr int kSide = taps_of(kMode);
  const double *matrix = frames.matrices.of(image), pixel[3] = {double(x), double(y)};
  const double divisor = frames.matrices.projective ? row_product<2>(matrix + 6, pixel) : 1;
  Point<2, kMode, float> point;
  for (int a = 0; a < 2; ++a) {
    const double above = row_product<2>(matrix + 3 * a, pixel);
    const SplitPosition<float, double> at(divisor == 1 ? above : projected(above, divisor));
    point.axis[a].locate(frames.axis[a], float(at.rest), float(at.whole));
  }
  if (point.undefined()) return frames.nan;
  const auto &across = point.axis[0], &down = point.axis[1];
  const std::uint8_t* source = frames.input + image * frames.input_step;
  const float outside = point.background(1.0f, 0.0f);
  float sums[kChannels];
  for (int c = 0; c < kChannels; ++c) sums[c] = outside * byte_of(frames.fill, c);
#pragma unroll
  for (int tap = 0; tap < kSide * kSide; ++tap) {
    const int i = tap % kSide, j = tap / kSide;
    const bool inside = across.inside[i] & down.inside[j];
    const int offset = across.index[i] * kChannels + down.index[j] * frames.stride;
    for (int c = 0; c < kChannels; ++c) {
      const unsigned value = inside ? fetch(source + offset + c) : 0;
      sums[c] = fmaf(across.weight[i] * down.weight[j], byte_of(value, 0), sums[c]);
    }
  }
  return to_pixel<kMode>(sums);
}

// The whole warp calls this. Four pixels of three bytes make three words:
// |abc.|def.|ghi.|jkl.| becomes |abcd|efgh|ijkl|.
template <int kChannels>
__device__ __forceinline__ void store_pixel(std::uint8_t* place, unsigned pixel, bool live,
                                            bool in_words) {
  if (!in_words) {
    for (int c = 0; c < kChannels && live; ++c) place[c] = pixel >> 8 * c;
  } else if constexpr (kChannels == 4) {
    if (live) *reinterpret_cast<unsigned*>(place) = pixel;
  } else {
    const unsigned next = __shfl_down_sync(kAllLanes, pixel, 1), gone = threadIdx.x % 4;
    const unsigned word = __funnelshift_r(pixel << 8, next, 8 + 8 * gone);
    if (live && gone < 3) *reinterpret_cast<unsigned*>(place + gone) = word;
  }
}

template <Mode kMode, int kChannels>
__global__ void __launch_bounds__(kPointThreads, kBlocks<kMode>)
    warp_frames(const __grid_constant__ Frames frames) {
  constexpr int kSide = taps_of(kMode), kBefore = (kSide - 1) / 2;
  const auto [band, column] = frames.across.divide(blockIdx.x);
  const auto [image, tile] = frames.down.divide(band);
  const int x = column * kWidth + threadIdx.x % kWidth;
  int y = tile * kRowsAtOnce * frames.rounds + threadIdx.x / kWidth;
  const double* matrix = frames.matrices.of(image);
  const bool projective = frames.matrices.projective;
  double at[3] = {}, step[3] = {};
  for (int r = 0; r < 3; ++r) {
    if (r == 2 && !projective) break;
    step[r] = fetch(matrix + 3 * r + 1);
    at[r] = fma(fetch(matrix + 3 * r), double(x), fetch(matrix + 3 * r + 2));
  }
  const std::uint8_t* source = frames.input + image * frames.input_step;
  std::uint8_t* place =
      frames.output + image * frames.output_step + (int64_t{y} * frames.size[0] + x) * kChannels;
  const int last = frames.bytes - (kSide - 1) * frames.stride - kSide * kChannels - 3;

#pragma unroll 1
  for (int left = frames.rounds; left > 0; --left) {
    const double inverse = projective ? 1 / fma(step[2], double(y), at[2]) : 1;
    int corner[2];
    float fraction[2];
    for (int a = 0; a < 2; ++a) {
      const double position = fma(step[a], double(y), at[a]) * inverse;
      const int whole = __double2int_rd(position);
      corner[a] = unsigned(whole) - kBefore, fraction[a] = position - whole;
    }
    // It is not, for a NaN or a position that the conversion saturates.
    const bool ordinary = fabsf(fraction[0]) + fabsf(fraction[1]) <= 2;
    const int offset = unsigned(corner[0]) * kChannels + unsigned(corner[1]) * frames.stride;
    const bool inside = corner[0] >= 0 && corner[0] <= frames.width - kSide && corner[1] >= 0 &&
                        corner[1] <= frames.height - kSide && offset >= 3 && offset <= last;
    const bool outside = corner[0] <= -kSide || corner[0] >= frames.width || corner[1] <= -kSide ||
                         corner[1] >= frames.height;
    const bool live = x < frames.size[0] && y < frames.size[1];
    unsigned pixel = frames.fill;
    if (ordinary && inside) {
      pixel = blend_inside<kMode, kChannels>(source + offset, frames.stride, fraction);
    } else if (live && !(ordinary && outside && frames.axis[0].padding == Padding::constant)) {
      pixel = blend_anywhere<kMode, kChannels>(frames, image, x, y);
    }
    store_pixel<kChannels>(place, pixel, live, frames.in_words);
    y += kRowsAtOnce, place += kRowsAtOnce * kChannels * frames.size[0];
  }
}

}  // namespace

void sample_frames(const Context& context, const Warp& call) {
  const Image &input = call.input, &output = call.output;
  const int64_t waves = input.batch * call.points() / device_of(context).resident_threads;
  const int rounds = std::clamp<int64_t>(waves / 2, 1, kMostRounds);
  const int64_t across = divide_up(call.size[0], kWidth);
  const int64_t down = divide_up(call.size[1], kRowsAtOnce * rounds);
  const Frames frames{
      .matrices = Matrices(call),
      .axis = {call.axis<float>(0), call.axis<float>(1)},
      .input = input.as<std::uint8_t>(),
      .output = output.as<std::uint8_t>(),
      .input_step = input.batch_stride,
      .output_step = output.batch_stride,
      .width = int(input.size[0]),
      .height = int(input.size[1]),
      .stride = input.size[1] > 1 ? int(input.stride[1]) : 0,
      .bytes = int(input.reach() + 1),
      .size = {int(call.size[0]), int(call.size[1])},
      .across = across,
      .down = down,
      .fill = unsigned(call.fill_bits),
      .nan = unsigned(call.nan_bits),
      .in_words = is_aligned(output.data, 4) && call.size[0] * input.channels % 4 == 0,
      .rounds = rounds};
  const bool three = input.channels == 3;
  const auto linear = three ? warp_frames<Mode::linear, 3> : warp_frames<Mode::linear, 4>;
  const auto cubic = three ? warp_frames<Mode::cubic, 3> : warp_frames<Mode::cubic, 4>;
  launch(context, call.mode == Mode::linear ? linear : cubic,
         {input.batch * across * down, kPointThreads}, frames);
}

}  // namespace pyops::cuda::warp
