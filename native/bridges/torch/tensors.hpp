// PyTorch's tensors, as libpyops takes them.
#pragma once

#include <memory>
#include <span>

#include "abi.hpp"

namespace pyops::bridge {

enum Form : int32_t {
  kUnwanted = PYOPS_TORCH_UNWANTED,
  kContiguous = PYOPS_TORCH_CONTIGUOUS,
  kChannelsLast = PYOPS_TORCH_CHANNELS_LAST
};

struct DeleteTensor {
  void operator()(TensorHandle tensor) const { pytorch->delete_tensor(tensor); }
};
using Owned = std::unique_ptr<OpaqueTensor, DeleteTensor>;

// Describes a tensor, which must outlive it. libpyops refuses a dtype that it lacks.
struct View : pyops_tensor {
  View() = default;
  explicit View(TensorHandle tensor);

  std::span<const int64_t> sizes() const { return {shape, shape + ndim}; }
  int64_t elements() const;
  bool is_floating() const { return dtype.code == PYOPS_FLOAT || dtype.code == PYOPS_BFLOAT; }
  bool has_dtype(pyops_dtype other) const {
    return dtype.code == other.code && dtype.bits == other.bits;
  }

  // The layout that PyTorch's operators give a result that follows this tensor.
  Form suggested_form() const;
};

// Asks PyTorch for the codes of its dtypes. It must be called before anything here.
void learn_dtypes();

int64_t product(std::span<const int64_t> sizes);

// From PyTorch's allocator, with the strides that torch.empty gives, on axes of length 1 too.
Owned empty(std::span<const int64_t> sizes, pyops_dtype dtype, pyops_device device, Form form);
Owned empty(const pyops_layout& layout, pyops_device device);
Owned zeros_like(const View& tensor);

// Hands a result to the dispatcher. A null one becomes an undefined tensor, which is Python's None.
Slot to_slot(Owned tensor);

}  // namespace pyops::bridge
