// Resizing with two taps an axis, and the gradient of `nearest`, straight from source to result.
//
// The separable method (resize.cpp) copies whole rows, and makes tables that serve many of them.
// That is wasted where few pixels are read, where the tables would be as large as the data, and
// where a pixel fills vectors by itself. Here each output takes its taps from a list
// (tap_list.hpp). Backward it adds to them, in the order of the outputs, and a task owns a band of
// the gradient.
#include <cstring>

#include "cpu/ops/resize/tap_list.hpp"
#include "cpu/primitives/carries.hpp"
#include "cpu/primitives/copy/walk.hpp"
#include "cpu/primitives/gather.hpp"
#include "cpu/primitives/matrix.hpp"
#include "cpu/primitives/stream.hpp"

namespace pyops::cpu::resize {
namespace {

// The elements of a task, and of a band. Several units then share each list.
constexpr int64_t kTaskElements = 16384, kBandElements = 4096;
// Each band goes through some outputs of its neighbours too.
constexpr int64_t kFewestBandSlabs = 4;

// So many channels are worth a vector of their own, even if they do not fill it.
constexpr int64_t kManyChannels = 8;

bool has_wide_pixels(const Problem& problem) {
  const int64_t lanes = kVectorBytes / size_of(sum_dtype(problem.source.dtype));
  return problem.channels >= std::min(kManyChannels, lanes);
}

// Calls body(i, tail...) for vectors that cover `count` elements. The last may overlap the one
// before it, since masked loads and stores are slow on many processors.
template <int kWidth, class Body>
PYOPS_INLINE void cover(int64_t count, const Body& body) {
  if (count < kWidth) return body(0, static_cast<int>(count));
  for (int64_t i = 0; i < count; i += kWidth) body(std::min(i, count - kWidth));
}

// ---- Forward ----

template <class T, class Real>
[[gnu::noinline]] void blend_elements(const TapList<Real>& list, const Entries& entries,
                                      int64_t count, const T* input, T* output) {
  using V = Vec<Real>;
  const int axes = entries.blended, taps = 1 << axes;
  cover<V::kSize>(count, [&](int64_t i, auto... tail) __attribute__((always_inline)) {
    V values[8];
#pragma GCC unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      if constexpr (sizeof...(tail) == 0) {
        values[tap] = load_each<V>(input, list.offsets[tap] + i);
      } else {
        T few[V::kSize] = {};
        for (int64_t k = 0; k < count; ++k) few[k] = input[list.offsets[tap][k]];
        values[tap] = V::load(few);
      }
    }
#pragma GCC unroll 1
    for (int a = 0; a < axes; ++a) {
      const V near = V::load(list.weights[a][0] + i, tail...);
      const V far = V::load(list.weights[a][1] + i, tail...);
      const int pairs = taps >> (a + 1);
#pragma GCC unroll 1
      for (int k = 0; k < pairs; ++k) {
        values[k] = fma(far, values[2 * k + 1], near * values[2 * k]);
      }
    }
    values[0].store(output + i, tail...);
  });
}

// Blends the taps from kFirst on along the first kAxes axes.
template <int kAxes, int kFirst = 0, class V, class Load>
PYOPS_INLINE V blend(const V (*weights)[2], const Load& load) {
  if constexpr (kAxes == 0) {
    return load(kFirst);
  } else {
    const V near = weights[kAxes - 1][0] * blend<kAxes - 1, kFirst>(weights, load);
    return fma(weights[kAxes - 1][1], blend<kAxes - 1, kFirst + (1 << (kAxes - 1))>(weights, load),
               near);
  }
}

template <int kAxes, class T, class Real>
[[gnu::noinline]] void blend_pixels(const TapList<Real>& list, const Entries& entries,
                                    int64_t count, const T* input, T* output) {
  using V = Vec<Real>;
  const int64_t channels = entries.width;
  if (channels < std::min<int64_t>(kManyChannels, V::kSize)) __builtin_unreachable();
  for (int64_t i = 0; i < count; ++i, output += channels) {
    V weights[kAxes][2];
    const T* taps[1 << kAxes];
    unroll<2 * kAxes>([&](int k) { weights[k / 2][k % 2] = list.weights[k / 2][k % 2][i]; });
    unroll<1 << kAxes>([&](int tap) { taps[tap] = input + list.offsets[tap][i]; });
    cover<V::kSize>(channels, [&](int64_t c, auto... tail) __attribute__((always_inline)) {
      const auto load = [&](int tap) __attribute__((always_inline)) {
        return V::load(taps[tap] + c, tail...);
      };
      blend<kAxes>(weights, load).store(output + c, tail...);
    });
  }
}

// A list covers a piece of one unit, or a *group* of whole ones.
template <class T, class Real = SumType<T>>
void gather(const Entries& entries) {
  const Loops& units = entries.units;
  const int64_t longest =
      std::clamp<int64_t>(kTaskElements / entries.width, 1, TapList<Real>::kLongest);
  const int64_t group = std::clamp<int64_t>(longest / entries.per_unit, 1, units.size[0]);
  const int64_t pieces = divide_up(entries.per_unit, longest);
  const int64_t length = divide_up(entries.per_unit, pieces);
  const int64_t in_row = divide_up(units.size[0], group);
  const int64_t groups = in_row * (units.count() / units.size[0]);
  const int64_t taps_per_group = group * length * entries.width << entries.blended;
  const int64_t share = divide_up(kTaskElements, taps_per_group), shares = divide_up(groups, share);
  const auto kernel = entries.width == 1     ? blend_elements<T, Real>
                      : entries.blended == 1 ? blend_pixels<1, T, Real>
                      : entries.blended == 2 ? blend_pixels<2, T, Real>
                                             : blend_pixels<3, T, Real>;
  const int64_t work = pieces * groups * taps_per_group;
  const int team = team_size(pieces * shares, entries.width == 1 ? 2 * work : work);
  parallel_for(team, pieces * shares, [&](int64_t task, int) {
    const Range some = piece(task % pieces, length, entries.per_unit);
    TapList<Real> list;
    list.build(entries, {some.begin, some.end * group}, {0, entries.outermost.table->axis.input});
    const Range mine = piece(task / pieces, share, groups);
    for (int64_t g = mine.begin; g < mine.end; ++g) {
      const Range own = piece(g % in_row, group, units.size[0]);
      const Offsets at = offsets_of(units, 0, g / in_row * units.size[0] + own.begin);
      kernel(list, entries, own.size() * some.size(), entries.input.as<T>() + at.source,
             entries.output.as<T>() + at.destination + some.begin * entries.width);
    }
  });
}

// ---- Backward ----

// From values[0] to its share for each tap. weight(axis, side) gives a vector.
template <int kAxes, class V, class Weight>
PYOPS_INLINE void spread(V (&values)[1 << kAxes], const Weight& weight) {
  unroll<kAxes>([&]<class A>(A a) __attribute__((always_inline)) {
    unroll<1 << A{}>([&](int tap) __attribute__((always_inline)) {
      values[tap + (1 << a)] = values[tap] * weight(a, 1), values[tap] *= weight(a, 0);
    });
  });
}

template <int kAxes, class Real>
[[gnu::noinline]] void add_elements(const TapList<Real>& list, int64_t, int64_t count,
                                    const Real* upstream, Real* sums) {
  using V = Vec<Real>;
  for (int64_t i = 0; i < count; i += V::kSize) {
    const int lanes = static_cast<int>(std::min<int64_t>(V::kSize, count - i));
    V terms[1 << kAxes] = {V::load(upstream + i, lanes)};
    spread<kAxes>(terms,
                  [&](int a, int side) { return V::load(list.weights[a][side] + i, lanes); });
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      unroll<1 << kAxes>([&](int tap) __attribute__((always_inline)) {
        const int64_t offset = list.offsets[tap][i + lane];
        if (offset >= 0) sums[offset] += terms[tap][lane];
      });
    }
  }
}

template <int kAxes, class Real>
[[gnu::noinline]] void add_pixels(const TapList<Real>& list, int64_t channels, int64_t count,
                                  const Real* upstream, Real* sums) {
  using V = Vec<Real>;
  for (int64_t i = 0; i < count; ++i, upstream += channels) {
    for_each_vector<V::kSize>(
        channels, [&](int64_t c, auto... tail) __attribute__((always_inline)) {
          V terms[1 << kAxes] = {V::load(upstream + c, tail...)};
          spread<kAxes>(terms, [&](int a, int side) { return V(list.weights[a][side][i]); });
          unroll<1 << kAxes>([&](int tap) __attribute__((always_inline)) {
            if (list.offsets[tap][i] < 0) return;
            Real* const at = sums + list.offsets[tap][i] + c;
            (V::load(at, tail...) + terms[tap]).store(at, tail...);
          });
        });
  }
}

template <class Real>
auto choose_adder(const Entries& entries) {
  constexpr decltype(&add_pixels<1, Real>) kAdders[][4] = {
      {add_elements<0, Real>, add_elements<1, Real>, add_elements<2, Real>, add_elements<3, Real>},
      {add_pixels<0, Real>, add_pixels<1, Real>, add_pixels<2, Real>, add_pixels<3, Real>}};
  return kAdders[entries.width > 1][entries.blended];
}

// Both images are dense. Halves are widened, and summed in scratch memory.
template <class T, class Real = SumType<T>>
void scatter(const Context& context, const Entries& entries) {
  const Entries::Axis& axis = entries.outermost;
  const int64_t slabs = axis.table->axis.input, units = entries.units.count();
  const int64_t slab = entries.input.elements() / units / slabs, width = entries.width;
  const int64_t length = std::min(slabs, std::max(kFewestBandSlabs, kBandElements / slab));
  const int64_t bands = divide_up(slabs, length);
  const int64_t share = std::clamp<int64_t>(kTaskElements / (length * slab), 1, units);
  const int64_t longest = std::clamp<int64_t>(kTaskElements / width, 1, TapList<Real>::kLongest);
  const int64_t group = bands == 1 ? std::clamp<int64_t>(longest / entries.per_unit, 1, share) : 1;
  const int64_t tasks = bands * divide_up(units, share);
  const int team = team_size(
      tasks, entries.input.elements() / 4 + (entries.output.elements() << entries.blended));
  const int64_t room = round_up(share * length * slab + longest * width, kCacheLine);
  const Workspace<Real> scratch(context, kIsHalf<T> ? team * room : 0);
  const auto add = choose_adder<Real>(entries);

  parallel_for(team, tasks, [&](int64_t task, int thread) {
    const Range band = piece(task % bands, length, slabs), mine = piece(task / bands, share, units);
    const int64_t count = band.size() * slab;
    const Matrix<T> result{entries.input.as<T>() + (mine.begin * slabs + band.begin) * slab,
                           slabs * slab};
    Matrix<Real> sums{reinterpret_cast<Real*>(result.data), result.row_stride};
    if (kIsHalf<T>) sums = {scratch.get() + thread * room, count};
    const int64_t runs = bands == 1 ? 1 : mine.size(), run = mine.size() / runs * count;
    for (int64_t r = 0; r < runs; ++r) std::memset(sums.at(r, 0), 0, run * sizeof(Real));

    const Range outputs = axis.table->sources_of(band);
    const Range all = bands == 1 ? Range{0, entries.per_unit}
                                 : Range{outputs.begin * axis.pitch, outputs.end * axis.pitch};
    TapList<Real> list;
    for (int64_t p = 0; p * longest < all.size(); ++p) {
      const Range some = all.piece(p, longest);
      list.build(entries, {some.begin, some.end * group}, band);
      for (int64_t u = 0; u < mine.size(); u += group) {
        const int64_t listed = std::min(group, mine.size() - u) * some.size();
        const T* upstream =
            entries.output.as<T>() + ((mine.begin + u) * entries.per_unit + some.begin) * width;
        if constexpr (kIsHalf<T>) {
          Real* const widened = sums.at(share, 0);
          copy_rows<T, Real>({upstream, 0}, {widened, 0}, 1, listed * width);
          add(list, width, listed, widened, sums.at(u, 0));
        } else {
          add(list, width, listed, upstream, sums.at(u, 0));
        }
      }
    }
    if constexpr (kIsHalf<T>) copy_rows<Real, T>(sums, result, runs, run);
  });
}

// ---- Which calls ----

// How many inputs there are for each tap that is read.
double sparsity(const Entries& entries) {
  return double(entries.input.elements()) / double(entries.output.elements() << entries.blended);
}

bool pixels_pay(const Entries& entries, bool backward) {
  // Where the image is enlarged, a pixel this long makes up for listing its taps. With a very long
  // one, the lines of the separable method would leave the cache.
  constexpr int64_t kLongPixelBytes = 128, kVeryLongPixelBytes = 2048;
  const int64_t size = size_of(entries.input.dtype), bytes = entries.width * size;
  if (entries.resized == 1 && !is_streamed(backward ? entries.input : entries.output)) return true;
  if (backward) return sparsity(entries) >= 2;
  if (2 * entries.output.elements() <= entries.input.elements()) return true;
  return entries.resized <= 2 &&
         (bytes >= kVeryLongPixelBytes ||
          (bytes >= kLongPixelBytes && size >= 4 && !is_streamed(entries.output)));
}

bool elements_pay(const Entries& entries, bool backward) {
  // What the separable method spends on each plane and on each entry of a table, counted in taps.
  constexpr int64_t kTapsPerPlane = 48, kTapsPerEntry = 32;
  // Listing a unit's taps takes as long as resizing this many units.
  constexpr int64_t kUnitsPerList = 2;
  // On longer rows, the separable method loses only where next to nothing is read.
  constexpr int64_t kLongRow = 32, kFarSparsity = 16;
  const int64_t taps = entries.per_unit << entries.blended;
  const double listed = double(taps) * double(entries.units.count() + kUnitsPerList);
  if (listed <= double(kTapsPerEntry * entries.outermost.count)) return true;
  if (entries.resized > 1 && entries.input.size[0] * entries.input.stride[0] > kLongRow) {
    return !backward && sparsity(entries) >= kFarSparsity;
  }
  return taps <= kTapsPerPlane || sparsity(entries) >= (entries.resized == 1 && !backward ? 1 : 2);
}

}  // namespace

bool suits_direct(const Problem& problem) {
  const bool backward = problem.table[0].backward;
  double terms = 1;
  for (const Table& table : problem.table) {
    const ResizeAxis& axis = table.axis;
    if (!axis.copies() && !axis.has_two_taps() && !(backward && axis.is_nearest())) return false;
    terms *= table.most_sources();
  }
  if (!is_floating(problem.source.dtype)) return false;
  const Entries entries(problem, has_wide_pixels(problem));
  if (backward && (terms > kShortSum / 2 || !entries.dense_output)) return false;
  return entries.width > 1 ? pixels_pay(entries, backward) : elements_pay(entries, backward);
}

void resize_directly(const Context& context, const Problem& problem) {
  const Entries entries(problem, has_wide_pixels(problem));
  with_floating_type(problem.source.dtype, [&]<class T>(T) {
    problem.table[0].backward ? scatter<T>(context, entries) : gather<T>(entries);
  });
}

}  // namespace pyops::cpu::resize
