xpu_card_sources = files('device/card.cpp', 'device/engine.cpp', 'device/memory.cpp')

modules += {
  'xpu': {
    'sources': xpu_card_sources + files(
      'backend.cpp',
      'copy.cpp',
      'cross.cpp',
      'deform_conv/columns.cpp',
      'deform_conv/driver.cpp',
      'grid_sample.cpp',
      'max_pool.cpp',
      'max_unpool.cpp',
      'sampler.cpp',
      'upsample.cpp',
    ),
    'cpp_pch': 'backends/xpu/pch.hpp',
    'dependencies': host_threads,
    'override_options': light_optimization,
  },
}
