project(
  'pyops',
  'c',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.9',
  default_options: [
    'buildtype=release',
    'b_ndebug=if-release',
    'c_std=c11',
    'cpp_std=c++20',
    'cuda_std=c++20',
    'warning_level=2',
  ],
)

# Kernels fuse a multiply and an add only where they say so: results then depend on the source
# alone, and not on which loop the compiler put an element in.
add_project_arguments(
  '-ffp-contract=off',
  '-fno-math-errno',
  '-fno-trapping-math',
  '-Wno-missing-field-initializers',
  language: 'cpp',
)

# Any finding ends the test. The rest makes the kernels compile over twice as fast: checks are calls,
# temporaries stay in registers, and ASan reports null and overlong accesses by itself.
if 'address' in get_option('b_sanitize')
  add_project_arguments(
    meson.get_compiler('cpp').get_supported_arguments(
      '-fno-sanitize-recover=all',
      '-g1',
      '--param=asan-instrumentation-with-call-threshold=0',
      '-fno-sanitize-address-use-after-scope',
      '-fno-sanitize=null,object-size',
    ),
    language: 'cpp',
  )
endif

for_python = get_option('python')
if for_python
  python = import('python').find_installation(pure: false)
  library_dir = python.get_install_dir() / '_pyops'
else
  library_dir = get_option('libdir')
endif

# For code that gains nothing from -O3 but size and compile time.
light_optimization = get_option('optimization') == '3' ? ['optimization=2'] : []

subdir('native')

# Each backend adds its modules here, by name. They are defined in this file so that they land
# beside libpyops, where it looks for them, in the build folder too.
modules = {}
subdir('backends/cpu')
subdir('backends/cuda')
subdir('backends/xpu')

# Unloading a library under its spinning OpenMP workers would crash them, hence nodelete.
common = {
  'gnu_symbol_visibility': 'inlineshidden',
  'link_args': ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.project_source_root() / 'native/exports.map'],
  'link_with': errors,
  'link_depends': 'native/exports.map',
  'install': true,
  'install_dir': library_dir,
}

build_facts = configuration_data()
build_facts.set_quoted('PYOPS_VERSION', meson.project_version())
build_facts.set_quoted('PYOPS_MODULES', ' '.join(modules.keys()))
build_facts.set_quoted('PYOPS_WHY_NO_CUDA', why_no_cuda)

libpyops = shared_library(
  'pyops',
  native_sources,
  configure_file(output: 'build_facts.h', configuration: build_facts),
  include_directories: native_includes,
  dependencies: dependency('dl'),
  cpp_pch: 'native/pch.hpp',
  override_options: light_optimization,
  kwargs: common + (for_python ? {} : {'version': '1.0.0'}),
)

backend_modules = []
foreach name, module : modules
  backend_modules += shared_module(
    'pyops_' + name,
    include_directories: [native_includes, include_directories('backends')],
    kwargs: common + module,
  )
endforeach

if get_option('tests')
  subdir('tests/c')
endif

subdir('native/bridges')
if for_python and get_option('bridges')
  foreach name, sources : bridges
    shared_module(
      'pyops_' + name,
      sources,
      include_directories: native_includes,
      dependencies: [dependency('dl'), declare_dependency(link_with: libpyops)],
      install_rpath: '$ORIGIN',
      override_options: light_optimization,
      kwargs: common,
    )
  endforeach
endif

if for_python
  install_data('native/include/pyops.h', install_dir: library_dir / 'include', install_tag: 'runtime')
  caches = ['__pycache__']
  folders = run_command('find', meson.current_source_dir() / 'pyops', '-type', 'd', '-printf', '%P ', check: true)
  foreach folder : folders.stdout().split()
    caches += folder / '__pycache__'
  endforeach
  install_subdir(
    'pyops',
    install_dir: python.get_install_dir(),
    exclude_directories: caches,
    install_tag: 'python-runtime',
  )
  custom_target(
    input: ['native/make_ffi.py', 'native/include/pyops.h', bridge_headers],
    output: '__init__.py',
    command: [python, '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: library_dir,
    install_tag: 'python-runtime',
  )
else
  install_headers('native/include/pyops.h')
  import('pkgconfig').generate(libpyops, description: 'Spatial sampling operators', install_dir: library_dir / 'pkgconfig')
endif
