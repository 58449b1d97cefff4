#include "ops/grid_pass.hpp"

#include "ops/checks.hpp"
#include "ops/tangent.hpp"

namespace pyops {
namespace {

// Whether a grid is a dense (N, dims, ...) in memory, with x first or, as SciPy has it, last.
bool lies_in_planes(const Tensor& grid) {
  const int last = grid.rank() - 1;
  int64_t step = 1;
  for (int axis = last - 1; axis > 0; step *= grid.shape[axis--]) {
    if (grid.shape[axis] > 1 && grid.strides[axis] != step) return false;
  }
  return std::abs(grid.strides[last]) == step &&
         (grid.shape[0] == 1 || grid.strides[0] == step * grid.shape[last]);
}

// Each image has a share of a shared grid's gradient. With few channels these take far more than
// the arguments do, so only this many images go at a time. Most of the workspace is left to the
// backend, which may copy the input and its gradient into padded floats, unless they are float64.
int64_t images_at_once(const Call& call, const GridSampleBackward& request) {
  constexpr int64_t kPaddedFloatBytes = 6;
  constexpr int64_t kLeastBytes = 1 << 20;  // not worth cutting up, however little is spare
  const Image& input = request.input;
  const int64_t copies = input.dtype == DType::f64 ? 0 : 1 + bool(request.grad_input);
  const int64_t room = call.spare_bytes() - copies * input.elements() * kPaddedFloatBytes;
  const int64_t share = request.points() * request.dims * size_of(request.coordinate);
  const int64_t most = std::max<int64_t>(std::max(room / 4, kLeastBytes) / share, 1);
  return divide_up(input.batch, divide_up(input.batch, most));  // so that rounds are about equal
}

// The gradient so far joins each group's shares as one more.
template <class Request>
void sum_groups(Call& call, const Request& whole, int64_t group, const Tensor& grad_grid) {
  const Tensor total = call.result(grad_grid, whole.coordinate);
  Tensor shares = call.allocate(total.name, total.dtype, Dims{group + 1} + total.shape.from(1),
                                Order::channels_first);
  for (int64_t first = 0; first < whole.input.batch; first += group) {
    const int64_t count = std::min(group, whole.input.batch - first);
    Request part = whole.select(first, count);
    part.grad_grid = {shares.data, shares.dtype};
    call.run_part(part);
    if (first > 0) {
      Tensor so_far = total;
      so_far.data = shares.data + count * total.bytes();
      call.assign(total, so_far);
    }
    shares.shape[0] = count + (first > 0);
    call.assign(shares, total);
  }
  call.deliver();
}

}  // namespace

void GridPass::check_input(int32_t coords) {
  require(coords >= 0 && coords <= PYOPS_COORDS_DISPLACEMENT,
          "coords must be a PYOPS_COORDS_* value, got ", coords);
  require(input.rank() == 4 || input.rank() == 5,
          "input must have shape (N, C, H, W) or (N, C, D, H, W), got ", input.shape);
  coords_ = coords;
}

GridSampler GridPass::sampler(Call& call, const Image& source, bool take_planes) const {
  const bool displacement = coords_ == PYOPS_COORDS_DISPLACEMENT;
  const int64_t longest = displacement ? std::ranges::max(samples.shape.from(2)) : 0;
  GridSampler sampler{rules.sampler(source, samples, grid.dtype, longest)};
  sampler.normalized = coords_ == PYOPS_COORDS_NORMALIZED;
  sampler.displacement = displacement;

  const DType stored = storage_dtype(grid.dtype, source.dtype, sampler.coordinate);
  const bool dense = grid.is_dense(Order::channels_first, 1);
  const bool planes =
      take_planes && !dense && grid.dtype == sampler.coordinate && lies_in_planes(grid);
  const bool usable = call.is_resident(grid) && grid.dtype == stored && (dense || planes);
  const Tensor points = usable ? grid : call.copy(grid, stored, Order::channels_first);
  sampler.grid = {points.data, stored};
  sampler.grid_batch_stride = points.shape[0] == batch() ? points.strides[0] : 0;
  sampler.grid_plane_stride = usable && planes ? grid.strides[dims() + 1] : 0;
  return sampler;
}

template <class Request>
void GridPass::run_backward(Call& call, Request request, const Tensor& grad) const {
  if (grad && grad.shape[0] < batch()) {
    const int64_t group = images_at_once(call, request);
    if (group < batch()) return sum_groups(call, request, group, grad);
  }
  const Dims shape = Dims{batch()} + grid.shape.from(1);
  const bool as_stored = shape == grid.shape && grad.dtype == grid.dtype;
  const DType slopes = as_stored ? request.grid.dtype : request.coordinate;
  request.grad_grid = {call.result_summed(grad, slopes, shape, Order::channels_first).data, slopes};
  call.run(request);
}

template void GridPass::run_backward(Call&, GridSampleBackward, const Tensor&) const;
template void GridPass::run_backward(Call&, GridSampleSecond, const Tensor&) const;

}  // namespace pyops
