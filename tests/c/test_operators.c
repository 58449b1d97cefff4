/* The kernels, with no Python: known values, the adjoint identity, and agreement of every dtype,
 * layout and instruction set with float64. This is what runs on an emulated processor. */
#include <math.h>
#include <string.h>

#include "problem.h"

enum { SEEDS = 24 };

typedef struct literal {
  int ndim;
  int64_t shape[4];
  double values[8];
} literal;

static void check_known_values(const pyops_context* context, int op, options settings,
                               literal first, literal second, literal expected) {
  snprintf(current_problem, sizeof current_problem, "the known values of operator %d", op);
  problem p = {.op = op, .settings = settings};
  const literal inputs[] = {first, second};
  for (int slot = 0; slot < 2 && inputs[slot].ndim; ++slot) {
    tensor* t = &p.tensors[slot];
    const pyops_dtype dtype = op == MAX_UNPOOL && slot == 1 ? INT64 : FLOAT64;
    make_tensor(t, inputs[slot].ndim, inputs[slot].shape, dtype, CONTIGUOUS);
    for (int64_t i = 0; i < t->count; ++i) set_element(t, i, inputs[slot].values[i]);
  }
  if (op == DEFORM_CONV) {
    make_tensor(&p.tensors[2], 4, (int64_t[]){1, 1, 1, 1}, FLOAT64, CONTIGUOUS);
    set_element(&p.tensors[2], 0, 1);
  }
  tensor* output = &p.tensors[OUTPUT];
  make_tensor(output, expected.ndim, expected.shape, FLOAT64, CONTIGUOUS);
  const call c = call_of(&p, context);
  CHECK(forward(&c) == PYOPS_OK);
  for (int64_t i = 0; i < output->count; ++i) CHECK(get_element(output, i) == expected.values[i]);
  free_problem(&p);
}

static void test_known_values(const pyops_context* context) {
  const literal none = {0}, row = {4, {1, 1, 1, 4}, {1, 2, 4, 8}};
  const literal square = {4, {1, 1, 2, 2}, {1, 2, 4, 8}};
  options o = {.grid_sample = {.size = sizeof o.grid_sample}};
  check_known_values(context, GRID_SAMPLE, o, row, (literal){4, {1, 1, 2, 2}, {-1, 0, 0.5, 0}},
                     (literal){4, {1, 1, 1, 2}, {0.5, 6}});
  o = (options){.deform_conv = {sizeof o.deform_conv, 2, .stride = {2, 2}, .dilation = {1, 1}}};
  check_known_values(context, DEFORM_CONV, o, square, (literal){4, {1, 2, 1, 1}, {0.5, 0.25}},
                     (literal){4, {1, 1, 1, 1}, {3.125}});
  o = (options){.upsample = {sizeof o.upsample, 2, .output_size = {1, 4}}};
  check_known_values(context, UPSAMPLE, o, (literal){4, {1, 1, 1, 2}, {0, 3}}, none,
                     (literal){4, {1, 1, 1, 4}, {0, 0.75, 2.25, 3}});
  o = (options){.max_pool = {sizeof o.max_pool, 2, {1, 2}, {1, 2}, .dilation = {1, 1}}};
  check_known_values(context, MAX_POOL, o, row, none, (literal){4, {1, 1, 1, 2}, {2, 8}});
  o = (options){.max_unpool = {sizeof o.max_unpool, 2, .kernel_size = {1, 2}, .stride = {1, 2}}};
  check_known_values(context, MAX_UNPOOL, o, row, (literal){4, {1, 1, 1, 4}, {1, 2, 4, 7}},
                     (literal){4, {1, 1, 1, 8}, {0, 1, 2, 0, 4, 0, 0, 8}});
  o = (options){.cross = {.size = sizeof o.cross}};
  check_known_values(context, CROSS, o, (literal){1, {3}, {1, 2, 3}}, (literal){1, {3}, {4, 5, 6}},
                     (literal){1, {3}, {-3, 6, -3}});
}

static void solve(problem* p, recipe r, const pyops_context* context) {
  make_problem(p, r);
  const call c = call_of(p, context);
  CHECK(forward(&c) == PYOPS_OK);
  CHECK(backward(&c) == PYOPS_OK);
}

/* <input, its gradient>, or 0 for an absent input. */
static double dot(const problem* p, int a, int b) {
  double sum = 0;
  for (int64_t i = 0; i < p->tensors[a].count; ++i) {
    sum += get_element(&p->tensors[a], i) * get_element(&p->tensors[b], i);
  }
  return sum;
}

/* Every operator is linear in its first input, but for the bias. */
static void check_adjoint(const problem* p) {
  const double expected = dot(p, OUTPUT, GRAD_OUTPUT) - dot(p, INPUT + 3, GRAD + 3);
  CHECK(fabs(dot(p, INPUT, GRAD) - expected) <= 1e-10 * (1 + fabs(expected)));
}

static void check_agreement(const tensor* actual, const tensor* exact) {
  const pyops_dtype dtype = actual->view.dtype;
  const double rounding = dtype.bits > 16 ? 0 : dtype.code == PYOPS_BFLOAT ? 0x1p-8 : 0x1p-11;
  double largest = 1;
  for (int64_t i = 0; i < exact->count; ++i) largest = fmax(largest, fabs(get_element(exact, i)));
  for (int64_t i = 0; i < exact->count; ++i) {
    const double value = get_element(exact, i);
    const double allowed = rounding * fabs(value) + (dtype.bits == 64 ? 1e-10 : 1e-5) * largest;
    CHECK(fabs(get_element(actual, i) - value) <= allowed);
  }
}

static void test_random_problem(recipe r, const pyops_context* contexts, int count) {
  const pyops_dtype dtypes[] = {FLOAT32, FLOAT32, FLOAT16, BFLOAT16, FLOAT64};
  problem exact, other;
  solve(&exact, r, contexts);
  check_adjoint(&exact);
  for (int i = 0; i < count * 5; ++i) {
    r.dtype = dtypes[i % 5];
    r.order = (r.seed + i) % LAYOUTS;
    solve(&other, r, &contexts[i / 5]);
    for (int slot = OUTPUT; slot < SLOTS; ++slot) {
      check_agreement(&other.tensors[slot], &exact.tensors[slot]);
    }
    free_problem(&other);
  }
  free_problem(&exact);
}

int main(void) {
  pyops_context contexts[3];
  const int count = cpu_contexts(contexts);
  for (int i = 0; i < count; ++i) test_known_values(&contexts[i]);
  for (int op = 0; op < OPERATORS; ++op) {
    for (int seed = 0; seed < SEEDS; ++seed) {
      test_random_problem((recipe){op, seed, 1 + seed % 3, FLOAT64, CONTIGUOUS}, contexts, count);
    }
  }
  return EXIT_SUCCESS;
}
