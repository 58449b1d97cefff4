native_includes = include_directories('.', 'include')

native_sources = files(
  'ops/axes.cpp',
  'ops/checks.cpp',
  'ops/copy.cpp',
  'ops/cross.cpp',
  'ops/deform_attention.cpp',
  'ops/deform_conv.cpp',
  'ops/grid_pass.cpp',
  'ops/grid_sample.cpp',
  'ops/image_rules.cpp',
  'ops/max_pool.cpp',
  'ops/max_unpool.cpp',
  'ops/named_axes.cpp',
  'ops/prefilter.cpp',
  'ops/resize.cpp',
  'ops/splat.cpp',
  'ops/spline_filter.cpp',
  'ops/spline_resize.cpp',
  'ops/warp.cpp',
  'ops/zoom.cpp',
  'runtime/call.cpp',
  'runtime/device.cpp',
  'runtime/entry.cpp',
  'runtime/loader.cpp',
  'runtime/options.cpp',
  'runtime/overlap.cpp',
  'runtime/pass.cpp',
  'runtime/plan.cpp',
  'runtime/tensor.cpp',
)

# Modules do not link to libpyops, so each binary gets a copy of what it needs from these.
linked_in = {
  'include_directories': native_includes,
  'gnu_symbol_visibility': 'inlineshidden',
  'override_options': light_optimization,
}
errors = static_library('errors', 'runtime/error.cpp', 'runtime/text.cpp', kwargs: linked_in)

# For the backends that compute on the host.
openmp = [dependency('openmp', language: 'cpp'), dependency('threads')]
host_threads = declare_dependency(
  link_whole: static_library('threads', 'runtime/threads.cpp', dependencies: openmp, kwargs: linked_in),
  dependencies: openmp,
)
