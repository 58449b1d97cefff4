/* Pins the layout of every public struct and the value of every constant. Programs that were built
 * against this ABI version rely on them, so a field may only be added at a struct's end. */
#include <string.h>

#include "problem.h"

#define PIN(condition) _Static_assert(condition, "the ABI has changed")
#define FIELD(type, field, offset, bytes) \
  PIN(offsetof(pyops_##type, field) == offset && sizeof((pyops_##type*)0)->field == bytes)

PIN(PYOPS_ABI_VERSION == 1);
PIN(PYOPS_MAX_RANK == 16 && PYOPS_MAX_OPERANDS == 8 && PYOPS_MAX_PARAMETERS == 16);
PIN(PYOPS_OK == 0 && PYOPS_ERROR_VALUE == 1 && PYOPS_ERROR_TYPE == 2 && PYOPS_ERROR_INDEX == 3 &&
    PYOPS_ERROR_MEMORY == 4 && PYOPS_ERROR_UNSUPPORTED == 5 && PYOPS_ERROR_BACKEND == 6);
PIN(PYOPS_DEVICE_CPU == 1 && PYOPS_DEVICE_CUDA == 2 && PYOPS_DEVICE_XPU == 12);
PIN(PYOPS_INT == 0 && PYOPS_UINT == 1 && PYOPS_FLOAT == 2 && PYOPS_BFLOAT == 4 &&
    PYOPS_COMPLEX == 5 && PYOPS_BOOL == 6);
PIN(PYOPS_BACKEND_AUTO == 0 && PYOPS_BACKEND_CPU == 1 && PYOPS_BACKEND_CUDA == 2 &&
    PYOPS_BACKEND_XPU == 3);
PIN(PYOPS_MODE_LINEAR == 0 && PYOPS_MODE_NEAREST == 1 && PYOPS_MODE_CUBIC == 2);
PIN(PYOPS_MODE_NEAREST_EXACT == 3 && PYOPS_MODE_AREA == 4 && PYOPS_MODE_LANCZOS == 5 &&
    PYOPS_MODE_SPLINE == 6);
PIN(PYOPS_PADDING_ZEROS == 0 && PYOPS_PADDING_BORDER == 1 && PYOPS_PADDING_REFLECTION == 2 &&
    PYOPS_PADDING_CONSTANT == 3 && PYOPS_PADDING_WRAP == 4);
PIN(PYOPS_COORDS_NORMALIZED == 0 && PYOPS_COORDS_PIXEL == 1 && PYOPS_COORDS_DISPLACEMENT == 2);
PIN(PYOPS_TIES_EVEN == 0 && PYOPS_TIES_UP == 1);
PIN(PYOPS_ATTENTION_BILINEAR == 0 && PYOPS_ATTENTION_DISCRETE == 1);
PIN(PYOPS_RESIZE_SIZE == 0 && PYOPS_RESIZE_SCALE_FACTOR == 1 && PYOPS_RESIZE_SCALES == 2);
PIN(PYOPS_KIND_FLAG == 0 && PYOPS_KIND_INTEGER == 1 && PYOPS_KIND_NUMBER == 2 &&
    PYOPS_KIND_CHOICE == 3 && PYOPS_KIND_INTEGERS == 4 && PYOPS_KIND_AXIS_INTEGERS == 5 &&
    PYOPS_KIND_AXIS_REALS == 6 && PYOPS_KIND_NUMBERS == 7);
PIN(PYOPS_WORD == 100 && PYOPS_SCALAR == -1);
PIN(PYOPS_XPU_KUNLUN1 == 0 && PYOPS_XPU_KUNLUN2 == 1);
PIN(PYOPS_XPU_INT31 == 0 && PYOPS_XPU_INT16 == 1 && PYOPS_XPU_INT8 == 2);
PIN(PYOPS_XPU_LAUNCH == 0 && PYOPS_XPU_HOST_COPY == 1);

PIN(sizeof(pyops_device) == 8);
FIELD(device, type, 0, 4);
FIELD(device, id, 4, 4);

PIN(sizeof(pyops_dtype) == 4);
FIELD(dtype, code, 0, 1);
FIELD(dtype, bits, 1, 1);
FIELD(dtype, lanes, 2, 2);

PIN(sizeof(pyops_tensor) == 48);
FIELD(tensor, data, 0, 8);
FIELD(tensor, device, 8, 8);
FIELD(tensor, ndim, 16, 4);
FIELD(tensor, dtype, 20, 4);
FIELD(tensor, shape, 24, 8);
FIELD(tensor, strides, 32, 8);
FIELD(tensor, byte_offset, 40, 8);

PIN(sizeof(pyops_layout) == 264);
FIELD(layout, ndim, 0, 4);
FIELD(layout, dtype, 4, 4);
FIELD(layout, shape, 8, 128);
FIELD(layout, strides, 136, 128);

PIN(sizeof(pyops_context) == 56);
FIELD(context, size, 0, 4);
FIELD(context, backend, 4, 4);
FIELD(context, device, 8, 4);
FIELD(context, stream, 16, 8);
FIELD(context, cpu_isa, 24, 8);
FIELD(context, allocate, 32, 8);
FIELD(context, release, 40, 8);
FIELD(context, allocator, 48, 8);

PIN(sizeof(pyops_backend_info) == 1580);
FIELD(backend_info, size, 0, 4);
FIELD(backend_info, available, 4, 4);
FIELD(backend_info, threads, 8, 4);
FIELD(backend_info, instruction_set, 12, 32);
FIELD(backend_info, reason, 44, 512);
FIELD(backend_info, devices, 556, 1024);

PIN(sizeof(pyops_grid_sample_options) == 64);
FIELD(grid_sample_options, size, 0, 4);
FIELD(grid_sample_options, mode, 4, 4);
FIELD(grid_sample_options, padding_mode, 8, 4);
FIELD(grid_sample_options, align_corners, 12, 4);
FIELD(grid_sample_options, coords, 16, 4);
FIELD(grid_sample_options, deterministic, 20, 4);
FIELD(grid_sample_options, fill_value, 24, 8);
FIELD(grid_sample_options, fill_remainder, 32, 8);
FIELD(grid_sample_options, fill_values, 40, 8);
FIELD(grid_sample_options, fill_count, 48, 4);
FIELD(grid_sample_options, ties, 52, 4);
FIELD(grid_sample_options, order, 56, 4);
FIELD(grid_sample_options, prefiltered, 60, 4);

PIN(sizeof(pyops_warp_options) == 88);
FIELD(warp_options, size, 0, 4);
FIELD(warp_options, mode, 4, 4);
FIELD(warp_options, padding_mode, 8, 4);
FIELD(warp_options, align_corners, 12, 4);
FIELD(warp_options, coords, 16, 4);
FIELD(warp_options, deterministic, 20, 4);
FIELD(warp_options, fill_value, 24, 8);
FIELD(warp_options, fill_remainder, 32, 8);
FIELD(warp_options, fill_values, 40, 8);
FIELD(warp_options, fill_count, 48, 4);
FIELD(warp_options, ties, 52, 4);
FIELD(warp_options, output_size, 56, 24);
FIELD(warp_options, order, 80, 4);
FIELD(warp_options, prefiltered, 84, 4);

PIN(sizeof(pyops_splat_options) == 48);
FIELD(splat_options, size, 0, 4);
FIELD(splat_options, mode, 4, 4);
FIELD(splat_options, padding_mode, 8, 4);
FIELD(splat_options, align_corners, 12, 4);
FIELD(splat_options, coords, 16, 4);
FIELD(splat_options, deterministic, 20, 4);
FIELD(splat_options, output_size, 24, 24);

PIN(sizeof(pyops_deform_attention_options) == 40);
FIELD(deform_attention_options, size, 0, 4);
FIELD(deform_attention_options, mode, 4, 4);
FIELD(deform_attention_options, softmax, 8, 4);
FIELD(deform_attention_options, deterministic, 12, 4);
FIELD(deform_attention_options, levels, 16, 8);
FIELD(deform_attention_options, shapes, 24, 8);
FIELD(deform_attention_options, points, 32, 8);

PIN(sizeof(pyops_deform_conv_options) == 96);
FIELD(deform_conv_options, size, 0, 4);
FIELD(deform_conv_options, dims, 4, 4);
FIELD(deform_conv_options, stride, 8, 24);
FIELD(deform_conv_options, padding, 32, 24);
FIELD(deform_conv_options, dilation, 56, 24);
FIELD(deform_conv_options, im2col_step, 80, 8);
FIELD(deform_conv_options, allow_tf32, 88, 4);
FIELD(deform_conv_options, deterministic, 92, 4);

PIN(sizeof(pyops_resize_options) == 80);
FIELD(resize_options, size, 0, 4);
FIELD(resize_options, dims, 4, 4);
FIELD(resize_options, resize, 8, 4);
FIELD(resize_options, mode, 12, 4);
FIELD(resize_options, align_corners, 16, 4);
FIELD(resize_options, antialias, 20, 4);
FIELD(resize_options, output_size, 24, 24);
FIELD(resize_options, scale, 48, 24);
FIELD(resize_options, order, 72, 4);
FIELD(resize_options, prefiltered, 76, 4);

PIN(sizeof(pyops_spline_filter_options) == 20);
FIELD(spline_filter_options, size, 0, 4);
FIELD(spline_filter_options, order, 4, 4);
FIELD(spline_filter_options, padding_mode, 8, 4);
FIELD(spline_filter_options, align_corners, 12, 4);
FIELD(spline_filter_options, axes, 16, 4);

PIN(sizeof(pyops_upsample_options) == 64);
FIELD(upsample_options, size, 0, 4);
FIELD(upsample_options, dims, 4, 4);
FIELD(upsample_options, resize, 8, 4);
FIELD(upsample_options, align_corners, 12, 4);
FIELD(upsample_options, output_size, 16, 24);
FIELD(upsample_options, scale, 40, 24);

PIN(sizeof(pyops_max_pool_options) == 112);
FIELD(max_pool_options, size, 0, 4);
FIELD(max_pool_options, dims, 4, 4);
FIELD(max_pool_options, kernel_size, 8, 24);
FIELD(max_pool_options, stride, 32, 24);
FIELD(max_pool_options, padding, 56, 24);
FIELD(max_pool_options, dilation, 80, 24);
FIELD(max_pool_options, ceil_mode, 104, 4);
FIELD(max_pool_options, skip_bad_indices, 108, 4);

PIN(sizeof(pyops_max_unpool_options) == 136);
FIELD(max_unpool_options, size, 0, 4);
FIELD(max_unpool_options, dims, 4, 4);
FIELD(max_unpool_options, kernel_size, 8, 24);
FIELD(max_unpool_options, stride, 32, 24);
FIELD(max_unpool_options, padding, 56, 24);
FIELD(max_unpool_options, output_size, 80, 40);
FIELD(max_unpool_options, output_size_length, 120, 4);
FIELD(max_unpool_options, skip_bad_indices, 124, 4);
FIELD(max_unpool_options, deterministic, 128, 4);

PIN(sizeof(pyops_xpu_options) == 32);
FIELD(xpu_options, size, 0, 4);
FIELD(xpu_options, model, 4, 4);
FIELD(xpu_options, gemm, 8, 4);
FIELD(xpu_options, record, 12, 4);
FIELD(xpu_options, memory, 16, 8);
FIELD(xpu_options, fail_allocation, 24, 8);

PIN(sizeof(pyops_xpu_event) == 48);
FIELD(xpu_event, name, 0, 8);
FIELD(xpu_event, kind, 8, 4);
FIELD(xpu_event, dma_bytes, 16, 8);
FIELD(xpu_event, matrix_ops, 24, 8);
FIELD(xpu_event, live_bytes, 32, 8);
FIELD(xpu_event, estimated_seconds, 40, 8);

PIN(sizeof(pyops_xpu_report) == 32);
FIELD(xpu_report, size, 0, 4);
FIELD(xpu_report, peak_bytes, 8, 8);
FIELD(xpu_report, live_bytes, 16, 8);
FIELD(xpu_report, events, 24, 8);

PIN(sizeof(pyops_cross_options) == 16);
FIELD(cross_options, size, 0, 4);
FIELD(cross_options, find_axis, 4, 4);
FIELD(cross_options, axis, 8, 8);

PIN(sizeof(pyops_operand) == 16);
FIELD(operand, name, 0, 8);
FIELD(operand, optional, 8, 4);

PIN(sizeof(pyops_choice) == 16);
FIELD(choice, word, 0, 8);
FIELD(choice, value, 8, 4);

PIN(sizeof(pyops_parameter) == 32);
FIELD(parameter, name, 0, 8);
FIELD(parameter, kind, 8, 4);
FIELD(parameter, nullable, 12, 4);
FIELD(parameter, choice_count, 16, 4);
FIELD(parameter, choices, 24, 8);

PIN(sizeof(pyops_pass_info) == 784);
FIELD(pass_info, size, 0, 4);
FIELD(pass_info, argument_count, 4, 4);
FIELD(pass_info, result_count, 8, 4);
FIELD(pass_info, parameter_count, 12, 4);
FIELD(pass_info, arguments, 16, 128);
FIELD(pass_info, results, 144, 128);
FIELD(pass_info, parameters, 272, 512);

PIN(sizeof(pyops_option) == 24);
FIELD(option, name, 0, 8);
FIELD(option, type, 8, 4);
FIELD(option, count, 12, 4);
FIELD(option, data, 16, 8);

int main(void) {
  CHECK(pyops_abi_version() == PYOPS_ABI_VERSION);
  CHECK(strspn(pyops_version(), "0123456789.") >= strlen("0.1.0"));
  return EXIT_SUCCESS;
}
