// The faults that no kernel of the library commits, provoked by kernels of the test's own.
#include <cstdio>
#include <cstring>

#include "xpu/device/card.hpp"

using namespace pyops;
using namespace pyops::xpu;

namespace {

int failures = 0;

// Runs the kernel on a fresh card, with a block of 100 floats.
template <class Body>
void expect(const char* what, int model, bool faults, const Body& kernel) {
  Card card({sizeof(pyops_xpu_options), model, PYOPS_XPU_INT31, true});
  const Buffer<float> block(card.memory, 100);
  Failure failure;
  failure.capture([&] {
    run_kernel(card, what, 1 << 20, [&](Core& core) {
      if (core.id == 5) kernel(core, block.global());
    });
  });
  const bool faulted =
      failure.status == PYOPS_ERROR_BACKEND && std::strstr(failure.message.c_str(), "714");
  if (faults ? faulted && card.events().empty() : failure.status == PYOPS_OK) return;
  std::printf("%s: expected %s\n", what, faults ? "a kernel fault" : "success");
  ++failures;
}

}  // namespace

int main() {
  using Block = Global<float>;
  for (const bool over : {false, true}) {
    expect("16 KB of local memory", PYOPS_XPU_KUNLUN1, over, [&](Core& core, Block) {
      core.local<float>(4000);
      core.local<float>(96 + over);
    });
    expect("8 KB of local memory", PYOPS_XPU_KUNLUN2, over,
           [&](Core& core, Block) { core.local<float>(2048 + over); });
    expect("a local index", PYOPS_XPU_KUNLUN1, over,
           [&](Core& core, Block) { core.local<float>(8)[7 + over] = 1; });
    expect("a transfer's local end", PYOPS_XPU_KUNLUN1, over,
           [&](Core& core, Block block) { core.read(core.local<float>(8), block, 8 + over); });
    expect("a block's end", PYOPS_XPU_KUNLUN1, over, [&](Core& core, Block block) {
      core.write(block + 9 + over, core.local<float>(10), 10, 10);
    });
    expect("a block's start", PYOPS_XPU_KUNLUN1, over, [&](Core& core, Block block) {
      core.read(core.local<float>(10), block + (9 - over), 10, -1);
    });
  }
  return failures != 0;
}
