// Sums over the axes that were broadcast, kept in double or in 64-bit integers.
//
// A task adds up one block of neighbouring results. If blocks are too few to occupy many threads,
// the terms are cut into parts too, whose sums are then added in order. The cut depends on the
// shape alone, and so do the results.
#include <complex>
#include <cstdlib>

#include "cpu/primitives/copy/walk.hpp"
#include "cpu/primitives/range.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {
namespace {

constexpr int64_t kBlock = 512;
// Fewer results than this cannot fill vectors, so the innermost loop runs over terms.
constexpr int64_t kNarrowBlock = 8;
// Terms are taken this many at a time, so that a narrow block finds them in the cache again.
constexpr int64_t kRun = 1024;
constexpr int64_t kWantedTasks = 128;

template <class Total, class T>
Total add_run(const T* source, int64_t count, int64_t stride) {
  constexpr int kChains = 8;  // hides the latency of an addition
  Total chains[kChains] = {}, total = {};
  int64_t k = 0;
  for (; k + kChains <= count; k += kChains) {
    for (int c = 0; c < kChains; ++c) chains[c] += Total(source[(k + c) * stride]);
  }
  for (; k < count; ++k) total += Total(source[k * stride]);
  for (const Total& chain : chains) total += chain;
  return total;
}

// Adds a range of terms to `count` totals, whose sources are `stride` apart.
template <class Total, class T>
void add_terms(const T* source, int64_t count, int64_t stride, const Loops& summed, Range terms,
               Total* totals) {
  const int64_t step = summed.source_stride[0];
  const bool along_terms = count < kNarrowBlock || std::abs(step) < std::abs(stride);
  for (int64_t term = terms.begin, run; term < terms.end; term += run) {
    run = std::min({kRun, terms.end - term, summed.size[0] - term % summed.size[0]});
    const T* first = source + offsets_of(summed, 0, term).source;
    if (along_terms) {
      for (int64_t i = 0; i < count; ++i) {
        totals[i] += add_run<Total>(first + i * stride, run, step);
      }
    } else {
      for (int64_t k = 0; k < run; ++k, first += step) {
        for (int64_t i = 0; i < count; ++i) totals[i] += Total(first[i * stride]);
      }
    }
  }
}

template <class T, class Total>
void sum(const Context& context, const Sum& request) {
  const Loops& loops = request.loops;
  const int64_t results = loops.count(), terms = request.summed.count();
  if (results == 0) return;
  const int64_t width = std::min(kBlock, loops.size[0]), across = divide_up(loops.size[0], width);
  const int64_t blocks = results / loops.size[0] * across;
  const int64_t parts = std::max<int64_t>(
      1, std::min({kWantedTasks / blocks, width * terms / kWorkPerThread, terms}));
  const Workspace<Total> partial(context, parts > 1 ? blocks * parts * width : 0);

  const auto columns = [&](int64_t block) { return piece(block % across, width, loops.size[0]); };
  const auto start = [&](int64_t block) {
    return offsets_of(loops, 0, block / across * loops.size[0] + columns(block).begin);
  };
  const auto write = [&](int64_t block, const Total* totals) {
    T* destination = request.destination.as<T>() + start(block).destination;
    for (int64_t i = 0; i < columns(block).size(); ++i) {
      destination[i * loops.destination_stride[0]] = T(totals[i]);
    }
  };

  parallel_for(team_size(blocks * parts, results * terms), blocks * parts, [&](int64_t task, int) {
    const int64_t block = task / parts;
    Total totals[kBlock];
    std::fill_n(totals, width, Total{});
    add_terms(request.source.as<const T>() + start(block).source, columns(block).size(),
              loops.source_stride[0], request.summed,
              piece(task % parts, divide_up(terms, parts), terms), totals);
    if (parts == 1)
      write(block, totals);
    else
      std::copy_n(totals, width, partial.get() + task * width);
  });

  for (int64_t block = 0; parts > 1 && block < blocks; ++block) {
    Total* totals = partial.get() + block * parts * width;
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < width; ++i) totals[i] += totals[part * width + i];
    }
    write(block, totals);
  }
}

}  // namespace

void run(const Context& context, const Sum& request) {
  using Wide = std::complex<double>;
  switch (request.source.dtype) {
    case DType::c64:
      return sum<std::complex<float>, Wide>(context, request);
    case DType::c128:
      return sum<Wide, Wide>(context, request);
    default:
      with_type<float, double, int32_t, int64_t>(request.source.dtype, [&]<class T>(T) {
        sum<T, std::conditional_t<std::is_integral_v<T>, uint64_t, double>>(context, request);
      });
  }
}

}  // namespace pyops::cpu
