// Resizing, forward and backward, as one separable gather.
//
// Each axis is a banded matrix (band.hpp). Rows of the source are summed along z into a line
// (rows.hpp), and a batch of lines is resized along x (columns.hpp). That is the costly step, so it
// runs where y is shorter: rows are summed along y before it if there are fewer targets than
// sources, and after it otherwise. Lines stay in the cache, so the source comes from memory once
// and the result is written once. No sum depends on how the work is divided.
//
// A thread holds the bands of one tile of the result. Most images are a single tile; the rest exist
// to bound the scratch. A task is a run of a tile's rows, counted on from plane to plane, so that
// small planes fill batches too.
#include <bit>
#include <utility>

#include "cpu/ops/resize/columns.hpp"
#include "cpu/ops/resize/plan.hpp"
#include "cpu/ops/resize/rows.hpp"
#include "cpu/ops/resize/shared_rows.hpp"
#include "cpu/runtime/operators.hpp"

namespace pyops::cpu {
namespace resize {
namespace {

// Reading alternates with writing, so prefetches must reach past a whole batch of short rows.
constexpr int64_t kPrefetchBytes = 16384;

// The elements of a line, so that a batch of them, or two alone, stay in the L2 cache.
constexpr int64_t kBatchedLineLength = 4096, kLoneLineLength = 65536;

// The rows of a tile, so that its band along y stays there too.
constexpr int64_t kTileHeight = 4096;
// With this many tiles for each thread, the load is even enough although no tile is shared.
constexpr int64_t kTilesPerThread = 6;

// The lines that must be kept, if they come in batches and a row reads up to `terms` of them.
int64_t ring_length(int64_t batch, int64_t terms) {
  return std::bit_ceil<uint64_t>(batch + std::max<int64_t>(terms, 1) - 1);
}

// How a resize is cut into tiles and tasks, and in which order it takes its axes.
template <class Real>
struct Plan : Problem {
  Tiling tiling[3];
  bool y_after;    // the x step comes before the sums along y
  bool by_pixels;  // the x step has channels in its lanes
  int64_t batch, ring, tasks_per_tile;

  Plan(const Problem& problem, int team) : Problem(problem) {
    const Table &x = table[0], &y = table[1];
    y_after = y.targets() > y.sources() && y.most_sources() <= kMostLinesInRow;
    tiling[1] = Tiling(y, std::max(kTileHeight, y.most_sources()));
    tiling[2] = Tiling(table[2], kTileLength);

    // A batch pays if there are lines to fill it, which hold all the sources of a target, and if
    // most of what it moves is read.
    const int64_t lines = planes * target.size[2] * (y_after ? y.sources() : y.targets());
    const bool fills_vectors = Columns<Real>::fills_vectors(channels);
    by_pixels =
        fills_vectors || lines == 1 || channels * x.most_sources() > kTileLength || x.is_sparse();
    batch = by_pixels ? 1 : kLanes<Real>;
    ring = ring_length(batch, y_after ? y.most_sources() : 1);
    int64_t limit = fills_vectors ? kLoneLineLength : kBatchedLineLength;
    if (y_after && !y.axis.has_two_taps()) limit /= 2;
    limit /= channels;
    // Neighbouring tiles share the sources of one target.
    limit = std::max(limit, x.most_sources());
    // With few rows, the threads share out the columns too.
    const int64_t rows = planes * target.size[2] * target.size[1];
    if (rows < 2 * team && team > 1) {
      limit = std::min(limit, std::max(x.sources(), x.targets()) / divide_up(2 * team, rows));
    }
    tiling[0] = Tiling(x, limit);

    // A thread builds the bands of each tile that it works on, and a task should fill its batches.
    const int64_t batches = lines / (tiling[1].count * tiling[2].count * batch);
    const int64_t fewest = divide_up(team, tiles());
    const bool shares = team > 1 && tiles() < kTilesPerThread * team;
    tasks_per_tile =
        shares ? std::max(std::min(divide_up(team * kTasksPerThread, tiles()), batches), fewest)
               : 1;
  }

  int64_t tiles() const { return tiling[0].count * tiling[1].count * tiling[2].count; }
};

// One thread's tables and lines.
template <class Real>
struct alignas(kCacheLine) Tile {
  Band<Real> x, y, z, same;  // `same` stands in for y on the side of the x step where it is not
  Lines<Real> summed;        // a batch, before the x step
  Lines<Real> resized;       // a ring of batches, since a row may read lines of several
  Real* spare;               // a line, for the sums along y
  Columns<Real> columns;

  Tile(const Plan<Real>& plan, Carver& carver)
      : x(plan.tiling[0].template band<Real>(carver)),
        y(plan.tiling[1].template band<Real>(carver)),
        z(plan.tiling[2].template band<Real>(carver)),
        same(identity(plan.y_after ? plan.tiling[1].most_sources : plan.tiling[1].length, carver)),
        summed(Lines<Real>::take(plan.tiling[0].most_sources * plan.channels, plan.batch, carver)),
        resized(Lines<Real>::take(plan.tiling[0].length * plan.channels, plan.ring, carver)),
        spare(carver.take<Real>(summed.pitch)),
        columns(plan.channels, plan.by_pixels, summed.pitch, resized.pitch, carver) {}

  void move_to(const Plan<Real>& plan, int64_t number) {
    Band<Real>* const bands[] = {&x, &y, &z};
    for (int a = 0; a < 3; number /= plan.tiling[a++].count) {
      bands[a]->build(plan.table[a], plan.tiling[a].tile(number % plan.tiling[a].count));
    }
    const int64_t count = (plan.y_after ? y.sources : y.targets).size();
    same.build({{{count, count}}}, {0, count});
    columns.prepare(x);
  }

 private:
  static Band<Real> identity(int64_t count, Carver& carver) {
    return {{{{count, count}}}, count, 1, carver};
  }
};

// A run of one tile's rows. A slice is one z of one plane. Rows and lines are numbered through the
// tile's slices.
template <class T>
class Task {
  using Real = SumType<T>;

 public:
  Task(const Plan<Real>& plan, const Tile<Real>& tile, Range rows)
      : plan_(plan),
        tile_(tile),
        before_(plan.y_after ? tile.same : tile.y),
        after_(plan.y_after ? tile.y : tile.same),
        height_(after_.targets.size()),
        depth_(tile.z.targets.size()),
        lines_per_slice_(before_.targets.size()),
        ring_mask_(ring_length(tile.columns.batch(), after_.most_terms) - 1),
        target_rows_(plan.target, tile.x.targets.size() * plan.channels),
        rows_left_(rows.size()) {
    slice_ = rows.begin / height_, y_ = rows.begin % height_;
    const int64_t last = rows.end - 1;
    lines_ = {slice_ * lines_per_slice_ + after_.terms[y_].first,
              last / height_ * lines_per_slice_ + after_.terms[last % height_].end()};
    const int64_t pixels = tile.x.sources.size(), stride = plan.source.stride[0];
    shape_ = stride == plan.channels ? RowShape{1, pixels * plan.channels, 0}
                                     : RowShape{pixels, plan.channels, stride};
    shares_rows_ =
        shape_.runs == 1 && before_.most_terms <= kShortSum && SharedRows<T>::suits(before_);
    const int64_t rows_per_line =
        divide_up(before_.sources.size(), std::max<int64_t>(1, lines_per_slice_));
    const int64_t line_bytes = pixels * plan.channels * sizeof(T) * rows_per_line;
    lines_ahead_ = divide_up(kPrefetchBytes, std::max<int64_t>(1, line_bytes));
    rows_ahead_ = lines_ahead_ * rows_per_line;
  }

  void run() {
    const int batch = tile_.columns.batch();
    int64_t slice = slice_, y = lines_.begin - slice * lines_per_slice_, done = 0;
    enter_source_slice(slice);
    enter_target_slice();
    while (done < lines_.size()) {
      const int64_t count = std::min<int64_t>(batch, lines_.size() - done);
      for (int64_t i = 0, some; i < count; i += some, y += some) {
        if (y == lines_per_slice_) y = 0, enter_source_slice(++slice);
        some = std::min(count - i, lines_per_slice_ - y);
        sum_lines({y, y + some}, {tile_.summed[i], tile_.summed.pitch});
      }
      tile_.columns.apply(tile_.summed, {tile_.resized[done & ring_mask_], tile_.resized.pitch});
      write_rows(done += count);
    }
    write_rows(done);  // Backward, there may be no line at all.
  }

 private:
  void enter_source_slice(int64_t slice) {
    const Image& image = plan_.source;
    z_ = &tile_.z.terms[slice % depth_];
    source_ = image.as<T>() + plan_.offset_of(slice / depth_) +
              (tile_.z.sources.begin + z_->first) * image.stride[2] +
              tile_.y.sources.begin * image.stride[1] + tile_.x.sources.begin * image.stride[0];
  }

  void enter_target_slice() {
    const int64_t* size = plan_.target.size;
    const int64_t z = slice_ / depth_ * size[2] + tile_.z.targets.begin + slice_ % depth_;
    const int64_t row = z * size[1] + tile_.y.targets.begin;
    target_ =
        plan_.target.template as<T>() + (row * size[0] + tile_.x.targets.begin) * plan_.channels;
  }

  // Some lines of the current slice.
  PYOPS_INLINE void sum_lines(Range ys, Lines<Real> lines) const {
    const int64_t* stride = plan_.source.stride;
    if (plan_.y_after && shape_.runs == 1 && (z_->count == 1 || z_->count == 2) &&
        !tile_.z.has_zeros) {
      const int64_t ahead = rows_ahead_ * stride[1];
      const SourceRows<T> rows{
          source_ + ys.begin * stride[1], {}, *z_, stride[1], stride[2], ahead};
      rows.blend(shape_.run_length, ys.size(), lines);
    } else if (shares_rows_ && ys.size() >= SharedRows<T>::kLines && z_->count == 1 &&
               !tile_.z.has_zeros) {
      const SharedRows<T> rows{source_, stride[1], shape_.run_length, z_->weights[0], tile_.spare};
      rows.sum(before_.terms + ys.begin, ys.size(), lines);
    } else {
      for (int64_t y = ys.begin; y < ys.end; ++y) sum_line(y, lines[y - ys.begin]);
    }
  }

  PYOPS_INLINE void sum_line(int64_t y, Real* line) const {
    const Terms<Real>& across = before_.terms[y];
    const int64_t* stride = plan_.source.stride;
    const int64_t later = y + lines_ahead_;
    const int64_t ahead =
        stride[1] *
        (later < lines_per_slice_ ? before_.terms[later].first - across.first : rows_ahead_);
    SourceRows<T>{source_ + across.first * stride[1], across, *z_, stride[1], stride[2], ahead}.sum(
        RowShape(shape_), line, tile_.spare);
  }

  // Writes the rows that need no more than the task's first `done` lines.
  [[gnu::noinline]] void write_rows(int64_t done) {
    const TargetRows<T> rows = target_rows_;
    const int64_t pitch = plan_.target.size[0] * plan_.channels;
    const Lines<Real> ring = tile_.resized;
    const Terms<Real>* const table = after_.terms;
    const int64_t mask = ring_mask_;
    const bool has_zeros = after_.has_zeros;
    while (rows_left_ > 0) {
      if (y_ == height_) y_ = 0, ++slice_, enter_target_slice();
      const int64_t origin = slice_ * lines_per_slice_ - lines_.begin;
      const int64_t end = std::min(height_, y_ + rows_left_);
      int64_t y = y_;
      for (T* row = target_ + y * pitch; y < end && origin + table[y].end() <= done;
           ++y, row += pitch) {
        const int64_t line = origin + table[y].first;
        rows.blend(table[y], has_zeros, [&](int k) { return ring[(line + k) & mask]; }, row);
      }
      rows_left_ -= y - std::exchange(y_, y);
      if (y < end) return;
    }
  }

  const Plan<Real>& plan_;
  const Tile<Real>& tile_;
  const Band<Real>& before_;  // from rows of the source to lines
  const Band<Real>& after_;   // from lines to rows of the result
  const int64_t height_, depth_, lines_per_slice_, ring_mask_;
  const TargetRows<T> target_rows_;
  Range lines_;
  RowShape shape_;
  bool shares_rows_;
  int64_t lines_ahead_, rows_ahead_;  // of the prefetches; the second is an estimate

  // The slice whose lines are being summed.
  const T* source_;
  const Terms<Real>* z_;

  // The next row to write.
  int64_t rows_left_, slice_, y_;
  T* target_;
};

template <class T>
void run_task(const Plan<SumType<T>>& plan, const Tile<SumType<T>>& tile, Range rows) {
  Task<T>(plan, tile, rows).run();
}

template <class Real>
[[gnu::noinline]] void resize_rows(const Context& context, const Problem& problem,
                                   void (*run)(const Plan<Real>&, const Tile<Real>&, Range)) {
  const int team = problem.team();
  const Plan<Real> plan(problem, team);
  const PerThread<Tile<Real>> tiles(context, team, plan);
  parallel_for(team, plan.tiles() * plan.tasks_per_tile, [&](int64_t task, int thread) {
    Tile<Real>& tile = tiles[thread];
    tile.move_to(plan, task / plan.tasks_per_tile);
    const int64_t total = plan.planes * tile.z.targets.size() * tile.y.targets.size();
    const Range rows =
        piece(task % plan.tasks_per_tile, divide_up(total, plan.tasks_per_tile), total);
    if (rows.size() > 0) run(plan, tile, rows);
  });
}

void gather(const Context& context, Problem problem) {
  if (suits_direct(problem)) return resize_directly(context, problem);
  Workspace<double> totals[3];
  for (int a = 0; a < 3; ++a) {
    if (!problem.table[a].needs_totals()) continue;
    totals[a] = Workspace<double>(context, problem.table[a].axis.output);
    find_totals(problem.table[a], totals[a].get());
  }
  if (has_short_rows(problem)) return resize_short_rows(context, problem);
  with_resized_type(problem.source.dtype,
                    [&]<class T>(T) { resize_rows(context, problem, run_task<T>); });
}

}  // namespace
}  // namespace resize

void run(const Context& context, const Resize& request) {
  const resize::Problem problem(request.input, request.output, request.axis, false);
  request.moves() ? copy_nearest(context, problem) : resize::gather(context, problem);
}

void run(const Context& context, const ResizeBackward& request) {
  resize::gather(context, {request.grad_output, request.grad_input, request.axis, true});
}

}  // namespace pyops::cpu
