/* Random valid calls of the C ABI, which the C tests run, compare, starve of memory or spoil. */
#ifndef PYOPS_TESTS_PROBLEM_H
#define PYOPS_TESTS_PROBLEM_H

#include <pyops.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CHECK(condition)                                                                \
  do {                                                                                  \
    if (!(condition)) {                                                                 \
      fprintf(stderr, "%s:%d: %s is false in %s\nlast error: %s\n", __FILE__, __LINE__, \
              #condition, current_problem, pyops_last_error());                         \
      exit(EXIT_FAILURE);                                                               \
    }                                                                                   \
  } while (0)

/* Names the problem that was made last, for failure messages. */
extern char current_problem[128];

enum { GRID_SAMPLE, DEFORM_CONV, UPSAMPLE, MAX_POOL, MAX_UNPOOL, CROSS, OPERATORS };

/* The tensors of a problem. Inputs and their gradients are in the order of the signature. */
enum {
  MAX_INPUTS = 5,
  INPUT = 0,
  OUTPUT = INPUT + MAX_INPUTS,
  POOL_INDICES,
  GRAD_OUTPUT,
  GRAD,
  SLOTS = GRAD + MAX_INPUTS
};

/* Each tensor owns a block of exactly its size, so that a sanitizer sees any step outside it. */
typedef struct tensor {
  pyops_tensor view;
  int64_t shape[PYOPS_MAX_RANK];
  int64_t strides[PYOPS_MAX_RANK];
  int64_t count;
  void* block; /* null if the tensor is absent */
} tensor;

typedef union options {
  uint32_t size;
  pyops_grid_sample_options grid_sample;
  pyops_deform_conv_options deform_conv;
  pyops_upsample_options upsample;
  pyops_max_pool_options max_pool;
  pyops_max_unpool_options max_unpool;
  pyops_cross_options cross;
} options;

typedef enum layout { CONTIGUOUS, CHANNELS_LAST, REVERSED_WITH_GAPS, LAYOUTS } layout;

/* The same operator, seed and scale give the same values in every dtype and layout. */
typedef struct recipe {
  int op;
  uint64_t seed;
  int scale; /* of the spatial sizes */
  pyops_dtype dtype;
  layout order;
} recipe;

typedef struct problem {
  int op;
  options settings;
  tensor tensors[SLOTS];
} problem;

/* The pointers that are passed for a problem. */
typedef struct call {
  int op;
  const pyops_context* context;
  const void* settings;
  const pyops_tensor* tensors[SLOTS];
} call;

extern const pyops_dtype FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT64;

uint64_t next_random(uint64_t* state);
int64_t random_between(uint64_t* state, int64_t low, int64_t high);

/* Replaces `t` by a tensor with every bit set: NaN, or -1. */
void make_tensor(tensor* t, int ndim, const int64_t* shape, pyops_dtype dtype, layout order);
/* Elements are counted in row-major order. */
double get_element(const tensor* t, int64_t index);
void set_element(tensor* t, int64_t index, double value);

void make_problem(problem* p, recipe r);
/* Replaces the output, the upstream gradient and the gradients by ones that fit the inputs. */
void make_results(problem* p, const pyops_layout* output, layout order, uint64_t* state);
void free_problem(problem* p);

call call_of(const problem* p, const pyops_context* context);
pyops_status query_layout(const call* c, pyops_layout* output);
pyops_status forward(const call* c);
pyops_status backward(const call* c);

/* Fills in a context for each instruction set that can run here, and returns their number. */
int cpu_contexts(pyops_context contexts[3]);

#ifdef __cplusplus
}
#endif
#endif
