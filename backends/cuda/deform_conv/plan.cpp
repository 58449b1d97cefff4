#include "cuda/deform_conv/plan.hpp"

#include <algorithm>
#include <numeric>

namespace pyops::cuda::deform {
namespace {

constexpr int64_t kPieceBytes = 16;

// The run that wastes least. Finding a cell costs about as much as sampling eight channels.
int64_t choose_run(int64_t segment) {
  const auto cost = [&](int64_t run) { return divide_up(segment, run) * (run + 8); };
  int64_t best = kTile;
  for (int64_t run = kTile / 2; run >= kShortestRun; run /= 2) {
    if (cost(run) < cost(best)) best = run;
  }
  return best;
}

// Sizes are counted in double, where nothing overflows.
struct Sizes {
  Sizes(const DeformLayer& layer, const Plan& plan)
      : input(layer.input.elements()),
        padded_input(double(layer.input.batch * layer.input.pixels()) * plan.padded_channels()),
        output(double(layer.input.batch * layer.points()) * layer.filters),
        samples(double(layer.input.batch * layer.points()) * layer.offset_groups * layer.taps()),
        weight(double(layer.filters) * (layer.input.channels / layer.groups) * layer.taps()),
        packed_weight(double(layer.groups * plan.units) * kTile * round_up(plan.filters, kTile)),
        arguments(input + output + weight + samples * (layer.dims + bool(layer.mask))),
        element_bytes(size_of(layer.input.dtype)) {}

  double input, padded_input, output, samples, weight, packed_weight, arguments, element_bytes;
};

bool fits_indices(const DeformLayer& layer, const Plan& plan) {
  constexpr double kLimit = 1 << 30;
  // A cell's first pixel shares a word with four flags, and may lie a row before the image.
  constexpr int64_t kMostPixels = 1 << 26;
  for (int a = 0; a < layer.dims; ++a) {
    if (layer.input.size[a] + 2 * layer.window[a].padding > kLimit) return false;
  }
  const double tiles = double(layer.input.batch) * divide_up(layer.points(), kTile);
  return layer.input.pixels() <= kMostPixels && layer.points() / layer.size[0] * kTile < kLimit &&
         layer.points() < kLimit && tiles * layer.groups * plan.units < kLimit &&
         tiles * layer.groups * divide_up(plan.filters, kTile) < kLimit &&
         Sizes(layer, plan).packed_weight < kLimit / 2;
}

// Half of the fixed allowance is kept for the parts of sums that are split to fill the card.
bool within_allowance(double workspace_bytes, double own_elements) {
  return workspace_bytes <= 2 * sizeof(float) * own_elements + 32e6;
}

}  // namespace

Plan::Plan(const DeformLayer& layer) {
  const int64_t channels = layer.input.channels;
  segment = std::gcd(channels / layer.groups, channels / layer.offset_groups);
  padded_segment = round_up(segment, kPieceBytes / size_of(layer.input.dtype));
  segments = channels / segment;
  run = choose_run(segment);
  spans_per_segment = divide_up(segment, run);
  spans_per_offset_group = segments / layer.offset_groups * spans_per_segment;
  spans = segments / layer.groups * spans_per_segment;
  units = divide_up(spans * layer.taps(), slots_per_unit());
  filters = layer.filters / layer.groups;
}

bool suits_tiles(const DeformLayer& layer, const Plan& plan) {
  // Below these, most of a slot and most of a product would be padding.
  constexpr int64_t kShortestSegment = 3, kFewestFilters = 16;
  // A copy of the input does not pay if fewer than one in so many of its pixels are sampled.
  constexpr int64_t kMostPixelsPerSample = 32;
  if (layer.input.dtype == DType::f64 || !fits_indices(layer, plan)) return false;
  if (plan.segment < kShortestSegment && plan.filters < kFewestFilters) return false;
  return is_readable_in_place(layer.input, plan) ||
         layer.input.pixels() / kMostPixelsPerSample <= layer.points() * layer.taps();
}

bool is_readable_in_place(const Image& input, const Plan& plan) {
  const int64_t count = kPieceBytes / size_of(input.dtype), pixel = input.stride[0];
  const auto follows = [&](int a, int64_t pixels) {
    return input.size[a] == 1 || input.stride[a] == pixels * pixel;
  };
  return input.channels_last() && plan.segment == plan.padded_segment && pixel == int32_t(pixel) &&
         follows(1, input.size[0]) && follows(2, input.size[0] * input.size[1]) &&
         pixel % count == 0 && (input.batch == 1 || input.batch_stride % count == 0) &&
         reinterpret_cast<std::uintptr_t>(input.data) % kPieceBytes == 0;
}

bool fits_workspace(const DeformConv& op, const Plan& plan) {
  const Sizes sizes(op, plan);
  // Floats are packed as two terms, and halves in blocks of up to twice the filters.
  return within_allowance((sizes.padded_input + 2 * sizes.packed_weight) * sizes.element_bytes,
                          sizes.arguments);
}

bool fits_workspace(const DeformConvBackward& op, const Plan& plan) {
  const Sizes sizes(op, plan);
  const double taps = sizes.samples * (op.dims * bool(op.grad_offset) + bool(op.grad_mask));
  double floats = sizes.packed_weight, results = taps;
  if (plan.spans_per_offset_group > 1) floats += taps * plan.spans_per_offset_group;
  if (taps > 0 || op.grad_weight)
    floats += sizes.padded_input * sizes.element_bytes / sizeof(float);
  if (op.grad_weight) results += sizes.weight;
  if (op.grad_input) {
    results += sizes.input;
    floats += sizes.padded_input * (op.deterministic ? 3 + 1.0 / plan.padded_segment : 1);
  }
  return within_allowance(floats * sizeof(float), sizes.arguments + results);
}

}  // namespace pyops::cuda::deform
