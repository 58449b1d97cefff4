// Images in the card's memory.
#pragma once

#include "xpu/device/card.hpp"

namespace pyops::xpu {

struct Pixel {
  int64_t at[3];  // x, y, z
};

// The pixel with a flat index in a plane of `size`.
inline Pixel pixel_of(int64_t index, const int64_t (&size)[3]) {
  return {index % size[0], index / size[0] % size[1], index / size[0] / size[1]};
}

template <class T>
struct Planes : Image {
  Planes(const Card& card, const Image& image) : Image(image), start(card.global<T>(image)) {}

  Global<T> at(int64_t image, int64_t channel, const Pixel& pixel = {}) const {
    return start + image * batch_stride + channel * channel_stride + pixel.at[0] * stride[0] +
           pixel.at[1] * stride[1] + pixel.at[2] * stride[2];
  }
  // Planes are numbered through the batch, and rows through all planes.
  Global<T> plane(int64_t index, const Pixel& pixel = {}) const {
    return at(index / channels, index % channels, pixel);
  }
  int64_t planes() const { return batch * channels; }
  int64_t rows() const { return planes() * size[1] * size[2]; }
  int64_t plane_of(const Piece& piece) const { return piece.row / (size[1] * size[2]); }
  Pixel start_of(const Piece& piece) const {
    return {piece.first, piece.row % size[1], piece.row / size[1] % size[2]};
  }

  Global<T> start;
};

}  // namespace pyops::xpu
