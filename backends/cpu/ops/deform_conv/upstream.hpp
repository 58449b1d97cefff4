// The output's gradient at one tile, which is the left operand of both backward products.
#pragma once

#include "cpu/ops/deform_conv/sampler.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/gemm.hpp"

namespace pyops::cpu::deform {

template <class T>
class Upstream {
 public:
  // The points that a tile's buffers have room for.
  static int64_t capacity(const DeformLayer& layer) {
    return std::min<int64_t>(kTilePoints, round_up(layer.points(), kLanes<T>));
  }
  static int64_t scratch_size(const DeformLayer& layer, const Blocking& blocking) {
    const int64_t spread = blocking.group_filters * blocking.largest_pitch / layer.taps();
    return capacity(layer) * (blocking.most_filters + (blocking.lanewise ? spread : 0));
  }

  Upstream(const DeformConvBackward& layer, const Blocking& blocking, const Slab& slab,
           const Tile& tile, T* scratch)
      : blocking_(blocking),
        slab_(slab),
        points_(tile.points.size()),
        values_{scratch, 1, capacity(layer)},
        next_(next_tile(layer.grad_output, slab.filters, tile)) {
    read_region(layer.grad_output, {tile.image, slab.filters, tile.points}, values_);
    for (int64_t c = 0; blocking.lanewise && c < slab.width; c += kLanes<T>) spread(c);
  }

  void find_grad_columns(const T* weights, T* grad_columns) {
    multiply_by(false, {.b = {weights, slab_.pitch},
                        .c = {grad_columns, slab_.pitch},
                        .rows = points_,
                        .depth = blocking_.group_filters});
  }

  void add_grad_weights(const T* columns, T* grad_weights) {
    multiply_by(true, {.b = {columns, slab_.pitch},
                       .c = {grad_weights, slab_.pitch},
                       .rows = blocking_.group_filters,
                       .depth = points_,
                       .add = true});
  }

 private:
  static Lookahead next_tile(const Image& image, Range filters, const Tile& tile) {
    const int64_t first = tile.points.end, bytes = size_of(image.dtype);
    const int64_t points = std::min(tile.points.size(), image.pixels() - first);
    if (points == 0) return {};
    const int64_t offset = tile.image * image.batch_stride + first * image.stride[0] +
                           filters.begin * image.channel_stride;
    const char* start = image.as<char>() + bytes * offset;
    return image.channels_last()
               ? Lookahead{start, points, bytes * filters.size(), bytes * image.stride[0]}
               : Lookahead{start, filters.size(), bytes * points, bytes * image.channel_stride};
  }

  // For the vector at `column` of a lanewise slab: a row for each point, and a column for each
  // filter of a group. Each lane has those of its own group.
  Matrix<T> spread_at(int64_t column) const {
    const int64_t filters = blocking_.group_filters;
    return {values_.at(0, slab_.filters.size() + column * filters), filters * kLanes<T>, kLanes<T>};
  }

  void spread(int64_t column) const {
    const LaneFilters<T> lanes(blocking_, slab_, column, slab_.filters.begin);
    const Matrix<T> vectors = spread_at(column);
    for (int64_t p = 0; p < points_; p += kLanes<T>) {
      for (int64_t f = 0; f < blocking_.group_filters; ++f) {
        Vec<T> block[kLanes<T>];
        unroll<kLanes<T>>(
            [&](int i) { block[i] = Vec<T>::load(values_.at(p, lanes.filter[i] + f)); });
        transpose(block);
        unroll<kLanes<T>>([&](int i) { block[i].store(vectors.at(p + i, f)); });
      }
    }
  }

  // A sum over thousands of filters keeps its digits if it is made a part of the depth at a time.
  static void in_short_sums(void (*compute)(const Product<T>&), Product<T> product) {
    for (int64_t left = product.depth; left > 0; left -= kShortSum) {
      product.depth = std::min(left, kShortSum);
      compute(product);
      product.a = product.a.from(0, product.depth), product.b = product.b.from(product.depth, 0);
      product.add = true;
    }
  }

  // The rows of the product's `b` and `c` are laid out as rows of columns.
  void multiply_by(bool transposed, Product<T> product) {
    const auto oriented = [&](Matrix<T> a) { return transposed ? a.transposed() : a; };
    const int64_t step = blocking_.lanewise ? slab_.segments[0].tap_stride : kLanes<T>;
    product.b.column_stride = product.c.column_stride = step;
    product.vectors = divide_up(slab_.depth, step);
    product.lookahead = &next_;
    if (!blocking_.lanewise) {
      product.a = oriented(values_);
      return in_short_sums(multiply<T>, product);
    }
    for (int64_t c = 0; c < slab_.width; c += kLanes<T>) {
      product.a = oriented(spread_at(c));
      in_short_sums(multiply_lanewise<T>, product);
      product.b.data += kLanes<T>, product.c.data += kLanes<T>;
    }
  }

  const Blocking& blocking_;
  const Slab& slab_;
  const int64_t points_;
  const Matrix<T> values_;  // a row for each point, and a column for each of the slab's filters
  Lookahead next_;
};

}  // namespace pyops::cpu::deform
