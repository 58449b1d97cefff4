#include "runtime/overlap.hpp"

#include <cstdlib>
#include <functional>
#include <map>

namespace pyops {
namespace {

// The largest index for each stride in bytes, largest stride first.
using Terms = std::map<int64_t, int64_t, std::greater<>>;

struct Range {
  std::uintptr_t first, last;  // bytes, both inclusive
};

Range range_of(const Tensor& tensor) {
  const int64_t item = size_of(tensor.dtype);
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  Range range{start, start + item - 1};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * item;
    (reach < 0 ? range.first : range.last) += reach;
  }
  return range;
}

// Whether indices within their bounds can add up to `distance`. In an ordinary view, what the
// smaller strides can reach leaves each index a value or two to try.
bool reachable(Terms::const_iterator term, Terms::const_iterator end, int64_t distance,
               int64_t reach, int& budget) {
  if (term == end) return distance == 0;
  const auto [stride, bound] = *term++;
  reach -= stride * bound;
  for (int64_t i = std::min(bound, distance / stride); i >= 0 && distance - i * stride <= reach;
       --i) {
    if (--budget < 0 || reachable(term, end, distance - i * stride, reach, budget)) return true;
  }
  return false;
}

}  // namespace

bool overlap(const Tensor& a, const Tensor& b) {
  const Range in_a = range_of(a), in_b = range_of(b);
  if (in_a.last < in_b.first || in_b.last < in_a.first) return false;

  // A shared byte is some steps up from the first of a, and some steps down from the last of b.
  Terms terms;
  int64_t reach = 0;
  for (const Tensor* tensor : {&a, &b}) {
    const int64_t item = size_of(tensor->dtype);
    terms[1] += item - 1;
    for (int axis = 0; axis < tensor->rank(); ++axis) {
      const int64_t stride = std::abs(tensor->strides[axis]) * item;
      if (stride != 0) terms[stride] += tensor->shape[axis] - 1;
    }
  }
  for (const auto& [stride, bound] : terms) reach += stride * bound;
  int budget = 1 << 20;  // a few milliseconds
  return reachable(terms.begin(), terms.end(), in_b.last - in_a.first, reach, budget);
}

bool overlaps_itself(const Tensor& tensor) {
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      const int64_t step = std::abs(tensor.strides[other]);
      if (other != axis && step <= stride) reach += step * (tensor.shape[other] - 1);
    }
    if (stride <= reach) return true;
  }
  return false;
}

}  // namespace pyops
