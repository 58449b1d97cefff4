// What the result and the grid's gradient share: both read the image at every point, and their
// points are independent. Threads take tiles of points, locate each once, and run over the
// channels.
#pragma once

#include <span>

#include "cpu/grid_sample/locate.hpp"
#include "cpu/grid_sample/pixels.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::grid {

// Values that a kernel with channels in its lanes holds for one tile: they stay in the L1 cache.
inline constexpr int kStagedValues = 8192;

// The image that kernels read: the input, or a channels-last copy of a few of its images at a time.
class Source {
 public:
  Source(const Context& context, const GridSampler& sampler);

  const Image& image() const { return image_; }
  // Whether a kernel's lanes hold the channels of a point, and not a point each.
  bool channels_in_lanes() const { return image_.channels_last(); }
  // The points and channels that such a kernel takes at a time.
  int tile_points() const { return tile_points_; }
  int chunk() const { return chunk_; }

  // Makes images available from `batch` on, and returns how many.
  int64_t load(int64_t batch);

  template <class T>
  const T* data(int64_t batch) const {
    return image_.as<T>() + (batch - first_) * image_.batch_stride;
  }

  // The largest origin from which whole vectors of channels end within the image.
  int64_t last_safe_origin(const Footprint& footprint, int lanes) const;

 private:
  const Image& input_;
  Image image_;
  Workspace<char> copy_;
  int64_t first_ = 0, round_;
  int tile_points_, chunk_;
};

template <class G>
struct Located : Tile {
  std::span<const G> groups;
  typename G::V* scratch;
};

// Calls kernel(Located<G>) for every tile, with `scratch` vectors for each of its groups.
template <class G, class Kernel>
void sweep(const Context& context, const Locator& locator, Source& source, int scratch,
           const Kernel& kernel) {
  const GridSampler& sampler = locator.sampler;
  const int64_t points = sampler.points(), batch = sampler.input.batch;
  const int64_t tile_points = source.tile_points(), tiles = divide_up(points, tile_points);
  const int team =
      team_size(batch * tiles, batch * points * (sampler.input.channels + 1) * G::kTaps);
  const int64_t capacity = locator.capacity<G>(std::min(points, tile_points));
  const Workspace<G> groups(context, team * capacity);
  const Workspace<typename G::V> vectors(context, team * capacity * scratch);

  for (int64_t first = 0, images; first < batch; first += images) {
    images = source.load(first);
    parallel_for(team, images * tiles, [&](int64_t task, int thread) {
      const int64_t point = task % tiles * tile_points;
      const Tile tile{first + task / tiles, point,
                      static_cast<int>(std::min(tile_points, points - point))};
      G* own = groups.get() + thread * capacity;
      const std::span<const G> located(own, locator.locate(tile, own));
      kernel(Located<G>{tile, located, vectors.get() + thread * capacity * scratch});
    });
  }
}

}  // namespace pyops::cpu::grid
