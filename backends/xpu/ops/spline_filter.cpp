// A core takes a piece of one line at a time, with the stages' reach on both sides, and filters it
// in local memory.
#include "ops/spline_filter.hpp"

#include "xpu/operators.hpp"

namespace pyops::xpu {
namespace {

// The extended line at `count` positions from `begin` on.
void read_line(Core& core, const SplineFilter& request, Global<float> source, int64_t begin,
               int64_t count, Local<float> values, Local<float> term) {
  const SplineLine& line = request.line;
  const int64_t low = std::clamp(line.plain().begin, begin, begin + count);
  const int64_t high = std::clamp(line.plain().end, low, begin + count);
  if (low < high) {
    core.read(values + (low - begin), source + (low - line.source_origin()) * request.inner,
              high - low, request.inner);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (begin + i >= low && begin + i < high) continue;
    values[i] = request.fill;
    int terms = 0;
    line.for_each_source(begin + i, [&](int64_t index) {
      core.read(term, source + index * request.inner, 1);
      values[i] = terms++ > 0 ? values[i] + term[0] : term[0];
    });
  }
}

// In place: each result takes the place of its first tap.
void run_stage(const SplineStage& stage, Local<float> values, int64_t count) {
  for (int64_t i = 0, middle = stage.reach(); i < count; ++i, ++middle) {
    const auto bend = [&](int d) {
      return values[middle - d] + values[middle + d] - 2 * values[middle];
    };
    const float result = values[middle] + float(stage.near) * bend(stage.step);
    values[i] = stage.far != 0 ? result + float(stage.far) * bend(2 * stage.step) : result;
  }
}

}  // namespace

void run(Card& card, const SplineFilter& request) {
  const SplineLine& line = request.line;
  const SplineStages& stages = request.stages;
  const auto source = card.global<float>(request.source);
  const auto target = card.global<float>(request.target);
  const int64_t inner = request.inner, lines = request.outer * inner;
  run_kernel(card, "spline_filter", (1 + 4 * stages.count) * lines * line.targets(),
             [&](Core& core) {
               const auto values = core.local<float>(kTile + 2 * stages.reach),
                          term = core.local<float>(1);
               core.share_tiles(lines, line.targets(), kTile, [&](Piece piece) {
                 const int64_t outer = piece.row / inner, lane = piece.row % inner;
                 int64_t count = piece.count + 2 * stages.reach;
                 read_line(core, request, source + (outer * line.sources() * inner + lane),
                           line.target_origin() + piece.first - stages.reach, count, values, term);
                 for (int i = 0; i < stages.count; ++i) {
                   run_stage(stages.at[i], values, count -= 2 * stages.at[i].reach());
                 }
                 if (line.halves_ends() && piece.first == 0) values[0] /= 2;
                 if (line.halves_ends() && piece.first + count == line.targets())
                   values[count - 1] /= 2;
                 core.write(target + ((outer * line.targets() + piece.first) * inner + lane),
                            values, count, inner);
               });
             });
}

}  // namespace pyops::xpu
