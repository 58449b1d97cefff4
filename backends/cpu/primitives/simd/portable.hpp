// The primitives beneath Vec, for any processor. avx2.hpp and avx512.hpp overload those that their
// instruction set does better than the compiler.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "runtime/half.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace pyops::cpu::isa {

template <class T, int kCount>
struct RawOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
// The compiler's own vector type.
template <class T, int kCount>
using Raw = typename RawOf<T, kCount>::type;

template <class R>
using Lane = std::remove_cvref_t<decltype(R{}[0])>;
template <class R>
inline constexpr int kCountOf = sizeof(R) / sizeof(Lane<R>);
template <int kBytes>
using Signed = std::conditional_t<kBytes == 4, int32_t, int64_t>;

template <class R, class Function>
PYOPS_INLINE R generate(const Function& lane) {
  R result{};
  for (int i = 0; i < kCountOf<R>; ++i) result[i] = lane(i);
  return result;
}

// ---- Masks, as vectors whose lanes are all ones or all zeros ----

enum class Relation { less, less_equal, equal, not_equal };

template <Relation kRelation, class R>
PYOPS_INLINE auto compare(R a, R b) {
  using M = Raw<Signed<sizeof(Lane<R>)>, kCountOf<R>>;
  if constexpr (kRelation == Relation::less) return M(a < b);
  if constexpr (kRelation == Relation::less_equal) return M(a <= b);
  if constexpr (kRelation == Relation::equal) return M(a == b);
  if constexpr (kRelation == Relation::not_equal) return M(a != b);
}

template <class M, class R>
PYOPS_INLINE R blend(M mask, R yes, R no) {
  return R((mask & M(yes)) | (~mask & M(no)));
}

template <class M>
PYOPS_INLINE M both(M a, M b) {
  return a & b;
}
template <class M>
PYOPS_INLINE M either(M a, M b) {
  return a | b;
}
template <class M>
PYOPS_INLINE M invert(M mask) {
  return ~mask;
}

// AVX-512's masks are bits already.
PYOPS_INLINE unsigned bits(std::uint8_t mask) { return mask; }
PYOPS_INLINE unsigned bits(std::uint16_t mask) { return mask; }
template <class M>
PYOPS_INLINE unsigned bits(M mask) {
  unsigned result = 0;
  for (int i = 0; i < kCountOf<M>; ++i) result |= mask[i] & (1u << i);
  return result;
}

// ---- Arithmetic ----

template <class R>
PYOPS_INLINE R minimum(R a, R b) {
  return a < b ? a : b;
}
template <class R>
PYOPS_INLINE R maximum(R a, R b) {
  return a > b ? a : b;
}
template <class R>
PYOPS_INLINE R multiply_add(R a, R b, R c) {
  return a * b + c;
}

template <class R>
PYOPS_INLINE R magnitude(R value) {
  using Int = Signed<sizeof(Lane<R>)>;
  return R(Raw<Int, kCountOf<R>>(value) & std::numeric_limits<Int>::max());
}

// The values are those of x86's rounding immediates.
enum class Round { nearest = 8, down = 9, inward = 11 };

template <Round kRound, class R>
PYOPS_INLINE R round(R value) {
  using M = Raw<Signed<sizeof(Lane<R>)>, kCountOf<R>>;
  // From here up every number is whole, so a sum that lands there is rounded to even.
  const R whole = R{} + 1 / std::numeric_limits<Lane<R>>::epsilon(), one = R{} + 1;
  const R size = magnitude(value);
  R result = blend(M(size < whole), size + whole - whole, size);
  if constexpr (kRound == Round::inward) result -= R(M(result > size) & M(one));
  result = R(M(result) | (M(value) ^ M(size)));
  if constexpr (kRound == Round::down) result -= R(M(result > value) & M(one));
  return result;
}

// ---- Moving lanes ----

template <class R, class I>
PYOPS_INLINE R permute(R table, I index) {
  return generate<R>([&](int i) { return table[index[i] & (kCountOf<R> - 1)]; });
}
template <class R, class I>
PYOPS_INLINE R permute(R low, R high, I index) {
  const auto is_low = compare<Relation::equal>(index & kCountOf<R>, I{});
  return blend(is_low, permute(low, index), permute(high, index));
}

template <class R, class T>
PYOPS_INLINE R load_lanes(const T* source, int count) {
  R result{};
  for (int i = 0; i < kCountOf<R>; ++i) {
    if (i < count) result[i] = source[i];
  }
  return result;
}
template <class T, class R>
PYOPS_INLINE void store_lanes(T* destination, R value, int count) {
  for (int i = 0; i < kCountOf<R>; ++i) {
    if (i < count) destination[i] = value[i];
  }
}

// With more lanes, their branches are too many to repeat in every loop's tail.
inline constexpr int kMostInlinedLanes = 4;

// These are static so that the compiler knows which registers a call leaves alone.
template <class R, class T>
[[gnu::noinline]] static R load_many_lanes(const T* source, int count) {
  return load_lanes<R>(source, count);
}
template <class T, class R>
[[gnu::noinline]] static void store_many_lanes(T* destination, R value, int count) {
  store_lanes(destination, value, count);
}

template <class R, class T>
PYOPS_INLINE R load_first(const T* source, int count) {
  if constexpr (kCountOf<R> > kMostInlinedLanes)
    return load_many_lanes<R>(source, count);
  else
    return load_lanes<R>(source, count);
}
template <class T, class R>
PYOPS_INLINE void store_first(T* destination, R value, int count) {
  if constexpr (kCountOf<R> > kMostInlinedLanes)
    store_many_lanes(destination, value, count);
  else
    store_lanes(destination, value, count);
}

template <class T, class R>
PYOPS_INLINE void stream(T* destination, R value) {
  std::memcpy(destination, &value, sizeof value);
}

template <class T, class I, class M>
PYOPS_INLINE auto gather(const T* base, I index, M mask) {
  const unsigned wanted = bits(mask);
  return generate<Raw<T, kCountOf<I>>>([&](int i) { return wanted >> i & 1 ? base[index[i]] : 0; });
}

// 128 bits from pieces of kBytes at base + offsets[0], base + offsets[1], ... A piece of under 32
// bits is extended to that.
template <int kBytes, class T>
PYOPS_INLINE Raw<float, 4> load_pieces(const T* base, const int64_t* offsets) {
  const auto piece = [&]<class Piece>(Piece value, int i) {
    std::memcpy(&value, base + offsets[i], sizeof value);
    return value;
  };
  using Result = Raw<float, 4>;
  if constexpr (kBytes == 16) {
    return piece(Result{}, 0);
  } else if constexpr (kBytes == 8) {
    return Result(Raw<double, 2>{piece(0.0, 0), piece(0.0, 1)});
  } else {
    const std::conditional_t<kBytes == 4, int32_t,
                             std::conditional_t<kBytes == 2, std::uint16_t, std::uint8_t>>
        zero = 0;
    return Result(Raw<int32_t, 4>{piece(zero, 0), piece(zero, 1), piece(zero, 2), piece(zero, 3)});
  }
}

// Two vectors as one of twice the width.
template <class R>
auto join(R low, R high) = delete;
template <class R>
PYOPS_INLINE auto concatenate(R low, R high) {
  return [&]<int... kI>(std::integer_sequence<int, kI...>) {
    return __builtin_shufflevector(low, high, kI...);
  }(std::make_integer_sequence<int, 2 * kCountOf<R>>{});
}

// ---- Conversions ----

// To 32-bit integers from narrower ones, and back from those that fit.
template <class R>
PYOPS_INLINE auto extend(R value) {
  return __builtin_convertvector(value, Raw<int32_t, kCountOf<R>>);
}
template <class T, class R>
PYOPS_INLINE auto shorten(R value) {
  return __builtin_convertvector(value, Raw<T, kCountOf<R>>);
}

// ---- 128-bit instructions that every processor of an architecture has ----

using F4 = Raw<float, 4>;
using D2 = Raw<double, 2>;
using I4 = Raw<int32_t, 4>;
using H4 = Raw<std::uint16_t, 4>;

#if defined(__aarch64__)
PYOPS_INLINE F4 multiply_add(F4 a, F4 b, F4 c) { return vfmaq_f32(c, a, b); }
PYOPS_INLINE D2 multiply_add(D2 a, D2 b, D2 c) { return vfmaq_f64(c, a, b); }
PYOPS_INLINE unsigned bits(I4 mask) { return vaddvq_s32(mask & I4{1, 2, 4, 8}); }
template <Round kRound>
PYOPS_INLINE F4 round(F4 value) {
  return kRound == Round::nearest ? vrndnq_f32(value)
         : kRound == Round::down  ? vrndmq_f32(value)
                                  : vrndq_f32(value);
}
PYOPS_INLINE F4 from_half(H4 half) { return vcvt_f32_f16(vreinterpret_f16_u16(half)); }
PYOPS_INLINE H4 to_half(F4 value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }
#elif defined(__SSE2__)
PYOPS_INLINE F4 minimum(F4 a, F4 b) { return _mm_min_ps(a, b); }
PYOPS_INLINE F4 maximum(F4 a, F4 b) { return _mm_max_ps(a, b); }
PYOPS_INLINE unsigned bits(I4 mask) { return _mm_movemask_ps(F4(mask)); }
template <class T, class R>
  requires(sizeof(R) == 16)
PYOPS_INLINE void stream(T* destination, R value) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(destination), __m128i(value));
}
PYOPS_INLINE I4 extend(H4 value) {
  return I4(_mm_unpacklo_epi16(_mm_set_epi64x(0, std::bit_cast<int64_t>(value)), __m128i{}));
}
template <class T>
  requires(sizeof(T) == 2)
PYOPS_INLINE Raw<T, 4> shorten(I4 value) {
  // The instruction takes them as signed.
  const auto words = __m128i(std::is_signed_v<T> ? value : value << 16 >> 16);
  return std::bit_cast<Raw<T, 4>>(_mm_packs_epi32(words, words)[0]);
}
#endif

// ---- float16, where no instruction converts it ----

template <class R>
PYOPS_INLINE auto from_half(R half) {
  using F = Raw<float, kCountOf<R>>;
  using U = Raw<std::uint32_t, kCountOf<R>>;
  const U wide = U(extend(half));
  const F finite = F((wide & 0x7fff) << 13) * 0x1p112f;  // as in widen()
  return F(U(finite) | (U(finite >= 65536.0f) & 0x7f800000) | (wide & 0x8000) << 16);
}
template <class R>
PYOPS_INLINE auto to_half(R value) {
  using I = Raw<int32_t, kCountOf<R>>;
  // `anchor` is the power of two whose spacing in float is that of `size` in float16, so adding it
  // does the rounding, and leaves the significand in the low bits. For a subnormal it is 0.5.
  const R size = minimum(magnitude(value), R{} + 65536.0f);
  const I anchor = I(maximum(R(I(size) & 0x7f800000), R{} + 0x1p-14f) * 0x1p13f);
  const I half = I(size + R(anchor)) - anchor + ((anchor - I(R{} + 0.5f)) >> 13);
  const I sign = I(value) >> 16 & -0x8000, nan = value != value;  // All ones are a NaN too.
  return Raw<std::uint16_t, kCountOf<R>>(shorten<std::int16_t>(half | sign | nan));
}

}  // namespace pyops::cpu::isa
