/* pyops: spatial sampling operators, forward and backward.
 *
 * Tensors are views: the caller owns every argument and every result. A `*_layout` query describes
 * a forward result; a gradient has its own argument's shape and dtype, and a null gradient is one
 * that is not wanted. Results are overwritten, and must overlap no other tensor of the call.
 *
 * Every function may be called from any thread. None throws, aborts or prints: each returns a
 * status, and a failure leaves a message for pyops_last_error(). Work on a CUDA device is queued on
 * the context's stream, and the call returns without waiting unless it says otherwise.
 *
 * Structs that begin with `size` may grow: zero them, then set `size` to their sizeof. A struct of
 * an earlier size is accepted, and the fields that it lacks count as zero.
 */
#ifndef PYOPS_H
#define PYOPS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Status ---------------------------------------------------------------------------------- */

enum { PYOPS_ABI_VERSION = 1, PYOPS_MAX_RANK = 16 };

typedef enum pyops_status {
  PYOPS_OK = 0,
  PYOPS_ERROR_VALUE = 1,       /* a bad shape, option, pointer or device */
  PYOPS_ERROR_TYPE = 2,        /* a bad dtype */
  PYOPS_ERROR_INDEX = 3,       /* a bad pooling index */
  PYOPS_ERROR_MEMORY = 4,      /* an allocation failed; nothing has leaked */
  PYOPS_ERROR_UNSUPPORTED = 5, /* valid, but past this backend's limits */
  PYOPS_ERROR_BACKEND = 6      /* the backend is missing, or its device failed */
} pyops_status;

/* The PYOPS_ABI_VERSION and the release that the library was built as. */
int32_t pyops_abi_version(void);
const char* pyops_version(void);

/* The message of this thread's last failure. It is valid until the thread's next failure. */
const char* pyops_last_error(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

/* Device types and dtype codes have DLPack's values. */
enum { PYOPS_DEVICE_CPU = 1, PYOPS_DEVICE_CUDA = 2, PYOPS_DEVICE_XPU = 12 };
enum {
  PYOPS_INT = 0,
  PYOPS_UINT = 1,
  PYOPS_FLOAT = 2,
  PYOPS_BFLOAT = 4,
  PYOPS_COMPLEX = 5,
  PYOPS_BOOL = 6
};

typedef struct pyops_device {
  int32_t type;
  int32_t id;
} pyops_device;

typedef struct pyops_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* always 1 */
} pyops_dtype;

/* Laid out as DLPack's DLTensor, so a pointer to one may be cast. Shapes are channels-first. */
typedef struct pyops_tensor {
  void* data; /* data + byte_offset is the first element, aligned as its type requires */
  pyops_device device;
  int32_t ndim; /* at most PYOPS_MAX_RANK */
  pyops_dtype dtype;
  const int64_t* shape;   /* at most 2^48 elements in all */
  const int64_t* strides; /* in elements, of any sign; null means C-contiguous */
  uint64_t byte_offset;
} pyops_tensor;

/* What a result must look like. Other strides work too, at the cost of a copy. */
typedef struct pyops_layout {
  int32_t ndim;
  pyops_dtype dtype;
  int64_t shape[PYOPS_MAX_RANK];
  int64_t strides[PYOPS_MAX_RANK];
} pyops_layout;

/* ---- Backends -------------------------------------------------------------------------------- */

enum {
  PYOPS_BACKEND_AUTO = 0,
  PYOPS_BACKEND_CPU = 1,
  PYOPS_BACKEND_CUDA = 2,
  PYOPS_BACKEND_XPU = 3
};

/* Where a call runs. A null context is the same as one that is zeroed but for its `size`. Tensors
 * must be on that device or on the host. Host tensors are copied there and back, and the call then
 * waits for them. */
typedef struct pyops_context {
  uint32_t size;
  int32_t backend; /* AUTO runs where the tensors live, and ignores `device` */
  int32_t device;
  void* stream; /* a cudaStream_t */
  /* "baseline", "avx2" or "avx512" caps the CPU's instruction set, and "" leaves it free. Null
   * means the variable PYOPS_CPU_ISA, as it stood at its first use. */
  const char* cpu_isa;
  /* An optional source of workspace on the call's device, used on the calling thread only.
   * `allocate` returns null when it fails. Everything is released before the call returns, so on
   * CUDA it must be reused only in the stream's order. */
  void* (*allocate)(void* allocator, size_t bytes);
  void (*release)(void* allocator, void* memory);
  void* allocator;
} pyops_context;

typedef struct pyops_backend_info {
  uint32_t size;
  int32_t available;
  int32_t threads; /* the most host threads that a call would use now */
  char instruction_set[32];
  char reason[512];   /* why the backend is not available */
  char devices[1024]; /* one line for each */
} pyops_backend_info;

/* Describes the context's backend. A backend that cannot run is no failure here. */
pyops_status pyops_describe_backend(const pyops_context* context, pyops_backend_info* info);

/* Memory on the context's device, for callers that have no other way to get it. Free it with the
 * same backend and device: here a null context means the host. */
pyops_status pyops_malloc(const pyops_context* context, size_t bytes, void** memory);
pyops_status pyops_free(const pyops_context* context, void* memory);

/* Gives the system the memory that pyops keeps for later calls, on the host and on every device. */
pyops_status pyops_release_memory(void);

/* Wait for the work queued on the context's stream, or on every stream of its device. */
pyops_status pyops_synchronize(const pyops_context* context);
pyops_status pyops_synchronize_device(const pyops_context* context);

/* Copies between two tensors of one shape and dtype, with any strides. Either may be on the host.
 */
pyops_status pyops_copy(const pyops_context* context, const pyops_tensor* source,
                        const pyops_tensor* destination);

/* ---- grid_sample ----------------------------------------------------------------------------- */

enum {
  PYOPS_MODE_LINEAR = 0,
  PYOPS_MODE_NEAREST = 1,
  PYOPS_MODE_CUBIC = 2,
  PYOPS_MODE_NEAREST_EXACT = 3, /* this and the next two are for pyops_resize alone */
  PYOPS_MODE_AREA = 4,
  PYOPS_MODE_LANCZOS = 5,
  PYOPS_MODE_SPLINE = 6
};
enum {
  PYOPS_PADDING_ZEROS = 0,
  PYOPS_PADDING_BORDER = 1,
  PYOPS_PADDING_REFLECTION = 2,
  PYOPS_PADDING_CONSTANT = 3,
  PYOPS_PADDING_WRAP = 4
};
enum { PYOPS_COORDS_NORMALIZED = 0, PYOPS_COORDS_PIXEL = 1, PYOPS_COORDS_DISPLACEMENT = 2 };
enum { PYOPS_TIES_EVEN = 0, PYOPS_TIES_UP = 1 };

typedef struct pyops_grid_sample_options {
  uint32_t size;
  int32_t mode;
  int32_t padding_mode;
  int32_t align_corners;
  int32_t coords;
  int32_t deterministic;
  double fill_value;
  int64_t fill_remainder; /* added to fill_value for 64-bit labels that a double cannot hold */
  /* If not null, these replace fill_value: one for each channel. They are on the host, and are read
   * only during the call. */
  const double* fill_values;
  int32_t fill_count;
  int32_t ties;
  int32_t order;       /* of PYOPS_MODE_SPLINE: 2 to 5, or 0 for 3 */
  int32_t prefiltered; /* input holds the spline's coefficients, and not its samples */
} pyops_grid_sample_options;

/* input (N,C,H,W) with grid (N,Ho,Wo,2), or (N,C,D,H,W) with (N,Do,Ho,Wo,3). Either N may be 1. */
pyops_status pyops_grid_sample_layout(const pyops_grid_sample_options* options,
                                      const pyops_tensor* input, const pyops_tensor* grid,
                                      pyops_layout* output);
pyops_status pyops_grid_sample(const pyops_context* context,
                               const pyops_grid_sample_options* options, const pyops_tensor* input,
                               const pyops_tensor* grid, const pyops_tensor* output);
pyops_status pyops_grid_sample_backward(const pyops_context* context,
                                        const pyops_grid_sample_options* options,
                                        const pyops_tensor* grad_output, const pyops_tensor* input,
                                        const pyops_tensor* grid, const pyops_tensor* grad_input,
                                        const pyops_tensor* grad_grid);

/* ---- warp ------------------------------------------------------------------------------------ */

/* The other fields are those of pyops_grid_sample_options. */
typedef struct pyops_warp_options {
  uint32_t size;
  int32_t mode;
  int32_t padding_mode;
  int32_t align_corners;
  int32_t coords; /* PYOPS_COORDS_NORMALIZED or PYOPS_COORDS_PIXEL */
  int32_t deterministic;
  double fill_value;
  int64_t fill_remainder;
  const double* fill_values;
  int32_t fill_count;
  int32_t ties;
  int64_t output_size[3]; /* all 0 for the input's; backward reads it from grad_output */
  int32_t order;
  int32_t prefiltered;
} pyops_warp_options;

/* input is (N,C,H,W) or (N,C,D,H,W), with d spatial axes. matrix takes a position in the output to
 * one in the input, x first. It is (d,d+1) or (d+1,d+1), or has an N in front. Either N may be 1.
 */
pyops_status pyops_warp_layout(const pyops_warp_options* options, const pyops_tensor* input,
                               const pyops_tensor* matrix, pyops_layout* output);
pyops_status pyops_warp(const pyops_context* context, const pyops_warp_options* options,
                        const pyops_tensor* input, const pyops_tensor* matrix,
                        const pyops_tensor* output);
pyops_status pyops_warp_backward(const pyops_context* context, const pyops_warp_options* options,
                                 const pyops_tensor* grad_output, const pyops_tensor* input,
                                 const pyops_tensor* matrix, const pyops_tensor* grad_input,
                                 const pyops_tensor* grad_matrix);

/* ---- splat ----------------------------------------------------------------------------------- */

/* The other fields are those of pyops_grid_sample_options, with the output as the image. */
typedef struct pyops_splat_options {
  uint32_t size;
  int32_t mode; /* PYOPS_MODE_LINEAR, PYOPS_MODE_NEAREST or PYOPS_MODE_CUBIC */
  int32_t padding_mode;
  int32_t align_corners;
  int32_t coords;
  int32_t deterministic;
  int64_t output_size[3]; /* all 0 for the input's; backward reads it from grad_output */
} pyops_splat_options;

/* The adjoint of pyops_grid_sample. input (N,C,H,W) with grid (N,H,W,2), or (N,C,D,H,W) with
 * (N,D,H,W,3). The grid's N may be 1. */
pyops_status pyops_splat_layout(const pyops_splat_options* options, const pyops_tensor* input,
                                const pyops_tensor* grid, pyops_layout* output);
pyops_status pyops_splat(const pyops_context* context, const pyops_splat_options* options,
                         const pyops_tensor* input, const pyops_tensor* grid,
                         const pyops_tensor* output);
pyops_status pyops_splat_backward(const pyops_context* context, const pyops_splat_options* options,
                                  const pyops_tensor* grad_output, const pyops_tensor* input,
                                  const pyops_tensor* grid, const pyops_tensor* grad_input,
                                  const pyops_tensor* grad_grid);

/* ---- deform_attention ------------------------------------------------------------------------ */

enum { PYOPS_ATTENTION_BILINEAR = 0, PYOPS_ATTENTION_DISCRETE = 1 };

/* `shapes` and `points` are on the host, and are read only during the call. */
typedef struct pyops_deform_attention_options {
  uint32_t size;
  int32_t mode;
  int32_t softmax;
  int32_t deterministic;
  int64_t levels;
  const int64_t* shapes; /* the height and the width of each level in turn */
  const int64_t* points; /* a count for each level, or null */
} pyops_deform_attention_options;

/* value (N,S,M,D), locations (N,Q,M,L,P,2) and weights (N,Q,M,L,P) give (N,Q,M*D). With `points`,
 * one axis of their sum takes the place of L and P. */
pyops_status pyops_deform_attention_layout(const pyops_deform_attention_options* options,
                                           const pyops_tensor* value, const pyops_tensor* locations,
                                           const pyops_tensor* weights, pyops_layout* output);
pyops_status pyops_deform_attention(const pyops_context* context,
                                    const pyops_deform_attention_options* options,
                                    const pyops_tensor* value, const pyops_tensor* locations,
                                    const pyops_tensor* weights, const pyops_tensor* output);
pyops_status pyops_deform_attention_backward(
    const pyops_context* context, const pyops_deform_attention_options* options,
    const pyops_tensor* grad_output, const pyops_tensor* value, const pyops_tensor* locations,
    const pyops_tensor* weights, const pyops_tensor* grad_value, const pyops_tensor* grad_locations,
    const pyops_tensor* grad_weights);

/* ---- deform_conv ----------------------------------------------------------------------------- */

/* Here and below, an array of three holds `dims` values in the order of the shape. */
typedef struct pyops_deform_conv_options {
  uint32_t size;
  int32_t dims; /* 2 or 3 spatial axes */
  int64_t stride[3];
  int64_t padding[3];
  int64_t dilation[3];
  int64_t im2col_step; /* images handled at a time; 0 lets the backend choose */
  int32_t allow_tf32;
  int32_t deterministic;
} pyops_deform_conv_options;

/* input (N,C,H,W), offset (N,2*G*kh*kw,Ho,Wo), weight (F,C/groups,kh,kw), and optionally bias (F)
 * and mask (N,G*kh*kw,Ho,Wo). */
pyops_status pyops_deform_conv_layout(const pyops_deform_conv_options* options,
                                      const pyops_tensor* input, const pyops_tensor* offset,
                                      const pyops_tensor* weight, const pyops_tensor* bias,
                                      const pyops_tensor* mask, pyops_layout* output);
pyops_status pyops_deform_conv(const pyops_context* context,
                               const pyops_deform_conv_options* options, const pyops_tensor* input,
                               const pyops_tensor* offset, const pyops_tensor* weight,
                               const pyops_tensor* bias, const pyops_tensor* mask,
                               const pyops_tensor* output);
pyops_status pyops_deform_conv_backward(
    const pyops_context* context, const pyops_deform_conv_options* options,
    const pyops_tensor* grad_output, const pyops_tensor* input, const pyops_tensor* offset,
    const pyops_tensor* weight, const pyops_tensor* bias, const pyops_tensor* mask,
    const pyops_tensor* grad_input, const pyops_tensor* grad_offset,
    const pyops_tensor* grad_weight, const pyops_tensor* grad_bias, const pyops_tensor* grad_mask);

/* ---- resize and upsample --------------------------------------------------------------------- */

enum {
  PYOPS_RESIZE_SIZE = 0,         /* to output_size */
  PYOPS_RESIZE_SCALE_FACTOR = 1, /* to floor(n * scale), in float64 */
  PYOPS_RESIZE_SCALES = 2        /* to trunc(n * scale), in float32 */
};

typedef struct pyops_resize_options {
  uint32_t size;
  int32_t dims; /* 1, 2 or 3 spatial axes */
  int32_t resize;
  int32_t mode;
  int32_t align_corners;
  int32_t antialias;
  int64_t output_size[3]; /* backward reads it from grad_output */
  double scale[3];
  int32_t order;       /* of PYOPS_MODE_SPLINE: 2 to 5, or 0 for 3 */
  int32_t prefiltered; /* whether input holds the spline's coefficients already */
} pyops_resize_options;

/* input is (N,C,W), (N,C,H,W) or (N,C,D,H,W). */
pyops_status pyops_resize_layout(const pyops_resize_options* options, const pyops_tensor* input,
                                 pyops_layout* output);
pyops_status pyops_resize(const pyops_context* context, const pyops_resize_options* options,
                          const pyops_tensor* input, const pyops_tensor* output);
pyops_status pyops_resize_backward(const pyops_context* context,
                                   const pyops_resize_options* options,
                                   const pyops_tensor* grad_output, const pyops_tensor* grad_input);

typedef struct pyops_upsample_options {
  uint32_t size;
  int32_t dims;
  int32_t resize;
  int32_t align_corners;
  int64_t output_size[3]; /* backward reads it from grad_output */
  double scale[3];
} pyops_upsample_options;

/* Bilinear for (N,C,H,W), trilinear for (N,C,D,H,W). */
pyops_status pyops_upsample_layout(const pyops_upsample_options* options, const pyops_tensor* input,
                                   pyops_layout* output);
pyops_status pyops_upsample(const pyops_context* context, const pyops_upsample_options* options,
                            const pyops_tensor* input, const pyops_tensor* output);
pyops_status pyops_upsample_backward(const pyops_context* context,
                                     const pyops_upsample_options* options,
                                     const pyops_tensor* grad_output,
                                     const pyops_tensor* grad_input);

/* ---- spline_filter --------------------------------------------------------------------------- */

typedef struct pyops_spline_filter_options {
  uint32_t size;
  int32_t order;        /* 2 to 5, or 0 for 3 */
  int32_t padding_mode; /* PYOPS_PADDING_REFLECTION or PYOPS_PADDING_WRAP */
  int32_t align_corners;
  uint32_t axes; /* bit i filters axis i; 0 means every axis after (N,C) */
} pyops_spline_filter_options;

/* The coefficients of the B-spline through input's values. Those of integers are float32. */
pyops_status pyops_spline_filter_layout(const pyops_spline_filter_options* options,
                                        const pyops_tensor* input, pyops_layout* output);
pyops_status pyops_spline_filter(const pyops_context* context,
                                 const pyops_spline_filter_options* options,
                                 const pyops_tensor* input, const pyops_tensor* output);
pyops_status pyops_spline_filter_backward(const pyops_context* context,
                                          const pyops_spline_filter_options* options,
                                          const pyops_tensor* grad_output,
                                          const pyops_tensor* grad_input);

/* ---- max_pool and max_unpool ----------------------------------------------------------------- */

/* Indices are flat within one plane of the large tensor. The batch axis may be missing. A call that
 * checks indices waits for the device; with skip_bad_indices it ignores them and does not wait. */
typedef struct pyops_max_pool_options {
  uint32_t size;
  int32_t dims;
  int64_t kernel_size[3];
  int64_t stride[3];
  int64_t padding[3];
  int64_t dilation[3];
  int32_t ceil_mode;
  int32_t skip_bad_indices;
} pyops_max_pool_options;

/* `indices` is optional: int64, with the shape of `output`. */
pyops_status pyops_max_pool_layout(const pyops_max_pool_options* options, const pyops_tensor* input,
                                   pyops_layout* output);
pyops_status pyops_max_pool(const pyops_context* context, const pyops_max_pool_options* options,
                            const pyops_tensor* input, const pyops_tensor* output,
                            const pyops_tensor* indices);
pyops_status pyops_max_pool_backward(const pyops_context* context,
                                     const pyops_max_pool_options* options,
                                     const pyops_tensor* grad_output, const pyops_tensor* indices,
                                     const pyops_tensor* grad_input);

typedef struct pyops_max_unpool_options {
  uint32_t size;
  int32_t dims;
  int64_t kernel_size[3]; /* backward reads only dims and skip_bad_indices */
  int64_t stride[3];
  int64_t padding[3];
  int64_t output_size[5];     /* the spatial size or the whole shape */
  int32_t output_size_length; /* 0 for the size that the window implies */
  int32_t skip_bad_indices;
  int32_t deterministic;
} pyops_max_unpool_options;

pyops_status pyops_max_unpool_layout(const pyops_max_unpool_options* options,
                                     const pyops_tensor* input, const pyops_tensor* indices,
                                     pyops_layout* output);
pyops_status pyops_max_unpool(const pyops_context* context, const pyops_max_unpool_options* options,
                              const pyops_tensor* input, const pyops_tensor* indices,
                              const pyops_tensor* output);
pyops_status pyops_max_unpool_backward(const pyops_context* context,
                                       const pyops_max_unpool_options* options,
                                       const pyops_tensor* grad_output, const pyops_tensor* indices,
                                       const pyops_tensor* grad_input);

/* ---- cross ----------------------------------------------------------------------------------- */

typedef struct pyops_cross_options {
  uint32_t size;
  int32_t find_axis; /* ignore `axis`, and take the first of length 3 */
  int64_t axis;      /* of each operand and of the result; negative counts from the end */
} pyops_cross_options;

/* The operands broadcast, and their dtypes are promoted as in NumPy. */
pyops_status pyops_cross_layout(const pyops_cross_options* options, const pyops_tensor* x,
                                const pyops_tensor* y, pyops_layout* output);
pyops_status pyops_cross(const pyops_context* context, const pyops_cross_options* options,
                         const pyops_tensor* x, const pyops_tensor* y, const pyops_tensor* output);
pyops_status pyops_cross_backward(const pyops_context* context, const pyops_cross_options* options,
                                  const pyops_tensor* grad_output, const pyops_tensor* x,
                                  const pyops_tensor* y, const pyops_tensor* grad_x,
                                  const pyops_tensor* grad_y);

/* ---- Any operator, by name ------------------------------------------------------------------- */

/* For bindings, and for programs that repeat a call. A pass is named as its function above, such as
 * "grid_sample" or "grid_sample_backward". Its tensors and options are named as in the manual. */

enum { PYOPS_MAX_OPERANDS = 8, PYOPS_MAX_PARAMETERS = 16 };

typedef struct pyops_operand {
  const char* name; /* a gradient has its argument's */
  int32_t optional; /* it may be null */
} pyops_operand;

enum {
  PYOPS_KIND_FLAG = 0,          /* 0 or 1 */
  PYOPS_KIND_INTEGER = 1,       /* one integer */
  PYOPS_KIND_NUMBER = 2,        /* one real number; an integer keeps all its digits */
  PYOPS_KIND_CHOICE = 3,        /* one of some words */
  PYOPS_KIND_INTEGERS = 4,      /* a list of integers */
  PYOPS_KIND_AXIS_INTEGERS = 5, /* one integer for all spatial axes, or a list with one for each */
  PYOPS_KIND_AXIS_REALS = 6,    /* the same for real numbers */
  PYOPS_KIND_NUMBERS = 7        /* a list of real numbers; integers keep all their digits */
};

typedef struct pyops_choice {
  const char* word;
  int32_t value;
} pyops_choice;

typedef struct pyops_parameter {
  const char* name;
  int32_t kind;
  int32_t nullable; /* leaving it out means Python's None; other options then take their default */
  int32_t choice_count;
  const pyops_choice* choices;
} pyops_parameter;

/* Everything that this points to lasts as long as the process. */
typedef struct pyops_pass_info {
  uint32_t size;
  int32_t argument_count, result_count, parameter_count;
  pyops_operand arguments[PYOPS_MAX_OPERANDS];
  pyops_operand results[PYOPS_MAX_OPERANDS];
  pyops_parameter parameters[PYOPS_MAX_PARAMETERS];
} pyops_pass_info;

pyops_status pyops_describe_pass(const char* pass, pyops_pass_info* info);

enum { PYOPS_WORD = 100, PYOPS_SCALAR = -1 };

/* The value of an option. It is read only while the plan is made. */
typedef struct pyops_option {
  const char* name;
  int32_t type;     /* PYOPS_INT, PYOPS_UINT or PYOPS_FLOAT, all of 64 bits, or PYOPS_WORD */
  int32_t count;    /* the length of a list, or PYOPS_SCALAR */
  const void* data; /* the numbers, or a string that ends in a null */
} pyops_option;

/* A pass whose options and arguments have been checked. One thread may use it at a time. */
typedef struct pyops_plan pyops_plan;

/* `arguments` and `layouts` have the order and the counts of pyops_pass_info. The arguments' data
 * is not looked at. `layouts`, which may be null, receives what each result must look like. That of
 * a missing argument's gradient gets an `ndim` of -1. */
pyops_status pyops_plan_create(const char* pass, const pyops_option* options, int32_t option_count,
                               const pyops_tensor* const* arguments, pyops_layout* layouts,
                               pyops_plan** plan);

/* Runs on arguments with the planned devices, dtypes, shapes and strides: `data` has the address of
 * each one's first element. A null result is one that is not wanted.
 *
 * A context that has `allocate` may come with a block of workspace from the same source, which is
 * free again on return, in the stream's order. `allocate` is called only for what does not fit. */
pyops_status pyops_plan_run(pyops_plan* plan, const pyops_context* context, void* const* data,
                            const pyops_tensor* const* results, void* workspace,
                            size_t workspace_bytes);

/* The size of a block that would have served each run so far with no call of `allocate`. */
size_t pyops_plan_workspace(const pyops_plan* plan);

/* Null is ignored. */
void pyops_plan_destroy(pyops_plan* plan);

/* ---- The emulated XPU ------------------------------------------------------------------------ */

enum { PYOPS_XPU_KUNLUN1 = 0, PYOPS_XPU_KUNLUN2 = 1 };
enum { PYOPS_XPU_INT31 = 0, PYOPS_XPU_INT16 = 1, PYOPS_XPU_INT8 = 2 };
enum { PYOPS_XPU_LAUNCH = 0, PYOPS_XPU_HOST_COPY = 1 };

typedef struct pyops_xpu_options {
  uint32_t size;
  int32_t model;
  int32_t gemm;            /* the integers that the matrix engine multiplies */
  int32_t record;          /* keep a list of events */
  int64_t memory;          /* bytes of main memory, or 0 for the model's */
  int64_t fail_allocation; /* the number, from 1, of an allocation to refuse, or 0 */
} pyops_xpu_options;

typedef struct pyops_xpu_event {
  const char* name; /* valid for the life of the process */
  int32_t kind;
  int64_t dma_bytes;
  int64_t matrix_ops;
  int64_t live_bytes;
  double estimated_seconds;
} pyops_xpu_event;

typedef struct pyops_xpu_report {
  uint32_t size;
  int64_t peak_bytes;
  int64_t live_bytes;
  int64_t events; /* how many there are in all */
} pyops_xpu_report;

/* Makes a card, and gives its number for pyops_context.device. Card 0 is always there, with zeroed
 * options. A closed card goes away once all its memory has been freed. */
pyops_status pyops_xpu_open(const pyops_xpu_options* options, int32_t* device);
pyops_status pyops_xpu_close(int32_t device);

/* Fills in the report, and at most `capacity` of the events, oldest first. */
pyops_status pyops_xpu_read(int32_t device, pyops_xpu_report* report, pyops_xpu_event* events,
                            int64_t capacity);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
