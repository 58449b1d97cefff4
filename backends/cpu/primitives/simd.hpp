// Vectors as wide as this module's instruction set, for kernels that do not know the width.
//
// The lanes are float, double, or 32- or 64-bit integers. A Vec<float> or Vec<double> is a lane
// type for ops/sampling.hpp. Its functions are found by argument, so they hide no scalar ones.
#pragma once

#include <algorithm>
#include <utility>

#if defined(__AVX512F__)
#include "cpu/primitives/simd/avx512.hpp"
#elif defined(__AVX2__)
#include "cpu/primitives/simd/avx2.hpp"
#else
#include "cpu/primitives/simd/portable.hpp"
#endif

namespace pyops::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

// One truth value a lane. All vectors with lanes of kBytes share it.
template <int kBytes>
struct LaneMask {
  using Lanes = isa::Raw<isa::Signed<kBytes>, kVectorBytes / kBytes>;
  decltype(isa::compare<isa::Relation::less>(Lanes{}, Lanes{})) raw;

  // Lane i is bit i.
  PYOPS_INLINE unsigned bits() const { return isa::bits(raw); }

  friend PYOPS_INLINE LaneMask operator&(LaneMask a, LaneMask b) {
    return {isa::both(a.raw, b.raw)};
  }
  friend PYOPS_INLINE LaneMask operator|(LaneMask a, LaneMask b) {
    return {isa::either(a.raw, b.raw)};
  }
  friend PYOPS_INLINE LaneMask operator!(LaneMask a) { return {isa::invert(a.raw)}; }
  friend PYOPS_INLINE bool any(LaneMask a) { return a.bits() != 0; }
  friend PYOPS_INLINE bool all(LaneMask a) { return a.bits() == (1u << kVectorBytes / kBytes) - 1; }
};

template <class T>
struct Vec {
  static constexpr int kSize = kLanes<T>;
  using Lane = T;
  using Raw = isa::Raw<T, kSize>;
  using Mask = LaneMask<sizeof(T)>;
  using Index = Vec<isa::Signed<sizeof(T)>>;

  Raw raw;

  Vec() = default;
  PYOPS_INLINE Vec(Raw lanes) : raw(lanes) {}
  PYOPS_INLINE Vec(T value) : raw(value - Raw{}) {}

  // 0, 1, 2, ...
  static PYOPS_INLINE Vec iota() {
    return []<int... kI>(std::integer_sequence<int, kI...>) {
      return Raw{T(kI)...};
    }(std::make_integer_sequence<int, kSize>{});
  }
  // The first `count` lanes.
  static PYOPS_INLINE Mask first(int count) { return Index::iota() < Index(count); }

  PYOPS_INLINE T operator[](int lane) const { return raw[lane]; }

  // ---- Memory ----
  //
  // Elements may be of any real type, the half types included, and need no alignment. A floating
  // lane is rounded to even when it is stored, and saturates an 8- or 16-bit integer. The forms
  // with a `count`, from 0 to kSize, touch no memory past it. Lanes that are not loaded are 0.

  template <class S>
  static PYOPS_INLINE Vec load(const S* source) {
    Stored<S> stored;
    std::memcpy(&stored, source, sizeof stored);
    return decode<S>(stored);
  }
  template <class S>
  static PYOPS_INLINE Vec load(const S* source, int count) {
    return decode<S>(isa::load_first<Stored<S>>(reinterpret_cast<const Bits<S>*>(source), count));
  }
  template <class S>
  static PYOPS_INLINE Vec gather(const S* base, Index index, Mask mask) {
    return decode<S>(isa::gather(reinterpret_cast<const Bits<S>*>(base), index.raw, mask.raw));
  }

  template <class S>
  PYOPS_INLINE void store(S* destination) const {
    // Unlike memcpy, this tells the compiler that only elements of this type change.
    typedef isa::Raw<Bits<S>, std::min(kSize, kLanes<S>)> Unaligned __attribute__((aligned(1)));
    Unaligned* const registers = reinterpret_cast<Unaligned*>(destination);
    const Stored<S> stored = encode<S>();
    if constexpr (sizeof(S) > sizeof(T)) {
      // gcc would pass a value of two registers through the stack, in small pieces.
      [&]<int... kI>(std::integer_sequence<int, kI...>) __attribute__((always_inline)) {
        registers[0] = __builtin_shufflevector(stored, stored, kI...);
        registers[1] = __builtin_shufflevector(stored, stored, (kI + kLanes<S>)...);
      }(std::make_integer_sequence<int, kLanes<S>>{});
    } else {
      *registers = stored;
    }
  }
  template <class S>
  PYOPS_INLINE void store(S* destination, int count) const {
    isa::store_first(reinterpret_cast<Bits<S>*>(destination), encode<S>(), count);
  }
  // Bypasses the caches. `destination` is aligned to the kSize elements.
  template <class S>
  PYOPS_INLINE void stream(S* destination) const {
    isa::stream(destination, encode<S>());
  }
  // The same for this vector and the `next`, whose elements together fill one register.
  template <class S>
  PYOPS_INLINE void stream(S* destination, Vec next) const {
    isa::stream(destination, isa::concatenate(encode<S>(), next.encode<S>()));
  }

  // Elements as they lie in memory, and their conversions.
  template <class S>
  using Bits = std::conditional_t<kIsHalf<S>, std::uint16_t, S>;
  template <class S>
  using Stored = isa::Raw<Bits<S>, kSize>;

  template <class S>
  static PYOPS_INLINE Vec decode(Stored<S> stored) {
    if constexpr (std::is_same_v<S, Half>) {
      return __builtin_convertvector(isa::from_half(stored), Raw);
    } else if constexpr (std::is_same_v<S, BFloat16>) {
      return __builtin_convertvector(Stored<float>(isa::extend(stored) << 16), Raw);
    } else if constexpr (sizeof(S) < 4) {
      return __builtin_convertvector(isa::extend(stored), Raw);
    } else {
      return __builtin_convertvector(stored, Raw);
    }
  }

  template <class S>
  PYOPS_INLINE Stored<S> encode() const {
    if constexpr (std::is_same_v<S, Half>) {
      return isa::to_half(encode<float>());
    } else if constexpr (std::is_same_v<S, BFloat16>) {
      const auto value = encode<float>();
      const auto bits = Stored<std::uint32_t>(value);
      // A NaN becomes all ones, which is still a NaN.
      const auto rounded = Stored<int32_t>(bits + 0x7fff + (bits >> 16 & 1)) | (value != value);
      return Stored<S>(isa::shorten<std::int16_t>(rounded >> 16));
    } else if constexpr (sizeof(S) < 4 && std::is_floating_point_v<T>) {
      using Limits = std::numeric_limits<S>;
      const Vec whole = rint(clip(*this, Limits::min(), Limits::max()));
      return isa::shorten<S>(__builtin_convertvector(whole.raw, Stored<int32_t>));
    } else if constexpr (sizeof(S) < 4) {  // The lanes must fit.
      return isa::shorten<S>(__builtin_convertvector(raw, Stored<int32_t>));
    } else {
      return __builtin_convertvector(raw, Stored<S>);
    }
  }

  // ---- Arithmetic ----

  friend PYOPS_INLINE Vec operator-(Vec a) { return -a.raw; }
  friend PYOPS_INLINE Vec operator+(Vec a, Vec b) { return a.raw + b.raw; }
  friend PYOPS_INLINE Vec operator-(Vec a, Vec b) { return a.raw - b.raw; }
  friend PYOPS_INLINE Vec operator*(Vec a, Vec b) { return a.raw * b.raw; }
  friend PYOPS_INLINE Vec operator/(Vec a, Vec b) { return a.raw / b.raw; }
  friend PYOPS_INLINE Vec operator&(Vec a, Vec b) { return a.raw & b.raw; }
  friend PYOPS_INLINE Vec operator|(Vec a, Vec b) { return a.raw | b.raw; }
  friend PYOPS_INLINE Vec operator<<(Vec a, int shift) { return a.raw << shift; }
  friend PYOPS_INLINE Vec operator>>(Vec a, int shift) { return a.raw >> shift; }
  PYOPS_INLINE Vec& operator+=(Vec other) { return *this = *this + other; }
  PYOPS_INLINE Vec& operator*=(Vec other) { return *this = *this * other; }

  friend PYOPS_INLINE Mask operator<(Vec a, Vec b) { return holds<isa::Relation::less>(a, b); }
  friend PYOPS_INLINE Mask operator<=(Vec a, Vec b) {
    return holds<isa::Relation::less_equal>(a, b);
  }
  friend PYOPS_INLINE Mask operator>(Vec a, Vec b) { return b < a; }
  friend PYOPS_INLINE Mask operator>=(Vec a, Vec b) { return b <= a; }
  friend PYOPS_INLINE Mask operator==(Vec a, Vec b) { return holds<isa::Relation::equal>(a, b); }
  friend PYOPS_INLINE Mask operator!=(Vec a, Vec b) {
    return holds<isa::Relation::not_equal>(a, b);
  }
  friend PYOPS_INLINE bool has_nan(Vec a) { return any(a != a); }
  friend PYOPS_INLINE Vec select(Mask mask, Vec yes, Vec no) {
    return isa::blend(mask.raw, yes.raw, no.raw);
  }

  // a * b + c, rounded once if the instruction set can.
  friend PYOPS_INLINE Vec fma(Vec a, Vec b, Vec c) {
    return isa::multiply_add(a.raw, b.raw, c.raw);
  }
  // If either is NaN, these give `b`.
  friend PYOPS_INLINE Vec min(Vec a, Vec b) { return isa::minimum(a.raw, b.raw); }
  friend PYOPS_INLINE Vec max(Vec a, Vec b) { return isa::maximum(a.raw, b.raw); }
  friend PYOPS_INLINE Vec clip(Vec a, Vec low, Vec high) { return min(max(a, low), high); }
  friend PYOPS_INLINE Vec fabs(Vec a) { return isa::magnitude(a.raw); }
  friend PYOPS_INLINE Vec floor(Vec a) { return isa::round<isa::Round::down>(a.raw); }
  friend PYOPS_INLINE Vec rint(Vec a) { return isa::round<isa::Round::nearest>(a.raw); }
  friend PYOPS_INLINE Vec trunc(Vec a) { return isa::round<isa::Round::inward>(a.raw); }
  // Of whole numbers below 2^51.
  friend PYOPS_INLINE Index to_index(Vec a) {
    if constexpr (std::is_same_v<T, double> && kVectorBytes == 32) {
      // AVX2 has no such conversion. Beside this number, the low bits of a sum count ones.
      const Raw anchor = Vec(0x1.8p52).raw;
      return typename Index::Raw(a.raw + anchor) - typename Index::Raw(anchor);
    }
    return __builtin_convertvector(a.raw, typename Index::Raw);
  }

  // Lane i is table[index[i]]. Indices count modulo the length of the table.
  friend PYOPS_INLINE Vec permute(Vec table, Index index) {
    return isa::permute(table.raw, index.raw);
  }
  friend PYOPS_INLINE Vec permute(Vec low, Vec high, Index index) {
    return isa::permute(low.raw, high.raw, index.raw);
  }

 private:
  template <isa::Relation kRelation>
  static PYOPS_INLINE Mask holds(Vec a, Vec b) {
    return {isa::compare<kRelation>(a.raw, b.raw)};
  }
};

// The same values, or the same bits, in another type of the same size.
template <class To, class From>
PYOPS_INLINE Vec<To> convert(Vec<From> value) {
  return __builtin_convertvector(value.raw, typename Vec<To>::Raw);
}
template <class To, class From>
PYOPS_INLINE Vec<To> reinterpret(Vec<From> value) {
  return typename Vec<To>::Raw(value.raw);
}

template <class Sequence>
struct Unroller;
template <int... kI>
struct Unroller<std::integer_sequence<int, kI...>> {
  template <class Body>
  PYOPS_INLINE void operator()(const Body& body) const {
    (body(std::integral_constant<int, kI>{}), ...);
  }
};
// unroll<kCount>(body) calls body(i) for each i below kCount, with i a compile-time constant.
template <int kCount>
inline constexpr Unroller<std::make_integer_sequence<int, kCount>> unroll{};

// ---- Fixed shuffles ----

template <class Pick, class T, int... kI>
PYOPS_INLINE Vec<T> pick_lanes(Vec<T> a, Vec<T> b, std::integer_sequence<int, kI...>) {
  return __builtin_shufflevector(a.raw, b.raw, Pick{}(kI)...);
}
// Lane i is lane pick(i) of `a` followed by `b`. `pick` is a lambda that captures nothing.
template <class T, class Pick>
PYOPS_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, Pick) {
  return pick_lanes<Pick>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// Combines all lanes, pairwise.
template <class T, class Combine, int kDistance = kLanes<T> / 2>
PYOPS_INLINE T reduce(Vec<T> value, const Combine& combine) {
  value = combine(value, shuffle(value, value, [](int i) { return i ^ kDistance; }));
  if constexpr (kDistance == 1)
    return value[0];
  else
    return reduce<T, Combine, kDistance / 2>(value, combine);
}
template <class T>
PYOPS_INLINE T reduce_sum(Vec<T> value) {
  return reduce(value, [](Vec<T> a, Vec<T> b) { return a + b; });
}
template <class T>
PYOPS_INLINE T reduce_min(Vec<T> value) {
  return reduce(value, [](Vec<T> a, Vec<T> b) { return min(a, b); });
}
template <class T>
PYOPS_INLINE T reduce_max(Vec<T> value) {
  return reduce(value, [](Vec<T> a, Vec<T> b) { return max(a, b); });
}

// In place, from x0 y0 x1 y1 ... to x0 x1 ... and y0 y1 ..., and back.
template <class T>
PYOPS_INLINE void deinterleave(Vec<T> (&v)[2]) {
  const Vec<T> a = v[0], b = v[1];
  v[0] = shuffle(a, b, [](int i) { return 2 * i; });
  v[1] = shuffle(a, b, [](int i) { return 2 * i + 1; });
}
template <class T>
PYOPS_INLINE void interleave(Vec<T> (&v)[2]) {
  constexpr int kN = kLanes<T>;
  const Vec<T> x = v[0], y = v[1];
  v[0] = shuffle(x, y, [](int i) { return i / 2 + i % 2 * kN; });
  v[1] = shuffle(x, y, [](int i) { return i / 2 + i % 2 * kN + kN / 2; });
}

// The same for triples. The width is no multiple of 3, so each lane holds a component in just one
// of the three vectors: two blends collect it, and one permutation puts it in order.
template <int kPart, class T>
PYOPS_INLINE Vec<T> component_of(const Vec<T> (&v)[3]) {
  constexpr int kN = kLanes<T>;
  Vec<T> mixed = shuffle(v[0], v[1], [](int i) { return (i + kN) % 3 == kPart ? i + kN : i; });
  mixed = shuffle(mixed, v[2], [](int i) { return (i + 2 * kN) % 3 == kPart ? i + kN : i; });
  return shuffle(mixed, mixed, [](int i) { return (3 * i + kPart) % kN; });
}
template <class T>
PYOPS_INLINE void deinterleave(Vec<T> (&v)[3]) {
  const Vec<T> x = component_of<0>(v), y = component_of<1>(v), z = component_of<2>(v);
  v[0] = x, v[1] = y, v[2] = z;
}
template <class T>
PYOPS_INLINE void interleave(Vec<T> (&v)[3]) {
  constexpr int kN = kLanes<T>;
  Vec<T> placed[3];
  unroll<3>([&]<class Part>(Part part) {
    // 11 is the inverse of 3, modulo any width.
    placed[part] = shuffle(v[part], v[part], [](int i) { return (i + kN - Part{}) * 11 % kN; });
  });
  unroll<3>([&]<class Part>(Part part) {
    const Vec<T> mixed = shuffle(placed[0], placed[1],
                                 [](int i) { return (i + Part{} * kN) % 3 == 1 ? i + kN : i; });
    v[part] =
        shuffle(mixed, placed[2], [](int i) { return (i + Part{} * kN) % 3 == 2 ? i + kN : i; });
  });
}

// One of the log2(width) steps of a transposition, on two rows that are kDistance apart. Steps go
// from far to near. Those within 128 bits interleave, and the others swap blocks, since every
// instruction set does these in one instruction.
template <int kDistance, class T>
PYOPS_INLINE void exchange(Vec<T>& a, Vec<T>& b) {
  constexpr int kN = kLanes<T>, kBlock = 16 / sizeof(T);
  const Vec<T> x = a, y = b;
  if constexpr (kDistance >= kBlock) {
    a = shuffle(x, y, [](int i) { return i & kDistance ? i - kDistance + kN : i; });
    b = shuffle(x, y, [](int i) { return i & kDistance ? i + kN : i + kDistance; });
  } else {
    a = shuffle(x, y, [](int i) { return i - i % kBlock + i % kBlock / 2 + i % 2 * kN; });
    b = shuffle(x, y,
                [](int i) { return i - i % kBlock + (i % kBlock + kBlock) / 2 + i % 2 * kN; });
  }
}

// Lane j of rows[i] trades places with lane i of rows[j].
template <class T, int kDistance = kLanes<T> / 2>
PYOPS_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!(i & kDistance)) exchange<kDistance>(rows[i], rows[i + kDistance]);
  }
  if constexpr (kDistance > 1) transpose<T, kDistance / 2>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites `rows`.
template <class T, int kDistance = kLanes<T> / 2>
PYOPS_INLINE Vec<T> reduce_sums(Vec<T> (&rows)[kLanes<T>]) {
#pragma GCC unroll 16
  for (int i = 0; i < kDistance; ++i) {
    exchange<kDistance>(rows[i], rows[i + kDistance]);
    rows[i] += rows[i + kDistance];
  }
  if constexpr (kDistance == 1)
    return rows[0];
  else
    return reduce_sums<T, kDistance / 2>(rows);
}

}  // namespace pyops::cpu
