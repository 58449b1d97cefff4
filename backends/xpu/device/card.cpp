#include "xpu/device/card.hpp"

#include <cstring>

#include "runtime/threads.hpp"

namespace pyops::xpu {
namespace {

template <class T, std::size_t N>
const T& pick(const T (&table)[N], int index, const char* name) {
  if (index < 0 || index >= static_cast<int>(N)) {
    raise(kInvalidParameter, name, " must be a PYOPS_XPU_* value, got ", index);
  }
  return table[index];
}

}  // namespace

Card::Card(const pyops_xpu_options& options)
    : model(pick(kModels, options.model, "model")),
      precision(pick(kPrecisions, options.gemm, "gemm")),
      memory(options.memory ? options.memory : model.capacity[kMain], model.capacity[kL3],
             options.fail_allocation),
      recording_(options.record) {
  if (options.memory < 0 || options.fail_allocation < 0) {
    raise(kInvalidParameter, "memory and fail_allocation must not be negative");
  }
}

void Card::copy_with_host(const void* source, void* destination, int64_t bytes, bool to_card) {
  if (!memory.global<char>(to_card ? destination : source).holds(bytes)) {
    raise(kBadParameter, "a copy of ", bytes, " bytes runs past the end of its block");
  }
  std::memcpy(destination, source, bytes);
  record(to_card ? "upload" : "download", PYOPS_XPU_HOST_COPY, bytes, 0,
         bytes / kHostBytesPerSecond);
}

void Card::record(const char* name, int kind, int64_t bytes, int64_t matrix_ops, double seconds) {
  if (recording_) events_.push_back({name, kind, bytes, matrix_ops, memory.live_bytes(), seconds});
}

void Launch::on_first_cores(int cores, int64_t work, const Kernel& kernel) {
  on_units(cores, work, card.model.local_bytes, [&](int64_t id, std::span<std::byte> local) {
    Core core(id, cores, local);
    kernel(core);
    return core.counters;
  });
}

void Launch::on_units(int64_t units, int64_t work, int64_t bytes,
                      const std::function<Counters(int64_t, std::span<std::byte>)>& unit) {
  struct Thread {
    Counters counters;
    Failure failure;
    int64_t failed_unit = INT64_MAX;
  };
  std::vector<Thread> threads(team_size(units, work));
  on_chip_.resize(std::max(on_chip_.size(), threads.size()));
  for (OnChip& held : on_chip_) {
    if (held.bytes < bytes) held = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
  }
  // Cores are dealt out one at a time: a small job keeps only the first few of them busy.
  std::atomic<int64_t> next = 0;
  parallel_for(threads.size(), threads.size(), [&](int64_t slot, int) {
    Thread& thread = threads[slot];
    for (int64_t id; thread.failure.status == PYOPS_OK && (id = next++) < units;) {
      thread.failure.capture(
          [&] { thread.counters += unit(id, {on_chip_[slot].memory.get(), size_t(bytes)}); });
      if (thread.failure.status != PYOPS_OK) thread.failed_unit = id;
    }
  });
  const Failure& failure = std::ranges::min_element(threads, {}, &Thread::failed_unit)->failure;
  if (failure.status != PYOPS_OK)
    raise(kRuntimeError, "launch ", name_, " failed: ", failure.message);

  Counters stage;
  for (const Thread& thread : threads) stage += thread.counters;
  double moving = 0;
  for (Space space : {kMain, kL3})
    moving += stage.bytes[space] / card.model.bytes_per_second[space];
  const double multiplying =
      stage.matrix_ops * card.precision.slowdown / card.model.int8_ops_per_second;
  seconds_ += std::max(moving, multiplying);
  total_ += stage;
}

void Launch::finish() {
  card.record(name_, PYOPS_XPU_LAUNCH, total_.bytes[kMain] + total_.bytes[kL3], total_.matrix_ops,
              seconds_);
}

void run_kernel(Card& card, const char* name, int64_t work, const Kernel& kernel) {
  Launch launch(card, name);
  launch.on_cores(work, kernel);
  launch.finish();
}

}  // namespace pyops::xpu
