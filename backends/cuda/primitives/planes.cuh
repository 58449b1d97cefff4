// What pooling and unpooling share: walking flat images, and reporting a bad index.
#pragma once

#include <optional>

#include "cuda/primitives/element.cuh"
#include "cuda/runtime/launch.cuh"
#include "runtime/workspace.hpp"

namespace pyops::cuda {

inline bool is_dense(const Image& image, bool channels_last) {
  const int64_t pixels = image.pixels(), channels = image.channels;
  return (image.batch == 1 || image.batch_stride == channels * pixels) &&
         (channels == 1 || image.channel_stride == (channels_last ? 1 : pixels)) &&
         (pixels == 1 || image.stride[0] == (channels_last ? channels : 1));
}

template <class Int>
struct Position {
  Int image, channel, pixel;
};

// Numbers the elements of an image, in the order in which they would lie if it were dense.
template <class Int>
class Order {
 public:
  Order(const Image& image, bool channels_last)
      : count(image.elements()),
        channels_last_(channels_last),
        inner_(channels_last ? image.channels : image.pixels()),
        middle_(channels_last ? image.pixels() : image.channels) {}

  __device__ __forceinline__ Position<Int> position(Int element) const {
    const auto [line, inner] = inner_.divide(element);
    const auto [image, middle] = middle_.divide(line);
    return {image, channels_last_ ? inner : middle, channels_last_ ? middle : inner};
  }

  Int count;

 private:
  bool channels_last_;
  Divisor<Int> inner_, middle_;
};

// A flat image.
template <class Int>
struct Planes : Array {
  Planes(const Image& image)
      : Array(image),
        pixels(image.pixels()),
        batch_stride(image.batch_stride),
        channel_stride(image.channel_stride),
        pixel_stride(image.stride[0]) {}

  __device__ __forceinline__ Int offset(const Position<Int>& at) const {
    return at.image * batch_stride + at.channel * channel_stride + at.pixel * pixel_stride;
  }
  __device__ __forceinline__ bool holds(int64_t pixel) const {
    return static_cast<uint64_t>(pixel) < static_cast<uint64_t>(pixels);
  }

  Int pixels, batch_stride, channel_stride, pixel_stride;
};

__device__ __forceinline__ int64_t read_index(const Array& indices, int64_t offset) {
  return indices.dtype == DType::i32 ? fetch(indices.as<int32_t>() + offset)
                                     : fetch(indices.as<int64_t>() + offset);
}

// Carries a bad index from a kernel to the host: the largest, so that every run reports the same.
class IndexCheck {
 public:
  struct Record {
    unsigned long long found, biased_index;
  };

  // What a kernel receives. It does nothing if the check is off.
  struct Reporter {
    Record* record;

    __device__ __forceinline__ void report(int64_t index) const {
      if (!record) return;
      record->found = 1;
      atomicMax(&record->biased_index, index ^ kBias);
    }
  };

  IndexCheck(const Context& context, bool enabled) : context_(context) {
    if (!enabled) return;
    require(!is_capturing(context),
            "checking indices waits for the device, so a CUDA graph needs check_indices=False");
    record_ = Workspace<Record>(context, 1);
    submit(context, Clear{record_.get(), sizeof(Record)});
  }

  Reporter reporter() const { return {record_.get()}; }

  // Waits for the stream if the check is on.
  std::optional<int64_t> bad_index() const {
    Record record{};
    if (record_.get()) submit(context_, Transfer{record_.get(), &record, sizeof record, false});
    if (!record.found) return {};
    return static_cast<int64_t>(record.biased_index ^ kBias);
  }

 private:
  static constexpr uint64_t kBias = uint64_t{1} << 63;  // orders signed values as unsigned ones

  const Context& context_;
  Workspace<Record> record_;
};

}  // namespace pyops::cuda
