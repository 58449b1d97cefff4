#include "cuda/ops/deform_attention/layer.cuh"

namespace pyops::cuda::attention {
namespace {

// Levels reach the device as a kernel's arguments, since a copy from the host would wait, and could
// not be captured in a graph.
template <class Real>
struct LevelBatch {
  static constexpr int kCount = 64;
  Level<Real> at[kCount];
};

template <class Real>
__global__ void write_levels(const __grid_constant__ LevelBatch<Real> batch, Level<Real>* levels) {
  levels[threadIdx.x] = batch.at[threadIdx.x];
}

template <class Real>
void convert_levels(const AttentionLevel* from, int64_t count, Level<Real>* to) {
  using Index = IndexOf<Real>;
  std::transform(from, from + count, to, [](const AttentionLevel& level) {
    return Level<Real>{Index(level.width), Index(level.height), Index(level.first_pixel),
                       Index(level.first_point + level.points)};
  });
}

}  // namespace

template <class Real>
HeldLayer<Real>::HeldLayer(const Context& context, const Attention& request) {
  layer.queries = request.queries, layer.heads = request.heads, layer.channels = request.channels;
  layer.pixels = request.pixels, layer.points = request.points;
  layer.locations = request.locations, layer.weights = request.weights;
  layer.discrete = request.discrete;
  if (request.level_count <= layer.kNearLevels) {
    convert_levels(request.levels, request.level_count, layer.near_levels);
    return;
  }
  far_levels_ = {context, request.level_count};
  layer.far_levels = far_levels_.get();
  LevelBatch<Real> batch{};
  for (int64_t first = 0; first < request.level_count; first += batch.kCount) {
    const int count = std::min<int64_t>(request.level_count - first, batch.kCount);
    convert_levels(request.levels + first, count, batch.at);
    launch(context, write_levels<Real>, {1, count}, batch, far_levels_.get() + first);
  }
}

template class HeldLayer<float>;
template class HeldLayer<double>;

}  // namespace pyops::cuda::attention
