// cross and its gradients, in one pass at memory speed.
//
// Both passes are the same kernels: the forward one is a backward one with a single result. Where
// the components lie in long planes, a thread takes 16 bytes of each. Where they are interleaved, a
// block moves a contiguous tile through shared memory in packs, and works on it in place. So it
// does with planes of halves that are not aligned. A broadcast operand is read where it lies.
#include <algorithm>

#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "ops/cross.hpp"
#include "ops/sampling.hpp"

namespace pyops::cuda {
namespace crossing {
namespace {

constexpr int kThreads = 256;

enum class Conjugate { none, middle, sides };

struct Operand : Vectors {
  Operand(const Vectors& v = {})
      : Vectors(v),
        outer_period(std::max<int64_t>(v.outer_fold.period, 1)),
        inner_period(std::max<int64_t>(v.inner_fold.period, 1)) {}

  // Of a vector's first component.
  __device__ __forceinline__ int64_t offset(int64_t outer, int64_t inner) const {
    const auto along = [](int64_t i, int64_t stride, Fold fold, const Divisor<int64_t>& period) {
      if (!fold.period) return i * stride;
      const auto [periods, rest] = period.divide(i);
      return rest * stride + periods * fold.stride;
    };
    return along(outer, outer_stride, outer_fold, outer_period) +
           along(inner, inner_stride, inner_fold, inner_period);
  }

  Divisor<int64_t> outer_period, inner_period;
};

// first = left x middle, and second = middle x conj(right) if there is a `right`.
struct Products {
  Operand left, middle, right;
  Vectors first, second;
  Conjugate conjugate;
  int64_t outer, inner;
};

// ---- Arithmetic ----

template <class T>
__device__ __forceinline__ T times(T a, T b) {
  return unfused_product(a, b);
}
template <class Real>
__device__ __forceinline__ Complex<Real> times(Complex<Real> a, Complex<Real> b) {
  return {times(a.real, b.real) - times(a.imag, b.imag),
          times(a.real, b.imag) + times(a.imag, b.real)};
}
template <class Real>
__device__ __forceinline__ Complex<Real> operator-(Complex<Real> a, Complex<Real> b) {
  return {a.real - b.real, a.imag - b.imag};
}

// A thread's kCount vectors.
template <class T, int kCount>
struct Bundle {
  Pack<T, kCount> component[3];

  __device__ __forceinline__ Bundle conjugated(bool conjugate) const {
    Bundle bundle = *this;
    if constexpr (requires(T value) { value.imag; }) {
      for (auto& pack : bundle.component) {
        for (T& value : pack.at) value.imag = conjugate ? -value.imag : value.imag;
      }
    }
    return bundle;
  }
};

template <class T, int kCount>
__device__ __forceinline__ Bundle<Wide<T>, kCount> cross(const Bundle<T, kCount>& a,
                                                         const Bundle<T, kCount>& b) {
  Bundle<Wide<T>, kCount> product;
  for (int k = 0; k < 3; ++k) {
    const auto a1 = widen(a.component[(k + 1) % 3]), a2 = widen(a.component[(k + 2) % 3]);
    const auto b1 = widen(b.component[(k + 1) % 3]), b2 = widen(b.component[(k + 2) % 3]);
    auto& wide = product.component[k];
    for (int i = 0; i < kCount; ++i) wide[i] = times(a1[i], b2[i]) - times(a2[i], b1[i]);
  }
  return product;
}

// ---- Any strides, and planes ----

// A thread takes kCount vectors: one pack along the inner axis if kPacked, and otherwise vectors
// that lie a block apart. Either way it has enough bytes in flight.
template <class T, int kCount, bool kPacked>
__global__ void __launch_bounds__(kThreads)
    cross_strided(const __grid_constant__ Products p, Divisor<int64_t> groups) {
  constexpr int kPlaces = kPacked ? 1 : kCount, kRun = kCount / kPlaces;
  const int64_t first = int64_t{blockIdx.x} * kPlaces * kThreads + threadIdx.x;
  const int64_t count = p.outer * groups.value;
  Bundle<T, kRun> left[kPlaces], middle[kPlaces], right[kPlaces];
  int64_t targets[kPlaces];
  for (int i = 0; i < kPlaces; ++i) {
    const auto [outer, group] = groups.divide(min(first + i * kThreads, count - 1));
    const auto read = [&](const Operand& v) {
      Bundle<T, kRun> bundle;
      const T* source = v.as<T>() + v.offset(outer, group * kRun);
      for (int k = 0; k < 3; ++k, source += v.component_stride) {
        if constexpr (kPacked) {
          bundle.component[k] = fetch_pack<kRun>(source);
        } else {
          bundle.component[k][0] = *source;
        }
      }
      return bundle;
    };
    left[i] = read(p.left).conjugated(p.conjugate == Conjugate::sides);
    middle[i] = read(p.middle).conjugated(p.conjugate == Conjugate::middle);
    right[i] = p.right ? read(p.right).conjugated(true) : Bundle<T, kRun>{};
    targets[i] = 3 * outer * p.inner + group * kRun;
  }
  for (int i = 0; i < kPlaces && first + i * kThreads < count; ++i) {
    const auto write_as = [&]<class To>(To* result, const Bundle<Wide<T>, kRun>& bundle) {
      result += targets[i];
      for (int k = 0; k < 3; ++k, result += p.inner) {
        const auto values = narrow<To>(bundle.component[k]);
        if constexpr (kPacked) {
          emit_pack(result, values);
        } else {
          *result = values[0];
        }
      }
    };
    const auto write = [&](const Vectors& v, const Bundle<Wide<T>, kRun>& bundle) {
      if (kIsHalf<T> && v.dtype == DType::f32) return write_as(v.as<Wide<T>>(), bundle);
      write_as(v.as<T>(), bundle);
    };
    write(p.first, cross(left[i], middle[i]));
    if (p.right) write(p.second, cross(middle[i], right[i]));
  }
}

template <class Test>
bool all_operands(const Products& p, const Test& test) {
  return test(p.left) && test(p.middle) && test(p.first) &&
         (!p.right || (test(p.right) && test(p.second)));
}

bool fits_packs(const Products& p, int count) {
  return p.inner % count == 0 && all_operands(p, [&](const Vectors& v) {
           return is_aligned(v.data) && v.inner_stride == 1 && v.component_stride % count == 0 &&
                  (v.outer_stride | v.outer_fold.stride) % count == 0 &&
                  (v.inner_fold.period | v.inner_fold.stride) % count == 0;
         });
}

// ---- Interleaved components ----

constexpr int kTileThreads = 128;
constexpr int kTileRounds = 3;  // packs of one operand that a thread moves
template <class T>
constexpr int kTileElements = kTileThreads * kTileRounds * kPackCount<T>;

// A tile is `outers` consecutive blocks of (3, inner), which make whole packs.
template <class T>
__global__ void __launch_bounds__(kTileThreads)
    cross_tiles(const __grid_constant__ Products p, int outers, Divisor<int32_t> inner) {
  constexpr int kCount = kPackCount<T>;
  T* const left = shared_memory<T>();
  T* const right = left + 2 * kTileElements<T>;
  int length = 3 * outers * inner.value;
  const int64_t start = int64_t{blockIdx.x} * length;
  length = min(int64_t{length}, 3 * p.outer * p.inner - start);
  const auto each_pack = [&](const auto& action) {
    for (int round = 0; round < kTileRounds; ++round) {
      const int i = (threadIdx.x + round * kTileThreads) * kCount;
      if (i + kCount <= length) action(round, i);
    }
  };
  const int tail = length / kCount * kCount + threadIdx.x;  // of the last tile

  const T* const sources[] = {p.left.as<T>(), p.middle.as<T>(), p.right.as<T>()};
  Pack<T, kCount> packs[3][kTileRounds];
  for (int a = 0; a < 3 && (a < 2 || p.right); ++a) {
    each_pack(
        [&](int round, int i) { packs[a][round] = fetch_pack<kCount>(sources[a] + start + i); });
  }
  for (int a = 0; a < 3 && (a < 2 || p.right); ++a) {
    T* const tile = left + a * kTileElements<T>;
    each_pack([&](int round, int i) { store_pack(tile + i, packs[a][round]); });
    if (tail < length) tile[tail] = sources[a][start + tail];
  }
  __syncthreads();

#pragma unroll 2
  for (int vector = threadIdx.x; 3 * vector < length; vector += kTileThreads) {
    const int first = vector + 2 * inner.value * inner.quotient(vector);
    const auto read = [&](int a) {
      const T* const source = left + a * kTileElements<T> + first;
      Bundle<T, 1> bundle;
      for (int k = 0; k < 3; ++k) bundle.component[k][0] = source[k * inner.value];
      return bundle;
    };
    const auto write = [&](T* tile, const Bundle<Wide<T>, 1>& bundle) {
      for (int k = 0; k < 3; ++k) tile[first + k * inner.value] = narrow<T>(bundle.component[k][0]);
    };
    const Bundle<T, 1> shared = read(1);
    write(left, cross(read(0), shared));
    if (p.right) write(right, cross(shared, read(2)));
  }
  __syncthreads();

  each_pack([&](int, int i) {
    emit_pack(p.first.as<T>() + start + i, load_pack<kCount>(left + i));
    if (p.right) emit_pack(p.second.as<T>() + start + i, load_pack<kCount>(right + i));
  });
  if (tail < length) {
    p.first.as<T>()[start + tail] = left[tail];
    if (p.right) p.second.as<T>()[start + tail] = right[tail];
  }
}

// ---- Long planes that are not aligned ----

template <class T>
constexpr int kRunLength = kTileThreads * kPackCount<T>;

// A thread's share of `length` consecutive elements: an aligned pack, and one that fits in none.
template <class T>
struct RunShare {
  static constexpr int kCount = kPackCount<T>;

  __device__ __forceinline__ RunShare(const T* run, int length)
      : phase(reinterpret_cast<std::uintptr_t>(run) / sizeof(T) % kCount) {
    const int thread = threadIdx.x, head = min(-phase & (kCount - 1), length);
    pack = head + thread * kCount;
    single = thread < head ? thread : thread + (length - head) / kCount * kCount;
    has_pack = pack + kCount <= length, has_single = single < length;
  }

  int phase;  // of the run's first element within a pack, which shared memory repeats
  int pack, single;
  bool has_pack, has_single;
};

template <class T, int kOperands>
__global__ void __launch_bounds__(kTileThreads) cross_runs(Products p, Divisor<int64_t> pieces) {
  constexpr int kCount = kPackCount<T>;
  __shared__ __align__(kPackBytes) T inputs[kOperands][3][kRunLength<T> + kCount];
  __shared__ __align__(kPackBytes) T results[kOperands - 1][3][kRunLength<T> + kCount];
  const auto [outer, piece] = pieces.divide(blockIdx.x);
  const int64_t start = piece * kRunLength<T>;
  const int length = min(int64_t{kRunLength<T>}, p.inner - start);
  const Vectors sources[] = {p.left, p.middle, p.right}, targets[] = {p.first, p.second};
  const auto each_run = [&](const Vectors* operands, int count, const auto& action) {
    for (int a = 0; a < count; ++a) {
      for (int k = 0; k < 3; ++k) {
        const Vectors& v = operands[a];
        T* const run = v.as<T>() + outer * v.outer_stride + k * v.component_stride + start;
        action(a, k, run, RunShare<T>(run, length));
      }
    }
  };

  uint4 packs[kOperands][3];
  T singles[kOperands][3];
  each_run(sources, kOperands, [&](int a, int k, const T* run, const RunShare<T>& s) {
    if (s.has_pack) packs[a][k] = __ldg(reinterpret_cast<const uint4*>(run + s.pack));
    if (s.has_single) singles[a][k] = fetch(run + s.single);
  });
  T *read[kOperands][3], *written[kOperands - 1][3];
  each_run(sources, kOperands, [&](int a, int k, const T*, const RunShare<T>& s) {
    T* const cells = read[a][k] = inputs[a][k] + s.phase;
    if (s.has_pack) *reinterpret_cast<uint4*>(cells + s.pack) = packs[a][k];
    if (s.has_single) cells[s.single] = singles[a][k];
  });
  each_run(targets, kOperands - 1, [&](int a, int k, const T*, const RunShare<T>& s) {
    written[a][k] = results[a][k] + s.phase;
  });
  __syncthreads();

#pragma unroll 2
  for (int i = threadIdx.x; i < length; i += kTileThreads) {
    Bundle<T, 1> vectors[kOperands];
    for (int a = 0; a < kOperands; ++a) {
      for (int k = 0; k < 3; ++k) vectors[a].component[k][0] = read[a][k][i];
    }
    for (int a = 0; a < kOperands - 1; ++a) {
      const auto product = cross(vectors[a], vectors[a + 1]);
      for (int k = 0; k < 3; ++k) written[a][k][i] = narrow<T>(product.component[k][0]);
    }
  }
  __syncthreads();

  each_run(targets, kOperands - 1, [&](int a, int k, T* run, const RunShare<T>& s) {
    if (s.has_pack) emit_pack(run + s.pack, load_pack<kCount>(written[a][k] + s.pack));
    if (s.has_single) run[s.single] = written[a][k][s.single];
  });
}

// ---- Choice ----

template <class T>
void launch_products(const Context& context, const Products& p) {
  if constexpr (is_floating(dtype_of<T>())) {
    constexpr int kCount = kPackCount<T>;
    if (fits_packs(p, kCount)) {
      const int64_t groups = p.inner / kCount;
      return launch(context, cross_strided<T, kCount, true>, cover(p.outer * groups), p, groups);
    }
    const int64_t unit = 3 * p.inner * kCount;
    const auto tiles = [&](const Vectors& v) {
      return v.dtype == dtype_of<T>() && v.dense(p.inner) && is_aligned(v.data);
    };
    if (unit <= kTileElements<T> && all_operands(p, tiles)) {
      const int outers = kTileElements<T> / unit * kCount;
      const Grid grid{divide_up(p.outer, outers), kTileThreads,
                      (p.right ? 3 : 2) * kTileElements<T> * int{sizeof(T)}};
      return launch(context, cross_tiles<T>, grid, p, outers, p.inner);
    }
  }
  if constexpr (kIsHalf<T>) {
    const auto runs = [](const Vectors& v) {
      return v.dtype == dtype_of<T>() && v.inner_stride == 1 && !v.is_folded();
    };
    if (p.inner >= kRunLength<T> && all_operands(p, runs)) {
      const int64_t pieces = divide_up(p.inner, kRunLength<T>);
      return launch(context, p.right ? cross_runs<T, 3> : cross_runs<T, 2>,
                    {p.outer * pieces, kTileThreads}, p, pieces);
    }
  }
  constexpr int kCount = kIsHalf<T> ? 2 : 1;
  const Grid grid{divide_up(p.outer * p.inner, kCount * kThreads), kThreads};
  launch(context, cross_strided<T, kCount, false>, grid, p, p.inner);
}

// Unsigned integers wrap as the signed ones should.
void launch_products(const Context& context, const Products& products) {
  const DType dtype = products.middle.dtype;
  with_type<float, double, Half, BFloat16, Complex<float>, Complex<double>, std::uint32_t,
            uint64_t>(is_floating(dtype) || is_complex(dtype) ? dtype : bits_dtype(dtype),
                      [&]<class T>(T) { launch_products<T>(context, products); });
}

}  // namespace
}  // namespace crossing

void run(const Context& context, const Cross& r) {
  using namespace crossing;
  launch_products(context, {r.x, r.y, {}, r.output, {}, Conjugate::none, r.outer, r.inner});
}

void run(const Context& context, const CrossBackward& r) {
  using namespace crossing;
  if (!r.grad_x) {
    launch_products(context,
                    {r.grad_output, r.x, {}, r.grad_y, {}, Conjugate::middle, r.outer, r.inner});
  } else {
    const Vectors right = r.grad_y ? r.x : Vectors{};
    launch_products(context, {r.y, r.grad_output, right, r.grad_x, r.grad_y, Conjugate::sides,
                              r.outer, r.inner});
  }
}

}  // namespace pyops::cuda
