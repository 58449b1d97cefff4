#include "problem.h"

#include <string.h>

char current_problem[128] = "no problem";

/* OPERATORS comes from meson.build, as X(name) for each. */
#define X(name) extern const op_record name##_record;
OPERATORS
#undef X
#define X(name) &name##_record,
const op_record* const operators[] = {OPERATORS};
#undef X
const int operator_count = sizeof operators / sizeof *operators;

int64_t pick(draft* d, int64_t low, int64_t high) { return random_between(&d->state, low, high); }

/* Odd multiples of `unit`, below 64 of them. Every dtype holds them and positions computed from
 * them exactly, so that all dtypes agree on ties and on which side of a pixel centre they lie. */
static void fill(tensor* t, double unit, uint64_t* state) {
  for (int64_t i = 0; i < t->count; ++i) {
    set_element(t, i, unit * (double)(2 * random_between(state, -32, 31) + 1));
  }
}

void add_input(draft* d, int slot, int ndim, const int64_t* shape, double unit) {
  make_tensor(&d->p->tensors[slot], ndim, shape, d->r.dtype, d->r.order);
  fill(&d->p->tensors[slot], unit, &d->state);
}

void set_options(problem* p, const void* settings) {
  uint32_t size;
  memcpy(&size, settings, sizeof size);
  CHECK(size <= sizeof p->settings);
  memcpy(&p->settings, settings, size);
}

void make_problem(problem* p, recipe r) {
  static const int64_t channels[] = {1, 2, 3, 4, 8, 17, 32};
  snprintf(current_problem, sizeof current_problem, "%s, seed %llu, dtype %d:%d, layout %d",
           operators[r.op]->name, (unsigned long long)r.seed, r.dtype.code, r.dtype.bits, r.order);
  memset(p, 0, sizeof *p);
  p->op = operators[r.op];
  draft d = {.p = p, .r = r, .state = r.seed * operator_count + r.op};
  next_random(&d.state);
  d.dims = pick(&d, 0, 2) ? 2 : 3;
  d.shape[0] = pick(&d, 1, 2);
  d.shape[1] = channels[pick(&d, 0, 6)];
  d.shape[2] = d.shape[3] = pick(&d, 2, 3);
  d.shape[d.dims] *= r.scale;
  d.shape[d.dims + 1] = pick(&d, 2, 11 * r.scale);
  p->op->draw(&d);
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
  if (p->op->has_indices) make_tensor(&t[INDICES], output->ndim, output->shape, INT64, order);
  for (int i = 0; i < MAX_INPUTS; ++i) {
    if (i > 0 && i == p->op->integer_input) continue;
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

pyops_status query_layout(const call* c, pyops_layout* output) { return c->op->layout(c, output); }
pyops_status forward(const call* c) { return c->op->forward(c); }
pyops_status backward(const call* c) { return c->op->backward(c); }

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
