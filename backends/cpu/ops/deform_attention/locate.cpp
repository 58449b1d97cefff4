#include "cpu/ops/deform_attention/locate.hpp"

namespace pyops::cpu::attention {

template <class Real>
const AttentionLevel* TapTable<Real>::fill(const Attention& request, const AttentionLevel* level,
                                           Range points, const Rows& rows) {
  using Index = typename Vec<Real>::Index;
  int listed = 0;
  for (int64_t k = points.begin; k < points.end; ++k) {
    while (k >= level->first_point + level->points) ++level;
    const auto point = locate<Real>(request, *level, k, rows);
    const auto weight = gather_column<Real>(request.weights, request.points, k, rows);
    unroll<point.kTaps>([&](int tap) __attribute__((always_inline)) {
      if (tap > 0 && request.discrete) return;
      const Index at = point.pixel(tap) + Index(level->first_pixel);
      select(point.counts(tap), at, Index(-1)).store(pixel[listed]);
      point.factor(tap, weight).store(factor[listed++]);
    });
  }
  count = listed;
  return level;
}

template struct TapTable<float>;
template struct TapTable<double>;

}  // namespace pyops::cpu::attention
