// The gradients of the locations and the weights.
//
// All three numbers of a point follow from the products of its row's upstream gradient with its
// four taps. Those are taken with the lanes along the channels, and the sums across lanes are done
// for a whole vector of rows in one transposition, which leaves a lane for each row again.
#include "cpu/ops/deform_attention/gradients.hpp"
#include "cpu/ops/deform_attention/locate.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/gather.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::attention {
namespace {

constexpr int kTaps = AttentionPoint<float>::kTaps;

// The channels of a task's rows.
template <class Real>
struct Operands {
  using V = Vec<Real>;

  const void* heads[V::kSize];  // as head_of gives them
  const void* upstream;         // of the first row
  int rows;
  int64_t channels, pixel_stride;
};

template <class T, class Real>
void multiply(const Operands<Real>& with, const typename Vec<Real>::Index (&pixels)[kTaps],
              Vec<Real> (&products)[kTaps]) {
  using V = Vec<Real>;
  constexpr int64_t kRun = kShortSum * V::kSize;
  for (V& product : products) product = V(0);
  for (int64_t first = 0; first < with.channels; first += kRun) {
    V lanes[kTaps][V::kSize];
    for (int row = 0; row < V::kSize; ++row) {
      V sums[kTaps] = {};
      if (row < with.rows) {
        const T* const upstream =
            static_cast<const T*>(with.upstream) + row * with.channels + first;
        const T* const head = static_cast<const T*>(with.heads[row]) + first;
        for_each_vector<V::kSize>(
            std::min(kRun, with.channels - first), [&](int64_t c, auto... tail) {
              const V factor = V::load(upstream + c, tail...);
              unroll<kTaps>([&](int tap) __attribute__((always_inline)) {
                const T* const pixel = head + pixels[tap][row] * with.pixel_stride;
                sums[tap] = fma(factor, V::load(pixel + c, tail...), sums[tap]);
              });
            });
      }
      unroll<kTaps>([&](int tap) { lanes[tap][row] = sums[tap]; });
    }
    for (int tap = 0; tap < kTaps; ++tap) products[tap] += reduce_sums(lanes[tap]);
  }
}

// The same for heads of one channel, with a row in each lane from the start.
template <class T, class Real>
void multiply_lone_channel(const Operands<Real>& with,
                           const typename Vec<Real>::Index (&pixels)[kTaps],
                           Vec<Real> (&products)[kTaps]) {
  using V = Vec<Real>;
  const V upstream = V::load(static_cast<const T*>(with.upstream), with.rows);
  const T* const first = static_cast<const T*>(with.heads[0]);
  for (int tap = 0; tap < kTaps; ++tap) {
    int64_t offsets[V::kSize] = {};
    for (int row = 0; row < with.rows; ++row) {
      offsets[row] =
          static_cast<const T*>(with.heads[row]) - first + pixels[tap][row] * with.pixel_stride;
    }
    products[tap] = upstream * load_each<V>(first, offsets);
  }
}

// The reverse of gather_column.
template <class Real>
[[gnu::noinline]] void scatter_column(const Array& array, int64_t columns, int64_t column,
                                      const Rows& rows, Vec<Real> values) {
  const auto to = [&]<class T>(T* data) {
    T elements[kLanes<Real>];
    values.store(elements);
    for (int lane = 0; lane < rows.count; ++lane) {
      std::memcpy(data + rows[lane] * columns + column, elements + lane, sizeof(T));
    }
  };
  if constexpr (std::is_same_v<Real, float>) {
    if (array.dtype == DType::f16) return to(array.as<Half>());
    if (array.dtype == DType::bf16) return to(array.as<BFloat16>());
  }
  to(array.as<Real>());
}

template <class Real, class Multiply>
[[gnu::noinline]] void pull_back_rows(const DeformAttentionBackward& request, const Rows& rows,
                                      const Operands<Real>& operands, Multiply* multiply) {
  using V = Vec<Real>;
  using Index = typename V::Index;
  const int64_t points = request.points;
  const AttentionLevel* level = request.levels;
  for (int64_t k = 0; k < points; ++k) {
    while (k >= level->first_point + level->points) ++level;
    const auto point = locate<Real>(request, *level, k, rows);
    Index pixels[kTaps];  // A tap outside reads the level's first pixel, and pull_back ignores it.
    unroll<kTaps>([&](int tap) {
      pixels[tap] =
          select(point.inside(tap), point.pixel(tap), Index(0)) + Index(level->first_pixel);
    });
    V products[kTaps];
    multiply(operands, pixels, products);
    const auto grads =
        point.pull_back(products, gather_column<Real>(request.weights, points, k, rows));
    if (request.grad_weights) scatter_column(request.grad_weights, points, k, rows, grads.weight);
    if (request.grad_locations) {
      scatter_column(request.grad_locations, 2 * points, 2 * k, rows, grads.x);
      scatter_column(request.grad_locations, 2 * points, 2 * k + 1, rows, grads.y);
    }
  }
}

}  // namespace

void point_gradients(const DeformAttentionBackward& request) {
  with_floating_type(request.value.dtype, [&]<class T>(T) {
    using Real = SumType<T>;
    constexpr int kRows = kLanes<Real>;
    const int64_t tasks = divide_up(request.rows(), kRows), channels = request.channels;
    const int team = team_size(tasks, request.rows() * request.points * (channels + kRows));
    parallel_for(team, tasks, [&](int64_t task, int) {
      const Rows rows{task * kRows, 1, int(piece(task, kRows, request.rows()).size())};
      Operands<Real> operands{{},
                              request.grad_output.as<T>() + rows.first * channels,
                              rows.count,
                              channels,
                              request.pixel_stride};
      for (int row = 0; row < rows.count; ++row) {
        operands.heads[row] = head_of<T>(request, rows[row]);
      }
      pull_back_rows(request, rows, operands,
                     channels == 1 ? multiply_lone_channel<T, Real> : multiply<T, Real>);
    });
  });
}

}  // namespace pyops::cpu::attention
