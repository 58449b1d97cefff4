#include "problem.h"

static void draw(draft* d) {
  pyops_grid_sample_options o = {.size = sizeof o};
  o.mode = pick(d, 0, 3);
  if (o.mode == 3) {
    o.mode = PYOPS_MODE_SPLINE;
    o.order = pick(d, 2, 5);
    o.prefiltered = pick(d, 0, 1);
  }
  o.padding_mode = pick(d, 0, 4);
  o.align_corners = pick(d, 0, 1);
  o.coords = pick(d, 0, 2);
  int64_t grid[5] = {pick(d, 0, 3) ? d->shape[0] : 1};
  for (int axis = 1; axis <= d->dims; ++axis) grid[axis] = d->shape[axis + 1] + pick(d, 0, 2);
  grid[d->dims + 1] = d->dims;
  add_input(d, 1, d->dims + 2, grid, o.coords == PYOPS_COORDS_NORMALIZED ? 1. / 32 : 1. / 8);
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_grid_sample_layout(c->settings, in[0], in[1], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_grid_sample(c->context, c->settings, in[0], in[1], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_grid_sample_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[0], in[1],
                                    grad[0], grad[1]);
}

static const pyops_grid_sample_options known_options = {.size = sizeof known_options};

const op_record grid_sample_record = {
    "grid_sample",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .tangent = "grid_sample_tangent",
    .tangent_backward = "grid_sample_tangent_backward",
    .in_both_passes = 1,
    .pointer_at = offsetof(pyops_grid_sample_options, fill_values),
    .known_options = &known_options,
    .known_inputs = {{4, {1, 1, 1, 4}, {1, 2, 4, 8}}, {4, {1, 1, 2, 2}, {-1, 0, 0.5, 0}}},
    .known_output = {4, {1, 1, 1, 2}, {0.5, 6}},
};
