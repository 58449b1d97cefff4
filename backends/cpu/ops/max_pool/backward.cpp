// The gradient of max-pooling.
//
// A task owns a part of the gradient that fits the cache: a band of a plane, or several small
// planes. It clears that and adds to it, in order, from the outputs whose windows meet it, so there
// are no atomics and the part goes to memory once. Those outputs are consecutive, so their indices
// are checked in whole vectors, however short the rows are.
#include <cstring>

#include "cpu/ops/max_pool/numbering.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/planes.hpp"
#include "cpu/primitives/prefetch.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/primitives/stream.hpp"
#include "cpu/runtime/operators.hpp"
#include "ops/max_pool.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace {

// A band and the outputs for it fit the L1 cache.
constexpr int64_t kBandBytes = 16384;
// With overlapping windows, a band is this many times the slabs that its neighbour reads too.
constexpr int64_t kBandPerOverlap = 8;
// A longer stride is cut, and its window is then read by several bands.
constexpr int64_t kLongestWholeStride = 64;
// Outputs between a prefetch and its use, and those that are checked at a time.
constexpr int64_t kAhead = 256, kRun = 128;

// Output i of a run adds to totals[places[i]], or nowhere if that is negative.
struct Targets {
  const int64_t* places;
  int64_t count;
};

// All that depends on the type of the data.
struct Arithmetic {
  int64_t total_bytes;
  void (*add)(const void* values, Targets targets, void* totals);
  void (*round)(const void* totals, int64_t count, void* results);  // null if they are one type

  template <class T, class Total>
  Arithmetic(T, Total) : total_bytes(sizeof(Total)), round(nullptr) {
    add = [](const void* values, Targets targets, void* totals) {
      using Term = decltype(widen(T{}));
      const Term* terms = static_cast<const Term*>(values);
      alignas(kVectorBytes) Term widened[kRun];
      if constexpr (kIsHalf<T>) {
        for_each_vector<kLanes<float>>(targets.count, [&](int64_t i, auto... tail) {
          Vec<float>::load(static_cast<const T*>(values) + i, tail...).store(widened + i);
        });
        terms = widened;
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < targets.count; ++i) {
        if (targets.places[i] >= 0) static_cast<Total*>(totals)[targets.places[i]] += terms[i];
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

// A task's part of the gradient. A slab is the pixels with one position on the outermost axis.
struct Part {
  Range planes, slabs;
  Range outputs;  // the slabs of those whose windows meet it
  Range reach;    // the slabs that these windows span
};

// How the gradient is cut into parts.
struct Split {
  const MaxPoolBackward& request;
  Planes planes;
  int axis;
  int64_t slabs, slab, output_slab;  // the last two in pixels
  int64_t length, group;             // a part's slabs and planes

  Split(const MaxPoolBackward& request, int64_t total_bytes)
      : request(request),
        planes(request.grad_input, request.grad_output),
        axis(outermost_axis(request.grad_input, request.grad_output)),
        slabs(request.grad_input.size[axis]),
        slab(request.grad_input.pixels() / slabs),
        output_slab(request.grad_output.pixels() / request.grad_output.size[axis]) {
    const Window& window = request.window[axis];
    const int64_t fitting = kBandBytes / (slab * planes.channels * total_bytes);
    const int64_t overlap = std::min(slabs, window.span() - window.stride);
    const int64_t wanted = std::max({int64_t{1}, fitting, kBandPerOverlap * overlap});
    length = std::min(slabs, round_up(wanted, std::min(window.stride, kLongestWholeStride)));
    const bool joined =
        planes.are_gapless(request.grad_output) && planes.are_gapless(request.indices);
    group = joined ? std::clamp<int64_t>(fitting / slabs, 1, planes.count) : 1;
  }

  int64_t count() const { return divide_up(planes.count, group) * divide_up(slabs, length); }
  int64_t most_elements() const { return group * length * slab * planes.channels; }

  Part operator[](int64_t number) const {
    const Window& window = request.window[axis];
    const int64_t bands = divide_up(slabs, length);
    const Range own = piece(number % bands, length, slabs);
    const int64_t gap = own.begin - window.position(0, window.kernel - 1);
    const Range outputs{gap > 0 ? divide_up(gap, window.stride) : 0,
                        std::min(request.grad_output.size[axis],
                                 divide_up(own.end + window.padding, window.stride))};
    return {piece(number / bands, group, planes.count),
            own,
            outputs,
            {std::max<int64_t>(window.position(outputs.begin, 0), 0),
             std::min(window.position(outputs.end - 1, window.kernel - 1) + 1, slabs)}};
  }

  // Whether float lanes can number all that any part counts.
  bool has_small_numbers() const {
    for (const Window& window : request.window) {
      if (std::max({window.span(), window.stride, window.padding}) >= kFloatNumbers) return false;
    }
    const Window& window = request.window[axis];
    const int64_t reach = std::min(slabs, length + 2 * window.span());
    const int64_t outputs =
        std::min(request.grad_output.size[axis], (length + window.span()) / window.stride + 1);
    return std::max({most_elements(), reach * slab,
                     group * outputs * output_slab * planes.channels}) < kFloatNumbers;
  }
};

// Finds where the outputs of one part add. Positions count from the part's first output, and from
// the first pixel of its reach.
template <class Real>
class Placer {
  using V = Vec<Real>;

 public:
  Placer(const Split& split, const Part& part)
      : outputs_(numbering(split, split.request.grad_output, part.outputs, part.planes.size() > 1)),
        pixels_(numbering(split, split.request.grad_input, part.reach, false)),
        channel_(split.planes.channels),
        windows_{split.request.window[0], split.request.window[1], split.request.window[2]},
        channels_(split.planes.channels),
        plane_(part.slabs.size() * split.slab),
        skipped_((part.slabs.begin - part.reach.begin) * split.slab) {
    const int64_t start = split.request.window[split.axis].position(part.outputs.begin, 0);
    windows_[split.axis].padding = Real(part.reach.begin - start);
  }

  // For the outputs from `first` on. `pixel` is negative where an index is out of reach. Returns
  // the lanes whose index names a tap of its window.
  PYOPS_INLINE unsigned place(int64_t first, V pixel, int64_t* places) const {
    V number = V::iota() + V(Real(first)), taps[3] = {};
    const V channel = channels_ > 1 ? channel_.take(number) : V(0);
    auto held = pixel >= V(0);
    pixels_.split(pixel, [&](int a, V at) __attribute__((always_inline)) {
      taps[a] = at + windows_[a].padding;
    });
    const V plane = outputs_.split(number, [&](int a, V at) __attribute__((always_inline)) {
      const Lanes& window = windows_[a];
      V tap = fma(-at, window.stride, taps[a]);
      held = held & (tap >= V(0)) & (tap < window.span);
      if (window.dilated) held = held & (window.dilation.take(tap) == V(0));
    });
    pixel = pixel - V(skipped_);
    const auto owned = held & (pixel >= V(0)) & (pixel < V(plane_));
    const V place = fma(fma(plane, V(plane_), pixel), V(channels_), channel);
    to_index(select(owned, place, V(-1))).store(places);
    return held.bits();
  }

 private:
  struct Lanes {
    V stride, span, padding;
    Radix<Real> dilation;
    bool dilated;

    Lanes(const Window& window)
        : stride(Real(window.stride)),
          span(Real(window.span())),
          padding(Real(window.padding)),
          dilation(window.dilation),
          dilated(window.dilation > 1 && window.kernel > 1) {}
  };

  static Numbering<Real> numbering(const Split& split, Image image, Range slabs, bool planes) {
    image.size[split.axis] = slabs.size();
    return {image.size, split.axis, planes};
  }

  Numbering<Real> outputs_, pixels_;
  Radix<Real> channel_;
  Lanes windows_[3];
  Real channels_, plane_, skipped_;
};

// Counts indices from the start of `reach`, and gives -1 for those outside it.
template <class Index, class Pixel>
void count_from(Range reach, const Index* indices, int64_t count, Pixel* pixels) {
  using V = Vec<int64_t>;
  using Distances = Vec<uint64_t>;
  for_each_vector<V::kSize>(count, [&](int64_t i, auto... tail) __attribute__((always_inline)) {
    prefetch(indices + i, kAhead);
    // An index before the start wraps around, so that one comparison tests both ends.
    const Distances pixel =
        reinterpret<uint64_t>(V::load(indices + i, tail...)) - Distances(reach.begin);
    select(pixel < Distances(reach.size()), reinterpret<int64_t>(pixel), V(-1)).store(pixels + i);
  });
}

class Backward {
 public:
  Backward(const MaxPoolBackward& request, Arithmetic arithmetic)
      : request_(request), arithmetic_(arithmetic), split_(request, arithmetic.total_bytes) {}

  [[gnu::noinline]] void run(const Context& context) {
    const Image& result = request_.grad_input;
    const int64_t tasks = split_.count();
    const int team = team_size(tasks, 2 * request_.grad_output.elements() + result.elements() / 4);
    const int64_t room = round_up(split_.most_elements() * arithmetic_.total_bytes, kCacheLine);
    const bool streamed = is_streamed(result) && room <= kStagedBytes;
    const bool staged = streamed || arithmetic_.round;
    const Workspace<char> scratch(context, staged ? team * room : 0);
    const auto add =
        split_.has_small_numbers() ? &Backward::add_outputs<float> : &Backward::add_outputs<double>;

    parallel_for(team, tasks, [&](int64_t task, int thread) {
      const Part part = split_[task];
      const int64_t count =
          part.planes.size() * part.slabs.size() * split_.slab * split_.planes.channels;
      char* const destination = address(result, part.planes.begin, part.slabs.begin * split_.slab);
      char* const totals = staged ? scratch.get() + thread * room : destination;
      std::memset(totals, 0, count * arithmetic_.total_bytes);
      if (part.outputs.size() > 0) (this->*add)(part, totals);
      if (arithmetic_.round) {
        arithmetic_.round(totals, count, destination);
      } else if (staged) {
        write_bytes(destination, totals, count * arithmetic_.total_bytes, true);
      }
    });
    if (bad_) fail_outside_window(bad_.value());
  }

 private:
  char* address(const Image& image, int64_t plane, int64_t pixel) const {
    const Planes& planes = split_.planes;
    return image.as<char>() +
           (planes.offset(image, plane) + pixel * planes.pitch(image)) * size_of(image.dtype);
  }

  // A run is all of the part's outputs, or one pixel if there are gaps between them.
  template <class Real>
  void add_outputs(const Part& part, char* totals) {
    const Image &grad = request_.grad_output, &indices = request_.indices;
    const Planes& planes = split_.planes;
    const Placer<Real> placer(split_, part);
    const Range reach{part.reach.begin * split_.slab, part.reach.end * split_.slab};
    const int64_t first = part.outputs.begin * split_.output_slab;
    const int64_t pixels = part.planes.size() * part.outputs.size() * split_.output_slab;
    const bool packed =
        planes.pitch(grad) == planes.channels && planes.pitch(indices) == planes.channels;
    const int64_t run = packed ? pixels : 1;
    for (int64_t p = 0; p < pixels; p += run) {
      add_run(placer, reach, {p * planes.channels, (p + run) * planes.channels},
              address(grad, part.planes.begin, first + p),
              address(indices, part.planes.begin, first + p), totals);
    }
  }

  template <class Real>
  [[gnu::noinline]] void add_run(const Placer<Real>& placer, Range reach, Range numbers,
                                 const char* values, const void* indices, char* totals) {
    using V = Vec<Real>;
    const int64_t bytes = size_of(request_.grad_output.dtype);
    const bool wide = request_.indices.dtype == DType::i64;
    const auto* longs = static_cast<const int64_t*>(indices);
    const auto* ints = static_cast<const int32_t*>(indices);
    alignas(kVectorBytes) typename V::Index::Lane pixels[kRun] = {};
    alignas(kVectorBytes) int64_t places[kRun];
    for (int64_t first = 0; first < numbers.size(); first += kRun) {
      const int64_t count = std::min(kRun, numbers.size() - first);
      wide ? count_from(reach, longs + first, count, pixels)
           : count_from(reach, ints + first, count, pixels);
      for (int64_t i = 0; i < count; i += V::kSize) {
        prefetch(values, (first + i + kAhead) * bytes);
        const unsigned held =
            placer.place(numbers.begin + first + i, V::load(pixels + i), places + i);
        unsigned bad = ~held & ((1u << std::min<int64_t>(V::kSize, count - i)) - 1);
        for (; bad && request_.check_indices; bad &= bad - 1) [[unlikely]] {
          const int64_t at = first + i + std::countr_zero(bad);
          bad_.report(wide ? longs[at] : ints[at]);
        }
      }
      arithmetic_.add(values + first * bytes, {places, count}, totals);
    }
  }

  const MaxPoolBackward& request_;
  Arithmetic arithmetic_;
  Split split_;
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
