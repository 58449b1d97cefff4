// The gradient of max_pool, in time that does not grow with the window.
//
// A warp owns a tile of the gradient in shared memory. It goes through the outputs whose windows
// reach the tile, in their order, and adds those whose index lies in it. So each element is written
// once, with no clearing and no floating atomics, and its sum is the same on every run.
#include <algorithm>
#include <array>

#include "cuda/ops/max_pool/windows.cuh"

namespace pyops::cuda {
namespace {

using namespace pooling;

constexpr int kWarps = 2;  // of a block
constexpr int kBatch = 4;  // outputs whose loads a lane has in flight

// The axes of a tile, in the order of memory. Channels are lanes if they are last, and otherwise
// they count as planes.
enum { kLane, kX, kY, kZ, kPlane, kAxes };
using Extents = std::array<int64_t, kAxes>;

int64_t volume(const Extents& extents) {
  return extents[kLane] * extents[kX] * extents[kY] * extents[kZ] * extents[kPlane];
}

// Numbers the places of a box.
template <class Int>
struct Box {
  Box(const Extents& extents)
      : count(volume(extents)), side{extents[0], extents[1], extents[2], extents[3], extents[4]} {}

  __device__ __forceinline__ void place(Int number, Int (&at)[kAxes]) const {
    for (int a = 0; a < kPlane; ++a) {
      const auto [outer, inner] = side[a].divide(number);
      at[a] = inner, number = outer;
    }
    at[kPlane] = number;
  }

  Int count;
  Divisor<Int> side[kAxes];
};

template <class Int>
struct Tiles {
  Box<Int> all, outputs;  // the tiles, and the most outputs that reach one
  Box<int> tile;
  Int size[kAxes];  // of the gradient
  Divisor<Int> planes_per_image;
  bool contiguous;  // whether a tile is one run of the gradient
  bool overlap;     // whether an input can lie in two windows
};

// Adds each lane's term to its sum, in the order of the lanes. A lane without one has null. The
// whole warp calls this.
template <class Sum>
__device__ __forceinline__ void add_in_order(Sum* sum, Sum term) {
  // The lanes that share a sum find each other by setting their bits in its place.
  volatile unsigned* const bits = reinterpret_cast<unsigned*>(sum);
  Sum total = sum ? *sum : 0;
  __syncwarp();
  if (sum) *bits = 0;
  __syncwarp();
  if (sum) atomicOr(const_cast<unsigned*>(bits), 1u << threadIdx.x % kWarp);
  __syncwarp();
  unsigned sharers = sum ? *bits : 0;
  const bool leads = __ffs(sharers) - 1 == threadIdx.x % kWarp;
  total += term;
#pragma unroll 1
  while (__any_sync(kAllLanes, sharers &= sharers - 1)) {
    const Sum next = __shfl_sync(kAllLanes, term, __ffs(sharers) - 1);
    if (sharers) total += next;
  }
  __syncwarp();
  if (leads) *sum = total;
  __syncwarp();
}

template <class T, class Int, class Sum>
__global__ void __launch_bounds__(kWarps* kWarp)
    sum_tiles(const __grid_constant__ Pooling<Int> p, const __grid_constant__ Tiles<Int> t) {
  using Unsigned = std::make_unsigned_t<Int>;
  const int lane = threadIdx.x % kWarp;
  if (thread_index() / kWarp >= t.all.count) return;
  Sum* const sums = shared_memory<Sum>() + threadIdx.x / kWarp * t.tile.count;
#pragma unroll 4
  for (int slot = lane; slot < t.tile.count; slot += kWarp) sums[slot] = 0;
  __syncwarp();

  Int corner[kAxes];
  t.all.place(thread_index() / kWarp, corner);
  for (int a = 0; a < kAxes; ++a) corner[a] *= t.tile.side[a].value;
  const Int first[] = {p.x.first_reaching(corner[kX]), p.y.first_reaching(corner[kY]),
                       p.z.first_reaching(corner[kZ])};

#pragma unroll 1
  for (Int base = 0; base < t.outputs.count; base += kBatch * kWarp) {
    int64_t indices[kBatch];
    T gradients[kBatch] = {};
    typename Pooling<Int>::Pixel outputs[kBatch];
    int origins[kBatch];  // the slots of their lanes and planes
    for (int k = 0; k < kBatch; ++k) {
      Int at[kAxes];
      t.outputs.place(base + k * kWarp + lane, at);
      const auto o = outputs[k] = {first[0] + at[kX], first[1] + at[kY], first[2] + at[kZ]};
      origins[k] = at[kLane] + at[kPlane] * (t.tile.side[kLane].value * t.tile.side[kX].value *
                                             t.tile.side[kY].value * t.tile.side[kZ].value);
      const Int channel = corner[kLane] + at[kLane], plane = corner[kPlane] + at[kPlane];
      indices[k] = -1;
      if ((o.x < p.x.outputs.value) & (o.y < p.y.outputs.value) & (o.z < p.z.outputs.value) &
          (channel < t.size[kLane]) & (plane < t.size[kPlane]) &
          (at[kPlane] < t.tile.side[kPlane].value)) {
        const auto [image, within] = t.planes_per_image.divide(plane);
        const Position<Int> position{image, channel + within,
                                     (o.z * p.y.outputs.value + o.y) * p.x.outputs.value + o.x};
        indices[k] = read_index(p.indices, p.indices.offset(position));
        gradients[k] = fetch(p.small.template as<T>() + p.small.offset(position));
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (base + k * kWarp >= t.outputs.count) break;
      const bool holds = p.large.holds(indices[k]);
      const auto input = p.input(holds ? indices[k] : 0);
      const Unsigned x = input.x - corner[kX], y = input.y - corner[kY], z = input.z - corner[kZ];
      const unsigned width = t.tile.side[kX].value, height = t.tile.side[kY].value;
      const bool lands = holds & (x < width) & (y < height) & (z < t.tile.side[kZ].value) &
                         p.reads(outputs[k], input);
      const int slot = origins[k] + ((z * height + y) * width + x) * t.tile.side[kLane].value;
      if (t.overlap) {
        add_in_order<Sum>(lands ? sums + slot : nullptr, widen(gradients[k]));
      } else if (lands) {
        sums[slot] = Sum(0) + widen(gradients[k]);
      }
    }
  }
  __syncwarp();

  if (t.contiguous) {
    Int start = 0, count = 1;
    for (int a = kPlane; a >= 0; --a) {
      start = start * t.size[a] + corner[a];
      count *= min(Int{t.tile.side[a].value}, t.size[a] - corner[a]);
    }
    T* const run = p.large.template as<T>() + start;
#pragma unroll 4
    for (int slot = lane; slot < count; slot += kWarp) run[slot] = narrow<T>(sums[slot]);
    return;
  }
#pragma unroll 2
  for (int slot = lane; slot < t.tile.count; slot += kWarp) {
    int at[kAxes];
    t.tile.place(slot, at);
    bool exists = true;
    Unsigned offset = 0;
    for (int a = kPlane; a >= 0; --a) {
      exists &= corner[a] + at[a] < t.size[a];
      offset = offset * t.size[a] + (corner[a] + at[a]);
    }
    if (exists) p.large.template as<T>()[offset] = narrow<T>(sums[slot]);
  }
}

// Chooses the shape of a tile.
class Cut {
 public:
  // The side that saves the most doubles, until the tile has no room for more.
  Cut(const MaxPoolBackward& r, int64_t room) : request_(r), room_(room) {
    const Image& image = r.grad_input;
    const int64_t lanes = image.channels_last() ? image.channels : 1;
    size = {lanes, image.size[0], image.size[1], image.size[2],
            image.batch * image.channels / lanes};
    for (bool grew = true; grew;) {
      Extents best = tile;
      double least = INFINITY;
      for (int a = 0; a < kAxes; ++a) {
        Extents wider = tile;
        wider[a] = widened(a);
        if (wider[a] == tile[a] || volume(wider) > room) continue;
        if (const double time = cost(wider); time < least) least = time, best = wider;
      }
      grew = best != tile, tile = best;
    }
    for (int a = 0; a < kAxes; ++a) {
      counts[a] = divide_up(size[a], tile[a]);
      tile[a] = std::min(tile[a], round_up(divide_up(size[a], counts[a]), unit(a, tile[a])));
      outputs[a] = reaching(a, tile[a]);
    }
  }

  // The elements of a tile that follow each other in the gradient.
  int64_t run(const Extents& sides) const {
    int64_t length = sides[0];
    for (int a = 1; a < kAxes && sides[a - 1] == size[a - 1]; ++a) length *= sides[a];
    return length;
  }

  Extents size, tile = {1, 1, 1, 1, 1}, counts, outputs;

 private:
  static bool is_spatial(int a) { return a >= kX && a <= kZ; }

  // Sides are whole strides if they can be, so that no more windows than need be lie on an edge.
  int64_t unit(int a, int64_t side) const {
    const int64_t stride = is_spatial(a) ? request_.window[a - kX].stride : 1;
    return stride <= side ? stride : 1;
  }

  int64_t widened(int a) const {
    return std::min(round_up(2 * tile[a], unit(a, 2 * tile[a])), size[a]);
  }

  // The most outputs along an axis whose windows reach a tile.
  int64_t reaching(int a, int64_t side) const {
    if (!is_spatial(a)) return side;
    const Window& window = request_.window[a - kX];
    const int64_t stride = window.stride, all = request_.grad_output.size[a - kX];
    const int64_t most = side % stride ? (side + window.span() - 2) / stride + 1
                                       : (side - 1 + window.padding) / stride + 1 +
                                             (window.span() - 1 - window.padding) / stride;
    return side == size[a] ? all : std::min(most, all);
  }

  // The time for one element, in visits of an output. Short runs waste sectors.
  double cost(const Extents& sides) const {
    constexpr double kReadRun = 1, kWrittenRun = 4;
    constexpr double kScattered = 0.3;  // to find each element's place in the gradient
    double visits = 1;
    for (int a = 0; a < kAxes; ++a) visits *= double(reaching(a, sides[a])) / sides[a];
    const int64_t length = run(sides);
    // A small tile that is not contiguous may grow into one that is, so that cost comes gradually.
    const double scattered = length < volume(sides) ? kScattered * volume(sides) / room_ : 0;
    return visits * (1 + kReadRun / length) + kWrittenRun / length + scattered;
  }

  const MaxPoolBackward& request_;
  int64_t room_;
};

// The most windows that an input lies in.
double count_covering(const Window (&windows)[3], const Image& pooled) {
  double covering = 1;
  for (int a = 0; a < 3; ++a) {
    covering *= std::min(divide_up(windows[a].span(), windows[a].stride), pooled.size[a]);
  }
  return covering;
}

template <class T, class Int, class Sum>
void launch_tiles(const Context& context, const MaxPoolBackward& r) {
  // Large tiles read fewer outputs twice, but leave room for fewer warps.
  constexpr int64_t kSmallestTile = 128, kTileBytes = 4096, kManyWindows = 25;
  const double covering = count_covering(r.window, r.grad_output);
  const int64_t most = (covering > kManyWindows ? 2 : 1) * kTileBytes / sizeof(Sum);
  const int64_t warps = device_of(context).resident_threads / kWarp / 4;
  const Cut cut(r, std::clamp(r.grad_input.elements() / warps, kSmallestTile, most));
  const Extents& size = cut.size;
  const Grid grid{divide_up(volume(cut.counts), kWarps), kWarps * kWarp,
                  kWarps * volume(cut.tile) * int64_t{sizeof(Sum)}};
  launch(context, sum_tiles<T, Int, Sum>, grid, {r.window, r.grad_input, r.grad_output, r.indices},
         {.all = cut.counts,
          .outputs = cut.outputs,
          .tile = cut.tile,
          .size = {Int(size[0]), Int(size[1]), Int(size[2]), Int(size[3]), Int(size[4])},
          .planes_per_image = r.grad_input.channels / size[kLane],
          .contiguous = cut.run(cut.tile) == volume(cut.tile),
          .overlap = covering > 1});
}

__global__ void check_windows(Pooling<int64_t> p, Order<int64_t> order,
                              IndexCheck::Reporter reporter) {
  if (thread_index() >= order.count) return;
  const Position<int64_t> at = order.position(thread_index());
  const int64_t index = read_index(p.indices, p.indices.offset(at));
  if (!p.large.holds(index) || !p.reads(p.output(at.pixel), p.input(index))) reporter.report(index);
}

}  // namespace

void run(const Context& context, const MaxPoolBackward& r) {
  const IndexCheck check(context, r.check_indices);
  if (r.check_indices) {
    launch(context, check_windows, cover(r.indices.elements()),
           {r.window, r.grad_input, r.grad_output, r.indices},
           {r.indices, r.indices.channels_last()}, check.reporter());
  }
  const DType dtype = r.grad_input.dtype;
  const bool narrow =
      fit_32_bits(r.grad_input, r.grad_output, r.indices) && windows_fit_32_bits(r.window);
  with_type<float, double, Half, BFloat16, std::uint32_t, uint64_t>(
      is_floating(dtype) ? dtype : bits_dtype(dtype), [&]<class T>(T) {
        if constexpr (std::is_same_v<T, float>) {
          constexpr int kLongestFloatSum = 128;  // that keeps its digits
          if (count_covering(r.window, r.grad_output) > kLongestFloatSum) {
            return launch_tiles<T, int64_t, double>(context, r);
          }
        }
        with_counter_for<T>(narrow,
                            [&]<class Int>(Int) { launch_tiles<T, Int, Wide<T>>(context, r); });
      });
  if (const auto index = check.bad_index()) fail_outside_window(*index);
}

}  // namespace pyops::cuda
