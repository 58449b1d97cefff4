/* Tensors for the C tests, and random numbers. */
#include <math.h>
#include <string.h>

#include "problem.h"

const pyops_dtype FLOAT16 = {PYOPS_FLOAT, 16, 1}, BFLOAT16 = {PYOPS_BFLOAT, 16, 1},
                  FLOAT32 = {PYOPS_FLOAT, 32, 1}, FLOAT64 = {PYOPS_FLOAT, 64, 1},
                  INT64 = {PYOPS_INT, 64, 1};

/* A linear congruential generator with Knuth's constants. Its low bits are weak, and dropped. */
uint64_t next_random(uint64_t* state) {
  *state = *state * 6364136223846793005u + 1442695040888963407u;
  return (*state ^ *state >> 29) >> 24;
}

int64_t random_between(uint64_t* state, int64_t low, int64_t high) {
  return low + (int64_t)(next_random(state) % (uint64_t)(high - low + 1));
}

void make_tensor(tensor* t, int ndim, const int64_t* shape, pyops_dtype dtype, layout order) {
  memmove(t->shape, shape, ndim * sizeof *shape);
  t->count = 1;
  for (int i = ndim - 1; i >= 0; --i) {
    const bool rotated = order == CHANNELS_LAST && i > 0;
    const int axis = !rotated ? i : i == ndim - 1 ? 1 : i + 1;
    t->strides[axis] = order == REVERSED_WITH_GAPS ? -2 * t->count : t->count;
    t->count *= t->shape[axis];
  }
  const size_t width = dtype.bits / 8;
  const size_t last = t->count ? (t->count - 1) * width * (order == REVERSED_WITH_GAPS ? 2 : 1) : 0;
  free(t->block);
  t->block = malloc(last + width);
  CHECK(t->block);
  memset(t->block, 0xFF, last + width);
  t->view = (pyops_tensor){.data = t->block,
                           .device = {PYOPS_DEVICE_CPU, 0},
                           .ndim = ndim,
                           .dtype = dtype,
                           .shape = t->shape,
                           .strides = t->strides,
                           .byte_offset = order == REVERSED_WITH_GAPS ? last : 0};
}

static void* address_of(const tensor* t, int64_t index) {
  int64_t offset = 0;
  for (int axis = t->view.ndim - 1; axis >= 0; --axis) {
    offset += index % t->shape[axis] * t->strides[axis];
    index /= t->shape[axis];
  }
  return (char*)t->block + t->view.byte_offset + offset * (t->view.dtype.bits / 8);
}

static int fraction_bits(pyops_dtype half) { return half.code == PYOPS_BFLOAT ? 7 : 10; }
static int exponent_bias(pyops_dtype half) { return half.code == PYOPS_BFLOAT ? 127 : 15; }

double get_element(const tensor* t, int64_t index) {
  const void* address = address_of(t, index);
  const pyops_dtype dtype = t->view.dtype;
  if (dtype.code == PYOPS_INT) return (double)*(const int64_t*)address;
  if (dtype.bits == 64) return *(const double*)address;
  if (dtype.bits == 32) return *(const float*)address;
  const int bits = *(const uint16_t*)address, one = 1 << fraction_bits(dtype);
  const int exponent = (bits & 0x7FFF) / one, bias = exponent_bias(dtype);
  if (exponent > 2 * bias) return NAN;
  const double fraction = (double)(bits % one) / one;
  return (bits >> 15 ? -1 : 1) * ldexp(exponent ? 1 + fraction : 2 * fraction, exponent - bias);
}

/* A half type gets only values that it holds exactly, as 0 or normal numbers. */
void set_element(tensor* t, int64_t index, double value) {
  void* address = address_of(t, index);
  const pyops_dtype dtype = t->view.dtype;
  if (dtype.code == PYOPS_INT) {
    *(int64_t*)address = (int64_t)value;
  } else if (dtype.bits == 64) {
    *(double*)address = value;
  } else if (dtype.bits == 32) {
    *(float*)address = (float)value;
  } else {
    int exponent;
    const double fraction = 2 * frexp(fabs(value), &exponent) - 1;
    const double magnitude = value == 0 ? 0 : exponent - 1 + exponent_bias(dtype) + fraction;
    *(uint16_t*)address = (value < 0) << 15 | (int)ldexp(magnitude, fraction_bits(dtype));
  }
}
