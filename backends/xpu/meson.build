xpu_card_sources = files('device/card.cpp', 'device/engine.cpp', 'device/memory.cpp')

if not get_option('xpu')
  subdir_done()
endif

modules += {
  'xpu': {
    'sources': xpu_card_sources + files(
      'backend.cpp',
      'ops/copy.cpp',
      'ops/cross.cpp',
      'ops/deform_attention.cpp',
      'ops/deform_conv/columns.cpp',
      'ops/deform_conv/driver.cpp',
      'ops/grid_sample.cpp',
      'ops/max_pool.cpp',
      'ops/max_unpool.cpp',
      'ops/resize.cpp',
      'ops/sampler.cpp',
      'ops/spline_filter.cpp',
      'ops/warp.cpp',
    ),
    'cpp_pch': 'backends/xpu/pch.hpp',
    'dependencies': host_threads,
    'override_options': light_optimization,
  },
}
