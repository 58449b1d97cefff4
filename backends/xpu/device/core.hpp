// One core, as a kernel sees it: its number, its local memory, and DMA.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>

#include "xpu/device/dma.hpp"

namespace pyops::xpu {

// The elements [first, first + count) of a row.
struct Piece {
  int64_t row, first, count;
};

class Core : public Dma {
 public:
  Core(int id, int cores, std::span<std::byte> local) : id(id), cores_(cores), free_(local) {}

  // Uninitialised local memory, which is the kernel's until it returns.
  template <class T>
  Local<T> local(int64_t count) {
    const std::size_t bytes = round_up(count * sizeof(T), alignof(std::max_align_t));
    if (bytes > free_.size()) {
      raise(kKernelFault, "a kernel wanted ", bytes, " bytes of local memory, with ", free_.size(),
            " left");
    }
    T* data = reinterpret_cast<T*>(free_.data());
    free_ = free_.subspan(bytes);
    std::uninitialized_default_construct_n(data, count);
    return {data, count};
  }

  // Calls body(task) for this core's share of the tasks.
  template <class Body>
  void share(int64_t tasks, const Body& body) const {
    const int64_t each = tasks / cores_, extra = tasks % cores_;
    const int64_t first = id * each + std::min<int64_t>(id, extra);
    for (int64_t task = first; task < first + each + (id < extra); ++task) body(task);
  }

  // Cuts each of `rows` rows of `length` into pieces of at most `tile`, and calls body(piece) for
  // this core's share of them.
  template <class Body>
  void share_tiles(int64_t rows, int64_t length, int64_t tile, const Body& body) const {
    const int64_t tiles = divide_up(length, tile);
    share(rows * tiles, [&](int64_t task) {
      const int64_t first = task % tiles * tile;
      body(Piece{task / tiles, first, std::min(tile, length - first)});
    });
  }

  const int id;

 private:
  int cores_;
  std::span<std::byte> free_;
};

// Calls body(first, count) for each tile of `length`, in order.
template <class Body>
void for_tiles(int64_t length, int64_t tile, const Body& body) {
  for (int64_t first = 0; first < length; first += tile)
    body(first, std::min(tile, length - first));
}

}  // namespace pyops::xpu
