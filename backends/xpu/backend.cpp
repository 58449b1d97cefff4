// The open cards, and the requests that are not kernels.
#include <pthread.h>

#include <cstdio>
#include <map>
#include <mutex>

#include "runtime/threads.hpp"
#include "xpu/operators.hpp"

namespace pyops::xpu {
namespace {

struct Slot {
  explicit Slot(const pyops_xpu_options& options) : card(options) {}
  Card card;
  bool closed = false;  // It goes once its memory has been freed too.
};

// Held for the whole of a call, so nothing below it needs a lock.
std::mutex turn;
// Above 1 while the caller's allocator calls back, as it must to get memory on a card. A recursive
// mutex would not do: a forked child could not unlock it.
thread_local int calls_in_progress = 0;
// Never destroyed, since another thread may be inside a call at exit.
std::map<int, Slot>& slots = *new std::map<int, Slot>;
int last_device = 0;

void take_turn() {
  if (calls_in_progress++ == 0) turn.lock();
}

void end_turn() {
  if (--calls_in_progress > 0) return;
  std::erase_if(slots, [](const auto& entry) {
    return entry.second.closed && entry.second.card.memory.live_bytes() == 0;
  });
  turn.unlock();
}

[[gnu::constructor]] void finish_calls_before_fork() {
  pthread_atfork(take_turn, end_turn, end_turn);
}

Slot& slot_of(int device) {
  if (device == 0) return slots.try_emplace(0, pyops_xpu_options{}).first->second;
  const auto found = slots.find(device);
  if (found == slots.end()) raise(kBadParameter, "there is no card ", device);
  return found->second;
}

void run(Card& card, const Describe& request) {
  const Model& model = card.model;
  const Text name = text("emulated ", model.name, ": ", model.clusters, " x ",
                         model.cores_per_cluster, " cores, ", card.memory.capacity(kMain),
                         " bytes of main memory, ", card.precision.name, " matrix engine");
  std::snprintf(request.info->devices, sizeof request.info->devices, "%s", name.c_str());
  request.info->threads = max_threads();
}

void run(Card&, const Admit& request) {
  const bool integer = !is_floating(request.dtype) && !is_complex(request.dtype);
  if (request.dtype == DType::f32 || (integer && !request.computed)) return;
  raise(kNotImplemented, "the card computes in float32, but ", request.name, " is ", request.dtype);
}

void run(Card& card, const Allocate& request) {
  *request.memory = card.memory.allocate(request.bytes, request.workspace);
}

void run(Card& card, const Release& request) { card.memory.release(request.memory); }

void run(Card& card, const Transfer& request) {
  card.copy_with_host(request.source, request.destination, request.bytes, request.to_device);
}

// The emulation finishes each launch before it returns.
void run(Card&, const Synchronize&) {}

// The card keeps no spare memory.
void run(Card&, const Trim&) {}

void run(Card& card, const ReadCard& request) {
  const auto& events = card.events();
  request.report->live_bytes = card.memory.live_bytes();
  request.report->peak_bytes = card.memory.peak_bytes();
  request.report->events = events.size();
  std::copy_n(events.begin(), std::min<int64_t>(events.size(), request.capacity), request.events);
}

struct Run {
  void operator()(const Context&, const Boundary& request) const {
    request.begins ? take_turn() : end_turn();
  }

  void operator()(const Context&, const OpenCard& request) const {
    slots.try_emplace(last_device + 1, *request.options);
    *request.device = ++last_device;
  }

  void operator()(const Context& context, const CloseCard&) const {
    slot_of(context.device).closed = true;
  }

  template <class Request>
    requires requires(Card& card, const Request& request) { run(card, request); }
  void operator()(const Context& context, const Request& request) const {
    run(slot_of(context.device).card, request);
  }
};

}  // namespace
}  // namespace pyops::xpu

const pyops::Backend* pyops_backend(int version) {
  return pyops::export_backend<pyops::xpu::Run>(version);
}
