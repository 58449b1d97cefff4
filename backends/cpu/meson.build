cpu_sources = files(
  'ops/cross/cross.cpp',
  'ops/deform_attention/forward.cpp',
  'ops/deform_attention/locate.cpp',
  'ops/deform_attention/point_gradients.cpp',
  'ops/deform_attention/value_gradient.cpp',
  'ops/deform_conv/backward.cpp',
  'ops/deform_conv/bias.cpp',
  'ops/deform_conv/forward.cpp',
  'ops/deform_conv/packing.cpp',
  'ops/deform_conv/sampler.cpp',
  'ops/deform_conv/schedule.cpp',
  'ops/grid_sample/grid_sample.cpp',
  'ops/max_pool/backward.cpp',
  'ops/max_pool/forward.cpp',
  'ops/max_unpool/backward.cpp',
  'ops/max_unpool/forward.cpp',
  'ops/resize/columns.cpp',
  'ops/resize/direct.cpp',
  'ops/resize/nearest.cpp',
  'ops/resize/resize.cpp',
  'ops/resize/short_rows.cpp',
  'ops/spline_filter/spline_filter.cpp',
  'ops/warp/frames.cpp',
  'ops/warp/matrix_source.cpp',
  'ops/warp/warp.cpp',
  'primitives/copy/copy.cpp',
  'primitives/gemm.cpp',
  'runtime/backend.cpp',
  'sampling/grid_source.cpp',
  'sampling/interpolate.cpp',
  'sampling/locator.cpp',
  'sampling/moving_source.cpp',
  'sampling/nearest.cpp',
  'sampling/pixels.cpp',
  'sampling/sampled_image.cpp',
  'sampling/scatter.cpp',
  'sampling/scatter_in_place.cpp',
  'sampling/scatter_nearest.cpp',
  'sampling/slopes.cpp',
  'sampling/sweep.cpp',
  'sampling/walk.cpp',
)

# These gain nothing from wide instructions, so they are compiled once for all modules.
cpu_common = static_library(
  'cpu_common',
  'ops/deform_attention/backward.cpp',
  'ops/deform_attention/softmax.cpp',
  'ops/deform_conv/blocking.cpp',
  'ops/grid_sample/stack.cpp',
  'ops/resize/band.cpp',
  'ops/resize/tap_list.cpp',
  'primitives/copy/sum.cpp',
  'runtime/memory.cpp',
  include_directories: [native_includes, include_directories('..')],
  gnu_symbol_visibility: 'inlineshidden',
  dependencies: openmp,
)

# The same sources make one module for each instruction set. The loader picks among them, so that
# no wide instruction runs, even in a static initialiser, on a processor that lacks it.
avx2_args = ['-mavx2', '-mfma', '-mf16c']
isa_args = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  isa_args += {
    'avx2': avx2_args,
    'avx512': avx2_args + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'],
  }
endif

isas = get_option('cpu_isas')
if 'native' in isas
  cpp = meson.get_compiler('cpp')
  foreach isa, args : isa_args
    runs_here = true
    foreach arg : args
      macro = '__@0@__'.format(arg.substring(2).to_upper())
      runs_here = runs_here and cpp.get_define(macro, args: '-march=native') != ''
    endforeach
    if runs_here
      widest = isa
    endif
  endforeach
  isas += widest
endif

foreach isa, args : isa_args
  if isa in isas
    modules += {
      'cpu_' + isa: {
        'sources': cpu_sources,
        # No vector leaves its module, so gcc's notes on how they are passed are noise.
        'cpp_args': args + ['-Wno-psabi', '-DPYOPS_ISA="@0@"'.format(isa)],
        'cpp_pch': 'backends/cpu/runtime/pch.hpp',
        'dependencies': host_threads,
        'link_whole': cpu_common,
      },
    }
  endif
endforeach
