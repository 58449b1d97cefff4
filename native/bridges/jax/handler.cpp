// The bridge to JAX: the handler that a compiled XLA program calls for any pass, without Python.
//
// All that a call needs is in the attributes that pyops/jax/_bridge.py gives it, so programs can be
// cached and exported. On a GPU it queues work on XLA's stream, with workspace from XLA's pool.
#include <algorithm>
#include <forward_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "abi.hpp"
#include "pyops_jax.h"
#include "runtime/error.hpp"

namespace pyops::xla {
namespace {

void expect(pyops_status status) {
  if (status != PYOPS_OK) fail(status, pyops_last_error());
}

pyops_dtype dtype_of(Type type) {
  constexpr struct {
    Type type;
    uint8_t code, bits;
  } kTypes[] = {{Type::boolean, PYOPS_BOOL, 8},  {Type::i8, PYOPS_INT, 8},
                {Type::i16, PYOPS_INT, 16},      {Type::i32, PYOPS_INT, 32},
                {Type::i64, PYOPS_INT, 64},      {Type::u8, PYOPS_UINT, 8},
                {Type::u16, PYOPS_UINT, 16},     {Type::u32, PYOPS_UINT, 32},
                {Type::u64, PYOPS_UINT, 64},     {Type::f16, PYOPS_FLOAT, 16},
                {Type::f32, PYOPS_FLOAT, 32},    {Type::f64, PYOPS_FLOAT, 64},
                {Type::bf16, PYOPS_BFLOAT, 16},  {Type::c64, PYOPS_COMPLEX, 64},
                {Type::c128, PYOPS_COMPLEX, 128}};
  for (const auto& known : kTypes) {
    if (known.type == type) return {known.code, known.bits, 1};
  }
  fail(PYOPS_ERROR_TYPE, "pyops.jax: XLA's type ", static_cast<int>(type), " is not supported");
}

// A call's attributes, in the forms that libpyops takes. They last as long as this does.
class Settings {
 public:
  explicit Settings(const Attributes& attributes) : attributes_(attributes) {}

  const char* word(const char* name) { return keep(find<String>(name, Attributes::string)); }

  int32_t integer(const char* name) const {
    const Scalar& scalar = find<Scalar>(name, Attributes::scalar);
    require(scalar.type == Type::i32, "pyops.jax: the attribute ", name, " must be an int32");
    return *static_cast<const int32_t*>(scalar.data);
  }

  std::vector<pyops_option> options() {
    const Attributes& named = find<Attributes>("options", Attributes::dictionary);
    std::vector<pyops_option> options;
    for (int64_t i = 0; i < named.count; ++i) {
      options.push_back(option(keep(*named.names[i]), named.kinds[i], named.values[i]));
    }
    return options;
  }

 private:
  template <class Value>
  const Value& find(const char* name, Attributes::Kind kind) const {
    for (int64_t i = 0; i < attributes_.count; ++i) {
      const String& found = *attributes_.names[i];
      if (std::string_view(found.data, found.size) == name && attributes_.kinds[i] == kind) {
        return *static_cast<const Value*>(attributes_.values[i]);
      }
    }
    fail(PYOPS_ERROR_VALUE, "pyops.jax: the call lacks the attribute ", name);
  }

  pyops_option option(const char* name, Attributes::Kind kind, const void* value) {
    const auto numbers = [&](Type type, int32_t count, const void* data) {
      const pyops_dtype dtype = dtype_of(type);
      require(dtype.bits == 64, "pyops.jax: the option ", name, " must have 64 bits");
      return pyops_option{name, dtype.code, count, data};
    };
    if (kind == Attributes::string) {
      return {name, PYOPS_WORD, PYOPS_SCALAR, keep(*static_cast<const String*>(value))};
    }
    if (kind == Attributes::scalar) {
      const Scalar& scalar = *static_cast<const Scalar*>(value);
      return numbers(scalar.type, PYOPS_SCALAR, scalar.data);
    }
    require(kind == Attributes::array, "pyops.jax: the option ", name, " must not be a dictionary");
    const Array& array = *static_cast<const Array*>(value);
    return numbers(array.type, static_cast<int32_t>(array.size), array.data);
  }

  const char* keep(const String& text) {
    return strings_.emplace_front(text.data, text.size).c_str();
  }

  const Attributes& attributes_;
  std::forward_list<std::string> strings_;
};

// The arguments or the results of a pass. XLA has buffers only for those whose bit is in `present`.
struct Operands {
  Operands(const Buffers& buffers, int32_t present, pyops_device device) {
    int64_t next = 0;
    for (int i = 0; i < PYOPS_MAX_OPERANDS; ++i) {
      if (!(present >> i & 1)) continue;
      require(next < buffers.count, "pyops.jax: the call lacks a buffer");
      const Buffer& buffer = *buffers.items[next++];
      views[i] = {buffer.data, device, static_cast<int32_t>(buffer.rank), dtype_of(buffer.type),
                  buffer.shape};
      tensors[i] = &views[i], data[i] = buffer.data;
    }
  }
  Operands(const Operands&) = delete;

  pyops_tensor views[PYOPS_MAX_OPERANDS];
  const pyops_tensor* tensors[PYOPS_MAX_OPERANDS] = {};
  void* data[PYOPS_MAX_OPERANDS] = {};
};

// XLA's device, stream and memory. Its pool reuses a block in the order of the stream.
class Gpu {
 public:
  explicit Gpu(const Frame& frame) : api_(*frame.api), execution_(frame.execution) {}

  pyops_device enter(pyops_context& context) {
    GetDevice device{.execution = execution_};
    GetStream stream{.execution = execution_};
    if (!succeeded(api_.get_device(&device)) || !succeeded(api_.get_stream(&stream))) {
      fail(PYOPS_ERROR_BACKEND, "pyops.jax: XLA did not name its device and stream");
    }
    if (context.backend == PYOPS_BACKEND_CUDA) context.device = device.device;
    context.stream = stream.stream;
    context.allocator = this;
    context.allocate = [](void* gpu, std::size_t bytes) {
      return static_cast<Gpu*>(gpu)->allocate(bytes);
    };
    context.release = [](void* gpu, void* memory) { static_cast<Gpu*>(gpu)->release(memory); };
    return {PYOPS_DEVICE_CUDA, device.device};
  }

 private:
  bool succeeded(Status* error) const {
    DestroyError request{.error = error};
    if (error) api_.destroy_error(&request);
    return !error;
  }

  void* allocate(std::size_t bytes) noexcept {
    // XLA refuses to promise more, though its pool aligns every block to 256 bytes.
    constexpr std::size_t kAlignment = 16;
    try {
      live_.reserve(live_.size() + 1);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
    Allocate request{.execution = execution_, .bytes = bytes, .alignment = kAlignment};
    if (!succeeded(api_.allocate(&request))) return nullptr;
    live_.push_back({.execution = execution_, .bytes = bytes, .memory = request.memory});
    return request.memory;
  }

  void release(void* memory) noexcept {
    const auto block = std::ranges::find(live_, memory, &Release::memory);
    succeeded(api_.release(&*block));
    live_.erase(block);
  }

  const Api& api_;
  Execution* execution_;
  std::vector<Release> live_;
};

void run(const Frame& frame, bool on_gpu) {
  Settings settings(frame.attributes);
  pyops_context context{sizeof context, settings.integer("backend"), settings.integer("device"),
                        nullptr, settings.word("cpu_isa")};
  Gpu gpu(frame);
  const pyops_device home = on_gpu ? gpu.enter(context) : pyops_device{PYOPS_DEVICE_CPU};
  const Operands arguments(frame.arguments, settings.integer("arguments"), home);
  const Operands results(frame.results, settings.integer("results"), home);
  const std::vector<pyops_option> options = settings.options();

  pyops_plan* made;
  expect(pyops_plan_create(settings.word("name"), options.data(),
                           static_cast<int32_t>(options.size()), arguments.tensors, nullptr,
                           &made));
  const std::unique_ptr<pyops_plan, decltype(&pyops_plan_destroy)> plan(made, pyops_plan_destroy);
  expect(pyops_plan_run(plan.get(), &context, arguments.data, results.tensors, nullptr, 0));
}

Code code_of(pyops_status status) {
  switch (status) {
    case PYOPS_ERROR_INDEX:
      return Code::out_of_range;
    case PYOPS_ERROR_MEMORY:
      return Code::resource_exhausted;
    case PYOPS_ERROR_UNSUPPORTED:
      return Code::unimplemented;
    case PYOPS_ERROR_BACKEND:
      return Code::internal;
    default:
      return Code::invalid_argument;
  }
}

Status* handle(const Frame& frame, bool on_gpu) {
  Extension* const extension = frame.head.extensions;
  if (extension && extension->type == Extension::metadata) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(extension)->metadata;
    const int minor = std::min(frame.api->version.minor, kNewestMinorVersion);
    metadata.version = {{sizeof(Version)}, kMajorVersion, minor};
    metadata.traits = 0, metadata.state_type = 0;
    return nullptr;
  }
  Failure failure;
  failure.capture([&] { run(frame, on_gpu); });
  if (failure.status == PYOPS_OK) return nullptr;
  CreateError request{.message = failure.message.c_str(), .code = code_of(failure.status)};
  return frame.api->create_error(&request);
}

}  // namespace
}  // namespace pyops::xla

using namespace pyops::xla;

void* pyops_jax_on_host(void* frame) { return handle(*static_cast<Frame*>(frame), false); }
void* pyops_jax_on_gpu(void* frame) { return handle(*static_cast<Frame*>(frame), true); }
