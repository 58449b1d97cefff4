// The cross product, at memory speed.
//
// Work goes by tiles that fit the L1 cache, so the backward pass reads grad_output from memory once
// for both of its products. Where components lie far apart, a vector holds one component. Where
// they alternate, data stays in its order: each lane finds the two other components of its vector
// at fixed distances before or after it, so shifted loads and blends replace any shuffle, whatever
// the length of the inner axis. An operand with other strides is packed, one tile at a time. A
// large result is streamed from a tile of its own.
#include <cstring>
#include <span>

#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/primitives/stream.hpp"
#include "cpu/runtime/operators.hpp"
#include "ops/cross.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace {

// Of one component of one array in a tile. The backward pass has five arrays of three components.
constexpr int64_t kTileBytes = 1024;
// An inner axis up to this size is too short to loop over, and counts as alternating.
constexpr int64_t kShortRowBytes = 512;
// About what the memory system delivers to a core in the time of one miss.
constexpr int64_t kPrefetchBytes = 2048;

// How elements of type T are computed on. A complex number takes two lanes.
template <class T>
struct Arithmetic {
  using Part = T;
  using V = Vec<std::conditional_t<kIsHalf<T>, float, T>>;

  static PYOPS_INLINE V multiply(V a, V b, bool /*conjugate_a*/, bool /*conjugate_b*/) {
    return a * b;
  }
};

template <class Real>
struct Arithmetic<Complex<Real>> {
  using Part = Real;
  using V = Vec<Real>;

  static PYOPS_INLINE V multiply(V a, V b, bool conjugate_a, bool conjugate_b) {
    const V conjugator = shuffle(V(1), V(-1), [](int i) { return i % 2 * V::kSize; });
    if (conjugate_a) a *= conjugator;
    if (conjugate_b) b *= conjugator;
    const V real = shuffle(a, a, [](int i) { return i & ~1; });
    const V imag = shuffle(a, a, [](int i) { return i | 1; });
    return real * b - imag * shuffle(b, b, [](int i) { return i ^ 1; }) * conjugator;
  }
};

// result = left x right, on the operands with these numbers.
struct Product {
  Vectors result;
  int left, right;
  bool conjugate_left = false, conjugate_right = false;
};

struct Products {
  int64_t outer, inner;
  std::span<const Vectors> operands;  // null if no product reads it
  std::span<const Product> products;  // with a null result if unwanted
};

template <class T>
class Kernel {
  using Part = typename Arithmetic<T>::Part;
  using V = typename Arithmetic<T>::V;
  using Index = typename V::Index;
  static constexpr int kWidth = V::kSize, kParts = sizeof(T) / sizeof(Part), kMostOperands = 3;
  static constexpr int64_t kTile = kTileBytes / sizeof(T), kShortRow = kShortRowBytes / sizeof(T);
  static constexpr int64_t kAhead = kPrefetchBytes / sizeof(Part);
  // How far the alternating method reads past a tile.
  static constexpr int64_t kMargin = 2 * kShortRow + kWidth;

  struct Tile {
    Range outer, inner;
  };

  // A tile of an operand or a result, with contiguous rows.
  struct View {
    Part* data;
    int64_t component_stride;

    View() = default;
    View(T* first, int64_t stride)
        : data(reinterpret_cast<Part*>(first)), component_stride(stride * kParts) {}
    PYOPS_INLINE Part* operator[](int component) const {
      return data + component * component_stride;
    }
  };

 public:
  explicit Kernel(const Products& call)
      : call_(call),
        alternating_(call.inner <= kShortRow),
        streamed_(3 * call.outer * call.inner * int64_t{sizeof(T)} >= kStreamedBytes) {}

  void run() const {
    const int64_t outer = call_.outer, inner = call_.inner;
    const int64_t rows = alternating_ ? kTile / inner : 1, pieces = divide_up(inner, kTile);
    const int64_t tasks = divide_up(outer, rows) * pieces;
    parallel_for(team_size(tasks, outer * inner), tasks, [&](int64_t task, int) {
      compute({piece(task / pieces, rows, outer), piece(task % pieces, kTile, inner)});
    });
  }

 private:
  void compute(const Tile& tile) const {
    T packed[kMostOperands][kMargin + 3 * kTile + kMargin];
    alignas(kCacheLine) T staged[3 * kTile];
    View views[kMostOperands];
    for (std::size_t i = 0; i < call_.operands.size(); ++i) {
      const Vectors& operand = call_.operands[i];
      if (!operand) continue;
      views[i] = readable(operand, tile) ? in_place(operand, tile)
                                         : pack(operand, tile, packed[i] + kMargin);
    }
    for (const Product& product : call_.products) {
      if (!product.result) continue;
      const View left = views[product.left], right = views[product.right];
      const int64_t count = tile.outer.size() * tile.inner.size() * kParts;
      const View result = in_place(product.result, tile);
      const View target = streamed_ ? View(staged, kTile) : result;
      if (alternating_) {
        multiply_alternating(product, left, right, target, 3 * count);
      } else {
        multiply_rows(product, left, right, target, count);
      }
      const int runs = alternating_ ? 1 : 3;
      for (int c = 0; streamed_ && c < runs; ++c) {
        write_bytes(result[c], target[c], 3 / runs * count * sizeof(Part), true);
      }
    }
  }

  bool readable(const Vectors& operand, const Tile& tile) const {
    if (!alternating_) return operand.inner_stride == 1;
    const int64_t after = (call_.outer - tile.outer.end) * 3 * call_.inner;
    return operand.dense(call_.inner) && tile.outer.begin > 0 && after >= 2 * call_.inner + kWidth;
  }

  static T* start(const Vectors& vectors, const Tile& tile) {
    return vectors.as<T>() + tile.outer.begin * vectors.outer_stride +
           tile.inner.begin * vectors.inner_stride;
  }
  static View in_place(const Vectors& vectors, const Tile& tile) {
    return {start(vectors, tile), vectors.component_stride};
  }

  View pack(const Vectors operand, const Tile& tile, T* packed) const {
    const T* source = start(operand, tile);
    const int64_t rows = tile.outer.size(), length = tile.inner.size();
    if (alternating_ && operand.dense(length)) {
      std::memcpy(packed, source, rows * 3 * length * sizeof(T));
      return {packed, length};
    }
    const auto copy = [&](int64_t row, int64_t i) __attribute__((always_inline)) {
      const T* vector = source + row * operand.outer_stride + i * operand.inner_stride;
      unroll<3>([&](int c) {
        packed[(3 * row + c) * length + i] = vector[c * operand.component_stride];
      });
    };
    if (length == 1) {
      for (int64_t row = 0; row < rows; ++row) copy(row, 0);
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < length; ++i) copy(row, i);
      }
    }
    return {packed, length};
  }

  // One component of a x b, from the next component of each and the one after that.
  static PYOPS_INLINE V component(const Product& product, V a1, V a2, V b1, V b2) {
    const bool left = product.conjugate_left, right = product.conjugate_right;
    return Arithmetic<T>::multiply(a1, b2, left, right) -
           Arithmetic<T>::multiply(a2, b1, left, right);
  }

  static void multiply_rows(const Product product, View left, View right, View result,
                            int64_t count) {
    for_each_vector<kWidth>(count, [&](int64_t i, auto... tail) __attribute__((always_inline)) {
      V a[3], b[3];
      unroll<3>([&](int c) {
        prefetch(left[c] + i, kAhead), prefetch(right[c] + i, kAhead);
        a[c] = V::load(left[c] + i, tail...), b[c] = V::load(right[c] + i, tail...);
      });
      unroll<3>([&](int c) {
        const int c1 = (c + 1) % 3, c2 = (c + 2) % 3;
        component(product, a[c1], a[c2], b[c1], b[c2]).store(result[c] + i, tail...);
      });
    });
  }

  void multiply_alternating(const Product product, View left, View right, View result,
                            int64_t count) const {
    const int row = static_cast<int>(call_.inner) * kParts;
    const Index period(3 * row), advance(kWidth % (3 * row));
    const auto wrap = [&](Index place) { return select(place < period, place, place - period); };
    Index place = Index::iota();  // of each lane, within its three rows
    for (int i = 3 * row; i < kWidth; i += 3 * row) place = wrap(place);

    for_each_vector<kWidth>(count, [&](int64_t i, auto... tail) __attribute__((always_inline)) {
      const auto is_x = place < Index(row), is_not_z = place < Index(2 * row);
      const auto next = [&](const Part* at) __attribute__((always_inline)) {
        return select(is_not_z, V::load(at + row), V::load(at - 2 * row));
      };
      const auto previous = [&](const Part* at) __attribute__((always_inline)) {
        return select(is_x, V::load(at + 2 * row), V::load(at - row));
      };
      const Part *a = left.data + i, *b = right.data + i;
      prefetch(a, kAhead), prefetch(b, kAhead);
      component(product, next(a), previous(a), next(b), previous(b))
          .store(result.data + i, tail...);
      place = wrap(place + advance);
    });
  }

  const Products& call_;
  bool alternating_, streamed_;
};

// Integers wrap, as unsigned ones do.
void multiply(DType dtype, const Products& call) {
  const bool integer = !is_floating(dtype) && !is_complex(dtype);
  with_type<float, double, Half, BFloat16, Complex<float>, Complex<double>, std::uint32_t,
            uint64_t>(integer ? bits_dtype(dtype) : dtype,
                      [&]<class T>(T) { Kernel<T>(call).run(); });
}

}  // namespace

void run(const Context&, const Cross& request) {
  const Vectors operands[] = {request.x, request.y};
  const Product products[] = {{request.output, 0, 1}};
  multiply(request.output.dtype, {request.outer, request.inner, operands, products});
}

void run(const Context&, const CrossBackward& request) {
  const Vectors operands[] = {request.grad_output, request.grad_y ? request.x : Vectors{},
                              request.grad_x ? request.y : Vectors{}};
  const Product products[] = {{request.grad_x, 2, 0, true, false},
                              {request.grad_y, 0, 1, false, true}};
  multiply(request.grad_output.dtype, {request.outer, request.inner, operands, products});
}

}  // namespace pyops::cpu
