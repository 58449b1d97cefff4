// The matrix product of a warpgroup: 64 x 64 sums, over a slice of 128 bytes along the inner axis.
//
// The left operand is in registers and the right one in shared memory. Hopper multiplies them with
// wgmma, other cards with mma, and those whose tensor cores lack the type with plain arithmetic.
//
// A float is split in two TF32 numbers, and three products give float32's accuracy. Tensor cores
// truncate as they add, which would bias a long sum, so each slice is summed from zero, small
// products first, and joins the total by an ordinary addition.
#pragma once

#include "cuda/deform_conv/plan.hpp"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace pyops::cuda::deform {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kWarpRows = 16;    // of a tile
inline constexpr int kSlicePieces = 8;  // a piece is 16 bytes

template <class T>
inline constexpr int kSliceDepth = kSlicePieces * kPackCount<T>;
template <class T>
inline constexpr int kSlicesPerTile = kTile / kSliceDepth<T>;
// A right operand is [term][piece][row] in pieces, where the terms are those of a split.
template <class T>
inline constexpr int kTerms = kIsHalf<T> ? 1 : 2;

#if __CUDA_ARCH__ >= 800
inline constexpr bool kAmpereCode = true;
#else
inline constexpr bool kAmpereCode = false;
#endif

using Piece = Pack<std::uint32_t, 4>;

// Four neighbouring lanes, a quad, hold rows quad_row() and quad_row() + 8 of a warpgroup's tile.
__device__ __forceinline__ int quad_lane() { return threadIdx.x % 4; }
__device__ __forceinline__ int quad_row() {
  return threadIdx.x % kWarpgroup / kWarp * kWarpRows + threadIdx.x % kWarp / 4;
}

// at[h][i][w] is word quad_lane() of piece 4 * i + w, in row quad_row() + 8 * h.
struct Fragment {
  Piece at[2][2];
};

// A lane that fills at[h][i] with the whole of piece quad_lane() + 4 * i has reordered the inner
// axis. This is the same exchange of positions in a slice, for the other side to undo it.
template <class T>
__device__ __forceinline__ int interleaved(int position) {
  constexpr int kPerWord = 4 / sizeof(T);
  const int word = position / kPerWord;
  return ((word & ~15) | (word & 3) << 2 | (word >> 2 & 3)) * kPerWord + position % kPerWord;
}

struct Sums {
  static constexpr int kCount = kTile * kTile / kWarpgroup;
  float at[kCount] = {};

  static __device__ __forceinline__ int row(int i) { return quad_row() + (i & 2) * 4; }
  static __device__ __forceinline__ int column(int i) {
    return i / 4 * 8 + 2 * quad_lane() + i % 2;
  }
};

// ---- Splitting ----

struct Split {
  Piece high, low;
};

// The low term has the float's sign, is 0 only if the float is, and infinite if the float is. All
// three products with an infinity thus agree with the true one. With `tf32`, `high` is all there
// is.
__device__ __forceinline__ Split split(Piece floats, bool tf32) {
  Split terms{floats, floats};
  if constexpr (kAmpereCode) {
    for (int w = 0; w < 4; ++w) {
      const float value = __uint_as_float(floats[w]);
      if (tf32) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(terms.high[w]) : "f"(value));
      } else {
        const float high = __uint_as_float(floats[w] & 0xffffe000u);
        const float low = fmaf(high, 0x1p-40f, value - high);
        terms.high[w] = __float_as_uint(high);
        terms.low[w] = __float_as_uint(isinf(value) ? value : low);
      }
    }
  }
  return terms;
}

// Stores a piece of a right operand whose pieces are `pitch` apart.
template <class T>
__device__ __forceinline__ void store_operand(Piece* at, int pitch, Piece piece, bool tf32) {
  if constexpr (kIsHalf<T>) {
    store_pack(at->at, piece);
  } else {
    const Split terms = split(piece, tf32);
    store_pack(at->at, terms.high);
    store_pack(at[kSlicePieces * pitch].at, terms.low);
  }
}

// The block's barrier between writing a right operand and multiplying by it.
template <bool kHopper>
__device__ __forceinline__ void publish_operand() {
  if constexpr (kHopper && kHopperCode) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// ---- Instructions ----

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of 16-bit elements. Each lane names one row.
template <bool kTransposed>
__device__ __forceinline__ Piece load_matrices(const void* row) {
  Piece p;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return p;
}

// An instruction's name must be a literal, so these two cannot be templates.
// clang-format off
#define PYOPS_MMA(SHAPE_AND_TYPES)                                                                \
  asm("mma.sync.aligned." SHAPE_AND_TYPES ".f32 "                                                 \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#define PYOPS_WGMMA(SHAPE_AND_TYPES, OPTIONS)                                                     \
  asm volatile(                                                                                   \
      "wgmma.mma_async.sync.aligned." SHAPE_AND_TYPES " "                                         \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "    \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                        \
      "{%32, %33, %34, %35}, %36, 1, 1, 1" OPTIONS ";"                                            \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),       \
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),   \
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]),             \
        "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]),             \
        "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
// clang-format on

template <class T>
__device__ __forceinline__ void mma(float* d, Piece a, std::uint32_t b0, std::uint32_t b1) {
  if constexpr (std::is_same_v<T, float>) {
    PYOPS_MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    PYOPS_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else if constexpr (kAmpereCode) {
    PYOPS_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    for (int k = 0; k < 2; ++k) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
    }
  }
}

template <class T>
__device__ __forceinline__ void wgmma(float* d, Piece a, uint64_t b) {
  if constexpr (std::is_same_v<T, float>) {
    PYOPS_WGMMA("m64n64k8.f32.tf32.tf32", "");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    PYOPS_WGMMA("m64n64k16.f32.bf16.bf16", ", 0");
  } else {
    PYOPS_WGMMA("m64n64k16.f32.f16.f16", ", 0");
  }
}

#undef PYOPS_MMA
#undef PYOPS_WGMMA

// ---- Products ----

// kPitch is the distance between two pieces of a row of the right operand.
template <class T, bool kHopper, int kPitch>
class Product {
 public:
  // sums[n] += left * (rows 64 * n and up of right). It is complete on return.
  template <int kTiles>
  static __device__ __forceinline__ void add(Sums (&sums)[kTiles], Fragment left,
                                             const Piece* right, bool tf32) {
    if constexpr (kIsHalf<T> || !kAmpereCode) {
      hold(left);
      for (Sums& tile : sums) hold(tile);
      begin();
      for (int n = 0; n < kTiles; ++n) issue(sums[n], left, right + n * kTile);
      finish();
      for (Sums& tile : sums) hold(tile);
    } else {
      Fragment high, low;
      for (int k = 0; k < 4; ++k) {
        const Split terms = split(left.at[k / 2][k % 2], tf32);
        high.at[k / 2][k % 2] = terms.high, low.at[k / 2][k % 2] = terms.low;
      }
      hold(high), hold(low);
#pragma unroll
      for (int n = 0; n < kTiles; ++n, right += kTile) {
        Sums slice;
        hold(slice);
        if (tf32) {
          begin();
          issue(slice, high, right);
          finish();
        } else {
          begin();
          issue(slice, low, right);
          issue(slice, high, right + kSlicePieces * kPitch);
          issue(slice, high, right);
          finish();
        }
        hold(slice);
        for (int i = 0; i < Sums::kCount; ++i) sums[n].at[i] += slice.at[i];
      }
    }
  }

 private:
  // The operand of one instruction, which takes two pieces.
  static __device__ __forceinline__ Piece step(const Fragment& left, int s) {
    const int i = s / 2, w = s % 2 * 2;
    return {left.at[0][i][w], left.at[1][i][w], left.at[0][i][w + 1], left.at[1][i][w + 1]};
  }

  static __device__ __forceinline__ void issue(Sums& sums, const Fragment& left,
                                               const Piece* right) {
    if constexpr (kHopper) {
      // In 16 bytes: the start, the step to the next piece, and that to the next 8 rows.
      const uint64_t descriptor =
          (shared_address(right) >> 4 & 0x3fff) | kPitch << 16 | uint64_t{8} << 32;
#pragma unroll
      for (int s = 0; s < 4; ++s) wgmma<T>(sums.at, step(left, s), descriptor + 2 * s * kPitch);
    } else if constexpr (kAmpereCode || std::is_same_v<T, Half>) {
      right += threadIdx.x % kWarp / 8 * kPitch + threadIdx.x % 8;
#pragma unroll
      for (int k = 0; k < 16; ++k) {
        const int i = k / 8, j = k % 8;
        const Piece b = load_matrices<false>(right + 4 * i * kPitch + 8 * j);
        mma<T>(sums.at + 4 * j, step(left, 2 * i), b[0], b[1]);
        mma<T>(sums.at + 4 * j, step(left, 2 * i + 1), b[2], b[3]);
      }
    } else {
      issue_without_tensor_cores(sums, left, right);
    }
  }

  static __device__ __forceinline__ void issue_without_tensor_cores(Sums& sums, Fragment left,
                                                                    const Piece* right) {
    using Elements = Pack<T, 4 / sizeof(T)>;
    Sums slice;
#pragma unroll 1
    for (int p = 0; p < kSlicePieces; ++p, right += kPitch) {
#pragma unroll 1
      for (int w = 0; w < 4; ++w) {
        const auto upper = __shfl_sync(kAllLanes, left.at[0][0][0], w, 4);
        const auto lower = __shfl_sync(kAllLanes, left.at[1][0][0], w, 4);
#pragma unroll
        for (int i = 0; i < Sums::kCount; ++i) {
          const auto a = widen(reinterpret<Elements>(i & 2 ? lower : upper));
          const auto b = widen(reinterpret<Elements>(right[Sums::column(i)][w]));
          for (int e = 0; e < 4 / sizeof(T); ++e) slice.at[i] = fmaf(a[e], b[e], slice.at[i]);
        }
      }
      // Registers have no run-time index, so the next piece's word moves to the front.
      for (auto& row : left.at) {
        row[0] = {row[0][1], row[0][2], row[0][3], row[1][0]};
        row[1] = {row[1][1], row[1][2], row[1][3]};
      }
    }
    for (int i = 0; i < Sums::kCount; ++i) sums.at[i] += slice.at[i];
  }

  static __device__ __forceinline__ void begin() {
    if constexpr (kHopper) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  static __device__ __forceinline__ void finish() {
    if constexpr (kHopper) {
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::
                       : "memory");
    }
  }

  // These keep the compiler from moving work on a register in between begin() and finish().
  static __device__ __forceinline__ void hold(Sums& sums) {
    if constexpr (kHopper) {
      for (float& sum : sums.at) asm volatile("" : "+f"(sum));
    }
  }

  static __device__ __forceinline__ void hold(Fragment& left) {
    if constexpr (kHopper) {
      for (int k = 0; k < 16; ++k) asm volatile("" : "+r"(left.at[k / 8][k / 4 % 2][k % 4]));
    }
  }
};

}  // namespace pyops::cuda::deform
