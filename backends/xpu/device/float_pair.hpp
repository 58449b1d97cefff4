// A number as the sum of two floats, for cores that have no float64. It has about 44 bits.
#pragma once

#include <cmath>

namespace pyops::xpu {

struct FloatPair {
  float high = 0, low = 0;  // `low` is what rounding to `high` loses, or 0 if that is not finite

  FloatPair() = default;
  FloatPair(float value) : high(value) {}

  friend FloatPair operator+(FloatPair a, FloatPair b) {
    const FloatPair sum = exact_sum(a.high, b.high);
    return exact_sum(sum.high, sum.low + (a.low + b.low));
  }
  friend FloatPair operator-(FloatPair a, FloatPair b) { return a + b * -1.0f; }
  friend FloatPair operator*(FloatPair a, FloatPair b) {
    const float product = a.high * b.high;
    if (!std::isfinite(product)) return product;
    const float lost = std::fma(a.high, b.high, -product);
    return exact_sum(product, lost + (a.high * b.low + a.low * b.high));
  }
  friend FloatPair operator/(FloatPair a, FloatPair b) {
    const float quotient = a.high / b.high;
    if (!std::isfinite(quotient) || !std::isfinite(b.high)) return quotient;
    return exact_sum(quotient, (a - b * quotient).high / b.high);
  }

 private:
  // Knuth's two-sum.
  static FloatPair exact_sum(float a, float b) {
    FloatPair sum(a + b);
    const float of_b = sum.high - a;
    if (std::isfinite(sum.high)) sum.low = (a - (sum.high - of_b)) + (b - of_b);
    return sum;
  }
};

}  // namespace pyops::xpu
