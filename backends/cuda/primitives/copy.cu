// Copies between any strides and dtypes.
//
// What operators ask for most is a change between channels-first and channels-last, often to or
// from float sums. If the sizes allow, a thread does it with 16-byte accesses by transposing a
// small square in its registers. Otherwise a block transposes a tile in shared memory. Either way
// both sides are accessed in whole sectors. The rest goes element by element through one kernel for
// all dtypes.
#include <algorithm>
#include <array>

#include "cuda/primitives/element.cuh"
#include "cuda/primitives/loops.cuh"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/runtime/operators.hpp"

namespace pyops::cuda {
namespace {

// The side of a square. Bytes stop at 8, since 16 rows of them would crowd the registers.
template <class From, class To>
constexpr int kSide = std::min({kPackCount<From>, kPackCount<To>, 8});

// ---- Contiguous conversions ----

constexpr int kConverted = kPackCount<Half>;  // by one thread

template <class From, class To>
__global__ void convert_packs(const From* source, To* destination, int64_t count) {
  wait_for_primary();
  const int64_t first = thread_from_end() * kConverted;
  if (first + kConverted <= count) {
    emit_pack(destination + first, narrow<To>(widen(load_pack<kConverted>(source + first))));
  } else {
#pragma unroll 1
    for (int64_t i = first; i < count; ++i) destination[i] = narrow<To>(widen(source[i]));
  }
}

// ---- Transposes ----

// The source has rows of consecutive columns, and the destination the reverse.
struct Matrices {
  int64_t rows, columns, source_pitch, destination_pitch;
  Nest outer;
};

// Threads are numbered by row within a band, then by column, then by band, all counted in squares.
struct Squares {
  Divisor<int64_t> band_rows, columns, bands;
};
// A warp then moves pieces of 64 bytes on one side and of 128 on the other.
template <class From>
constexpr int kBandRows = sizeof(From) < 4 ? 8 : 4;

template <class From, class To>
__global__ void transpose_squares(const From* source, To* destination, Squares squares,
                                  const __grid_constant__ Matrices m) {
  constexpr int kCount = kSide<From, To>;
  allow_dependent_launch();
  wait_for_primary();
  const auto [line, row_in_band] = squares.band_rows.divide(thread_from_end());
  const auto [stacked_band, square_column] = squares.columns.divide(line);
  const auto [matrix, band] = squares.bands.divide(stacked_band);
  const int64_t row = (band * squares.band_rows.value + row_in_band) * kCount;
  if (matrix >= m.outer.count || row >= m.rows) return;
  const int64_t column = square_column * kCount;
  const Nest::Offsets offsets = m.outer.offsets(matrix);
  source += offsets.source + row * m.source_pitch + column;
  destination += offsets.destination + column * m.destination_pitch + row;

  Pack<From, kCount> square[kCount];
  for (int r = 0; r < kCount; ++r) square[r] = load_pack<kCount>(source + r * m.source_pitch);
  for (int c = 0; c < kCount; ++c) {
    Pack<From, kCount> transposed;
    for (int r = 0; r < kCount; ++r) transposed[r] = square[r][c];
    emit_pack(destination + c * m.destination_pitch, narrow<To>(widen(transposed)));
  }
}

// A tile's sides are powers of two that follow the matrix, so that three channels fill it too.
constexpr int kTileBits = 11, kTile = 1 << kTileBits, kTileThreads = 128;
struct Tiles {
  int row_bits;
  Divisor<int64_t> across, down;
};

// A gap after every 32 elements moves each such line on by one, so a column meets all the banks:
//
//   element   0  1 .. 31  .  32 33 .. 63  .  64 ..
//   place     0  1 .. 31     33 34 .. 64     66 ..
__device__ __forceinline__ unsigned padded(unsigned element) { return element + element / kWarp; }

template <class From, class To>
__global__ void __launch_bounds__(kTileThreads)
    transpose_tiles(const From* source, To* destination, Tiles tiles,
                    const __grid_constant__ Matrices m) {
  __shared__ To tile[kTile + kTile / kWarp];
  allow_dependent_launch();
  wait_for_primary();
  const int row_bits = tiles.row_bits, column_bits = kTileBits - row_bits;
  const auto [stacked, across] = tiles.across.divide(block_from_end());
  const auto [matrix, down] = tiles.down.divide(stacked);
  const int64_t row = down << row_bits, column = across << column_bits;
  const int rows = min(m.rows - row, int64_t{kTile});
  const int columns = min(m.columns - column, int64_t{kTile});
  const Nest::Offsets offsets = m.outer.offsets(matrix);
  source += offsets.source + row * m.source_pitch + column;
  destination += offsets.destination + column * m.destination_pitch + row;

  // A thread's number and a round's are different bits of an element's. Their shares of a place
  // thus add up, and that of the round is the same for the whole block.
  const auto split = [](int i, int bits) { return int2{i >> bits, i & ((1 << bits) - 1)}; };
  constexpr int kRounds = kTile / kTileThreads;
  const auto [own_row, own_column] = split(threadIdx.x, column_bits);
  source += own_row * m.source_pitch + own_column;
  From values[kRounds] = {};
  for (int k = 0; k < kRounds; ++k) {
    const auto [r, c] = split(k * kTileThreads, column_bits);
    if (r < rows - own_row && c < columns - own_column)
      values[k] = load(source + (r * m.source_pitch + c));
  }
  for (int k = 0; k < kRounds; ++k) {
    tile[padded(threadIdx.x) + padded(k * kTileThreads)] = narrow<To>(widen(values[k]));
  }
  __syncthreads();
  const auto [first_column, first_row] = split(threadIdx.x, row_bits);
  destination += first_column * m.destination_pitch + first_row;
  const To* const transposed = tile + padded((first_row << column_bits) + first_column);
  for (int k = 0; k < kRounds; ++k) {
    const auto [c, r] = split(k * kTileThreads, row_bits);
    if (r < rows - first_row && c < columns - first_column) {
      destination[c * m.destination_pitch + r] = transposed[padded((r << column_bits) + c)];
    }
  }
}

// Whether packs of `count` tile both sides of a transpose.
bool fits_squares(const Copy& copy, int count) {
  const Loops& loops = copy.loops;
  int64_t sizes = loops.size[0] | loops.size[1];
  sizes |= loops.source_stride[0] | loops.destination_stride[1];
  for (int a = 2; a < loops.rank; ++a)
    sizes |= loops.source_stride[a] | loops.destination_stride[a];
  return sizes % count == 0 && is_aligned(copy.source.data) && is_aligned(copy.destination.data);
}

// A block would have next to nothing to do with one such matrix.
bool is_too_small_to_transpose(const Copy& copy) {
  const int side = std::min<int>(kPackBytes / size_of(copy.source.dtype), kSide<char, char>);
  return copy.loops.size[0] * copy.loops.size[1] < kTile / 4 && !fits_squares(copy, side);
}

template <class From, class To>
void launch_transpose(const Context& context, const Copy& copy) {
  const Loops& loops = copy.loops;
  const Matrices m{loops.size[0], loops.size[1], loops.source_stride[0],
                   loops.destination_stride[1], Nest(loops, 2)};
  const From* source = copy.source.as<From>();
  To* destination = copy.destination.as<To>();
  if (constexpr int kCount = kSide<From, To>; fits_squares(copy, kCount)) {
    const int64_t rows = m.rows / kCount, columns = m.columns / kCount;
    const int64_t band_rows = std::min<int64_t>(rows, kBandRows<From>);
    const int64_t bands = divide_up(rows, band_rows);
    launch_as_dependent(context, transpose_squares<From, To>,
                        cover(band_rows * columns * bands * m.outer.count), source, destination,
                        {band_rows, columns, bands}, m);
    return;
  }
  const auto bits = [](uint64_t size) { return static_cast<int>(std::bit_width(size - 1)); };
  const int row_bits = std::min(bits(m.rows), std::max(kTileBits / 2, kTileBits - bits(m.columns)));
  const int64_t across = divide_up(m.columns, kTile >> row_bits);
  const int64_t down = divide_up(m.rows, 1 << row_bits);
  launch_as_dependent(context, transpose_tiles<From, To>,
                      {across * down * m.outer.count, kTileThreads}, source, destination,
                      {row_bits, across, down}, m);
}

// ---- Everything else ----

// Holds a value of any dtype that can be converted.
struct Number {
  double real, imag;
  int64_t integer;
};

__device__ Number read_number(const Array& array, int64_t i) {
  switch (array.dtype) {
    case DType::f16:
      return {widen(array.as<Half>()[i])};
    case DType::bf16:
      return {widen(array.as<BFloat16>()[i])};
    case DType::f32:
      return {array.as<float>()[i]};
    case DType::f64:
      return {array.as<double>()[i]};
    case DType::c64:
      return {array.as<float>()[2 * i], array.as<float>()[2 * i + 1]};
    case DType::c128:
      return {array.as<double>()[2 * i], array.as<double>()[2 * i + 1]};
    default:
      const int64_t n = array.dtype == DType::i32 ? array.as<int32_t>()[i] : array.as<int64_t>()[i];
      return {static_cast<double>(n), 0, n};
  }
}

__device__ void write_number(const Array& array, int64_t i, const Number& number) {
  switch (array.dtype) {
    case DType::f16:
      array.as<Half>()[i] = narrow<Half>(number.real);
      return;
    case DType::bf16:
      array.as<BFloat16>()[i] = narrow<BFloat16>(number.real);
      return;
    case DType::f32:
      array.as<float>()[i] = number.real;
      return;
    case DType::f64:
      array.as<double>()[i] = number.real;
      return;
    case DType::c64:
      array.as<Complex<float>>()[i] = {narrow<float>(number.real), narrow<float>(number.imag)};
      return;
    case DType::c128:
      array.as<Complex<double>>()[i] = {number.real, number.imag};
      return;
    case DType::i32:
      array.as<int32_t>()[i] = number.integer;
      return;
    default:
      array.as<int64_t>()[i] = number.integer;
  }
}

__global__ void convert_elements(Array source, Array destination,
                                 const __grid_constant__ Nest nest) {
  if (thread_index() >= nest.count) return;
  const Nest::Offsets offsets = nest.offsets(thread_index());
  write_number(destination, offsets.destination, read_number(source, offsets.source));
}

constexpr int kMoveThreads = 256, kMoved = 4;  // units of one thread

// Offsets count bytes.
template <class Unit>
__global__ void __launch_bounds__(kMoveThreads)
    move_units(const char* source, char* destination, const __grid_constant__ Nest nest) {
  const int64_t first = int64_t{blockIdx.x} * kMoved * kMoveThreads + threadIdx.x;
  const auto exists = [&](int k) { return first + k * kMoveThreads < nest.count; };
  if (nest.is_narrow()) {
    int from[kMoved], to[kMoved];
    nest.offsets(first, kMoveThreads, from, to);
    Unit units[kMoved];
    for (int k = 0; k < kMoved; ++k) {
      if (exists(k)) units[k] = *reinterpret_cast<const Unit*>(source + from[k]);
    }
    for (int k = 0; k < kMoved; ++k) {
      if (exists(k)) *reinterpret_cast<Unit*>(destination + to[k]) = units[k];
    }
    return;
  }
#pragma unroll 1
  for (int k = 0; k < kMoved && exists(k); ++k) {
    const Nest::Offsets offsets = nest.offsets(first + k * kMoveThreads);
    *reinterpret_cast<Unit*>(destination + offsets.destination) =
        *reinterpret_cast<const Unit*>(source + offsets.source);
  }
}

// Moves contiguous runs, of one element at least, in the widest unit that keeps them all aligned.
void launch_move(const Context& context, const Copy& copy) {
  const Loops& loops = copy.loops;
  const int bytes = size_of(copy.source.dtype);
  const bool runs = loops.source_stride[0] == 1 && loops.destination_stride[0] == 1;
  const int64_t run_bytes = runs ? loops.size[0] * bytes : bytes;
  uint64_t bits = kPackBytes | run_bytes | reinterpret_cast<std::uintptr_t>(copy.source.data) |
                  reinterpret_cast<std::uintptr_t>(copy.destination.data);
  for (int a = runs; a < loops.rank; ++a) {
    bits |= (loops.source_stride[a] | loops.destination_stride[a]) * bytes;
  }
  const int unit_bits = std::countr_zero(bits), unit = 1 << unit_bits;
  Nest nest(loops, loops.rank);
  if (run_bytes > unit) nest.add(run_bytes / unit, unit, unit);
  for (int a = runs; a < loops.rank; ++a) {
    nest.add(loops.size[a], loops.source_stride[a] * bytes, loops.destination_stride[a] * bytes);
  }
  const std::array kernels{move_units<Word<1>>, move_units<Word<2>>, move_units<Word<4>>,
                           move_units<Word<8>>, move_units<Word<16>>};
  launch(context, kernels[unit_bits], {divide_up(nest.count, kMoved * kMoveThreads), kMoveThreads},
         copy.source.as<char>(), copy.destination.as<char>(), nest);
}

// Calls action(From{}, To{}) if the copy converts between float and a half type.
template <class Action>
bool with_half_conversion(const Copy& copy, const Action& action) {
  const DType from = copy.source.dtype, to = copy.destination.dtype;
  if (from == DType::f32 && is_half(to)) {
    with_type<Half, BFloat16>(to, [&](auto half) { action(float{}, half); });
  } else if (is_half(from) && to == DType::f32) {
    with_type<Half, BFloat16>(from, [&](auto half) { action(half, float{}); });
  } else {
    return false;
  }
  return true;
}

}  // namespace

void run(const Context& context, const Copy& copy) {
  const Loops& loops = copy.loops;
  const DType dtype = copy.source.dtype;
  const bool converts = dtype != copy.destination.dtype;
  const bool transposes = loops.rank > 1 && loops.destination_stride[0] == 1 &&
                          loops.source_stride[1] == 1 && loops.source_stride[0] != 1 &&
                          loops.size[0] * loops.size[1] >= kWarp;
  const bool contiguous = loops.rank == 1 && loops.source_stride[0] == 1 &&
                          loops.destination_stride[0] == 1 && is_aligned(copy.source.data) &&
                          is_aligned(copy.destination.data);
  const auto transpose = [&]<class From, class To>(From, To) {
    launch_transpose<From, To>(context, copy);
  };
  const auto convert = [&]<class From, class To>(From, To) {
    launch_as_dependent(context, convert_packs<From, To>,
                        cover(divide_up(loops.size[0], kConverted)), copy.source.as<From>(),
                        copy.destination.as<To>(), loops.size[0]);
  };

  if (converts) {
    if (transposes && with_half_conversion(copy, transpose)) return;
    if (contiguous && with_half_conversion(copy, convert)) return;
    if (contiguous && dtype == DType::f64 && copy.destination.dtype == DType::f32) {
      return convert(double{}, float{});
    }
    launch(context, convert_elements, cover(loops.count()), copy.source, copy.destination,
           Nest(loops));
  } else if (transposes && !is_complex(dtype) && !is_too_small_to_transpose(copy)) {
    with_type<std::uint8_t, std::uint16_t, std::uint32_t, uint64_t>(
        bits_dtype(dtype), [&](auto bits) { transpose(bits, bits); });
  } else {
    launch_move(context, copy);
  }
}

}  // namespace pyops::cuda
