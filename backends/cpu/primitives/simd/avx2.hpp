// The primitives of portable.hpp, on 256 bits with AVX2, FMA and F16C.
#pragma once

#include "cpu/primitives/simd/portable.hpp"

namespace pyops::cpu::isa {

using F8 = Raw<float, 8>;
using D4 = Raw<double, 4>;
using I8 = Raw<int32_t, 8>;
using L4 = Raw<int64_t, 4>;

PYOPS_INLINE F8 blend(I8 mask, F8 yes, F8 no) { return _mm256_blendv_ps(no, yes, F8(mask)); }
PYOPS_INLINE D4 blend(L4 mask, D4 yes, D4 no) { return _mm256_blendv_pd(no, yes, D4(mask)); }
PYOPS_INLINE unsigned bits(I8 mask) { return _mm256_movemask_ps(F8(mask)); }
PYOPS_INLINE unsigned bits(L4 mask) { return _mm256_movemask_pd(D4(mask)); }

PYOPS_INLINE F8 minimum(F8 a, F8 b) { return _mm256_min_ps(a, b); }
PYOPS_INLINE D4 minimum(D4 a, D4 b) { return _mm256_min_pd(a, b); }
PYOPS_INLINE F8 maximum(F8 a, F8 b) { return _mm256_max_ps(a, b); }
PYOPS_INLINE D4 maximum(D4 a, D4 b) { return _mm256_max_pd(a, b); }
PYOPS_INLINE F8 multiply_add(F8 a, F8 b, F8 c) { return _mm256_fmadd_ps(a, b, c); }
PYOPS_INLINE D4 multiply_add(D4 a, D4 b, D4 c) { return _mm256_fmadd_pd(a, b, c); }
PYOPS_INLINE F4 multiply_add(F4 a, F4 b, F4 c) { return _mm_fmadd_ps(a, b, c); }

template <Round kRound>
PYOPS_INLINE F8 round(F8 value) {
  return _mm256_round_ps(value, int(kRound));
}
template <Round kRound>
PYOPS_INLINE D4 round(D4 value) {
  return _mm256_round_pd(value, int(kRound));
}

template <class R>
PYOPS_INLINE R permute(R table, I8 index) {
  return R(_mm256_permutevar8x32_ps(F8(table), __m256i(index)));
}
template <class R>
PYOPS_INLINE R permute(R table, L4 index) {
  const I8 low = I8(_mm256_shuffle_epi32(__m256i(index + index), 0xa0));
  return permute(table, low + I8{0, 1, 0, 1, 0, 1, 0, 1});
}
template <class R>
PYOPS_INLINE R permute(R low, R high, I8 index) {
  return R(_mm256_blendv_ps(F8(permute(low, index)), F8(permute(high, index)), F8(index << 28)));
}
template <class R>
PYOPS_INLINE R permute(R low, R high, L4 index) {
  return R(blend(index << 61, D4(permute(high, index)), D4(permute(low, index))));
}

PYOPS_INLINE F8 join(F4 low, F4 high) { return _mm256_set_m128(high, low); }

template <class T>
PYOPS_INLINE __m256i first_lanes(int count) {
  return __m256i(I8{0, 1, 2, 3, 4, 5, 6, 7} < count * int{sizeof(T) / 4});
}
template <class R, class T>
  requires(sizeof(R) == 32 && sizeof(T) >= 4)
PYOPS_INLINE R load_first(const T* source, int count) {
  return R(_mm256_maskload_epi32(reinterpret_cast<const int*>(source), first_lanes<T>(count)));
}
template <class T, class R>
  requires(sizeof(R) == 32 && sizeof(T) >= 4)
PYOPS_INLINE void store_first(T* destination, R value, int count) {
  _mm256_maskstore_epi32(reinterpret_cast<int*>(destination), first_lanes<T>(count),
                         __m256i(value));
}
template <class T, class R>
  requires(sizeof(R) == 32)
PYOPS_INLINE void stream(T* destination, R value) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(destination), __m256i(value));
}

template <class T>
  requires(sizeof(T) == 4)
PYOPS_INLINE auto gather(const T* base, I8 index, I8 mask) {
  return Raw<T, 8>(_mm256_mask_i32gather_epi32(__m256i{}, reinterpret_cast<const int*>(base),
                                               __m256i(index), __m256i(mask), 4));
}

PYOPS_INLINE I8 extend(Raw<std::uint8_t, 8> value) {
  return I8(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(value))));
}
PYOPS_INLINE I8 extend(Raw<std::int8_t, 8> value) {
  return I8(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(value))));
}
PYOPS_INLINE I8 extend(Raw<std::uint16_t, 8> value) {
  return I8(_mm256_cvtepu16_epi32(__m128i(value)));
}
PYOPS_INLINE I8 extend(Raw<std::int16_t, 8> value) {
  return I8(_mm256_cvtepi16_epi32(__m128i(value)));
}

template <class T>
PYOPS_INLINE Raw<T, 8> shorten(I8 value) {
  const __m128i low = _mm256_castsi256_si128(__m256i(value));
  const __m128i high = _mm256_extracti128_si256(__m256i(value), 1);
  const bool is_signed = std::is_signed_v<T>;
  const __m128i words = is_signed ? _mm_packs_epi32(low, high) : _mm_packus_epi32(low, high);
  if constexpr (sizeof(T) == 2) {
    return Raw<T, 8>(words);
  } else {
    const __m128i bytes =
        is_signed ? _mm_packs_epi16(words, words) : _mm_packus_epi16(words, words);
    return std::bit_cast<Raw<T, 8>>(bytes[0]);
  }
}

PYOPS_INLINE F8 from_half(Raw<std::uint16_t, 8> half) { return _mm256_cvtph_ps(__m128i(half)); }
PYOPS_INLINE auto to_half(F8 value) {
  return Raw<std::uint16_t, 8>(_mm256_cvtps_ph(value, int(Round::nearest)));
}

}  // namespace pyops::cpu::isa
