#include "problem.h"

static void draw(draft* d) {
  pyops_deform_conv_options o = {.size = sizeof o};
  o.dims = d->dims;
  o.im2col_step = pick(d, 0, 3);
  const int64_t channels = d->shape[1], divisors[] = {1, channels, channels % 2 ? 1 : 2};
  const int64_t groups = divisors[pick(d, 0, 2)];
  int64_t weight[5] = {groups * pick(d, 1, groups > 2 ? 2 : 20), channels / groups};
  int64_t offset[5] = {d->shape[0], divisors[2 * pick(d, 0, 1)]};
  for (int axis = 0; axis < d->dims; ++axis) {
    const int64_t kernel = weight[axis + 2] = pick(d, 1, 3);
    o.stride[axis] = pick(d, 1, 2);
    o.dilation[axis] = pick(d, 1, 2);
    o.padding[axis] = kernel / 2 * o.dilation[axis];
    const int64_t reach = o.dilation[axis] * (kernel - 1) + 1;
    offset[axis + 2] = (d->shape[axis + 2] + 2 * o.padding[axis] - reach) / o.stride[axis] + 1;
    offset[1] *= kernel;
  }
  add_input(d, 2, d->dims + 2, weight, 1. / 64);
  if (pick(d, 0, 1)) add_input(d, 3, 1, weight, 1. / 64);
  if (pick(d, 0, 2)) add_input(d, 4, d->dims + 2, offset, 1. / 64);
  offset[1] *= d->dims;
  add_input(d, 1, d->dims + 2, offset, 1. / 32);
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_deform_conv_layout(c->settings, in[0], in[1], in[2], in[3], in[4], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_deform_conv(c->context, c->settings, in[0], in[1], in[2], in[3], in[4],
                           c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_deform_conv_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[0], in[1],
                                    in[2], in[3], in[4], grad[0], grad[1], grad[2], grad[3],
                                    grad[4]);
}

static const pyops_deform_conv_options known_options = {sizeof known_options, 2, .stride = {2, 2},
                                                        .dilation = {1, 1}};

const op_record deform_conv_record = {
    "deform_conv",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .added_input = 3,
    .in_both_passes = 1,
    .known_options = &known_options,
    .known_inputs = {{4, {1, 1, 2, 2}, {1, 2, 4, 8}},
                     {4, {1, 2, 1, 1}, {0.5, 0.25}},
                     {4, {1, 1, 1, 1}, {1}}},
    .known_output = {4, {1, 1, 1, 1}, {3.125}},
};
