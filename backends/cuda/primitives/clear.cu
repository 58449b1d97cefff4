// Fills memory with zeros. Unlike cudaMemsetAsync, a kernel can have a dependent.
//
// It is no dependent itself, so its own dependent needs to wait only before it uses the zeros.
#include "cuda/primitives/element.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda {
namespace {

constexpr int kClearedPacks = 4;  // by one thread

__global__ void clear_packs(char* memory, int64_t bytes) {
  allow_dependent_launch();
  int64_t at = (block_from_end() * kClearedPacks * blockDim.x + threadIdx.x) * kPackBytes;
  for (int i = 0; i < kClearedPacks; ++i, at += blockDim.x * kPackBytes) {
    if (at + kPackBytes <= bytes) {
      emit_pack(memory + at, Pack<char, kPackBytes>{});
    } else {
#pragma unroll 1
      for (int64_t last = at; last < bytes; ++last) memory[last] = 0;
    }
  }
}

}  // namespace

void run(const Context& context, const Clear& request) {
  if (!is_aligned(request.memory)) {
    return check(cudaMemsetAsync(request.memory, 0, request.bytes, stream_of(context)),
                 "clear memory");
  }
  launch(context, clear_packs, cover(divide_up(request.bytes, kClearedPacks * kPackBytes)),
         static_cast<char*>(request.memory), request.bytes);
}

}  // namespace pyops::cuda
