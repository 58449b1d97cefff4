// A task takes a vector's lanes of consecutive rows, and locates their points together. Each row
// then sums its taps in registers, with the lanes along its channels.
//
// Rows go in the order of memory, so the heads of a query share the lines and pages of a pixel, and
// the locations, the weights and the result are each one stream.
#include "cpu/ops/deform_attention/locate.hpp"
#include "cpu/ops/deform_attention/softmax.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/half.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace attention {
namespace {

// Writes the sum over the table's taps in one lane.
template <class T, class Real, class Result>
[[gnu::noinline]] void sum_taps(const Attention& request, const TapTable<Real>& table, int lane,
                                const T* head, Result* result) {
  using V = Vec<Real>;
  // What a tap reads that does not count, so that the loop has no branch.
  alignas(kVectorBytes) static constexpr T kZeros[kHeldVectors * V::kSize] = {};
  const int64_t stride = request.pixel_stride;
  for_each_run<Real>(request.channels, [&](int64_t c, auto vectors, auto... tail) {
    const auto add = [&](V* sums, int tap) __attribute__((always_inline)) {
      const int64_t pixel = table.pixel[tap][lane];
      const T* source = __builtin_expect_with_probability(pixel < 0, true, 0.5)
                            ? kZeros
                            : head + c + pixel * stride;
      const V factor = table.factor[tap][lane];
      unroll<vectors>([&](int v) __attribute__((always_inline)) {
        sums[v] = fma(factor, V::load(source + v * V::kSize, tail...), sums[v]);
      });
    };
    V even[vectors] = {}, odd[vectors] = {};  // Two chains hide the latency of an addition.
    int tap = 0;
    for (; tap + 1 < table.count; tap += 2) add(even, tap), add(odd, tap + 1);
    if (tap < table.count) add(even, tap);
    unroll<vectors>([&](int v) { (even[v] + odd[v]).store(result + c + v * V::kSize, tail...); });
  });
}

// For rows with more points than one table holds. `totals` has room for all their channels, and
// `part` for one row's.
template <class T, class Real>
void sum_long_rows(const DeformAttention& request, const Rows& rows, TapTable<Real>& table,
                   double* totals, Real* part) {
  const int64_t channels = request.channels;
  std::fill_n(totals, rows.count * channels, 0);
  const AttentionLevel* level = request.levels;
  for (int64_t run = 0; run * table.kPoints < request.points; ++run) {
    level = table.fill(request, level, piece(run, table.kPoints, request.points), rows);
    for (int lane = 0; lane < rows.count; ++lane) {
      sum_taps(request, table, lane, head_of<T>(request, rows[lane]), part);
      for (int64_t c = 0; c < channels; ++c) totals[lane * channels + c] += part[c];
    }
  }
  T* const output = request.output.as<T>() + rows.first * channels;
  for (int64_t i = 0; i < rows.count * channels; ++i) output[i] = narrow<T>(totals[i]);
}

template <class T>
void forward(const Context& context, const DeformAttention& request) {
  using Real = SumType<T>;
  constexpr int kRows = kLanes<Real>;
  const int64_t tasks = divide_up(request.rows(), kRows), channels = request.channels;
  const int team = team_size(tasks, request.rows() * request.points * (channels + kRows));
  const bool long_rows = request.points > TapTable<Real>::kPoints;
  const Workspace<TapTable<Real>> tables(context, team);
  const Workspace<double> totals(context, long_rows ? team * kRows * channels : 0);
  const Workspace<Real> parts(context, long_rows ? team * channels : 0);
  parallel_for(team, tasks, [&](int64_t task, int thread) {
    const Rows rows{task * kRows, 1, int(piece(task, kRows, request.rows()).size())};
    TapTable<Real>& table = tables.get()[thread];
    if (long_rows) {
      return sum_long_rows<T>(request, rows, table, totals.get() + thread * kRows * channels,
                              parts.get() + thread * channels);
    }
    table.fill(request, request.levels, {0, request.points}, rows);
    for (int lane = 0; lane < rows.count; ++lane) {
      sum_taps(request, table, lane, head_of<T>(request, rows[lane]),
               request.output.as<T>() + rows[lane] * channels);
    }
  });
}

}  // namespace
}  // namespace attention

void run(const Context& context, const DeformAttention& given) {
  DeformAttention request = given;
  const auto weights = attention::normalise(context, request);
  with_floating_type(request.value.dtype,
                     [&]<class T>(T) { attention::forward<T>(context, request); });
}

}  // namespace pyops::cpu
