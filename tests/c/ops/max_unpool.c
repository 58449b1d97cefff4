#include "problem.h"

static void draw(draft* d) {
  pyops_max_unpool_options o = {.size = sizeof o};
  o.dims = d->dims;
  for (int axis = 0; axis < d->dims; ++axis) o.kernel_size[axis] = o.stride[axis] = 2;
  tensor* indices = &d->p->tensors[1];
  make_tensor(indices, d->dims + 2, d->shape, INT64, d->r.order);
  /* Distinct indices, in their windows or else spread evenly over the plane. */
  const bool in_windows = pick(d, 0, 1);
  for (int64_t i = 0; i < indices->count; ++i) {
    int64_t index = 0, step = 1, rest = i;
    for (int axis = d->dims + 1; axis >= 2; --axis) {
      const int64_t n = d->shape[axis], side = pick(d, 0, 1);
      index += step * (in_windows ? 2 * (rest % n) + side : rest % n + side * n);
      step *= 2 * n;
      rest /= n;
    }
    set_element(indices, i, (double)index);
  }
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_max_unpool_layout(c->settings, in[0], in[1], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_max_unpool(c->context, c->settings, in[0], in[1], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_max_unpool_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[1],
                                   grad[0]);
}

static const pyops_max_unpool_options known_options = {sizeof known_options, 2,
                                                       .kernel_size = {1, 2}, .stride = {1, 2}};

const op_record max_unpool_record = {
    "max_unpool",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .integer_input = 1,
    .in_both_passes = 1,
    .known_options = &known_options,
    .known_inputs = {{4, {1, 1, 1, 4}, {1, 2, 4, 8}}, {4, {1, 1, 1, 4}, {1, 2, 4, 7}}},
    .known_output = {4, {1, 1, 1, 8}, {0, 1, 2, 0, 4, 0, 0, 8}},
};
