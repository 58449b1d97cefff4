// Cuts the gradient of max_pool into tiles, and finds the terms that each of them receives.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "cuda/ops/max_pool/windows.cuh"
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

// Chooses the shape of a tile.
class Cut {
 public:
  // The side that saves the most doubles, until the tile has no room for more.
  Cut(const MaxPoolBackward& r, int64_t room, int64_t most_outputs = INT64_MAX)
      : request_(r), room_(room) {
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
        while (wider[a] > tile[a] && volume(reaching(wider)) > most_outputs) --wider[a];
        if (wider[a] == tile[a]) continue;
        if (const double time = cost(wider); time < least) least = time, best = wider;
      }
      grew = best != tile, tile = best;
    }
    for (int a = 0; a < kAxes; ++a) {
      counts[a] = divide_up(size[a], tile[a]);
      tile[a] = std::min(tile[a], round_up(divide_up(size[a], counts[a]), unit(a, tile[a])));
    }
    outputs = reaching(tile);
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

  Extents reaching(Extents sides) const {
    for (int a = 0; a < kAxes; ++a) sides[a] = reaching(a, sides[a]);
    return sides;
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

// An output's gradient, and its place in a tile or -1.
template <class T>
struct Term {
  int slot;
  T gradient;
};

template <class Int>
struct Tiles {
  Tiles(const MaxPoolBackward& r, const Cut& cut)
      : pooling(r.window, r.grad_input, r.grad_output, r.indices),
        all(cut.counts),
        outputs(cut.outputs),
        tile(cut.tile),
        planes_per_image(r.grad_input.channels / cut.size[kLane]),
        contiguous(cut.run(cut.tile) == tile.count) {
    std::ranges::copy(cut.size, size);
  }

  Pooling<Int> pooling;
  Box<Int> all, outputs;  // the tiles, and the most outputs that reach one
  Box<int> tile;
  Int size[kAxes];  // of the gradient
  Divisor<Int> planes_per_image;
  bool contiguous;  // whether a tile is one run of the gradient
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
    typename Pooling<Int>::Pixel outputs[kBatch];
    int origins[kBatch];  // the slots of their lanes and planes
    for (int k = 0; k < kBatch; ++k) {
      Int at[kAxes];
      t.outputs.place(number + k * step, at);
      const auto o = outputs[k] = {first[0] + at[kX], first[1] + at[kY], first[2] + at[kZ]};
      origins[k] = at[kLane] + at[kPlane] * (t.tile.side[kLane].value * t.tile.side[kX].value *
                                             t.tile.side[kY].value * t.tile.side[kZ].value);
      const Int channel = corner[kLane] + at[kLane], plane = corner[kPlane] + at[kPlane];
      indices[k] = -1, terms[k].gradient = {};
      if ((o.x < p.x.outputs.value) & (o.y < p.y.outputs.value) & (o.z < p.z.outputs.value) &
          (channel < t.size[kLane]) & (plane < t.size[kPlane]) &
          (at[kPlane] < t.tile.side[kPlane].value)) {
        const auto [image, within] = t.planes_per_image.divide(plane);
        const Position<Int> position{image, channel + within,
                                     (o.z * p.y.outputs.value + o.y) * p.x.outputs.value + o.x};
        indices[k] = read_index(p.indices, p.indices.offset(position));
        terms[k].gradient = fetch(p.small.template as<T>() + p.small.offset(position));
      }
    }
    for (int k = 0; k < kBatch; ++k) {
      const bool holds = p.large.holds(indices[k]);
      const auto input = p.input(holds ? indices[k] : 0);
      const Unsigned x = input.x - corner[kX], y = input.y - corner[kY], z = input.z - corner[kZ];
      const unsigned width = t.tile.side[kX].value, height = t.tile.side[kY].value;
      const bool lands = holds & (x < width) & (y < height) & (z < t.tile.side[kZ].value) &
                         p.reads(outputs[k], input);
      const int slot = origins[k] + ((z * height + y) * width + x) * t.tile.side[kLane].value;
      terms[k].slot = lands ? slot : -1;
    }
  }

  // Stores total(slot) for the slots that are `step` apart, from `own` on.
  template <class Total>
  __device__ __forceinline__ void write(int own, int step, const Total& total) const {
    if (t.contiguous) {
      Int start = 0, count = 1;
      for (int a = kPlane; a >= 0; --a) {
        start = start * t.size[a] + corner[a];
        count *= min(Int{t.tile.side[a].value}, t.size[a] - corner[a]);
      }
      T* const run = p.large.template as<T>() + start;
#pragma unroll 4
      for (int slot = own; slot < count; slot += step) run[slot] = narrow<T>(total(slot));
      return;
    }
#pragma unroll 2
    for (int slot = own; slot < t.tile.count; slot += step) {
      int at[kAxes];
      t.tile.place(slot, at);
      bool exists = true;
      Unsigned offset = 0;
      for (int a = kPlane; a >= 0; --a) {
        exists &= corner[a] + at[a] < t.size[a];
        offset = offset * t.size[a] + (corner[a] + at[a]);
      }
      if (exists) p.large.template as<T>()[offset] = narrow<T>(total(slot));
    }
  }

 private:
  const Tiles<Int>& t;
  const Pooling<Int>& p;
  Int corner[kAxes], first[3];  // its first input, and the first output that reaches it
};

}  // namespace pyops::cuda::pooling
