/* Feeds the C ABI hostile descriptors and options. Every call must return a status.
 *
 *     fuzz [ROUNDS [FIRST_SEED]]
 *
 * A round spoils a valid problem in a few places. No library can tell that a well-formed descriptor
 * promises memory that is not there, so each change either keeps that promise or is malformed. */
#include <math.h>
#include <string.h>

#include "problem.h"

#define PICK(array) ((array)[next_random(&state) % (sizeof(array) / sizeof *(array))])

enum { DEFAULT_ROUNDS = 20000, LARGEST_RESULT = 1 << 16 };

static uint64_t state;

static const int64_t INTEGERS[] = {
    0,         1,         2,         3,       4,         5,
    17,        255,       -1,        -2,      64,        INT32_MAX,
    INT32_MIN, INT64_MAX, INT64_MIN, 1 << 30, 1ll << 31, (1ll << 32) + 2,
    1ll << 40, 1ll << 62};
static const double REALS[] = {0, -1, 0.5, 3, 1e-300, 1e-3, 1e9, 1e19, 1e300, INFINITY, NAN};
static const pyops_dtype DTYPES[] = {
    {PYOPS_FLOAT, 16, 1},   {PYOPS_BFLOAT, 16, 1},   {PYOPS_FLOAT, 32, 1}, {PYOPS_FLOAT, 64, 1},
    {PYOPS_COMPLEX, 64, 1}, {PYOPS_COMPLEX, 128, 1}, {PYOPS_INT, 8, 1},    {PYOPS_INT, 16, 1},
    {PYOPS_INT, 32, 1},     {PYOPS_INT, 64, 1},      {PYOPS_UINT, 8, 1},   {PYOPS_UINT, 16, 1},
    {PYOPS_UINT, 64, 1},    {PYOPS_BOOL, 8, 1}};
static const pyops_dtype BAD_DTYPES[] = {{PYOPS_FLOAT, 0, 1},  {PYOPS_FLOAT, 8, 1}, {3, 64, 1},
                                         {PYOPS_FLOAT, 32, 0}, {PYOPS_INT, 255, 1}, {255, 32, 1},
                                         {PYOPS_FLOAT, 32, 4}};

static int64_t between(int64_t low, int64_t high) { return random_between(&state, low, high); }
static bool one_in(int n) { return between(1, n) == 1; }

static tensor* some_tensor(problem* p, int slots) {
  tensor* t;
  do t = &p->tensors[between(0, slots - 1)];
  while (!t->block);
  return t;
}

/* ---- Changes that may leave the call valid --------------------------------------------------- */

static void change_an_option(problem* p) {
  char* bytes = (char*)&p->settings;
  const int64_t size = p->op->trusted_options ? (uint32_t)p->op->trusted_options : p->settings.size;
  const int64_t wide = PICK(INTEGERS);
  const int32_t narrow = (int32_t)wide;
  const double real = PICK(REALS);
  if (one_in(3)) {
    memcpy(bytes + 4 * between(1, size / 4 - 1), &narrow, sizeof narrow);
  } else {
    memcpy(bytes + 8 * between(1, size / 8 - 1), one_in(4) ? (const void*)&real : &wide, 8);
  }
  /* No library can tell a wild pointer from a good one. */
  if (p->op->pointer_at) memset(bytes + p->op->pointer_at, 0, sizeof(void*));
}

/* Random bits: NaN, infinite and huge coordinates, and wild indices. */
static void scramble(tensor* t) {
  const int64_t bytes = t->count * (t->view.dtype.bits / 8);
  for (int64_t i = 0; i < bytes; ++i) {
    if (one_in(4)) ((unsigned char*)t->block)[i] = (unsigned char)next_random(&state);
  }
}

static void replace(tensor* t) {
  int ndim = t->view.ndim;
  pyops_dtype dtype = t->view.dtype;
  if (one_in(2)) {
    dtype = PICK(DTYPES);
  } else if (ndim > 0 && !one_in(4)) {
    t->shape[between(0, ndim - 1)] = between(0, 4);
  } else {
    const int old = ndim;
    ndim = between(0, one_in(2) ? PYOPS_MAX_RANK : 6);
    for (int axis = old; axis < ndim; ++axis) t->shape[axis] = 1;
  }
  make_tensor(t, ndim, t->shape, dtype, between(0, LAYOUTS - 1));
  scramble(t);
}

static void change(problem* p, int slots) {
  tensor* t = some_tensor(p, slots);
  switch (between(0, 4)) {
    case 0:
    case 1:
      change_an_option(p);
      break;
    case 2:
      replace(t);
      break;
    case 3:
      scramble(t);
      break;
    default:
      if (t->view.ndim) t->strides[between(0, t->view.ndim - 1)] = 0;
  }
}

/* ---- Changes that must be refused ------------------------------------------------------------ */

/* Returns false if the tensor has too few elements to be spoilt in the chosen way. */
static bool malform(tensor* t) {
  static const int32_t ranks[] = {-1, PYOPS_MAX_RANK + 1, INT32_MAX, INT32_MIN};
  static const int64_t lengths[] = {-1, INT64_MIN, INT64_MAX, (1ll << 48) + 1, 1ll << 62};
  static const int64_t strides[] = {INT64_MIN, INT64_MAX, 1ll << 62, -(1ll << 62)};
  static const pyops_device devices[] = {{0, 0}, {-1, 0}, {99, 0}, {PYOPS_DEVICE_CUDA, -1}};
  if (t->count == 0 || t->view.ndim == 0) return false;
  const int axis = between(0, t->view.ndim - 1);
  switch (between(0, 7)) {
    case 0:
      t->view.ndim = PICK(ranks);
      return true;
    case 1:
      t->view.shape = NULL;
      return true;
    case 2:
      t->shape[axis] = PICK(lengths);
      return true;
    case 3:
      t->view.dtype = PICK(BAD_DTYPES);
      return true;
    case 4:
      t->view.device = PICK(devices);
      return true;
    case 5:
      t->view.data = NULL, t->view.byte_offset = 0;
      return true;
    case 6:
      return t->view.dtype.bits > 8 && ++t->view.byte_offset;
    default:
      return t->shape[axis] > 1 && (t->strides[axis] = PICK(strides));
  }
}

/* A copy of a struct that begins with its size, in a block that is just as long as it says. */
static void* resized(const void* original, uint32_t size) {
  uint32_t full;
  memcpy(&full, original, sizeof full);
  char* copy = calloc(size < sizeof size ? sizeof size : size, 1);
  CHECK(copy);
  memcpy(copy, original, size < full ? size : full);
  memcpy(copy, &size, sizeof size);
  return copy;
}

/* ---- Rounds ---------------------------------------------------------------------------------- */

static int64_t statuses[PYOPS_ERROR_BACKEND + 1];

/* A message stays until the next failure, so a known one is put in its place after each. */
static pyops_status counted(pyops_status status) {
  static const char stale[] = "xpu: events must have room for -12345";
  CHECK((unsigned)status <= PYOPS_ERROR_BACKEND);
  ++statuses[status];
  if (status == PYOPS_OK) return status;
  CHECK(strstr(pyops_last_error(), ": ") && strcmp(pyops_last_error(), stale) != 0);
  pyops_xpu_read(0, NULL, NULL, -12345);
  CHECK(strcmp(pyops_last_error(), stale) == 0);
  return status;
}

static bool is_small(const pyops_layout* output) {
  double count = 1;
  for (int axis = 0; axis < output->ndim; ++axis) count *= fmax(1, (double)output->shape[axis]);
  return count <= LARGEST_RESULT;
}

static void* no_memory(void* allocator, size_t bytes) {
  CHECK(!allocator && bytes > 0);
  return NULL;
}

/* No allocation succeeds, so there is nothing to release. */
static void never_called(void* allocator, void* memory) {
  (void)allocator, (void)memory;
  CHECK(false);
}

static void spoil_context(pyops_context* context) {
  static const char* const isas[] = {NULL, "", "sse9", "AVX2 "};
  if (one_in(2)) context->backend = (int32_t)PICK(INTEGERS);
  if (one_in(2)) context->device = (int32_t)PICK(INTEGERS);
  if (one_in(2)) context->cpu_isa = PICK(isas);
  if (one_in(8)) context->allocate = no_memory;
  if (one_in(8)) context->release = never_called;
  pyops_backend_info info = {.size = sizeof info};
  void* short_info = resized(&info, between(0, sizeof info));
  counted(pyops_describe_backend(context, one_in(2) ? &info : one_in(2) ? short_info : NULL));
  free(short_info);
}

static void fuzz_operator(problem* p, pyops_context context) {
  pyops_layout output;
  for (int n = between(0, 3); n > 0; --n) change(p, MAX_INPUTS);
  call c = call_of(p, &context);
  if (counted(query_layout(&c, &output)) == PYOPS_OK && is_small(&output)) {
    make_results(p, &output, between(0, LAYOUTS - 1), NULL);
  }
  if (one_in(4)) change(p, SLOTS);
  if (one_in(8)) spoil_context(&context);

  tensor* shared = p->op->in_both_passes ? &p->tensors[p->op->in_both_passes] : NULL;
  const bool refused = shared && one_in(8) && malform(shared);
  if (!refused && one_in(4)) malform(some_tensor(p, SLOTS));

  void* settings = resized(&p->settings, between(0, p->settings.size + 16));
  void* short_context = resized(&context, between(0, sizeof context + 16));
  if (one_in(10)) c.settings = one_in(4) ? NULL : settings;
  if (one_in(10)) c.context = one_in(4) ? NULL : short_context;
  if (!refused && one_in(4)) c.tensors[between(0, SLOTS - 1)] = NULL;
  if (!refused && one_in(20)) c.tensors[between(0, SLOTS - 1)] = c.tensors[between(0, SLOTS - 1)];

  counted(query_layout(&c, one_in(20) ? NULL : &output));
  CHECK(counted(forward(&c)) != PYOPS_OK || !refused);
  CHECK(counted(backward(&c)) != PYOPS_OK || !refused);
  counted(pyops_copy(c.context, c.tensors[INPUT], c.tensors[GRAD]));
  free(settings);
  free(short_context);
}

/* ---- Passes that exist only by name ---------------------------------------------------------- */

static int64_t tangent_rounds, tangent_successes;

/* Gives some of a pass's options a value of their kind, which `values` holds. Returns how many. */
static int draw_options(const pyops_pass_info* info, pyops_option* options, int64_t* values) {
  int count = 0;
  for (int i = 0; i < info->parameter_count; ++i) {
    const pyops_parameter* parameter = &info->parameters[i];
    const bool is_word = parameter->kind == PYOPS_KIND_CHOICE;
    if (!one_in(is_word ? 2 : parameter->kind == PYOPS_KIND_FLAG ? 3 : 12)) continue;
    pyops_option* option = &options[count++];
    *option = (pyops_option){parameter->name, PYOPS_INT, PYOPS_SCALAR, &values[i]};
    values[i] =
        one_in(10) ? PICK(INTEGERS) : between(0, parameter->kind == PYOPS_KIND_FLAG ? 1 : 5);
    if (is_word) {
      option->type = PYOPS_WORD;
      option->data = parameter->choices[between(0, parameter->choice_count - 1)].word;
    } else if (parameter->kind == PYOPS_KIND_NUMBER) {
      option->type = PYOPS_FLOAT;
      memcpy(&values[i], &PICK(REALS), sizeof(double));
    }
  }
  return count;
}

/* Plans a pass, and runs it if its results are small. Returns whether it ran without an error. */
static bool run_by_name(const char* pass, const pyops_option* options, int count,
                        tensor* const* arguments, const pyops_context* context,
                        pyops_layout* layouts) {
  pyops_pass_info info = {.size = sizeof info};
  CHECK(pyops_describe_pass(pass, &info) == PYOPS_OK);
  const pyops_tensor *views[PYOPS_MAX_OPERANDS], *wanted[PYOPS_MAX_OPERANDS] = {NULL};
  void* data[PYOPS_MAX_OPERANDS];
  for (int i = 0; i < info.argument_count; ++i) {
    views[i] = &arguments[i]->view;
    data[i] = (void*)((uintptr_t)views[i]->data + views[i]->byte_offset);
  }
  pyops_plan* plan;
  if (counted(pyops_plan_create(pass, options, count, views, layouts, &plan)) != PYOPS_OK) {
    return false;
  }
  tensor results[PYOPS_MAX_OPERANDS] = {0};
  for (int i = 0; i < info.result_count; ++i) {
    if (!is_small(&layouts[i]) || (info.results[i].optional && one_in(4))) continue;
    make_tensor(&results[i], layouts[i].ndim, layouts[i].shape, layouts[i].dtype,
                between(0, LAYOUTS - 1));
    wanted[i] = &results[i].view;
  }
  const pyops_status status = counted(pyops_plan_run(plan, context, data, wanted, NULL, 0));
  for (int i = 0; i < info.result_count; ++i) free(results[i].block);
  pyops_plan_destroy(plan);
  return status == PYOPS_OK && is_small(&layouts[0]);
}

/* The direction takes the slot after the grid or the matrix, so it is spoilt as they are. */
static void fuzz_tangent(problem* p, const pyops_context* context) {
  tensor *input = &p->tensors[INPUT], *points = input + 1, *direction = input + 2;
  tensor* upstream = &p->tensors[GRAD_OUTPUT];
  make_tensor(direction, points->view.ndim, points->shape, points->view.dtype,
              between(0, LAYOUTS - 1));
  for (int64_t i = 0; i < direction->count; ++i) set_element(direction, i, between(-8, 8) / 4.0);
  for (int n = between(0, 2); n > 0; --n) change(p, MAX_INPUTS);

  pyops_pass_info info = {.size = sizeof info};
  CHECK(pyops_describe_pass(p->op->tangent, &info) == PYOPS_OK);
  pyops_option options[PYOPS_MAX_PARAMETERS];
  int64_t values[PYOPS_MAX_PARAMETERS];
  const int count = draw_options(&info, options, values);
  tensor* const arguments[] = {upstream, input, points, direction};
  pyops_layout layouts[PYOPS_MAX_OPERANDS];
  ++tangent_rounds;
  const bool ran = run_by_name(p->op->tangent, options, count, arguments + 1, context, layouts);
  if (ran) {
    make_tensor(upstream, layouts[0].ndim, layouts[0].shape, layouts[0].dtype,
                between(0, LAYOUTS - 1));
    scramble(upstream);
  }
  const bool refused = one_in(8) && malform(arguments[between(0, 3)]);
  const bool both =
      run_by_name(p->op->tangent_backward, options, count, arguments, context, layouts);
  CHECK(!both || !refused);
  tangent_successes += both;
}

/* ---- Memory and cards ------------------------------------------------------------------------ */

static void fuzz_memory(pyops_context context) {
  static const size_t sizes[] = {0, 1, 64, SIZE_MAX, SIZE_MAX - 63, (size_t)1 << 62};
  const size_t bytes = PICK(sizes);
  void* memory = NULL;
  if (one_in(2)) spoil_context(&context);
  if (counted(pyops_malloc(&context, bytes, one_in(4) ? NULL : &memory)) == PYOPS_OK) {
    CHECK(bytes <= 64);
  }
  counted(pyops_free(&context, memory));
  counted(pyops_synchronize(&context));
}

/* Opens a card with any options, has it work, and reads its record. */
static void fuzz_card(problem* p) {
  pyops_xpu_options options = {sizeof options, between(0, 1), between(0, 2), .record = true};
  if (one_in(4)) options.model = (int32_t)PICK(INTEGERS);
  if (one_in(4)) options.gemm = (int32_t)PICK(INTEGERS);
  if (one_in(2)) options.memory = PICK(INTEGERS);
  if (one_in(2)) options.fail_allocation = PICK(INTEGERS);
  void* short_options = resized(&options, between(0, sizeof options + 16));
  pyops_context context = {sizeof context, PYOPS_BACKEND_XPU, .device = -1};
  counted(
      pyops_xpu_open(one_in(10) ? short_options : &options, one_in(10) ? NULL : &context.device));
  free(short_options);

  const call c = call_of(p, &context);
  counted(one_in(2) ? forward(&c) : backward(&c));
  pyops_xpu_report report = {.size = one_in(10) ? 0 : sizeof report};
  pyops_xpu_event events[2];
  const int64_t capacity = between(-1, 2);
  const pyops_status status =
      counted(pyops_xpu_read(context.device, &report, one_in(10) ? NULL : events, capacity));
  CHECK(status != PYOPS_OK || report.live_bytes == 0);
  counted(pyops_xpu_close(context.device));
  CHECK(counted(pyops_xpu_close(context.device)) != PYOPS_OK);
}

int main(int argc, char** argv) {
  const int64_t rounds = argc > 1 ? atoll(argv[1]) : DEFAULT_ROUNDS;
  const int64_t first = argc > 2 ? atoll(argv[2]) : 0;
  pyops_context contexts[4];
  int count = cpu_contexts(contexts);
  contexts[count++] = (pyops_context){.size = sizeof *contexts, .backend = PYOPS_BACKEND_XPU};
  /* Were its module missing, every call would be refused, and pass. */
  CHECK(pyops_synchronize(&contexts[count - 1]) == PYOPS_OK);
  for (int64_t seed = first; seed < first + rounds; ++seed) {
    state = ~(uint64_t)seed;
    next_random(&state);
    recipe r = {.op = seed % operator_count, .seed = seed, .scale = 1};
    const pyops_context context = contexts[seed / operator_count % count];
    r.dtype = context.backend == PYOPS_BACKEND_XPU ? FLOAT32 : DTYPES[between(0, 3)];
    r.order = between(0, LAYOUTS - 1);
    problem p;
    make_problem(&p, r);
    if (context.backend == PYOPS_BACKEND_XPU && one_in(10)) fuzz_card(&p);
    fuzz_operator(&p, context);
    free_problem(&p);
    if (operators[r.op]->tangent) {
      make_problem(&p, r);
      fuzz_tangent(&p, &context);
      free_problem(&p);
    }
    if (one_in(20)) fuzz_memory(context);
  }
  for (int status = 0; status <= PYOPS_ERROR_BACKEND; ++status) {
    printf("status %d: %lld calls\n", status, (long long)statuses[status]);
  }
  printf("tangents: %lld of %lld ran\n", (long long)tangent_successes, (long long)tangent_rounds);
  /* A driver whose calls all fail, or all pass, tests little. */
  CHECK(rounds < DEFAULT_ROUNDS ||
        (statuses[PYOPS_OK] > rounds / 2 && statuses[PYOPS_ERROR_VALUE] > rounds / 2));
  CHECK(rounds < DEFAULT_ROUNDS || tangent_successes > tangent_rounds / 4);
  return EXIT_SUCCESS;
}
