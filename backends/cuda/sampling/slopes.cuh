// The gradient of a point's coordinates, for a thread that has the point to itself.
#pragma once

#include "cuda/sampling/stencil.cuh"
#include "cuda/sampling/tiling.cuh"

namespace pyops::cuda::sampling {

// A thread's upstream gradients, in a run of channels.
template <class T, class Real>
struct Upstream {
  using Index = IndexOf<Real>;
  using Offset = OffsetOf<Real>;

  // The block's run has `chunk` channels.
  __device__ __forceinline__ Upstream(const Image& grad_output, const Spot<Real>& spot, Index chunk)
      : picture(grad_output, spot.image),
        place(spot.point * Offset(grad_output.stride[0])),
        stride(grad_output.channel_stride),
        first(blockIdx.y * chunk),
        count(min(chunk, Index(grad_output.channels) - first)) {}

  Picture<T, Real> picture;
  Offset place, stride;  // of the point in channel 0, and from channel to channel
  Index first, count;

  __device__ __forceinline__ Real read(Offset channel, bool wanted = true) const {
    return picture.read_if(wanted, place + channel * stride);
  }
};

template <class T, class Real, class K>
__device__ __forceinline__ void find_slopes(const Stencil<Real, K>& located,
                                            const Upstream<T, Real>& upstream, const Image& input,
                                            const Spot<Real>& spot, Real (&slopes)[K::kDims]) {
  using Offset = OffsetOf<Real>;
  const Picture<T, Real> source(input, spot.image);
  with_access<T>(located, input, [&](const auto& stencil, auto inner) {
    for (Real& slope : slopes) slope = 0;
    Offset channel = upstream.first;
    each_group<kTogether<T, Real, K>>(upstream.count, [&](auto count) {
      Real grads[count], total = 0;
      for (int c = 0; c < count; ++c) total += grads[c] = upstream.read(channel + c);
      const auto product = [&](auto tap) {
        Real dot = 0;
        for (int c = 0; c < count; ++c) {
          const Offset plane = (channel + c) * Offset(input.channel_stride);
          dot = fma(grads[c], stencil.template read<inner>(tap, source, plane, input.stride), dot);
        }
        return dot;
      };
      stencil.template add_slopes<!inner>(total, product, slopes);
      channel += count;
    });
    Real sum = 0;
    for (const Real slope : slopes) sum += slope;
    return isnan(sum);
  });
}

}  // namespace pyops::cuda::sampling
