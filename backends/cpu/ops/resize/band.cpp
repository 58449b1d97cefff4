#include "cpu/ops/resize/band.hpp"

#include "runtime/threads.hpp"

namespace pyops::cpu::resize {

Range Table::sources_of(Range targets) const {
  const Span span = ResizeTable::sources_of({targets.begin, targets.end});
  return {span.begin, span.end};
}

int64_t Table::most_sources(int64_t count) const { return ResizeTable::most_sources(count); }

bool Table::is_sparse() const { return ResizeTable::is_sparse(); }

void find_totals(Table& table, double* totals) {
  constexpr int64_t kWorkPerWeight = 16, kWeightsPerTask = 4096;
  const int64_t outputs = table.axis.output, terms = ResizeTable{table.axis}.most_sources();
  const int64_t length = divide_up(kWeightsPerTask, terms), tasks = divide_up(outputs, length);
  parallel_for(team_size(tasks, outputs * terms * kWorkPerWeight), tasks, [&](int64_t task, int) {
    const Range some = piece(task, length, outputs);
    for (int64_t o = some.begin; o < some.end; ++o) totals[o] = table.row(o).total();
  });
  table.totals = totals;
}

template <class Real>
Band<Real>::Band(const Table& table, int64_t targets, int64_t sources, Carver& carver)
    : terms(carver.take<Terms<Real>>(targets)) {
  const int64_t for_each_source = ResizeTable{table.axis, !table.backward}.most_sources();
  weights_ = carver.take<Real>(
      std::min(targets * table.most_sources(), sources * std::min(for_each_source, targets)));
}

template <class Real>
void Band<Real>::build(const Table& table, Range range) {
  if (range == targets) return;
  targets = range, sources = table.sources_of(range);
  if (table.axis.copies()) {
    *weights_ = 1, most_terms = 1, has_zeros = false;
    for (int64_t i = 0; i < range.size(); ++i) terms[i] = {i, 1, weights_};
    return;
  }
  // Rows of two taps cost a fraction of the others, once the compiler knows their filter.
  const auto fill = [&](const Table& known) __attribute__((always_inline)) {
    known.backward ? build_columns(known) : build_rows(known);
  };
  const ResizeAxis& axis = table.axis;
  if (axis.has_two_taps()) {
    fill({{{axis.input, axis.output, axis.step, axis.start}, table.backward}});
  } else {
    fill(Table(table));
  }
  most_terms = 0;
  for (int64_t i = 0; i < range.size(); ++i) most_terms = std::max(most_terms, terms[i].count);
  const Terms<Real>& last = terms[range.size() - 1];
  const Real *const begin = weights_, *const end = last.weights + last.count;
  has_zeros = std::find(begin, end, Real(0)) != end;
}

template <class Real>
PYOPS_INLINE void Band<Real>::build_rows(const Table& table) {
  Real* free = weights_;
  for (int64_t target = targets.begin; target < targets.end; ++target) {
    const ResizeRow row = table.row(target);
    const int64_t count = row.inputs.size();
    double total = 0;
    for (int64_t k = 0; k < count; ++k) {
      const double weight = row.weight(row.inputs.begin + k);
      free[k] = weight, total += weight;
    }
    if (table.is_normalized()) {
      for (int64_t k = 0; k < count; ++k) free[k] = free[k] * (1 / total);
    }
    terms[target - targets.begin] = {row.inputs.begin - sources.begin, count, free};
    free += count;
  }
}

// One walk over the rows finds where each column begins and ends. A second fills in the weights.
template <class Real>
PYOPS_INLINE void Band<Real>::build_columns(const Table& table) {
  int64_t begun = 0, ended = 0;
  Real* free = weights_;
  for (int64_t k = 0; k <= sources.size(); ++k) {
    Span reached{targets.end, targets.end};
    if (k < sources.size()) reached = table.row(sources.begin + k).inputs;
    for (; targets.begin + begun < std::min(reached.end, targets.end); ++begun) {
      terms[begun].first = k;
    }
    for (; targets.begin + ended < std::min(reached.begin, targets.end); ++ended) {
      Terms<Real>& column = terms[ended];
      column.count = k - column.first, column.weights = free;
      free += column.count;
    }
  }
  for (int64_t k = 0; k < sources.size(); ++k) {
    const ResizeRow row = table.row(sources.begin + k);
    const double scale = table.totals ? 1 / table.totals[sources.begin + k] : 1;
    const int64_t end = std::min(row.inputs.end, targets.end);
    for (int64_t input = std::max(row.inputs.begin, targets.begin); input < end; ++input) {
      const Terms<Real>& column = terms[input - targets.begin];
      weights_[column.weights - weights_ + k - column.first] = row.weight(input) * scale;
    }
  }
}

template <class Real>
void Band<Real>::repeat(const Band& band, int64_t pitch, int64_t count) {
  const int64_t length = band.targets.size();
  if (targets.size() == count * length) return;
  targets = {0, count * length}, sources = {0, count * pitch};
  most_terms = band.most_terms, has_zeros = band.has_zeros;
  for (int64_t line = 0; line < count; ++line) {
    for (int64_t i = 0; i < length; ++i) {
      (terms[line * length + i] = band.terms[i]).first += band.sources.begin + line * pitch;
    }
  }
}

template class Band<float>;
template class Band<double>;

}  // namespace pyops::cpu::resize
