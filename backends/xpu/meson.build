modules += {
  'xpu': {
    'sources': files(
      'backend.cpp',
      'copy.cpp',
      'cross.cpp',
      'deform_conv/columns.cpp',
      'deform_conv/driver.cpp',
      'device/card.cpp',
      'device/engine.cpp',
      'device/memory.cpp',
      'grid_sample.cpp',
      'max_pool.cpp',
      'max_unpool.cpp',
      'sampler.cpp',
      'upsample.cpp',
    ),
    'dependencies': host_threads,
    'override_options': light_optimization,
  },
}
