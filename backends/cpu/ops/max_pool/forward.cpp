// Max-pooling, with no branch on the data.
//
// Each lane scans one window, and keeps the best value and its index. Lanes are the channels of a
// pixel, or else neighbouring outputs of a row. In that case strides of 1 and 2 need no gather:
// loads run over the ends of a row into its neighbours, and a mask stands in for the padding.
#include <limits>

#include "cpu/ops/max_pool/taps.hpp"
#include "cpu/primitives/planes.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace {

// Outputs in a task.
constexpr int64_t kTaskElements = 2048;
// Positions below this, and sums of a few of them, fit 32-bit lanes.
constexpr int64_t kNarrowPositions = 1 << 26;

template <class V>
struct Best {
  using Index = typename V::Index;
  using Limits = std::numeric_limits<typename V::Lane>;

  // It never wins, so it stands for the padding too.
  static constexpr auto kLeast = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();

  V value = kLeast;
  Index index = -1;

  PYOPS_INLINE void consider(V candidate, Index position) {
    const auto mask = wins(candidate, value);
    value = select(mask, candidate, value);
    index = select(mask, position, index);
  }

  template <class T>
  PYOPS_INLINE void store(T* values, int64_t* indices, int64_t at, auto... tail) const {
    value.store(values + at, tail...);
    if (!indices) return;
    // As 64-bit integers, the indices may fill two vectors.
    using Wide = Vec<int64_t>;
    typename Index::Lane lanes[V::kSize];
    index.store(lanes);
    for_each_vector<Wide::kSize>(std::min({V::kSize, tail...}),
                                 [&](int64_t i, auto... rest) __attribute__((always_inline)) {
                                   Wide::load(lanes + i).store(indices + at + i, rest...);
                                 });
  }
};

// Lane is the type of the comparisons. Its width is also that of the indices.
template <class T, class Lane>
class Pool {
  using V = Vec<Lane>;
  using Index = typename V::Index;
  using Unsigned = std::make_unsigned_t<typename Index::Lane>;
  static constexpr int kWidth = V::kSize;
  // Independent scans, which hide the latency of a comparison and a blend.
  static constexpr int kUnroll = 4;
  // Integers and huge planes are rare, and make do with the general loops.
  static constexpr bool kCommon =
      std::is_floating_point_v<Lane> && std::is_same_v<SumType<T>, Lane>;

  // A run of outputs within one row.
  struct Row {
    const T* plane;
    Range readable;  // around `plane`
    WindowRows rows;
    Range columns;
    T* values;
    int64_t* indices;  // may be null
  };

 public:
  explicit Pool(const MaxPool& request)
      : request_(request), planes_(request.input, request.output) {}

  void run() const {
    const Image& output = request_.output;
    const int64_t width = output.size[0], rows = planes_.count * output.size[2] * output.size[1];
    const int64_t length = divide_up(kTaskElements, planes_.channels);
    const int64_t across = divide_up(width, length), height = divide_up(length, width);
    const int64_t tasks = across * divide_up(rows, height);
    const int team = team_size(tasks, request_.input.elements() / 2 + output.elements());
    parallel_for(team, tasks, [&](int64_t task, int) {
      pool_rows(piece(task / across, height, rows), piece(task % across, length, width));
    });
  }

 private:
  void pool_rows(Range numbers, Range columns) const {
    const Image& input = request_.input;
    const int64_t* size = request_.output.size;
    const int64_t pixels = input.pixels(), stride = request_.window[0].stride;
    const bool gapless = (input.channels == 1 || input.channel_stride == pixels) &&
                         (input.batch == 1 || input.batch_stride == input.channels * pixels);
    int64_t y = numbers.begin % size[1], z = numbers.begin / size[1] % size[2];
    int64_t plane = numbers.begin / size[1] / size[2];
    const T* source = planes_.start<T>(input, plane);
    for (int64_t number = numbers.begin; number < numbers.end; ++number, ++y) {
      if (y == size[1]) y = 0, ++z;
      if (z == size[2]) z = 0, source = planes_.start<T>(input, ++plane);
      const int64_t at = (number * size[0] + columns.begin) * planes_.channels;
      const Row row{
          source,
          gapless ? Range{-plane * pixels, (planes_.count - plane) * pixels} : Range{0, pixels},
          WindowRows(request_.window, input.size, y, z),
          columns,
          request_.output.template as<T>() + at,
          request_.indices ? request_.indices.template as<int64_t>() + at : nullptr};
      if (planes_.channels > 1)
        across_channels(row);
      else if (stride == 1)
        across_columns<kCommon ? 1 : 0>(row);
      else if (stride == 2)
        across_columns<kCommon ? 2 : 0>(row);
      else
        across_columns<0>(row);
    }
  }

  [[gnu::noinline]] void across_channels(const Row row) const {
    const Window window = request_.window[0];
    const int64_t channels = planes_.channels, pitch = planes_.pitch(request_.input);
    const int64_t bulk = kCommon ? channels - channels % (kUnroll * kWidth) : 0;
    const int64_t ahead = next_row() * pitch;
    for (int64_t x = row.columns.begin; x < row.columns.end; ++x) {
      const Range taps = taps_inside(window, x, request_.input.size[0]);
      const int64_t left = window.position(x, taps.begin), at = (x - row.columns.begin) * channels;
      const auto scan = [&]<int kVectors>(int64_t c, auto... tail) __attribute__((always_inline)) {
        Best<V> best[kVectors];
        unroll<kVectors>([&](int i) { best[i].index = Index(row.rows.first + left); });
        row.rows.for_each([&](int64_t start) __attribute__((always_inline)) {
          int64_t pixel = start + left;
          for (int64_t k = 0; k < taps.size(); ++k, pixel += window.dilation) {
            unroll<kVectors>([&](int i) __attribute__((always_inline)) {
              const T* source = row.plane + pixel * pitch + c + i * kWidth;
              prefetch(source, ahead);
              best[i].consider(V::load(source, tail...), Index(pixel));
            });
          }
        });
        unroll<kVectors>([&](int i) __attribute__((always_inline)) {
          best[i].store(row.values, row.indices, at + c + i * kWidth, tail...);
        });
      };
      if constexpr (kCommon) {
        for (int64_t c = 0; c < bulk; c += kUnroll * kWidth) scan.template operator()<kUnroll>(c);
      }
      for_each_vector<kWidth>(channels - bulk,
                              [&](int64_t c, auto... tail) __attribute__((always_inline)) {
                                scan.template operator()<1>(bulk + c, tail...);
                              });
    }
  }

  // A kStride of 0 stands for any.
  template <int kStride>
  [[gnu::noinline]] void across_columns(const Row row) const {
    const Window window = request_.window[0];
    const int64_t width = request_.input.size[0], ahead = next_row();
    const Index steps = Index::iota() * Index(window.stride);
    for (int64_t x = row.columns.begin; x < row.columns.end; x += kWidth) {
      const int lanes = static_cast<int>(std::min<int64_t>(kWidth, row.columns.end - x));
      const Range taps = taps_inside(window, x, x + lanes - 1, width);
      Best<V> best;
      row.rows.for_each([&](int64_t start) __attribute__((always_inline)) {
        int64_t left = window.position(x, taps.begin);
        for (int k = 0; k < kStride; ++k) prefetch(row.plane, start + left + ahead + k * kWidth);
        for (int64_t k = taps.begin; k < taps.end; ++k, left += window.dilation) {
          const Index column = steps + Index(left), pixel = column + Index(start);
          const auto inside = reinterpret<Unsigned>(column) < Vec<Unsigned>(width);
          const V value = load<kStride>(row, start + left, pixel, inside);
          best.consider(select(inside, value, V(best.kLeast)), pixel);
        }
      });
      if (any((best.index < Index(0)) & V::first(lanes))) [[unlikely]] {
        best.index = select(best.index < Index(0), first_taps(row, x, lanes), best.index);
      }
      const int64_t at = x - row.columns.begin;
      lanes == kWidth ? best.store(row.values, row.indices, at)
                      : best.store(row.values, row.indices, at, lanes);
    }
  }

  // The index of each window's first element, for those where nothing wins.
  [[gnu::noinline]] Index first_taps(const Row& row, int64_t x, int lanes) const {
    const Window& window = request_.window[0];
    Index index = 0;
    for (int i = 0; i < lanes; ++i) {
      const int64_t tap = taps_inside(window, x + i, request_.input.size[0]).begin;
      index.raw[i] = row.rows.first + window.position(x + i, tap);
    }
    return index;
  }

  // Pixels from one row of windows to the next.
  int64_t next_row() const {
    return std::min(request_.window[1].stride, request_.input.size[1]) * request_.input.size[0];
  }

  // The pixels that are `inside`, the first of which would be `first`. Other lanes are arbitrary.
  template <int kStride>
  static PYOPS_INLINE V load(const Row& row, int64_t first, Index pixel, typename V::Mask inside) {
    if (kStride == 0 || first < row.readable.begin || first + kStride * kWidth > row.readable.end) {
      return V::gather(row.plane, pixel, inside);
    }
    const V low = V::load(row.plane + first);
    if constexpr (kStride == 1) return low;
    return shuffle(low, V::load(row.plane + first + kWidth), [](int i) { return 2 * i; });
  }

  const MaxPool& request_;
  Planes planes_;
};

}  // namespace

void run(const Context&, const MaxPool& request) {
  const Window& x = request.window[0];
  const bool narrow =
      std::max({request.input.pixels(), x.stride, x.span(), x.padding}) < kNarrowPositions;
  with_type<float, double, Half, BFloat16, int32_t, int64_t>(request.input.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) < 8) {
      if (narrow) return Pool<T, decltype(widen(T{}))>(request).run();
    }
    Pool<T, std::conditional_t<std::is_integral_v<T>, int64_t, double>>(request).run();
  });
}

}  // namespace pyops::cpu
