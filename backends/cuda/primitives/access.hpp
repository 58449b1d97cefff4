// What the host checks before it lets a kernel use wide accesses or narrow offsets.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "runtime/image.hpp"

namespace pyops::cuda {

// The widest access, and the number of elements in it.
inline constexpr int kPackBytes = 16;
template <class T>
inline constexpr int kPackCount = kPackBytes / sizeof(T);

PYOPS_INLINE bool is_aligned(const void* pointer, std::size_t bytes = kPackBytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

// Whether the channels of every pixel make whole, aligned packs of `count`.
inline bool is_in_packs(const Image& image, int count) {
  int64_t numbers = image.channels | image.batch_stride;
  for (int a = 0; a < 3; ++a) numbers |= image.size[a] > 1 ? image.stride[a] : 0;
  return image.channel_stride == 1 && numbers % count == 0 &&
         is_aligned(image.data, count * size_of(image.dtype));
}

// 32-bit kernels get numbers and offsets below this, which leaves them room to overshoot.
inline constexpr int64_t kNarrowLimit = 1 << 30;

template <class... Images>
bool fit_32_bits(const Images&... images) {
  const auto fits = [](const Image& image) {
    const int64_t reach = (image.batch - 1) * std::abs(image.batch_stride) + image.reach();
    return !image || (image.elements() < kNarrowLimit && reach < kNarrowLimit);
  };
  return (fits(images) && ...);
}

}  // namespace pyops::cuda
