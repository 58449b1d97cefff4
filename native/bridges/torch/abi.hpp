// The entries of PyTorch's stable C ABI that the bridge uses. They are looked up at run time, so
// that one build needs neither PyTorch's headers nor its libraries, and serves 2.10 and later.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pyops_torch.h"
#include "runtime/error.hpp"

namespace pyops::bridge {

// One value on a kernel's stack: a number, or the address of something that the kernel owns.
using Slot = std::uint64_t;
using Kernel = void (*)(Slot* stack, std::uint64_t arguments, std::uint64_t results);

using TensorHandle = struct OpaqueTensor*;
using ListHandle = struct OpaqueList*;

// The release whose encoding of values the bridge speaks.
inline constexpr std::uint64_t kAbiVersion = std::uint64_t{2} << 56 | std::uint64_t{10} << 48;

class Abi {
  // Becomes a pointer to whichever function it is assigned to.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) const;
  Symbol need(const char* name) const;
  void* library_;

 public:
  explicit Abi(void* library) : library_(library) {}

  // The value of an entry that stands for a constant, such as aoti_torch_dtype_float32.
  int32_t constant(const char* name) const { return static_cast<int32_t (*)()>(need(name))(); }

  // An entry returns 0 if it succeeds.
  template <class... Arguments>
  using Entry = int32_t (*)(Arguments...);

  const int32_t cpu = constant("aoti_torch_device_type_cpu");
  const int32_t cuda = constant("aoti_torch_device_type_cuda");

  Entry<TensorHandle, bool*> is_defined = need("aoti_torch_is_defined");
  Entry<TensorHandle, int64_t*> dim = need("aoti_torch_get_dim");
  Entry<TensorHandle, const int64_t**> sizes = need("aoti_torch_get_sizes");
  Entry<TensorHandle, const int64_t**> strides = need("aoti_torch_get_strides");
  Entry<TensorHandle, int32_t*> dtype = need("aoti_torch_get_dtype");
  Entry<TensorHandle, int32_t*> device_type = need("aoti_torch_get_device_type");
  Entry<TensorHandle, int32_t*> device_index = need("aoti_torch_get_device_index");
  Entry<TensorHandle, void**> data = need("torch_get_const_data_ptr");
  Entry<TensorHandle, int64_t*> offset = need("aoti_torch_get_storage_offset");
  Entry<TensorHandle> zero = need("aoti_torch_zero_");
  Entry<TensorHandle> delete_tensor = need("aoti_torch_delete_tensor_object");
  Entry<TensorHandle*> undefined_tensor = need("aoti_torch_new_uninitialized_tensor");
  // Takes the rank, the sizes, the strides, the dtype, and the device's type and index.
  Entry<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, TensorHandle*>
      empty_strided = need("aoti_torch_empty_strided");

  Entry<ListHandle, std::size_t*> list_size = need("torch_list_size");
  Entry<ListHandle, std::size_t, Slot*> list_item = need("torch_list_get_item");
  Entry<ListHandle> delete_list = need("torch_delete_list");
  // Before 2.13 there is none, and the value of an optional comes from `new`.
  Entry<Slot*> delete_optional = find("torch_delete_stable_ivalue");

  // Takes the namespace, the dispatch key, and a file and a line for messages.
  Entry<const char*, const char*, const char*, uint32_t, void**> open_library =
      need("aoti_torch_library_init_impl");
  Entry<void*, const char*, Kernel, std::uint64_t> add_kernel = need("torch_library_impl");
  Entry<void*> delete_library = need("aoti_torch_delete_library_object");
  // Takes the operator's name and its overload's.
  Entry<const char*, const char*, Slot*, std::uint64_t> call = need("torch_call_dispatcher");

  Entry<uint32_t*> thread_count = need("torch_get_num_threads");

  // A build without CUDA has none of these, and no tensor that would need them.
  Entry<int32_t, void**> create_guard = find("aoti_torch_create_cuda_guard");
  Entry<void*> delete_guard = find("aoti_torch_delete_cuda_guard");
  Entry<int32_t, void**> current_stream = find("aoti_torch_get_current_cuda_stream");
  Entry<std::uint64_t, void**> allocate = find("aoti_torch_cuda_caching_allocator_raw_alloc");
  Entry<void*> release = find("aoti_torch_cuda_caching_allocator_raw_delete");

  // The flag of torch.use_deterministic_algorithms. No stable entry reads it, so this calls
  // at::globalContext().deterministicAlgorithms(), and says yes in a release that has renamed them.
  bool deterministic() const { return !(context_ && flag_) || flag_(context_()); }

 private:
  void* (*context_)() = find("_ZN2at13globalContextEv");
  bool (*flag_)(void*) = find("_ZNK2at7Context23deterministicAlgorithmsEv");
};

// Set by pyops_torch_open, and never freed: other threads may run kernels while the process exits.
extern const Abi* pytorch;

inline void check(int32_t error, const char* action) {
  if (error) fail(PYOPS_ERROR_BACKEND, "PyTorch could not ", action);
}

// What pyops_torch_take_failure reports.
Failure& last_failure();

// Runs `action`, and keeps what it throws as the last failure.
template <class Action>
pyops_status attempt(Action&& action) noexcept {
  Failure failure;
  failure.capture(action);
  if (failure.status != PYOPS_OK) last_failure() = failure;
  return failure.status;
}

// Registers a kernel for "namespace::operator". Deleting the library that it returns undoes that.
void* register_kernel(const char* name, const char* dispatch_key, Kernel kernel);

}  // namespace pyops::bridge
