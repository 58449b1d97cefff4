/* Shifts a small image by half a pixel with the C API, and shows how a call fails.
 *
 *     meson setup build --prefix ~/.local && meson install -C build
 *     cc examples/c/shift.c $(pkg-config --cflags --libs pyops) -o shift && ./shift
 */
#include <pyops.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEIGHT = 2, WIDTH = 4 };

static pyops_tensor float_view(float* data, const int64_t shape[4]) {
  return (pyops_tensor){.data = data,
                        .device = {PYOPS_DEVICE_CPU, 0},
                        .ndim = 4,
                        .dtype = {PYOPS_FLOAT, 32, 1},
                        .shape = shape};
}

static void check(pyops_status status) {
  if (status == PYOPS_OK) return;
  fprintf(stderr, "%s\n", pyops_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  float pixels[HEIGHT * WIDTH] = {1, 2, 4, 8, 10, 20, 40, 80};
  float vectors[HEIGHT * WIDTH * 2] = {0};
  for (int i = 0; i < HEIGHT * WIDTH; ++i) vectors[2 * i] = 0.5f;

  const pyops_tensor image = float_view(pixels, (int64_t[]){1, 1, HEIGHT, WIDTH});
  const pyops_tensor flow = float_view(vectors, (int64_t[]){1, HEIGHT, WIDTH, 2});
  const pyops_grid_sample_options options = {.size = sizeof options,
                                             .padding_mode = PYOPS_PADDING_BORDER,
                                             .coords = PYOPS_COORDS_DISPLACEMENT};

  /* The caller owns the result, and asks what it must look like. */
  pyops_layout layout;
  check(pyops_grid_sample_layout(&options, &image, &flow, &layout));
  float shifted[HEIGHT * WIDTH];
  const pyops_tensor output = float_view(shifted, layout.shape);

  /* A null context computes where the tensors live. */
  check(pyops_grid_sample(NULL, &options, &image, &flow, &output));
  for (int i = 0; i < HEIGHT * WIDTH; ++i) printf("%g%c", shifted[i], (i + 1) % WIDTH ? ' ' : '\n');

  if (pyops_grid_sample(NULL, &options, &image, &image, &output) != PYOPS_OK) {
    printf("An image is no flow: %s\n", pyops_last_error());
  }
  return EXIT_SUCCESS;
}
