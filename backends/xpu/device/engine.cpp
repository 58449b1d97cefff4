// The engine works through tiles of the result, and fetches slices of both operands by DMA. On the
// host the integers are held in doubles, which multiply and add a slice of int16 or int8 exactly.
#include "xpu/device/engine.hpp"

#include <cmath>

#include "xpu/device/total.hpp"

namespace pyops::xpu {
namespace {

// Two float32 slices of kTile x kDepth fill a cluster's 256 KB of shared memory.
constexpr int kTile = 128, kDepth = 256;
// The host keeps kBlock x kBlock sums in registers.
constexpr int kBlock = 4;
constexpr double kSmallestMax = 1e-30;

struct Slice {
  double value[kTile / kBlock][kDepth][kBlock];
  bool non_finite[kTile];
  double max[kTile];
};

struct State {
  Slice a, b;
  double real_sum[kTile][kTile];
  int64_t integer_sum[kTile][kTile];
  float line[kDepth], rests[kTile];
};

// Adding 1.5 * 2^52 leaves no bits for a fraction.
double round_half_even(double value) { return value + 0x1.8p52 - 0x1.8p52; }

class Tile {
 public:
  Tile(const Product& product, const Precision& precision, State& state, int64_t i, int64_t j)
      : product_(product),
        precision_(precision),
        state_(state),
        line_(state.line, kDepth),
        rests_(state.rests, kTile),
        i_(i),
        j_(j),
        rows_(std::min<int64_t>(kTile, product.a.lanes - i)),
        columns_(std::min<int64_t>(kTile, product.b.lanes - j)) {}

  Counters run() {
    begin(product_.a, i_, rows_, state_.a);
    begin(product_.b, j_, columns_, state_.b);
    for (int i = 0; i < round_up(rows_, kBlock); ++i) {
      std::fill_n(state_.real_sum[i], round_up(columns_, kBlock), 0);
      std::fill_n(state_.integer_sum[i], round_up(columns_, kBlock), 0);
    }
    for_tiles(product_.depth, kDepth, [&](int64_t first, int depth) {
      fetch(product_.a, i_, rows_, first, depth, state_.a);
      fetch(product_.b, j_, columns_, first, depth, state_.b);
      for (int i = 0; i < rows_; i += kBlock) {
        for (int j = 0; j < columns_; j += kBlock) add_block(i, j, depth);
      }
      dma_.counters.matrix_ops += int64_t{2} * rows_ * columns_ * depth;
    });
    for (int i = 0; i < rows_; ++i) store_row(i);
    return dma_.counters;
  }

 private:
  void begin(const Operand& operand, int64_t lane, int lanes, Slice& slice) {
    const int count = operand.max_per_lane ? lanes : 1;
    dma_.read(line_, operand.max + lane * operand.max_per_lane, count);
    for (int l = 0; l < kTile; ++l) {
      slice.max[l] = std::max<double>(line_[std::min(l, count - 1)], kSmallestMax);
    }
    std::ranges::fill(slice.non_finite, false);
  }

  void fetch(const Operand& operand, int64_t lane, int lanes, int64_t first, int depth,
             Slice& slice) {
    for (int l = 0; l < round_up(lanes, kBlock); ++l) {
      const auto start =
          operand.data + (lane + l) * operand.lane_stride + first * operand.depth_stride;
      l < lanes ? dma_.read(line_, start, depth, operand.depth_stride) : line_.fill(depth, 0);
      for (int k = 0; k < depth; ++k) {
        const double value = state_.line[k];
        const bool finite = std::isfinite(value);
        slice.non_finite[l] |= !finite;
        slice.value[l / kBlock][k][l % kBlock] =
            finite ? round_half_even(value * precision_.levels / slice.max[l]) : 0;
      }
    }
  }

  void add_block(int i, int j, int depth) {
    const auto& a = state_.a.value[i / kBlock];
    const auto& b = state_.b.value[j / kBlock];
    double sum[kBlock][kBlock] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 4
      for (int r = 0; r < kBlock; ++r) {
#pragma GCC unroll 4
        for (int c = 0; c < kBlock; ++c) sum[r][c] += a[k][r] * b[k][c];
      }
    }
    for (int r = 0; r < kBlock; ++r) {
      for (int c = 0; c < kBlock; ++c) {
        if (precision_.sums_in_float64) {
          state_.real_sum[i + r][j + c] += sum[r][c];
        } else {
          state_.integer_sum[i + r][j + c] += static_cast<int64_t>(sum[r][c]);
        }
      }
    }
  }

  void store_row(int i) {
    const double levels = precision_.levels * precision_.levels;
    const int64_t first = (i_ + i) * product_.a_stride + j_ * product_.b_stride;
    const auto row = product_.result + first, rests = product_.rests + first;
    float bias = 0;
    if (product_.bias) dma_.read(line_, product_.bias + i_ + i, 1), bias = line_[0];
    product_.accumulate ? dma_.read(line_, row, columns_, product_.b_stride)
                        : line_.fill(columns_, 0);
    if (rests) dma_.read(rests_, rests, columns_, product_.b_stride);
    for (int j = 0; j < columns_; ++j) {
      const double scale = state_.a.max[i] * state_.b.max[j] / levels;
      const double sum = state_.real_sum[i][j] + static_cast<double>(state_.integer_sum[i][j]);
      const bool defined = !state_.a.non_finite[i] && !state_.b.non_finite[j];
      const float term = defined ? static_cast<float>(sum * scale) + bias : NAN;
      rests ? add_compensated(line_[j], rests_[j], term) : void(line_[j] += term);
    }
    if (rests) dma_.write(rests, rests_, columns_, product_.b_stride);
    dma_.write(row, line_, columns_, product_.b_stride);
  }

  const Product& product_;
  const Precision& precision_;
  State& state_;
  Dma dma_;
  Local<float> line_, rests_;
  int64_t i_, j_;
  int rows_, columns_;
};

}  // namespace

void multiply(Launch& launch, const Product& product) {
  const int64_t across = divide_up(product.b.lanes, kTile);
  const int64_t tiles = divide_up(product.a.lanes, kTile) * across;
  const int64_t work = (product.a.lanes + product.b.lanes) * product.depth;
  launch.on_units(tiles, work, sizeof(State), [&](int64_t tile, std::span<std::byte> memory) {
    State& state = *new (memory.data()) State;
    return Tile(product, launch.card.precision, state, tile / across * kTile, tile % across * kTile)
        .run();
  });
}

}  // namespace pyops::xpu
