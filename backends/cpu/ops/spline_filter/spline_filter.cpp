// The spline prefilter along one axis.
//
// A task converts a tile into its buffer, runs the stages over that in the cache, and writes it
// out. A stage is a loop over the whole buffer with taps a fixed distance apart, so it fills its
// vectors along the last axis as well as across the others, and one long signal still has many
// tasks.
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

template <class Real, class S>
PYOPS_INLINE void read_run(const S* source, int64_t count, Real* buffer) {
  for_each_vector<kLanes<Real>>(count, [&](int64_t i, auto... lanes) {
    Vec<Real>::load(source + i, lanes...).store(buffer + i, lanes...);
  });
}

template <class Real, class T>
PYOPS_INLINE void write_run(const Real* buffer, int64_t count, T* target) {
  using V = Vec<Real>;
  for_each_vector<V::kSize>(count, [&](int64_t i, auto... lanes) {
    V value = V::load(buffer + i);
    if constexpr (std::is_integral_v<T>) {
      const V away = trunc(value + select(value > V(0), V(0.5), V(-0.5)));
      value = select(value == value, away, V(0));
    }
    value.store(target + i, lanes...);
  });
}

template <class T>
PYOPS_INLINE void prefetch_run(const T* run, int64_t ahead, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T)) prefetch<2>(run, ahead + i);
}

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
  Tile(const SplineFilter& request, const SplineTiling& tiling, int64_t number, Real* buffer)
      : request_(request),
        line_(request.line),
        lines_(piece(number / tiling.lane_tiles / tiling.row_tiles, tiling.lines, request.outer)),
        rows_(piece(number / tiling.lane_tiles % tiling.row_tiles, tiling.rows, line_.targets())),
        lanes_(piece(number % tiling.lane_tiles, tiling.lanes, request.inner)),
        pitch_((rows_.size() + 2 * request.stages.reach) * lanes_.size()),
        buffer_(buffer) {}

  template <class S>
  void read(const S* source) const {
    const int64_t inner = request_.inner, lanes = lanes_.size(), reach = request_.stages.reach;
    const int64_t begin = line_.target_origin() + rows_.begin - reach;
    const int64_t end = begin + rows_.size() + 2 * reach;
    const int64_t low = std::clamp(line_.plain().begin, begin, end);
    const int64_t high = std::clamp(line_.plain().end, low, end);
    source += lines_.begin * line_.sources() * inner + lanes_.begin;

    for (int64_t line = 0; line < lines_.size() && low < high; ++line) {
      const S* from = source + (line * line_.sources() + low - line_.source_origin()) * inner;
      Real* to = buffer_ + line * pitch_ + (low - begin) * lanes;
      if (lanes == inner) {
        read_run(from, (high - low) * lanes, to);
        continue;
      }
      for (int64_t row = 0; row < high - low; ++row) {
        prefetch_run(from + row * inner, kRowsAhead * inner, lanes);
        read_run(from + row * inner, lanes, to + row * lanes);
      }
    }
    for (const Range outside : {Range{begin, low}, Range{high, end}}) {
      for (int64_t position = outside.begin; position < outside.end; ++position) {
        extend(source, position, buffer_ + (position - begin) * lanes);
      }
    }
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
      for_each_in_row(buffer_ + (end - rows_.begin) * lanes,
                      [](Real& value, int64_t, int64_t) { value /= 2; });
    }
  }

  template <class T>
  void write(T* target) const {
    const int64_t inner = request_.inner, lanes = lanes_.size();
    for (int64_t line = 0; line < lines_.size(); ++line) {
      const Real* from = buffer_ + line * pitch_;
      T* to =
          target + ((lines_.begin + line) * line_.targets() + rows_.begin) * inner + lanes_.begin;
      if (lanes == inner) {
        write_run(from, rows_.size() * lanes, to);
        continue;
      }
      for (int64_t row = 0; row < rows_.size(); ++row) {
        prefetch_run(to + row * inner, kRowsAhead * inner, lanes);
        write_run(from + row * lanes, lanes, to + row * inner);
      }
    }
  }

 private:
  // Calls body(value, line, lane) for one row of every line.
  template <class Body>
  PYOPS_INLINE void for_each_in_row(Real* row, const Body& body) const {
    const int64_t lines = lines_.size(), lanes = lanes_.size(), pitch = pitch_;
    if (lanes == 1) {
      for (int64_t line = 0; line < lines; ++line) body(row[line * pitch], line, 0);
      return;
    }
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t lane = 0; lane < lanes; ++lane) body(row[line * pitch + lane], line, lane);
    }
  }

  template <class S>
  void extend(const S* source, int64_t position, Real* row) const {
    const int64_t line_stride = line_.sources() * request_.inner;
    int64_t terms = 0;
    line_.for_each_source(position, [&](int64_t index) {
      const S* from = source + index * request_.inner;
      const bool adds = terms++ > 0;
      for_each_in_row(row, [=](Real& value, int64_t line, int64_t lane) {
        const auto term = static_cast<Real>(widen(from[line * line_stride + lane]));
        value = adds ? value + term : term;
      });
    });
    if (terms > 0) return;
    const auto fill = static_cast<Real>(request_.fill);
    for_each_in_row(row, [=](Real& value, int64_t, int64_t) { value = fill; });
  }

  const SplineFilter& request_;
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

  void (*read)(const Tile<Real>&, const void*);
  void (*write)(const Tile<Real>&, void*);
  with_filtered_type(request.source.dtype, [&]<class S>(S) {
    read = [](const Tile<Real>& tile, const void* data) { tile.read(static_cast<const S*>(data)); };
  });
  with_filtered_type(request.target.dtype, [&]<class T>(T) {
    write = [](const Tile<Real>& tile, void* data) { tile.write(static_cast<T*>(data)); };
  });
  parallel_for(team, tiling.count, [&](int64_t task, int thread) {
    const Tile<Real> tile(request, tiling, task, buffers.get() + thread * pitch);
    read(tile, request.source.data);
    tile.filter();
    write(tile, request.target.data);
  });
}

}  // namespace

void run(const Context& context, const SplineFilter& request) {
  with_type<float, double>(request.real, [&]<class Real>(Real) { filter<Real>(context, request); });
}

}  // namespace pyops::cpu
