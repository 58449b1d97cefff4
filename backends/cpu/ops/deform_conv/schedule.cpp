#include "cpu/ops/deform_conv/schedule.hpp"

#include "runtime/threads.hpp"

namespace pyops::cpu::deform {
namespace {

// Each task packs weights and adds a copy of their gradient, so tasks must not be small. Up to
// kNeededTasks, a part may have as few as kFewestPoints.
constexpr int64_t kNeededTasks = 16, kFewestPoints = 192;
// From there to kWantedTasks, a part must be whole images with at least kAmplePoints together.
constexpr int64_t kWantedTasks = 64, kAmplePoints = 2048;
// Copies may always take this many elements, which is part of the first thread's allowance.
constexpr int64_t kFreeElements = 1 << 19;
// Of the budget. The rest is for the threads' own planes.
constexpr double kCopyShare = 0.75;

// The elements that are wanted of the offsets' and the mask's gradients, for one sample.
int64_t gradients_per_sample(const DeformConvBackward& layer) {
  return layer.dims * bool(layer.grad_offset) + bool(layer.grad_mask);
}

}  // namespace

Schedule::Schedule(const DeformConvBackward& layer, const Blocking& blocking, int64_t lanes)
    : layer_(layer), points_(layer.points()), slabs_(blocking.slabs.size()) {
  const int64_t batch = layer.input.batch, samples = batch * points_ * layer.taps();
  const int64_t weights = layer.grad_weight ? weights_in(layer) : 0;
  budget = elements_of(layer) + (layer.grad_input ? layer.input.elements() : 0) + weights +
           samples * layer.offset_groups * gradients_per_sample(layer);

  const int64_t useful = std::max<int64_t>(work_of(layer, lanes) / kWorkPerThread, 1);
  const int64_t needed = std::min(kNeededTasks, useful), wanted = std::min(kWantedTasks, useful);
  sections = std::min(slabs_, wanted);
  parts = std::max({std::min(divide_up(needed, sections), batch * points_ / kFewestPoints),
                    std::min({divide_up(wanted, sections), batch, batch * points_ / kAmplePoints}),
                    int64_t{1}});
  if (parts > batch) {
    bands = divide_up(parts, batch), parts = batch * bands;
    find_reach();
  }

  // While the copies leave the threads too little, give up some of the largest kind.
  for (;;) {
    number_slots(blocking);
    const double slots = first_slots.empty() ? 0 : first_slots.back();
    const double of_offsets = slots * samples * gradients_per_sample(layer);
    const double of_weights = parts > 1 ? double(parts) * weights : 0;
    const double of_input =
        layer.grad_input && bands > 1 ? double(parts) * most_pixels() * blocking.planes() : 0;
    if (of_offsets + of_weights + of_input <= kCopyShare * budget + kFreeElements) break;
    if (sections > 1 && (parts == 1 || of_offsets > of_weights + of_input)) {
      sections = divide_up(sections, 2);
    } else if (bands > 1) {
      parts = batch * --bands;
    } else if (parts > 1) {
      parts = divide_up(parts, 2);
    } else {
      break;
    }
  }
}

Range Schedule::pixels_of(int64_t band) const {
  if (bands == 1) return {0, layer_.input.pixels()};
  const int axis = layer_.dims - 1;
  const Window& window = layer_.window[axis];
  const int64_t rows = layer_.input.size[axis], row_points = points_ / layer_.size[axis];
  const Range points = points_of(band);
  const auto row_at = [&](double position) { return int64_t(clip<double>(position, 0, rows)); };
  // A position may round up to the next row, and reads the one after that too.
  const int64_t first = row_at(window.position(points.begin / row_points, 0) + floor(lowest_));
  const int64_t end = row_at(window.position((points.end - 1) / row_points, window.kernel - 1) +
                             floor(highest_) + 3);
  const int64_t row_pixels = layer_.input.pixels() / rows;
  return {first * row_pixels, end * row_pixels};
}

int64_t Schedule::most_pixels() const {
  int64_t most = 0;
  for (int64_t band = 0; band < bands; ++band) most = std::max(most, pixels_of(band).size());
  return most;
}

// A NaN touches no pixel, and min() and max() pass over it.
void Schedule::find_reach() {
  using V = Vec<double>;
  struct alignas(kCacheLine) Reach {
    V lowest = 0.0, highest = 0.0;
  };
  const int64_t rows = layer_.input.batch * layer_.offset_groups * layer_.taps();
  std::vector<Reach> reaches(team_size(rows, rows * points_));
  parallel_for(reaches.size(), rows, [&](int64_t row, int thread) {
    Reach reach = reaches[thread];
    with_element(layer_.offset, row * layer_.dims * points_, [&](const auto* offsets) {
      const auto take = [&](V offset) {
        reach = {min(offset, reach.lowest), max(offset, reach.highest)};
      };
      for_each_vector<V::kSize>(
          points_, [&](int64_t p, auto... tail) { take(V::load(offsets + p, tail...)); });
    });
    reaches[thread] = reach;
  });
  for (const Reach& reach : reaches) {
    lowest_ = std::min(lowest_, reduce_min(reach.lowest));
    highest_ = std::max(highest_, reduce_max(reach.highest));
  }
}

void Schedule::number_slots(const Blocking& blocking) {
  first_slots.clear(), first_sections.clear();
  int64_t segments = 0;
  for (const Slab& slab : blocking.slabs) segments += slab.segments.size();
  if (segments == layer_.offset_groups || !(layer_.grad_offset || layer_.grad_mask)) return;

  int64_t slots = 0;
  for (int64_t section = 0; section < sections; ++section) {
    const Range slabs = slabs_of({section, section + 1});
    const int64_t first = blocking.slabs[slabs.begin].segments.front().offset_group;
    const int64_t last = blocking.slabs[slabs.end - 1].segments.back().offset_group;
    for (int64_t group = first; group <= last; ++group, ++slots) {
      if (group < std::ssize(first_slots)) continue;
      first_slots.push_back(slots), first_sections.push_back(section);
    }
  }
  first_slots.push_back(slots);
}

}  // namespace pyops::cpu::deform
