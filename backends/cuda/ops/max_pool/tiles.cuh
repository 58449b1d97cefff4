// Cuts the gradient of max_pool into tiles, and finds the terms that each of them receives.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "cuda/ops/max_pool/windows.cuh"
#include "cuda/primitives/streaming.cuh"
#include "ops/max_pool.hpp"

namespace pyops::cuda::pooling {

// The axes of a tile, in the order of memory. Channels are lanes if they are last, and otherwise
// they count as planes.
enum { kLane, kX, kY, kZ, kPlane, kAxes };
using Extents = std::array<int64_t, kAxes>;

inline int64_t volume(const Extents& extents) {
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

// The threads that share a tile. If `depth` is above 1, each takes a single column of so many
// outputs along z. Otherwise they take one output after another.
struct Crew {
  int threads, depth = 1;
};

// Chooses the shape of a tile.
class Cut {
 public:
  // The side that saves the most doubles, until the tile has no room for more.
  Cut(const MaxPoolBackward& r, int64_t room, Crew crew) : request_(r), room_(room), crew_(crew) {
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
        // The last step may be a shorter one.
        while (wider[a] > tile[a] && !has_threads_for(wider)) --wider[a];
        if (wider[a] == tile[a]) continue;
        if (const double time = cost(wider); time < least) least = time, best = wider;
      }
      grew = best != tile, tile = best;
    }
    for (int a = 0; a < kAxes; ++a) {
      counts[a] = divide_up(size[a], tile[a]);
      tile[a] = std::min(tile[a], round_up(divide_up(size[a], counts[a]), unit(a, tile[a])));
    }
    columns = reaching(tile), writers = tile;
    writers[kZ] = std::clamp<int64_t>(crew.threads * tile[kZ] / volume(tile), 1, tile[kZ]);
  }

  // The elements of a tile that follow each other in the gradient.
  int64_t run(const Extents& sides) const {
    int64_t length = sides[0];
    for (int a = 1; a < kAxes && sides[a - 1] == size[a - 1]; ++a) length *= sides[a];
    return length;
  }

  Extents size, tile = {1, 1, 1, 1, 1}, counts, columns, writers;

 private:
  static bool is_spatial(int a) { return a >= kX && a <= kZ; }

  // Sides are whole strides if they can be, so that no more windows than need be lie on an edge.
  int64_t unit(int a, int64_t side) const {
    const int64_t stride = is_spatial(a) ? request_.window[a - kX].stride : 1;
    return stride <= side ? stride : 1;
  }

  // Columns are as deep as they can be, since a shorter one takes as long.
  int64_t widened(int a) const {
    int64_t side = std::min(round_up(2 * tile[a], unit(a, 2 * tile[a])), size[a]);
    if (a != kZ || crew_.depth == 1) return side;
    const int64_t most = std::min(size[a], room_ * tile[a] / volume(tile));
    while (side < most && reaching(a, side + 1) <= reaching(a, side)) ++side;
    return side;
  }

  bool has_threads_for(const Extents& sides) const {
    return crew_.depth == 1 || volume(reaching(sides)) <= crew_.threads;
  }

  // The most columns along an axis whose windows reach a tile.
  int64_t reaching(int a, int64_t side) const {
    if (!is_spatial(a)) return side;
    const Window& window = request_.window[a - kX];
    const int64_t stride = window.stride, all = request_.grad_output.size[a - kX];
    const int64_t most = side % stride ? (side + window.span() - 2) / stride + 1
                                       : (side - 1 + window.padding) / stride + 1 +
                                             (window.span() - 1 - window.padding) / stride;
    return divide_up(side == size[a] ? all : std::min(most, all), a == kZ ? crew_.depth : 1);
  }

  Extents reaching(Extents sides) const {
    for (int a = 0; a < kAxes; ++a) sides[a] = reaching(a, sides[a]);
    return sides;
  }

  // The time for one element, in visits of an output. Short runs waste sectors.
  double cost(const Extents& sides) const {
    constexpr double kReadRun = 1, kWrittenRun = 4;
    constexpr double kScattered = 0.3;  // to find each element's place in the gradient
    double visits = crew_.depth;
    for (int a = 0; a < kAxes; ++a) visits *= double(reaching(a, sides[a])) / sides[a];
    const int64_t length = run(sides);
    // A small tile that is not contiguous may grow into one that is, so that cost comes gradually.
    const double scattered = length < volume(sides) ? kScattered * volume(sides) / room_ : 0;
    return visits * (1 + kReadRun / length) + kWrittenRun / length + scattered;
  }

  const MaxPoolBackward& request_;
  int64_t room_;
  Crew crew_;
};

// An output's gradient, and its place in a tile or -1.
template <class T>
struct Term {
  int slot;
  T gradient;
};

inline constexpr int kTapBits = 32;  // Columns take no dilated window that is longer.

template <class Int>
struct Tiles {
  Tiles(const MaxPoolBackward& r, const Cut& cut)
      : pooling(r.window, r.grad_input, r.grad_output, r.indices),
        all(cut.counts),
        columns(cut.columns),
        tile(cut.tile),
        writers(cut.writers),
        planes_per_image(r.grad_input.channels / cut.size[kLane]),
        contiguous(cut.run(cut.tile) == tile.count) {
    std::ranges::copy(cut.size, size);
    for (int a = 0; a < 3; ++a) {
      for (int64_t i = 0; i < kTapBits; i += r.window[a].dilation) taps[a] |= 1u << i;
    }
  }

  Pooling<Int> pooling;
  Box<Int> all, columns;  // the tiles, and the most columns that reach one
  Box<int> tile;
  Box<int> writers;  // the same with fewer slices: each place stands for every so many along z
  Int size[kAxes];   // of the gradient
  Divisor<Int> planes_per_image;
  bool contiguous;        // whether a tile is one run of the gradient
  unsigned taps[3] = {};  // of a window: bit i % kTapBits is set if it reads its ith input
};

template <class T, class Int>
class Tile {
  using Unsigned = std::make_unsigned_t<Int>;

 public:
  static constexpr int kBatch = 4;  // outputs whose loads a thread has in flight

  __device__ __forceinline__ Tile(const Tiles<Int>& tiles, Int number)
      : t(tiles), p(tiles.pooling) {
    t.all.place(number, corner);
    for (int a = 0; a < kAxes; ++a) corner[a] *= t.tile.side[a].value;
    first[0] = p.x.first_reaching(corner[kX]), first[1] = p.y.first_reaching(corner[kY]);
    first[2] = p.z.first_reaching(corner[kZ]);
  }

  // The terms of kBatch of the outputs that reach the tile, `step` apart from `number` on.
  __device__ __forceinline__ void find_terms(Int number, int step, Term<T>* terms) const {
    int64_t indices[kBatch];
    Column columns[kBatch];
    for (int k = 0; k < kBatch; ++k) {
      const Column& column = columns[k] = find_column(number + k * step, 1);
      indices[k] = -1, terms[k].gradient = {};
      if (column.exists) {
        indices[k] = read_index(p.indices, p.indices.offset(column.position));
        terms[k].gradient = fetch(p.small.template as<T>() + p.small.offset(column.position));
      }
    }
    for (int k = 0; k < kBatch; ++k) {
      const bool holds = p.large.holds(indices[k]);
      const Pixel input = p.input(holds ? indices[k] : 0);
      const Unsigned x = input.x - corner[kX], y = input.y - corner[kY], z = input.z - corner[kZ];
      const bool lands =
          holds & (x < side(kX)) & (y < side(kY)) & (z < side(kZ)) & p.reads(columns[k].top, input);
      terms[k].slot = lands ? columns[k].origin + slot_of(x, y, z) : -1;
    }
  }

  // The terms of a column. Its windows agree along x and y, so those are worked out once.
  template <int kDepth>
  __device__ __forceinline__ void find_terms(Int number, Term<Wide<T>> (&terms)[kDepth]) const {
    const Column column = find_column(number, kDepth);
    const Pixel& top = column.top;
    const Int depth = column.exists ? p.z.last_reaching(corner[kZ] + side(kZ) - 1) + 1 - top.z : 0;
    const Span xs = overlap(kX, p.x, top.x), ys = overlap(kY, p.y, top.y);
    const Int front = top.z * p.z.stride.value - p.z.padding;
    const int origin = column.origin + slot_of(xs.first - corner[kX], ys.first - corner[kY], 0);

    const int slice = p.x.outputs.value * p.y.outputs.value;
    const T* gradient = shifted(p.small.template as<T>(), p.small.offset(column.position));
    int index = p.indices.offset(column.position);
    constexpr int kHalf = kDepth / 2;  // of the outputs have their loads in flight together
#pragma unroll
    for (int base = 0; base < kDepth; base += kHalf) {
      T gradients[kHalf];
      for (int i = 0; i < kHalf; ++i, gradient = shifted(gradient, slice * p.small.pixel_stride))
        gradients[i] = base + i < depth ? fetch(gradient) : T{};
      unsigned pixels[kHalf];
      const auto load = [&]<class Index>(Index) {
        const Index* source = shifted(p.indices.template as<Index>(), index);
        Index indices[kHalf];
        for (int i = 0; i < kHalf; ++i, source = shifted(source, slice * p.indices.pixel_stride))
          indices[i] = base + i < depth ? fetch(source) : -1;
        // A bad index becomes the first pixel behind the plane.
        for (int i = 0; i < kHalf; ++i)
          pixels[i] = std::min<std::make_unsigned_t<Index>>(indices[i], unsigned(p.large.pixels));
      };
      p.indices.dtype == DType::i32 ? load(int32_t{}) : load(int64_t{});
      index += kHalf * unsigned(slice * p.indices.pixel_stride);
#pragma unroll
      for (int i = 0, k = base; i < kHalf; ++i, ++k) {
        const Pixel input = p.input(pixels[i]);
        const unsigned x = input.x - xs.first, y = input.y - ys.first, z = input.z - corner[kZ];
        const unsigned behind = input.z - (front + k * p.z.stride.value);
        const bool tap = rotated(xs.taps, x) & rotated(ys.taps, y) & rotated(t.taps[2], behind) & 1;
        const bool lands =
            tap & (x < xs.length) & (y < ys.length) & (z < own_side(kZ)) & (behind < p.z.span);
        terms[k] = {lands ? origin + slot_of(x, y, z) : -1, widen(gradients[i])};
      }
    }
  }

  // Stores total(slot) for every slot. This thread is number `own` of `step`.
  template <class Total>
  __device__ __forceinline__ void write(int own, int step, const Total& total) const {
    if (t.contiguous) {
      Int start = 0, count = 1;
      for (int a = kPlane; a >= 0; --a) start = start * t.size[a] + corner[a], count *= own_side(a);
      T* const run = p.large.template as<T>() + start;
#pragma unroll 4
      for (int slot = own; slot < count; slot += step) run[slot] = narrow<T>(total(slot));
      return;
    }
    const int slices = t.writers.side[kZ].value;
    const Unsigned elements = Unsigned(slices) * t.size[kY] * t.size[kX] * t.size[kLane];
#pragma unroll 1
    for (int writer = own; writer < t.writers.count; writer += step) {
      int at[kAxes], slot = 0;
      t.writers.place(writer, at);
      bool exists = true;
      Unsigned offset = 0;
      for (int a = kPlane; a >= 0; --a) {
        exists &= at[a] < own_side(a);
        offset = offset * t.size[a] + (corner[a] + at[a]), slot = slot * side(a) + at[a];
      }
#pragma unroll 2
      for (int z = at[kZ]; z < (exists ? own_side(kZ) : 0); z += slices) {
        p.large.template as<T>()[offset] = narrow<T>(total(slot));
        offset += elements, slot += slot_of(0, 0, slices);
      }
    }
  }

 private:
  using Pixel = typename Pooling<Int>::Pixel;

  struct Column {
    Pixel top;  // its first output
    Position<Int> position;
    int origin;  // the slot of its lane and plane
    bool exists;
  };

  // The inputs along an axis that lie in both the tile and a window.
  struct Span {
    Int first, length;
    unsigned taps;  // as Tiles::taps, from the first on
  };

  __device__ __forceinline__ int side(int a) const { return t.tile.side[a].value; }
  // The same, without what lies beyond the gradient.
  __device__ __forceinline__ int own_side(int a) const {
    return min(Int{side(a)}, t.size[a] - corner[a]);
  }

  __device__ __forceinline__ int slot_of(unsigned x, unsigned y, unsigned z) const {
    return ((z * side(kY) + y) * side(kX) + x) * side(kLane);
  }

  static __device__ __forceinline__ unsigned rotated(unsigned bits, unsigned by) {
    return __funnelshift_r(bits, bits, by);
  }

  __device__ __forceinline__ Span overlap(int a, const WindowAxis<Int>& axis, Int output) const {
    const Int window = output * axis.stride.value - axis.padding, start = max(window, corner[a]);
    const Int end = min(window + axis.span, corner[a] + own_side(a));
    return {start, max(end - start, Int{0}), rotated(t.taps[a - kX], start - window)};
  }

  __device__ __forceinline__ Column find_column(Int number, int depth) const {
    Int at[kAxes];
    t.columns.place(number, at);
    const Pixel o{first[0] + at[kX], first[1] + at[kY], first[2] + at[kZ] * depth};
    const Int channel = corner[kLane] + at[kLane], plane = corner[kPlane] + at[kPlane];
    const auto [image, within] = t.planes_per_image.divide(plane);
    const bool exists = (o.x < p.x.outputs.value) & (o.y < p.y.outputs.value) &
                        (o.z < p.z.outputs.value) & (channel < t.size[kLane]) &
                        (plane < t.size[kPlane]) & (at[kPlane] < side(kPlane));
    return {o,
            {image, channel + within, (o.z * p.y.outputs.value + o.y) * p.x.outputs.value + o.x},
            int(at[kLane] + at[kPlane] * slot_of(0, 0, side(kZ))),
            exists};
  }

  const Tiles<Int>& t;
  const Pooling<Int>& p;
  Int corner[kAxes], first[3];  // its first input, and the first output that reaches it
};

}  // namespace pyops::cuda::pooling
