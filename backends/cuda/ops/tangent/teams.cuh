// How the two kernels of this folder share out their work, and the form in which they read images.
//
// A team of lanes takes a point, and each lane some of its channels. With many channels the image
// is made channels-last, so that a team reads a tap, or adds to one, in 16-byte packs. With few, a
// team is one lane, and neighbouring points share the sectors of each plane.
#pragma once

#include "cuda/ops/tangent/moving_point.cuh"
#include "cuda/primitives/scratch.hpp"
#include "cuda/sampling/density.hpp"
#include "ops/tangent.hpp"

namespace pyops::cuda::tangent {

inline constexpr int kQuad = 4;

// A block takes consecutive points of one image.
class Teams {
  static constexpr int kManyChannels = 8;   // a sector of floats
  static constexpr int kMostQuadLanes = 8;  // a cache line of floats

 public:
  struct Member {
    int64_t image, point;
    int lane;   // in the team
    bool live;  // if not, it repeats the last point and must write nothing
  };

  Teams(const Context& context, const ImageSampler& call)
      : pack(suits_quads(call) ? kQuad : 1), batch_(call.input.batch), points_(call.points()) {
    const Image& input = call.input;
    const bool few_points = batch_ * points_ * kWarp < device_of(context).resident_threads;
    const int most = few_points              ? kWarp
                     : pack > 1              ? kMostQuadLanes
                     : input.channels_last() ? kWarp
                                             : 1;
    lanes = std::bit_floor<uint64_t>(std::min<int64_t>(divide_up(input.channels, pack), most));
    threads_ = std::min<int64_t>(round_up(points_ * lanes, kWarp), kPointThreads);
    blocks_per_image_ = divide_up(points_ * lanes, threads_);
  }

  Grid grid() const { return {batch_ * blocks_per_image_.value, threads_}; }

  __device__ __forceinline__ Member member() const {
    const auto [image, block] = blocks_per_image_.divide(blockIdx.x);
    const int64_t point = (block * blockDim.x + threadIdx.x) >> (__ffs(lanes) - 1);
    return {image, min(point, points_ - 1), int(threadIdx.x) & (lanes - 1), point < points_};
  }

  // The whole warp calls this.
  template <class Real>
  __device__ __forceinline__ Real sum(Real value) const {
    return team_sum(value, lanes);
  }

  // Whether kernels can take an image as it is, for elements of `dtype`.
  bool take(const Image& image, DType dtype) const {
    return image.dtype == dtype && (pack == 1 || is_in_packs(image, pack));
  }

  // Room for an image in the form that they take.
  Scratch room_for(const Context& context, const Image& image, DType dtype) const {
    return {context, image, dtype, pack > 1 ? pack : image.channels_last()};
  }

  // Points `input` at a copy, which lasts as long as the result, if kernels need one.
  Scratch stage(const Context& context, Image& input, DType dtype) const {
    if (take(input, dtype)) return {};
    Scratch copy = room_for(context, input, dtype);
    if (input.channels % pack) run(context, Clear{copy.data, copy.bytes});
    run(context, image_copy(input, copy));
    input = copy;
    return copy;
  }

  // The channels that a lane takes at a time, and the lanes of a team, which are a power of two.
  int pack, lanes;

 private:
  // Two more passes over the image pay once every other pixel is read.
  static bool suits_quads(const ImageSampler& call) {
    if (call.coordinate != DType::f32) return false;
    if (call.input.dtype == DType::f32 && is_in_packs(call.input, kQuad)) return true;
    return call.input.channels >= kManyChannels && taps_per_pixel(call) >= 0.5;
  }

  int64_t batch_, points_;
  int threads_;
  Divisor<int64_t> blocks_per_image_;
};

template <class Real>
Field<Real> field_of(const GridSampler& call, const GridDirection& direction) {
  Field<Real> field(call);
  field.coordinates = call.grid, field.coordinate_stride = call.grid_batch_stride;
  field.direction = direction, field.direction_stride = direction.batch_stride;
  return field;
}

template <class Real>
Field<Real> field_of(const Warper& call, const Array& direction) {
  Field<Real> field(call);
  field.coordinates = call.matrix, field.direction = direction;
  field.coordinate_stride = field.direction_stride = call.matrices > 1 ? call.entries() : 0;
  field.geometry.emplace(call);
  return field;
}

// What a kernel is compiled for.
template <class RealOf, int kLinearDims, int kPackOf>
struct Form {
  using Real = RealOf;
  using Point = MovingPoint<Real, kLinearDims>;
  static constexpr int kPack = kPackOf;
};

// Calls action(Form{}).
template <class Action>
void with_form(const ImageSampler& call, const Teams& teams, const Action& action) {
  if (call.coordinate == DType::f64) return action(Form<double, kAnyKind, 1>{});
  const auto packed = [&]<int kLinearDims>() {
    teams.pack == 1 ? action(Form<float, kLinearDims, 1>{})
                    : action(Form<float, kLinearDims, kQuad>{});
  };
  if (call.mode != Mode::linear) return packed.template operator()<kAnyKind>();
  call.dims == 2 ? packed.template operator()<2>() : packed.template operator()<3>();
}

}  // namespace pyops::cuda::tangent
