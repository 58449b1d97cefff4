if not add_languages('cuda', required: get_option('cuda'), native: false)
  subdir_done()
endif

cuda_sources = files(
  'backend.cpp',
  'clear.cu',
  'copy.cu',
  'cross.cu',
  'deform_conv/data_gradients.cu',
  'deform_conv/direct.cu',
  'deform_conv/dispatch.cpp',
  'deform_conv/forward.cu',
  'deform_conv/plan.cpp',
  'deform_conv/repack.cu',
  'deform_conv/spread_bands.cu',
  'deform_conv/weight_gradient.cu',
  'device.cpp',
  'grid_sample/dispatch.cpp',
  'grid_sample/few_points.cu',
  'grid_sample/nearest.cu',
  'grid_sample/nearest_sums.cu',
  'grid_sample/pixels.cu',
  'grid_sample/planes_backward.cu',
  'grid_sample/planes_forward.cu',
  'grid_sample/tiles.cu',
  'max_pool.cu',
  'max_unpool/backward.cu',
  'max_unpool/forward.cu',
  'memory.cpp',
  'probe.cu',
  'sum.cu',
  'upsample/backward.cu',
  'upsample/forward.cu',
)

cuda_args = [
  '--expt-relaxed-constexpr',
  '-Xcompiler=-fvisibility=hidden,-Wno-missing-field-initializers',
  '-Xfatbin=-compress-all',
]
foreach target : get_option('gpu_archs')
  arch = target.replace('-ptx', '')
  code = target.endswith('-ptx') ? 'compute_' : 'sm_'
  cuda_args += f'-gencode=arch=compute_@arch@,code=@code@@arch@'
endforeach

modules += {
  'cuda': {
    'sources': cuda_sources,
    'cuda_args': cuda_args,
    'dependencies': [dependency('cuda', modules: 'cudart_static'), dependency('dl')],
  },
}
