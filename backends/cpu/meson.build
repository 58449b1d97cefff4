cpu_sources = files(
  'backend.cpp',
  'copy/copy.cpp',
  'cross.cpp',
  'deform_conv/backward.cpp',
  'deform_conv/bias.cpp',
  'deform_conv/forward.cpp',
  'deform_conv/packing.cpp',
  'deform_conv/sampler.cpp',
  'deform_conv/schedule.cpp',
  'gemm.cpp',
  'grid_sample/backward.cpp',
  'grid_sample/forward.cpp',
  'grid_sample/grid_gradient.cpp',
  'grid_sample/input_gradient.cpp',
  'grid_sample/locate.cpp',
  'grid_sample/pixels.cpp',
  'grid_sample/source.cpp',
  'grid_sample/sweep.cpp',
  'max_pool/backward.cpp',
  'max_pool/forward.cpp',
  'max_unpool/backward.cpp',
  'max_unpool/forward.cpp',
  'upsample/resize.cpp',
)

# These gain nothing from wide instructions, so they are compiled once for all modules.
cpu_common = static_library(
  'cpu_common',
  'copy/sum.cpp',
  'deform_conv/blocking.cpp',
  'memory.cpp',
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

foreach isa : get_option('cpu_isas')
  if isa in isa_args
    modules += {
      'cpu_' + isa: {
        'sources': cpu_sources,
        # No vector leaves its module, so gcc's notes on how they are passed are noise.
        'cpp_args': isa_args[isa] + ['-Wno-psabi', '-DPYOPS_ISA="@0@"'.format(isa)],
        'cpp_pch': 'backends/cpu/pch.hpp',
        'dependencies': host_threads,
        'link_whole': cpu_common,
      },
    }
  endif
endforeach
