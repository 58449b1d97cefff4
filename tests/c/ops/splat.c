#include "problem.h"

static void draw(draft* d) {
  pyops_splat_options o = {.size = sizeof o};
  o.mode = pick(d, 0, 2);
  o.padding_mode = pick(d, 0, 4);
  o.align_corners = pick(d, 0, 1);
  o.coords = pick(d, 0, 2);
  const bool resized = pick(d, 0, 1);
  int64_t grid[5] = {pick(d, 0, 3) ? d->shape[0] : 1};
  for (int axis = 0; axis < d->dims; ++axis) {
    grid[axis + 1] = d->shape[axis + 2];
    if (resized) o.output_size[axis] = d->shape[axis + 2] + pick(d, 0, 2);
  }
  grid[d->dims + 1] = d->dims;
  add_input(d, 1, d->dims + 2, grid, o.coords == PYOPS_COORDS_NORMALIZED ? 1. / 32 : 1. / 8);
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_splat_layout(c->settings, in[0], in[1], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_splat(c->context, c->settings, in[0], in[1], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_splat_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[0], in[1],
                              grad[0], grad[1]);
}

static const pyops_splat_options known_options = {
    .size = sizeof known_options, .coords = PYOPS_COORDS_PIXEL, .output_size = {1, 4}};

const op_record splat_record = {
    "splat",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .in_both_passes = 1,
    .known_options = &known_options,
    .known_inputs = {{4, {1, 1, 1, 1}, {1}}, {4, {1, 1, 1, 2}, {1.25, 0}}},
    .known_output = {4, {1, 1, 1, 4}, {0, 0.75, 0.25, 0}},
};
