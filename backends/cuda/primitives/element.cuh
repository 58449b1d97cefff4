// Elements on the device: conversions of the half types, and packs that move in one instruction.
//
// The conversions are PTX, because CUDA's half headers would double the time to compile a file.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/primitives/access.hpp"

namespace pyops::cuda {

// ---- Packs ----

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];

  __device__ __forceinline__ T& operator[](int i) { return at[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return at[i]; }
};

template <class To, class From>
__device__ __forceinline__ To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The built-in type with kBytes bytes. The compiler is apt to split accesses to any other struct.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 1, std::uint8_t,
    std::conditional_t<kBytes == 2, std::uint16_t,
                       std::conditional_t<kBytes == 4, std::uint32_t,
                                          std::conditional_t<kBytes == 8, uint2, uint4>>>>;

// kCount is a power of two, and the address is aligned as the pack is. For any kind of memory.
template <int kCount, class T>
__device__ __forceinline__ Pack<T, kCount> load_pack(const T* source) {
  using Unit = Word<sizeof(T) * kCount>;
  Unit units[sizeof(T) * kCount / sizeof(Unit)];
  for (int i = 0; Unit& unit : units) unit = reinterpret_cast<const Unit*>(source)[i++];
  return reinterpret<Pack<T, kCount>>(units);
}

template <class T>
__device__ __forceinline__ T load(const T* source) {
  return load_pack<1>(source)[0];
}

// The same through the read-only path, for global memory that nothing writes while the kernel
// lives.
template <int kCount, class T>
__device__ __forceinline__ Pack<T, kCount> fetch_pack(const T* source) {
  using Unit = Word<sizeof(T) * kCount>;
  Unit units[sizeof(T) * kCount / sizeof(Unit)];
  for (int i = 0; Unit& unit : units) unit = __ldg(reinterpret_cast<const Unit*>(source) + i++);
  return reinterpret<Pack<T, kCount>>(units);
}

template <class T>
__device__ __forceinline__ T fetch(const T* source) {
  return fetch_pack<1>(source)[0];
}

template <class T, int kCount>
__device__ __forceinline__ void store_pack(T* destination, const Pack<T, kCount>& pack) {
  using Unit = Word<sizeof pack>;
  const auto units = reinterpret<Pack<Unit, sizeof pack / sizeof(Unit)>>(pack);
  for (int i = 0; const Unit& unit : units.at) reinterpret_cast<Unit*>(destination)[i++] = unit;
}

// The same for global memory alone. Unlike store_pack, it is never split into narrower stores.
template <class T, int kCount>
__device__ __forceinline__ void emit_pack(T* destination, const Pack<T, kCount>& pack) {
  if constexpr (sizeof pack < 8) {
    store_pack(destination, pack);
  } else if constexpr (sizeof pack == 8) {
    const auto w = reinterpret<uint2>(pack);
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(destination), "r"(w.x), "r"(w.y));
  } else {
    const auto units = reinterpret<Pack<uint4, sizeof pack / 16>>(pack);
    for (auto* to = reinterpret_cast<uint4*>(destination); const uint4& w : units.at) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to++), "r"(w.x), "r"(w.y),
                   "r"(w.z), "r"(w.w));
    }
  }
}

// Element e of the result is element e ^ key, where key < kRun. Lanes that go through their packs
// in different orders can keep to different banks of shared memory. With runs of four:
//
//   key 0: 0 1 2 3    key 1: 1 0 3 2    key 2: 2 3 0 1    key 3: 3 2 1 0
template <int kRun, class T, int kCount>
__device__ __forceinline__ Pack<T, kCount> permute_pack(Pack<T, kCount> pack, int key) {
#pragma unroll
  for (int bit = 1; bit < kRun; bit *= 2) {
    const auto before = pack;
    for (int e = 0; e < kCount; ++e) pack[e] = key & bit ? before[e ^ bit] : before[e];
  }
  return pack;
}

// ---- Conversions. Narrowing rounds to nearest, ties to even. ----

__device__ __forceinline__ float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ __forceinline__ float widen(BFloat16 value) {
  return __uint_as_float(std::uint32_t{value.bits} << 16);
}

// Other types are as wide as their arithmetic.
template <class T>
__device__ __forceinline__ T widen(T value) {
  return value;
}

template <class T>
using Wide = std::conditional_t<kIsHalf<T>, float, T>;

template <class T, int kCount>
__device__ __forceinline__ Pack<Wide<T>, kCount> widen(Pack<T, kCount> pack) {
  Pack<Wide<T>, kCount> wide;
  if constexpr (std::is_same_v<T, BFloat16> && kCount > 1) {
    // One instruction each, with no need to take the pair apart first.
    const auto pairs = reinterpret<Pack<std::uint32_t, kCount / 2>>(pack);
    for (int i = 0; i < kCount; ++i) {
      wide[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    }
  } else {
    for (int i = 0; i < kCount; ++i) wide[i] = widen(pack[i]);
  }
  return wide;
}

template <class T, class From>
__device__ __forceinline__ T narrow(From wide) {
  if constexpr (kIsHalf<T>) {
    const float value = static_cast<float>(wide);
    T half;
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    } else {
#if __CUDA_ARCH__ >= 800
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
#else
      const std::uint32_t bits = __float_as_uint(value);
      half.bits = value != value ? 0x7fffu : (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
#endif
    }
    return half;
  } else {
    return static_cast<T>(wide);
  }
}

// Two halves in one register, the first in its low bits.
template <class T>
__device__ __forceinline__ std::uint32_t narrow_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
#else
  return narrow<T>(first).bits | std::uint32_t{narrow<T>(second).bits} << 16;
#endif
}

template <class T, class From, int kCount>
__device__ __forceinline__ Pack<T, kCount> narrow(Pack<From, kCount> wide) {
  if constexpr (kIsHalf<T> && kCount > 1) {
    Pack<std::uint32_t, kCount / 2> pairs;
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = narrow_pair<T>(wide[2 * i], wide[2 * i + 1]);
    return reinterpret<Pack<T, kCount>>(pairs);
  } else {
    Pack<T, kCount> pack;
    for (int i = 0; i < kCount; ++i) pack[i] = narrow<T>(wide[i]);
    return pack;
  }
}

}  // namespace pyops::cuda
