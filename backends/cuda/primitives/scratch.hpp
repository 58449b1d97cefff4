// Room for an image in another layout or type.
#pragma once

#include "cuda/runtime/operators.hpp"
#include "runtime/loops.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cuda {

// A dense image in workspace, shaped as another.
struct Scratch : Image {
  Scratch() = default;

  // If `pack` is not 0, it is channels-last, with channels padded to a multiple of that.
  Scratch(const Context& context, const Image& like, DType type, int pack) : Image(like) {
    const int64_t padded = pack ? round_up(channels, pack) : channels;
    stride[0] = pack ? padded : 1, stride[1] = stride[0] * size[0], stride[2] = stride[1] * size[1];
    channel_stride = pack ? 1 : pixels();
    if (batch_stride != 0) batch_stride = padded * pixels();
    bytes = (batch_stride ? batch : 1) * padded * pixels() * size_of(type);
    memory = Workspace<char>(context, bytes);
    data = memory.get(), dtype = type;
  }

  static Scratch repacked(const Context& context, const Image& image, int pack) {
    Scratch scratch(context, image, image.dtype, pack);
    if (image.channels % pack) run(context, Clear{scratch.data, scratch.bytes});
    run(context, image_copy(image, scratch));
    return scratch;
  }

  std::size_t bytes = 0;
  Workspace<char> memory;
};

}  // namespace pyops::cuda
