#include "ops/named_axes.hpp"

#include <cstring>
#include <string_view>

namespace pyops {
namespace {

// Each one's value is its place.
constexpr pyops_choice kLayouts[] = {
    {"HW", 0},  {"HWC", 1},  {"CHW", 2},  {"NHW", 3},  {"NHWC", 4},   {"NCHW", 5},
    {"DHW", 6}, {"DHWC", 7}, {"CDHW", 8}, {"NDHW", 9}, {"NDHWC", 10}, {"NCDHW", 11},
    {"W", 12},  {"WC", 13},  {"CW", 14},  {"NW", 15},  {"NWC", 16},   {"NCW", 17}};

int spatial_axes(std::string_view names) {
  return std::ranges::count_if(names, [](char axis) { return axis != 'N' && axis != 'C'; });
}

// What an image of `rank` axes could be called, for messages.
Text layouts_of(int rank, int fewest) {
  Text words;
  for (int count = 0; const pyops_choice& layout : kLayouts) {
    if (int(std::strlen(layout.word)) != rank || spatial_axes(layout.word) < fewest) continue;
    words << (count++ ? ", '" : "; for that shape, layout may be '") << layout.word << "'";
  }
  return words;
}

// Moves an axis, with the others keeping their order.
void move_axis(Tensor& tensor, int from, int to) {
  for (Dims* dims : {&tensor.shape, &tensor.strides}) {
    const int64_t moved = (*dims)[from];
    const Dims others = dims->slice(0, from) + dims->from(from + 1);
    *dims = others.slice(0, to) + Dims{moved} + others.from(to);
  }
}

Tensor without_axis(Tensor tensor, int axis) {
  move_axis(tensor, axis, tensor.rank() - 1);
  --tensor.shape.rank, --tensor.strides.rank;
  return tensor;
}

}  // namespace

void NamedAxes::read(NamedOptions& named) {
  const std::optional<int32_t> layout = named.optional_choice("layout", kLayouts);
  names_ = layout ? kLayouts[*layout].word : nullptr;
}

bool NamedAxes::has(char axis) const { return !names_ || std::strchr(names_, axis); }

bool NamedAxes::ends_in_channels() const {
  return names_ && std::string_view(names_).ends_with('C');
}

int NamedAxes::check(const Tensor& image, int fewest) const {
  const int rank = image.rank(), dims = names_ ? spatial_axes(names_) : rank - 2;
  if (names_ && (int(std::strlen(names_)) != rank || dims < fewest)) {
    fail(PYOPS_ERROR_VALUE, "layout '", names_, "' must name each axis of ", image.name, ", with ",
         fewest, " to 3 spatial ones, got shape ", image.shape, layouts_of(rank, fewest));
  }
  if (dims < fewest || dims > 3) {
    fail(PYOPS_ERROR_VALUE, image.name, " must have shape ", fewest == 1 ? "(N, C, W), " : "",
         "(N, C, H, W) or (N, C, D, H, W), got ", image.shape, layouts_of(rank, fewest));
  }
  require(batched(image).shape.from(2).product() > 0, image.name,
          " must have no empty spatial axis, got shape ", image.shape);
  return dims;
}

Tensor NamedAxes::batched(const Tensor& image) const {
  if (!image) return image;
  Tensor view = has('N') ? image : image.with_axis(0);
  if (ends_in_channels()) move_axis(view, view.rank() - 1, 1);
  return has('C') ? view : view.with_axis(1);
}

Tensor NamedAxes::dense(const char* name, DType dtype, const Dims& shape,
                        const Tensor& like) const {
  const Image model = batched(like).image();
  const bool planar = model.stride[0] == 1 && model.pixels() > 1;
  const bool last = model.channels_last() || (!planar && ends_in_channels());
  Tensor result =
      Tensor::dense(name, dtype, shape, last ? Order::channels_last : Order::channels_first);
  if (!has('C')) result = without_axis(result, 1);
  if (ends_in_channels()) move_axis(result, 1, result.rank() - 1);
  return has('N') ? result : without_axis(result, 0);
}

}  // namespace pyops
