// Chooses grid_sample's kernels, and the layout in which they see the image.
//
// The host never reads the grid, so whether its points are scattered is judged by its shape.
#include <algorithm>
#include <bit>

#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/primitives/access.hpp"
#include "cuda/primitives/scratch.hpp"
#include "cuda/sampling/density.hpp"

namespace pyops::cuda {
namespace {

using namespace grid;

constexpr int64_t kShortestSide = 24;  // of an output that counts as a picture
constexpr int64_t kManyChannels = 8;   // a sector of floats
constexpr int64_t kTinyPlane = 256;    // pixels

// Whether the output is a picture, rather than lists of queries with a few points each.
bool is_picture(const GridSampler& call) {
  return std::min(call.size[0], call.size[1]) >= kShortestSide;
}

bool suits_teams(const GridSampler& call) {
  const Image& input = call.input;
  return call.coordinate == DType::f32 && is_floating(input.dtype) && call.mode != Mode::nearest &&
         call.mode != Mode::quintic && input.channels >= kManyChannels &&
         input.channels * input.pixels() < kNarrowLimit;
}

// Two more passes over the image pay if it is read many times over. A scattered tap wastes most of
// a sector in each channel, so a few such taps are enough. The rows of smooth points are seldom
// straight in a volume, which costs more than repacking it.
bool repacking_pays(const GridSampler& call) {
  if (!is_picture(call) || call.input.channel_stride == 1) return taps_per_pixel(call) >= 0.5;
  return points_per_pixel(call) >= (call.dims == 3 ? 0.5 : 2);
}

// Even so, the few taps of linear sampling are read sooner than they are repacked if a plane stays
// in L1, or if there is a point for each pixel and they are thus likely to be smooth. In a volume
// that holds only while the call is short.
bool is_quick_in_place(const Context& context, const GridSampler& call) {
  constexpr int64_t kFewWaves = 16;
  const Image& input = call.input;
  if (call.mode != Mode::linear || input.channels_last()) return false;
  const bool is_short = input.elements() <= kFewWaves * device_of(context).resident_threads;
  return (input.pixels() <= kTinyPlane && points_per_pixel(call) < 2) ||
         (std::ranges::equal(call.size, input.size) && (call.dims == 2 || is_short));
}

// A warp goes through its channels one after another, so there must be warps enough. Sharing a
// point costs more than a thread takes for four taps of a few channels.
bool suits_channels(const Context& context, const GridSample& call) {
  constexpr int64_t kMostChannels = kNarrowLimit / 32, kLeastShare = 8;
  const Image& input = call.input;
  const int64_t fewest = taps_per_point(call) > 4 ? 3 : kManyChannels;
  return call.coordinate == DType::f32 && is_floating(input.dtype) && taps_per_point(call) <= 16 &&
         input.channels_last() && call.output.channel_stride == 1 && input.channels >= fewest &&
         input.channels < kMostChannels &&
         input.batch * call.points() * kLeastShare >= device_of(context).resident_threads;
}

// The float32 kernels number a batch's points in 32 bits. A batch with too many goes in halves,
// unless each image has too many by itself.
template <class Request>
bool ran_in_halves(const Context& context, const Request& call) {
  const int64_t batch = call.input.batch, half = batch / 2;
  if (call.coordinate != DType::f32 || batch * call.points() < kNarrowLimit ||
      call.input.channels * call.points() >= kNarrowLimit) {
    return false;
  }
  run(context, call.select(0, half));
  run(context, call.select(half, batch - half));
  return true;
}

template <class Request>
Request countable(Request call) {
  const int64_t widest = std::max(call.input.batch, call.input.channels);
  if (widest * call.points() >= kNarrowLimit) call.coordinate = DType::f64;
  return call;
}

bool by_teams(const GridSampler& call, int pack) {
  return suits_teams(call) && (is_in_packs(call.input, pack) || repacking_pays(call));
}

// Whether `border` may pile too many points on a corner, which gets a sixteenth of those that lie
// all around an image.
bool may_pile_up(const GridSampler& call) {
  return call.padding == Padding::border &&
         points_per_pixel(call) * call.input.pixels() > 16 * kMostFloatTerms;
}

// Whether pixels other than the corners may get too many terms. Piles form along the edges too, at
// far fewer points for an average pixel.
bool sums_run_long(const GridSampler& call) {
  constexpr int kMostBorderPoints = 16;
  return taps_per_pixel(call) > kMostFloatTerms ||
         (may_pile_up(call) && points_per_pixel(call) >= kMostBorderPoints);
}

// Float sums for a half image cost five times its own traffic, even where no tap lands.
bool is_sparse_half(const GridSampler& call) {
  return is_half(call.input.dtype) && taps_per_pixel(call) < 0.25;
}

// Float sums are cleared and converted only where taps land.
void differentiate_sparsely(const Context& context, const GridSampleBackward& call) {
  const Image& result = call.grad_input;
  const Scratch sums(context, result, DType::f32, result.channels_last());
  GridSampleBackward summing = call;
  summing.grad_input = sums;
  run(context, Clear{result.data, std::size_t(result.elements() * size_of(result.dtype))});
  clear_taps(context, call, sums);
  differentiate_doubles(context, summing);
  deliver_taps(context, call, sums);
}

// No window sums these points first, so floats are summed in double unless they are few. Atomics of
// neighbouring points share sectors only in planes, which pays for a transpose if there are many.
void differentiate_in_double(const Context& context, GridSampleBackward call) {
  const Image result = call.grad_input;
  if (result && is_sparse_half(call)) return differentiate_sparsely(context, call);
  Scratch sums;
  if (result) {
    const bool few = taps_per_pixel(call) * result.pixels() <= kMostFloatTerms * taps_of(call.mode);
    const DType dtype = result.dtype == DType::f32 && !few ? DType::f64 : sum_dtype(result.dtype);
    const bool transposes =
        result.channels_last() && result.dtype == DType::f64 && taps_per_pixel(call) >= 2;
    if (dtype != result.dtype || transposes) {
      call.grad_input = sums =
          Scratch(context, result, dtype, result.channels_last() && !transposes);
    }
    run(context, Clear{call.grad_input.data, std::size_t(result.elements() * size_of(dtype))});
  }
  differentiate_doubles(context, call);
  if (sums) run(context, image_copy(sums, result));
}

// The grid's gradient, and the input's by floating atomics. `transposed` is for
// differentiate_teams.
void differentiate(const Context& context, GridSampleBackward call, const Image& transposed = {}) {
  if (suits_doubles(call)) return differentiate_in_double(context, call);
  const Image result = call.grad_input;
  const bool teams = by_teams(call, kQuad);
  Scratch input, sums;
  if (teams && call.grad_grid && !is_in_packs(call.input, kQuad)) {
    call.input = input = Scratch::repacked(context, call.input, kQuad);
  }
  CornerSums corners{.channels = result.channels};
  Workspace<double> corner_memory;
  if (result) {
    const DType dtype = sums_run_long(call) ? DType::f64 : DType::f32;
    std::size_t bytes = result.elements() * size_of(dtype);
    if (result.dtype != dtype || (teams && !is_in_packs(result, kQuad))) {
      call.grad_input = sums =
          Scratch(context, result, dtype, teams ? kQuad : result.channels_last());
      bytes = sums.bytes;
    }
    if (dtype == DType::f32 && may_pile_up(call)) {
      constexpr int64_t kEnoughCopies = 32;  // of all planes together
      const int64_t planes = result.batch * result.channels;
      corners.copies = std::bit_ceil<uint64_t>(divide_up(kEnoughCopies, planes));
      const int64_t count = planes * corners.copies * CornerSums::kCorners * CornerSums::kSpacing;
      corner_memory = Workspace<double>(context, count);
      corners.sums = corner_memory.get();
      run(context, Clear{corners.sums, count * sizeof(double)});
    }
    run(context, Clear{call.grad_input.data, bytes});
  }
  teams ? differentiate_teams(context, call, corners, transposed)
        : differentiate_points(context, call, corners);
  if (corners.sums) add_corners(context, corners, call.grad_input);
  if (sums) run(context, image_copy(sums, result));
}

// Points in one long list are likely to be scattered, and a tile would then read its upstream
// gradients all over their planes. They are transposed first.
bool transposing_pays(const GridSampleBackward& call) {
  const Image& upstream = call.grad_output;
  return upstream.channels >= kManyChannels && upstream.channel_stride != 1 &&
         call.size[1] * call.size[2] < kShortestSide;
}

// Global sums beat tiles while they stay in L2, unless many channels share the cost of a point's
// place in a list, or so many points share a pixel that its atomics queue up.
bool suits_nearest_sums(const Context& context, const GridSampleBackward& call) {
  constexpr int kMostCrowd = 1024;
  const int64_t room = device_of(context).l2_bytes / 2;
  return call.mode == Mode::nearest && call.coordinate == DType::f32 &&
         call.input.channels < kManyChannels && points_per_pixel(call) <= kMostCrowd &&
         call.grad_input.elements() * kNearestSumBytes <= room;
}

// The upstream gradient is transposed in passing if that is possible.
void differentiate_exactly(const Context& context, GridSampleBackward call) {
  if (suits_nearest_sums(context, call)) return sum_nearest(context, call);
  const Image upstream = call.grad_output;
  Scratch transposed;
  if (transposing_pays(call)) {
    Image shape = upstream;
    shape.batch_stride = 1;  // not shared
    transposed = Scratch(context, shape, upstream.dtype, kQuad);
  }
  if (call.grad_grid) {
    GridSampleBackward slopes = call;
    slopes.grad_input = {};
    differentiate(context, slopes, transposed);
  }
  if (transposed) {
    if (!call.grad_grid || !by_teams(call, kQuad)) run(context, image_copy(upstream, transposed));
    call.grad_output = transposed;
  }
  sum_tiles(context, call);
}

void differentiate_quintic(const Context& context, GridSampleBackward call) {
  sum_quintic(context, call);
  call.grad_input = {};
  if (call.grad_grid) differentiate(context, call);
}

}  // namespace

void run(const Context& context, const GridSample& request) {
  if (ran_in_halves(context, request)) return;
  GridSample call = countable(request);
  if (call.mode == Mode::nearest) return copy_nearest(context, call);
  if (suits_doubles(call) && call.output.dtype == call.input.dtype)
    return sample_doubles(context, call);
  const int pack = kPackBytes / size_of(call.input.dtype);
  if (call.output.dtype != call.input.dtype) return sample_points(context, call);
  const bool packed = is_in_packs(call.input, pack);
  if (!(packed && suits_teams(call)) && suits_channels(context, call))
    return sample_channels(context, call);
  if (!by_teams(call, pack) || (!packed && is_quick_in_place(context, call)))
    return sample_points(context, call);
  Scratch input;
  if (!packed) {
    input = Scratch(context, call.input, call.input.dtype, pack);
    run(context, image_copy(call.input, input));
    call.input = input;
  }
  sample_teams(context, call);
}

void run(const Context& context, const GridSampleBackward& request) {
  const bool shared = request.grad_input && request.grad_input.batch < request.input.batch;
  if (!shared && ran_in_halves(context, request)) return;
  const GridSampleBackward call = countable(request);
  if (!call.grad_input) return differentiate(context, call);
  if (call.mode == Mode::quintic) return differentiate_quintic(context, call);
  const bool single = call.coordinate == DType::f32;
  const bool few_points = single && !shared && call.points() * taps_per_point(call) <= kFewTaps;
  // The float sums of a tiny image cost less than a block of its own.
  const bool sparse_half = is_sparse_half(call) && call.input.pixels() > kTinyPlane;
  if (few_points && (call.deterministic || sparse_half))
    return differentiate_few_points(context, call);
  // Teams add packs of floats, so their long sums are integers instead.
  const bool exact = call.deterministic || !(single || suits_doubles(call)) ||
                     (sums_run_long(call) && by_teams(call, kQuad));
  exact ? differentiate_exactly(context, call) : differentiate(context, call);
}

}  // namespace pyops::cuda
