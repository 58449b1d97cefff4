#include "run.hpp"

#include <dlfcn.h>

namespace pyops::bridge {
namespace {

void expect(pyops_status status) {
  if (status != PYOPS_OK) fail(status, pyops_last_error());
}

void* current_stream(pyops_device device) {
  void* stream;
  check(pytorch->current_stream(device.id, &stream), "name the current stream");
  return stream;
}

// Where a call runs, for as long as it does. The dispatcher guards no device for a boxed kernel.
class Place {
 public:
  Place(const pyops_torch_recipe& recipe, pyops_device home)
      : context{sizeof context, recipe.backend, recipe.device, nullptr, recipe.cpu_isa} {
    if (home.type == PYOPS_DEVICE_CPU) {
      // PyTorch tells OpenMP of torch.set_num_threads only when each thread first asks.
      uint32_t threads;
      pytorch->thread_count(&threads);
      return;
    }
    if (context.backend == PYOPS_BACKEND_CUDA) context.device = home.id;
    context.stream = current_stream(home);
    context.allocate = [](void*, std::size_t bytes) {
      void* memory;
      return pytorch->allocate(bytes, &memory) ? nullptr : memory;
    };
    context.release = [](void*, void* memory) { pytorch->release(memory); };
    check(pytorch->create_guard(home.id, &guard_), "select the device");
  }
  Place(const Place&) = delete;
  ~Place() {
    if (guard_) pytorch->delete_guard(guard_);
  }

  pyops_context context;

 private:
  void* guard_ = nullptr;
};

struct Plan {
  Plan(const pyops_torch_recipe& recipe, const Arguments& arguments) {
    expect(pyops_plan_create(recipe.name, recipe.options, recipe.option_count, arguments.data(),
                             layouts, &handle));
  }
  Plan(const Plan&) = delete;
  ~Plan() { pyops_plan_destroy(handle); }

  pyops_layout layouts[PYOPS_MAX_OPERANDS];
  pyops_plan* handle;
};

std::span<const int64_t> sizes_of(const auto& tensor) {
  return {tensor.shape, tensor.shape + tensor.ndim};
}

// Kernels write a result in the layout of their first argument. If it is wanted in the other one,
// either of the two has to be transposed, and libpyops would take the result.
bool should_transpose(const pyops_tensor& first, const pyops_layout& result, const int32_t* forms) {
  const auto is_channels_last = [](const auto& tensor) {
    return tensor.ndim >= 4 && tensor.strides[1] == 1 && tensor.strides[tensor.ndim - 1] > 1;
  };
  return forms[0] == kContiguous && forms[1] == kUnwanted && is_channels_last(result) &&
         is_channels_last(first) && product(sizes_of(first)) < product(sizes_of(result));
}

Results execute(const Plan& plan, const Place& place, const Arguments& arguments,
                const int32_t* forms) {
  Results results;
  View views[PYOPS_MAX_OPERANDS];
  const pyops_tensor* written[PYOPS_MAX_OPERANDS] = {};
  void* data[PYOPS_MAX_OPERANDS] = {};
  for (int i = 0; i < PYOPS_MAX_OPERANDS; ++i) {
    if (arguments[i]) data[i] = arguments[i]->data;
    const pyops_layout& layout = plan.layouts[i];
    if (forms[i] == kUnwanted || layout.ndim < 0) continue;
    const pyops_device device = arguments[0]->device;
    results[i] = forms[i] == PYOPS_TORCH_AS_PLANNED
                     ? empty(layout, device)
                     : empty(sizes_of(layout), layout.dtype, device, Form{forms[i]});
    written[i] = &(views[i] = View(results[i].get()));
  }
  expect(pyops_plan_run(plan.handle, &place.context, data, written, nullptr, 0));
  return results;
}

}  // namespace

Results run(const pyops_torch_recipe& recipe, Arguments arguments) {
  const Plan plan(recipe, arguments);
  const pyops_tensor& first = *arguments[0];
  for (const pyops_tensor* other : arguments) {
    require(
        !other || (other->device.type == first.device.type && other->device.id == first.device.id),
        "the tensors are on different devices");
  }
  const Place place(recipe, first.device);
  if (!should_transpose(first, plan.layouts[0], recipe.forms)) {
    return execute(plan, place, arguments, recipe.forms);
  }
  const Owned copy = empty(sizes_of(first), first.dtype, first.device, kContiguous);
  const View transposed(copy.get());
  pyops_context at_home = place.context;
  at_home.backend = PYOPS_BACKEND_AUTO;
  expect(pyops_copy(&at_home, &first, &transposed));
  arguments[0] = &transposed;
  return execute(Plan(recipe, arguments), place, arguments, recipe.forms);
}

// The stable ABI does not say, so this asks the driver. The default stream cannot be captured.
bool is_capturing(const View& tensor) {
  void* const stream =
      tensor.device.type == PYOPS_DEVICE_CPU ? nullptr : current_stream(tensor.device);
  if (!stream) return false;
  static const auto query = reinterpret_cast<int (*)(void* stream, int* status)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  int status = 0;
  return query && query(stream, &status) == 0 && status != 0;
}

}  // namespace pyops::bridge
