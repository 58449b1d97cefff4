// Cuts an unpooling into boxes: consecutive inputs, and the outputs that their windows begin in.
//
// Each input and each output belongs to exactly one box. A box takes whole planes if they fit in
// shared memory, or else whole slices, whole rows, or part of a row.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/primitives/planes.cuh"
#include "ops/max_unpool.hpp"

namespace pyops::cuda {

inline constexpr int kBoxThreads = 256;
inline constexpr int kBoxRounds = 4;  // inputs of one thread: few enough for 32 registers
inline constexpr int kBoxInputs = kBoxThreads * kBoxRounds;
inline constexpr int kBoxBytes = 32 << 10;  // six blocks then share a multiprocessor
// The boxes at the edges grow with the padding, and with an output that is larger than implied.
inline constexpr int kLargestBoxBytes = 48 << 10;

// One axis, in elements. The first and the last box reach to the ends of the output.
struct BoxAxis {
  int inputs = 1, outputs = 1;
  int box_inputs = 1, box_outputs = 1, padding = 0;
  Divisor<int32_t> boxes;

  PYOPS_INLINE int start(int box) const {
    const int64_t cell = int64_t{box} * box_outputs - padding;
    return box == boxes.value || cell > outputs ? outputs : cell < 0 ? 0 : static_cast<int>(cell);
  }
  int longest() const {
    return std::max(std::min(box_outputs, outputs), outputs - start(boxes.value - 1));
  }
};

struct Box {
  int64_t first_input, first_plane_output;
  int inputs;
  int start[3], length[3];
};

// A plane is a channel of an image, or all of them if `lanes` are interleaved. Axis 0 is the one
// that is cut, merged with all inside it. Along the others a box has one input.
struct Boxes {
  BoxAxis axis[3];
  Divisor<int32_t> width, height;  // the outputs along axes 0 and 1
  Divisor<int32_t> lanes, plane_inputs;
  int pixels, plane_outputs;
  int planes_per_box;  // above 1, axis 0 runs through these
  int64_t planes, count;

  bool cut_planes() const { return count > divide_up(planes, planes_per_box); }

  __device__ __forceinline__ Box box(int number) const {
    Box box;
    int cell[3];
    for (int a = 0; a < 3; ++a) {
      const auto [outer, index] = axis[a].boxes.divide(number);
      number = outer, cell[a] = index;
      box.start[a] = axis[a].start(index);
      box.length[a] = axis[a].start(index + 1) - box.start[a];
    }
    const int64_t plane = int64_t{number} * planes_per_box;
    const int along = cell[0] * axis[0].box_inputs;
    box.first_plane_output = plane * plane_outputs;
    box.first_input = plane * plane_inputs.value +
                      ((cell[2] * axis[1].inputs + cell[1]) * axis[0].inputs + along);
    box.inputs = min(axis[0].box_inputs, axis[0].inputs - along);
    if (planes - plane < planes_per_box) {
      box.inputs = (planes - plane) * plane_inputs.value;
      box.length[0] = (planes - plane) * plane_outputs;
    }
    return box;
  }

  // Where a box's input goes, from the start of the box's first plane. `pixel` lies in a plane.
  __device__ __forceinline__ int target(int input, int pixel) const {
    const int plane = planes_per_box > 1 ? plane_inputs.quotient(input) : 0;
    return plane * plane_outputs + pixel * lanes.value + lanes.divide(input).remainder;
  }

  __device__ __forceinline__ bool holds(int64_t pixel) const {
    return static_cast<uint64_t>(pixel) < static_cast<uint64_t>(pixels);
  }
};

// Returns nothing if the arguments have gaps, or if even the smallest box is too large.
inline std::optional<Boxes> plan_boxes(const MaxUnpool& r) {
  const bool last = r.output.channels_last() || r.input.channels_last();
  const int64_t lanes = last ? r.input.channels : 1;
  const int64_t plane_inputs = r.input.pixels() * lanes, plane_outputs = r.output.pixels() * lanes;
  if (!is_dense(r.input, last) || !is_dense(r.indices, last) ||
      std::max(plane_inputs, plane_outputs) >= kNarrowLimit) {
    return {};
  }
  Boxes b{.lanes = lanes,
          .plane_inputs = plane_inputs,
          .pixels = static_cast<int>(r.output.pixels()),
          .plane_outputs = static_cast<int>(plane_outputs),
          .planes_per_box = 1,
          .planes = r.input.elements() / plane_inputs};
  const int64_t room = kBoxBytes / size_of(r.output.dtype);
  const auto fitting = [&](int64_t inputs, int64_t outputs) {
    return std::min(kBoxInputs / inputs, room / outputs);
  };
  // `cells` inputs of axis `a` to a box, where a step along the axis is so many elements.
  const auto cut = [&](int a, int64_t cells, int64_t input_step, int64_t output_step) {
    const int64_t inputs = r.input.size[a], outputs = r.output.size[a];
    const auto capped = [&](int64_t n) { return int(std::min(n, outputs) * output_step); };
    return BoxAxis{int(inputs * input_step),
                   capped(outputs),
                   int(cells * input_step),
                   capped(cells * r.window[a].stride),
                   capped(std::min(r.window[a].padding, outputs)),
                   divide_up(inputs, cells)};
  };

  if (const int64_t planes = fitting(plane_inputs, plane_outputs); planes > 0) {
    b.planes_per_box = planes;
    const int inputs = planes * plane_inputs, outputs = planes * plane_outputs;
    b.axis[0] = {inputs, outputs, inputs, outputs};
  } else {
    int64_t input_step = plane_inputs, output_step = plane_outputs, outer_outputs = 1;
    int a = 3;
    int64_t cells = 0;
    while (cells == 0) {
      if (--a < 0) return {};
      input_step /= r.input.size[a], output_step /= r.output.size[a];
      outer_outputs *= std::min(r.window[a].stride, r.output.size[a]);
      cells = std::min(fitting(input_step, outer_outputs * output_step), r.input.size[a]);
    }
    // Equal parts, so that the last is not nearly empty.
    cells = divide_up(r.input.size[a], divide_up(r.input.size[a], cells));
    b.axis[0] = cut(a, cells, input_step, output_step);
    for (int outer = a + 1; outer < 3; ++outer) b.axis[outer - a] = cut(outer, 1, 1, 1);
  }
  b.width = b.axis[0].outputs, b.height = b.axis[1].outputs;
  b.count = divide_up(b.planes, b.planes_per_box);
  for (const BoxAxis& axis : b.axis) b.count *= axis.boxes.value;
  return b;
}

}  // namespace pyops::cuda
