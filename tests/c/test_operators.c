/* The kernels, with no Python: known values, the adjoint identity, and agreement of every dtype,
 * layout and instruction set with float64. This is what runs on an emulated processor. */
#include <math.h>
#include <string.h>

#include "problem.h"

enum { SEEDS = 24 };

static void test_known_values(const pyops_context* context, const op_record* op) {
  snprintf(current_problem, sizeof current_problem, "the known values of %s", op->name);
  problem p = {.op = op};
  set_options(&p, op->known_options);
  for (int slot = 0; slot < MAX_INPUTS; ++slot) {
    const literal* input = &op->known_inputs[slot];
    if (!input->ndim) continue;
    tensor* t = &p.tensors[slot];
    const pyops_dtype dtype = slot > 0 && slot == op->integer_input ? INT64 : FLOAT64;
    make_tensor(t, input->ndim, input->shape, dtype, CONTIGUOUS);
    for (int64_t i = 0; i < t->count; ++i) set_element(t, i, input->values[i]);
  }
  const literal* expected = &op->known_output;
  tensor* output = &p.tensors[OUTPUT];
  make_tensor(output, expected->ndim, expected->shape, FLOAT64, CONTIGUOUS);
  const call c = call_of(&p, context);
  CHECK(forward(&c) == PYOPS_OK);
  for (int64_t i = 0; i < output->count; ++i) {
    CHECK(fabs(get_element(output, i) - expected->values[i]) <= op->known_errors[i]);
  }
  free_problem(&p);
}

static void solve(problem* p, recipe r, const pyops_context* context) {
  make_problem(p, r);
  const call c = call_of(p, context);
  CHECK(forward(&c) == PYOPS_OK);
  CHECK(backward(&c) == PYOPS_OK);
}

/* The inner product of two slots, or 0 if they are absent. */
static double dot(const problem* p, int a, int b) {
  double sum = 0;
  for (int64_t i = 0; i < p->tensors[a].count; ++i) {
    sum += get_element(&p->tensors[a], i) * get_element(&p->tensors[b], i);
  }
  return sum;
}

/* Every operator is linear in its first input, but for what it adds. */
static void check_adjoint(const problem* p) {
  const int added = p->op->added_input;
  const double expected =
      dot(p, OUTPUT, GRAD_OUTPUT) - (added ? dot(p, INPUT + added, GRAD + added) : 0);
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
  for (int op = 0; op < operator_count; ++op) {
    for (int i = 0; i < count; ++i) test_known_values(&contexts[i], operators[op]);
    for (int seed = 0; seed < SEEDS; ++seed) {
      test_random_problem((recipe){op, seed, 1 + seed % 3, FLOAT64, CONTIGUOUS}, contexts, count);
    }
  }
  return EXIT_SUCCESS;
}
