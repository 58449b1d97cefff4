#include "problem.h"

static void draw(draft* d) {
  pyops_spline_filter_options o = {.size = sizeof o};
  o.order = pick(d, 2, 5);
  o.padding_mode = pick(d, 0, 2) ? PYOPS_PADDING_REFLECTION : PYOPS_PADDING_WRAP;
  o.align_corners = pick(d, 0, 1);
  o.axes = pick(d, 0, 15);
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  return pyops_spline_filter_layout(c->settings, c->tensors[INPUT], output);
}

static pyops_status run_forward(const call* c) {
  return pyops_spline_filter(c->context, c->settings, c->tensors[INPUT], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  return pyops_spline_filter_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT],
                                      c->tensors[GRAD]);
}

/* A constant row is its own coefficients, to the last bit. In the other row, a pixel is 4/6 of its
 * coefficient and 1/6 of each neighbour's. */
static const pyops_spline_filter_options known_options = {sizeof known_options,
                                                          .padding_mode = PYOPS_PADDING_WRAP};

const op_record spline_filter_record = {
    "spline_filter",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .known_options = &known_options,
    .known_inputs = {{3, {1, 2, 3}, {7, 7, 7, 1, 4, 1}}},
    .known_output = {3, {1, 2, 3}, {7, 7, 7, 0, 6, 0}},
    .known_errors = {0, 0, 0, 1e-12, 1e-12, 1e-12},
};
