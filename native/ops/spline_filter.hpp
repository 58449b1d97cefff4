// The spline prefilter along one axis, as backends receive it.
//
// Each pole z of the filter is a recursion in both directions, 1 / ((1 - z S) (1 - z / S)), where S
// shifts by a pixel. Kernels use its product form, in which
//
//   1 / (1 - z S) = (1 + z S) (1 + z^2 S^2) (1 + z^4 S^4) ...
//
// ends when the power of z is below rounding. A factor and its mirror image make a *stage* of three
// taps. So every element of a stage is independent of the others, any tile of a line can be
// filtered on its own, and a NaN reaches no further than the stages do.
#pragma once

#include <algorithm>
#include <bit>

#include "runtime/image.hpp"

namespace pyops {

// How a line a b c goes on past its ends.
enum class Extension : std::uint8_t {
  mirror,   // c b | a b c | b a
  reflect,  // b a | a b c | c b
  wrap,     // b c | a b c | a b
  edge,     // a a | a b c | c c
  fill      // f f | a b c | f f
};

//   y[i] = x[i] + near * bend(step) + far * bend(2 * step)
//   bend(d) = x[i - d] - 2 x[i] + x[i + d]
//
// In this form a constant stays exactly as it is. `far` is 0, and its taps are not read, except
// where a pole's last two stages of three taps are merged into one of five.
struct SplineStage {
  int step;
  double near, far;

  PYOPS_INLINE int reach() const { return far != 0 ? 2 * step : step; }
};

struct SplineStages {
  static constexpr int kMost = 8;  // for order 5 in double

  int count = 0;
  int reach = 0;  // of all of them together: at most 28 in float, and 58 in double
  SplineStage at[kMost];
};

// Which elements of a line are read, and which are written.
//
// The line has `length` pixels, at positions from 0. It is extended, filtered, and written at the
// `count` positions from `first` on, which may lie anywhere. The adjoint goes from those positions
// back to the pixels.
struct SplineLine {
  int64_t length, first, count;
  Extension extension = Extension::edge;
  // If it is not 0, `edge` and `fill` go on for only so many pixels, and that longer line is then
  // reflected or mirrored, as in SciPy. The adjoint of `edge` has neither a margin nor stages.
  int margin = 0;
  bool adjoint = false;

  struct Positions {
    int64_t begin, end;
  };

  PYOPS_INLINE int64_t sources() const { return adjoint ? count : length; }
  PYOPS_INLINE int64_t targets() const { return adjoint ? length : count; }
  // The positions of source 0 and of target 0.
  PYOPS_INLINE int64_t source_origin() const { return adjoint ? first : 0; }
  PYOPS_INLINE int64_t target_origin() const { return adjoint ? 0 : first; }

  // Positions at which the extended line is just the source that lies there. There may be none.
  PYOPS_INLINE Positions plain() const {
    if (!adjoint) return {0, length};
    const int64_t before = -margin - first, after = first + count - (length + margin);
    const int64_t overhang = before > after ? before : after;
    const int64_t inset = (overhang > 0 ? overhang : 0) + 1 - margin;
    return {first > inset ? first : inset,
            first + count < length - inset ? first + count : length - inset};
  }

  // Calls body(source) for the sources whose sum the extended line holds at `position`. Where there
  // is none, it holds the fill. Only the adjoint has several.
  template <class Body>
  PYOPS_INLINE void for_each_source(int64_t position, const Body& body) const {
    if (adjoint) return for_each_image(position, body);
    const int64_t pixel = is_periodic() ? folded(position) : position;
    if (pixel >= 0 && pixel < length) {
      body(pixel);
    } else if (extension == Extension::edge) {
      body(pixel < 0 ? 0 : length - 1);
    }
  }

  // Whether the first and the last target are halved. A mirror's pixel is its own image, so the
  // adjoint has counted it twice.
  PYOPS_INLINE bool halves_ends() const {
    return adjoint && extension == Extension::mirror && length > 1;
  }

 private:
  PYOPS_INLINE bool is_periodic() const { return extension < Extension::edge || margin > 0; }
  PYOPS_INLINE bool turns() const { return extension != Extension::wrap && length + margin > 1; }
  // 1 if the line turns between two pixels, and 0 if it turns on one.
  PYOPS_INLINE int gap() const {
    return extension == Extension::reflect || extension == Extension::edge;
  }
  PYOPS_INLINE int64_t period() const {
    return turns() ? 2 * (length + 2 * margin - 1 + gap()) : length;
  }

  // Most positions are within a period of the line, and need no division.
  PYOPS_INLINE int64_t in_period(int64_t offset) const {
    const int64_t whole = period();
    if (offset < -whole || offset >= 2 * whole) offset %= whole;
    return offset < 0 ? offset + whole : offset >= whole ? offset - whole : offset;
  }

  PYOPS_INLINE int64_t folded(int64_t position) const {
    const int64_t offset = in_period(position + margin);
    return (offset < length + 2 * margin ? offset : period() - gap() - offset) - margin;
  }

  // The sources at the positions that stand for the same pixel as this one.
  template <class Body>
  PYOPS_INLINE void for_each_image(int64_t position, const Body& body) const {
    if (!is_periodic()) {
      const bool repeats = extension == Extension::edge;
      const int64_t begin = repeats && position == 0 ? 0 : position - first;
      const int64_t end = repeats && position == length - 1 ? count : position - first + 1;
      for (int64_t i = begin > 0 ? begin : 0; i < end && i < count; ++i) body(i);
      return;
    }
    for (int side = 0; side <= turns(); ++side) {
      const int64_t image = side ? -2 * margin - gap() - position : position;
      for (int64_t i = in_period(image - first); i < count; i += period()) body(i);
    }
  }
};

// Both arrays are dense, of shape (outer, sources or targets, inner), and do not overlap. Each is
// floating or an 8- or 16-bit integer. Integers are written as SciPy writes them: halves are
// rounded away from 0, and the result saturates. Without stages, the request only extends and
// converts.
struct SplineFilter {
  Array source, target;
  int64_t outer, inner;
  SplineLine line;
  SplineStages stages;
  DType real;  // of the arithmetic: f32 or f64
  double fill;
};

template <class Action>
void with_filtered_type(DType dtype, Action&& action) {
  with_type<float, double, Half, BFloat16, std::uint8_t, std::int8_t, std::uint16_t, std::int16_t>(
      dtype, action);
}

// A request cut into tiles that each fit a buffer. A tile lies there as (lines, reach + rows +
// reach, lanes), so that a stage is one loop over the buffer, whichever axis is filtered. What it
// makes of the ends of neighbouring lines is never used.
struct SplineTiling {
  int64_t lines, rows, lanes;  // the most that a tile has along outer, the targets and inner
  int64_t row_tiles, lane_tiles, count;

  // The buffer's `capacity` is at least four times the reach.
  SplineTiling(const SplineFilter& request, int64_t capacity, int64_t most_lanes) {
    const int64_t targets = request.line.targets(), halo = 2 * request.stages.reach;
    const int64_t fewest_rows = std::min(targets, std::max<int64_t>(halo, 1));
    const uint64_t room = std::min(most_lanes, capacity / (fewest_rows + halo));
    lanes = request.inner <= int64_t(room) ? request.inner : std::bit_floor(room);
    lane_tiles = divide_up(request.inner, lanes);
    rows = divide_up(targets, divide_up(targets, capacity / lanes - halo));
    row_tiles = divide_up(targets, rows);
    lines = std::min(request.outer, capacity / (lanes * (rows + halo)));
    count = divide_up(request.outer, lines) * row_tiles * lane_tiles;
  }
};

}  // namespace pyops
