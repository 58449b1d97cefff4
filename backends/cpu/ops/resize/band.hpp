// A part of an axis's table (ops/resize_table.hpp), worked out and stored.
#pragma once

#include "cpu/primitives/range.hpp"
#include "ops/resize_table.hpp"
#include "runtime/carver.hpp"

namespace pyops::cpu::resize {

// The functions that it repeats are long, and are compiled once here instead of at every call.
struct Table : ResizeTable {
  // Of each output's weights. A band of the transpose needs them, as it holds only parts of rows.
  const double* totals = nullptr;

  bool needs_totals() const { return backward && is_normalized(); }

  Range sources_of(Range targets) const;
  int64_t most_sources(int64_t count = 1) const;
  bool is_sparse() const;
};

// Fills in and attaches the totals.
void find_totals(Table& table, double* totals);

// What one target sums. Backward, that may be nothing.
template <class Real>
struct Terms {
  int64_t first, count;  // counted from the band's first source
  const Real* weights;

  PYOPS_INLINE int64_t end() const { return first + count; }
};

// The terms of a range of targets.
template <class Real>
class Band {
 public:
  Band() = default;
  // With room for so many targets, which have at most so many sources.
  Band(const Table& table, int64_t targets, int64_t sources, Carver& carver);

  void build(const Table& table, Range range);
  // Becomes `band` for each of `count` rows of `pitch` sources, which lie end to end. It needs no
  // room for weights.
  void repeat(const Band& band, int64_t pitch, int64_t count);

  Terms<Real>* terms = nullptr;
  Range targets, sources;
  int64_t most_terms = 0;
  bool has_zeros = false;  // among the weights

 private:
  void build_rows(const Table& table);
  void build_columns(const Table& table);

  Real* weights_ = nullptr;
};

}  // namespace pyops::cpu::resize
