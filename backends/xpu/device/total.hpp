// Long sums on cores that have no float64.
#pragma once

#include <cmath>

namespace pyops::xpu {

// Kahan's method: `rest` keeps what the addition rounds away, and joins the next term.
inline void add_compensated(float& sum, float& rest, float term) {
  const float corrected = term + rest, next = sum + corrected;
  rest = std::isfinite(next) ? corrected - (next - sum) : 0;
  sum = next;
}

class Total {
 public:
  void add(float term) { add_compensated(sum_, rest_, term); }
  float value() const { return sum_; }

 private:
  float sum_ = 0, rest_ = 0;
};

}  // namespace pyops::xpu
