/* The bridge to PyTorch: kernels that its dispatcher calls without Python.
 *
 * Only the Python package uses this header. A function that fails leaves its message for
 * pyops_torch_take_failure().
 */
#ifndef PYOPS_TORCH_H
#define PYOPS_TORCH_H

#include "pyops.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Finds PyTorch's entries in a loaded library and its dependencies. It must be called first. */
pyops_status pyops_torch_open(const char* library);

/* Returns the status of this thread's last failure, once. The message lasts until the next one. */
pyops_status pyops_torch_take_failure(const char** message);

/* ---- pyops' own passes ----------------------------------------------------------------------- */

enum {
  PYOPS_TORCH_UNWANTED = 0,
  PYOPS_TORCH_CONTIGUOUS = 1,
  PYOPS_TORCH_CHANNELS_LAST = 2,
  PYOPS_TORCH_AS_PLANNED = 3 /* with the strides that pyops_plan_create gives */
};

/* Everything about a call but its tensors. It is only read, so threads may share one. */
typedef struct pyops_torch_recipe {
  const char* name; /* of the pass */
  const pyops_option* options;
  int32_t option_count;
  int32_t forms[PYOPS_MAX_OPERANDS]; /* a PYOPS_TORCH_* value for each result */
  int32_t backend;
  int32_t device; /* for tensors on the host */
  const char* cpu_isa;
} pyops_torch_recipe;

/* Gives an operator the kernel that runs any pass, for good. The operator takes the address of a
 * recipe and a `Tensor?` for each argument, and returns a `Tensor` for each result. A call that
 * fails raises RuntimeError. */
pyops_status pyops_torch_serve_pass(const char* name, const char* dispatch_key);

/* ---- PyTorch's and torchvision's operators --------------------------------------------------- */

/* Puts pyops' kernel over the one of an operator such as "aten::grid_sampler_2d". A call that it
 * declines goes to the operator `stock`, which has the same schema. There the reason is this
 * thread's last failure, with the status PYOPS_OK for an option that pyops lacks. */
pyops_status pyops_torch_take_over(const char* name, const char* dispatch_key, const char* stock,
                                   void** registration);
void pyops_torch_give_back(void* registration);

/* The calls of an operator that pyops has served since this was last asked. */
int64_t pyops_torch_take_count(const char* name);

/* PyTorch's entries swallow exceptions, and some versions print them. So `stock` returns anything
 * in place of raising, after it has named the Python type and the message to be raised for it. */
void pyops_torch_raise_later(void* type, const char* message);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
