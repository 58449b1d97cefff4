#include "cpu/ops/resize/tap_list.hpp"

#include <climits>

#include "runtime/loops.hpp"

namespace pyops::cpu::resize {
namespace {

// No sum of offsets brings this back to 0.
constexpr int64_t kNowhere = INT64_MIN / 2;

// Fills `offsets` and `weights` with what taps_at(position) gives for each of some entries. Only
// one period of the axis is worked out.
template <class Real, class TapsAt>
void list_axis(const Entries::Axis& axis, Range some, int64_t* const (&offsets)[2],
               Real* const (&weights)[2], const TapsAt& taps_at) {
  const int64_t period = std::min(some.size(), axis.pitch * axis.count);
  int64_t position = some.begin / axis.pitch % axis.count;
  int64_t end = axis.pitch - some.begin % axis.pitch;
  for (int64_t i = 0; i < period; end += axis.pitch) {
    const ResizeTaps<Real> taps = taps_at(position);
    do {
      for (int side = 0; side < 2; ++side) {
        offsets[side][i] = taps.index[side], weights[side][i] = taps.weight[side];
      }
      asm("");  // Runs are mostly too short for vectors.
    } while (++i < std::min(end, period));
    if (++position == axis.count) position = 0;
  }
  for (int64_t done = period; done < some.size(); done *= 2) {
    const int64_t count = std::min(done, some.size() - done);
    for (int side = 0; side < 2; ++side) {
      std::copy_n(offsets[side], count, offsets[side] + done);
      std::copy_n(weights[side], count, weights[side] + done);
    }
  }
}

}  // namespace

Entries::Entries(const Problem& problem, bool by_pixels)
    : input(problem.table[0].backward ? problem.target : problem.source),
      output(problem.table[0].backward ? problem.source : problem.target),
      width(by_pixels ? problem.channels : 1),
      per_unit(problem.channels / width) {
  int last = 2;
  while (last > 0 && problem.table[last].axis.copies()) --last;
  Axis spatial[3];
  Loop outer[5];
  int64_t elements = problem.channels;
  const auto step_over = [&](int64_t size, int64_t stride) {
    dense_output &= size == 1 || stride == elements;
    return std::exchange(elements, elements * size);
  };
  for (int a = 0; a < 3; ++a) {
    const int64_t size = output.size[a], pitch = step_over(size, output.stride[a]);
    const Table* table = problem.table[a].axis.copies() ? nullptr : problem.table + a;
    spatial[a] = {size, pitch / width, input.stride[a], table};
    outer[a] = {a > last ? size : 1, input.stride[a], pitch};
  }
  const int64_t planes = problem.planes_per_image;
  outer[3] = {planes, input.channel_stride, step_over(planes, output.channel_stride)};
  outer[4] = {input.batch, input.batch_stride, step_over(input.batch, output.batch_stride)};
  units = make_loops(outer);
  outermost = spatial[last];

  // In a plane, this order gives the same bits as resize.cpp.
  const bool y_after = output.size[1] > input.size[1];
  const int order[] = {2, y_after ? 0 : 1, y_after ? 1 : 0};
  const auto blends = [&](int a) {
    return spatial[a].table && !spatial[a].table->axis.is_nearest();
  };
  for (int a : order) {
    if (blends(a)) axes[count++] = spatial[a];
  }
  blended = count;
  for (int a = 0; a <= last; ++a) {
    resized += spatial[a].table != nullptr;
    if (!blends(a) && (spatial[a].table || spatial[a].count > 1)) axes[count++] = spatial[a];
  }
  if (per_unit > 1) axes[count++] = {per_unit, 1, 1, nullptr};
  per_unit = outermost.count * outermost.pitch;
}

template <class Real>
void TapList<Real>::build(const Entries& entries, Range some, Range band) {
  const int64_t count = some.size();
  int64_t low[kLongest], high[kLongest];
  Real unused[kLongest];
  std::fill_n(offsets[0], count, 0);
  const auto offset_of = [&](const Entries::Axis& axis, int64_t index) {
    if (axis.table != entries.outermost.table) return index * axis.stride;
    return band.contains(index) ? (index - band.begin) * axis.stride : kNowhere;
  };
  const auto add_one_tap = [&](const Entries::Axis axis) {
    list_axis<Real>(axis, some, {low, high}, {unused, unused}, [&](int64_t position) {
      if (axis.table) position = ResizeRow::nearest_input(axis.table->axis, position);
      return ResizeTaps<Real>{{offset_of(axis, position)}};
    });
    for (int64_t i = 0; i < count; ++i) offsets[0][i] += low[i];
  };
  for (int a = entries.blended; a < entries.count; ++a) add_one_tap(entries.axes[a]);
  if (some.end > entries.per_unit) {
    add_one_tap({entries.units.size[0], entries.per_unit, entries.units.source_stride[0], nullptr});
  }

  for (int a = 0; a < entries.blended; ++a) {
    const Entries::Axis axis = entries.axes[a];
    const ResizeAxis rule = axis.table->axis;
    list_axis<Real>(axis, some, {low, high}, {weights[a][0], weights[a][1]}, [&](int64_t position) {
      ResizeTaps<Real> taps = rule.taps<Real>(position);
      for (int64_t& index : taps.index) index = offset_of(axis, index);
      return taps;
    });
    for (int tap = 0; tap < 1 << a; ++tap) {
      int64_t* __restrict near = offsets[tap], * __restrict far = offsets[tap + (1 << a)];
      for (int64_t i = 0; i < count; ++i) far[i] = near[i] + high[i], near[i] += low[i];
    }
  }
}

template struct TapList<float>;
template struct TapList<double>;

}  // namespace pyops::cpu::resize
