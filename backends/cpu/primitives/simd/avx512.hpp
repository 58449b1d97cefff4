// The primitives of portable.hpp, on 512 bits with AVX-512 F, BW, DQ and VL. Masks have a bit a
// lane, and live in the k registers.
//
// Where an intrinsic has a zero-masking form, that is used with a full mask: it is the same
// instruction, and gcc 12 warns about the plain one's undefined source.
#pragma once

#include "cpu/primitives/simd/avx2.hpp"

namespace pyops::cpu::isa {

using F16 = Raw<float, 16>;
using D8 = Raw<double, 8>;
using I16 = Raw<int32_t, 16>;
using L8 = Raw<int64_t, 8>;

template <Relation kRelation, class R>
  requires(sizeof(R) == 64)
PYOPS_INLINE auto compare(R a, R b) {
  constexpr int kReals[] = {_CMP_LT_OQ, _CMP_LE_OQ, _CMP_EQ_OQ, _CMP_NEQ_UQ};
  constexpr int kWholes[] = {_MM_CMPINT_LT, _MM_CMPINT_LE, _MM_CMPINT_EQ, _MM_CMPINT_NE};
  constexpr int kReal = kReals[int(kRelation)], kWhole = kWholes[int(kRelation)];
  using T = Lane<R>;
  const __m512i x = __m512i(a), y = __m512i(b);
  if constexpr (std::is_same_v<T, float>) return _mm512_cmp_ps_mask(a, b, kReal);
  if constexpr (std::is_same_v<T, double>) return _mm512_cmp_pd_mask(a, b, kReal);
  if constexpr (std::is_same_v<T, int32_t>) return _mm512_cmp_epi32_mask(x, y, kWhole);
  if constexpr (std::is_same_v<T, int64_t>) return _mm512_cmp_epi64_mask(x, y, kWhole);
  if constexpr (std::is_same_v<T, std::uint32_t>) return _mm512_cmp_epu32_mask(x, y, kWhole);
  if constexpr (std::is_same_v<T, uint64_t>) return _mm512_cmp_epu64_mask(x, y, kWhole);
}

PYOPS_INLINE F16 blend(__mmask16 mask, F16 yes, F16 no) {
  return _mm512_mask_mov_ps(no, mask, yes);
}
PYOPS_INLINE D8 blend(__mmask8 mask, D8 yes, D8 no) { return _mm512_mask_mov_pd(no, mask, yes); }
template <class R>
PYOPS_INLINE R blend(__mmask16 mask, R yes, R no) {
  return R(_mm512_mask_mov_epi32(__m512i(no), mask, __m512i(yes)));
}
template <class R>
PYOPS_INLINE R blend(__mmask8 mask, R yes, R no) {
  return R(_mm512_mask_mov_epi64(__m512i(no), mask, __m512i(yes)));
}

PYOPS_INLINE __mmask16 both(__mmask16 a, __mmask16 b) { return _kand_mask16(a, b); }
PYOPS_INLINE __mmask8 both(__mmask8 a, __mmask8 b) { return _kand_mask8(a, b); }
PYOPS_INLINE __mmask16 either(__mmask16 a, __mmask16 b) { return _kor_mask16(a, b); }
PYOPS_INLINE __mmask8 either(__mmask8 a, __mmask8 b) { return _kor_mask8(a, b); }
PYOPS_INLINE __mmask16 invert(__mmask16 mask) { return _knot_mask16(mask); }
PYOPS_INLINE __mmask8 invert(__mmask8 mask) { return _knot_mask8(mask); }

PYOPS_INLINE F16 minimum(F16 a, F16 b) { return _mm512_maskz_min_ps(-1, a, b); }
PYOPS_INLINE D8 minimum(D8 a, D8 b) { return _mm512_maskz_min_pd(-1, a, b); }
PYOPS_INLINE F16 maximum(F16 a, F16 b) { return _mm512_maskz_max_ps(-1, a, b); }
PYOPS_INLINE D8 maximum(D8 a, D8 b) { return _mm512_maskz_max_pd(-1, a, b); }
PYOPS_INLINE F16 multiply_add(F16 a, F16 b, F16 c) { return _mm512_fmadd_ps(a, b, c); }
PYOPS_INLINE D8 multiply_add(D8 a, D8 b, D8 c) { return _mm512_fmadd_pd(a, b, c); }

template <Round kRound>
PYOPS_INLINE F16 round(F16 value) {
  return _mm512_maskz_roundscale_ps(-1, value, int(kRound));
}
template <Round kRound>
PYOPS_INLINE D8 round(D8 value) {
  return _mm512_maskz_roundscale_pd(-1, value, int(kRound));
}

template <class R>
PYOPS_INLINE R permute(R table, I16 index) {
  return R(_mm512_maskz_permutexvar_ps(-1, __m512i(index), F16(table)));
}
template <class R>
PYOPS_INLINE R permute(R table, L8 index) {
  return R(_mm512_maskz_permutexvar_pd(-1, __m512i(index), D8(table)));
}
template <class R>
PYOPS_INLINE R permute(R low, R high, I16 index) {
  return R(_mm512_permutex2var_ps(F16(low), __m512i(index), F16(high)));
}
template <class R>
PYOPS_INLINE R permute(R low, R high, L8 index) {
  return R(_mm512_permutex2var_pd(D8(low), __m512i(index), D8(high)));
}

PYOPS_INLINE F16 join(F8 low, F8 high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}

// Lanes of 4 and 8 bytes move as words of 4, and narrower ones as bytes. avx2.hpp has the 32-byte
// vectors of the former.
template <class T>
PYOPS_INLINE unsigned first_units(int count) {
  return (uint64_t{1} << count * (sizeof(T) < 4 ? sizeof(T) : sizeof(T) / 4)) - 1;
}
template <class R, class T>
  requires(sizeof(T) < 4 ? sizeof(R) == 16 || sizeof(R) == 32 : sizeof(R) == 64)
PYOPS_INLINE R load_first(const T* source, int count) {
  const unsigned mask = first_units<T>(count);
  if constexpr (sizeof(R) == 64) return R(_mm512_maskz_loadu_epi32(mask, source));
  if constexpr (sizeof(R) == 32) return R(_mm256_maskz_loadu_epi8(mask, source));
  if constexpr (sizeof(R) == 16) return R(_mm_maskz_loadu_epi8(mask, source));
}
template <class T, class R>
  requires(sizeof(T) < 4 ? sizeof(R) == 16 || sizeof(R) == 32 : sizeof(R) == 64)
PYOPS_INLINE void store_first(T* destination, R value, int count) {
  const unsigned mask = first_units<T>(count);
  if constexpr (sizeof(R) == 64) _mm512_mask_storeu_epi32(destination, mask, __m512i(value));
  if constexpr (sizeof(R) == 32) _mm256_mask_storeu_epi8(destination, mask, __m256i(value));
  if constexpr (sizeof(R) == 16) _mm_mask_storeu_epi8(destination, mask, __m128i(value));
}
template <class T, class R>
  requires(sizeof(R) == 64)
PYOPS_INLINE void stream(T* destination, R value) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(destination), __m512i(value));
}

template <class T>
  requires(sizeof(T) == 4)
PYOPS_INLINE auto gather(const T* base, I16 index, __mmask16 mask) {
  return Raw<T, 16>(_mm512_mask_i32gather_epi32(__m512i{}, mask, __m512i(index), base, 4));
}
template <class T>
  requires(sizeof(T) == 8)
PYOPS_INLINE auto gather(const T* base, L8 index, __mmask8 mask) {
  return Raw<T, 8>(_mm512_mask_i64gather_epi64(__m512i{}, mask, __m512i(index), base, 8));
}

PYOPS_INLINE I16 extend(Raw<std::uint8_t, 16> value) {
  return I16(_mm512_maskz_cvtepu8_epi32(-1, __m128i(value)));
}
PYOPS_INLINE I16 extend(Raw<std::int8_t, 16> value) {
  return I16(_mm512_maskz_cvtepi8_epi32(-1, __m128i(value)));
}
PYOPS_INLINE I16 extend(Raw<std::uint16_t, 16> value) {
  return I16(_mm512_maskz_cvtepu16_epi32(-1, __m256i(value)));
}
PYOPS_INLINE I16 extend(Raw<std::int16_t, 16> value) {
  return I16(_mm512_maskz_cvtepi16_epi32(-1, __m256i(value)));
}

template <class T>
PYOPS_INLINE Raw<T, 16> shorten(I16 value) {
  if constexpr (sizeof(T) == 2) return Raw<T, 16>(_mm512_maskz_cvtepi32_epi16(-1, __m512i(value)));
  if constexpr (sizeof(T) == 1) return Raw<T, 16>(_mm512_maskz_cvtepi32_epi8(-1, __m512i(value)));
}

PYOPS_INLINE F16 from_half(Raw<std::uint16_t, 16> half) {
  return _mm512_maskz_cvtph_ps(-1, __m256i(half));
}
PYOPS_INLINE auto to_half(F16 value) {
  return Raw<std::uint16_t, 16>(_mm512_maskz_cvtps_ph(-1, value, int(Round::nearest)));
}

}  // namespace pyops::cpu::isa
