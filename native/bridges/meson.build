bridge_headers = files('jax/pyops_jax.h', 'torch/pyops_torch.h')
bridges = {
  'jax': files('jax/handler.cpp'),
  'torch': files(
    'torch/abi.cpp',
    'torch/operators.cpp',
    'torch/passes.cpp',
    'torch/replacement.cpp',
    'torch/run.cpp',
    'torch/tensors.cpp',
  ),
}
