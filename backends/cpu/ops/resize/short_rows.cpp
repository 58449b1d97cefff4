// Resizing thin images and tiny planes, whose rows are too short to be worth a loop each.
//
// Here a line is a tile of whole rows, end to end, and the lines of a batch come from different
// slices. Both y and x are then steps along the line (columns.hpp): y takes each row as one pixel
// with many channels, and x repeats its band for every row.
#include "cpu/ops/resize/columns.hpp"
#include "cpu/ops/resize/plan.hpp"
#include "cpu/ops/resize/rows.hpp"

namespace pyops::cpu::resize {
namespace {

// A row with more elements than this is worth a loop of its own.
constexpr int64_t kLongestRow = 32;
// The elements of a line, so that the batches of all steps stay in the L2 cache.
constexpr int64_t kLineLength = 1024;
// The tables have an entry for each element of a line. It takes this many slices to repay that.
constexpr int64_t kFewestSlices = 4;

int64_t longer_row(const Problem& p) {
  return std::max(p.source.size[0], p.target.size[0]) * p.channels;
}

struct Plan : Problem {
  Tiling tiling;                            // of y
  bool y_first;                             // true if y shrinks
  int64_t slices, middle_rows, middle_row;  // The last two are of a line between the steps.

  explicit Plan(const Problem& problem)
      : Problem(problem),
        tiling(table[1], kLineLength / longer_row(problem)),
        y_first(table[1].targets() < table[1].sources()),
        slices(planes * target.size[2]),
        middle_rows(y_first ? tiling.length : tiling.most_sources),
        middle_row((y_first ? source : target).size[0] * channels) {}
};

template <class Real>
class alignas(kCacheLine) Tile {
  static constexpr int kBatch = kLanes<Real>;

 public:
  Tile(const Plan& plan, Carver& carver)
      : plan_(plan),
        x_(plan.table[0], plan.target.size[0], plan.source.size[0], carver),
        every_x_(plan.table[0], plan.middle_rows * plan.target.size[0], 0, carver),
        y_(plan.tiling.band<Real>(carver)),
        z_(plan.table[2], plan.target.size[2], plan.source.size[2], carver),
        source_(Lines<Real>::take(plan.tiling.most_sources * row_of(plan.source), kBatch, carver)),
        middle_(Lines<Real>::take(plan.middle_rows * plan.middle_row, kBatch, carver)),
        target_(Lines<Real>::take(plan.tiling.length * row_of(plan.target), kBatch, carver)),
        along_x_(step(plan.channels, !plan.y_first, carver)),
        along_y_(step(plan.middle_row, plan.y_first, carver)) {}

  void move_to(int64_t tile) {
    x_.build(plan_.table[0], {0, plan_.target.size[0]});
    y_.build(plan_.table[1], plan_.tiling.tile(tile));
    z_.build(plan_.table[2], {0, plan_.target.size[2]});
    every_x_.repeat(x_, plan_.source.size[0], (plan_.y_first ? y_.targets : y_.sources).size());
    along_x_.prepare(every_x_);
    along_y_.prepare(y_);
  }

  void resize(Range slices) {
    for (int64_t first = slices.begin; first < slices.end; first += kBatch) {
      const Range batch{first, std::min(first + kBatch, slices.end)};
      with_stored_type([&]<class T>(T) { read<T>(batch); });
      apply(plan_.y_first ? along_y_ : along_x_, source_, middle_, batch.size());
      apply(plan_.y_first ? along_x_ : along_y_, middle_, target_, batch.size());
      with_stored_type([&]<class T>(T) { write<T>(batch); });
    }
  }

 private:
  int64_t row_of(const Image& image) const { return image.size[0] * plan_.channels; }

  Columns<Real> step(int64_t channels, bool first, Carver& carver) const {
    return {channels, Columns<Real>::fills_vectors(channels), (first ? source_ : middle_).pitch,
            (first ? middle_ : target_).pitch, carver};
  }

  template <class Action>
  void with_stored_type(const Action& action) const {
    with_resized_type(plan_.source.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<SumType<T>, Real>) action(T{});
    });
  }

  static void apply(const Columns<Real>& step, Lines<Real> from, Lines<Real> to, int64_t count) {
    for (int64_t i = 0; i < count; i += step.batch()) {
      step.apply({from[i], from.pitch}, {to[i], to.pitch});
    }
  }

  template <class T>
  [[gnu::noinline]] void read(Range slices) const {
    const Image& image = plan_.source;
    const int64_t depth = plan_.target.size[2], row = row_of(image), rows = y_.sources.size();
    const RowShape shape =
        image.stride[1] == row ? RowShape{1, rows * row, 0} : RowShape{rows, row, image.stride[1]};
    const int64_t ahead = kBatch * (depth > 1 ? image.stride[2] : plan_.offset_of(1));
    static constexpr Real kOne = 1;
    for (int64_t slice = slices.begin; slice < slices.end; ++slice) {
      const Terms<Real>& z = z_.terms[slice % depth];
      const T* first = image.as<T>() + plan_.offset_of(slice / depth) +
                       (z_.sources.begin + z.first) * image.stride[2] +
                       y_.sources.begin * image.stride[1];
      SourceRows<T>{first, {0, 1, &kOne}, z, 0, image.stride[2], ahead}.sum_few(
          shape, source_[slice - slices.begin]);
    }
  }

  template <class T>
  [[gnu::noinline]] void write(Range slices) const {
    const Image& image = plan_.target;
    const TargetRows<T> rows(image, y_.targets.size() * row_of(image));
    for (int64_t slice = slices.begin; slice < slices.end; ++slice) {
      rows.scale(1, target_[slice - slices.begin],
                 image.as<T>() + (slice * image.size[1] + y_.targets.begin) * row_of(image));
    }
  }

  const Plan& plan_;
  Band<Real> x_, every_x_, y_, z_;
  Lines<Real> source_, middle_, target_;
  Columns<Real> along_x_, along_y_;
};

template <class Real>
void resize_in(const Context& context, const Plan& plan) {
  const int team = plan.team();
  const PerThread<Tile<Real>> tiles(context, team, plan);
  const int64_t shares = divide_up(team == 1 ? 1 : team * kTasksPerThread, plan.tiling.count);
  const int64_t length = round_up(divide_up(plan.slices, shares), kLanes<Real>);
  const int64_t tasks_per_tile = divide_up(plan.slices, length);
  parallel_for(team, plan.tiling.count * tasks_per_tile, [&](int64_t task, int thread) {
    tiles[thread].move_to(task / tasks_per_tile);
    tiles[thread].resize(piece(task % tasks_per_tile, length, plan.slices));
  });
}

}  // namespace

bool has_short_rows(const Problem& p) {
  const Table &y = p.table[1], &z = p.table[2];
  const bool reads_most_rows = !y.is_sparse() || y.sources() <= kLongestRow;  // or few in all
  return longer_row(p) <= kLongestRow && p.source.stride[0] == p.channels &&
         p.planes * z.targets() >= kFewestSlices && reads_most_rows &&
         y.most_sources() * longer_row(p) <= kLineLength && z.most_sources() <= kShortSum &&
         std::max(z.sources(), z.targets()) <= kTileLength;
}

void resize_short_rows(const Context& context, const Problem& problem) {
  const Plan plan(problem);
  problem.source.dtype == DType::f64 ? resize_in<double>(context, plan)
                                     : resize_in<float>(context, plan);
}

}  // namespace pyops::cpu::resize
