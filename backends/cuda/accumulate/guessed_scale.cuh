// Sums in shared memory that take each term once, as an integer on a scale that was only guessed.
//
// This is for terms that cost too much to be worked out twice, once to find their scale and once
// to be added. Shared memory adds integers in one instruction, and floats only in a loop.
//
// No result depends on the guess. A value is taken only if it lies between `least` and `capacity`
// on the scale, so that its terms keep their digits, and the caller adds all others some other way.
// The values that meet in one place also add up their `load`. If that exceeds `most_load`, a sum
// may have wrapped, and the caller must discard them all.
//
// A term is a value on the scale times a weight between 0 and 1. Each sum gets the terms of
// `places` places. The two formats have the same members.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/accumulate/fixed_point.cuh"

namespace pyops::cuda {

// The power of two that gives values of about `largest` the room that a format wants.
template <class Format>
__device__ __forceinline__ float guess_scale(const Format& format, float largest) {
  constexpr float kLeast = 0x1p-88f, kMost = 0x1p120f;  // or a float could not hold the scale
  const float room = fminf(fmaxf(largest * format.headroom, kLeast), kMost);
  return __int_as_float(__float_as_int(__fdividef(format.capacity, room)) &
                        TopWord<float>::kInfinite);
}

// Shared memory has no atomics for less than a word.
template <class Load>
__device__ __forceinline__ void add_load(Load* loads, unsigned place, unsigned load) {
  constexpr int kInWord = sizeof(unsigned) / sizeof(Load);
  atomicAdd(reinterpret_cast<unsigned*>(loads) + place / kInWord,
            load << place % kInWord * 8 * sizeof(Load));
}

// For results that are rounded to 16 bits. A value keeps nine bits before it is weighted, and most
// keep twenty. The scale counts quarters of the sums' unit.
struct OneWord {
  using Load = unsigned;  // that of 2^18 values does not wrap
  static constexpr int kWords = 1;
  static constexpr float kWeightScale = 0x1p30f;

  // A place usually gets about `usual` values.
  OneWord(int places, int64_t usual)
      : capacity(0x1.fcp32f / places), headroom(12 + usual), most_load(capacity / kLoadUnit) {}

  __device__ __forceinline__ float least(float) const { return 0x1p11f; }
  __device__ __forceinline__ unsigned load(float magnitude) const {
    return __float2uint_ru(magnitude * (1 / kLoadUnit));
  }

  // Both values and weights become integers first.
  static __device__ __forceinline__ int prepare(float factor) { return __float2int_rn(factor); }
  // Keeps a value from being widened ahead of a loop, which would cost each product four
  // instructions.
  static __device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)); }

  // A sum's words are `stride` apart.
  __device__ __forceinline__ void add(int* sum, int, int value, int weight) const {
    atomicAdd(sum, int((int64_t{value} * weight + (int64_t{1} << 31)) >> 32));
  }
  __device__ __forceinline__ float total(int word, int) const { return word * 4.0f; }

  float capacity, headroom;
  unsigned most_load;

 private:
  static constexpr float kLoadUnit = 0x1p18f;
};

// For float32. One word takes a term's whole part, and the other its fraction. Every term keeps 17
// bits at least, however small its weight, and most keep all that they have.
struct TwoWords {
  using Load = std::uint16_t;  // a count of values
  static constexpr int kWords = 2;
  static constexpr float kWeightScale = 1;

  TwoWords(int places, int64_t usual) {
    constexpr int kFewestTerms = 1 << 10;  // leaves a term 21 bits, the most that kWhole can round
    const unsigned terms = std::bit_ceil(std::max<unsigned>(kFewestTerms, 4 * usual * places));
    capacity = 0x1p31f / terms;
    most_load = terms / places - 1;
    fraction_ = 0.5f / capacity;
  }

  // `lightest` is the least of the value's weights that is not 0.
  __device__ __forceinline__ float least(float lightest) const {
    return __fdividef(0x1p17f * fraction_, lightest);
  }
  __device__ __forceinline__ unsigned load(float) const { return 1; }

  static __device__ __forceinline__ float prepare(float factor) { return factor; }
  static __device__ __forceinline__ void pin(float&) {}

  __device__ __forceinline__ void add(int* sum, int stride, float value, float weight) const {
    const float fine = kWhole * fraction_;  // as kWhole, for the second word
    const float whole = fmaf(weight, value, kWhole);
    const float rest = fmaf(weight, value, kWhole + fine - whole);
    atomicAdd(sum, __float_as_int(whole) - __float_as_int(kWhole));
    atomicAdd(sum + stride, __float_as_int(rest) - __float_as_int(fine));
  }
  __device__ __forceinline__ float total(int first, int second) const {
    return fmaf(second, fraction_, first);
  }

  float capacity, headroom = 4;
  unsigned most_load;

 private:
  float fraction_;  // the second word's unit
};

}  // namespace pyops::cuda
