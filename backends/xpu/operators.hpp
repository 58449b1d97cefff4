// The requests that the xpu backend serves. Each runs on the card that the context names.
#pragma once

#include "runtime/backend.hpp"
#include "xpu/device/card.hpp"

namespace pyops::xpu {

void run(Card& card, const Copy& request);
void run(Card& card, const Sum& request);
void run(Card& card, const Clear& request);
void run(Card& card, const Cross& request);
void run(Card& card, const CrossBackward& request);
void run(Card& card, const DeformAttention& request);
void run(Card& card, const DeformAttentionBackward& request);
void run(Card& card, const DeformConv& request);
void run(Card& card, const DeformConvBackward& request);
void run(Card& card, const GridSample& request);
void run(Card& card, const GridSampleBackward& request);
void run(Card& card, const GridSampleTangent& request);
void run(Card& card, const GridSampleSecond& request);
void run(Card& card, const MaxPool& request);
void run(Card& card, const MaxPoolBackward& request);
void run(Card& card, const MaxUnpool& request);
void run(Card& card, const MaxUnpoolBackward& request);
void run(Card& card, const Resize& request);
void run(Card& card, const ResizeBackward& request);
void run(Card& card, const SplineFilter& request);
void run(Card& card, const Warp& request);
void run(Card& card, const WarpBackward& request);
void run(Card& card, const WarpTangent& request);
void run(Card& card, const WarpSecond& request);

// Elements in a local buffer. Seven of float32 fit in the smallest core, with room to spare.
inline constexpr int64_t kTile = 256;

// Zeroes a dense result, or `count` floats, unless they are unwanted.
inline void clear(Card& card, const Image& image) {
  if (image) run(card, Clear{image.data, std::size_t(image.elements() * size_of(image.dtype))});
}
inline void clear(Card& card, const Array& array, int64_t count) {
  if (array) run(card, Clear{array.data, count * sizeof(float)});
}

}  // namespace pyops::xpu
