native_includes = include_directories('.', 'include')

native_sources = files()

# For the backends that compute on the host.
host_threads = declare_dependency(
  sources: files('runtime/threads.cpp'),
  dependencies: [dependency('openmp', language: 'cpp'), dependency('threads')],
)
