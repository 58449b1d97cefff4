// max_unpool, which writes zeros and values together.
//
// Indices nearly always lie in their own windows. A block therefore builds a box of the output in
// shared memory from the inputs that belong to it, and writes it once, in packs. It leaves a bit
// for each input that it could not place, and a second kernel scatters those: usually none. A box
// of whole planes needs neither, since it holds every output that its inputs can name.
#include "cuda/ops/max_unpool/boxes.cuh"
#include "cuda/ops/max_unpool/scatter.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"
#include "runtime/carver.hpp"

namespace pyops::cuda {
namespace {

constexpr int kBoxWarps = kBoxThreads / kWarp;

struct Operands {
  Array input, indices, output;
  IndexCheck::Reporter reporter;
};

// The inputs that the first pass did not place. Null if it places them all.
struct Strays {
  Findings* findings;
  std::uint8_t* warps;    // whether each has any
  std::uint8_t* threads;  // in those warps, a bit for each round
};

// Places them in `memory`, which may be null, and returns their size in bytes.
int64_t lay_out(const Boxes& boxes, char* memory, Strays& strays) {
  Carver carve(kPackBytes, memory);
  carve(strays.findings, 1);
  carve(strays.warps, boxes.count * kBoxWarps);
  carve(strays.threads, boxes.count * kBoxThreads);
  return carve.bytes();
}

// Cells start as zeros. Combining duplicates, and not overwriting them, keeps this free of races.
template <class T>
__device__ __forceinline__ void combine(T* tile, int cell, T value) {
  unsigned* const words = reinterpret_cast<unsigned*>(tile);
  if constexpr (sizeof(T) == 2) {
    atomicOr(words + (cell >> 1), unsigned{value} << (cell & 1) * 16);
  } else if constexpr (sizeof(T) == 4) {
    atomicOr(words + cell, value);
  } else {
    atomicOr(words + 2 * cell, static_cast<unsigned>(value));
    atomicOr(words + 2 * cell + 1, static_cast<unsigned>(value >> 32));
  }
}

// In shared memory each element has the same place within a pack as in the output.
struct BoxTile {
  int row_pitch, slice_pitch, elements;
};

// How far `address` lies past a multiple of kCount elements.
template <int kCount, class T>
__device__ __forceinline__ int phase_of(const T* address) {
  return reinterpret_cast<std::uintptr_t>(address) / sizeof(T) % kCount;
}

// The least pitch in shared memory for `length` elements that are `stride` apart in the output.
template <class T>
int64_t matching_pitch(int64_t length, int64_t stride) {
  return length + ((stride - length) & (kPackCount<T> - 1));
}

// The whole block calls this. Warps start on a sector, so that none is written in halves.
template <class T>
__device__ __forceinline__ void store_run(const T* from, T* to, int length) {
  constexpr int kPack = kPackCount<T>;
  int first = threadIdx.x * kPack - phase_of<2 * kPack>(to);
#pragma unroll 1
  for (; first < length; first += kBoxThreads * kPack) {
    if (first >= 0 && first + kPack <= length) {
      emit_pack(to + first, load_pack<kPack>(from + first));
    } else {
#pragma unroll 1
      for (int k = max(first, 0); k < min(first + kPack, length); ++k) to[k] = from[k];
    }
  }
}

// Turns the indices of a thread's inputs into cells of the tile, or -1. Most boxes need few of the
// divisions, so each has its own loop.
__device__ __forceinline__ void find_cells(const Boxes& boxes, const Box& box,
                                           const BoxTile& layout,
                                           const int64_t (&indices)[kBoxRounds],
                                           int (&cells)[kBoxRounds]) {
  const auto each = [&](const auto& change) {
    for (int round = 0; round < kBoxRounds; ++round)
      cells[round] = change(cells[round], threadIdx.x + round * kBoxThreads);
  };
  for (int round = 0; round < kBoxRounds; ++round) cells[round] = indices[round];
  if (boxes.lanes.value > 1 || boxes.planes_per_box > 1) {
    each([&](unsigned pixel, int input) { return boxes.target(input, min(pixel, boxes.pixels)); });
  }
  if (boxes.width.value >= boxes.plane_outputs) {
    each([&](unsigned target, int) {
      const unsigned x = target - box.start[0];
      return x < box.length[0] * box.length[1] * box.length[2] ? int(x) : -1;
    });
  } else {
    each([&](int target, int) {
      const auto [line, along] = boxes.width.divide(target & INT32_MAX);
      const auto [slice, row] = boxes.height.divide(line);
      const unsigned x = along - box.start[0], y = row - box.start[1], z = slice - box.start[2];
      const bool inside = x < box.length[0] && y < box.length[1] && z < box.length[2];
      return inside ? int(z * layout.slice_pitch + y * layout.row_pitch + x) : -1;
    });
  }
  for (int round = 0; round < kBoxRounds; ++round) {
    if (!boxes.holds(indices[round])) cells[round] = -1;
  }
}

// Writes a box's input straight to the output.
__device__ __forceinline__ void place(const Operands& operands, const Boxes& boxes, const Box& box,
                                      int input, int64_t index, uint64_t value) {
  if (!boxes.holds(index)) return operands.reporter.report(index);
  write_bits(operands.output, box.first_plane_output + boxes.target(input, index), value);
}

template <class T>
__global__ void __launch_bounds__(kBoxThreads, sizeof(T) < 8 ? kResidentThreads / kBoxThreads : 1)
    fill_boxes(Operands operands, Boxes boxes, BoxTile layout, Strays strays) {
  allow_dependent_launch();
  const Box box = boxes.box(blockIdx.x);
  const int own_inputs = box.inputs - threadIdx.x;  // has those of the rounds that begin below it
  T values[kBoxRounds];
  int64_t indices[kBoxRounds];
  const auto load = [&]<class Index>(Index) {
    const Index* const index = operands.indices.as<Index>() + box.first_input + threadIdx.x;
    const T* const value = operands.input.as<T>() + box.first_input + threadIdx.x;
    for (int round = 0, input = 0; round < kBoxRounds; ++round, input += kBoxThreads) {
      indices[round] = input < own_inputs ? fetch(index + input) : -1;
      values[round] = input < own_inputs ? fetch(value + input) : 0;
    }
  };
  operands.indices.dtype == DType::i32 ? load(int32_t{}) : load(int64_t{});

  T* const space = shared_memory<T>();
  constexpr int kPack = kPackCount<T>;
#pragma unroll 2
  for (int i = threadIdx.x * kPack; i < layout.elements; i += kBoxThreads * kPack) {
    store_pack(space + i, Pack<T, kPack>{});
  }
  T* const corner =
      operands.output.as<T>() + box.first_plane_output +
      ((box.start[2] * boxes.height.value + box.start[1]) * boxes.width.value + box.start[0]);
  const int first_cell = phase_of<kPack>(corner);
  __syncthreads();

  int cells[kBoxRounds];
  find_cells(boxes, box, layout, indices, cells);
  for (int round = 0; round < kBoxRounds; ++round) {
    if (cells[round] >= 0) combine(space, first_cell + cells[round], values[round]);
  }
  __syncthreads();

#pragma unroll 1
  for (int z = 0; z < box.length[2]; ++z) {
#pragma unroll 1
    for (int y = 0; y < box.length[1]; ++y) {
      store_run(space + first_cell + z * layout.slice_pitch + y * layout.row_pitch,
                corner + (z * boxes.height.value + y) * boxes.width.value, box.length[0]);
    }
  }

  // A cell differs from its input's value if a duplicate has another.
  unsigned own_bits = 0;
  for (int round = 0; round < kBoxRounds; ++round) {
    const bool stray = cells[round] < 0 ? round * kBoxThreads < own_inputs
                                        : space[first_cell + cells[round]] != values[round];
    own_bits |= stray << round;
  }
  if (!strays.findings) {
    __syncthreads();
#pragma unroll 1
    for (; own_bits; own_bits &= own_bits - 1) {
      const int input = (__ffs(own_bits) - 1) * kBoxThreads + threadIdx.x;
      place(operands, boxes, box, input, read_index(operands.indices, box.first_input + input),
            operands.input.as<T>()[box.first_input + input]);
    }
    return;
  }
  const bool any = __any_sync(kAllLanes, own_bits);
  const int64_t thread = int64_t{blockIdx.x} * kBoxThreads + threadIdx.x;
  if (threadIdx.x % kWarp == 0) strays.warps[uint64_t(thread) / kWarp] = any;
  if (any) strays.threads[thread] = own_bits;
  if (thread == 0) *strays.findings = {};
}

// Of one block: many, to be done quickly if there is nothing to do, but not so many that few blocks
// would have all the work otherwise.
constexpr int kStrayBoxes = 16;

// A thread takes over from the one with its number in fill_boxes. The blocks work on neighbouring
// boxes at any time, so that scattered writes meet in L2.
__global__ void place_strays(Operands operands, Boxes boxes, Strays strays) {
  allow_dependent_launch();
  wait_for_primary();
  const auto box_number = [](int k) { return int64_t{k} * gridDim.x + blockIdx.x; };
  const int lane = threadIdx.x % kWarp;
  const bool any = box_number(lane) < boxes.count &&
                   strays.warps[box_number(lane) * kBoxWarps + threadIdx.x / kWarp];
  unsigned busy = __ballot_sync(kAllLanes, any);
  if (busy && lane == 0) strays.findings->strays = 1;
  for (; busy; busy &= busy - 1) {
    const int64_t number = box_number(__ffs(busy) - 1);
    const Box box = boxes.box(number);
    const unsigned rounds = strays.threads[number * kBoxThreads + threadIdx.x];
    // All loads come before the first store, so that they overlap.
    int64_t indices[kBoxRounds];
    uint64_t values[kBoxRounds];
    for (int round = 0; round < kBoxRounds; ++round) {
      if (!(rounds >> round & 1)) continue;
      const int64_t input = box.first_input + round * kBoxThreads + threadIdx.x;
      indices[round] = read_index(operands.indices, input);
      values[round] = read_bits(operands.input, input);
    }
    for (int round = 0; round < kBoxRounds; ++round) {
      if (!(rounds >> round & 1)) continue;
      place(operands, boxes, box, round * kBoxThreads + threadIdx.x, indices[round], values[round]);
    }
  }
}

// Windows that overlap leave strays at every cut through a plane. Clearing the output first costs
// less than those while it stays in L2, or if they overlap far.
bool clearing_pays(const Context& context, const MaxUnpool& r) {
  const int64_t bytes = r.output.elements() * size_of(r.output.dtype);
  const int strides = bytes <= device_of(context).l2_bytes ? 1 : 2;
  const auto overlaps = [&](const Window& w) { return w.span() > strides * w.stride; };
  return !r.deterministic && std::ranges::any_of(r.window, overlaps);
}

template <class T>
bool try_boxes(const Context& context, const MaxUnpool& r, const IndexCheck& check) {
  const std::optional<Boxes> boxes = plan_boxes(r);
  if (!boxes || (boxes->cut_planes() && clearing_pays(context, r))) return false;
  const int64_t width = boxes->width.value, longest = boxes->axis[0].longest();
  const int64_t row_pitch = matching_pitch<T>(longest, width);
  const int64_t slice_pitch =
      matching_pitch<T>(row_pitch * boxes->axis[1].longest(), width * boxes->height.value);
  const int64_t elements =
      round_up(slice_pitch * boxes->axis[2].longest() + kPackCount<T>, kPackCount<T>);
  const int64_t bytes = elements * sizeof(T);
  if (bytes > kLargestBoxBytes) return false;

  const Operands operands{r.input, r.indices, r.output, check.reporter()};
  const Grid grid{boxes->count, kBoxThreads, bytes};
  const BoxTile layout{int(row_pitch), int(slice_pitch), int(elements)};
  Strays strays{};
  if (!boxes->cut_planes() && !r.deterministic) {
    launch(context, fill_boxes<T>, grid, operands, *boxes, layout, strays);
    return true;
  }
  const Workspace<char> memory(context, lay_out(*boxes, nullptr, strays));
  lay_out(*boxes, memory.get(), strays);
  launch(context, fill_boxes<T>, grid, operands, *boxes, layout, strays);
  launch_as_dependent(context, place_strays, {divide_up(boxes->count, kStrayBoxes), kBoxThreads},
                      operands, *boxes, strays);
  if (r.deterministic) launch_scatter(context, r, strays.findings, check);
  return true;
}

}  // namespace

void run(const Context& context, const MaxUnpool& request) {
  MaxUnpool r = request;
  r.input.dtype = r.output.dtype = bits_dtype(r.input.dtype);
  const IndexCheck check(context, r.check_indices);
  with_type<std::uint16_t, std::uint32_t, uint64_t>(r.input.dtype, [&]<class T>(T) {
    if (try_boxes<T>(context, r, check)) return;
    submit(context, Clear{r.output.data, r.output.elements() * sizeof(T)});
    if (r.deterministic || !fit_32_bits(r.input, r.indices, r.output)) {
      return launch_scatter(context, r, nullptr, check);
    }
    const Grid grid{divide_up(r.input.elements(), kScattered * kScatterThreads), kScatterThreads};
    launch_as_dependent(context, write_inputs<T>, grid, r.input, r.indices, r.output,
                        {r.input, r.input.channels_last()}, check.reporter());
  });
  if (const auto index = check.bad_index()) fail_outside_plane(*index, r.output.pixels());
}

}  // namespace pyops::cuda
