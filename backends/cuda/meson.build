oldest_nvcc = '12.4'
advice = f'; install pyops again with nvcc @oldest_nvcc@ or later on the PATH'

# The version comes first, since add_languages stops the whole build at an nvcc without C++20.
# The name 'cuda' finds a compiler that CUDACXX or a machine file gives.
nvcc = find_program('nvcc', 'cuda', required: false)
why_no_cuda = ''
if get_option('cuda').disabled()
  why_no_cuda = 'it was built with -Dcuda=disabled'
elif not nvcc.found()
  why_no_cuda = 'nvcc was not found' + advice
else
  banner = run_command(nvcc, '--version', check: false).stdout()
  release = banner.split('release ')[-1].split(',')[0]
  if banner.contains('release ') and release.version_compare('<' + oldest_nvcc)
    why_no_cuda = f'nvcc @release@ is too old' + advice
  elif not add_languages('cuda', required: get_option('cuda'), native: false)
    why_no_cuda = 'nvcc could not compile a test program; -Dcuda=enabled shows its error'
  endif
endif
get_option('cuda').require(why_no_cuda == '', error_message: why_no_cuda)
if why_no_cuda != ''
  message('Building without CUDA:', why_no_cuda)
  subdir_done()
endif

host_sources = files(
  'ops/deform_attention/dispatch.cpp',
  'ops/deform_conv/dispatch.cpp',
  'ops/deform_conv/plan.cpp',
  'ops/grid_sample/dispatch.cpp',
  'ops/resize/dispatch.cpp',
  'runtime/backend.cpp',
  'runtime/device.cpp',
  'runtime/memory.cpp',
  'runtime/variables.cpp',
)

# Each list is one translation unit. Short files share one, since nvcc would take as long to read
# their headers as to compile them. The names in their anonymous namespaces must therefore differ.
kernel_units = {
  # These include runtime/hopper.cuh.
  'hopper': [
    [
      'ops/deform_attention/layer.cu',
      'ops/deform_attention/softmax.cu',
      'ops/deform_attention/teams.cu',
      'ops/deform_attention/value_gradient.cu',
    ],
    [
      'ops/deform_conv/data_gradients.cu',
      'ops/deform_conv/forward.cu',
      'ops/deform_conv/pack.cu',
      'ops/deform_conv/unpack.cu',
      'ops/deform_conv/weight_gradient.cu',
    ],
    ['ops/grid_sample/few_points.cu', 'ops/grid_sample/nearest_sums.cu', 'ops/grid_sample/tiles.cu'],
    ['ops/grid_sample/points_backward.cu'],
    ['ops/grid_sample/teams.cu'],
    ['ops/max_unpool/backward.cu', 'ops/max_unpool/forward.cu'],
    [
      'ops/resize/gather.cu',
      'ops/resize/nearest.cu',
      'ops/resize/tables.cu',
      'ops/resize/tiles.cu',
      'ops/resize/two_taps/backward.cu',
      'ops/resize/two_taps/elements.cu',
      'ops/resize/two_taps/forward.cu',
    ],
    ['ops/tangent/backward.cu', 'ops/tangent/forward.cu'],
    ['ops/warp/dispatch.cu', 'ops/warp/matrix_gradient.cu'],
    ['primitives/clear.cu', 'primitives/copy.cu', 'primitives/sum.cu', 'runtime/probe.cu'],
  ],
  # These have the same PTX for Hopper as for Ampere, and making it is most of nvcc's work. So a
  # build for both makes it once.
  'plain': [
    [
      'ops/cross/cross.cu',
      'ops/max_pool/backward.cu',
      'ops/max_pool/forward.cu',
      'ops/spline_filter/spline_filter.cu',
    ],
    ['ops/deform_conv/bias.cu', 'ops/deform_conv/direct.cu', 'ops/deform_conv/doubles.cu'],
    ['ops/grid_sample/channels.cu', 'ops/grid_sample/doubles.cu', 'ops/grid_sample/nearest.cu'],
    ['ops/grid_sample/points_forward.cu'],
    ['ops/warp/forward.cu', 'ops/warp/input_gradient.cu'],
    ['ops/warp/frames.cu', 'ops/warp/linear.cu'],
  ],
}

gpu_archs = get_option('gpu_archs')
has_ampere_ptx = '80' in gpu_archs or '80-ptx' in gpu_archs
hopper_args = []
plain_args = ['-DPYOPS_SHARES_AMPERE_PTX']
foreach target : gpu_archs
  arch = target.replace('-ptx', '')
  code = target.endswith('-ptx') ? 'compute_' : 'sm_'
  own = f'-gencode=arch=compute_@arch@,code=@code@@arch@'
  hopper_args += own
  plain_args += has_ampere_ptx and target in ['90', '90a'] ? '-gencode=arch=compute_80,code=sm_90' : own
endforeach

nvcc_args = [
  '--expt-relaxed-constexpr',
  '-Xcompiler=-fvisibility=hidden,-Wno-missing-field-initializers',
  '-Xfatbin=-compress-all',
]
# nvcc's -O is for the host code alone, which only plans launches.
host_optimization = get_option('optimization') == '3' ? ['optimization=1'] : []
cudart = dependency('cuda', modules: 'cudart_static')

kernels = []
foreach kind, units : kernel_units
  sources = []
  foreach unit : units
    sources += unit.length() == 1 ? unit : configure_file(
      output: unit[0].replace('/', '_'),
      command: ['printf', '#include "cuda/%s"\n', unit],
      capture: true,
    )
  endforeach
  kernels += static_library(
    kind,
    sources,
    include_directories: [native_includes, include_directories('..')],
    cuda_args: nvcc_args + (kind == 'hopper' ? hopper_args : plain_args),
    dependencies: cudart,
    override_options: host_optimization,
    build_by_default: false,
  ).extract_all_objects(recursive: false)
endforeach

modules += {
  'cuda': {
    'sources': host_sources,
    'objects': kernels,
    'dependencies': [cudart, dependency('dl')],
  },
}
