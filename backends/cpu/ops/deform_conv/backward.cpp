// Deformable convolution, backward.
//
// A task takes one slab at a time, and packs the weights and the pixels that it needs for itself.
// For each tile, one product gives the gradient of the columns; one sweep scatters it, correlates
// it with the input, and samples the columns; and a second product adds to the weights' gradient.
// All that a task writes is its own (see schedule.hpp), so it stays in one core's cache and needs
// no atomics. The sums over points carry (carries.hpp).
#include "cpu/ops/deform_conv/bias.hpp"
#include "cpu/ops/deform_conv/sampler.hpp"
#include "cpu/ops/deform_conv/schedule.hpp"
#include "cpu/ops/deform_conv/upstream.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/carver.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::deform {
namespace {

// A row of columns. It is half as long as in the forward pass, since its gradient takes cache too.
// With few filters it is doubled, if all the channels of the wider slab share their offsets.
constexpr int64_t kSlabBytes = 1152, kFewFilters = 128;
// The bands' copies of the input's gradient are made for a few sections at a time, so that they
// stay in the last cache and reuse the same pages. Each thread still gets this many tasks.
constexpr int64_t kWaveBytes = 16 << 20, kTasksPerThread = 4;
// What each thread may use on top of the schedule's budget.
constexpr int64_t kThreadBytes = 6 << 20;
// A piece of a gradient whose copies are added in one task.
constexpr int64_t kMergedPixels = 512, kMergedElements = 1 << 14;
// Each tile adds one term, itself a short sum, to the weights' gradient.
constexpr int64_t kTilesPerCarry = kShortSum / 4;

int64_t slab_depth(const DeformLayer& layer, int64_t element_bytes) {
  const int64_t depth = kSlabBytes / element_bytes;
  const bool shared = layer.input.channels / layer.offset_groups * layer.taps() >= 2 * depth;
  return shared && layer.filters / layer.groups <= kFewFilters ? 2 * depth : depth;
}

Array advanced(Array array, int64_t elements) {
  if (array) array.data = array.as<char>() + elements * size_of(array.dtype);
  return array;
}

// Sums the piece with that number, over some consecutive arrays of `count` values.
template <class T>
void add_copies(const T* first, int64_t copies, int64_t count, int64_t number, Array sum) {
  const Range some = piece(number, kMergedElements, count);
  for (int64_t i = some.begin; i < some.end; i += kLanes<T>) {
    const int lanes = std::min<int64_t>(kLanes<T>, some.end - i);
    Vec<T> total = T(0);
    for (int64_t copy = 0; copy < copies; ++copy) {
      total += Vec<T>::load(first + copy * count + i, lanes);
    }
    with_element(sum, i, [&](auto* destination) { total.store(destination, lanes); });
  }
}

template <class T>
class Backward {
 public:
  Backward(const Context& context, const DeformConvBackward& request)
      : layer_(request),
        blocking_(request, kLanes<T>, slab_depth(request, sizeof(T))),
        schedule_(request, blocking_, kLanes<T>),
        needs_grad_columns_(layer_.grad_input || layer_.grad_offset || layer_.grad_mask),
        needs_input_(layer_.grad_weight || layer_.grad_offset || layer_.grad_mask),
        samples_(layer_.taps() * layer_.points()),
        weight_size_(weights_in(layer_)),
        plane_length_(PackedPlanes<T>::length(schedule_.most_pixels())),
        carries_pixels_(layer_.grad_input && std::is_same_v<T, float> && samples_ > kShortSum),
        team_(team_size(schedule_.parts * schedule_.sections, 2 * work_of(layer_, kLanes<T>))) {
    allocate(context);
  }

  void compute() const {
    for (int64_t wave = 0; wave < waves_; ++wave) {
      const Range sections = Range{0, schedule_.sections}.share(wave, waves_);
      const Range slabs = schedule_.slabs_of(sections);
      parallel_for(team_, schedule_.parts * sections.size(), [&](int64_t task, int thread) {
        const int64_t part = task / sections.size();
        const int64_t section = sections.begin + task % sections.size();
        const Range own = schedule_.slabs_of({section, section + 1});
        for (int64_t s = own.begin; s < own.end; ++s) {
          compute_slab({blocking_.slabs[s], part, section, slabs, scratch_[thread]});
        }
      });
      if (layer_.grad_input && schedule_.bands > 1) merge_bands(slabs);
    }
    if (layer_.grad_weight && schedule_.parts > 1) merge_parts();
    if (!schedule_.first_slots.empty()) {
      if (layer_.grad_offset) merge_slots(offset_slots_, layer_.dims, layer_.grad_offset);
      if (layer_.grad_mask) merge_slots(mask_slots_, 1, layer_.grad_mask);
    }
  }

 private:
  // One thread's buffers.
  struct Scratch {
    T *upstream, *columns, *grad_columns, *weights, *grad_weights, *input, *grad_input;
    T *carried_weights, *carried_input;
    std::uint8_t* marks;
  };

  struct Task {
    const Slab& slab;
    int64_t part, section;
    Range wave;  // its slabs
    const Scratch& scratch;
    int64_t tiles = 0;  // so far
  };

  void cut_waves() {
    const int64_t bytes = schedule_.parts * blocking_.planes() * plane_length_ * sizeof(T);
    const int64_t fewest = divide_up(kTasksPerThread * team_, schedule_.parts);
    waves_ = std::clamp<int64_t>(schedule_.sections / fewest, 1, divide_up(bytes, kWaveBytes));
    for (int64_t wave = 0; wave < waves_; ++wave) {
      const Range slabs = schedule_.slabs_of(Range{0, schedule_.sections}.share(wave, waves_));
      const int64_t planes =
          blocking_.slabs[slabs.end - 1].end_plane() - blocking_.slabs[slabs.begin].first_plane();
      band_size_ = std::max(band_size_, planes * plane_length_);
    }
  }

  void allocate(const Context& context) {
    if (layer_.grad_input && schedule_.bands > 1) cut_waves();
    Carver shared(kCacheLine), own(kCacheLine);
    Scratch unplaced;
    carve_copies(shared), carve_buffers(own, unplaced);
    // Carries seldom touch their memory, and so do not count against the team.
    if (const int64_t excess = own.bytes() - kThreadBytes; excess > 0) {
      const int64_t budget = schedule_.budget * int64_t{sizeof(T)};
      team_ = std::clamp<int64_t>((budget - shared.bytes()) / excess, 1, team_);
    }
    carve_carries(own, unplaced);

    memory_ = Workspace<char>(context, shared.bytes() + team_ * own.bytes());
    Carver carver(kCacheLine, memory_.get());
    carve_copies(carver);
    scratch_.resize(team_);
    for (Scratch& scratch : scratch_)
      carve_buffers(carver, scratch), carve_carries(carver, scratch);
  }

  void carve_copies(Carver& carver) {
    const int64_t slots = schedule_.first_slots.empty() ? 0 : schedule_.first_slots.back();
    const int64_t slot_size = layer_.input.batch * slots * samples_, parts = schedule_.parts;
    carver(offset_slots_, layer_.grad_offset ? slot_size * layer_.dims : 0);
    carver(mask_slots_, layer_.grad_mask ? slot_size : 0);
    carver(part_weights_, layer_.grad_weight && parts > 1 ? parts * weight_size_ : 0);
    carver(bands_, parts * band_size_);
  }

  void carve_buffers(Carver& carver, Scratch& scratch) const {
    const int64_t columns = Upstream<T>::capacity(layer_) * blocking_.largest_pitch;
    const int64_t input = blocking_.sparse ? patch_size<T>(layer_, blocking_) : slab_planes();
    const int64_t grad_input =
        schedule_.bands > 1 ? blocking_.most_planes * kMergedPixels : slab_planes();
    carver(scratch.upstream, Upstream<T>::scratch_size(layer_, blocking_));
    carver(scratch.columns, layer_.grad_weight ? columns : 0);
    carver(scratch.grad_weights, layer_.grad_weight ? slab_weights() : 0);
    carver(scratch.grad_columns, needs_grad_columns_ ? columns : 0);
    carver(scratch.weights, needs_grad_columns_ ? slab_weights() : 0);
    carver(scratch.input, needs_input_ ? input : 0);
    carver(scratch.grad_input, layer_.grad_input ? grad_input : 0);
  }

  void carve_carries(Carver& carver, Scratch& scratch) const {
    int64_t segments = 0;
    for (const Slab& slab : blocking_.slabs) {
      segments = std::max<int64_t>(segments, slab.segments.size());
    }
    carver(scratch.carried_weights, layer_.grad_weight ? slab_weights() : 0);
    carver(scratch.carried_input, carries_pixels_ ? slab_planes() : 0);
    carver(scratch.marks, carries_pixels_ ? segments * plane_length_ : 0);
  }

  // The most elements that a slab has of each.
  int64_t slab_weights() const { return blocking_.group_filters * blocking_.largest_pitch; }
  int64_t slab_planes() const { return blocking_.most_planes * plane_length_; }

  // A band's copy of the input's gradient. Bands are counted over the whole batch.
  PackedPlanes<T> planes_of(int64_t band, Range wave) const {
    return {bands_ + band * band_size_, schedule_.pixels_of(band % schedule_.bands),
            blocking_.slabs[wave.begin].first_plane()};
  }

  void compute_slab(Task task) const {
    const Slab& slab = task.slab;
    T* grad_weights = task.scratch.grad_weights;
    if (needs_grad_columns_) {
      pack_weights(layer_, blocking_, slab, {0, blocking_.group_filters}, task.scratch.weights);
    }
    if (layer_.grad_weight) {
      // Products run over whole vectors, and stale bits in the padding could be slow subnormals.
      std::fill_n(task.scratch.columns, Upstream<T>::capacity(layer_) * slab.pitch, T(0));
      std::fill_n(grad_weights, blocking_.group_filters * slab.pitch, T(0));
    }
    const Range bands =
        Range{0, layer_.input.batch * schedule_.bands}.share(task.part, schedule_.parts);
    for (int64_t band = bands.begin; band < bands.end; ++band) compute_band(task, band);
    if (layer_.grad_weight) {
      if (task.tiles >= kTilesPerCarry) {
        add_carried(grad_weights, task.scratch.carried_weights,
                    blocking_.group_filters * slab.pitch);
      }
      T* copy = part_weights_ + task.part * weight_size_;
      unpack_weights(layer_, blocking_, slab, grad_weights,
                     schedule_.parts > 1 ? copy : layer_.grad_weight.as<T>());
    }
  }

  void compute_band(Task& task, int64_t band) const {
    const Slab& slab = task.slab;
    const int64_t image = band / schedule_.bands;
    const Range points = schedule_.points_of(band % schedule_.bands);
    const Range pixels = schedule_.pixels_of(band % schedule_.bands);
    Sweep<T> sweep{.input = {nullptr, pixels, slab.first_plane()}};
    if (layer_.grad_weight) sweep.columns = task.scratch.columns;
    if (needs_grad_columns_) sweep.grad_columns = task.scratch.grad_columns;
    if (needs_input_) {
      sweep.input.data = task.scratch.input;
      if (!blocking_.sparse) pack_planes(layer_.input, image, slab, pixels, sweep.input);
    }
    if (layer_.grad_input) {
      sweep.grad_input = {task.scratch.grad_input, pixels, slab.first_plane()};
      if (schedule_.bands > 1) sweep.grad_input = planes_of(band, task.wave);
      std::fill_n(sweep.grad_input.of(slab.segments[0]),
                  (slab.end_plane() - slab.first_plane()) * PackedPlanes<T>::length(pixels.size()),
                  T(0));
    }
    const auto carries_of = [&](const Segment& segment) -> PixelCarries<T> {
      if (!carries_pixels_) return {};
      const PackedPlanes<T> carried{task.scratch.carried_input, pixels, slab.first_plane()};
      return {task.scratch.marks + (&segment - slab.segments.data()) * plane_length_,
              sweep.grad_input.of(segment), carried.of(segment), pixels.size() + 1, segment.pitch};
    };
    for (const Segment& segment : slab.segments) {
      if (carries_pixels_) carries_of(segment).start();
    }

    for (int64_t t = 0; t * kTilePoints < points.size(); ++t) {
      const Tile tile(layer_, image, points.piece(t, kTilePoints));
      Upstream<T> upstream(layer_, blocking_, slab, tile, task.scratch.upstream);
      if (needs_grad_columns_) {
        upstream.find_grad_columns(task.scratch.weights, task.scratch.grad_columns);
      }
      for (const Segment& segment : slab.segments) {
        sweep.grad = offset_gradients(task, segment, image);
        sweep.carries = carries_of(segment);
        sweep_segment(layer_, blocking_, slab, segment, tile, sweep);
      }
      if (!sweep.columns) continue;
      upstream.add_grad_weights(sweep.columns, task.scratch.grad_weights);
      if (++task.tiles % kTilesPerCarry == 0) {
        carry(task.scratch.grad_weights, task.scratch.carried_weights,
              blocking_.group_filters * slab.pitch, task.tiles == kTilesPerCarry);
      }
    }
    for (const Segment& segment : slab.segments) {
      if (carries_pixels_) carries_of(segment).finish();
    }

    if (!layer_.grad_input || schedule_.bands > 1) return;
    for (const Segment& segment : slab.segments) {
      write_region<T>(layer_.grad_input, {image, segment.channels(), pixels},
                      {sweep.grad_input.at(segment, 0), segment.pitch});
    }
  }

  OffsetGradients offset_gradients(const Task& task, const Segment& segment, int64_t image) const {
    const int64_t group = segment.offset_group, dims = layer_.dims;
    if (schedule_.first_slots.empty()) {
      const int64_t start = (image * layer_.offset_groups + group) * samples_;
      return {advanced(layer_.grad_offset, start * dims), advanced(layer_.grad_mask, start)};
    }
    const int64_t slot =
        schedule_.first_slots[group] + task.section - schedule_.first_sections[group];
    const int64_t start = (image * schedule_.first_slots.back() + slot) * samples_;
    const int64_t first_channel = group * (layer_.input.channels / layer_.offset_groups);
    T* offset = offset_slots_ + start * dims;
    T* mask = mask_slots_ + start;
    const Slab& first_slab =
        blocking_.slabs[schedule_.slabs_of({task.section, task.section + 1}).begin];
    return {{layer_.grad_offset ? offset : nullptr, dtype_of<T>()},
            {layer_.grad_mask ? mask : nullptr, dtype_of<T>()},
            segment.channel > std::max(first_channel, first_slab.channel)};
  }

  // ---- Adding the copies ----

  void merge_bands(Range wave) const {
    const Range all{0, layer_.input.pixels()};
    const int64_t slabs = wave.size(), pieces = divide_up(all.size(), kMergedPixels);
    parallel_for(team_, layer_.input.batch * slabs * pieces, [&](int64_t task, int thread) {
      const int64_t image = task / pieces / slabs;
      const Range pixels = all.piece(task % pieces, kMergedPixels);
      T* sums = scratch_[thread].grad_input;
      for (const Segment& segment : blocking_.slabs[wave.begin + task / pieces % slabs].segments) {
        std::fill_n(sums, pixels.size() * segment.pitch, T(0));
        for (int64_t band = 0; band < schedule_.bands; ++band) {
          const PackedPlanes<T> planes = planes_of(image * schedule_.bands + band, wave);
          const int64_t first = std::max(pixels.begin, planes.pixels.begin);
          const int64_t count = std::min(pixels.end, planes.pixels.end) - first;
          if (count <= 0) continue;
          const T* copy = planes.at(segment, first);
          T* sum = sums + (first - pixels.begin) * segment.pitch;
          std::transform(copy, copy + count * segment.pitch, sum, sum, std::plus());
        }
        write_region<T>(layer_.grad_input, {image, segment.channels(), pixels},
                        {sums, segment.pitch});
      }
    });
  }

  void merge_parts() const {
    const int64_t pieces = divide_up(weight_size_, kMergedElements);
    const int team = team_size(pieces, schedule_.parts * weight_size_);
    parallel_for(team, pieces, [&](int64_t piece, int) {
      add_copies(part_weights_, schedule_.parts, weight_size_, piece, layer_.grad_weight);
    });
  }

  void merge_slots(const T* slots, int64_t per_sample, const Array& gradient) const {
    const std::vector<int64_t>& first = schedule_.first_slots;
    const int64_t size = samples_ * per_sample, pieces = divide_up(size, kMergedElements);
    const int64_t groups = layer_.offset_groups, tasks = layer_.input.batch * groups * pieces;
    const int team = team_size(tasks, layer_.input.batch * first.back() * size);
    parallel_for(team, tasks, [&](int64_t task, int) {
      const int64_t image = task / pieces / groups, group = task / pieces % groups;
      add_copies(slots + (image * first.back() + first[group]) * size,
                 first[group + 1] - first[group], size, task % pieces,
                 advanced(gradient, task / pieces * size));
    });
  }

  const DeformConvBackward& layer_;
  const Blocking blocking_;
  const Schedule schedule_;
  const bool needs_grad_columns_, needs_input_;
  const int64_t samples_;  // of one offset group of one image
  const int64_t weight_size_, plane_length_;
  const bool carries_pixels_;
  int team_;
  int64_t waves_ = 1, band_size_ = 0;

  Workspace<char> memory_;
  T *offset_slots_, *mask_slots_, *part_weights_, *bands_;  // the copies
  std::vector<Scratch> scratch_;                            // for each thread
};

}  // namespace
}  // namespace pyops::cpu::deform

void pyops::cpu::run(const Context& context, const DeformConvBackward& request) {
  if (request.grad_bias) deform::sum_channels(context, request.grad_output, request.grad_bias);
  if (!(request.grad_input || request.grad_offset || request.grad_mask || request.grad_weight)) {
    return;
  }
  with_type<float, double>(sum_dtype(request.input.dtype),
                           [&]<class T>(T) { deform::Backward<T>(context, request).compute(); });
}
