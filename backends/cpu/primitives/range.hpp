// Ranges of positions, and their division into tasks and vectors.
#pragma once

#include <algorithm>

#include "runtime/portable.hpp"

namespace pyops::cpu {

struct Range {
  int64_t begin = 0, end = 0;

  PYOPS_INLINE int64_t size() const { return end - begin; }
  PYOPS_INLINE bool contains(int64_t position) const {
    return uint64_t(position) - uint64_t(begin) < uint64_t(size());
  }
  // The piece with that number, when this range is cut into pieces of `length`.
  PYOPS_INLINE Range piece(int64_t number, int64_t length) const {
    return {begin + number * length, std::min(end, begin + (number + 1) * length)};
  }
  // The same, when it is cut into `shares` that are as equal as they can be.
  PYOPS_INLINE Range share(int64_t number, int64_t shares) const {
    const int64_t length = size() / shares, longer = size() % shares;
    const int64_t first = begin + number * length + std::min(number, longer);
    return {first, first + length + (number < longer)};
  }
  bool operator==(const Range&) const = default;
};

// The piece with that number, when `total` positions are cut into pieces of `length`.
PYOPS_INLINE Range piece(int64_t number, int64_t length, int64_t total) {
  return Range{0, total}.piece(number, length);
}

// Calls body(i) for each whole vector of `count` elements, then body(i, lanes) for any that remain.
template <int kWidth, class Body>
PYOPS_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) body(i);
  if (i < count) body(i, static_cast<int>(count - i));
}

}  // namespace pyops::cpu
