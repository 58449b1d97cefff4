// The host's part of deformable convolution: it steps through the batch, with one launch for each
// chunk of im2col_step images. Every image is quantised on its own, so the step changes nothing but
// the order in which the weight gradient is added up.
#include <optional>

#include "xpu/device/engine.hpp"
#include "xpu/device/total.hpp"
#include "xpu/ops/deform_conv/columns.hpp"
#include "xpu/ops/deform_conv/maxima.hpp"
#include "xpu/ops/sampler.hpp"

namespace pyops::xpu {
namespace {

// The weight gradient of a larger batch needs compensated sums to keep five digits.
constexpr int64_t kShortBatch = 64;

void check_limits(const Model& model, const DeformLayer& layer) {
  if (layer.dims != 2) raise(kNotImplemented, "the card has no 3-D deformable convolution");
  expect_float32_reach(layer.coordinate);
  const int64_t height = layer.window[1].kernel, width = layer.window[0].kernel;
  if (std::max(height, width) > model.deform_kernel) {
    raise(kNotImplemented, model.name, " takes a kernel of at most ", model.deform_kernel, "x",
          model.deform_kernel, ", got ", height, "x", width);
  }
  if (!model.deform_groups && (layer.groups > 1 || layer.offset_groups > 1)) {
    raise(kNotImplemented, model.name, " needs groups = 1 and offset groups = 1, got ",
          layer.groups, " and ", layer.offset_groups);
  }
}

// The sizes of one group's product: (filters, depth) by (depth, points).
struct Shape {
  explicit Shape(const DeformLayer& layer)
      : filters(layer.filters / layer.groups),
        depth(layer.input.channels / layer.groups * layer.taps()),
        points(layer.points()),
        row(depth * layer.groups),
        weights(layer.filters * depth) {}

  int64_t filters, depth, points;
  int64_t row;  // one point's columns, for all groups
  int64_t weights;
};

// The column buffer, and the chunks that take turns in it. Allocate it last: with no step given, it
// takes as many images as there is room for.
class Columns {
 public:
  Columns(Card& card, const DeformLayer& layer) : batch_(layer.input.batch) {
    const Shape shape(layer);
    const double image_bytes = double{sizeof(float)} * shape.points * shape.row;
    const int64_t room = std::max(card.memory.free_bytes(kMain), card.memory.free_bytes(kL3));
    const auto fitting = std::max<int64_t>(room / image_bytes, 1);
    step_ = std::min(layer.im2col_step ? layer.im2col_step : fitting, batch_);
    try {
      per_image_ = std::min<double>(image_bytes, kMaxAllocation / step_) / sizeof(float);
      buffer_.emplace(card.memory, step_ * per_image_);
    } catch (const Error& error) {
      raise(kNoWorkspace, "no column buffer for im2col_step ", step_, ": ", error.what());
    }
  }

  template <class Body>
  void for_chunks(const Body& body) const {
    for_tiles(batch_, step_, [&](int64_t first, int64_t images) {
      body(Chunk{first, images, buffer_->global()});
    });
  }

  Block of(const Chunk& chunk, int64_t i) const {
    return {chunk.columns + i * per_image_, per_image_};
  }

 private:
  int64_t batch_, step_, per_image_;
  std::optional<Buffer<float>> buffer_;
};

// `rests` is optional, as in a Product.
void add(Card& card, Global<float> total, Global<float> rests, Global<float> term, int64_t count) {
  run_kernel(card, "add", count, [&](Core& core) {
    const auto sum = core.local<float>(kTile), tile = core.local<float>(kTile);
    const auto rest = core.local<float>(kTile);
    core.share_tiles(1, count, kTile, [&](Piece piece) {
      core.read(sum, total + piece.first, piece.count);
      core.read(tile, term + piece.first, piece.count);
      rests ? core.read(rest, rests + piece.first, piece.count) : rest.fill(piece.count, 0);
      for (int64_t i = 0; i < piece.count; ++i) add_compensated(sum[i], rest[i], tile[i]);
      core.write(total + piece.first, sum, piece.count);
      if (rests) core.write(rests + piece.first, rest, piece.count);
    });
  });
}

void bias_gradient(Card& card, const DeformConvBackward& request) {
  const Image& upstream = request.grad_output;
  const Loops filters{1, {request.filters}, {upstream.channel_stride}, {1}};
  const Loops summed{
      2, {upstream.pixels(), upstream.batch}, {upstream.stride[0], upstream.batch_stride}};
  run(card, Sum{{upstream, request.grad_bias, filters}, summed});
}

class Backward {
 public:
  Backward(Card& card, const DeformConvBackward& request)
      : card_(card),
        request_(request),
        shape_(request),
        upstream_(card, request.grad_output),
        per_lane_(card.precision.sums_in_float64),
        maxima_(card, per_lane_ ? std::max(shape_.points, shape_.filters) + shape_.depth : 0),
        grad_input_(card, request.grad_input),
        scratch_(card.memory, request.grad_weight ? shape_.weights : 0),
        rests_(card.memory,
               request.grad_weight && request.input.batch > kShortBatch ? shape_.weights : 0),
        columns_(card, request) {}

  void run() {
    const int64_t masks =
        request_.input.batch * request_.offset_groups * request_.taps() * shape_.points;
    clear(card_, request_.grad_input);
    clear(card_, request_.grad_offset, 2 * masks);
    clear(card_, request_.grad_mask, masks);
    clear(card_, request_.grad_weight, shape_.weights);
    clear(card_, {rests_.address(), DType::f32}, shape_.weights);
    columns_.for_chunks([&](const Chunk& chunk) {
      Launch launch(card_, "deform_conv2d_backward");
      const bool coordinates = request_.grad_offset || request_.grad_mask;
      if (coordinates || request_.grad_input) column_gradient(launch, chunk);
      if (coordinates) offset_and_mask_gradients(launch, request_, chunk);
      if (request_.grad_input) input_gradient(launch, request_, chunk, grad_input_);
      if (request_.grad_weight) weight_gradient(launch, chunk);
      launch.finish();
      if (!request_.grad_weight) return;
      add(card_, card_.global<float>(request_.grad_weight), rests_.global(), scratch_.global(),
          shape_.weights);
    });
  }

 private:
  Global<float> shared_max(Launch& launch, Maxima::Slot slot, const Block& block) const {
    return per_lane_ ? Global<float>() : maxima_.find(launch, slot, block);
  }

  void quantise_and_multiply(Launch& launch, Product product) const {
    if (per_lane_) maxima_.find_each(launch, product);
    multiply(launch, product);
  }

  Global<float> upstream_max(Launch& launch, int64_t image) const {
    return shared_max(launch, Maxima::kUpstream,
                      {upstream_.at(image, 0), shape_.points, upstream_.stride[0],
                       upstream_.channels, upstream_.channel_stride});
  }

  void column_gradient(Launch& launch, const Chunk& chunk) const {
    const auto weight = card_.global<float>(request_.weight);
    const auto weight_max = shared_max(launch, Maxima::kWeight, {weight, shape_.weights});
    for (int64_t i = 0; i < chunk.images; ++i) {
      const auto max = upstream_max(launch, chunk.first + i);
      for (int64_t g = 0; g < request_.groups; ++g) {
        const Operand a{upstream_.at(chunk.first + i, g * shape_.filters), shape_.points,
                        upstream_.stride[0], upstream_.channel_stride, max};
        const Operand b{weight + g * shape_.filters * shape_.depth, shape_.depth, 1, shape_.depth,
                        weight_max};
        quantise_and_multiply(
            launch,
            {a, b, shape_.filters, columns_.of(chunk, i).start + g * shape_.depth, shape_.row, 1});
      }
    }
  }

  // Overwrites the scratch gradient with this chunk's.
  void weight_gradient(Launch& launch, const Chunk& chunk) const {
    sample_columns(launch, request_, chunk);
    for (int64_t i = 0; i < chunk.images; ++i) {
      const Block columns = columns_.of(chunk, i);
      const auto columns_max = shared_max(launch, Maxima::kColumns, columns);
      const auto max = upstream_max(launch, chunk.first + i);
      for (int64_t g = 0; g < request_.groups; ++g) {
        const Operand a{upstream_.at(chunk.first + i, g * shape_.filters), shape_.filters,
                        upstream_.channel_stride, upstream_.stride[0], max};
        const Operand b{columns.start + g * shape_.depth, shape_.depth, 1, shape_.row, columns_max};
        const int64_t first = g * shape_.filters * shape_.depth;
        quantise_and_multiply(launch, {a,
                                       b,
                                       shape_.points,
                                       scratch_.global() + first,
                                       shape_.depth,
                                       1,
                                       i > 0,
                                       {},
                                       rests_.global() + first});
      }
    }
  }

  Card& card_;
  const DeformConvBackward& request_;
  Shape shape_;
  Planes<float> upstream_;
  // int31 stands in for float32, whose gradients keep their digits in every channel and row.
  bool per_lane_;
  Maxima maxima_;
  ScatterTarget grad_input_;
  Buffer<float> scratch_, rests_;
  Columns columns_;
};

}  // namespace

void run(Card& card, const DeformConv& request) {
  check_limits(card.model, request);
  const Shape shape(request);
  const Planes<float> output(card, request.output);
  const auto weight = card.global<float>(request.weight), bias = card.global<float>(request.bias);
  const Maxima maxima(card);
  const Columns buffer(card, request);

  clear(card, request.output);
  buffer.for_chunks([&](const Chunk& chunk) {
    Launch launch(card, "deform_conv2d");
    sample_columns(launch, request, chunk);
    const auto weight_max = maxima.find(launch, Maxima::kWeight, {weight, shape.weights});
    for (int64_t i = 0; i < chunk.images; ++i) {
      const Block columns = buffer.of(chunk, i);
      const auto max = maxima.find(launch, Maxima::kColumns, columns);
      for (int64_t g = 0; g < request.groups; ++g) {
        const int64_t filter = g * shape.filters;
        const Operand a{weight + filter * shape.depth, shape.filters, shape.depth, 1, weight_max};
        const Operand b{columns.start + g * shape.depth, shape.points, shape.row, 1, max};
        multiply(launch, {a, b, shape.depth, output.at(chunk.first + i, filter),
                          output.channel_stride, output.stride[0], true, bias + filter});
      }
    }
    launch.finish();
  });
}

void run(Card& card, const DeformConvBackward& r) {
  check_limits(card.model, r);
  if (r.grad_input || r.grad_offset || r.grad_mask || r.grad_weight) Backward(card, r).run();
  if (r.grad_bias) bias_gradient(card, r);
}

}  // namespace pyops::xpu
