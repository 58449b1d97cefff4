#include "problem.h"

static void draw(draft* d) {
  pyops_cross_options o = {.size = sizeof o};
  o.axis = pick(d, 0, d->dims + 1);
  d->shape[o.axis] = 3;
  int64_t y[5];
  for (int axis = 0; axis < d->dims + 2; ++axis) {
    y[axis] = axis == o.axis || pick(d, 0, 7) ? d->shape[axis] : 1;
  }
  add_input(d, 1, d->dims + 2, y, 1. / 64);
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_cross_layout(c->settings, in[0], in[1], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_cross(c->context, c->settings, in[0], in[1], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_cross_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[0], in[1],
                              grad[0], grad[1]);
}

static const pyops_cross_options known_options = {.size = sizeof known_options};

const op_record cross_record = {
    "cross",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .in_both_passes = 1,
    .known_options = &known_options,
    .known_inputs = {{1, {3}, {1, 2, 3}}, {1, {3}, {4, 5, 6}}},
    .known_output = {1, {3}, {-3, 6, -3}},
};
