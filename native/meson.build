native_includes = include_directories('.', 'include')

native_sources = files(
  'ops/checks.cpp',
  'ops/copy.cpp',
  'ops/cross.cpp',
  'ops/deform_conv.cpp',
  'ops/grid_sample.cpp',
  'ops/max_pool.cpp',
  'ops/max_unpool.cpp',
  'ops/upsample.cpp',
  'runtime/call.cpp',
  'runtime/device.cpp',
  'runtime/entry.cpp',
  'runtime/loader.cpp',
  'runtime/overlap.cpp',
  'runtime/tensor.cpp',
)

# For the backends that compute on the host.
host_threads = declare_dependency(
  sources: files('runtime/threads.cpp'),
  dependencies: [dependency('openmp', language: 'cpp'), dependency('threads')],
)
