// Bilinear and trilinear upsampling, forward and backward, as one separable gather.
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
#include <cstddef>
#include <utility>

#include "cpu/ops/upsample/columns.hpp"
#include "cpu/ops/upsample/plan.hpp"
#include "cpu/ops/upsample/rows.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/carver.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace upsample {
namespace {

// Reading alternates with writing, so prefetches must reach past a whole batch of short rows.
constexpr int64_t kPrefetchBytes = 16384;

// One thread's tables and lines.
template <class Real>
struct alignas(kCacheLine) Tile {
  Band<Real> x, y, z, same;  // `same` stands in for y on the side of the x step where it is not
  Lines<Real> summed;        // a batch, before the x step
  Lines<Real> resized;       // a ring of two batches, since a row may read a line of each
  Real* carried;             // a line, if some target sums very many rows
  Columns<Real> columns;

  Tile(const Plan& plan, Carver& carver)
      : x(band(plan.tiling[0], carver)),
        y(band(plan.tiling[1], carver)),
        z(band(plan.tiling[2], carver)),
        same(identity(plan, carver)),
        summed(lines(plan.tiling[0].most_sources * plan.channels, batch(plan), carver)),
        resized(lines(plan.tiling[0].length * plan.channels, 2 * batch(plan), carver)),
        carried(carver.take<Real>(has_long_sums(plan) ? summed.pitch : 0)),
        columns(plan.channels, plan.by_pixels, scratch(plan, carver)) {}

  void move_to(const Plan& plan, int64_t number) {
    Band<Real>* const bands[] = {&x, &y, &z};
    for (int a = 0; a < 3; number /= plan.tiling[a++].count) {
      bands[a]->build(plan.tiling[a].resize, plan.tiling[a].tile(number % plan.tiling[a].count));
    }
    const int64_t count = (plan.y_after ? y.sources : y.targets).size();
    same.build({{count, count}}, {0, count});
    columns.prepare(x);
  }

 private:
  static bool has_long_sums(const Plan& plan) {
    return plan.tiling[1].resize.backward &&
           plan.tiling[1].most_sources * plan.tiling[2].most_sources > kShortSum;
  }

  static int batch(const Plan& plan) { return plan.by_pixels ? 1 : kLanes<Real>; }

  static Band<Real> band(int64_t targets, int64_t outputs, Carver& carver) {
    return {carver.take<Terms<Real>>(targets), carver.take<Real>(2 * outputs)};
  }
  static Band<Real> band(const Tiling& tiling, Carver& carver) {
    return band(tiling.length, tiling.resize.backward ? tiling.most_sources : tiling.length,
                carver);
  }
  static Band<Real> identity(const Plan& plan, Carver& carver) {
    const int64_t count = plan.y_after ? plan.tiling[1].most_sources : plan.tiling[1].length;
    return band(count, count, carver);
  }

  static Lines<Real> lines(int64_t elements, int count, Carver& carver) {
    const int64_t pitch = Lines<Real>::pitch_for(elements);
    return {carver.take<Real>(count * pitch), pitch};
  }

  typename Columns<Real>::Scratch scratch(const Plan& plan, Carver& carver) const {
    if (plan.by_pixels) return {};
    const int64_t blocks = resized.pitch / kLanes<Real>;
    return {carver.take<typename Columns<Real>::Block>(blocks),
            carver.take<Vec<Real>>(blocks * Columns<Real>::kMostPermutedTerms),
            carver.take<Vec<Real>>(summed.pitch), carver.take<Vec<Real>>(resized.pitch)};
  }
};

// A run of one tile's rows. A slice is one z of one plane. Rows and lines are numbered through the
// tile's slices.
template <class T>
class Task {
  using Real = SumType<T>;

 public:
  Task(const Plan& plan, const Tile<Real>& tile, Range rows)
      : plan_(plan),
        tile_(tile),
        before_(plan.y_after ? tile.same : tile.y),
        after_(plan.y_after ? tile.y : tile.same),
        height_(after_.targets.size()),
        depth_(tile.z.targets.size()),
        lines_per_slice_(before_.targets.size()),
        ring_mask_(2 * tile.columns.batch() - 1),
        target_rows_(plan.target, tile.x.targets.size() * plan.channels),
        rows_left_(rows.size()) {
    slice_ = rows.begin / height_, y_ = rows.begin % height_;
    const int64_t last = rows.end - 1;
    lines_ = {slice_ * lines_per_slice_ + after_.terms[y_].first,
              last / height_ * lines_per_slice_ + after_.terms[last % height_].end()};
    const int64_t pixels = tile.x.sources.size(), stride = plan.source.stride[0];
    shape_ = stride == plan.channels ? RowShape{1, pixels * plan.channels, 0}
                                     : RowShape{pixels, plan.channels, stride};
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
    const int64_t plane = slice / depth_;
    z_ = &tile_.z.terms[slice % depth_];
    source_ = image.as<T>() + plane / plan_.planes_per_image * image.batch_stride +
              plane % plan_.planes_per_image * image.channel_stride +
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
    if (plan_.y_after && shape_.runs == 1 && (z_->count == 1 || z_->count == 2)) {
      const int64_t ahead = rows_ahead_ * stride[1];
      const SourceRows<T> rows{
          source_ + ys.begin * stride[1], {}, *z_, stride[1], stride[2], ahead};
      rows.blend(shape_.run_length, ys.size(), lines);
    } else {
      for (int64_t y = ys.begin; y < ys.end; ++y) sum_line(y, lines[y - ys.begin]);
    }
  }

  PYOPS_INLINE void sum_line(int64_t y, Real* line) const {
    const Terms<Real>&across = before_.terms[y], &deep = *z_;
    const int64_t* stride = plan_.source.stride;
    const int64_t later = y + lines_ahead_;
    const int64_t ahead =
        stride[1] *
        (later < lines_per_slice_ ? before_.terms[later].first - across.first : rows_ahead_);
    SourceRows<T>{source_ + across.first * stride[1], across, deep, stride[1], stride[2], ahead}
        .sum(RowShape(shape_), line, tile_.carried);
  }

  // Writes the rows that need no more than the task's first `done` lines.
  [[gnu::noinline]] void write_rows(int64_t done) {
    const TargetRows<T> rows = target_rows_;
    const int64_t pitch = plan_.target.size[0] * plan_.channels;
    const Lines<Real> ring = tile_.resized;
    const Terms<Real>* const table = after_.terms;
    const int64_t mask = ring_mask_;
    while (rows_left_ > 0) {
      if (y_ == height_) y_ = 0, ++slice_, enter_target_slice();
      const int64_t origin = slice_ * lines_per_slice_ - lines_.begin;
      const int64_t end = std::min(height_, y_ + rows_left_);
      int64_t y = y_;
      for (T* row = target_ + y * pitch; y < end && origin + table[y].end() <= done;
           ++y, row += pitch) {
        const int64_t line = origin + table[y].first;
        rows.blend(table[y], ring[line & mask], ring[(line + 1) & mask], row);
      }
      rows_left_ -= y - std::exchange(y_, y);
      if (y < end) return;
    }
  }

  const Plan& plan_;
  const Tile<Real>& tile_;
  const Band<Real>&before_, &after_;  // from rows of the source to lines, and on to the result
  const int64_t height_, depth_, lines_per_slice_, ring_mask_;
  const TargetRows<T> target_rows_;
  Range lines_;
  RowShape shape_;
  int64_t lines_ahead_, rows_ahead_;  // of the prefetches; the second is an estimate

  // The slice whose lines are being summed.
  const T* source_;
  const Terms<Real>* z_;

  // The next row to write.
  int64_t rows_left_, slice_, y_;
  T* target_;
};

template <class T>
void resize(const Context& context, const Plan& plan) {
  using State = Tile<SumType<T>>;
  Carver sizer(kCacheLine);
  State(plan, sizer);
  const Workspace<std::byte> scratch(context, plan.team * (sizeof(State) + sizer.bytes()));
  Carver carver(kCacheLine, scratch.get());
  State* const tiles = carver.take<State>(plan.team);
  for (int thread = 0; thread < plan.team; ++thread) new (tiles + thread) State(plan, carver);

  parallel_for(plan.team, plan.tiles() * plan.tasks_per_tile, [&](int64_t task, int thread) {
    State& tile = tiles[thread];
    tile.move_to(plan, task / plan.tasks_per_tile);
    const int64_t total = plan.planes * tile.z.targets.size() * tile.y.targets.size();
    const Range rows =
        piece(task % plan.tasks_per_tile, divide_up(total, plan.tasks_per_tile), total);
    if (rows.size() > 0) Task<T>(plan, tile, rows).run();
  });
}

void resize(const Context& context, const Image& source, const Image& target,
            const ResizeAxis (&axis)[3], bool backward) {
  with_floating_type(source.dtype, [&]<class T>(T) {
    resize<T>(context, Plan(source, target, axis, backward, kLanes<SumType<T>>));
  });
}

}  // namespace
}  // namespace upsample

void run(const Context& context, const Upsample& request) {
  upsample::resize(context, request.input, request.output, request.axis, false);
}

void run(const Context& context, const UpsampleBackward& request) {
  upsample::resize(context, request.grad_output, request.grad_input, request.axis, true);
}

}  // namespace pyops::cpu
