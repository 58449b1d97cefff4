// 8-bit frames of 3 or 4 channels.
//
// A block copies the box around its tile's positions into shared memory, with the padding applied
// and a word for each pixel. A tap is then one load, with no test and no alignment. In global
// memory a row of taps would take three loads, each across several rows of a rotated image.
//
// Where the box is too large, as in strong shrinking, each point fetches its own taps.
#include <algorithm>

#include "cuda/ops/warp/track.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda::warp {
namespace {

// A warp takes a row of the tile at a time. The tile is at most square, which has the smallest box.
constexpr int kWarps = 4, kThreads = kWarps * kWarp, kTileRounds = kWarp / kWarps;
constexpr int kResidentTiles = 8;  // which leaves a thread 64 registers
// Points of a thread whose instructions interleave.
template <Mode kMode>
constexpr int kPointsAtOnce = kMode == Mode::linear ? 4 : 1;

// A box is made of quads: four pixels of a row, which are a whole number of words in the image.
// The largest holds a full tile at any angle, shrunk by up to 1.15.
constexpr int kQuad = 4, kMostQuads = 16, kMostRows = 56;
constexpr int kRowsAtOnce = kThreads / kMostQuads;  // while the box is copied
constexpr int kQuadsInFlight = 6;  // of a thread: all of them, unless the image shrinks

template <int kCount>
using Pixels = Pack<unsigned, kCount>;  // byte c of each is channel c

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

// ---- Reading the padded image ----

// The pixel that stands for `pixel` under the axis's padding, or -1 for the fill.
__device__ __noinline__ int padded(const Axis<float>& given, int pixel) {
  Axis<float> axis = given;
  axis.displaced = false, axis.ties_up = false;  // so that their code is left out
  Taps<Mode::nearest, float> taps;
  taps.locate(axis, float(pixel), 0.0f);
  return taps.inside[0] ? taps.index[0] : -1;
}

// A run of pixels in a row, as the aligned words that hold it.
template <int kChannels, int kCount>
struct Run {
  static constexpr int kBytes = kCount * kChannels, kWords = divide_up(kBytes, 4);

  // The run starts `skipped` bytes into the first word.
  __device__ __forceinline__ void read(const unsigned* aligned, unsigned skipped) {
    for (int w = 0; w < kWords; ++w) words[w] = fetch(aligned + w);
    if (skipped + kBytes > 4 * kWords) words[kWords] = fetch(aligned + kWords);
  }

  __device__ __forceinline__ Pixels<kCount> pixels(unsigned skipped) const {
    unsigned packed[kWords + 1] = {};
    for (int w = 0; w < kWords; ++w)
      packed[w] = __funnelshift_r(words[w], words[w + 1], 8 * skipped);
    Pixels<kCount> pixels;
    for (int k = 0, at = 0; k < kCount; ++k, at += kChannels) {
      pixels[k] = __funnelshift_r(packed[at / 4], packed[at / 4 + 1], at % 4 * 8);
    }
    return pixels;
  }

  unsigned words[kWords + 1] = {};
};

// A byte's place in its word.
struct Address {
  const unsigned* aligned;
  unsigned skipped;

  __device__ __forceinline__ explicit Address(const std::uint8_t* byte)
      : aligned(reinterpret_cast<const unsigned*>(reinterpret_cast<std::uintptr_t>(byte) & -4ull)),
        skipped(reinterpret_cast<std::uintptr_t>(byte) % 4) {}
};

template <int kChannels>
struct Frame {
  const Frames& frames;
  const std::uint8_t* data;

  __device__ __forceinline__ int offset(int x, int y) const {
    return unsigned(x) * kChannels + unsigned(y) * frames.stride;  // it may wrap outside
  }

  // Whether a rectangle is inside, and so are the aligned words that hold it.
  __device__ __forceinline__ bool holds(int x, int y, int width, int height) const {
    return (x >= 0) & (x <= frames.width - width) & (y >= 0) & (y <= frames.height - height) &
           (offset(x, y) >= 3) & (offset(x + width, y + height - 1) <= frames.bytes - 3);
  }

  // Whether a rectangle has nothing but the fill.
  __device__ __forceinline__ bool lacks(int x, int y, int width, int height) const {
    return frames.axis[0].padding == Padding::constant &&
           ((x <= -width) | (x >= frames.width) | (y <= -height) | (y >= frames.height));
  }

  // A rectangle, anywhere. All its loads are in flight together.
  template <int kColumns, int kRows>
  static __device__ __noinline__ std::array<Pixels<kColumns>, kRows> read_padded(Frame frame, int x,
                                                                                 int y) {
    const Frames& frames = frame.frames;
    int columns[kColumns], rows[kRows];
    for (int i = 0; i < kColumns; ++i) {
      columns[i] = unsigned(x + i) < frames.width ? x + i : padded(frames.axis[0], x + i);
    }
    for (int j = 0; j < kRows; ++j) {
      rows[j] = unsigned(y + j) < frames.height ? y + j : padded(frames.axis[1], y + j);
    }
    std::array<Pixels<kColumns>, kRows> pixels;
#pragma unroll
    for (int k = 0; k < kColumns * kRows; ++k) {
      const int i = k % kColumns, j = k / kColumns;
      const bool inside = (rows[j] | columns[i]) >= 0;
      const std::uint8_t* bytes = frame.data + (inside ? frame.offset(columns[i], rows[j]) : 0);
      unsigned pixel = 0;
      for (int c = 0; c < kChannels; ++c) pixel |= unsigned{fetch(bytes + c)} << 8 * c;
      pixels[j][i] = inside ? pixel : frames.fill;
    }
    return pixels;
  }
};

// ---- Boxes ----

struct Box {
  enum Kind {
    inside,   // the image holds it
    partial,  // it needs the padding
    empty,    // it is all fill
    none      // it is too large, some position is out of reach, or the horizon crosses the tile
  } kind;
  int x, y;  // its first pixel
  int quads, rows;
  int pitch;  // from row to row in shared memory, in quads
};

// A whole warp calls this, and each lane finds a corner of the tile.
template <int kSide, int kChannels>
__device__ __forceinline__ Box box_of(const Frame<kChannels>& frame, int image, int left, int top) {
  const Frames& frames = frame.frames;
  const int x = min(left + (threadIdx.x & 1 ? kWarp - 1 : 0), frames.size[0] - 1);
  const int y = min(top + (threadIdx.x & 2 ? kWarps * frames.rounds - 1 : 0), frames.size[1] - 1);
  const Track<2> track(frames.matrices, image, {double(x)});
  const Place<2> corner = track.place(y);
  const unsigned behind =
      __ballot_sync(kAllLanes, frames.matrices.projective && track.divisor(y) < 0);
  if (!__all_sync(kAllLanes, corner.in_reach()) || (behind != 0 && behind != kAllLanes))
    return {Box::none};

  // Rounding can take a quotient just beyond those of the corners.
  const int slack = frames.matrices.projective;
  const int before = (kSide - 1) / 2 + slack, after = kSide / 2 + slack;
  const auto [at_x, at_y] = corner.pixel;
  Box box{.x = (-warp_max(-at_x) - before) & -kQuad, .y = -warp_max(-at_y) - before};
  box.quads = (warp_max(at_x) + after - box.x) / unsigned{kQuad} + 1;
  box.rows = warp_max(at_y) + after - box.y + 1;

  // With the full pitch, a column lies in one bank. That suits a warp that reads along the rows.
  const auto span = [](int at) { return abs(at - __shfl_xor_sync(kAllLanes, at, 1)); };
  box.pitch = kMostQuads - __any_sync(kAllLanes, span(at_y) > 2 * span(at_x));
  box.kind = frame.lacks(box.x, box.y, box.quads * kQuad, box.rows)   ? Box::empty
             : box.quads > box.pitch || box.rows > kMostRows          ? Box::none
             : frame.holds(box.x, box.y, box.quads * kQuad, box.rows) ? Box::inside
                                                                      : Box::partial;
  return box;
}

// A thread copies every kRowsAtOnce-th quad of a column, and so they all have one alignment.
template <int kChannels>
__device__ __forceinline__ void stage(const Frame<kChannels>& frame, const Box box,
                                      Pixels<kQuad>* staged) {
  const int quad = threadIdx.x % kMostQuads, row = threadIdx.x / kMostQuads;
  if (quad >= box.quads) return;
  const int x = box.x + quad * kQuad, y = box.y + row;
  const auto cell = [&](int k) { return staged[(row + k * kRowsAtOnce) * box.pitch + quad].at; };

  // The quads that the image holds are consecutive. The others are done on the way to them.
  int first = 0, last = (box.rows - row + kRowsAtOnce - 1) / unsigned{kRowsAtOnce} - 1;
  if (box.kind == Box::partial) {
    const int count = last + 1;
    first = count, last = -1;
#pragma unroll 1
    for (int k = 0; k < count; ++k) {
      const int at = y + k * kRowsAtOnce;
      if (frame.holds(x, at, kQuad, 1)) {
        first = min(first, k), last = k;
      } else if (const unsigned fill = frame.frames.fill; frame.lacks(x, at, kQuad, 1)) {
        store_pack(cell(k), Pixels<kQuad>{fill, fill, fill, fill});
      } else {
        store_pack(cell(k), frame.template read_padded<kQuad, 1>(frame, x, at)[0]);
      }
    }
  }

  // The last quad is done again in place of those after it, which spares the loads a test each.
  const auto [words, skipped] = Address(frame.data + frame.offset(x, y + first * kRowsAtOnce));
  const int step = kRowsAtOnce / 4 * frame.frames.stride, more = last - first;
#pragma unroll 1
  for (int done = 0; done <= more; done += kQuadsInFlight) {
    Run<kChannels, kQuad> runs[kQuadsInFlight];
    for (int k = 0; k < kQuadsInFlight; ++k)
      runs[k].read(words + min(done + k, more) * step, skipped);
    for (int k = 0; k < kQuadsInFlight; ++k) {
      store_pack(cell(first + min(done + k, more)), runs[k].pixels(skipped));
    }
  }
}

// ---- Points ----

// tap(i, j) gives the pixel in column i and row j. The result is rounded to even, and saturates.
//
// A byte is not converted: as the bits of a float, it is that many times 2^-149. Scaled weights
// bring the sum to units of 2^-23, which are those of the last bit of 1.
template <Mode kMode, int kChannels, class Tap>
__device__ __forceinline__ unsigned blend(const float (&fraction)[2], const Tap& tap) {
  constexpr int kSide = taps_of(kMode);
  constexpr float kScale = 0x1p126f, kLevel = 0x1p-23f;
  Taps<kMode, float> across, down;
  across.weigh(fraction[0], 1 - fraction[0], 0), down.weigh(fraction[1], 1 - fraction[1], 0);
  float sums[kChannels] = {};
#pragma unroll
  for (int j = 0; j < kSide; ++j) {
    for (int i = 0; i < kSide; ++i) {
      const float weight = across.weight[i] * (down.weight[j] * kScale);
      for (int c = 0; c < kChannels; ++c) {
        sums[c] = fmaf(weight, __uint_as_float(__byte_perm(tap(i, j), 0, 0x4440 + c)), sums[c]);
      }
    }
  }
  unsigned pixel = 0;
  for (int c = 0; c < kChannels; ++c) {
    const float sum = kMode == Mode::cubic ? clip(sums[c], 0.0f, 255 * kLevel) : sums[c];
    const unsigned level = __float_as_uint(sum + 1);
    pixel = c ? __byte_perm(pixel, level, 0x3210 + ((4 - c) << 4 * c)) : level;
  }
  return pixel;
}

// A point that has no box.
template <Mode kMode, int kChannels>
__device__ __forceinline__ unsigned blend_alone(const Frame<kChannels>& frame,
                                                const Place<2>& place) {
  constexpr int kSide = taps_of(kMode), kBefore = (kSide - 1) / 2;
  const int x = place.pixel[0] - kBefore, y = place.pixel[1] - kBefore;
  std::array<Pixels<kSide>, kSide> rows;
  if (frame.holds(x, y, kSide, kSide)) {
    const auto address = [&](int j) { return Address(frame.data + frame.offset(x, y + j)); };
    Run<kChannels, kSide> runs[kSide];
    for (int j = 0; j < kSide; ++j) runs[j].read(address(j).aligned, address(j).skipped);
    for (int j = 0; j < kSide; ++j) rows[j] = runs[j].pixels(address(j).skipped);
  } else if (isnan(place.t[0] + place.t[1])) {
    return frame.frames.nan;
  } else if (frame.lacks(x, y, kSide, kSide)) {
    return frame.frames.fill;
  } else {
    rows = frame.template read_padded<kSide, kSide>(frame, x, y);
  }
  return blend<kMode, kChannels>(place.t, [&](int i, int j) { return rows[j][i]; });
}

// For a point out of a Track's reach. A `t` is NaN if the point is undefined.
__device__ __noinline__ Place<2> far_place(const Frames& frames, int image, int x, int y) {
  const auto at = frames.matrices.position<2>(image, {double(x), double(y)}, false);
  const bool repeats = frames.axis[0].padding > Padding::border;
  Place<2> place;
  for (int a = 0; a < 2; ++a) {
    const double near = clip(at[a], -0x1p24, 0x1p24), whole = floor(near);
    const bool undefined = repeats ? !isfinite(at[a]) : isnan(at[a]);
    place.pixel[a] = undefined ? -1 : whole, place.t[a] = undefined ? NAN : near - whole;
  }
  return place;
}

// A thread's column of the output. Where rows start at words, lanes trade bytes so that they store
// whole words. Four pixels of three bytes make three: |abc.|def.|ghi.|jkl.| becomes
// |abcd|efgh|ijkl|.
template <int kChannels>
class Writer {
 public:
  __device__ __forceinline__ Writer(const Frames& frames, int image, int x, int y)
      : in_words_(frames.in_words), step_(kWarps * kChannels * frames.size[0]) {
    const int gone = kChannels == 3 && in_words_ ? x % 4u : 0;  // bytes, to the lane before
    place_ = frames.output + image * frames.output_step +
             ((unsigned(y) * frames.size[0] + x) * kChannels + gone);
    rows_left_ = x < frames.size[0] && gone < 3 ? frames.size[1] - y : 0;
    shift_ = 8 + 8 * gone;
  }

  // The whole warp calls this.
  template <int kCount>
  __device__ __forceinline__ void write(Pixels<kCount> pixels) {
    if (in_words_) {
      for (int k = 0; k < kCount; ++k) {
        unsigned& word = pixels[k];
        if constexpr (kChannels == 3) {
          word = __funnelshift_r(word << 8, __shfl_down_sync(kAllLanes, word, 1), shift_);
        }
        if (k * kWarps < rows_left_) *reinterpret_cast<unsigned*>(place_ + k * step_) = word;
      }
    } else {
      for (int k = 0; k < kCount; ++k) {
        if (k * kWarps >= rows_left_) continue;
        for (int c = 0; c < kChannels; ++c) place_[k * step_ + c] = pixels[k] >> 8 * c;
      }
    }
    place_ += kCount * step_, rows_left_ -= kCount * kWarps;
  }

 private:
  bool in_words_;
  int64_t step_;
  int rows_left_, shift_;
  std::uint8_t* place_;
};

template <Mode kMode, int kChannels>
__global__ void __launch_bounds__(kThreads, kResidentTiles)
    warp_frames(const __grid_constant__ Frames frames) {
  constexpr int kSide = taps_of(kMode), kBefore = (kSide - 1) / 2;
  __shared__ Pixels<kQuad> staged[kMostRows * kMostQuads];
  __shared__ Box found;
  const auto [band, column] = frames.across.divide(blockIdx.x);
  const auto [image, tile] = frames.down.divide(band);
  const int left = column * kWarp, top = tile * kWarps * frames.rounds;
  const Frame<kChannels> frame{frames, frames.input + image * frames.input_step};

  if (threadIdx.x < kWarp) {
    const Box box = box_of<kSide>(frame, image, left, top);
    if (threadIdx.x == 0) found = box;
  }
  __syncthreads();
  if (found.kind <= Box::partial) {
    stage(frame, found, staged);
    __syncthreads();
  }

  const Box box = found;
  const int x = left + threadIdx.x % kWarp, y = top + threadIdx.x / kWarp;
  Writer<kChannels> writer(frames, image, x, y);
  if (box.kind == Box::empty) {
#pragma unroll 1
    for (int round = 0; round < frames.rounds; ++round) writer.write(Pixels<1>{frames.fill});
    return;
  }

  const Track<2> track(frames.matrices, image, {double(x)});
  double row = y;
  if (box.kind == Box::none) {
#pragma unroll 1
    for (int round = 0; round < frames.rounds; ++round, row += kWarps) {
      Place<2> place = track.place(row);
      if (!place.in_reach()) place = far_place(frames, image, x, y + round * kWarps);
      writer.write(Pixels<1>{blend_alone<kMode>(frame, place)});
    }
    return;
  }

  constexpr int kCount = kPointsAtOnce<kMode>;
  const unsigned pitch = box.pitch * kQuad, origin = (box.y + kBefore) * pitch + box.x + kBefore;
  const unsigned last = (box.rows - kSide + 1) * pitch - kSide;
#pragma unroll 1
  for (int round = 0; round < frames.rounds; round += kCount, row += kCount * kWarps) {
    Place<2> places[kCount];
    track.find(row, kWarps, places);
    Pixels<kCount> pixels;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      // A point beyond the output may lie anywhere.
      const unsigned cell = min(places[k].pixel[1] * pitch + places[k].pixel[0] - origin, last);
      pixels[k] = blend<kMode, kChannels>(places[k].t, [&](int i, int j) {
        return reinterpret_cast<const unsigned*>(staged)[cell + j * pitch + i];
      });
    }
    writer.write(pixels);
  }
}

}  // namespace

void sample_frames(const Context& context, const Warp& call) {
  const Image &input = call.input, &output = call.output;
  const int64_t waves = input.batch * call.points() / device_of(context).resident_threads;
  const int least =
      call.mode == Mode::linear ? kPointsAtOnce<Mode::linear> : kPointsAtOnce<Mode::cubic>;
  const int rounds = std::clamp<int64_t>(round_up(waves, least), least, kTileRounds);
  const int64_t across = divide_up(call.size[0], kWarp);
  const int64_t down = divide_up(call.size[1], kWarps * rounds);
  const Frames frames{
      .matrices = Matrices(call),
      .axis = {call.axis_in<float>(Coords::pixel, 0), call.axis_in<float>(Coords::pixel, 1)},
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
         {input.batch * across * down, kThreads}, frames);
}

}  // namespace pyops::cuda::warp
