torch_bridge_header = files('torch/pyops_torch.h')
torch_bridge_sources = files(
  'torch/abi.cpp',
  'torch/operators.cpp',
  'torch/passes.cpp',
  'torch/replacement.cpp',
  'torch/run.cpp',
  'torch/tensors.cpp',
)
