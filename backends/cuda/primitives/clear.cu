// Fills memory with zeros. Unlike cudaMemsetAsync, a kernel can have a dependent.
//
// It is no dependent itself, so its own dependent needs to wait only before it uses the zeros.
#include <algorithm>

#include "cuda/primitives/element.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda {
namespace {

constexpr int kClearedPacks = 4;  // by one thread

// `memory` is aligned. The `head` bytes before it are cleared too.
__global__ void clear_packs(char* memory, int head, int64_t bytes) {
  allow_dependent_launch();
  if (thread_index() < head) memory[thread_index() - head] = 0;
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
  char* const memory = static_cast<char*>(request.memory);
  const int head =
      std::min<std::size_t>(-reinterpret_cast<std::uintptr_t>(memory) % kPackBytes, request.bytes);
  launch(context, clear_packs, cover(divide_up(request.bytes, kClearedPacks * kPackBytes)),
         memory + head, head, request.bytes - head);
}

}  // namespace pyops::cuda
