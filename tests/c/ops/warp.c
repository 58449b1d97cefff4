#include "problem.h"

static void draw(draft* d) {
  pyops_warp_options o = {.size = sizeof o};
  o.mode = pick(d, 0, 3);
  if (o.mode == 3) {
    o.mode = PYOPS_MODE_SPLINE;
    o.order = pick(d, 2, 5);
    o.prefiltered = pick(d, 0, 1);
  }
  o.padding_mode = pick(d, 0, 4);
  o.align_corners = pick(d, 0, 1);
  o.coords = PYOPS_COORDS_PIXEL;
  o.ties = pick(d, 0, 1);
  const bool resized = pick(d, 0, 1), projective = pick(d, 0, 1);
  for (int axis = 0; axis < d->dims && resized; ++axis) {
    o.output_size[axis] = d->shape[axis + 2] + pick(d, 0, 2);
  }
  const int64_t shape[3] = {pick(d, 0, 3) ? d->shape[0] : 1, d->dims + projective, d->dims + 1};
  add_input(d, 1, 3, shape, 1. / 64);
  /* Every type holds these positions, and the gradient of a large divisor fits float16. */
  tensor* matrix = &d->p->tensors[INPUT + 1];
  for (int64_t i = 0; i < matrix->count && projective; ++i) {
    const int64_t row = i / shape[2] % shape[1], column = i % shape[2];
    const double last_row = column == d->dims ? 256 : 0;
    set_element(matrix, i, row == d->dims ? last_row : 256 * get_element(matrix, i));
  }
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_warp_layout(c->settings, in[0], in[1], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_warp(c->context, c->settings, in[0], in[1], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_warp_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[0], in[1],
                             grad[0], grad[1]);
}

static const double known_fills[] = {10, 20};
static const pyops_warp_options known_options = {.size = sizeof known_options,
                                                 .padding_mode = PYOPS_PADDING_CONSTANT,
                                                 .coords = PYOPS_COORDS_PIXEL,
                                                 .fill_values = known_fills,
                                                 .fill_count = 2};

const op_record warp_record = {
    "warp",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .tangent = "warp_tangent",
    .tangent_backward = "warp_tangent_backward",
    .in_both_passes = 1,
    .pointer_at = offsetof(pyops_warp_options, fill_values),
    .known_options = &known_options,
    .known_inputs = {{4, {1, 2, 1, 2}, {1, 2, 4, 8}}, {2, {2, 3}, {1, 0, 0.5, 0, 1, 0}}},
    .known_output = {4, {1, 2, 1, 2}, {1.5, 6, 6, 14}},
};
