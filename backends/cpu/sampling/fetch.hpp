// Reads the blocks of a group with plain loads, as the gather instruction is slow on many
// processors.
//
// In a plane the slots of a row are adjacent, so one load fetches them all, and a few shuffles sort
// them into vectors with a point in each lane. In a channels-last image with few channels, one load
// fetches a pixel as a *quad* of four lanes.
#pragma once

#include <algorithm>

#include "cpu/primitives/prefetch.hpp"
#include "cpu/sampling/pixels.hpp"
#include "cpu/sampling/stencil.hpp"

namespace pyops::cpu::sampling {

// Rows are fetched two at a time, so that they share the loads of their origins.
template <class R>
struct Pair {
  R upper, lower;
};
template <class T>
Pair(T, T) -> Pair<T>;  // clang before 17 does not deduce this by itself.

// Fills kBytes with the pieces of kPiece bytes that start at some of the origins. Each 128 bits
// take consecutive origins, and the next 128 bits start kStep origins further on.
template <int kBytes, int kPiece, int kStep, class T>
PYOPS_INLINE auto load_pieces(Pair<const T*> rows, const int64_t* origin) {
  if constexpr (kBytes == 16) {
    return Pair{isa::load_pieces<kPiece>(rows.upper, origin),
                isa::load_pieces<kPiece>(rows.lower, origin)};
  } else {
    const auto low = load_pieces<kBytes / 2, kPiece, kStep>(rows, origin);
    const auto high = load_pieces<kBytes / 2, kPiece, kStep>(rows, origin + kBytes / 32 * kStep);
    return Pair{isa::join(low.upper, high.upper), isa::join(low.lower, high.lower)};
  }
}

// Lane p of words[r][w] is word w of the kBytes at origin[p] in row r.
template <int kBytes, class Real, int kWords, class T>
PYOPS_INLINE void load_words(Pair<const T*> rows, const int64_t* origin,
                             Vec<Real> (&words)[2][kWords]) {
  using V = Vec<Real>;
  constexpr int kPerBlock = 16 / sizeof(Real), kPiece = std::min(kBytes, 16);
  constexpr int kLoads = std::min(kWords, kPerBlock);  // vectors that are sorted together
  unroll<kWords>([&](auto w) __attribute__((always_inline)) {
    constexpr int kSkip = w / kLoads * 16 / sizeof(T);
    const auto pieces = load_pieces<kVectorBytes, kPiece, kPerBlock>(
        Pair{rows.upper + kSkip, rows.lower + kSkip}, origin + w % kLoads * (kPerBlock / kLoads));
    words[0][w] = typename V::Raw(pieces.upper), words[1][w] = typename V::Raw(pieces.lower);
  });
  unroll<2>([&](int r) __attribute__((always_inline)) {
    V* v = words[r];
    if constexpr (kLoads == 4) {
      exchange<2>(v[0], v[2]), exchange<2>(v[1], v[3]);
      exchange<1>(v[0], v[1]), exchange<1>(v[2], v[3]);
    } else if constexpr (kLoads == 2 && kPerBlock == 2) {
      for (int w = 0; w < kWords; w += 2) exchange<1>(v[w], v[w + 1]);
    } else if constexpr (kLoads == 2) {
      const V a = v[0], b = v[1];
      v[0] = shuffle(a, b, [](int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * V::kSize; });
      v[1] = shuffle(a, b, [](int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * V::kSize + 1; });
    }
  });
}

// Element `index` of the narrow ones in each word.
template <class T>
PYOPS_INLINE Vec<float> unpack(Vec<float> word, int index) {
  constexpr int kBits = 8 * sizeof(T);
  const auto bits = reinterpret<std::uint32_t>(word);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return reinterpret<float>(index ? bits & 0xffff0000 : bits << 16);
  } else if constexpr (std::is_signed_v<T>) {
    return convert<float>(reinterpret<int32_t>(bits << (32 - kBits - index * kBits)) >>
                          (32 - kBits));
  } else {
    const auto element = reinterpret<int32_t>(bits >> index * kBits & ((1 << kBits) - 1));
    if constexpr (std::is_integral_v<T>)
      return convert<float>(element);
    else
      return Vec<float>::decode<Half>(element.template encode<std::uint16_t>());
  }
}

// Hides from the compiler that these are the same for every row. They would not fit the registers,
// and loading them again is cheaper than any spill.
template <class Real>
PYOPS_INLINE const int64_t* origins_of(const Group<Real>& group) {
  const int64_t* origin = group.origin;
  asm volatile("" : "+r"(origin));
  return origin;
}

inline bool has_adjacent_slots(const Footprint& footprint) {
  return footprint.stride[0] == 1 && footprint.slot[0][footprint.side - 1] == footprint.side - 1;
}

// Fetches two rows of adjacent slots.
template <int kSide, class T, class Real>
PYOPS_INLINE void fetch_rows(Pair<const T*> rows, const Group<Real>& group,
                             Vec<Real> (&values)[2][kSide]) {
  const int64_t* origin = origins_of(group);
  if constexpr (kSide == 6) {  // in two parts, since loads come in powers of two
    Vec<Real> left[2][4], right[2][2];
    fetch_rows(rows, group, left);
    fetch_rows(Pair{rows.upper + 4, rows.lower + 4}, group, right);
    unroll<2 * kSide>([&](int i) __attribute__((always_inline)) {
      const int r = i / kSide, x = i % kSide;
      values[r][x] = x < 4 ? left[r][x] : right[r][x - 4];
    });
  } else if constexpr (sizeof(T) >= 4) {
    load_words<kSide * sizeof(T)>(rows, origin, values);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    Vec<Real> words[2][divide_up(kSide, kPerWord)];
    load_words<kSide * sizeof(T)>(rows, origin, words);
    unroll<2 * kSide>([&](int i) __attribute__((always_inline)) {
      const int r = i / kSide, x = i % kSide;
      values[r][x] = unpack<T>(words[r][x / kPerWord], x % kPerWord);
    });
  }
}

// The row that starts with `tap`, and the next one.
template <int kSide, class T, class Real>
PYOPS_INLINE void fetch_rows(const T* plane, const Footprint::Tap* tap, const Group<Real>& group,
                             Vec<Real> (&values)[2][kSide]) {
  fetch_rows(Pair{plane + tap[0].offset, plane + tap[kSide].offset}, group, values);
}

// Fetches a tap and the next one, whatever the strides.
template <class T, class Real>
PYOPS_INLINE Pair<Vec<Real>> fetch_taps(const T* plane, const Footprint::Tap* tap,
                                        const Group<Real>& group) {
  Vec<Real> words[2][1];
  load_words<sizeof(T)>(Pair{plane + tap[0].offset, plane + tap[1].offset}, origins_of(group),
                        words);
  if constexpr (sizeof(T) < 4) {
    return {unpack<T>(words[0][0], 0), unpack<T>(words[1][0], 0)};
  } else {
    return {words[0][0], words[1][0]};
  }
}

// ---- Quads ----

// A group's points fill kQuad vectors.
inline constexpr int kQuadsPerVector = kLanes<float> / kQuad;

// Fetches a tap and the next one at some consecutive origins. It reads kQuad elements of each
// pixel.
template <class T>
PYOPS_INLINE Pair<Vec<float>> fetch_quads(const T* image, const Footprint::Tap* tap,
                                          const int64_t* origin) {
  using V = Vec<float>;
  const Pair taps{image + tap[0].offset, image + tap[1].offset};
  if constexpr (sizeof(T) == 4) {
    const auto quads = load_pieces<kVectorBytes, 16, 1>(taps, origin);
    return {quads.upper, quads.lower};
  } else {
    using Piece = std::conditional_t<sizeof(T) == 2, double, int32_t>;
    const auto load = [&]<int... kI>(const T* base, std::integer_sequence<int, kI...>) {
      const auto piece = [&](int i) {
        Piece value;
        std::memcpy(&value, base + origin[i], sizeof value);
        return value;
      };
      return V::decode<T>(V::Stored<T>(isa::Raw<Piece, kQuadsPerVector>{piece(kI)...}));
    };
    const std::make_integer_sequence<int, kQuadsPerVector> quads;
    return {load(taps.upper, quads), load(taps.lower, quads)};
  }
}

// From a value for each point of a group to the quads of its vector with that number.
template <int kVector, class T>
PYOPS_INLINE Vec<T> spread_over_quads(Vec<T> points) {
  return shuffle(points, points, [](int i) { return kVector * kQuadsPerVector + i / kQuad; });
}

// The other way: each point gets the sum of its quad. Overwrites `v`.
PYOPS_INLINE Vec<float> reduce_quads(Vec<float> (&v)[kQuad]) {
  exchange<2>(v[0], v[2]), exchange<2>(v[1], v[3]);
  v[0] += v[2], v[1] += v[3];
  exchange<1>(v[0], v[1]);
  v[0] += v[1];
  return shuffle(v[0], v[0],
                 [](int i) { return i % kQuadsPerVector * kQuad + i / kQuadsPerVector; });
}

// ---- Prefetching ----

// The points of a smooth field whose blocks share a cache line: in a plane, and among quads.
inline constexpr int kPlanePointsPerLine = 8;
template <class T>
inline constexpr int kQuadsPerLine = kCacheLine / (kQuad * sizeof(T));

// Asks for the lines at a distance from every kStep-th origin of a group.
template <int kStep, class T, class Real>
PYOPS_INLINE void prefetch_blocks(const T* image, const Group<Real>& group, int64_t ahead) {
  for (int p = 0; p < kLanes<Real>; p += kStep) {
    prefetch<2>(image, group.origin[p] + ahead);
  }
}

}  // namespace pyops::cpu::sampling
