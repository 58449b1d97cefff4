"""The cases of the table, as PyTorch and torchvision compute them."""

import numpy as np

from tests.ops.cross.cases import Cross
from tests.ops.deform_conv.cases import DeformConv
from tests.ops.grid_sample.cases import GridSample
from tests.ops.max_pool.cases import MaxPool
from tests.ops.max_unpool.cases import MaxUnpool
from tests.ops.upsample.cases import Upsample
from tests.support.backends import peer
from tests.support.reference import per_axis


def is_expressible(case):
    """Tell whether PyTorch has the case's options, and defines its result as pyops does."""
    if case.dtype not in ("float32", "float64") or getattr(case, "needs", None):
        return False
    match case:
        case GridSample():
            return (
                case.coords == "normalized"
                and case.padding_mode in ("zeros", "border", "reflection")
                and not (case.hostile or case.shared or case.grid_dtype)
                and (case.mode != "bicubic" or len(case.size) == 2)
                and 0 not in (case.batch, case.channels, *case.out)
            )
        case DeformConv():
            plain = case.offsets == "random" and not (case.offset_dtype or case.weight_dtype)
            return plain and len(case.size) == 2 and case.batch > 0 and not case.allow_tf32
        case Upsample():
            return case.scales is None and case.batch * case.channels > 0
        case MaxPool():
            return case.channels > 0
        case MaxUnpool():
            return case.indices in ("window", "distinct") and (
                case.stride is case.output_size is None and case.padding == 0 and case.channels > 0
            )
        case Cross():
            same_rank = len(case.y_shape or case.shape) == len(case.shape)
            return same_rank and case.y_dtype is None and case.axis is not None


def _forward(case, tensors, options):
    torch = peer("torch")
    functional = torch.nn.functional
    match case:
        case GridSample():
            options = {name: options[name] for name in ("mode", "padding_mode", "align_corners")}
            return functional.grid_sample(**tensors, **options)
        case DeformConv():
            options = {n: per_axis(options[n], 2) for n in ("stride", "padding", "dilation")}
            return peer("torchvision").ops.deform_conv2d(**tensors, **options)
        case Upsample():
            mode = "bilinear" if len(case.input_size) == 2 else "trilinear"
            options = {name: options[name] for name in ("size", "scale_factor", "align_corners")}
            return functional.interpolate(**tensors, mode=mode, **options)
        case MaxPool():
            return getattr(functional, f"max_pool{len(case.size)}d")(**tensors, **options)
        case MaxUnpool():
            unpool = getattr(functional, f"max_unpool{len(case.size)}d")
            return unpool(tensors["input"], tensors["indices"].long(), case.kernel_size)
        case Cross():
            return torch.linalg.cross(tensors["x"], tensors["y"], dim=case.axis)


def torch_results(case):
    """Return PyTorch's output and gradients, by the names that the case's calls give them."""
    torch = peer("torch")
    forward, *_, backward = case.calls()
    tensors = {name: torch.tensor(array) for name, array in forward.arrays.items()}
    leaves = {name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
    output = _forward(case, tensors, forward.options)
    output.backward(torch.tensor(backward.arrays["grad_output"]))
    results = {"output": output.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}
    return {name: np.asarray(tensor) for name, tensor in results.items()}
