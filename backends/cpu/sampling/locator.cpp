#include "cpu/sampling/locator.hpp"

#include <algorithm>

namespace pyops::cpu::sampling {
namespace {

// A call with much work in few points has smaller tiles, down to a cache line of each plane, until
// there are enough for a large team.
constexpr int64_t kWantedTiles = 64, kSmallestTile = 16, kLeastTileValues = 8192;

}  // namespace

Footprint::Footprint(const Image& image, int dims, int side)
    : dims(dims), side(side), taps(0), span(0) {
  for (int a = 0; a < 3; ++a) {
    stride[a] = image.size[a] > 1 ? image.stride[a] : 0;
    for (int k = 0; k < kLongestSide; ++k) {
      slot[a][k] = std::min<int64_t>(k, image.size[a] - 1) * stride[a];
    }
  }
  for (std::uint8_t z = 0; z < (dims == 3 ? side : 1); ++z) {
    for (std::uint8_t y = 0; y < side; ++y) {
      for (std::uint8_t x = 0; x < side; ++x) {
        const int64_t offset = slot[0][x] + slot[1][y] + slot[2][z];
        tap[taps++] = {offset, untouched(0, x) | untouched(1, y) | untouched(2, z), {x, y, z}};
        span = std::max(span, offset);
      }
    }
  }
}

Tiling::Tiling(const Sampler& sampler) : points(sampler.points()), tile_points(kLargestTile) {
  const Image& input = sampler.input;
  while (tile_points > kSmallestTile && tile_points * input.channels >= 2 * kLeastTileValues &&
         input.batch * divide_up(points, tile_points) < kWantedTiles) {
    tile_points /= 2;
  }
  per_image = divide_up(points, tile_points);
  tile_points = std::min(tile_points, points);
}

Locator::Locator(const Sampler& sampler, const Image& image, bool slopes)
    : sampler(sampler), footprint(image, sampler.dims, taps_of(sampler.mode)), slopes(slopes) {
  for (int a = 0; a < sampler.dims; ++a) {
    std::get<0>(axes)[a] = sampler.axis<float>(a);
    std::get<1>(axes)[a] = sampler.axis<double>(a);
  }
  const int64_t points = sampler.size[0] * sampler.size[1];
  for (int64_t z = 0; sampler.is_stack() && z * points < points + kLargestTile; ++z) {
    slices_.insert(slices_.end(), points, z * footprint.stride[2]);
  }
}

template <class Real>
void Locator::move_to_slices(Located<Real>& tile, Group<Real>* groups, int64_t first_slice) const {
  using Offsets = Vec<int64_t>;
  const int64_t points = sampler.size[0] * sampler.size[1];
  const int64_t first = (tile.first / points - first_slice) * footprint.stride[2];
  const int64_t* const slices = slices_.data() + tile.first % points;
  for (Group<Real>& group : std::span(groups, tile.groups.size())) {
    // Spare lanes stay in the tile's first slice.
    for (int p = 0; p < kLanes<Real>; p += Offsets::kSize) {
      const Offsets slice = select(Offsets::first(group.count - p),
                                   Offsets::load(slices + group.first + p), Offsets(0));
      (Offsets::load(group.origin + p) + slice + Offsets(first)).store(group.origin + p);
    }
  }
  const int64_t last = first + slices[tile.count - 1];
  tile.origins.begin += std::min(first, last), tile.origins.end += std::max(first, last);
}

template void Locator::move_to_slices(Located<float>&, Group<float>*, int64_t) const;
template void Locator::move_to_slices(Located<double>&, Group<double>*, int64_t) const;

}  // namespace pyops::cpu::sampling
