// The matrix product of a warpgroup: 64 x 64 sums, over one slice of the inner axis.
//
// The left operand is in registers and the right one in shared memory. Hopper multiplies them with
// wgmma, other cards with mma, and those whose tensor cores lack bfloat16 with plain arithmetic.
//
// A float is split in three bfloat16 terms, and six products give float32's accuracy in the time of
// three in TF32. All types thus have 16-bit operands, which tensor cores can transpose. They
// truncate as they add, which would bias a long sum, so each slice of floats is summed from zero,
// small products first, and joins the total by an ordinary addition.
#pragma once

#include "cuda/ops/deform_conv/plan.hpp"
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"

namespace pyops::cuda::deform {

#if __CUDA_ARCH__ >= 800
inline constexpr bool kAmpereCode = true;
#else
inline constexpr bool kAmpereCode = false;
#endif

using Piece = Pack<std::uint32_t, 4>;
using Octet = Pack<float, kOctet>;

template <class T>
inline constexpr int kTerms = kIsHalf<T> ? 1 : 3;

// A right operand is [eight columns][term][eight inner positions], each a square of eight pieces.
// A piece runs along the columns, or along the inner axis.
enum class Along { inner, columns };
template <class T>
inline constexpr int kOctetPieces = kTerms<T> * kSlice;
template <class T>
inline constexpr int kOperandPieces = kSide / kOctet * kOctetPieces<T>;

// A quad holds two rows of its warpgroup's matrix: an upper one, and the one kWarpQuads below.
inline constexpr int kWarpQuads = kWarp / kQuad;
__device__ __forceinline__ int upper_row(unsigned quad) {
  return quad / kWarpQuads * 2 * kWarpQuads + quad % kWarpQuads;
}
__device__ __forceinline__ int quad_row() { return upper_row(threadIdx.x % kWarpgroup / kQuad); }
__device__ __forceinline__ int quad_lane() { return threadIdx.x % kQuad; }

// Along the inner axis of a left operand and the columns of the sums, a quad's lanes alternate
// every two positions. So that each has a whole octet, this is what a position of a slice holds:
//
//   position   0 1 2 3 4 5 6 7   8 9 10 11 ..   24 25 .. 30 31
//   lane       0 0 1 1 2 2 3 3   0 0  1  1       0  0     3  3
//   element    0 1 0 1 0 1 0 1   2 3  2  3       6  7     6  7
struct Holder {
  int lane, element;
};
__device__ __forceinline__ Holder holder_of(int position) {
  return {position / 2 % kQuad, position / kOctet * 2 + position % 2};
}

struct Sums {
  static constexpr int kCount = kSide * kSide / kWarpgroup;
  float at[kCount] = {};

  // Of one element of this lane's octet in the first slice of columns, in its upper or lower row.
  static __device__ __forceinline__ int index(int lower, int element) {
    return element / 2 * 4 + 2 * lower + element % 2;
  }
  __device__ __forceinline__ Octet octet(int lower) const {
    Octet values;
    for (int e = 0; e < kOctet; ++e) values[e] = at[index(lower, e)];
    return values;
  }

  static __device__ __forceinline__ int row(int i) { return quad_row() + i / 2 % 2 * kWarpQuads; }
  static __device__ __forceinline__ int column(int i) {
    return i / 4 * kOctet + 2 * quad_lane() + i % 2;
  }
};

// ---- Operands ----

template <class T>
using Terms = Pack<Piece, kTerms<T>>;

// The first two terms saturate, so an infinity is in the last alone. That one meets only the first
// term of the other factor, and so gives the true product. Without bfloat16 tensor cores,
// the terms are just the halves of a float's bits.
template <class T>
__device__ __forceinline__ Terms<T> split(Octet values) {
  if constexpr (kIsHalf<T>) {
    return {reinterpret<Piece>(narrow<T>(values))};
  } else {
    Terms<T> terms{};
    for (int w = 0; w < 4; ++w) {
      float low = values[2 * w], high = values[2 * w + 1];
      if constexpr (kAmpereCode) {
        for (int t = 0; t < 2; ++t) {
          asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(terms[t][w]) : "f"(high), "f"(low));
          low -= __uint_as_float(terms[t][w] << 16);
          high -= __uint_as_float(terms[t][w] & 0xffff0000u);
        }
        terms[2][w] = narrow_pair<BFloat16>(low, high);
      } else {
        terms[0][w] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        terms[1][w] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x5410);
      }
    }
    return terms;
  }
}

// Products under `tf32` leave the last term out, and any infinity with it. So that term first joins
// the second, which then meets only the first. A product does this to its left operand.
__device__ __forceinline__ void fold_last_term(Piece& second, const Piece& last) {
  constexpr std::uint32_t kOnes = 0x3f803f80;
  if constexpr (kAmpereCode) {
    for (int w = 0; w < 4; ++w) {
      asm volatile("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(second[w]) : "r"(last[w]), "r"(kOnes));
    }
  }
}

// One of two floats, from the words that hold their high and their low bits.
__device__ __forceinline__ float join_bits(std::uint32_t high, std::uint32_t low, int which) {
  return __uint_as_float(__byte_perm(high, low, which ? 0x3276 : 0x1054));
}

// The inverse of `split`.
template <class T>
__device__ __forceinline__ Octet join(const Terms<T>& terms) {
  if constexpr (kIsHalf<T>) {
    return widen(reinterpret<Pack<T, kOctet>>(terms));
  } else {
    const auto term = [&](int t) { return widen(reinterpret<Pack<BFloat16, kOctet>>(terms[t])); };
    Octet values;
    for (int e = 0; e < kOctet; ++e) {
      values[e] = kAmpereCode ? term(0)[e] + (term(1)[e] + term(2)[e])
                              : join_bits(terms[0][e / 2], terms[1][e / 2], e % 2);
    }
    return values;
  }
}

// A left operand: [term][half of the slice], in the order of the instructions' registers.
template <class T>
struct Fragment {
  Piece at[kTerms<T>][2];

  __device__ __forceinline__ void set_row(int row, const Terms<T>& terms) {
    for (int t = 0; t < kTerms<T>; ++t) {
      for (int w = 0; w < 4; ++w) at[t][w / 2][w % 2 * 2 + row] = terms[t][w];
    }
  }

  __device__ __forceinline__ void fold() {
    for (int half = 0; half < 2; ++half) fold_last_term(at[1][half], at[2][half]);
  }
};

// ---- Instructions ----

// The shuffle keeps the address in a register, where the compiler would derive it from a special
// one at each use.
__device__ __forceinline__ unsigned shared_address(const void* memory) {
  return __shfl_sync(kAllLanes, unsigned(__cvta_generic_to_shared(memory)), 0);
}

template <class T>
__device__ __forceinline__ T* shared_pointer(unsigned address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Four squares of eight pieces. Each lane names one piece.
template <bool kTransposed>
__device__ __forceinline__ Piece load_squares(unsigned piece) {
  Piece p;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                 : "r"(piece)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                 : "r"(piece)
                 : "memory");
  }
  return p;
}

// An instruction's name must be a literal, so these two cannot be templates.
// clang-format off
#define PYOPS_MMA(TYPES)                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 "                                      \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#define PYOPS_WGMMA(TYPES)                                                                        \
  asm volatile(                                                                                   \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPES " "                                     \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "    \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                        \
      "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;"                                                \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),       \
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),   \
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]),             \
        "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]),             \
        "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdd)), "n"(int(kAlong)))
// clang-format on

template <class T>
__device__ __forceinline__ void mma(float* d, Piece a, std::uint32_t b0, std::uint32_t b1) {
  if constexpr (!std::is_same_v<T, Half>) {
    PYOPS_MMA("bf16.bf16");
  } else if constexpr (kAmpereCode) {
    PYOPS_MMA("f16.f16");
  } else {
    for (int k = 0; k < 2; ++k) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
    }
  }
}

template <class T, Along kAlong, bool kAdd>
__device__ __forceinline__ void wgmma(float* d, Piece a, uint64_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    PYOPS_WGMMA("f16.f16");
  } else {
    PYOPS_WGMMA("bf16.bf16");
  }
}

#undef PYOPS_MMA
#undef PYOPS_WGMMA

// ---- Products ----

template <class T, bool kHopper, Along kAlong>
class Product {
 public:
  // sums[n] += left[s] * (operand s * kSides + n at `right`), which is complete on return. With
  // `tf32`, floats leave out their three smallest products, and keep 16 bits.
  template <int kSides, int kSlices>
  static __device__ __forceinline__ void add(Sums (&sums)[kSides], Fragment<T> (&left)[kSlices],
                                             unsigned right, bool tf32) {
    if constexpr (kHopper) {
      add_by_warpgroup(sums, left, right, tf32);
    } else {
#pragma unroll
      for (int s = 0; s < kSlices; ++s, right += kOperandPieces<T> * kPackBytes) {
        if constexpr (kAmpereCode || std::is_same_v<T, Half>) {
          add_by_warp(sums, left[s], right, tf32);
        } else {
          add_without_tensor_cores(sums, left[s], shared_pointer<Piece>(right));
        }
      }
    }
  }

 private:
  template <int kSides, int kSlices>
  static __device__ __forceinline__ void add_by_warpgroup(Sums (&sums)[kSides],
                                                          Fragment<T> (&slices)[kSlices],
                                                          unsigned right, bool tf32) {
    // In pieces: the start, the step to the next square along the inner axis, and to the next one
    // along the columns.
    const uint64_t operand =
        (right / kPackBytes & 0x3fff) | kOctet << 16 | uint64_t{kOctetPieces<T>} << 32;
    for (Fragment<T>& left : slices) {
      for (auto& term : left.at) hold(term[0].at), hold(term[1].at);
    }
    if constexpr (kIsHalf<T>) {
      for (Sums& side : sums) hold(side.at);
      begin();
      for (int k = 0; k < kSlices * kSides; ++k) {
        issue(sums[k % kSides], slices[k / kSides], 0, operand + k * kOperandPieces<T>, 0);
      }
      finish();
      for (Sums& side : sums) hold(side.at);
    } else {
      auto& [left] = slices;
#pragma unroll
      for (int n = 0; n < kSides; ++n) {
        const uint64_t side = operand + n * kOperandPieces<T>;
        Sums slice;
        for (float& sum : slice.at) asm volatile("" : "=f"(sum));  // the first product overwrites
        if (tf32) {
          if (n == 0) left.fold();
          begin();
          issue<false>(slice, left, 1, side, 0);
          issue(slice, left, 0, side, 1), issue(slice, left, 0, side, 0);
          finish();
        } else {
          begin();
          issue<false>(slice, left, 2, side, 0);
          issue(slice, left, 0, side, 2), issue(slice, left, 1, side, 1);
          issue(slice, left, 1, side, 0);
          issue(slice, left, 0, side, 1), issue(slice, left, 0, side, 0);
          finish();
        }
        hold(slice.at);
        for (int i = 0; i < Sums::kCount; ++i) sums[n].at[i] += slice.at[i];
      }
    }
  }

  template <bool kAdd = true>
  static __device__ __forceinline__ void issue(Sums& sums, const Fragment<T>& left, int left_term,
                                               uint64_t right, int right_term) {
    right += right_term * kSlice;
    wgmma<T, kAlong, kAdd>(sums.at, left.at[left_term][0], right);
    wgmma<T, kAlong, true>(sums.at, left.at[left_term][1], right + kSlice / 2);
  }

  static __device__ __forceinline__ void begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  static __device__ __forceinline__ void finish() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  }

  // Keeps the compiler from moving work on the registers in between begin() and finish().
  template <class Register, int kCount>
  static __device__ __forceinline__ void hold(Register (&registers)[kCount]) {
    for (Register& value : registers) {
      if constexpr (std::is_same_v<Register, float>) {
        asm volatile("" : "+f"(value));
      } else {
        asm volatile("" : "+r"(value));
      }
    }
  }

  static __device__ __forceinline__ void add_by_warp(Sums (&sums)[1], Fragment<T>& left,
                                                     unsigned right, bool tf32) {
    if constexpr (!kIsHalf<T>) {
      if (tf32) left.fold();
    }
    right += threadIdx.x % kWarp * kPackBytes;
#pragma unroll
    for (int n = 0; n < kSide / kOctet; ++n, right += kOctetPieces<T> * kPackBytes) {
      Terms<T> terms;
      for (int t = 0; t < kTerms<T>; ++t) {
        terms[t] = load_squares<kAlong == Along::columns>(right + t * kSlice * kPackBytes);
      }
      const auto multiply = [&](float* to, int left_term, int right_term) {
        mma<T>(to, left.at[left_term][0], terms[right_term][0], terms[right_term][1]);
        mma<T>(to, left.at[left_term][1], terms[right_term][2], terms[right_term][3]);
      };
      if constexpr (kIsHalf<T>) {
        multiply(sums[0].at + 4 * n, 0, 0);
      } else {
        float slice[4] = {};
        if (!tf32) multiply(slice, 2, 0), multiply(slice, 0, 2), multiply(slice, 1, 1);
        multiply(slice, 1, 0), multiply(slice, 0, 1), multiply(slice, 0, 0);
        for (int i = 0; i < 4; ++i) sums[0].at[4 * n + i] += slice[i];
      }
    }
  }

  static __device__ __forceinline__ void add_without_tensor_cores(Sums (&sums)[1], Fragment<T> left,
                                                                  const Piece* right) {
    constexpr int kLow = kIsHalf<T> ? 0 : 1;  // the term with a float's low bits
    const auto element = [](std::uint32_t high, std::uint32_t low, int which) {
      return join_bits(high, kLow ? low : 0, which);
    };
    Sums slice;
#pragma unroll 1
    for (int square = 0; square < kSlice / kOctet; ++square, right += kOctet) {
#pragma unroll 1
      for (int lane = 0; lane < kQuad; ++lane) {
        std::uint32_t a[2][2];  // [row][term]
        for (int k = 0; k < 4; ++k) {
          a[k / 2][k % 2] = __shfl_sync(kAllLanes, left.at[k % 2 * kLow][0][k / 2], lane, kQuad);
        }
#pragma unroll
        for (int k = 0; k < 2 * Sums::kCount; ++k) {
          const int i = k / 2, inner = k % 2, column = i % 2;
          constexpr bool kByColumn = kAlong == Along::inner;
          const Piece* piece = right + i / 4 * kOctetPieces<T> +
                               (kByColumn ? 2 * quad_lane() + column : 2 * lane + inner);
          const int word = kByColumn ? lane : quad_lane();
          const float b =
              element(piece[0][word], piece[kLow * kSlice][word], kByColumn ? inner : column);
          slice.at[i] = fmaf(element(a[i / 2 % 2][0], a[i / 2 % 2][1], inner), b, slice.at[i]);
        }
      }
      // Registers have no run-time index, so the next square's move to the front.
      for (auto& term : left.at) {
        term[0] = {term[0][2], term[0][3], term[1][0], term[1][1]};
        term[1] = {term[1][2], term[1][3]};
      }
    }
    for (int i = 0; i < Sums::kCount; ++i) sums[0].at[i] += slice.at[i];
  }
};

}  // namespace pyops::cuda::deform
