#include "tensors.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

namespace pyops::bridge {
namespace {

struct KnownDtype {
  const char* entry;
  pyops_dtype dtype;
};

constexpr KnownDtype kDtypes[] = {{"aoti_torch_dtype_float32", {PYOPS_FLOAT, 32, 1}},
                                  {"aoti_torch_dtype_float16", {PYOPS_FLOAT, 16, 1}},
                                  {"aoti_torch_dtype_bfloat16", {PYOPS_BFLOAT, 16, 1}},
                                  {"aoti_torch_dtype_float64", {PYOPS_FLOAT, 64, 1}},
                                  {"aoti_torch_dtype_int64", {PYOPS_INT, 64, 1}},
                                  {"aoti_torch_dtype_int32", {PYOPS_INT, 32, 1}},
                                  {"aoti_torch_dtype_int16", {PYOPS_INT, 16, 1}},
                                  {"aoti_torch_dtype_int8", {PYOPS_INT, 8, 1}},
                                  {"aoti_torch_dtype_uint8", {PYOPS_UINT, 8, 1}},
                                  {"aoti_torch_dtype_uint16", {PYOPS_UINT, 16, 1}},
                                  {"aoti_torch_dtype_uint32", {PYOPS_UINT, 32, 1}},
                                  {"aoti_torch_dtype_uint64", {PYOPS_UINT, 64, 1}},
                                  {"aoti_torch_dtype_bool", {PYOPS_BOOL, 8, 1}},
                                  {"aoti_torch_dtype_complex64", {PYOPS_COMPLEX, 64, 1}},
                                  {"aoti_torch_dtype_complex128", {PYOPS_COMPLEX, 128, 1}}};

// PyTorch's code for each of kDtypes.
std::array<int32_t, std::size(kDtypes)> codes;

pyops_dtype from_code(int32_t code) {
  const auto found = std::ranges::find(codes, code);
  return found == codes.end() ? pyops_dtype{} : kDtypes[found - codes.begin()].dtype;
}

int32_t to_code(pyops_dtype dtype) {
  const auto found = std::ranges::find_if(kDtypes, [&](const KnownDtype& known) {
    return known.dtype.code == dtype.code && known.dtype.bits == dtype.bits;
  });
  if (found == std::end(kDtypes)) fail(PYOPS_ERROR_TYPE, "PyTorch lacks the result's dtype");
  return codes[found - kDtypes];
}

Owned empty_strided(std::span<const int64_t> sizes, const int64_t* strides, pyops_dtype dtype,
                    pyops_device device) {
  const bool host = device.type == PYOPS_DEVICE_CPU;
  TensorHandle tensor;
  if (pytorch->empty_strided(sizes.size(), sizes.data(), strides, to_code(dtype),
                             host ? pytorch->cpu : pytorch->cuda, host ? -1 : device.id, &tensor)) {
    fail(PYOPS_ERROR_MEMORY, "PyTorch could not allocate ", product(sizes) * (dtype.bits / 8),
         " bytes for a result");
  }
  return Owned(tensor);
}

}  // namespace

void learn_dtypes() {
  std::ranges::transform(kDtypes, codes.begin(),
                         [](const KnownDtype& known) { return pytorch->constant(known.entry); });
}

View::View(TensorHandle tensor) : pyops_tensor{} {
  bool defined = false;
  pytorch->is_defined(tensor, &defined);
  require(defined, "a tensor is undefined");
  int64_t rank, offset;
  int32_t code = 0, type = 0;
  check(pytorch->dim(tensor, &rank) || pytorch->sizes(tensor, &shape) ||
            pytorch->strides(tensor, &strides) || pytorch->dtype(tensor, &code) ||
            pytorch->device_type(tensor, &type) || pytorch->data(tensor, &data) ||
            pytorch->offset(tensor, &offset),
        "describe a tensor");
  ndim = static_cast<int32_t>(rank);
  dtype = from_code(code);
  // If its storage was freed, a view lies at its offset from null. libpyops refuses null.
  if (reinterpret_cast<std::intptr_t>(data) == offset * (dtype.bits / 8)) data = nullptr;
  require(type == pytorch->cpu || type == pytorch->cuda, "a tensor is on neither cpu nor cuda");
  device.type = type == pytorch->cpu ? PYOPS_DEVICE_CPU : PYOPS_DEVICE_CUDA;
  if (type == pytorch->cuda) pytorch->device_index(tensor, &device.id);
}

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t View::elements() const { return product(sizes()); }

// The strides must rise from the channels through the last axis to the batch.
Form View::suggested_form() const {
  if ((ndim != 4 && ndim != 5) || strides[1] == 0) return kContiguous;
  int64_t least = strides[1] * shape[1];
  for (int axis = ndim - 1; axis > 1; --axis) {
    if (strides[axis] < least) return kContiguous;
    least = strides[axis] * shape[axis];
  }
  // If the axes so far all have length 1, the strides fit both layouts.
  return strides[0] >= least && least != strides[1] ? kChannelsLast : kContiguous;
}

Owned empty(std::span<const int64_t> sizes, pyops_dtype dtype, pyops_device device, Form form) {
  const int rank = static_cast<int>(sizes.size());
  require(rank <= PYOPS_MAX_RANK, "a tensor has too many axes");
  require(form != kChannelsLast || rank > 2, "a channels-last result needs spatial axes");
  int64_t strides[PYOPS_MAX_RANK], stride = 1;
  if (form == kChannelsLast) strides[1] = 1, stride = sizes[1];
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (form == kChannelsLast && axis == 1) continue;
    strides[axis] = stride;
    stride *= form == kChannelsLast ? sizes[axis] : std::max<int64_t>(sizes[axis], 1);
  }
  return empty_strided(sizes, strides, dtype, device);
}

Owned empty(const pyops_layout& layout, pyops_device device) {
  return empty_strided({layout.shape, layout.shape + layout.ndim}, layout.strides, layout.dtype,
                       device);
}

Owned zeros_like(const View& tensor) {
  Owned result = empty(tensor.sizes(), tensor.dtype, tensor.device, kContiguous);
  check(pytorch->zero(result.get()), "clear a tensor");
  return result;
}

Slot to_slot(Owned tensor) {
  TensorHandle handle = tensor.release();
  if (!handle) check(pytorch->undefined_tensor(&handle), "make a tensor");
  return reinterpret_cast<Slot>(handle);
}

}  // namespace pyops::bridge
