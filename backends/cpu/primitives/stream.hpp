// Writing results that are too large to stay in the cache.
//
// An ordinary store first reads its line from memory. A streaming store of the whole line does not,
// and is two to three times as fast. Only a fence or a locked instruction orders it before later
// stores: workers have one as they leave a parallel region, and the caller as it leaves the module.
#pragma once

#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"
#include "runtime/image.hpp"

namespace pyops::cpu {

// Whoever reads a smaller result next may still find it in the cache.
inline constexpr int64_t kStreamedBytes = 8 << 20;

inline bool is_streamed(const Image& result) {
  return result.elements() * size_of(result.dtype) >= kStreamedBytes;
}

// The part of a run that fills cache lines, in whole vectors of `lanes`.
template <class T>
PYOPS_INLINE Range whole_lines(const T* run, int64_t count, int64_t lanes = 1) {
  const int64_t gap = -reinterpret_cast<std::uintptr_t>(run) % kCacheLine / sizeof(T);
  const int64_t head = std::min(count, gap);
  const int64_t unit = std::max<int64_t>(kCacheLine / sizeof(T), lanes);
  return {head, count - (count - head) % unit};
}

// Writes `count` elements. value(i) is the vector from i on, and value(i, lanes) its first lanes.
// Lines that the run shares with its neighbours take ordinary stores.
template <class V, class T, class Value>
PYOPS_INLINE void stream_run(T* run, int64_t count, const Value& value) {
  const auto store = [&](int64_t i, int64_t end) __attribute__((always_inline)) {
    for (; V::kSize * sizeof(T) < kCacheLine && i + V::kSize <= end; i += V::kSize) {
      value(i).store(run + i);
    }
    const int lanes = static_cast<int>(end - i);
    if (lanes > 0) value(i, lanes).store(run + i, lanes);
  };
  const auto [head, end] = whole_lines(run, count, V::kSize);
  // A miss holds up all later stores. The next run is likely to follow, and to be as long.
  if (end < count) prefetch(run, 2 * count);
  store(0, head);
  if constexpr (2 * sizeof(T) == sizeof(typename V::Lane)) {  // Half a register streams slowly.
    for (int64_t i = head; i < end; i += 2 * V::kSize)
      value(i).stream(run + i, value(i + V::kSize));
  } else {
    for (int64_t i = head; i < end; i += V::kSize) value(i).stream(run + i);
  }
  store(end, count);
}

// The same, with ordinary stores unless it is `streamed`.
template <class V, class T, class Value>
PYOPS_INLINE void write_run(T* run, int64_t count, bool streamed, const Value& value) {
  if (streamed) return stream_run<V>(run, count, value);
  for_each_vector<V::kSize>(count, [&](int64_t i, auto... tail) __attribute__((always_inline)) {
    value(i, tail...).store(run + i, tail...);
  });
}

// A memcpy that may stream.
[[gnu::noinline]] inline void write_bytes(void* destination, const void* source, int64_t bytes,
                                          bool streamed) {
  if (!streamed) return void(std::memcpy(destination, source, bytes));
  using V = Vec<std::uint32_t>;
  char* to = static_cast<char*>(destination);
  const char* from = static_cast<const char*>(source);
  const auto [head, end] = whole_lines(to, bytes);
  if (end < bytes) prefetch(to, 2 * bytes);
  if (head > 0) std::memcpy(to, from, head);
  for (int64_t i = head; i < end; i += kVectorBytes) {
    V::Raw line;
    std::memcpy(&line, from + i, sizeof line);
    isa::stream(to + i, line);
  }
  if (end < bytes) std::memcpy(to + end, from + end, bytes - end);
}

}  // namespace pyops::cpu
