// The gradient of max-unpooling: a gather. A task takes a band of the small tensors, and prefetches
// the part of the large image where the next band's indices probably lie. Small planes go several
// to a task.
#include "cpu/ops/max_unpool/pooled.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu {
namespace unpool {
namespace {

template <class T, class Index>
void gather(const MaxUnpoolBackward& request) {
  const Image &large = request.grad_output, &small = request.grad_input;
  const Planes planes(large, small);
  const int64_t pitch = planes.pitch(large), pixels = small.pixels();
  const Range whole{0, large.pixels()};
  const double ratio = static_cast<double>(whole.end) / pixels;

  const int64_t slab = pixels / small.size[slab_axis(small)];
  const int64_t fitting = static_cast<int64_t>(kBandBytes / (ratio * planes.channels * sizeof(T)));
  const Pattern pattern(planes, small, request.indices, large, planes.count);
  const bool grouped = pattern.group > 1;
  const int64_t length = grouped ? pixels : round_up(std::max<int64_t>(1, fitting), slab);
  const int64_t bands = divide_up(pixels, length);
  const int64_t tasks = divide_up(planes.count, pattern.group) * bands;
  const Checker checker{whole, request.check_indices};

  parallel_for(team_size(tasks, 2 * small.elements()), tasks, [&](int64_t task, int) {
    const Range some = piece(task / bands, pattern.group, planes.count);
    const Pooled<T, Index> pooled(planes, some.begin, small, request.indices);
    const T* const source = planes.start<T>(large, some.begin);
    const Range band =
        grouped ? Range{0, some.size() * pixels} : piece(task % bands, length, pixels);
    const int64_t likely_end = std::min(whole.end - 1, static_cast<int64_t>(band.end * ratio));
    const T* const following = grouped
                                   ? planes.start<T>(large, std::min(some.end, planes.count - 1))
                                   : source + likely_end * pitch;
    const NextBand next(following, static_cast<int64_t>(band.size() * ratio) * pitch, whole.end,
                        pixels);
    pooled.for_each(pattern, band, pitch, next,
                    [&, source, whole](T& value, int64_t index, uint64_t offset) {
                      if (whole.contains(index)) [[likely]] {
                        value = source[static_cast<int64_t>(offset)];
                      } else {
                        value = 0;
                        checker.accepts(index);
                      }
                    });
  });
  checker.finish();
}

}  // namespace
}  // namespace unpool

void run(const Context&, const MaxUnpoolBackward& request) {
  unpool::with_types(request.grad_output.dtype, request.indices.dtype,
                     [&]<class T, class Index>(T, Index) { unpool::gather<T, Index>(request); });
}

}  // namespace pyops::cpu
