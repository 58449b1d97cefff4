// The gradient of max-pooling.
//
// A task owns a band of the gradient that fits the cache. It clears the band and adds to it, in
// order, from the outputs whose windows meet it, so there are no atomics and the band goes to
// memory once. Indices are checked with no division: a vector of them is compared with each row of
// their windows.
#include <cstring>

#include "cpu/ops/max_pool/taps.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/planes.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/primitives/stream.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace {

// A band and the outputs for it fit the L1 cache.
constexpr int64_t kBandBytes = 16384;
// With overlapping windows, a band is this many times the slabs that its neighbour reads too.
constexpr int64_t kBandPerOverlap = 8;
// Outputs between a prefetch and its use, and those that are checked at a time.
constexpr int64_t kAhead = 256, kRun = 256;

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

// Where a run of outputs adds: output i goes to totals[pixels[i] * pitch + i * step], or nowhere if
// its pixel is negative.
struct Targets {
  const int64_t* pixels;
  int64_t count, pitch, step;
};

// All that depends on the type of the data.
struct Arithmetic {
  int64_t total_bytes;
  void (*add)(const void* values, Targets targets, void* totals);
  void (*round)(const void* totals, int64_t count, void* results);  // null if they are one type

  template <class T, class Total>
  Arithmetic(T, Total) : total_bytes(sizeof(Total)), round(nullptr) {
    add = [](const void* values, Targets targets, void* totals) {
      for (int64_t i = 0; i < targets.count; ++i) {
        if (targets.pixels[i] < 0) continue;
        const int64_t at = targets.pixels[i] * targets.pitch + i * targets.step;
        static_cast<Total*>(totals)[at] += widen(static_cast<const T*>(values)[i]);
      }
    };
    if constexpr (std::is_same_v<Total, double> && !std::is_same_v<T, double>) {
      round = [](const void* totals, int64_t count, void* results) {
        for (int64_t i = 0; i < count; ++i) {
          static_cast<T*>(results)[i] = narrow<T>(static_cast<const double*>(totals)[i]);
        }
      };
    } else if constexpr (kIsHalf<T>) {
      round = [](const void* totals, int64_t count, void* results) {
        for_each_vector<kLanes<float>>(count, [&](int64_t i, auto... tail) {
          Vec<float>::load(static_cast<const float*>(totals) + i, tail...)
              .store(static_cast<T*>(results) + i, tail...);
        });
      };
    }
  }
};

// The most windows that hold one pixel, which is the most terms that it can receive.
int64_t most_terms(const MaxPoolBackward& request) {
  int64_t terms = 1;
  for (int a = 0; a < 3; ++a) {
    const Window& window = request.window[a];
    terms *= std::min(
        {window.kernel, divide_up(window.span(), window.stride), request.grad_output.size[a]});
  }
  return terms;
}

template <class T>
Arithmetic arithmetic_for(const MaxPoolBackward& request) {
  using Total = decltype(widen(T{}));
  if constexpr (std::is_same_v<Total, float>) {
    if (most_terms(request) > kShortSum) return Arithmetic(T{}, double{});
  }
  return Arithmetic(T{}, Total{});
}

class Backward {
  // The pixels that a task owns, and their sums.
  struct Band {
    Range owned;
    char* totals;
  };

 public:
  Backward(const MaxPoolBackward& request, Arithmetic arithmetic)
      : request_(request),
        arithmetic_(arithmetic),
        planes_(request.grad_input, request.grad_output),
        axis_(slab_axis(request.grad_input)) {}

  [[gnu::noinline]] void run(const Context& context) {
    const Image& result = request_.grad_input;
    const Window& window = request_.window[axis_];
    const int64_t slabs = result.size[axis_], slab = result.pixels() / slabs;
    const int64_t slab_bytes = slab * planes_.channels * arithmetic_.total_bytes;
    const int64_t overlap = std::min(slabs, window.span() - window.stride);
    const int64_t wanted =
        std::max({int64_t{1}, kBandBytes / slab_bytes, kBandPerOverlap * overlap});
    const int64_t length = std::min(slabs, round_up(wanted, window.stride));
    const int64_t bands = divide_up(slabs, length), tasks = planes_.count * bands;
    const int team = team_size(tasks, request_.grad_output.elements() + result.elements() / 8);
    const int64_t room = round_up(length * slab_bytes, kCacheLine);
    const bool streamed = is_streamed(result) && room <= kStagedBytes;
    const bool staged = streamed || arithmetic_.round;
    const Workspace<char> scratch(context, staged ? team * room : 0);

    parallel_for(team, tasks, [&](int64_t task, int thread) {
      const Range own = piece(task % bands, length, slabs);
      const int64_t plane = task / bands, count = own.size() * slab * planes_.channels;
      char* const destination = address(result, plane, own.begin * slab);
      const Band band{{own.begin * slab, own.end * slab},
                      staged ? scratch.get() + thread * room : destination};
      std::memset(band.totals, 0, own.size() * slab_bytes);
      add_outputs(plane, own, band);
      if (arithmetic_.round) {
        arithmetic_.round(band.totals, count, destination);
      } else if (staged) {
        write_bytes(destination, band.totals, own.size() * slab_bytes, true);
      }
    });
    if (bad_) fail_outside_window(bad_.value());
  }

 private:
  char* address(const Image& image, int64_t plane, int64_t pixel) const {
    return image.as<char>() +
           (planes_.offset(image, plane) + pixel * planes_.pitch(image)) * size_of(image.dtype);
  }

  void add_outputs(int64_t plane, Range slabs, const Band& band) {
    const Image &grad = request_.grad_output, &indices = request_.indices;
    const Window& window = request_.window[axis_];
    Range outputs[3] = {{0, grad.size[0]}, {0, grad.size[1]}, {0, grad.size[2]}};
    const int64_t gap = slabs.begin - window.position(0, window.kernel - 1);
    outputs[axis_] = {
        gap > 0 ? divide_up(gap, window.stride) : 0,
        std::min(grad.size[axis_], divide_up(slabs.end + window.padding, window.stride))};

    const char *values = address(grad, plane, 0), *places = address(indices, plane, 0);
    const int64_t value_pitch = planes_.pitch(grad) * size_of(grad.dtype);
    const int64_t index_pitch = planes_.pitch(indices) * size_of(indices.dtype);
    const auto add =
        indices.dtype == DType::i64 ? &Backward::add_run<int64_t> : &Backward::add_run<int32_t>;
    // A run is the channels of one output, or else a row of outputs.
    const Range columns = outputs[0];
    const int64_t count = planes_.channels > 1 ? planes_.channels : columns.size();
    const int64_t step = planes_.channels > 1 ? 1 : columns.size();
    for (int64_t z = outputs[2].begin; z < outputs[2].end; ++z) {
      for (int64_t y = outputs[1].begin; y < outputs[1].end; ++y) {
        const RowWindows windows{WindowRows(request_.window, request_.grad_input.size, y, z),
                                 request_.window[0], request_.grad_input.size[0]};
        for (int64_t x = columns.begin; x < columns.end; x += step) {
          const int64_t p = (z * grad.size[1] + y) * grad.size[0] + x;
          (this->*add)(values + p * value_pitch, places + p * index_pitch, count, x, windows, band);
        }
      }
    }
  }

  template <class Index>
  void add_run(const char* values, const void* places, int64_t count, int64_t x,
               const RowWindows& windows, const Band& band) {
    constexpr int kWidth = Positions::kSize;
    const int64_t along_channels = planes_.channels > 1;
    const int64_t bytes = size_of(request_.grad_output.dtype);
    const int64_t step = along_channels ? 0 : windows.window.stride;
    const Range owned = band.owned;
    Positions left = Positions::iota() * Positions(step) + Positions(windows.window.position(x, 0));
    alignas(kVectorBytes) int64_t pixels[kRun];
    for (int64_t first = 0; first < count; first += kRun) {
      const Index* indices = static_cast<const Index*>(places) + first;
      const int64_t length = std::min(kRun, count - first);
      for (int64_t i = 0; i < length; i += kWidth, left += Positions(kWidth * step)) {
        prefetch(indices + i, kAhead), prefetch(values, (first + i + kAhead) * bytes);
        const int lanes = static_cast<int>(std::min<int64_t>(kWidth, length - i));
        const Positions index =
            lanes == kWidth ? Positions::load(indices + i) : Positions::load(indices + i, lanes);
        const auto held = windows.hold(index, left);
        const Distances pixel = distance(Positions(owned.begin), index);
        select(held & (pixel < Distances(owned.size())), reinterpret<int64_t>(pixel), Positions(-1))
            .store(pixels + i);
        if (const unsigned bad = ~held.bits() & ((1u << lanes) - 1)) report(indices + i, bad);
      }
      arithmetic_.add(values + first * bytes, {pixels, length, planes_.channels, along_channels},
                      band.totals + first * along_channels * arithmetic_.total_bytes);
    }
  }

  template <class Index>
  [[gnu::cold, gnu::noinline]] void report(const Index* indices, unsigned lanes) {
    if (!request_.check_indices) return;
    for (; lanes; lanes &= lanes - 1) bad_.report(indices[std::countr_zero(lanes)]);
  }

  const MaxPoolBackward& request_;
  Arithmetic arithmetic_;
  Planes planes_;
  int axis_;
  BadIndex bad_;
};

}  // namespace

void run(const Context& context, const MaxPoolBackward& request) {
  // Integers wrap, as unsigned ones do.
  const DType dtype = request.grad_output.dtype;
  with_type<float, double, Half, BFloat16, std::uint32_t, uint64_t>(
      is_floating(dtype) ? dtype : bits_dtype(dtype),
      [&]<class T>(T) { Backward(request, arithmetic_for<T>(request)).run(context); });
}

}  // namespace pyops::cpu
