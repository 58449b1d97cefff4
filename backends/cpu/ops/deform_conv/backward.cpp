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
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::deform {
namespace {

// A row of columns. It is half of the forward pass's, since all that is in the cache has a gradient
// beside it, unless the weights are small and a wider slab shares its offsets.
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
        plane_length_(Planes<T>::length(schedule_.most_pixels())),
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
          compute_slab({blocking_.slabs[s], part, section, slabs, scratch_of(thread)});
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
  struct Task {
    const Slab& slab;
    int64_t part, section;
    Range wave;  // its slabs
    T* scratch;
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
    const bool banded = schedule_.bands > 1, weighted = bool(layer_.grad_weight);
    const bool scattered = bool(layer_.grad_input);
    const int64_t slots = schedule_.first_slots.empty() ? 0 : schedule_.first_slots.back();
    const int64_t slot_size = layer_.input.batch * slots * samples_, parts = schedule_.parts;
    Arena<T> shared, own;
    offset_slots_ = shared.reserve(layer_.grad_offset ? slot_size * layer_.dims : 0);
    mask_slots_ = shared.reserve(layer_.grad_mask ? slot_size : 0);
    part_weights_ = shared.reserve(weighted && parts > 1 ? parts * weight_size_ : 0);
    if (scattered && banded) cut_waves();
    bands_ = shared.reserve(parts * band_size_);

    const int64_t columns = Upstream<T>::capacity(layer_) * blocking_.largest_pitch;
    const int64_t weights = blocking_.group_filters * blocking_.largest_pitch;
    const int64_t planes = blocking_.most_planes * plane_length_;
    upstream_ = own.reserve(Upstream<T>::scratch_size(layer_, blocking_));
    columns_ = own.reserve(weighted ? columns : 0);
    grad_weights_ = own.reserve(weighted ? weights : 0);
    grad_columns_ = own.reserve(needs_grad_columns_ ? columns : 0);
    weights_ = own.reserve(needs_grad_columns_ ? weights : 0);
    input_ = own.reserve(!needs_input_      ? 0
                         : blocking_.sparse ? patch_size<T>(layer_, blocking_)
                                            : planes);
    grad_input_ = own.reserve(!scattered ? 0
                              : banded   ? blocking_.most_planes * kMergedPixels
                                         : planes);
    if (const int64_t excess = own.size - kThreadBytes / int64_t{sizeof(T)}; excess > 0) {
      team_ = std::clamp<int64_t>((schedule_.budget - shared.size) / excess, 1, team_);
    }

    // Carries seldom touch their memory, and so do not count against the team.
    int64_t segments = 0;
    for (const Slab& slab : blocking_.slabs)
      segments = std::max(segments, std::ssize(slab.segments));
    carries_pixels_ = scattered && std::is_same_v<T, float> && samples_ > kShortSum;
    carried_weights_ = own.reserve(weighted ? weights : 0);
    carried_input_ = own.reserve(carries_pixels_ ? planes : 0);
    marks_ = own.reserve(carries_pixels_ ? divide_up(segments * plane_length_, sizeof(T)) : 0);
    scratch_size_ = own.size;
    scratch_ = shared.reserve(team_ * scratch_size_);
    memory_ = Workspace<T>(context, shared.size);
  }

  T* scratch_of(int thread) const { return memory_.get() + scratch_ + thread * scratch_size_; }

  // A band's copy of the input's gradient. Bands are counted over the whole batch.
  Planes<T> planes_of(int64_t band, Range wave) const {
    return {memory_.get() + bands_ + band * band_size_, schedule_.pixels_of(band % schedule_.bands),
            blocking_.slabs[wave.begin].first_plane()};
  }

  void compute_slab(Task task) const {
    const Slab& slab = task.slab;
    T* grad_weights = task.scratch + grad_weights_;
    if (needs_grad_columns_) {
      pack_weights(layer_, blocking_, slab, {0, blocking_.group_filters}, task.scratch + weights_);
    }
    if (layer_.grad_weight) {
      // Products run over whole vectors, and stale bits in the padding could be slow subnormals.
      std::fill_n(task.scratch + columns_, Upstream<T>::capacity(layer_) * slab.pitch, T(0));
      std::fill_n(grad_weights, blocking_.group_filters * slab.pitch, T(0));
    }
    const Range bands =
        Range{0, layer_.input.batch * schedule_.bands}.share(task.part, schedule_.parts);
    for (int64_t band = bands.begin; band < bands.end; ++band) compute_band(task, band);
    if (layer_.grad_weight) {
      if (task.tiles >= kTilesPerCarry) {
        add_carried(grad_weights, task.scratch + carried_weights_,
                    blocking_.group_filters * slab.pitch);
      }
      T* copy = memory_.get() + part_weights_ + task.part * weight_size_;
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
    if (layer_.grad_weight) sweep.columns = task.scratch + columns_;
    if (needs_grad_columns_) sweep.grad_columns = task.scratch + grad_columns_;
    if (needs_input_) {
      sweep.input.data = task.scratch + input_;
      if (!blocking_.sparse) pack_planes(layer_.input, image, slab, pixels, sweep.input);
    }
    if (layer_.grad_input) {
      sweep.grad_input = {task.scratch + grad_input_, pixels, slab.first_plane()};
      if (schedule_.bands > 1) sweep.grad_input = planes_of(band, task.wave);
      std::fill_n(sweep.grad_input.of(slab.segments[0]),
                  (slab.end_plane() - slab.first_plane()) * Planes<T>::length(pixels.size()), T(0));
    }
    const auto carries_of = [&](const Segment& segment) -> PixelCarries<T> {
      if (!carries_pixels_) return {};
      const Planes<T> carried{task.scratch + carried_input_, pixels, slab.first_plane()};
      auto* marks = reinterpret_cast<std::uint8_t*>(task.scratch + marks_);
      return {marks + (&segment - slab.segments.data()) * plane_length_,
              sweep.grad_input.of(segment), carried.of(segment), pixels.size() + 1, segment.pitch};
    };
    for (const Segment& segment : slab.segments) {
      if (carries_pixels_) carries_of(segment).start();
    }

    for (int64_t t = 0; t * kTilePoints < points.size(); ++t) {
      const Tile tile(layer_, image, points.piece(t, kTilePoints));
      Upstream<T> upstream(layer_, blocking_, slab, tile, task.scratch + upstream_);
      if (needs_grad_columns_) {
        upstream.find_grad_columns(task.scratch + weights_, task.scratch + grad_columns_);
      }
      for (const Segment& segment : slab.segments) {
        sweep.grad = offset_gradients(task, segment, image);
        sweep.carries = carries_of(segment);
        sweep_segment(layer_, blocking_, slab, segment, tile, sweep);
      }
      if (!sweep.columns) continue;
      upstream.add_grad_weights(sweep.columns, task.scratch + grad_weights_);
      if (++task.tiles % kTilesPerCarry == 0) {
        carry(task.scratch + grad_weights_, task.scratch + carried_weights_,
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
    T* offset = memory_.get() + offset_slots_ + start * dims;
    T* mask = memory_.get() + mask_slots_ + start;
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
      T* sums = scratch_of(thread) + grad_input_;
      for (const Segment& segment : blocking_.slabs[wave.begin + task / pieces % slabs].segments) {
        std::fill_n(sums, pixels.size() * segment.pitch, T(0));
        for (int64_t band = 0; band < schedule_.bands; ++band) {
          const Planes<T> planes = planes_of(image * schedule_.bands + band, wave);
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
      add_copies(memory_.get() + part_weights_, schedule_.parts, weight_size_, piece,
                 layer_.grad_weight);
    });
  }

  void merge_slots(int64_t slots, int64_t per_sample, const Array& gradient) const {
    const std::vector<int64_t>& first = schedule_.first_slots;
    const int64_t size = samples_ * per_sample, pieces = divide_up(size, kMergedElements);
    const int64_t groups = layer_.offset_groups, tasks = layer_.input.batch * groups * pieces;
    const int team = team_size(tasks, layer_.input.batch * first.back() * size);
    parallel_for(team, tasks, [&](int64_t task, int) {
      const int64_t image = task / pieces / groups, group = task / pieces % groups;
      add_copies(memory_.get() + slots + (image * first.back() + first[group]) * size,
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
  int team_;
  bool carries_pixels_;
  int64_t waves_ = 1, band_size_ = 0;

  Workspace<T> memory_;
  // In the workspace.
  int64_t offset_slots_, mask_slots_, part_weights_, bands_, scratch_, scratch_size_;
  // In a thread's scratch.
  int64_t upstream_, columns_, grad_columns_, weights_, grad_weights_, input_, grad_input_;
  int64_t carried_weights_, carried_input_, marks_;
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
