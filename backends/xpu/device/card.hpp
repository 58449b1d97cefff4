// An emulated card: its memory, and the record of all that it was asked to do.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/image.hpp"
#include "xpu/device/core.hpp"

namespace pyops::xpu {

class Card {
 public:
  explicit Card(const pyops_xpu_options& options);

  void copy_with_host(const void* source, void* destination, int64_t bytes, bool to_card);

  template <class T>
  Global<T> global(const Array& array) const {
    return memory.global<T>(array.data);
  }

  // Adds an event to the record, if one is kept.
  void record(const char* name, int kind, int64_t bytes, int64_t matrix_ops, double seconds);
  const std::vector<pyops_xpu_event>& events() const { return events_; }

  const Model& model;
  const Precision& precision;
  Memory memory;

 private:
  bool recording_;
  std::vector<pyops_xpu_event> events_;
};

using Kernel = std::function<void(Core&)>;

// One call to the card. Its stages run one after another, which is the only barrier between
// clusters. It is recorded by finish(), so one that faults leaves no event.
class Launch {
 public:
  Launch(Card& card, const char* name) : card(card), name_(name) {}

  // Runs a kernel on every core. About `work` element operations decide on host threads.
  void on_cores(int64_t work, const Kernel& kernel) {
    on_first_cores(card.model.cores(), work, kernel);
  }
  void on_first_cores(int cores, int64_t work, const Kernel& kernel);

  // Runs `units` independent pieces on host threads, each with `bytes` of on-chip memory, and adds
  // up what they count. Of several faults, the lowest unit's is raised.
  void on_units(int64_t units, int64_t work, int64_t bytes,
                const std::function<Counters(int64_t, std::span<std::byte>)>& unit);

  void finish();

  Card& card;

 private:
  // What a host thread uses as on-chip memory. It lasts the launch, which may have many stages.
  struct OnChip {
    std::unique_ptr<std::byte[]> memory;
    int64_t bytes = 0;
  };

  const char* name_;
  std::vector<OnChip> on_chip_;
  Counters total_;
  double seconds_ = kLaunchSeconds;
};

// A whole launch of one stage.
void run_kernel(Card& card, const char* name, int64_t work, const Kernel& kernel);

}  // namespace pyops::xpu
