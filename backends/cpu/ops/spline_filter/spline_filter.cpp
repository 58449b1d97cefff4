// The spline prefilter along one axis.
//
// A task converts a tile into its buffer, runs the stages over that in the cache, and writes it
// out. A stage is a loop over the whole buffer with taps a fixed distance apart, so it fills its
// vectors whichever axis is filtered, and one long signal still makes many tasks.
#include "ops/spline_filter.hpp"

#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/half.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace {

// Rows that lie far apart are read in runs of this many bytes, which memory delivers well.
constexpr int64_t kRunBytes = 512;
// A buffer has room for this many rows, so that the reach on both sides is a small part of it. It
// then stays in the L2 cache, or in L1 if rows are narrow.
constexpr int64_t kRows = 384, kLeastBufferBytes = 16384;
constexpr int64_t kRowsAhead = 8;  // of the prefetches

// Some runs of a tile: `rows` in each of `lines`. In the buffer, a line's rows lie end to end.
struct Runs {
  int64_t lines, rows, length;
  int64_t line_stride, row_stride;  // in the array
  int64_t pitch;                    // of a line in the buffer

  // Calls body(run in the array, run in the buffer, length).
  template <class T, class Real, class Body>
  PYOPS_INLINE void for_each(T* array, Real* buffer, const Body& body) const {
    const auto [lines, rows, length, line_stride, row_stride, pitch] = *this;  // for the registers
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t row = 0; row < rows; ++row) {
        T* const run = array + line * line_stride + row * row_stride;
        for (int64_t i = 0; rows > 1 && i < length; i += kCacheLine / sizeof(T)) {
          prefetch<2>(run, kRowsAhead * row_stride + i);
        }
        body(run, buffer + line * pitch + row * length, length);
      }
    }
  }
};

// ---- All that depends on the arrays' types. The runs start `first` elements into the array. ----

// Either adds to the buffer, or overwrites it.
template <bool kAdds, class S, class Real>
void read_runs(const Array& source, int64_t first, const Runs& runs, Real* buffer) {
  using V = Vec<Real>;
  runs.for_each(source.as<S>() + first, buffer, [&](const S* from, Real* to, int64_t length) {
    for_each_vector<V::kSize>(length, [&](int64_t i, auto... tail) {
      const V term = V::load(from + i, tail...);
      (kAdds ? V::load(to + i) + term : term).store(to + i, tail...);
    });
  });
}

// The same for one row of each line, if that is shorter than a vector.
template <bool kAdds, class S, class Real>
void read_elements(const Array& source, int64_t first, const Runs& runs, Real* buffer) {
  for (int64_t i = 0; i < runs.length; ++i) {
    const S* from = source.as<S>() + first + i;
#pragma GCC unroll 2
    for (int64_t line = 0; line < runs.lines; ++line) {
      const auto term = static_cast<Real>(widen(from[line * runs.line_stride]));
      Real& value = buffer[line * runs.pitch + i];
      value = kAdds ? value + term : term;
    }
  }
}

template <class T, class Real>
void write_runs(const Array& target, int64_t first, const Runs& runs, const Real* buffer) {
  using V = Vec<Real>;
  runs.for_each(target.as<T>() + first, buffer, [&](T* to, const Real* from, int64_t length) {
    for_each_vector<V::kSize>(length, [&](int64_t i, auto... tail) {
      V value = V::load(from + i);
      if constexpr (std::is_integral_v<T>) {
        const V away = trunc(value + select(value > V(0), V(0.5), V(-0.5)));
        value = select(value == value, away, V(0));
      }
      value.store(to + i, tail...);
    });
  });
}

template <class Real>
struct Converters {
  decltype(&read_runs<false, Real, Real>) read, add, read_few, add_few;
  decltype(&write_runs<Real, Real>) write;

  explicit Converters(const SplineFilter& request) {
    with_filtered_type(request.source.dtype, [&]<class S>(S) {
      read = read_runs<false, S, Real>, read_few = read_elements<false, S, Real>;
      add = read_runs<true, S, Real>, add_few = read_elements<true, S, Real>;
    });
    with_filtered_type(request.target.dtype, [&]<class T>(T) { write = write_runs<T, Real>; });
  }
};

// ---- Tiles ----

// In place: each of `count` results takes the place of its first tap, which nothing reads again.
template <bool kFar, class Real>
void run_stage(const SplineStage& stage, int64_t lanes, int64_t count, Real* buffer) {
  using V = Vec<Real>;
  const int64_t distance = stage.step * lanes;
  const V near = Real(stage.near), far = Real(stage.far);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += V::kSize) {
    const Real* const middle = buffer + i + (kFar ? 2 : 1) * distance;
    const V value = V::load(middle);
    const auto bend = [&](int64_t d) {
      return fma(V(-2), value, V::load(middle - d) + V::load(middle + d));
    };
    const V result = fma(near, bend(distance), value);
    (kFar ? fma(far, bend(2 * distance), result) : result).store(buffer + i);
  }
}

template <class Real>
class Tile {
 public:
  Tile(const SplineFilter& request, const Converters<Real>& convert, const SplineTiling& tiling,
       int64_t number, Real* buffer)
      : request_(request),
        convert_(convert),
        line_(request.line),
        lines_(piece(number / tiling.lane_tiles / tiling.row_tiles, tiling.lines, request.outer)),
        rows_(piece(number / tiling.lane_tiles % tiling.row_tiles, tiling.rows, line_.targets())),
        lanes_(piece(number % tiling.lane_tiles, tiling.lanes, request.inner)),
        pitch_((rows_.size() + 2 * request.stages.reach) * lanes_.size()),
        buffer_(buffer) {}

  void read() const {
    const int64_t lanes = lanes_.size(), reach = request_.stages.reach;
    const int64_t begin = line_.target_origin() + rows_.begin - reach;
    const int64_t end = begin + rows_.size() + 2 * reach;
    const int64_t low = std::clamp(line_.plain().begin, begin, end);
    const int64_t high = std::clamp(line_.plain().end, low, end);
    if (low < high) {
      convert_.read(request_.source, offset_of(low - line_.source_origin(), line_.sources()),
                    runs_of(high - low, line_.sources()), buffer_ + (low - begin) * lanes);
    }
    extend({begin, low}, buffer_);
    extend({high, end}, buffer_ + (high - begin) * lanes);
  }

  // Leaves the targets of each line at its start.
  void filter() const {
    const int64_t lanes = lanes_.size();
    int64_t count = lines_.size() * pitch_;
    for (int i = 0; i < request_.stages.count; ++i) {
      const SplineStage& stage = request_.stages.at[i];
      count -= 2 * stage.reach() * lanes;
      (stage.far != 0 ? run_stage<true, Real> : run_stage<false, Real>)(stage, lanes, count,
                                                                        buffer_);
    }
    if (!line_.halves_ends()) return;
    for (const int64_t end : {int64_t{0}, line_.targets() - 1}) {
      if (!rows_.contains(end)) continue;
      for_each_in_row(buffer_ + (end - rows_.begin) * lanes, [](Real& value) { value /= 2; });
    }
  }

  void write() const {
    convert_.write(request_.target, offset_of(rows_.begin, line_.targets()),
                   runs_of(rows_.size(), line_.targets()), buffer_);
  }

 private:
  // Where a row of the tile's first line starts, in an array whose lines have `length` rows.
  int64_t offset_of(int64_t row, int64_t length) const {
    return (lines_.begin * length + row) * request_.inner + lanes_.begin;
  }

  // So many rows of each line, in such an array. Whole rows merge into one run.
  Runs runs_of(int64_t rows, int64_t length) const {
    const int64_t inner = request_.inner, lanes = lanes_.size();
    const bool whole = lanes == inner;
    return {lines_.size(), whole ? 1 : rows, whole ? rows * lanes : lanes, length * inner, inner,
            pitch_};
  }

  // Calls body(value) for one row of every line.
  template <class Body>
  void for_each_in_row(Real* row, const Body& body) const {
    const int64_t lines = lines_.size(), lanes = lanes_.size(), pitch = pitch_;
    if (lanes == 1) {
      for (int64_t line = 0; line < lines; ++line) body(row[line * pitch]);
      return;
    }
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t lane = 0; lane < lanes; ++lane) body(row[line * pitch + lane]);
    }
  }

  // Makes the rows at some positions that are not plain.
  void extend(Range positions, Real* row) const {
    const Runs runs = runs_of(1, line_.sources());
    const bool few = runs.length < kLanes<Real>;
    const auto read = few ? convert_.read_few : convert_.read;
    const auto add = few ? convert_.add_few : convert_.add;
    const int64_t origin = offset_of(0, line_.sources()), inner = request_.inner;
    const auto fill = static_cast<Real>(request_.fill);
    const SplineLine line = line_;  // A copy, which the calls cannot change.
    for (int64_t at = positions.begin; at < positions.end; ++at, row += runs.length) {
      int64_t terms = 0;
      line.for_each_source(at, [&](int64_t index) {
        (terms++ > 0 ? add : read)(request_.source, origin + index * inner, runs, row);
      });
      if (terms == 0) for_each_in_row(row, [=](Real& value) { value = fill; });
    }
  }

  const SplineFilter& request_;
  const Converters<Real>& convert_;
  const SplineLine& line_;
  const Range lines_, rows_, lanes_;
  const int64_t pitch_;  // of a line in the buffer
  Real* const buffer_;
};

template <class Real>
void filter(const Context& context, const SplineFilter& request) {
  constexpr int64_t kMostLanes = kRunBytes / sizeof(Real);
  const int64_t capacity = std::max<int64_t>(kRows * std::min(request.inner, kMostLanes),
                                             kLeastBufferBytes / sizeof(Real));
  const SplineTiling tiling(request, capacity, kMostLanes);
  const int team = team_size(tiling.count, request.outer * request.line.targets() * request.inner);
  // The last vector of a loop may pass the tile's end.
  const int64_t pitch = round_up(capacity + kLanes<Real>, kCacheLine);
  const Workspace<Real> buffers(context, team * pitch);

  const Converters<Real> convert(request);
  parallel_for(team, tiling.count, [&](int64_t task, int thread) {
    const Tile<Real> tile(request, convert, tiling, task, buffers.get() + thread * pitch);
    tile.read();
    tile.filter();
    tile.write();
  });
}

}  // namespace

void run(const Context& context, const SplineFilter& request) {
  with_type<float, double>(request.real, [&]<class Real>(Real) { filter<Real>(context, request); });
}

}  // namespace pyops::cpu
