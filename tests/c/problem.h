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

/* The tensors of a problem. Inputs and their gradients are in the order of the signature. */
enum {
  MAX_INPUTS = 5,
  INPUT = 0,
  OUTPUT = INPUT + MAX_INPUTS,
  INDICES, /* a second result, which the backward pass reads */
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

/* The bytes of any operator's options. */
typedef union options {
  uint32_t size;
  double alignment;
  char bytes[256];
} options;

typedef enum layout { CONTIGUOUS, CHANNELS_LAST, REVERSED_WITH_GAPS, LAYOUTS } layout;

/* The same operator, seed and scale give the same values in every dtype and layout. */
typedef struct recipe {
  int op; /* an index into `operators` */
  uint64_t seed;
  int scale; /* of the spatial sizes */
  pyops_dtype dtype;
  layout order;
} recipe;

typedef struct op_record op_record;

typedef struct problem {
  const op_record* op;
  options settings;
  tensor tensors[SLOTS];
} problem;

/* The pointers that are passed for a problem. */
typedef struct call {
  const op_record* op;
  const pyops_context* context;
  const void* settings;
  const pyops_tensor* tensors[SLOTS];
} call;

/* What a problem is drawn from. */
typedef struct draft {
  problem* p;
  recipe r;
  uint64_t state;
  int dims;
  int64_t shape[5]; /* of the first input */
} draft;

/* A small tensor with its values. It is absent if it has no axes. */
typedef struct literal {
  int ndim;
  int64_t shape[5];
  double values[8];
} literal;

/* What the tests know of an operator. Each file of ops/ defines one. */
struct op_record {
  const char* name;
  /* Draws the options and every input but the first, whose shape it may change. */
  void (*draw)(draft* d);
  pyops_status (*layout)(const call* c, pyops_layout* output);
  pyops_status (*forward)(const call* c);
  pyops_status (*backward)(const call* c);
  /* The passes along a direction of the second input, which exist only by name. May be null. */
  const char *tangent, *tangent_backward;
  /* Slots with a special part. The first input has none, so 0 means that there is no such slot. */
  int integer_input;  /* has no gradient */
  int added_input;    /* is added to a result that is otherwise linear in the first input */
  int in_both_passes; /* is a tensor that neither pass can do without */
  bool has_indices;
  size_t pointer_at; /* the offset of a pointer among the options, if there is one */
  /* From this offset on, if it is not 0, the options describe memory, which no call can check. */
  int trusted_options;
  /* A forward call in float64. */
  const void* known_options;
  literal known_inputs[MAX_INPUTS];
  literal known_output;
  double known_errors[8]; /* what each value of the output may be off by; most are exact */
};

extern const op_record* const operators[];
extern const int operator_count;

extern const pyops_dtype FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT64;

uint64_t next_random(uint64_t* state);
int64_t random_between(uint64_t* state, int64_t low, int64_t high);

/* Replaces `t` by a tensor with every bit set: NaN, or -1. */
void make_tensor(tensor* t, int ndim, const int64_t* shape, pyops_dtype dtype, layout order);
/* Elements are counted in row-major order. */
double get_element(const tensor* t, int64_t index);
void set_element(tensor* t, int64_t index, double value);

int64_t pick(draft* d, int64_t low, int64_t high);
/* Adds an input whose elements are odd multiples of `unit`. */
void add_input(draft* d, int slot, int ndim, const int64_t* shape, double unit);
/* Copies a struct that begins with its size. */
void set_options(problem* p, const void* settings);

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
