/* Passes by name, their workspace, and structs of earlier sizes. */
#include <stddef.h>
#include <string.h>

#include "problem.h"

#define COUNT(array) ((int32_t)(sizeof(array) / sizeof *(array)))

static pyops_tensor doubles(double* data, int ndim, const int64_t* shape) {
  return (pyops_tensor){data, {PYOPS_DEVICE_CPU, 0}, ndim, {PYOPS_FLOAT, 64, 1}, shape, NULL, 0};
}

static pyops_option word(const char* name, const char* value) {
  return (pyops_option){name, PYOPS_WORD, PYOPS_SCALAR, value};
}

static bool fails_with(pyops_status status, const char* words) {
  return status == PYOPS_ERROR_VALUE && strstr(pyops_last_error(), words);
}

static const int64_t ROW[] = {1, 1, 1, 4}, POINT[] = {1, 1, 1, 2}, ONE[] = {1, 1, 1, 1};

static void test_description(void) {
  pyops_pass_info info = {.size = sizeof info};
  CHECK(pyops_describe_pass("deform_conv_backward", &info) == PYOPS_OK);
  CHECK(info.argument_count == 6 && info.result_count == 5 && info.parameter_count == 7);
  CHECK(!strcmp(info.arguments[0].name, "grad_output") && !info.arguments[0].optional);
  CHECK(!strcmp(info.arguments[5].name, "mask") && info.arguments[5].optional);
  CHECK(!strcmp(info.results[2].name, "weight") && info.results[2].optional);
  CHECK(!strcmp(info.parameters[1].name, "stride"));
  CHECK(info.parameters[1].kind == PYOPS_KIND_AXIS_INTEGERS);
  CHECK(fails_with(pyops_describe_pass("_backward", &info), "no pass '_backward'"));
}

static void test_a_plan_runs_on_other_data(void) {
  double rows[2][4] = {{1, 2, 4, 8}, {0, 10, 30, 0}}, point[] = {1.25, 0}, value;
  const pyops_tensor input = doubles(NULL, 4, ROW), grid = doubles(NULL, 4, POINT);
  const pyops_tensor output = doubles(&value, 4, ONE);
  const pyops_tensor *arguments[] = {&input, &grid}, *results[] = {&output};
  const pyops_option options[] = {word("coords", "pixel")};
  pyops_layout layout;
  pyops_plan* plan;
  CHECK(pyops_plan_create("grid_sample", options, 1, arguments, &layout, &plan) == PYOPS_OK);
  CHECK(layout.ndim == 4 && !memcmp(layout.shape, ONE, sizeof ONE) && layout.dtype.bits == 64);
  for (int i = 0; i < 2; ++i) {
    CHECK(pyops_plan_run(plan, NULL, (void*[]){rows[i], point}, results, NULL, 0) == PYOPS_OK);
    CHECK(value == (i == 0 ? 2.5 : 15));
  }
  CHECK(fails_with(pyops_plan_run(plan, NULL, (void*[]){NULL, point}, results, NULL, 0),
                   "input has null data"));
  CHECK(fails_with(pyops_plan_run(plan, NULL, (void*[]){rows[0], point}, arguments, NULL, 0),
                   "out must have shape"));
  CHECK(fails_with(pyops_plan_run(plan, NULL, NULL, results, NULL, 0), "data must not be null"));
  pyops_plan_destroy(plan);
}

static void test_bad_options(void) {
  const pyops_tensor input = doubles(NULL, 4, ROW), grid = doubles(NULL, 4, POINT);
  const pyops_tensor* arguments[] = {&input, &grid};
  static const int64_t numbers[PYOPS_MAX_RANK + 1] = {2};
  const struct {
    const char* pass;
    pyops_option option;
    const char* message;
  } cases[] = {
      {"grid_sample", word("mode", "area"), "'cubic', 'spline', got 'area'"},
      {"grid_sample", word("moed", "nearest"), "no option 'moed'"},
      {"grid_sample", word(NULL, "nearest"), "null name"},
      {"grid_sample", word("mode", NULL), "mode has null data"},
      {"grid_sample", word("fill_value", "1"), "fill_value must be given in numbers"},
      {"grid_sample", {"mode", PYOPS_INT, PYOPS_SCALAR, numbers}, "mode must be a word"},
      {"grid_sample", {"mode", PYOPS_BOOL, PYOPS_SCALAR, numbers}, "unknown type"},
      {"grid_sample", {"align_corners", PYOPS_INT, PYOPS_SCALAR, numbers}, "0 or 1, got 2"},
      {"grid_sample", {"align_corners", PYOPS_INT, 0, NULL}, "must be one value"},
      {"upsample", {"size", PYOPS_FLOAT, 2, numbers}, "size must be given in integers"},
      {"upsample", {"size", PYOPS_INT, -2, numbers}, "count of -2"},
      {"upsample", {"size", PYOPS_INT, 4, numbers}, "dims must be 2 or 3, got 4"},
      {"upsample", {"scales", PYOPS_INT, 3, numbers}, "one number or 2 of them"},
      {"upsample_backward", {"input_shape", PYOPS_INT, COUNT(numbers), numbers}, "at most 16"},
  };
  for (int i = 0; i < COUNT(cases); ++i) {
    snprintf(current_problem, sizeof current_problem, "%s", cases[i].message);
    pyops_plan* plan;
    CHECK(fails_with(pyops_plan_create(cases[i].pass, &cases[i].option, 1, arguments, NULL, &plan),
                     cases[i].message));
    CHECK(!plan);
  }
}

static int allocations, live_blocks;

static void* allocate(void* allocator, size_t bytes) {
  (void)allocator, ++allocations, ++live_blocks;
  return malloc(bytes);
}

static void release(void* allocator, void* memory) {
  (void)allocator, --live_blocks;
  free(memory);
}

/* Both operands are broadcast, so each gradient takes a buffer before it is summed. */
static void test_a_block_replaces_the_callbacks(void) {
  static const int64_t column[] = {2, 1, 3}, row[] = {1, 2, 3}, whole[] = {2, 2, 3}, axis = -1;
  double x[] = {1, 0, 0, 2, 0, 0}, y[] = {0, 1, 0, 0, 3, 0}, grads[2][6];
  double upstream[] = {0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1};
  const pyops_tensor tensors[] = {doubles(NULL, 3, whole), doubles(grads[0], 3, column),
                                  doubles(grads[1], 3, row)};
  const pyops_tensor* arguments[] = {&tensors[0], &tensors[1], &tensors[2]};
  const pyops_option option = {"axis", PYOPS_INT, PYOPS_SCALAR, &axis};
  const pyops_context context = {sizeof context, .allocate = allocate, .release = release};
  void* const data[] = {upstream, x, y};
  pyops_plan* plan;
  CHECK(pyops_plan_create("cross_backward", &option, 1, arguments, NULL, &plan) == PYOPS_OK);
  CHECK(pyops_plan_run(plan, &context, data, arguments + 1, NULL, 0) == PYOPS_OK);
  const int at_first = allocations;
  const size_t enough = pyops_plan_workspace(plan);
  CHECK(at_first >= 2 && enough > 0);

  for (size_t bytes = enough - 1; bytes <= enough; ++bytes) {
    void* block = malloc(bytes);
    memset(grads, 0, sizeof grads), allocations = 0;
    CHECK(pyops_plan_run(plan, &context, data, arguments + 1, block, bytes) == PYOPS_OK);
    CHECK(bytes == enough ? allocations == 0 : allocations > 0 && allocations < at_first);
    CHECK(live_blocks == 0 && grads[0][3] == 4 && grads[1][4] == 3);
    CHECK(fails_with(pyops_plan_run(plan, NULL, data, arguments + 1, block, bytes), "allocate"));
    free(block);
  }
  pyops_plan_destroy(plan);
}

/* What lies past a struct's stated size is neither read nor written. */
static void test_earlier_sizes(void) {
  double row[] = {1, 2, 4, 8}, point[] = {3.25, 0}, value;
  const pyops_tensor input = doubles(row, 4, ROW), grid = doubles(point, 4, POINT);
  const pyops_tensor output = doubles(&value, 4, ONE);
  pyops_context context = {offsetof(pyops_context, cpu_isa), .cpu_isa = "no such set"};
  pyops_grid_sample_options options = {offsetof(pyops_grid_sample_options, fill_value),
                                       .padding_mode = PYOPS_PADDING_CONSTANT,
                                       .coords = PYOPS_COORDS_PIXEL, .fill_value = 10};
  CHECK(pyops_grid_sample(&context, &options, &input, &grid, &output) == PYOPS_OK && value == 6);
  options.size = sizeof options;
  CHECK(pyops_grid_sample(&context, &options, &input, &grid, &output) == PYOPS_OK && value == 8.5);

  const uint32_t never[] = {0, sizeof options - 4, sizeof options + 8};
  for (int i = 0; i < COUNT(never); ++i) {
    options.size = never[i];
    CHECK(fails_with(pyops_grid_sample(NULL, &options, &input, &grid, &output), "options->size"));
  }

  pyops_backend_info info = {offsetof(pyops_backend_info, devices), .devices = "kept"};
  CHECK(pyops_describe_backend(&context, &info) == PYOPS_OK && info.available);
  CHECK(info.size == offsetof(pyops_backend_info, devices) && !strcmp(info.devices, "kept"));
}

int main(void) {
  test_description();
  test_a_plan_runs_on_other_data();
  test_a_block_replaces_the_callbacks();
  test_earlier_sizes();
  test_bad_options();
  return EXIT_SUCCESS;
}
