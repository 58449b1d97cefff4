#include "problem.h"

static void draw(draft* d) {
  pyops_resize_options o = {.size = sizeof o};
  o.dims = d->dims;
  o.resize = pick(d, 0, 2);
  o.mode = pick(d, PYOPS_MODE_LINEAR, PYOPS_MODE_SPLINE);
  const bool spline = o.mode == PYOPS_MODE_SPLINE;
  o.align_corners = pick(d, 0, spline || o.mode == PYOPS_MODE_LINEAR || o.mode == PYOPS_MODE_CUBIC);
  if (spline) o.order = pick(d, 2, 5), o.prefiltered = pick(d, 0, 1);
  o.antialias = pick(d, 0, 1);
  for (int axis = 0; axis < d->dims; ++axis) {
    o.output_size[axis] = pick(d, 1, 2 * d->shape[axis + 2]);
    o.scale[axis] = pick(d, 0, 1) ? 2 : pick(d, 5, 25) / 10.;
  }
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  return pyops_resize_layout(c->settings, c->tensors[INPUT], output);
}

static pyops_status run_forward(const call* c) {
  return pyops_resize(c->context, c->settings, c->tensors[INPUT], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  return pyops_resize_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], c->tensors[GRAD]);
}

static const pyops_resize_options known_options = {sizeof known_options, 1, .mode = PYOPS_MODE_AREA,
                                                   .output_size = {2}};

const op_record resize_record = {
    "resize",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .known_options = &known_options,
    .known_inputs = {{3, {1, 1, 4}, {1, 2, 4, 8}}},
    .known_output = {3, {1, 1, 2}, {1.5, 6}},
};
