#include "cuda/ops/deform_conv/plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cuda/ops/deform_conv/budget.hpp"
#include "runtime/carver.hpp"

namespace pyops::cuda::deform {
namespace {

constexpr double kIndexLimit = 1 << 30;
constexpr int kMostTilePoints = kMostTileThreads / kWarpgroup * kSide;
constexpr int kLineBytes = 128;  // of the caches, at which each buffer starts
constexpr int kUsualOffset = 5;  // pixels, which few learned offsets exceed

int64_t segment_of(const DeformLayer& layer) {
  return std::gcd(layer.input.channels / layer.groups, layer.input.channels / layer.offset_groups);
}

// The pixels under `points` consecutive points when the offsets are zero.
int64_t reach(const Window& window, int64_t points) {
  return (points - 1) * window.stride + window.span();
}

// A cut of the points into boxes that are `x` wide, up to `z` deep, and hold `most` at most.
struct Boxes {
  Boxes(const DeformLayer& layer, int x, int z, int most) : sides{x, most / (x * z), z} {
    const int64_t batch = layer.input.batch;
    for (int a = 0; a < layer.dims; ++a) {
      counts[a] = divide_up(layer.size[a], sides[a]);
      if (a > 0) sides[a] = divide_up(layer.size[a], counts[a]);
      pixels *= std::min(reach(layer.window[a], sides[a]) + 2 * kUsualOffset, layer.input.size[a]) /
                double(layer.window[a].stride);
    }
    if (layer.dims == 2) {
      if (counts[0] * counts[1] == 1) sides[2] = std::min<int64_t>(most / (x * sides[1]), batch);
      counts[2] = divide_up(batch, sides[2]);
      pixels *= sides[2];
    }
    tiles = (layer.dims == 2 ? 1 : batch) * counts[0] * counts[1] * counts[2];
    points = round_up(sides[0] * sides[1] * sides[2], kSide);
  }

  int sides[3], counts[3] = {1, 1, 1};
  int64_t tiles;
  int points;         // of a tile, in whole warpgroups
  double pixels = 1;  // that a tile reads, as if the strides were 1
};

struct Split {
  int parts;
  double time;  // in steps
};

// Blocks that leave multiprocessors idle may share their steps with others.
Split split_steps(int64_t blocks, int steps, int most_parts, const Device& device) {
  constexpr double kBlockSteps = 3, kSharingSteps = 4;  // what a block and its sums cost besides
  constexpr double kCrowding = 0.25;                    // busy multiprocessors slow each other down
  const auto split = [&](int64_t parts) {
    const double waves = double(blocks * parts) / device.multiprocessors;
    return Split{int(parts),
                 (std::ceil(waves) + kCrowding * waves) * (divide_up(steps, parts) + kBlockSteps) +
                     (parts > 1) * kSharingSteps};
  };
  Split best = split(1);
  for (int waves = 1; waves <= 2 && blocks < device.multiprocessors; ++waves) {
    const Split shared =
        split(std::min<int64_t>(waves * device.multiprocessors / blocks, most_parts));
    if (shared.time < best.time) best = shared;
  }
  return best;
}

void carve_source(Carver& carve, const DeformLayer& layer, const Plan& plan, bool samples,
                  bool blends, Buffers& buffers) {
  carve(buffers.pairs, plan.points() / 2);
  carve(buffers.slots, (layer.groups * plan.steps + kSpareSteps) * kQuad);
  if (plan.lists_blends && blends) {
    carve(buffers.blends, layer.offset_groups * layer.taps() * plan.points());
  }
  if (samples) carve(buffers.image, plan.pieces * size_of(layer.input.dtype) / 2);
}

void carve_weights(Carver& carve, const DeformLayer& layer, const Plan& plan, int64_t operands,
                   Buffers& buffers) {
  carve(buffers.weights, plan.band ? layer.groups * plan.steps * plan.band * 2 * kQuad
                                   : operands * kSide / kOctet * plan.terms * kSlice);
}

}  // namespace

Plan::Plan(const DeformLayer& layer, int band, const Device& device, bool wide_products)
    : band(band) {
  const Image& input = layer.input;
  terms = is_half(input.dtype) ? 1 : 3;
  segment = segment_of(layer);
  segment_octets = divide_up(segment, kOctet);
  octets = input.channels / layer.groups / segment * segment_octets;
  filters = layer.filters / layer.groups;
  filter_sides = wide_products && has_flat_kernels(layer, device) && filters > kSide ? 2 : 1;
  filter_blocks = divide_up(filters, filter_sides * kSide);

  pitch = round_up(input.size[0] + kBorder, 2);  // a pixel's index then has the parity of its x
  rows = input.size[1] + kBorder;
  area = pitch * rows * (layer.dims == 3 ? input.size[2] + kBorder : 1);
  lead = kBorder * (1 + pitch + (layer.dims == 3 ? pitch * rows : 0));
  cut_slabs(layer, device, std::min<int>(kQuad, std::bit_ceil(unsigned(octets))));
}

Plan::Plan(const DeformConv& op, int band, const Device& device)
    : Plan(op, band, device, is_half(op.input.dtype)) {
  const auto fastest = [&](int64_t tiles) {
    return split_steps(tiles * op.groups * filter_blocks, steps, band ? 1 : steps, device);
  };
  choose_box(op, [&](int64_t tiles) { return fastest(tiles).time; });
  step_parts = fastest(tiles).parts;
}

Plan::Plan(const DeformConvBackward& op, int band, const Device& device)
    : Plan(op, band, device, true) {
  const auto fastest = [&](int64_t tiles) {
    return split_steps(tiles * op.groups * slabs, slab_steps, slab_rounds(), device);
  };
  constexpr double kWeightStep = 0.5;  // a step of the weight's gradient, which is spread evenly
  const double weight_steps = kWeightStep * op.groups * filter_blocks * steps;
  choose_box(op, [&](int64_t tiles) {
    return fastest(tiles).time + tiles * weight_steps / device.multiprocessors;
  });
  if (op.grad_input) choose_patch(op, device);
  // A patch of two words leaves little L1 cache. Lanes that sample apart need more, and with few
  // filters it costs less to multiply twice.
  slopes_apart = patch_octets > 0 && patch_words(terms) > 1 && width == kQuad && sharing == 1 &&
                 filters <= kSide && (op.grad_offset || op.grad_mask);
  step_parts = fastest(tiles).parts;
  share_weight_gradient(op, device);
}

void Plan::share_weight_gradient(const DeformLayer& layer, const Device& device) {
  const int room = device.shared_bytes -
                   pipeline_bytes(Kernel::weight_gradient, terms, device.hopper, filter_sides);
  weight_warpgroups = std::min({kWeightWarpgroups, rounds(), room / transposer_bytes(terms)});
  // A block adds its slices one after another, and tensor cores truncate as they add. Up to this
  // many, a float keeps five digits, and a half's error stays below its rounding.
  const int64_t most_slices = terms > 1 ? 128 : 2048;
  constexpr int64_t kFewestSlices = 4;
  const int64_t blocks = layer.groups * filter_blocks * divide_up(rounds(), weight_warpgroups);
  const int64_t slices = point_slices();
  const int64_t fewest_parts = divide_up(slices, most_slices);
  const int64_t waves = divide_up(fewest_parts * blocks, device.multiprocessors);
  weight_parts = std::max(std::min(waves * device.multiprocessors / blocks, slices / kFewestSlices),
                          fewest_parts);
}

void Plan::cut_slabs(const DeformLayer& layer, const Device& device, int slab_octets) {
  width = slab_octets;
  slabs = divide_up(octets, width);
  last_width = octets - (slabs - 1) * width;
  slab_steps = divide_up(layer.taps() * width, kQuad);
  steps = (slabs - 1) * slab_steps + divide_up(layer.taps() * last_width, kQuad);
  sharing = std::gcd(segment_octets, width);
  tap_parts = layer.input.channels / layer.offset_groups / segment * segment_octets / sharing;
  pieces = (layer.input.batch * layer.groups * slabs * area + lead) * width;
  // A list cannot tell that a slot is padding, and does not speed up the kernels for floats.
  constexpr int kFewestSharingOctets = 8;
  lists_blends = has_flat_kernels(layer, device) && terms == 1 && sharing == kQuad &&
                 tap_parts * sharing >= kFewestSharingOctets;
}

// Weighs time(tiles) against the pixels that a tile reads, and against rows that end inside
// a sector of offsets or results.
template <class Time>
void Plan::choose_box(const DeformLayer& layer, const Time& time) {
  constexpr int kSectorPoints = 16, kDeepest = 8;
  constexpr double kPixelCost = 0.1, kRaggedCost = 0.05;
  constexpr double kLatencyShare = 0.3;  // of a step's time, which fewer warpgroups do not shorten
  double best = INFINITY;
  for (const int most : {kMostTilePoints, kMostTilePoints - kSide}) {
    for (int x = 2; x <= most; x += x < 2 * kSectorPoints ? 2 : x) {
      for (int z = 1; z <= kDeepest && z < 2 * layer.size[2] && x * z <= most; z *= 2) {
        const Boxes cut(layer, x, z, most);
        const double ragged =
            x % kSectorPoints && cut.counts[0] > 1 ? double(kSectorPoints) / x : 0;
        const double load = kLatencyShare + (1 - kLatencyShare) * cut.points / kMostTilePoints;
        const double cost = time(cut.tiles) * (load + kPixelCost * cut.pixels / kMostTilePoints +
                                               kRaggedCost * ragged);
        if (cost >= best) continue;
        best = cost, tiles = cut.tiles, tile_pairs = cut.points / 2;
        std::ranges::copy(cut.sides, box);
        std::ranges::copy(cut.counts, boxes);
      }
      if (x >= layer.size[0]) break;
    }
  }
}

// Gives blocks a patch if that pays, and narrows the slabs until one fits.
void Plan::choose_patch(const DeformConvBackward& op, const Device& device) {
  const int words = patch_words(terms);
  // Halves go to the totals by plain atomics, which are as fast as a band's patch or a thin margin.
  const bool cheap_without = terms == 1 && !op.deterministic;
  if ((band && cheap_without) || op.taps() > most_patch_taps(words)) return;

  const int bytes =
      device.shared_bytes - kPatchHeaderBytes -
      pipeline_bytes(Kernel::data_gradients, terms, device.hopper, stage_slices(terms));
  const int room = std::min(most_patch_octets(words, device.hopper),
                            bytes / patch_octet_bytes(words) / kSlice * kSlice);
  // Narrow slabs cost less than a margin under 3 pixels.
  for (const int narrowest_margin : {3, 1}) {
    for (int narrow = width; narrow > 0; narrow /= 2) {
      if (!fit_patch(op, room / narrow, narrowest_margin)) continue;
      narrowed = narrow < width;
      patch_octets = device.hopper ? room : round_up(patch_pixels() * narrow, kSlice);
      return cut_slabs(op, device, narrow);
    }
    if (cheap_without) return;
  }
}

// Finds the widest margin around a tile's pixels that fits. A patch covers the image and one pixel
// around it at most, in whole squares of 2 x 2.
bool Plan::fit_patch(const DeformLayer& layer, int pixels, int narrowest_margin) {
  constexpr int kWidestMargin = 8;
  for (int around = kWidestMargin; around >= narrowest_margin; --around) {
    int64_t sides[3] = {1, 1, box[2]};
    for (int a = 0; a < layer.dims; ++a) {
      sides[a] = std::min(reach(layer.window[a], box[a]) + 2 * around, layer.input.size[a] + 2);
      if (a < 2) sides[a] = round_up(sides[a], 2);
    }
    if (sides[0] * sides[1] * sides[2] > pixels) continue;
    std::ranges::copy(sides, patch);
    std::ranges::fill(margin, around);
    return true;
  }
  return false;
}

int64_t lay_out(const DeformConv& op, const Plan& plan, char* memory, Buffers& buffers) {
  Carver carve(kLineBytes, memory);
  carve_source(carve, op, plan, true, true, buffers);
  const int64_t sides = op.groups * plan.filter_blocks * plan.filter_sides;
  carve_weights(carve, op, plan, sides * plan.steps, buffers);
  if (plan.step_parts > 1) carve(buffers.parts, plan.step_parts * plan.points() * sides * kSide);
  return carve.bytes();
}

int64_t lay_out(const DeformConvBackward& op, const Plan& plan, char* memory, Buffers& buffers) {
  Carver carve(kLineBytes, memory);
  const bool taps_wanted = op.grad_offset || op.grad_mask;
  carve_source(carve, op, plan, taps_wanted || op.grad_weight, bool(op.grad_weight), buffers);
  carve(buffers.upstream,
        (op.groups * plan.point_slices() * plan.filter_octets() + 1) * plan.terms * kSlice);
  if (op.grad_weight) carve(buffers.parts, plan.weight_parts * op.filters * plan.rounds() * kSide);
  if (taps_wanted || op.grad_input) {
    const int64_t rounds = op.groups * plan.slabs * plan.slab_rounds();
    carve_weights(carve, op, plan, rounds * plan.filter_slices(), buffers);
  }
  if (plan.tap_parts > 1) {
    const int64_t count = op.input.batch * op.offset_groups * op.taps() * op.points();
    if (op.grad_offset) carve(buffers.offset_parts, plan.tap_parts * count * op.dims);
    if (op.grad_mask) carve(buffers.mask_parts, plan.tap_parts * count);
  }
  if (!op.grad_input) return carve.bytes();

  const int64_t start = carve.bytes();
  carve(buffers.sums, plan.pieces * kOctet);
  if (op.deterministic) {
    carve(buffers.limbs, plan.pieces * kOctet);
  } else if (plan.terms > 1) {
    carve(buffers.errors, plan.pieces * kOctet);
  }
  buffers.zeroed_bytes = carve.bytes() - start;
  return carve.bytes();
}

int band_of(const DeformLayer& layer) {
  const int64_t channels = layer.input.channels, band = channels / layer.groups;
  const bool in_octets = kOctet % band == 0 && channels / layer.offset_groups % kOctet == 0;
  return layer.groups > 1 && layer.filters == channels && in_octets ? band : 0;
}

int64_t merged_groups(const DeformLayer& layer) {
  return layer.input.channels / std::gcd(layer.input.channels, kSlice);
}

bool suits_tiles(const DeformLayer& layer) {
  // Below these, most of an octet and most of a product would be padding.
  constexpr int64_t kShortestSegment = 3, kFewestFilters = 16;
  // With more pixels than this for each sample, a copy of the input does not pay.
  constexpr int64_t kMostPixelsPerSample = 32;
  if (layer.coordinate != DType::f32 || layer.points() > kMostPoints) return false;
  const int64_t filters = layer.filters / layer.groups;
  if (segment_of(layer) < kShortestSegment && filters < kFewestFilters) return false;

  // The most that padding can make of the sizes that a plan holds.
  double pixels = kQuad * kBorder;
  for (int a = 0; a < layer.dims; ++a) pixels *= layer.input.size[a] + kBorder + 1;
  const double columns = double(layer.input.channels) * layer.taps() * kSide;
  const double weights = columns / segment_of(layer) * round_up(segment_of(layer), kOctet) / kSide *
                         round_up(filters, 2 * kSide);
  return std::max({pixels, columns, weights, 64.0 * layer.filters}) < kIndexLimit &&
         layer.input.pixels() / kMostPixelsPerSample <= layer.points() * layer.taps();
}

bool fits_indices(const DeformLayer& layer, const Plan& plan) {
  const double points = plan.points();
  const double offsets = points * layer.offset_groups * layer.taps() * layer.dims * plan.tap_parts;
  const double upstream =
      points * layer.groups * std::max(plan.filter_octets() * plan.terms, plan.slabs);
  return std::max({4.0 * plan.pieces, offsets, upstream}) < kIndexLimit &&
         plan.weight_parts <= UINT16_MAX;
}

}  // namespace pyops::cuda::deform
