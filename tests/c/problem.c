#include "problem.h"

#include <string.h>

char current_problem[128] = "no problem";

/* What a problem is drawn from. */
typedef struct draft {
  problem* p;
  recipe r;
  uint64_t state;
  int dims;
  int64_t shape[5]; /* of the first input */
} draft;

static int64_t between(draft* d, int64_t low, int64_t high) {
  return random_between(&d->state, low, high);
}

/* Odd multiples of `unit`, below 64 of them. Every dtype holds them and positions computed from
 * them exactly, so that all dtypes agree on ties and on which side of a pixel centre they lie. */
static void fill(tensor* t, double unit, uint64_t* state) {
  for (int64_t i = 0; i < t->count; ++i) {
    set_element(t, i, unit * (double)(2 * random_between(state, -32, 31) + 1));
  }
}

static void add_input(draft* d, int slot, int ndim, const int64_t* shape, double unit) {
  make_tensor(&d->p->tensors[slot], ndim, shape, d->r.dtype, d->r.order);
  fill(&d->p->tensors[slot], unit, &d->state);
}

static void draw_grid_sample(draft* d) {
  pyops_grid_sample_options* o = &d->p->settings.grid_sample;
  o->size = sizeof *o;
  o->mode = between(d, 0, 2);
  o->padding_mode = between(d, 0, 4);
  o->align_corners = between(d, 0, 1);
  o->coords = between(d, 0, 2);
  int64_t grid[5] = {between(d, 0, 3) ? d->shape[0] : 1};
  for (int axis = 1; axis <= d->dims; ++axis) grid[axis] = d->shape[axis + 1] + between(d, 0, 2);
  grid[d->dims + 1] = d->dims;
  add_input(d, 1, d->dims + 2, grid, o->coords == PYOPS_COORDS_NORMALIZED ? 1. / 32 : 1. / 8);
}

static void draw_deform_conv(draft* d) {
  pyops_deform_conv_options* o = &d->p->settings.deform_conv;
  o->size = sizeof *o;
  o->dims = d->dims;
  o->im2col_step = between(d, 0, 3);
  const int64_t channels = d->shape[1], divisors[] = {1, channels, channels % 2 ? 1 : 2};
  const int64_t groups = divisors[between(d, 0, 2)];
  int64_t weight[5] = {groups * between(d, 1, groups > 2 ? 2 : 20), channels / groups};
  int64_t offset[5] = {d->shape[0], divisors[2 * between(d, 0, 1)]};
  for (int axis = 0; axis < d->dims; ++axis) {
    const int64_t kernel = weight[axis + 2] = between(d, 1, 3);
    o->stride[axis] = between(d, 1, 2);
    o->dilation[axis] = between(d, 1, 2);
    o->padding[axis] = kernel / 2 * o->dilation[axis];
    const int64_t reach = o->dilation[axis] * (kernel - 1) + 1;
    offset[axis + 2] = (d->shape[axis + 2] + 2 * o->padding[axis] - reach) / o->stride[axis] + 1;
    offset[1] *= kernel;
  }
  add_input(d, 2, d->dims + 2, weight, 1. / 64);
  if (between(d, 0, 1)) add_input(d, 3, 1, weight, 1. / 64);
  if (between(d, 0, 2)) add_input(d, 4, d->dims + 2, offset, 1. / 64);
  offset[1] *= d->dims;
  add_input(d, 1, d->dims + 2, offset, 1. / 32);
}

static void draw_upsample(draft* d) {
  pyops_upsample_options* o = &d->p->settings.upsample;
  o->size = sizeof *o;
  o->dims = d->dims;
  o->resize = between(d, 0, 2);
  o->align_corners = between(d, 0, 1);
  for (int axis = 0; axis < d->dims; ++axis) {
    o->output_size[axis] = between(d, 1, 2 * d->shape[axis + 2]);
    o->scale[axis] = between(d, 0, 1) ? 2 : between(d, 5, 25) / 10.;
  }
}

static void draw_max_pool(draft* d) {
  pyops_max_pool_options* o = &d->p->settings.max_pool;
  o->size = sizeof *o;
  o->dims = d->dims;
  o->ceil_mode = between(d, 0, 1);
  const bool halving = between(d, 0, 1);
  for (int axis = 0; axis < d->dims; ++axis) {
    o->kernel_size[axis] = halving ? 2 : between(d, 1, 3);
    o->stride[axis] = halving ? 2 : between(d, 1, 2);
    o->padding[axis] = halving ? 0 : o->kernel_size[axis] / 2;
    o->dilation[axis] = 1;
  }
}

static void draw_max_unpool(draft* d) {
  pyops_max_unpool_options* o = &d->p->settings.max_unpool;
  o->size = sizeof *o;
  o->dims = d->dims;
  for (int axis = 0; axis < d->dims; ++axis) o->kernel_size[axis] = o->stride[axis] = 2;
  tensor* indices = &d->p->tensors[1];
  make_tensor(indices, d->dims + 2, d->shape, INT64, d->r.order);
  /* Distinct indices, in their windows or else spread evenly over the plane. */
  const bool in_windows = between(d, 0, 1);
  for (int64_t i = 0; i < indices->count; ++i) {
    int64_t index = 0, step = 1, rest = i;
    for (int axis = d->dims + 1; axis >= 2; --axis) {
      const int64_t n = d->shape[axis], side = between(d, 0, 1);
      index += step * (in_windows ? 2 * (rest % n) + side : rest % n + side * n);
      step *= 2 * n;
      rest /= n;
    }
    set_element(indices, i, (double)index);
  }
}

static void draw_cross(draft* d) {
  pyops_cross_options* o = &d->p->settings.cross;
  o->size = sizeof *o;
  o->axis = between(d, 0, d->dims + 1);
  d->shape[o->axis] = 3;
  int64_t y[5];
  for (int axis = 0; axis < d->dims + 2; ++axis) {
    y[axis] = axis == o->axis || between(d, 0, 7) ? d->shape[axis] : 1;
  }
  add_input(d, 1, d->dims + 2, y, 1. / 64);
}

void make_problem(problem* p, recipe r) {
  static void (*const draw[OPERATORS])(draft*) = {draw_grid_sample, draw_deform_conv, draw_upsample,
                                                  draw_max_pool,    draw_max_unpool,  draw_cross};
  static const int64_t channels[] = {1, 2, 3, 4, 8, 17, 32};
  snprintf(current_problem, sizeof current_problem,
           "operator %d, seed %llu, dtype %d:%d, layout %d", r.op, (unsigned long long)r.seed,
           r.dtype.code, r.dtype.bits, r.order);
  memset(p, 0, sizeof *p);
  p->op = r.op;
  draft d = {.p = p, .r = r, .state = r.seed * OPERATORS + r.op};
  next_random(&d.state);
  d.dims = between(&d, 0, 2) ? 2 : 3;
  d.shape[0] = between(&d, 1, 2);
  d.shape[1] = channels[between(&d, 0, 6)];
  d.shape[2] = d.shape[3] = between(&d, 2, 3);
  d.shape[d.dims] *= r.scale;
  d.shape[d.dims + 1] = between(&d, 2, 11 * r.scale);
  draw[r.op](&d);
  add_input(&d, 0, d.dims + 2, d.shape, 1. / 64);

  const call c = call_of(p, NULL);
  pyops_layout output;
  CHECK(query_layout(&c, &output) == PYOPS_OK);
  make_results(p, &output, r.order, &d.state);
}

void make_results(problem* p, const pyops_layout* output, layout order, uint64_t* state) {
  tensor* t = p->tensors;
  make_tensor(&t[OUTPUT], output->ndim, output->shape, output->dtype, order);
  make_tensor(&t[GRAD_OUTPUT], output->ndim, output->shape, output->dtype, order);
  if (state) fill(&t[GRAD_OUTPUT], 1. / 64, state);
  if (p->op == MAX_POOL) make_tensor(&t[POOL_INDICES], output->ndim, output->shape, INT64, order);
  for (int i = 0; i < (p->op == MAX_UNPOOL ? 1 : MAX_INPUTS); ++i) {
    if (t[i].block) make_tensor(&t[GRAD + i], t[i].view.ndim, t[i].shape, t[i].view.dtype, order);
  }
}

void free_problem(problem* p) {
  for (int slot = 0; slot < SLOTS; ++slot) free(p->tensors[slot].block);
}

call call_of(const problem* p, const pyops_context* context) {
  call c = {.op = p->op, .context = context, .settings = &p->settings};
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (p->tensors[slot].block) c.tensors[slot] = &p->tensors[slot].view;
  }
  return c;
}

pyops_status query_layout(const call* c, pyops_layout* output) {
  const pyops_tensor* const* in = c->tensors;
  const void* o = c->settings;
  switch (c->op) {
    case GRID_SAMPLE:
      return pyops_grid_sample_layout(o, in[0], in[1], output);
    case DEFORM_CONV:
      return pyops_deform_conv_layout(o, in[0], in[1], in[2], in[3], in[4], output);
    case UPSAMPLE:
      return pyops_upsample_layout(o, in[0], output);
    case MAX_POOL:
      return pyops_max_pool_layout(o, in[0], output);
    case MAX_UNPOOL:
      return pyops_max_unpool_layout(o, in[0], in[1], output);
    default:
      return pyops_cross_layout(o, in[0], in[1], output);
  }
}

pyops_status forward(const call* c) {
  const pyops_tensor *const *in = c->tensors, *out = c->tensors[OUTPUT];
  const void* o = c->settings;
  switch (c->op) {
    case GRID_SAMPLE:
      return pyops_grid_sample(c->context, o, in[0], in[1], out);
    case DEFORM_CONV:
      return pyops_deform_conv(c->context, o, in[0], in[1], in[2], in[3], in[4], out);
    case UPSAMPLE:
      return pyops_upsample(c->context, o, in[0], out);
    case MAX_POOL:
      return pyops_max_pool(c->context, o, in[0], out, c->tensors[POOL_INDICES]);
    case MAX_UNPOOL:
      return pyops_max_unpool(c->context, o, in[0], in[1], out);
    default:
      return pyops_cross(c->context, o, in[0], in[1], out);
  }
}

pyops_status backward(const call* c) {
  const pyops_tensor *const *in = c->tensors, *const *grad = c->tensors + GRAD;
  const pyops_tensor* up = c->tensors[GRAD_OUTPUT];
  const void* o = c->settings;
  switch (c->op) {
    case GRID_SAMPLE:
      return pyops_grid_sample_backward(c->context, o, up, in[0], in[1], grad[0], grad[1]);
    case DEFORM_CONV:
      return pyops_deform_conv_backward(c->context, o, up, in[0], in[1], in[2], in[3], in[4],
                                        grad[0], grad[1], grad[2], grad[3], grad[4]);
    case UPSAMPLE:
      return pyops_upsample_backward(c->context, o, up, grad[0]);
    case MAX_POOL:
      return pyops_max_pool_backward(c->context, o, up, c->tensors[POOL_INDICES], grad[0]);
    case MAX_UNPOOL:
      return pyops_max_unpool_backward(c->context, o, up, in[1], grad[0]);
    default:
      return pyops_cross_backward(c->context, o, up, in[0], in[1], grad[0], grad[1]);
  }
}

int cpu_contexts(pyops_context contexts[3]) {
  static const char* const isas[] = {"baseline", "avx2", "avx512"};
  int count = 0;
  for (int i = 0; i < 3; ++i) {
    const pyops_context context = {sizeof context, PYOPS_BACKEND_CPU, .cpu_isa = isas[i]};
    pyops_backend_info info = {.size = sizeof info};
    CHECK(pyops_describe_backend(&context, &info) == PYOPS_OK);
    if (info.available && strcmp(info.instruction_set, isas[i]) == 0) contexts[count++] = context;
  }
  CHECK(count > 0);
  return count;
}
