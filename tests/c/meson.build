problems = declare_dependency(
  link_with: [
    static_library('problems', 'problem.c', 'tensor.c', include_directories: native_includes),
    libpyops,
  ],
  include_directories: native_includes,
  dependencies: meson.get_compiler('c').find_library('m'),
)

foreach source : ['test_abi.c', 'test_allocation.cpp', 'test_operators.c', 'test_plans.c', 'fuzz.c']
  name = source.split('.')[0]
  program = executable(name, source, dependencies: problems)
  test(name, program, depends: backend_modules, timeout: 900)
endforeach

test(
  'example',
  executable('shift', '../../examples/c/shift.c', dependencies: problems),
  depends: backend_modules,
)

test(
  'test_xpu_device',
  executable(
    'test_xpu_device',
    'test_xpu_device.cpp',
    xpu_card_sources,
    include_directories: [native_includes, include_directories('../../backends')],
    link_with: errors,
    dependencies: host_threads,
  ),
)
