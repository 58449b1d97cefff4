// Max-pooling, with no branch on the data.
//
// Each lane scans one window, and keeps the best value and its index. Lanes are the channels of a
// pixel, or else neighbouring outputs of a row. In that case strides of 1 and 2 need no gather:
// loads run over the ends of a row into its neighbours, and a mask stands in for the padding.
//
// Where that would leave most lanes idle or need a gather, the lanes share one window if it is
// wide, and otherwise take consecutive outputs across the ends of rows and planes.
#include <limits>

#include "cpu/ops/max_pool/numbering.hpp"
#include "cpu/ops/max_pool/taps.hpp"
#include "cpu/primitives/gather.hpp"
#include "cpu/primitives/planes.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/runtime/operators.hpp"
#include "ops/max_pool.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace {

// The most outputs in a task, and the taps after which it has fewer.
constexpr int64_t kTaskElements = 2048, kTaskTaps = 32768;
// A row of so few outputs spends more on its loops than plain loads of all its taps cost.
constexpr int64_t kShortRow = 4;
// From here on, a window's vectors make up for combining their lanes.
constexpr int64_t kWideKernel = 6, kWideWindowTaps = 24;
// Positions below this, and sums of a few of them, fit 32-bit lanes.
constexpr int64_t kNarrowPositions = 1 << 26;

int64_t taps_of(const MaxPool& request) {
  int64_t taps = 1;
  for (int a = 0; a < 3; ++a) taps *= std::min(request.window[a].kernel, request.input.size[a]);
  return taps;
}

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

  // The index that wins among all lanes, which must be negative where nothing has.
  PYOPS_INLINE int64_t winner() const {
    const auto is_nan = value != value;
    if (any(is_nan)) return reduce_max(select(is_nan, index, Index(-1)));
    const Index last = std::numeric_limits<typename Index::Lane>::max();
    return reduce_min(select(value == V(reduce_max(value)), index, last));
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
  using Real = std::conditional_t<sizeof(Lane) == 4, float, double>;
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
      : request_(request), planes_(request.input, request.output) {
    const Window& x = request.window[0];
    const int64_t taps = taps_of(request);
    awkward_ = planes_.channels == 1 && (request.output.size[0] <= kShortRow || x.stride > 2);
    wide_ = awkward_ && x.dilation == 1 && x.kernel >= kWideKernel && taps >= kWideWindowTaps;
    task_elements_ = std::clamp<int64_t>(kTaskTaps / taps, 1, kTaskElements);
  }

  void run() const {
    const Image &input = request_.input, &output = request_.output;
    const int axis = outermost_axis(input, output);
    const bool short_slabs = output.pixels() / output.size[axis] + kTaskElements < kFloatNumbers;
    awkward_ && !wide_ && short_slabs ? run_by_slabs(axis) : run_by_rows();
  }

 private:
  int team_for(int64_t tasks) const {
    return team_size(tasks, request_.input.elements() / 2 + request_.output.elements());
  }

  void run_by_rows() const {
    const Image& output = request_.output;
    const int64_t width = output.size[0], rows = planes_.count * output.size[2] * output.size[1];
    const int64_t length = divide_up(task_elements_, planes_.channels);
    const int64_t across = divide_up(width, length), height = divide_up(length, width);
    const int64_t tasks = across * divide_up(rows, height);
    parallel_for(team_for(tasks), tasks, [&](int64_t task, int) {
      pool_rows(piece(task / across, height, rows), piece(task % across, length, width));
    });
  }

  // A task is some slabs of the output along `axis`, or several whole planes.
  void run_by_slabs(int axis) const {
    const Image &input = request_.input, &output = request_.output;
    const int64_t slabs = output.size[axis], elements = std::max<int64_t>(task_elements_, kWidth);
    const int64_t length = divide_up(elements, output.pixels() / slabs);
    const int64_t near = kNarrowPositions / (std::abs(planes_.spacing(input)) + 1);
    const int64_t group = planes_.are_evenly_spaced(input) ? std::min(length / slabs, near) : 1;
    const int64_t planes = std::max<int64_t>(group, 1), bands = divide_up(slabs, length);
    const int64_t tasks = divide_up(planes_.count, planes) * bands;
    parallel_for(team_for(tasks), tasks, [&](int64_t task, int) {
      across_outputs(piece(task / bands, planes, planes_.count), axis,
                     piece(task % bands, length, slabs));
    });
  }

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
      else if (wide_)
        along_windows(row);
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

  [[gnu::noinline]] void along_windows(const Row row) const {
    const Window window = request_.window[0];
    for (int64_t x = row.columns.begin; x < row.columns.end; ++x) {
      const Range taps = taps_inside(window, x, request_.input.size[0]);
      const int64_t left = window.position(x, taps.begin);
      Best<V> best;
      row.rows.for_each([&](int64_t start) __attribute__((always_inline)) {
        const int64_t first = start + left;
        for_each_vector<kWidth>(taps.size(), [&](int64_t k, auto... tail) {
          V value = V::load(row.plane + first + k, tail...);
          ((value = select(V::first(tail), value, V(best.kLeast))), ...);
          best.consider(value, Index::iota() + Index(first + k));
        });
      });
      const int64_t winner = best.winner(), index = winner < 0 ? row.rows.first + left : winner;
      row.values[x - row.columns.begin] = row.plane[index];
      if (row.indices) row.indices[x - row.columns.begin] = index;
    }
  }

  [[gnu::noinline]] void across_outputs(Range planes, int axis, Range slabs) const {
    const Image &input = request_.input, &output = request_.output;
    const Window window[] = {request_.window[0], request_.window[1], request_.window[2]};
    int64_t size[3], first[3] = {};
    std::ranges::copy(output.size, size);
    size[axis] = slabs.size(), first[axis] = slabs.begin;
    Range taps[3];
    for (int a = 0; a < 3; ++a) {
      taps[a] = taps_inside(window[a], first[a], first[a] + size[a] - 1, input.size[a]);
    }
    const Numbering<Real> numbering(size, axis, planes.size() > 1);
    const T* source = planes_.start<T>(input, planes.begin);
    const Index spacing = planes.size() > 1 ? planes_.spacing(input) : 0;
    const int64_t count = planes.size() * size[0] * size[1] * size[2];
    const int64_t start =
        planes.begin * output.pixels() + slabs.begin * (output.pixels() / output.size[axis]);

    for (int64_t i = 0; i < count; i += kWidth) {
      const int lanes = static_cast<int>(std::min<int64_t>(kWidth, count - i));
      Index corner[3] = {0, 0, 0};
      const Index plane =
          to_index(numbering.split(Vec<Real>::iota() + Vec<Real>(i), [&](int a, Vec<Real> at) {
            corner[a] =
                to_index(at) * Index(window[a].stride) + Index(window[a].position(first[a], 0));
          }));
      // Calls visit(position, inside) for the taps of an axis. Positions outside are 0.
      const auto for_each_tap = [&](int a, auto wanted, auto visit) __attribute__((always_inline)) {
        for (int64_t k = taps[a].begin; k < taps[a].end; ++k) {
          const Index at = corner[a] + Index(k * window[a].dilation);
          const auto inside = wanted & (reinterpret<Unsigned>(at) < Vec<Unsigned>(input.size[a]));
          if (any(inside)) visit(select(inside, at, Index(0)), inside);
        }
      };
      const Index base = select(V::first(lanes), plane, Index(0)) * spacing;
      Best<V> best;
      for_each_tap(2, V::first(lanes), [&](Index z, auto deep) __attribute__((always_inline)) {
        for_each_tap(1, deep, [&](Index y, auto down) __attribute__((always_inline)) {
          const Index row = (z * Index(input.size[1]) + y) * Index(input.size[0]);
          for_each_tap(0, down, [&](Index x, auto inside) __attribute__((always_inline)) {
            alignas(kVectorBytes) typename Index::Lane offsets[kWidth];
            (base + row + x).store(offsets);
            asm("" : "+m"(offsets));  // Loading them again beats extracting them.
            const V value = load_each<V>(source, offsets);
            const auto takes = inside & (wins(value, best.value) | (best.index < Index(0)));
            best = {select(takes, value, best.value), select(takes, row + x, best.index)};
          });
        });
      });
      T* const values = output.as<T>();
      int64_t* const indices = request_.indices.template as<int64_t>();
      lanes == kWidth ? best.store(values, indices, start + i)
                      : best.store(values, indices, start + i, lanes);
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
  bool awkward_, wide_;
  int64_t task_elements_;
};

}  // namespace

void run(const Context&, const MaxPool& request) {
  const bool narrow = std::ranges::all_of(request.window, [&](const Window& window) {
    return std::max({request.input.pixels(), window.stride, window.span(), window.padding}) <
           kNarrowPositions;
  });
  with_type<float, double, Half, BFloat16, int32_t, int64_t>(request.input.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) < 8) {
      if (narrow) return Pool<T, decltype(widen(T{}))>(request).run();
    }
    Pool<T, std::conditional_t<std::is_integral_v<T>, int64_t, double>>(request).run();
  });
}

}  // namespace pyops::cpu
