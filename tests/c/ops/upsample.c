#include "problem.h"

static void draw(draft* d) {
  pyops_upsample_options o = {.size = sizeof o};
  o.dims = d->dims;
  o.resize = pick(d, 0, 2);
  o.align_corners = pick(d, 0, 1);
  for (int axis = 0; axis < d->dims; ++axis) {
    o.output_size[axis] = pick(d, 1, 2 * d->shape[axis + 2]);
    o.scale[axis] = pick(d, 0, 1) ? 2 : pick(d, 5, 25) / 10.;
  }
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_upsample_layout(c->settings, in[0], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_upsample(c->context, c->settings, in[0], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_upsample_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], grad[0]);
}

static const pyops_upsample_options known_options = {sizeof known_options, 2,
                                                     .output_size = {1, 4}};

const op_record upsample_record = {
    "upsample",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .known_options = &known_options,
    .known_inputs = {{4, {1, 1, 1, 2}, {0, 3}}},
    .known_output = {4, {1, 1, 1, 4}, {0, 0.75, 2.25, 3}},
};
