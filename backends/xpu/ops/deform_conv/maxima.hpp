// The largest finite magnitudes, by which the matrix engine quantises its operands.
#pragma once

#include <cmath>

#include "xpu/device/engine.hpp"
#include "xpu/operators.hpp"

namespace pyops::xpu {

// `rows` rows of `length` values.
struct Block {
  Global<float> start;
  int64_t length, stride = 1, rows = 1, row_stride = 0;
};

// They stay in the card's memory, and the host never sees them.
class Maxima {
 public:
  enum Slot { kWeight, kColumns, kUpstream, kSlots };

  // `lanes` is what the two operands of any call of find_each() have together.
  explicit Maxima(Card& card, int64_t lanes = 0)
      : buffer_(card.memory, kSlots + std::max<int64_t>(card.model.cores(), lanes)) {}

  // Gives each lane of both operands its own maximum, so that a faint one keeps its digits.
  void find_each(Launch& launch, Product& product) const {
    Operand &a = product.a, &b = product.b;
    a.max = buffer_.global() + kSlots, b.max = a.max + a.lanes;
    a.max_per_lane = b.max_per_lane = true;
    launch.on_cores((a.lanes + b.lanes) * product.depth, [&](Core& core) {
      Scan scan{core};
      core.share(a.lanes + b.lanes, [&](int64_t number) {
        const Operand& operand = number < a.lanes ? a : b;
        const int64_t lane = number < a.lanes ? number : number - a.lanes;
        const auto start = operand.data + lane * operand.lane_stride;
        scan.max = 0;
        for_tiles(product.depth, kTile, [&](int64_t first, int64_t count) {
          scan.take(start + first * operand.depth_stride, count, operand.depth_stride);
        });
        scan.store(operand.max + lane);
      });
    });
  }

  // Every core finds the maximum of its share, and then one core finds the maximum of those.
  Global<float> find(Launch& launch, Slot slot, const Block& block) const {
    const auto result = buffer_.global() + slot, partial = buffer_.global() + kSlots;
    const int cores =
        std::min<int64_t>(launch.card.model.cores(), block.rows * divide_up(block.length, kTile));
    launch.on_first_cores(cores, block.rows * block.length, [&](Core& core) {
      Scan scan{core};
      core.share_tiles(block.rows, block.length, kTile, [&](Piece piece) {
        const auto row = block.start + piece.row * block.row_stride;
        scan.take(row + piece.first * block.stride, piece.count, block.stride);
      });
      scan.store(partial + core.id);
    });
    launch.on_first_cores(1, cores, [&](Core& core) {
      Scan scan{core};
      for_tiles(cores, kTile,
                [&](int64_t first, int64_t count) { scan.take(partial + first, count, 1); });
      scan.store(result);
    });
    return result;
  }

 private:
  struct Scan {
    void take(Global<float> start, int64_t count, int64_t stride) {
      core.read(tile, start, count, stride);
      for (int64_t i = 0; i < count; ++i) {
        if (std::isfinite(tile[i])) max = std::max(max, std::fabs(tile[i]));
      }
    }
    void store(Global<float> to) {
      tile[0] = max;
      core.write(to, tile, 1);
    }

    Core& core;
    Local<float> tile = core.local<float>(kTile);
    float max = 0;
  };

  Buffer<float> buffer_;
};

}  // namespace pyops::xpu
