#include "cuda/runtime/device.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "cuda/runtime/operators.hpp"
#include "cuda/runtime/variables.hpp"

namespace pyops::cuda {
namespace {

Text version_text(int version) { return text(version / 1000, ".", version % 1000 / 10); }
Text arch_text(int arch) { return text(arch / 10, ".", arch % 10); }

// What can be known of a card without taking any of its memory, and the rest once it is used.
struct Card {
  cudaDeviceProp properties;
  std::atomic<const Device*> device = nullptr;

  int capability() const { return 10 * properties.major + properties.minor; }
  int shared_bytes() const {
    return std::min<int>(properties.sharedMemPerBlockOptin,
                         variables().shared_bytes.value_or(INT32_MAX));
  }
  // Whether the variables keep it off the paths that only Hopper has.
  bool generic() const {
    return variables().generic_path || shared_bytes() < int(properties.sharedMemPerBlockOptin);
  }
};

int count_cards() {
  int driver = 0, count = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) fail(PYOPS_ERROR_BACKEND, "no NVIDIA driver was found (libcuda.so.1)");
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail(PYOPS_ERROR_BACKEND, "the NVIDIA driver supports CUDA ", version_text(driver),
         ", and this build needs ", version_text(CUDART_VERSION));
  }
  if (status == cudaErrorNoDevice) {
    fail(PYOPS_ERROR_BACKEND, "the NVIDIA driver sees no card (check CUDA_VISIBLE_DEVICES)");
  }
  check(status, "start CUDA");
  return count;
}

// Never destroyed, since arrays may be released while the process exits.
std::vector<Card>& cards() {
  static auto& found = *[] {
    const auto& described = variables().dry_run;
    std::vector<Card> cards(described ? 1 : count_cards());
    for (int id = 0; Card& card : cards) {
      if (described) {
        card.properties = *described;
      } else {
        check(cudaGetDeviceProperties(&card.properties, id++), "query a card");
      }
    }
    return new std::vector<Card>(std::move(cards));
  }();
  return found;
}

Card& usable_card(int id) {
  const int count = static_cast<int>(cards().size());
  require(id >= 0 && id < count, "the CUDA device must lie in [0, ", count, "), got ", id);
  Card& card = cards()[id];
  if (card.capability() < oldest_arch() && !variables().dry_run) {
    fail(PYOPS_ERROR_BACKEND, card.properties.name, " has compute capability ",
         arch_text(card.capability()), ", and this build needs at least ",
         arch_text(oldest_arch()));
  }
  return card;
}

// The pool keeps what it has taken, so that steady-state calls never reach the driver's allocator.
cudaMemPool_t make_pool(int id) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, id};
  cudaMemPool_t pool;
  check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
  uint64_t keep = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "set up the pool");
  return pool;
}

// Lets one-time set-up happen while a graph is being captured.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

std::mutex setup_mutex;
auto& set_up_devices = *new std::vector<const Device*>;

Device set_up(int id, const Card& card) {
  const cudaDeviceProp& properties = card.properties;
  Device device{.id = id,
                .multiprocessors = properties.multiProcessorCount,
                .resident_threads = int64_t{properties.multiProcessorCount} *
                                    properties.maxThreadsPerMultiProcessor,
                .shared_bytes = card.shared_bytes(),
                .l2_bytes = properties.l2CacheSize,
                .hopper = card.capability() == 90 && !card.generic()};
  if (variables().dry_run) return device;
  const OutsideCapture outside;
  device.hopper &= runs_hopper_code();
  if (properties.memoryPoolsSupported && variables().pool) device.pool = make_pool(id);
  return device;
}

void check_limits(const Context& context, const Grid& grid) {
  if (grid.blocks > INT32_MAX || grid.blocks_y > UINT16_MAX || grid.blocks_z > UINT16_MAX) {
    fail(PYOPS_ERROR_UNSUPPORTED, "the call needs ", grid.blocks, " x ", grid.blocks_y, " x ",
         grid.blocks_z, " thread blocks, which is more than CUDA can launch");
  }
  const Card& card = cards()[context.device];
  if (grid.threads > card.properties.maxThreadsPerBlock ||
      grid.shared_bytes > card.shared_bytes()) {
    fail(PYOPS_ERROR_BACKEND, "a block of ", grid.threads, " threads and ", grid.shared_bytes,
         " bytes of shared memory does not fit the card, which allows ",
         card.properties.maxThreadsPerBlock, " and ", card.shared_bytes());
  }
}

// A kernel gets over 48 KB of shared memory only if it has asked, once on each device. The driver
// then refuses a launch whose static and dynamic parts together exceed Device::shared_bytes.
void allow_all_shared_memory(const Context& context, const void* kernel) {
  static std::set<std::pair<const void*, int>> allowed;
  const int most = device_of(context).shared_bytes;
  const std::lock_guard lock(setup_mutex);
  if (allowed.contains({kernel, context.device})) return;
  const OutsideCapture outside;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most - static_cast<int>(attributes.sharedSizeBytes)),
        "reserve shared memory");
  allowed.insert({kernel, context.device});
}

// A function of the driver, which the runtime has loaded by now.
template <class Argument>
void call_driver(const char* name, Argument argument) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  reinterpret_cast<int (*)(Argument)>(dlsym(driver, name))(argument);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // The next call starts clean.
  fail(status == cudaErrorMemoryAllocation ? PYOPS_ERROR_MEMORY : PYOPS_ERROR_BACKEND, "could not ",
       action, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

const Device& device_of(const Context& context) {
  Card& card = cards()[context.device];
  if (const Device* device = card.device) return *device;
  const std::lock_guard lock(setup_mutex);
  if (!card.device) {
    card.device = set_up_devices.emplace_back(new Device(set_up(context.device, card)));
  }
  return *card.device;
}

void each_device_in_use(void (*visit)(const Device&)) {
  std::unique_lock lock(setup_mutex);
  const std::vector<const Device*> devices = set_up_devices;
  lock.unlock();
  for (const Device* device : devices) visit(*device);
}

bool is_capturing(const Context& context) {
  if (variables().dry_run) return false;
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream_of(context), &capture), "query the stream");
  return capture != cudaStreamCaptureStatusNone;
}

// Going back with cudaSetDevice would claim memory on device 0 for a thread that never used it.
DeviceGuard::DeviceGuard(int device) {
  usable_card(device);
  if (variables().dry_run) return;
  int current;
  check(cudaGetDevice(&current), "find the current device");
  if (current == device) return;
  call_driver("cuCtxGetCurrent", &previous_);
  check(cudaSetDevice(device), "select the device");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) call_driver("cuCtxSetCurrent", previous_);
}

void launch_untyped(const Context& context, const void* kernel, const Grid& grid,
                    void** arguments) {
  if (grid.blocks == 0 || grid.blocks_y == 0 || grid.blocks_z == 0) return;
  check_limits(context, grid);
  if (variables().dry_run) return;
  if (grid.shared_bytes > 0) allow_all_shared_memory(context, kernel);
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.blocks_y, grid.blocks_z),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream_of(context),
                                  .attrs = &early,
                                  .numAttrs = grid.dependent && device_of(context).hopper};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

void run(const Context& context, const Describe& request) {
  const Card& chosen = usable_card(context.device);
  Text lines;
  for (int id = 0; const Card& card : cards()) {
    lines << text(*lines.c_str() ? "\n" : "", "cuda:", id++, " ", card.properties.name, ", ",
                  card.properties.totalGlobalMem >> 20, " MiB, compute capability ",
                  arch_text(card.capability()));
  }
  pyops_backend_info& info = *request.info;
  info.threads = 1;
  std::snprintf(info.instruction_set, sizeof info.instruction_set, "sm_%d%s", chosen.capability(),
                chosen.generic() ? " (generic)" : "");
  std::snprintf(info.devices, sizeof info.devices, "%s", lines.c_str());
}

}  // namespace pyops::cuda
