// Strided copies, conversions and clearing.
//
// A task is a tile of two axes: the destination's innermost, and the source's if that is another.
// Both sides of a tile then use whole cache lines. A change of layout transposes squares in
// registers, and contiguous rows of floating types convert a vector at a time.
#include <cstdlib>
#include <cstring>

#include "cpu/primitives/copy/walk.hpp"
#include "cpu/primitives/matrix.hpp"
#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"
#include "cpu/primitives/stream.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace {

// Both sides of a tile fit the L2 cache with room to spare.
constexpr int64_t kTileElements = 16384;
// The row of a tile that is read across. Each of its elements keeps a cache line and a page in use.
constexpr int64_t kCrossedRow = 64;
// Where the destination's rows lie a page apart too, they are made in a buffer and written in runs.
constexpr int64_t kStagedRow = 256, kPageBytes = 4096;
// Below this, a loop along the row costs more than its work, so the tile is walked by columns.
constexpr int64_t kShortRow = 8;
// Two axes with fewer elements than this do not make up for a task.
constexpr int64_t kTinyTile = 512;
constexpr int64_t kClearBytes = 1 << 16;

struct Side {
  int64_t size, source_stride, destination_stride;
};

struct Tile {
  const void* source;
  void* destination;
  Side row, column;
  bool streamed;  // if it is staged
};

using Kernel = void (*)(Tile);

// Integer, real, complex. A conversion never moves down that order.
template <class T>
constexpr int kKind = std::is_integral_v<T> ? 0 : 1;
template <class Real>
constexpr int kKind<Complex<Real>> = 2;

template <class To, class From>
PYOPS_INLINE To converted(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kKind<To> < 2) {
    return narrow<To>(widen(value));
  } else if constexpr (kKind<From> < 2) {
    return {converted<decltype(To::real)>(value), 0};
  } else {
    return {converted<decltype(To::real)>(value.real), converted<decltype(To::real)>(value.imag)};
  }
}

template <class To, class From>
[[gnu::noinline]] void copy_elements(Tile tile) {
  if (tile.row.size < kShortRow && tile.column.size > tile.row.size) {
    std::swap(tile.row, tile.column);
  }
  for (int64_t j = 0; j < tile.column.size; ++j) {
    const From* source = static_cast<const From*>(tile.source) + j * tile.column.source_stride;
    To* destination = static_cast<To*>(tile.destination) + j * tile.column.destination_stride;
    for (int64_t i = 0; i < tile.row.size; ++i) {
      destination[i * tile.row.destination_stride] =
          converted<To>(source[i * tile.row.source_stride]);
      asm("");  // Strides leave nothing to vectorise, and trying takes long to compile.
    }
  }
}

// These two take rows that are contiguous on both sides.
template <class T>
void copy_contiguous(Tile tile) {
  for (int64_t j = 0; j < tile.column.size; ++j) {
    std::memcpy(static_cast<T*>(tile.destination) + j * tile.column.destination_stride,
                static_cast<const T*>(tile.source) + j * tile.column.source_stride,
                tile.row.size * sizeof(T));
  }
}
template <class To, class From>
void convert_contiguous(Tile tile) {
  copy_rows<From, To>({static_cast<const From*>(tile.source), tile.column.source_stride},
                      {static_cast<To*>(tile.destination), tile.column.destination_stride},
                      tile.column.size, tile.row.size);
}

// For a source that is contiguous along columns, and a destination along rows.
template <class T>
void copy_transposed(Tile tile) {
  constexpr int kWidth = kLanes<TransposedLane<T>>;
  if (tile.row.size < kWidth || tile.column.size < kWidth) return copy_elements<T, T>(tile);
  transpose_matrix<T, T>({static_cast<const T*>(tile.source), 1, tile.row.source_stride},
                         {static_cast<T*>(tile.destination), tile.column.destination_stride},
                         tile.column.size, tile.row.size);
}

// The same, a few cache lines of each source run at a time. Rows are under twice kStagedRow.
template <class T>
void copy_staged(Tile tile) {
  constexpr int64_t kLine = kCacheLine / sizeof(T), kRows = 2 * kLine;
  constexpr int64_t kPitch = 2 * kStagedRow + kLine;  // An odd number of lines uses all cache sets.
  alignas(kCacheLine) T staged[kRows * kPitch];
  for (int64_t first = 0; first < tile.column.size; first += kRows) {
    const int64_t rows = std::min(kRows, tile.column.size - first);
    const int64_t lead = std::min(first, kRows - rows);  // Whole vectors transpose faster.
    copy_transposed<T>({static_cast<const T*>(tile.source) + first - lead,
                        staged,
                        tile.row,
                        {lead + rows, 1, kPitch}});
    for (int64_t j = 0; j < rows; ++j) {
      write_bytes(static_cast<T*>(tile.destination) + (first + j) * tile.column.destination_stride,
                  staged + (lead + j) * kPitch, tile.row.size * sizeof(T), tile.streamed);
    }
  }
}

bool is_staged(DType from, DType to, Side row, Side column) {
  return from == to && size_of(to) <= 8 && column.source_stride == 1 &&
         row.destination_stride == 1 && std::min(row.size, column.size) >= kCrossedRow / 2 &&
         std::min(std::abs(row.source_stride), std::abs(column.destination_stride)) * size_of(to) >=
             kPageBytes;
}

template <class Action>
void with_convertible_type(DType dtype, const Action& action) {
  with_type<float, double, Half, BFloat16, Complex<float>, Complex<double>, int32_t, int64_t>(
      dtype, action);
}

Kernel choose_kernel(DType from, DType to, Side row, Side column) {
  const bool rows = row.source_stride == 1 && row.destination_stride == 1 && row.size >= kShortRow;
  const bool transposed = column.source_stride == 1 && row.destination_stride == 1;
  Kernel kernel = nullptr;
  if (from == to && from == DType::c128) {
    using T = Complex<double>;
    kernel = rows ? copy_contiguous<T> : copy_elements<T, T>;
  } else if (from == to) {
    const DType bits = bits_dtype(from);
    with_type<std::uint8_t, std::uint16_t, std::uint32_t, uint64_t>(bits, [&]<class T>(T) {
      kernel = rows ? copy_contiguous<T> : transposed ? copy_transposed<T> : copy_elements<T, T>;
      if (is_staged(from, to, row, column)) kernel = copy_staged<T>;
    });
  } else {
    with_convertible_type(from, [&]<class From>(From) {
      with_convertible_type(to, [&]<class To>(To) {
        if constexpr (kKind<From> <= kKind<To> && !std::is_same_v<From, To>) {
          kernel = copy_elements<To, From>;
          if constexpr (kKind<From> == 1 && kKind<To> == 1) {
            if (rows) kernel = convert_contiguous<To, From>;
          }
        }
      });
    });
  }
  if (!kernel) fail(PYOPS_ERROR_TYPE, "cannot convert ", from, " to ", to);
  return kernel;
}

Side side_of(const Loops& loops, int a) {
  if (a >= loops.rank) return {1, 0, 0};
  return {loops.size[a], loops.source_stride[a], loops.destination_stride[a]};
}

// If the source is denser along another axis than the first, moves that axis to second place.
bool bring_source_axis_in(Loops& loops) {
  int best = 0;
  for (int a = 1; a < loops.rank; ++a) {
    const int64_t stride = std::abs(loops.source_stride[a]);
    if (stride != 0 && stride < std::abs(loops.source_stride[best])) best = a;
  }
  if (best == 0) return false;
  for (int64_t* field : {loops.size, loops.source_stride, loops.destination_stride}) {
    std::rotate(field + 1, field + best, field + best + 1);
  }
  return true;
}

// If the first two axes are tiny, takes the second out, so that tiles lie along the third. A task
// then copies a *layer* of its tile for each position on the axis that this returns.
Side take_layers(Loops& loops) {
  if (loops.rank < 3 || loops.size[0] * loops.size[1] >= kTinyTile ||
      loops.size[2] <= loops.size[1]) {
    return {1, 0, 0};
  }
  const Side layers = side_of(loops, 1);
  for (int64_t* field : {loops.size, loops.source_stride, loops.destination_stride}) {
    std::copy(field + 2, field + loops.rank, field + 1);
  }
  --loops.rank;
  return layers;
}

void stream_zeros(std::uint8_t* run, int64_t bytes) {
  const Range lines = whole_lines(run, bytes);
  std::memset(run, 0, lines.begin);
  for (int64_t i = lines.begin; i < lines.end; i += kVectorBytes) {
    isa::stream(run + i, Vec<int32_t>::Raw{});
  }
  std::memset(run + lines.end, 0, bytes - lines.end);
}

}  // namespace

void run(const Context&, const Copy& request) {
  Loops loops = request.loops;
  const int64_t count = loops.count();
  if (count == 0) return;
  const bool crossed = bring_source_axis_in(loops);
  const Side layers = take_layers(loops);
  const Side row = side_of(loops, 0), column = side_of(loops, 1);
  const Kernel kernel = choose_kernel(request.source.dtype, request.destination.dtype, row, column);

  const DType dtype = request.destination.dtype;
  const bool streamed = count * size_of(dtype) >= kStreamedBytes;
  const int64_t longest = is_staged(request.source.dtype, dtype, row, column) ? kStagedRow
                          : crossed ? std::max(kCrossedRow, kTileElements / 4 / column.size)
                                    : kTileElements;
  const int64_t width = row.size < 2 * longest ? row.size : round_up(longest, kCrossedRow);
  const int64_t area = layers.size > 1 ? kTileElements / 4 / layers.size : kTileElements;
  const int64_t height = round_up(divide_up(area, width), crossed ? kCrossedRow : 1);
  const int64_t across = divide_up(row.size, width), down = divide_up(column.size, height);
  const int64_t tasks = across * down * (count / row.size / column.size / layers.size);
  parallel_for(team_size(tasks, count / 4), tasks, [&](int64_t task, int) {
    const Range i = piece(task % across, width, row.size);
    const Range j = piece(task / across % down, height, column.size);
    Offsets at = offsets_of(loops, 2, task / across / down);
    at.source += i.begin * row.source_stride + j.begin * column.source_stride;
    at.destination += i.begin * row.destination_stride + j.begin * column.destination_stride;
    for (int64_t layer = 0; layer < layers.size; ++layer) {
      kernel({request.source.as<char>() + at.source * size_of(request.source.dtype),
              request.destination.as<char>() + at.destination * size_of(request.destination.dtype),
              {i.size(), row.source_stride, row.destination_stride},
              {j.size(), column.source_stride, column.destination_stride},
              streamed});
      at.source += layers.source_stride, at.destination += layers.destination_stride;
    }
  });
}

void run(const Context&, const Clear& request) {
  const int64_t bytes = request.bytes, tasks = divide_up(bytes, kClearBytes);
  parallel_for(team_size(tasks, bytes / 16), tasks, [&](int64_t task, int) {
    const Range range = piece(task, kClearBytes, bytes);
    auto* run = static_cast<std::uint8_t*>(request.memory) + range.begin;
    bytes < kStreamedBytes ? void(std::memset(run, 0, range.size()))
                           : stream_zeros(run, range.size());
  });
}

}  // namespace pyops::cpu
