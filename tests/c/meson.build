# Each has a file in ops/.
operators = [
  'grid_sample',
  'warp',
  'splat',
  'deform_attention',
  'deform_conv',
  'resize',
  'upsample',
  'spline_filter',
  'max_pool',
  'max_unpool',
  'cross',
]

problem_sources = ['problem.c', 'tensor.c']
foreach name : operators
  problem_sources += f'ops/@name@.c'
endforeach
problems = declare_dependency(
  link_with: [
    static_library(
      'problems',
      problem_sources,
      c_args: '-DOPERATORS=X(' + ') X('.join(operators) + ')',
      include_directories: native_includes,
    ),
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

# Programs of release 0.1, which see that release's header and today's library.
foreach name : ['shift', 'every_function']
  program = executable(
    'released_' + name,
    f'../compatibility/c/@name@.c',
    include_directories: '../compatibility/c',
    link_with: libpyops,
    dependencies: meson.get_compiler('c').find_library('m'),
  )
  test('released_' + name, program, depends: backend_modules)
endforeach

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
