// The part of XLA's foreign function interface that the bridge uses. It is a stable C ABI, so
// nothing is compiled against JAX. These layouts are the same in its versions 0.3 to 0.6.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pyops::xla {

constexpr int kMajorVersion = 0, kNewestMinorVersion = 6;

struct Status;
struct Execution;

// Most structs begin with their size and a chain of extensions.
struct Extension {
  enum Type : int { metadata = 1 };
  std::size_t size;
  Type type;
  Extension* next;
};
struct Head {
  std::size_t size;
  Extension* extensions = nullptr;
};

struct Version {
  Head head;
  int major, minor;
};

// A frame with this extension is no call: it asks the handler to describe itself.
struct Metadata {
  std::size_t size;
  Version version;
  uint32_t traits;
  int64_t state_type;
};
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

// ---- A call ----

// clang-format off
enum class Type : int {
  boolean = 1, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64, c64 = 15, bf16, c128 = 18
};
// clang-format on

// Dense, in row-major order.
struct Buffer {
  Head head;
  Type type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};
struct Buffers {
  Head head;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

// It does not end in a null.
struct String {
  const char* data;
  std::size_t size;
};
struct Scalar {
  Type type;
  const void* data;
};
struct Array {
  Type type;
  std::size_t size;
  const void* data;
};
struct Attributes {
  enum Kind : int { array = 1, dictionary, scalar, string };
  Head head;
  int64_t count;
  const Kind* kinds;
  const String* const* names;
  const void* const* values;  // an Array, Attributes, a Scalar or a String
};

// ---- XLA's services. Each takes a struct, fills in its last field, and returns null or an error
// ----

enum class Code : int {
  invalid_argument = 3,
  resource_exhausted = 8,
  out_of_range = 11,
  unimplemented = 12,
  internal = 13
};

struct CreateError {
  Head head{offsetof(CreateError, code) + sizeof code};
  const char* message;
  Code code;
};
struct DestroyError {
  Head head{sizeof(DestroyError)};
  Status* error;
};
struct GetStream {
  Head head{sizeof(GetStream)};
  Execution* execution;
  void* stream;
};
struct Allocate {
  Head head{sizeof(Allocate)};
  Execution* execution;
  std::size_t bytes, alignment;
  void* memory;
};
struct Release {
  Head head{sizeof(Release)};
  Execution* execution;
  std::size_t bytes;
  void* memory;
};
struct GetDevice {
  Head head{offsetof(GetDevice, device) + sizeof device};
  Execution* execution;
  int32_t device;
};

struct Api {
  Head head;
  Version version;
  void* internal;
  Status* (*create_error)(CreateError*);
  void* read_error;
  void (*destroy_error)(DestroyError*);
  void* register_handler;
  Status* (*get_stream)(GetStream*);
  void* types_and_states[4];
  Status* (*allocate)(Allocate*);
  Status* (*release)(Release*);
  void* threads_futures_and_runs[6];
  Status* (*get_device)(GetDevice*);
};

struct Frame {
  Head head;
  const Api* api;
  Execution* execution;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace pyops::xla
