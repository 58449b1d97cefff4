// Writes a tile from shared memory in 16-byte packs, however its rows lie in the result.
//
// The tile is laid out so that each element has the same place within a pack on both sides.
#pragma once

#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace pyops::cuda {

// How far `address` lies past a multiple of kCount elements.
template <int kCount, class T>
__device__ __forceinline__ int phase_of(const T* address) {
  return reinterpret_cast<std::uintptr_t>(address) / sizeof(T) % kCount;
}

// The least pitch in shared memory for `length` elements that are `stride` apart in the result.
template <class T>
int64_t matching_pitch(int64_t length, int64_t stride) {
  return length + ((stride - length) & (kPackCount<T> - 1));
}

// Contiguous runs at equal distances.
template <class T>
struct Runs {
  static constexpr int kPack = kPackCount<T>;
  static constexpr int kSector =
      2 * kPack;  // warps start on one, so that none is written in halves

  Runs() = default;
  Runs(int64_t longest, int64_t stride)
      : pitch(matching_pitch<T>(longest, stride)),
        stride(stride),
        packs(divide_up(longest + kSector - 1, kPack)) {}

  // Where a tile must begin in the shared memory at `space`, which needs one pack to spare.
  static __device__ __forceinline__ T* place(T* space, const T* destination) {
    return space + phase_of<kPack>(destination);
  }

  // The whole block calls this.
  __device__ __forceinline__ void store(const T* tile, T* destination, int count,
                                        int length) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count * packs.value; i += blockDim.x) {
      const auto [run, pack] = packs.divide(i);
      const T* const from = tile + run * pitch;
      T* const to = destination + run * stride;
      const int first = pack * kPack - phase_of<kSector>(to);
      if (first >= 0 && first + kPack <= length) {
        emit_pack(to + first, load_pack<kPack>(from + first));
      } else {
#pragma unroll 1
        for (int k = max(first, 0); k < min(first + kPack, length); ++k) to[k] = from[k];
      }
    }
  }

  int pitch;
  int64_t stride;
  Divisor<int32_t> packs;
};

}  // namespace pyops::cuda
