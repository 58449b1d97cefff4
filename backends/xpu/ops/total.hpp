// A long sum on cores that have no float64.
#pragma once

#include <cmath>

namespace pyops::xpu {

// Keeps what each addition rounds away, as Kahan's method does.
class Total {
 public:
  void add(float term) {
    const float corrected = term - lost_, next = sum_ + corrected;
    lost_ = std::isfinite(next) ? (next - sum_) - corrected : 0;
    sum_ = next;
  }
  float value() const { return sum_; }

 private:
  float sum_ = 0, lost_ = 0;
};

}  // namespace pyops::xpu
