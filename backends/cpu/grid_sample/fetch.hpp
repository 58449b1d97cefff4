// Reads blocks from one plane, with a point in each lane.
//
// The slots of a row are adjacent in memory, so one load fetches them all, and a few shuffles sort
// the slots of a vector of points into vectors. That is a half or a quarter of the loads of a
// gather, and avoids the gather instruction, which is slow on many processors.
#pragma once

#include <algorithm>

#include "cpu/grid_sample/locate.hpp"

namespace pyops::cpu::grid {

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

inline bool has_adjacent_slots(const Footprint& footprint, int side) {
  return footprint.stride[0] == 1 && footprint.slot[0][side - 1] == side - 1;
}

// Fetches rows y and y + 1 of slice z of a group's blocks.
template <bool kAdjacent, class G, class T>
PYOPS_INLINE void fetch_rows(const T* plane, const Footprint& footprint, const G& group, int z,
                             int y, typename G::V (&values)[2][G::kSide]) {
  using V = typename G::V;
  constexpr int kSide = G::kSide;
  if constexpr (G::kDims == 3) plane += footprint.slot[2][z];
  const Pair rows{plane + footprint.slot[1][y], plane + footprint.slot[1][y + 1]};
  if constexpr (!kAdjacent) {
    constexpr int kBytes = sizeof(T);
#pragma GCC unroll 1
    for (int x = 0; x < kSide; ++x) {
      const int64_t slot = footprint.slot[0][x];
      V words[2][1];
      load_words<kBytes>(Pair{rows.upper + slot, rows.lower + slot}, group.origin, words);
      for (int r = 0; r < 2; ++r) {
        if constexpr (kBytes < 4)
          values[r][x] = unpack<T>(words[r][0], 0);
        else
          values[r][x] = words[r][0];
      }
    }
  } else if constexpr (sizeof(T) >= 4) {
    load_words<kSide * sizeof(T)>(rows, group.origin, values);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    V words[2][divide_up(kSide, kPerWord)];
    load_words<kSide * sizeof(T)>(rows, group.origin, words);
    unroll<2 * kSide>([&](int i) __attribute__((always_inline)) {
      const int r = i / kSide, x = i % kSide;
      values[r][x] = unpack<T>(words[r][x / kPerWord], x % kPerWord);
    });
  }
}

}  // namespace pyops::cpu::grid
