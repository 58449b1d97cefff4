// Device memory comes from a pool of our own, in the stream's order. Taking and returning it thus
// never waits for the device, and both can be captured in a graph.
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda {

void run(const Context& context, const Allocate& request) {
  const Device& device = device_of(context);
  const cudaError_t status =
      cudaMallocFromPoolAsync(request.memory, request.bytes, device.pool, stream_of(context));
  if (status != cudaErrorMemoryAllocation) return check(status, "allocate device memory");
  cudaGetLastError();
  // The attempt may have grown the pool, with memory that other libraries could use.
  cudaMemPoolTrimTo(device.pool, 0);
  std::size_t free = 0, total = 0;
  cudaMemGetInfo(&free, &total);
  fail(PYOPS_ERROR_MEMORY, "out of memory on cuda:", context.device, ": ", request.bytes,
       " bytes wanted, ", free, " of ", total, " free");
}

void run(const Context& context, const Release& request) {
  check(cudaFreeAsync(request.memory, stream_of(context)), "release device memory");
}

// Page-locked host memory would still be in use after the copy is queued, hence the wait.
void run(const Context& context, const Transfer& request) {
  const cudaMemcpyKind kind = request.to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  check(
      cudaMemcpyAsync(request.destination, request.source, request.bytes, kind, stream_of(context)),
      request.to_device ? "copy to the device" : "copy from the device");
  run(context, Synchronize{});
}

void run(const Context& context, const Synchronize& request) {
  if (request.every_stream) return check(cudaDeviceSynchronize(), "finish the work on the device");
  check(cudaStreamSynchronize(stream_of(context)), "finish the work on the stream");
}

}  // namespace pyops::cuda
