// The gradient of max-pooling.
//
// A task owns a band of the gradient that fits the cache. It clears the band and adds to it, in
// order, from the outputs whose windows meet it, so there are no atomics and the band goes to
// memory once. Indices are checked with no division: a vector of them is compared with each row of
// their windows.
#include <cstring>

#include "cpu/max_pool/taps.hpp"
#include "cpu/operators.hpp"
#include "cpu/planes.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/simd.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace {

// A band and the outputs for it fit the L1 cache.
constexpr int64_t kBandBytes = 16384;
// With overlapping windows, a band is this many times the slabs that its neighbour reads too.
constexpr int64_t kBandPerOverlap = 8;
// Outputs between a prefetch and its use.
constexpr int64_t kAhead = 256;

using Positions = Vec<int64_t>;
using Distances = Vec<uint64_t>;

// A position before `from` wraps around, so that one comparison tests both ends of a range.
PYOPS_INLINE Distances distance(Positions from, Positions to) {
  return reinterpret<uint64_t>(to) - reinterpret<uint64_t>(from);
}

// The windows of one row of outputs.
struct RowWindows {
  WindowRows rows;
  Window window;
  int64_t width;  // of the image

  // Whether each index names a tap of the window whose leftmost column, inside or not, is `left`.
  PYOPS_INLINE Positions::Mask hold(Positions index, Positions left) const {
    const Positions low = max(left, Positions(0));
    const Positions high = min(left + Positions(window.span()), Positions(width));
    const Distances length = reinterpret<uint64_t>(high - low);
    auto held = Positions::first(0);
    rows.for_each([&](int64_t start) __attribute__((always_inline)) {
      auto in_row = distance(low, index) - Distances(start) < length;
      if (window.dilation > 1) in_row = in_row & on_a_tap(index, left + Positions(start));
      held = held | in_row;
    });
    return held;
  }

 private:
  Positions::Mask on_a_tap(Positions index, Positions first) const {
    auto found = Positions::first(0);
    for (int64_t k = 0; k < window.kernel; ++k) {
      found = found | (index == first + Positions(k * window.dilation));
    }
    return found;
  }
};

template <class T, class Index>
class Backward {
  using Total = decltype(widen(T{}));
  static constexpr int kWidth = Positions::kSize;

  // The pixels that a task owns, and their sums.
  struct Band {
    Range owned;
    Total* totals;
  };

 public:
  explicit Backward(const MaxPoolBackward& request)
      : request_(request),
        planes_(request.grad_input, request.grad_output),
        axis_(slab_axis(request.grad_input)) {}

  void run(const Context& context) {
    const Image& result = request_.grad_input;
    const Window& window = request_.window[axis_];
    const int64_t slabs = result.size[axis_], slab = result.pixels() / slabs;
    const int64_t fitting = kBandBytes / int64_t{sizeof(Total)} / planes_.channels / slab;
    const int64_t overlap = std::min(slabs, window.span() - window.stride);
    const int64_t wanted = std::max({int64_t{1}, fitting, kBandPerOverlap * overlap});
    const int64_t length = std::min(slabs, round_up(wanted, window.stride));
    const int64_t bands = divide_up(slabs, length), tasks = planes_.count * bands;
    const int team = team_size(tasks, request_.grad_output.elements() + result.elements() / 8);
    const int64_t room = round_up(length * slab * planes_.channels, kCacheLine);
    const Workspace<Total> scratch(context, kIsHalf<T> ? team * room : 0);

    parallel_for(team, tasks, [&](int64_t task, int thread) {
      const Range own = piece(task % bands, length, slabs);
      const int64_t plane = task / bands, count = own.size() * slab * planes_.channels;
      T* const destination = planes_.start<T>(result, plane) + own.begin * slab * planes_.channels;
      Band band{{own.begin * slab, own.end * slab}};
      if constexpr (kIsHalf<T>)
        band.totals = scratch.get() + thread * room;
      else
        band.totals = destination;
      std::memset(band.totals, 0, count * sizeof(Total));
      add_outputs(plane, own, band);
      if constexpr (kIsHalf<T>) {
        for_each_vector<kLanes<float>>(count, [&](int64_t i, auto... tail) {
          Vec<float>::load(band.totals + i, tail...).store(destination + i, tail...);
        });
      }
    });
    if (bad_) fail_outside_window(bad_.value());
  }

 private:
  void add_outputs(int64_t plane, Range slabs, const Band& band) {
    const Image &grad = request_.grad_output, &indices = request_.indices;
    const Window& window = request_.window[axis_];
    Range outputs[3] = {{0, grad.size[0]}, {0, grad.size[1]}, {0, grad.size[2]}};
    const int64_t gap = slabs.begin - window.position(0, window.kernel - 1);
    outputs[axis_] = {
        gap > 0 ? divide_up(gap, window.stride) : 0,
        std::min(grad.size[axis_], divide_up(slabs.end + window.padding, window.stride))};

    const T* const values = planes_.start<T>(grad, plane);
    const Index* const places = planes_.start<Index>(indices, plane);
    const int64_t value_pitch = planes_.pitch(grad), index_pitch = planes_.pitch(indices);
    const Range columns = outputs[0];
    for (int64_t z = outputs[2].begin; z < outputs[2].end; ++z) {
      for (int64_t y = outputs[1].begin; y < outputs[1].end; ++y) {
        const RowWindows windows{WindowRows(request_.window, request_.grad_input.size, y, z),
                                 request_.window[0], request_.grad_input.size[0]};
        const int64_t row = (z * grad.size[1] + y) * grad.size[0];
        if (planes_.channels == 1) {
          const int64_t p = row + columns.begin;
          add_run<false>(values + p, places + p, columns.size(), columns.begin, windows, band);
          continue;
        }
        for (int64_t x = columns.begin; x < columns.end; ++x) {
          add_run<true>(values + (row + x) * value_pitch, places + (row + x) * index_pitch,
                        planes_.channels, x, windows, band);
        }
      }
    }
  }

  // Adds the channels of output `x`, or else the outputs from `x` on.
  template <bool kChannels>
  PYOPS_INLINE void add_run(const T* values, const Index* indices, int64_t count, int64_t x,
                            const RowWindows& windows, const Band band) {
    const int64_t step = kChannels ? 0 : windows.window.stride;
    Positions left = Positions::iota() * Positions(step) + Positions(windows.window.position(x, 0));
    for_each_vector<kWidth>(count, [&](int64_t i, auto... tail) __attribute__((always_inline)) {
      prefetch(indices + i, kAhead), prefetch(values + i, kAhead);
      const int lanes = std::min({kWidth, tail...});
      const Positions index = Positions::load(indices + i, tail...);
      const auto held = windows.hold(index, left);
      const auto owned =
          distance(Positions(band.owned.begin), index) < Distances(band.owned.size());
      left += Positions(kWidth * step);
      const auto add = [&](int64_t e) __attribute__((always_inline)) {
        const int64_t pixel = indices[e] - band.owned.begin;
        band.totals[kChannels ? pixel * count + e : pixel] += widen(values[e]);
      };
      const unsigned present = (1u << lanes) - 1;
      unsigned wanted = (held & owned).bits() & present;
      if (wanted == present) {
        for (int lane = 0; lane < lanes; ++lane) add(i + lane);
        return;
      }
      for (; wanted; wanted &= wanted - 1) add(i + std::countr_zero(wanted));
      if (const unsigned bad = ~held.bits() & present) report(indices + i, bad);
    });
  }

  [[gnu::cold, gnu::noinline]] void report(const Index* indices, unsigned lanes) {
    if (!request_.check_indices) return;
    for (; lanes; lanes &= lanes - 1) bad_.report(indices[std::countr_zero(lanes)]);
  }

  const MaxPoolBackward& request_;
  Planes planes_;
  int axis_;
  BadIndex bad_;
};

}  // namespace

void run(const Context& context, const MaxPoolBackward& request) {
  // Integers wrap, as unsigned ones do.
  const DType dtype = request.grad_output.dtype;
  with_type<float, double, Half, BFloat16, std::uint32_t, uint64_t>(
      is_floating(dtype) ? dtype : bits_dtype(dtype), [&]<class T>(T) {
        with_type<int32_t, int64_t>(request.indices.dtype, [&]<class Index>(Index) {
          Backward<T, Index>(request).run(context);
        });
      });
}

}  // namespace pyops::cpu
