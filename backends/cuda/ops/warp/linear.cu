// Linear sampling with float coordinates. A thread takes a column of points, and walks the channels
// of each.
//
// Sampling so few taps is cheaper than the general way of locating them. So a Track locates the
// points, and a first pass does the plain ones, which need no padding rule. The few others wait for
// a second pass, where the lanes of a warp do them together even if they are of different rounds.
#include "cuda/ops/warp/locator.cuh"

namespace pyops::cuda::warp {
namespace {

// Points of a thread, which share the cost of finding its column. Several channels share it too.
constexpr int kMostRounds = 8, kMostRoundsOfChannels = 4;
constexpr int kBlocks = 4;  // on a multiprocessor. With fewer registers, a Track would spill.
constexpr int kGroup = 3;   // channels of a plane whose loads are in flight together
constexpr int kMostPrefetched = 4;  // channels. More keep memory busy on their own.

// An image whose strides count bytes, so that a kernel adds them as they are.
struct Bytes {
  char* data;
  int64_t batch, channel, axis[3];

  explicit Bytes(const Image& image) : data(image.as<char>()) {
    const int64_t size = size_of(image.dtype);
    batch = image.batch_stride * size, channel = image.channel_stride * size;
    for (int a = 0; a < 3; ++a) axis[a] = image.stride[a] * size;
  }
};

struct Columns {
  Matrices matrices;
  Axis<float> axis[3];
  Tiling<float> tiling;
  DType dtype;
  Bytes input, output;
  int size[3], stride[3];  // of the input, in elements
  // Of a plain point's first tap, from pixel 1 on. At 0, SciPy's edges turn on the last bit.
  unsigned places[3];
  int channels, chunk;
  int points, point_step;  // of an output image, and from a thread's point to its next
  int64_t output_step;     // the same in bytes,
  double step;             // and along the last axis
  float fill, nan;
  bool fills;  // whether a point with no tap inside gets the fill
  bool as_scipy;
  bool packed_floats;  // whether the input is f32, with consecutive pixels along x
  int prefetched;      // channels
};

// A thread's run of channels.
struct Planes {
  const char* source;
  char* destination;  // of its first point
  int count;

  __device__ __forceinline__ Planes(const Columns& call, const Spot<float>& spot) {
    const int first = blockIdx.y * call.chunk;
    count = min(call.chunk, call.channels - first);
    source = call.input.data + spot.image * call.input.batch + first * call.input.channel;
    destination = call.output.data + spot.image * call.output.batch + first * call.output.channel +
                  spot.point * call.output.axis[0];
    __builtin_assume(count > 0);
  }
};

// A point's two pixels on each axis, or -1 for the fill, and their weights.
template <int kDims>
struct Cell {
  int index[kDims][2];
  float t[kDims], u[kDims];  // the first `t` is NaN if the point is undefined
};

// Compiled once, for all axes.
__device__ __noinline__ Taps<Mode::linear, float> any_taps(Axis<float> axis, float rest,
                                                           float whole) {
  Taps<Mode::linear, float> taps;
  axis.displaced = true;
  taps.locate(axis, rest, whole);
  return taps;
}

// By the rules of sampling.hpp, for any position and padding.
template <int kDims>
__device__ __noinline__ Cell<kDims> exact_cell(const Columns& call, int image, double x, double y,
                                               double z) {
  Cell<kDims> cell;
  bool undefined = false;
  const auto at = call.matrices.position<kDims>(image, {x, y, z}, call.as_scipy);
  for (int a = 0; a < kDims; ++a) {
    const SplitPosition<float, double> split(at[a]);
    const auto taps = any_taps(call.axis[a], split.rest, split.whole);
    for (int k = 0; k < 2; ++k) cell.index[a][k] = taps.inside[k] ? taps.index[k] : -1;
    cell.u[a] = taps.weight[0], cell.t[a] = taps.weight[1], undefined |= taps.undefined;
  }
  if (undefined) cell.t[0] = NAN;
  return cell;
}

// Halves the taps, axis by axis. If kCareful, a tap of weight 0 adds nothing even if it is not
// finite, and the fill stays exactly itself.
template <bool kCareful, int kDims>
__device__ __forceinline__ float blend_taps(Pack<float, 1 << kDims> taps, const float (&t)[kDims],
                                            const float (&u)[kDims]) {
#pragma unroll
  for (int a = 0; a < kDims; ++a) {
    for (int k = 0; k < 1 << (kDims - 1 - a); ++k) {
      const float low = taps[2 * k], high = taps[2 * k + 1];
      taps[k] = fmaf(t[a], high, u[a] * low);
      if (kCareful && (t[a] == 0 || low == high)) taps[k] = low;
    }
  }
  return taps[0];
}

// tap(plane, k) reads the tap whose place on axis a is bit a of k. Returns the samples' sum.
template <class T, bool kCareful, int kDims, class Tap>
__device__ __forceinline__ float sample_channels(const Columns& call, Planes planes,
                                                 const float (&t)[kDims], const float (&u)[kDims],
                                                 const Tap& tap) {
  constexpr int kTaps = 1 << kDims;
  float total = 0;
  const auto sample = [&](auto count) {
    Pack<float, kTaps> taps[count];
#pragma unroll
    for (int c = 0; c < count; ++c, planes.source += call.input.channel) {
      for (int k = 0; k < kTaps; ++k) taps[c][k] = tap(planes.source, k);
    }
#pragma unroll
    for (int c = 0; c < count; ++c, planes.destination += call.output.channel) {
      const float sample = blend_taps<kCareful>(taps[c], t, u);
      *reinterpret_cast<T*>(planes.destination) = to_element<T>(sample);
      total += sample;
    }
  };
  if constexpr (kDims == 2 && (kCareful ? std::is_same_v<T, float> : !std::is_integral_v<T>)) {
    each_group<kGroup>(planes.count, sample);
  } else {
#pragma unroll 1
    do sample(std::integral_constant<int, 1>{});
    while (--planes.count > 0);
  }
  return total;
}

template <class T>
__device__ __forceinline__ void fill_channels(const Columns& call, Planes planes, float value) {
#pragma unroll 1
  do {
    *reinterpret_cast<T*>(planes.destination) = to_element<T>(value);
    planes.destination += call.output.channel;
  } while (--planes.count > 0);
}

template <class T>
__device__ __forceinline__ float read(const char* element) {
  return widen(fetch(reinterpret_cast<const T*>(element)));
}

// One round at a time, too few loads would be in flight to keep memory busy. So the threads of a
// row each start another round's pixels on their way to L2, and between them reach most sectors.
template <int kDims>
__device__ __forceinline__ void prefetch_column(const Columns& call, const Spot<float>& spot,
                                                const Track<kDims>& track, Planes planes) {
  const int round = threadIdx.x % kMostRounds;
  const Place<kDims> place = track.place(fma(call.step, round, double(spot.origin[kDims - 1])));
  bool wanted = round > 0 && round < call.tiling.rounds;
  for (int a = 0; a < kDims; ++a) {
    wanted &= unsigned(place.pixel[a]) < call.size[a];
    planes.source += place.pixel[a] * call.input.axis[a];
  }
  if (!wanted) return;
#pragma unroll 1
  for (int left = min(planes.count, call.prefetched); left > 0; --left) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(planes.source));
    planes.source += call.input.channel;
  }
}

// Does the points whose taps are all inside or all fill. Returns a bit for the round of each
// other point, and of each that came out NaN.
template <int kDims, class T, bool kPacked = false>
__device__ __forceinline__ unsigned sample_plain(const Columns& call, const Spot<float>& spot,
                                                 const Track<kDims>& track, Planes planes) {
  double along = spot.origin[kDims - 1];
  unsigned others = 0, bit = 1;
  int left = min(call.tiling.rounds * call.point_step, call.points - spot.point);
#pragma unroll 1
  do {
    const Place<kDims> place = track.place(along);
    bool inside = true;
    for (int a = 0; a < kDims; ++a) inside &= unsigned(place.pixel[a]) - 1 < call.places[a];
    if (inside) {
      int corner = 0;
      for (int a = 0; a < kDims; ++a) corner += place.pixel[a] * call.stride[a];
      Planes moved = planes;
      moved.source += int64_t{corner} * sizeof(T);
      const auto tap = [&](const char* pixel, int k) {
        for (int a = kDims - 1; a >= 0; --a) {
          if (k >> a & 1) pixel += kPacked && a == 0 ? int64_t{sizeof(T)} : call.input.axis[a];
        }
        return read<T>(pixel);
      };
      const float total = sample_channels<T, false>(call, moved, place.t, place.u, tap);
      if (!std::is_integral_v<T> && isnan(total)) others |= bit;
    } else {
      bool beyond = false;
      for (int a = 0; a < kDims; ++a) beyond |= unsigned(place.pixel[a]) + 1 > call.size[a];
      if (beyond & call.fills & place.in_reach()) {
        fill_channels<T>(call, planes, call.fill);
      } else {
        others |= bit;
      }
    }
    planes.destination += call.output_step, along += call.step, bit *= 2;
  } while ((left -= call.point_step) > 0);
  return others;
}

template <int kDims>
__device__ __forceinline__ Cell<kDims> cell_of(const Columns& call, const Spot<float>& spot,
                                               const Track<kDims>& track, double along) {
  const Padding padding = call.axis[0].padding;
  const Place<kDims> place = track.place(along);
  if (padding > Padding::border || !place.in_reach()) {
    return exact_cell<kDims>(call, spot.image, spot.origin[0], kDims == 2 ? along : spot.origin[1],
                             along);
  }
  Cell<kDims> cell;
  for (int a = 0; a < kDims; ++a) {
    cell.t[a] = place.t[a], cell.u[a] = place.u[a];
    for (int k = 0; k < 2; ++k) {
      const int pixel = place.pixel[a] + k, nearest = max(min(pixel, call.size[a] - 1), 0);
      cell.index[a][k] = padding == Padding::constant && pixel != nearest ? -1 : nearest;
    }
  }
  return cell;
}

template <class T, int kDims>
__device__ __forceinline__ void sample_cell(const Columns& call, const Planes& planes,
                                            const Cell<kDims>& cell) {
  if (isnan(cell.t[0])) return fill_channels<T>(call, planes, call.nan);
  sample_channels<T, true>(call, planes, cell.t, cell.u, [&](const char* plane, int k) {
    int offset = 0, signs = 0;
    for (int a = kDims - 1; a >= 0; --a) {
      const int index = cell.index[a][k >> a & 1];
      offset += unsigned(index) * call.stride[a], signs |= index;
    }
    return signs >= 0 ? read<T>(plane + int64_t{offset} * sizeof(T)) : call.fill;
  });
}

template <class Action>
__device__ __forceinline__ void switch_narrow(DType dtype, const Action& action) {
  switch_interpolated(dtype, [&]<class T>(T type) {
    if constexpr (sizeof(T) < 8) action(type);
  });
}

template <int kDims>
__global__ void __launch_bounds__(kPointThreads, kBlocks)
    sample_columns(const __grid_constant__ Columns call) {
  const auto spot = call.tiling.first<kDims>();
  if (!spot.live) return;
  const Planes planes(call, spot);
  double origin[kDims - 1];
  for (int a = 0; a < kDims - 1; ++a) origin[a] = spot.origin[a];
  const Track<kDims> track(call.matrices, spot.image, origin);
  if (call.prefetched) prefetch_column(call, spot, track, planes);

  // The commonest images have loops of their own, with fewer instructions for addresses.
  unsigned others = 0;
  if (call.packed_floats && planes.count == 1) {
    Planes lone = planes;
    lone.count = 1;  // a constant, so the loop over channels goes
    others = sample_plain<kDims, float, true>(call, spot, track, lone);
  } else if (kDims == 2 && call.packed_floats) {
    others = sample_plain<kDims, float, true>(call, spot, track, planes);
  } else {
    switch_narrow(call.dtype,
                  [&]<class T>(T) { others = sample_plain<kDims, T>(call, spot, track, planes); });
  }

#pragma unroll 1
  for (; others; others &= others - 1) {
    const int round = __ffs(others) - 1;
    const auto cell = cell_of<kDims>(call, spot, track, spot.origin[kDims - 1] + round * call.step);
    Planes own(call, spot);
    own.destination += round * call.output_step;
    switch_narrow(call.dtype, [&]<class T>(T) { sample_cell<T>(call, own, cell); });
  }
}

}  // namespace

void sample_linearly(const Context& context, const Warp& call) {
  const Image& input = call.input;
  const int most_rounds = input.channels > 1 ? kMostRoundsOfChannels : kMostRounds;
  // A plane is bound by requests to L2, and whole lines take fewest. A volume needs compact tiles.
  const int width = call.dims == 2 && call.size[0] >= 4 * kWarp ? kWarp : kWarp / 2;
  const auto tiling = tiling_of<float>(context, call, most_rounds, width);
  const int64_t chunk = channel_chunk(output_of(call), 2 * device_of(context).resident_threads,
                                      call.dims == 2 ? kGroup : 1);
  const int64_t point_step = tiling.rounds > 1 ? tiling.point_step() : call.points();
  Columns columns{.matrices = Matrices(call),
                  .axis = {call.axis<float>(0), call.axis<float>(1), call.axis<float>(2)},
                  .tiling = tiling,
                  .dtype = input.dtype,
                  .input = Bytes(input),
                  .output = Bytes(call.output),
                  .channels = int(input.channels),
                  .chunk = int(chunk),
                  .points = int(call.points()),
                  .point_step = int(point_step),
                  .output_step = point_step * Bytes(call.output).axis[0],
                  .step = double(point_step * call.size[call.dims - 1] / call.points()),
                  .fill = float(call.fill),
                  .nan = float(call.nan),
                  .fills = call.padding == Padding::constant || call.padding == Padding::strict,
                  .as_scipy = call.as_scipy,
                  .packed_floats = input.dtype == DType::f32 && input.stride[0] == 1,
                  .prefetched = tiling.rounds == 1      ? 0
                                : input.channels_last() ? 1
                                                        : kMostPrefetched};
  for (int a = 0; a < call.dims; ++a) {
    columns.size[a] = input.size[a], columns.stride[a] = input.stride[a];
    columns.places[a] = std::clamp<int64_t>(input.size[a] - 2, 0, kTrackReach);
  }
  launch(context, call.dims == 2 ? sample_columns<2> : sample_columns<3>,
         tiling.grid(input.channels, chunk), columns);
}

}  // namespace pyops::cuda::warp
