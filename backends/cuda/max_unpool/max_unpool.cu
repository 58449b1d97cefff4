// max_unpool, which writes zeros and values together, and its gradient, which is a gather.
//
// Indices nearly always lie in their own windows. A block therefore builds a box of the output in
// shared memory from the inputs that belong to it, and writes it once, in packs. It leaves a bit
// for each input that it could not place, and a second kernel scatters those: usually none.
#include "cuda/max_unpool/boxes.cuh"
#include "cuda/operators.hpp"
#include "cuda/planes.cuh"

namespace pyops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBoxWords = kBoxInputs / kWarp;

struct Operands {
  Array input, indices, output;
};

// The inputs that the first pass did not place.
struct Strays {
  unsigned* bits;  // kBoxWords for each box, or null
  unsigned* any;   // set if there is one, or null
};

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

template <class T>
struct BoxTile {
  Runs<T> rows;
  int slice_pitch, elements;
};

template <class T>
__global__ void __launch_bounds__(kBoxThreads)
    fill_boxes(Operands operands, Boxes boxes, BoxTile<T> layout, Strays strays) {
  const Box box = boxes.box(blockIdx.x);
  T values[kBoxRounds] = {};
  int64_t indices[kBoxRounds] = {};
  const auto load = [&]<class Index>(Index) {
    for (int round = 0; round < kBoxRounds; ++round) {
      const int input = threadIdx.x + round * kBoxThreads;
      if (input >= box.inputs) continue;
      indices[round] = fetch(operands.indices.as<Index>() + box.first_input + input);
      values[round] = fetch(operands.input.as<T>() + box.first_input + input);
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
  for (int round = 0; round < kBoxRounds; ++round) {
    const int input = threadIdx.x + round * kBoxThreads;
    cells[round] = -1;
    if (input >= box.inputs || !boxes.holds(indices[round])) continue;
    const auto [line, along] = boxes.width.divide(boxes.target(input, indices[round]));
    const auto [slice, row] = boxes.height.divide(line);
    const unsigned x = along - box.start[0], y = row - box.start[1], z = slice - box.start[2];
    if (x >= box.length[0] || y >= box.length[1] || z >= box.length[2]) continue;
    cells[round] = first_cell + z * layout.slice_pitch + y * layout.rows.pitch + x;
    combine(space, cells[round], values[round]);
  }
  __syncthreads();

#pragma unroll 1
  for (int z = 0; z < box.length[2]; ++z) {
    layout.rows.store(space + first_cell + z * layout.slice_pitch,
                      corner + z * boxes.height.value * boxes.width.value, box.length[1],
                      box.length[0]);
  }

  // A cell differs from its input's value if a duplicate has another.
  unsigned own_word = 0;
  const int lane = threadIdx.x % kWarp;
  for (int round = 0; round < kBoxRounds; ++round) {
    const bool stray = threadIdx.x + round * kBoxThreads < box.inputs &&
                       (cells[round] < 0 || space[cells[round]] != values[round]);
    const unsigned word = __ballot_sync(kAllLanes, stray);
    if (lane == round) own_word = word;
  }
  if (strays.bits && lane < kBoxRounds) {
    strays.bits[int64_t{blockIdx.x} * kBoxWords + threadIdx.x / kWarp * kBoxRounds + lane] =
        own_word;
  }
  if (strays.any && own_word) *strays.any = 1;
}

__device__ __forceinline__ void move_element(const Array& from, int64_t source, const Array& to,
                                             int64_t destination) {
  const auto move = [&]<class T>(T) { to.as<T>()[destination] = from.as<T>()[source]; };
  from.dtype == DType::u16   ? move(std::uint16_t{})
  : from.dtype == DType::u32 ? move(std::uint32_t{})
                             : move(uint64_t{});
}

// A warp looks at the bits of one box, two words to a lane, and works through those that are set.
__global__ void place_strays(Operands operands, Boxes boxes, const unsigned* bits,
                             IndexCheck::Reporter reporter) {
  static_assert(kBoxWords == 2 * kWarp);
  const int64_t number = thread_index() / kWarp;
  if (number >= boxes.count) return;
  const int lane = threadIdx.x % kWarp;
  const Pack<unsigned, 2> words = fetch_pack<2>(bits + 2 * thread_index());
  unsigned busy = __ballot_sync(kAllLanes, words[0] | words[1]);
  if (!busy) return;
  const Box box = boxes.box(number);
  for (; busy; busy &= busy - 1) {
    const int holder = __ffs(busy) - 1;
    for (int k = 0; k < 2; ++k) {
      if (!(__shfl_sync(kAllLanes, words[k], holder) >> lane & 1)) continue;
      const int word = 2 * holder + k;
      const int input = word % kBoxRounds * kBoxThreads + word / kBoxRounds * kWarp + lane;
      const int64_t index = read_index(operands.indices, box.first_input + input);
      if (!boxes.holds(index)) {
        reporter.report(index);
        continue;
      }
      move_element(operands.input, box.first_input + input, operands.output,
                   box.first_plane_output + boxes.target(input, index));
    }
  }
}

// ---- The plain scatter ----

// For the last duplicate to win, all inputs bid for their output with their own pixel's number.
enum class Step { write, open_bids, bid, write_winners };

struct Scatter {
  Planes<int64_t> input, indices, output;
  Order<int64_t> order;
  unsigned long long* bids;
  const unsigned* needed;  // if not null, there is work only when this is set
  IndexCheck::Reporter reporter;
};

__global__ void scatter(Scatter s, Step step) {
  if (s.needed && !*s.needed) return;
#pragma unroll 1
  for (int64_t i = thread_index(); i < s.order.count; i += int64_t{gridDim.x} * blockDim.x) {
    const Position<int64_t> at = s.order.position(i);
    const int64_t index = read_index(s.indices, s.indices.offset(at));
    if (!s.output.holds(index)) {
      s.reporter.report(index);
      continue;
    }
    const int64_t target = s.output.offset({at.image, at.channel, index});
    if (step == Step::open_bids) {
      s.bids[target] = 0;
    } else if (step == Step::bid) {
      atomicMax(s.bids + target, at.pixel);
    } else if (step == Step::write || s.bids[target] == at.pixel) {
      move_element(s.input, s.input.offset(at), s.output, target);
    }
  }
}

void launch_scatter(const Context& context, const MaxUnpool& r, const unsigned* needed,
                    const IndexCheck& check) {
  const Workspace<unsigned long long> bids(context, r.deterministic ? r.output.elements() : 0);
  const Scatter s{r.input,    r.indices, r.output,        {r.input, r.input.channels_last()},
                  bids.get(), needed,    check.reporter()};
  // One wave of blocks, which is quick to leave when there is nothing to do.
  constexpr int kBlocksPerMultiprocessor = 8;
  Grid grid = cover(r.input.elements(), kThreads);
  grid.blocks =
      std::min<int64_t>(grid.blocks, kBlocksPerMultiprocessor * device_of(context).multiprocessors);
  if (!r.deterministic) return launch(context, scatter, grid, s, Step::write);
  for (const Step step : {Step::open_bids, Step::bid, Step::write_winners}) {
    launch(context, scatter, grid, s, step);
  }
}

// ---- The gradient ----

// Each element is two loads, one after the other, so a thread keeps several in flight.
constexpr int kGatherRounds = 4;

template <class T, class Int>
__global__ void __launch_bounds__(kThreads)
    gather(Planes<Int> grad_output, Planes<Int> indices, T* grad_input, Order<Int> order,
           IndexCheck::Reporter reporter) {
  const Int first = static_cast<Int>(blockIdx.x) * (kThreads * kGatherRounds) + threadIdx.x;
  Position<Int> at[kGatherRounds];
  for (int k = 0; k < kGatherRounds; ++k) {
    at[k] = order.position(min(first + k * kThreads, order.count - 1));
  }
  int64_t index[kGatherRounds];
  const auto load = [&]<class Index>(Index) {
    for (int k = 0; k < kGatherRounds; ++k) {
      index[k] = fetch(indices.template as<Index>() + indices.offset(at[k]));
    }
  };
  indices.dtype == DType::i32 ? load(int32_t{}) : load(int64_t{});
  T values[kGatherRounds] = {};
  for (int k = 0; k < kGatherRounds; ++k) {
    if (!grad_output.holds(index[k])) continue;
    at[k].pixel = index[k];
    values[k] = fetch(grad_output.template as<T>() + grad_output.offset(at[k]));
  }
  for (int k = 0; k < kGatherRounds; ++k) {
    if (first + k * kThreads < order.count) grad_input[first + k * kThreads] = values[k];
    if (!grad_output.holds(index[k])) reporter.report(index[k]);
  }
}

// ---- Choice ----

template <class T>
bool try_boxes(const Context& context, const MaxUnpool& r, const IndexCheck& check) {
  const std::optional<Boxes> boxes = plan_boxes(r);
  if (!boxes) return false;
  const int64_t width = boxes->width.value, longest = boxes->axis[0].longest();
  const Runs<T> rows(longest, width);
  const int64_t slice_pitch = matching_pitch<T>(int64_t{rows.pitch} * boxes->axis[1].longest(),
                                                width * boxes->height.value);
  const int64_t elements =
      round_up(slice_pitch * boxes->axis[2].longest() + kPackCount<T>, kPackCount<T>);
  const int64_t bytes = elements * sizeof(T);
  if (bytes > kLargestBoxBytes) return false;

  const Operands operands{r.input, r.indices, r.output};
  const Workspace<unsigned> words(context, r.deterministic ? 1 : boxes->count * kBoxWords);
  if (r.deterministic) submit(context, Clear{words.get(), sizeof(unsigned)});
  launch(context, fill_boxes<T>, {boxes->count, kBoxThreads, bytes}, operands, *boxes,
         {rows, static_cast<int>(slice_pitch), static_cast<int>(elements)},
         r.deterministic ? Strays{.any = words.get()} : Strays{.bits = words.get()});
  if (r.deterministic) {
    launch_scatter(context, r, words.get(), check);
  } else {
    launch(context, place_strays, cover(boxes->count * kWarp, kThreads), operands, *boxes,
           words.get(), check.reporter());
  }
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
    launch_scatter(context, r, nullptr, check);
  });
  if (const auto index = check.bad_index()) fail_outside_plane(*index, r.output.pixels());
}

void run(const Context& context, const MaxUnpoolBackward& r) {
  const IndexCheck check(context, r.check_indices);
  const Grid grid{divide_up(r.grad_input.elements(), kThreads * kGatherRounds), kThreads};
  with_counter(fit_32_bits(r.grad_output, r.indices, r.grad_input), [&]<class Int>(Int) {
    with_type<std::uint16_t, std::uint32_t, uint64_t>(
        bits_dtype(r.grad_input.dtype), [&]<class T>(T) {
          launch(context, gather<T, Int>, grid, r.grad_output, r.indices, r.grad_input.as<T>(),
                 {r.grad_input, r.grad_input.channels_last()}, check.reporter());
        });
  });
  if (const auto index = check.bad_index()) fail_outside_plane(*index, r.grad_output.pixels());
}

}  // namespace pyops::cuda
