#include "problem.h"

static void draw(draft* d) {
  pyops_max_pool_options o = {.size = sizeof o};
  o.dims = d->dims;
  o.ceil_mode = pick(d, 0, 1);
  const bool halving = pick(d, 0, 1);
  for (int axis = 0; axis < d->dims; ++axis) {
    o.kernel_size[axis] = halving ? 2 : pick(d, 1, 3);
    o.stride[axis] = halving ? 2 : pick(d, 1, 2);
    o.padding[axis] = halving ? 0 : o.kernel_size[axis] / 2;
    o.dilation[axis] = 1;
  }
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_max_pool_layout(c->settings, in[0], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_max_pool(c->context, c->settings, in[0], c->tensors[OUTPUT], c->tensors[INDICES]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_max_pool_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT],
                                 c->tensors[INDICES], grad[0]);
}

static const pyops_max_pool_options known_options = {
    sizeof known_options, 2, {1, 2}, {1, 2}, .dilation = {1, 1}};

const op_record max_pool_record = {
    "max_pool",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .in_both_passes = INDICES,
    .has_indices = true,
    .known_options = &known_options,
    .known_inputs = {{4, {1, 1, 1, 4}, {1, 2, 4, 8}}},
    .known_output = {4, {1, 1, 1, 2}, {2, 8}},
};
