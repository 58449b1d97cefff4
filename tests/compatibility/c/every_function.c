/* Calls every function of release 0.1, with that release's structs and constants. */
#include <math.h>
#include <pyops.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                       \
  do {                                                                                         \
    if (!(condition)) {                                                                        \
      fprintf(stderr, "line %d: %s is false: %s\n", __LINE__, #condition, pyops_last_error()); \
      exit(EXIT_FAILURE);                                                                      \
    }                                                                                          \
  } while (0)
#define RUN(call) CHECK((call) == PYOPS_OK)

/* A host tensor of shape (1, channels, 1, width), which lives as long as its block does. */
#define TENSOR(code, bits, data, channels, width)            \
  (&(pyops_tensor){data,                                     \
                   {PYOPS_DEVICE_CPU, 0},                    \
                   4,                                        \
                   {code, bits, 1},                          \
                   (const int64_t[]){1, channels, 1, width}, \
                   NULL,                                     \
                   0})
#define PLANES(channels, width, ...) \
  TENSOR(PYOPS_FLOAT, 32, ((float[(channels)*(width)]){__VA_ARGS__}), channels, width)
#define ROW(width, ...) PLANES(1, width, __VA_ARGS__)

static int equal(const pyops_tensor* actual, const pyops_tensor* expected) {
  const float *a = actual->data, *b = expected->data;
  for (int64_t i = 0; i < expected->shape[1] * expected->shape[3]; ++i) {
    if (!(fabsf(a[i] - b[i]) < 1e-5f)) return 0;
  }
  return 1;
}

static int describes(const pyops_layout* layout, const pyops_tensor* t) {
  return layout->ndim == 4 && !memcmp(layout->shape, t->shape, 4 * sizeof *t->shape) &&
         layout->strides[3] == 1 && layout->dtype.code == PYOPS_FLOAT && layout->dtype.bits == 32;
}

static void grid_sample(const pyops_context* context) {
  const pyops_grid_sample_options o = {.size = sizeof o,
                                       .padding_mode = PYOPS_PADDING_CONSTANT,
                                       .coords = PYOPS_COORDS_PIXEL,
                                       .fill_value = 10};
  const pyops_tensor *input = ROW(2, 1, 2), *grid = ROW(2, 1.25f, 0), *output = ROW(1, 0);
  const pyops_tensor *grad_input = ROW(2, 9, 9), *grad_grid = ROW(2, 9, 9);
  pyops_layout layout;
  RUN(pyops_grid_sample_layout(&o, input, grid, &layout));
  RUN(pyops_grid_sample(context, &o, input, grid, output));
  RUN(pyops_grid_sample_backward(context, &o, ROW(1, 1), input, grid, grad_input, grad_grid));
  CHECK(describes(&layout, output) && equal(output, ROW(1, 4)));
  CHECK(equal(grad_input, ROW(2, 0, 0.75f)) && equal(grad_grid, ROW(2, 8, 6)));
}

static void deform_conv(const pyops_context* context) {
  const pyops_deform_conv_options o = {sizeof o, 2, .stride = {1, 2}, .dilation = {1, 1}};
  const pyops_tensor *input = ROW(2, 1, 5), *offset = PLANES(2, 1, 0, 0.25f), *weight = ROW(1, 3);
  const pyops_tensor *mask = ROW(1, 2), *output = ROW(1, 0), *grad_input = ROW(2, 9, 9);
  const pyops_tensor *grad_offset = PLANES(2, 1, 9, 9), *grad_weight = ROW(1, 9);
  const pyops_tensor* grad_mask = ROW(1, 9);
  pyops_tensor bias = *ROW(1, 0.5f), grad_bias = *ROW(1, 9);
  bias.ndim = grad_bias.ndim = 1;
  pyops_layout layout;
  RUN(pyops_deform_conv_layout(&o, input, offset, weight, &bias, mask, &layout));
  RUN(pyops_deform_conv(context, &o, input, offset, weight, &bias, mask, output));
  RUN(pyops_deform_conv_backward(context, &o, ROW(1, 1), input, offset, weight, &bias, mask,
                                 grad_input, grad_offset, grad_weight, &grad_bias, grad_mask));
  CHECK(describes(&layout, output) && equal(output, ROW(1, 12.5f)));
  CHECK(equal(grad_input, ROW(2, 4.5f, 1.5f)) && equal(grad_offset, PLANES(2, 1, -12, 24)));
  CHECK(equal(grad_weight, ROW(1, 4)) && equal(&grad_bias, ROW(1, 1)));
  CHECK(equal(grad_mask, ROW(1, 6)));
}

static void upsample(const pyops_context* context) {
  const pyops_upsample_options choices[] = {
      {sizeof *choices, 2, PYOPS_RESIZE_SIZE, .output_size = {1, 4}},
      {sizeof *choices, 2, PYOPS_RESIZE_SCALE_FACTOR, .scale = {1, 2}},
      {sizeof *choices, 2, PYOPS_RESIZE_SCALES, .scale = {1, 2}}};
  for (const pyops_upsample_options* o = choices; o < choices + 3; ++o) {
    const pyops_tensor *input = ROW(2, 0, 4), *output = ROW(4, 0), *grad = ROW(2, 9, 9);
    pyops_layout layout;
    RUN(pyops_upsample_layout(o, input, &layout));
    RUN(pyops_upsample(context, o, input, output));
    RUN(pyops_upsample_backward(context, o, ROW(4, 1, 4, 0, 0), grad));
    CHECK(describes(&layout, output) && equal(output, ROW(4, 0, 1, 3, 4)));
    CHECK(equal(grad, ROW(2, 4, 1)));
  }
}

static void pool_and_unpool(const pyops_context* context) {
  const pyops_max_pool_options pool = {sizeof pool, 2, {1, 2}, {1, 2}, .dilation = {1, 1}};
  const pyops_max_unpool_options unpool = {sizeof unpool, 2, {1, 2}, .stride = {1, 2}};
  int64_t places[2];
  const pyops_tensor *input = ROW(4, 1, 2, 8, 4), *indices = TENSOR(PYOPS_INT, 64, places, 1, 2);
  const pyops_tensor *small = ROW(2, 0), *large = ROW(4, 9, 9, 9, 9);
  pyops_layout layout;
  RUN(pyops_max_pool_layout(&pool, input, &layout));
  RUN(pyops_max_pool(context, &pool, input, small, indices));
  CHECK(describes(&layout, small) && equal(small, ROW(2, 2, 8)));
  RUN(pyops_max_pool_backward(context, &pool, ROW(2, 5, 6), indices, large));
  CHECK(equal(large, ROW(4, 0, 5, 6, 0)));
  RUN(pyops_max_unpool_layout(&unpool, small, indices, &layout));
  RUN(pyops_max_unpool(context, &unpool, small, indices, large));
  CHECK(describes(&layout, large) && equal(large, ROW(4, 0, 2, 8, 0)));
  RUN(pyops_max_unpool_backward(context, &unpool, ROW(4, 3, 4, 5, 6), indices, small));
  CHECK(equal(small, ROW(2, 4, 5)));
  places[0] = 4;
  CHECK(pyops_max_unpool(context, &unpool, small, indices, large) == PYOPS_ERROR_INDEX);
}

static void cross(const pyops_context* context) {
  const pyops_cross_options o = {.size = sizeof o, .find_axis = 1};
  const pyops_tensor *x = ROW(3, 1, 2, 3), *y = ROW(3, 4, 5, 6), *output = ROW(3, 0);
  const pyops_tensor *grad_x = ROW(3, 9), *grad_y = ROW(3, 9);
  pyops_layout layout;
  RUN(pyops_cross_layout(&o, x, y, &layout));
  RUN(pyops_cross(context, &o, x, y, output));
  RUN(pyops_cross_backward(context, &o, ROW(3, 0, 0, 1), x, y, grad_x, grad_y));
  CHECK(describes(&layout, output) && equal(output, ROW(3, -3, 6, -3)));
  CHECK(equal(grad_x, ROW(3, 5, -4, 0)) && equal(grad_y, ROW(3, -2, 1, 0)));
}

static void operators(const pyops_context* context) {
  grid_sample(context);
  deform_conv(context);
  upsample(context);
  pool_and_unpool(context);
  cross(context);
}

static void an_emulated_card(void) {
  const pyops_xpu_options options = {sizeof options, PYOPS_XPU_KUNLUN2, .record = 1};
  pyops_context card = {.size = sizeof card, .backend = PYOPS_BACKEND_XPU};
  RUN(pyops_xpu_open(&options, &card.device));
  operators(&card);

  const pyops_tensor *sent = ROW(2, 3, 7), *received = ROW(2, 0);
  pyops_tensor there = *sent;
  there.device = (pyops_device){PYOPS_DEVICE_XPU, card.device};
  RUN(pyops_malloc(&card, 2 * sizeof(float), &there.data));
  RUN(pyops_copy(&card, sent, &there));
  RUN(pyops_copy(&card, &there, received));
  RUN(pyops_synchronize(&card));
  RUN(pyops_free(&card, there.data));
  CHECK(equal(received, sent));

  pyops_xpu_report report = {.size = sizeof report};
  pyops_xpu_event events[2];
  RUN(pyops_xpu_read(card.device, &report, events, 2));
  CHECK(report.peak_bytes > 0 && report.live_bytes == 0 && report.events > 2);
  CHECK(events[1].kind == PYOPS_XPU_HOST_COPY && *events[1].name && events[1].live_bytes > 0);
  RUN(pyops_xpu_close(card.device));
}

int main(void) {
  CHECK(pyops_abi_version() == PYOPS_ABI_VERSION && *pyops_version());
  pyops_backend_info info = {.size = sizeof info};
  RUN(pyops_describe_backend(NULL, &info));
  CHECK(info.available && info.threads > 0 && *info.instruction_set && *info.devices);
  operators(NULL);
  an_emulated_card();
  return EXIT_SUCCESS;
}
