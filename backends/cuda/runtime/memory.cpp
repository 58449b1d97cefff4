// Device memory comes from a pool of our own, in the stream's order. Taking and returning it thus
// never waits for the device, and both can be captured in a graph. Some virtual GPUs have no pools,
// and there each block is an allocation of the driver's.
#include <atomic>
#include <cstring>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/variables.hpp"

namespace pyops::cuda {
namespace {

// For a dry run: aligned as CUDA's memory is, and apart from all others.
void* unused_address(std::size_t bytes) {
  constexpr int64_t kAlignment = 256;
  static std::atomic<std::uintptr_t> next = std::uintptr_t{1} << 60;
  return reinterpret_cast<void*>(next.fetch_add(round_up(bytes + 1, kAlignment)));
}

}  // namespace

void run(const Context& context, const Allocate& request) {
  if (variables().dry_run) return void(*request.memory = unused_address(request.bytes));
  const cudaMemPool_t pool = device_of(context).pool;
  const cudaError_t status =
      pool ? cudaMallocFromPoolAsync(request.memory, request.bytes, pool, stream_of(context))
           : cudaMalloc(request.memory, request.bytes);
  if (status != cudaErrorMemoryAllocation) return check(status, "allocate device memory");
  cudaGetLastError();
  // The attempt may have grown the pool, with memory that other libraries could use.
  if (pool) cudaMemPoolTrimTo(pool, 0);
  std::size_t free = 0, total = 0;
  cudaMemGetInfo(&free, &total);
  fail(PYOPS_ERROR_MEMORY, "out of memory on cuda:", context.device, ": ", request.bytes,
       " bytes wanted, ", free, " of ", total, " free");
}

void run(const Context& context, const Release& request) {
  if (variables().dry_run) return;
  if (device_of(context).pool) {
    return check(cudaFreeAsync(request.memory, stream_of(context)), "release device memory");
  }
  run(context, Synchronize{});
  check(cudaFree(request.memory), "release device memory");
}

// A block counts as in use until the host has seen its stream pass the release, hence the wait.
void run(const Context&, const Trim&) {
  each_device_in_use([](const Device& device) {
    if (!device.pool) return;
    const DeviceGuard guard(device.id);
    check(cudaDeviceSynchronize(), "finish the work on the device");
    check(cudaMemPoolTrimTo(device.pool, 0), "give back the pool's memory");
  });
}

// Page-locked host memory would still be in use after the copy is queued, hence the wait.
void run(const Context& context, const Transfer& request) {
  if (variables().dry_run) {
    if (!request.to_device) std::memset(request.destination, 0, request.bytes);
    return;
  }
  const cudaMemcpyKind kind = request.to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  check(
      cudaMemcpyAsync(request.destination, request.source, request.bytes, kind, stream_of(context)),
      request.to_device ? "copy to the device" : "copy from the device");
  run(context, Synchronize{});
}

void run(const Context& context, const Synchronize& request) {
  if (variables().dry_run) return;
  if (request.every_stream) return check(cudaDeviceSynchronize(), "finish the work on the device");
  check(cudaStreamSynchronize(stream_of(context)), "finish the work on the stream");
}

}  // namespace pyops::cuda
