#include "problem.h"

static const int64_t SHAPES[] = {5, 7, 1, 9, 3, 2}, POINTS[] = {3, 0, 5};

static void draw(draft* d) {
  pyops_deform_attention_options o = {.size = sizeof o, .shapes = SHAPES};
  o.mode = pick(d, 0, 1);
  o.softmax = pick(d, 0, 1);
  o.levels = pick(d, 1, 3);
  o.points = pick(d, 0, 1) ? POINTS : NULL;
  int64_t pixels = 0, points = 0;
  for (int l = 0; l < o.levels; ++l) {
    pixels += SHAPES[2 * l] * SHAPES[2 * l + 1];
    points += POINTS[l];
  }

  /* The value is (N, S, M, D). */
  d->dims = 2;
  d->shape[3] = d->shape[1];
  d->shape[2] = pick(d, 1, 3);
  d->shape[1] = pixels;
  int64_t shape[6] = {d->shape[0], pick(d, 1, 11 * d->r.scale), d->shape[2]};
  int rank = 3;
  if (!o.points) shape[rank++] = o.levels;
  shape[rank++] = o.points ? points : pick(d, 1, 4);
  shape[rank] = 2;
  add_input(d, 1, rank + 1, shape, 1. / 64);
  add_input(d, 2, rank, shape, 1. / 64);
  set_options(d->p, &o);
}

static pyops_status find_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_deform_attention_layout(c->settings, in[0], in[1], in[2], output);
}

static pyops_status run_forward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  return pyops_deform_attention(c->context, c->settings, in[0], in[1], in[2], c->tensors[OUTPUT]);
}

static pyops_status run_backward(const call* c) {
  const pyops_tensor* const* in = c->tensors + INPUT;
  const pyops_tensor* const* grad = c->tensors + GRAD;
  return pyops_deform_attention_backward(c->context, c->settings, c->tensors[GRAD_OUTPUT], in[0],
                                         in[1], in[2], grad[0], grad[1], grad[2]);
}

static const int64_t known_shapes[] = {1, 4}, known_points[] = {1};
static const pyops_deform_attention_options known_options = {
    .size = sizeof known_options, .levels = 1, .shapes = known_shapes, .points = known_points};

const op_record deform_attention_record = {
    "deform_attention",
    draw,
    find_layout,
    run_forward,
    run_backward,
    .in_both_passes = 1,
    .trusted_options = offsetof(pyops_deform_attention_options, levels),
    .known_options = &known_options,
    .known_inputs = {{4, {1, 4, 1, 1}, {1, 2, 4, 8}},
                     {5, {1, 2, 1, 1, 2}, {0.5, 0.5, 0, 0.5}},
                     {4, {1, 2, 1, 1}, {1, 1}}},
    .known_output = {3, {1, 2, 1}, {3, 0.5}},
};
