// Streams right operands through shared memory, ahead of the products that use them.
//
// On Hopper one thread has the copy engine fetch them, and each stage has barriers of its own, so
// that warpgroups drift apart: some sample while others multiply. Other cards keep two stages, and
// the block meets at each.
#pragma once

#include "cuda/ops/deform_conv/budget.hpp"
#include "cuda/ops/deform_conv/product.cuh"

namespace pyops::cuda::deform {

// A stage holds kOperands operands of type T.
template <Kernel kKernel, class T, bool kHopper, int kOperands>
class Pipeline {
  static constexpr int kStages = pipeline_stages(kKernel, kTerms<T>, kHopper), kAhead = kStages / 2;
  static constexpr int kStageBytes = kOperands * kOperandPieces<T> * kPackBytes;
  static constexpr int kBarrierBytes = 8;

 public:
  // Of shared memory, in whole rows of banks.
  static constexpr int kBytes = pipeline_bytes(kKernel, kTerms<T>, kHopper, kOperands);
  static_assert(kStages * (kStageBytes + 2 * kBarrierBytes) <= kBytes);

  // For `count` operands that are `stride` apart, and of which only the first `pieces` matter.
  // All the block's threads construct the pipeline, where they meet, and then take and release each
  // operand in turn.
  __device__ __forceinline__ Pipeline(unsigned memory, const uint4* source, int stride, int pieces,
                                      int count)
      : stages_(memory), source_(source), stride_(stride), pieces_(pieces), count_(count) {
    if constexpr (kHopper) {
      if (threadIdx.x == 0) {
        for (int s = 0; s < kStages; ++s) {
          asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(filled(s)));
          asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(emptied(s)),
                       "r"(blockDim.x / kWarp));
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      }
    }
    request_first();
    __syncthreads();
  }

  // Once all operands are released, starts on them again. The barriers carry on with their phases,
  // which order each copy after the one before it in the same stage.
  __device__ __forceinline__ void rewind() {
    earlier_ += count_;
    request_first();
  }

  __device__ __forceinline__ unsigned take(unsigned i) const {
    if constexpr (kHopper) {
      request(i + kAhead);
      wait(filled(stage_of(i)), lap_of(i));
      __syncwarp();
    } else {
      if constexpr (kAmpereCode) asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
      request(i + kAhead);
    }
    return stages_ + stage_of(i) * kStageBytes;
  }

  __device__ __forceinline__ void release(unsigned i) const {
    if constexpr (kHopper) {
      if (threadIdx.x % kWarp == 0) {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(emptied(stage_of(i))) : "memory");
      }
    }
  }

 private:
  __device__ __forceinline__ unsigned stage_of(unsigned i) const {
    return (earlier_ + i) % kStages;
  }
  __device__ __forceinline__ unsigned lap_of(unsigned i) const { return (earlier_ + i) / kStages; }

  __device__ __forceinline__ unsigned filled(int stage) const {
    return stages_ + kStages * kStageBytes + 2 * kBarrierBytes * stage;
  }
  __device__ __forceinline__ unsigned emptied(int stage) const {
    return filled(stage) + kBarrierBytes;
  }

  static __device__ __forceinline__ void wait(unsigned barrier, unsigned phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(barrier),
        "r"(phase % 2)
        : "memory");
  }

  __device__ __forceinline__ void request_first() const {
    for (int i = 0; i < kAhead; ++i) request(i);
  }

  __device__ __forceinline__ void request(unsigned i) const {
    if ((kHopper && threadIdx.x != 0) || i >= count_) return;
    const unsigned to = stages_ + stage_of(i) * kStageBytes;
    const uint4* const from = source_ + int64_t{i} * stride_;
    if constexpr (kHopper) {
      if (earlier_ + i >= kStages) wait(emptied(stage_of(i)), lap_of(i) - 1);
      const unsigned barrier = filled(stage_of(i)), bytes = pieces_ * sizeof(Piece);
      asm volatile(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(to),
          "l"(from), "r"(bytes), "r"(barrier)
          : "memory");
    } else {
#pragma unroll 1
      for (int p = threadIdx.x; p < pieces_; p += blockDim.x) {
        if constexpr (kAmpereCode) {
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + p * kPackBytes),
                       "l"(from + p)
                       : "memory");
        } else {
          shared_pointer<Piece>(to)[p] = reinterpret<Piece>(load(from + p));
        }
      }
    }
  }

  unsigned stages_;
  const uint4* source_;
  int stride_, pieces_, count_;
  unsigned earlier_ = 0;  // operands that went through before the last `rewind`
};

}  // namespace pyops::cuda::deform
