#include "cpu/ops/deform_conv/blocking.hpp"

#include <algorithm>
#include <bit>
#include <limits>

namespace pyops::cpu::deform {
namespace {

// Keeps the pixels under a tile in the L2 cache when there are few taps.
constexpr int64_t kWidestSlab = 256;
// Fetching an element from the input costs about as much as packing this many.
constexpr double kFetchCost = 16;
// Elements of padding in an image's planes that are too few to matter.
constexpr double kFreePadding = 1 << 19;

int64_t pitch_of(int64_t width, int64_t lanes) {
  if (width == 1) return 1;
  const int64_t narrow = std::bit_ceil(std::max<uint64_t>(width, kNarrowestVector));
  return narrow < lanes ? narrow : round_up(width, lanes);
}

// The largest width up to `width` that needs no padding.
int64_t unpadded(int64_t width, int64_t lanes) {
  if (width >= lanes) return width - width % lanes;
  return width >= kNarrowestVector ? std::bit_floor<uint64_t>(width) : 1;
}

// Moves `end` back to a multiple of `unit`, if one lies past `begin`.
int64_t align_end(int64_t begin, int64_t end, int64_t unit) {
  const int64_t aligned = end - end % unit;
  return aligned > begin ? aligned : end;
}

// A lanewise slab has its channels side by side at each tap. Another one has no gaps.
void place_columns(Slab& slab, int64_t taps, int64_t lanes, bool lanewise) {
  int64_t reach = 0;
  for (const Segment& segment : slab.segments) {
    reach = std::max(reach, segment.channel - slab.channel + segment.pitch);
  }
  for (Segment& segment : slab.segments) {
    segment.column = (segment.channel - slab.channel) * (lanewise ? 1 : taps);
    segment.tap_stride = lanewise ? round_up(reach, lanes) : segment.width;
  }
  slab.depth = taps * (lanewise ? round_up(reach, lanes) : slab.width);
  // The spare vector takes a segment's padding. An odd count spreads rows over the cache's sets.
  slab.pitch = ((divide_up(slab.depth, lanes) + 1) | 1) * lanes;
}

std::vector<Slab> cut_slabs(const DeformLayer& layer, const Blocking& blocking, int64_t lanes,
                            int64_t widest, bool padded) {
  const int64_t channels = layer.input.channels, sharing = channels / layer.offset_groups;
  const int64_t group = blocking.group_channels;
  std::vector<Slab> slabs;
  for (int64_t channel = 0, plane = 0; channel < channels;) {
    const int64_t limit = blocking.lanewise ? channels : round_up(channel + 1, group);
    int64_t end = std::min(channel + widest, limit);
    if (end < limit) end = align_end(channel, align_end(channel, end, group), sharing);

    Slab& slab = slabs.emplace_back();
    slab.channel = channel, slab.width = end - channel;
    slab.filters = {channel / group * blocking.group_filters,
                    divide_up(end, group) * blocking.group_filters};
    while (channel < end) {
      int64_t width = std::min(end, round_up(channel + 1, sharing)) - channel;
      if (!padded) width = unpadded(width, lanes);
      slab.segments.push_back({channel, width, channel / sharing, pitch_of(width, lanes), plane});
      channel += width, plane += slab.segments.back().pitch;
    }
    place_columns(slab, layer.taps(), lanes, blocking.lanewise);
  }
  return slabs;
}

}  // namespace

Blocking::Blocking(const DeformLayer& layer, int64_t lanes, int64_t depth)
    : group_channels(layer.input.channels / layer.groups),
      group_filters(layer.filters / layer.groups),
      lanewise(2 * group_filters <= lanes && 2 * layer.input.channels >= lanes) {
  const double pixels = layer.input.pixels(), samples = double(layer.points()) * layer.taps();
  sparse = samples * (1 << layer.dims) * kFetchCost < pixels;

  // With one vector, a sample's corners cost as much to find as to read. Two are worth long rows.
  const int64_t narrowest = 2 * lanes * layer.taps() <= 3 * depth ? 2 * lanes : lanes;
  const int64_t widest = std::clamp(depth / layer.taps() / lanes * lanes, narrowest, kWidestSlab);
  slabs = cut_slabs(layer, *this, lanes, widest, true);
  // The input's planes and its gradient's may be padded by as much as the offsets take.
  const double padding = 2 * pixels * (planes() - layer.input.channels);
  if (padding > samples * layer.dims * layer.offset_groups + kFreePadding) {
    slabs = cut_slabs(layer, *this, lanes, widest, false);
  }

  for (const Slab& slab : slabs) {
    largest_pitch = std::max(largest_pitch, slab.pitch);
    most_planes = std::max(most_planes, slab.end_plane() - slab.first_plane());
    most_filters = std::max(most_filters, slab.filters.size());
  }
  wide = layer.coordinate == DType::f64 ||
         (pixels + 1) * most_planes > std::numeric_limits<std::uint32_t>::max();
}

int64_t work_of(const DeformLayer& layer, int64_t lanes) {
  const double samples = double(layer.input.batch) * layer.points() * layer.taps();
  const double vectors = double(layer.input.channels) / lanes;
  const double work = samples * (layer.offset_groups * (1 << layer.dims) +
                                 vectors * (layer.filters / layer.groups + (1 << layer.dims)));
  return static_cast<int64_t>(std::min(work, 0x1p60));
}

int64_t elements_of(const DeformLayer& layer) {
  const int64_t per_tap = layer.offset_groups * (layer.dims + bool(layer.mask));
  return layer.input.elements() + weights_in(layer) +
         layer.input.batch * layer.points() * (layer.taps() * per_tap + layer.filters);
}

}  // namespace pyops::cpu::deform
