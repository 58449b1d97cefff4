"""The operators in ONNX's own terms, for `torch.onnx.export`.

Where PyTorch's exporters already translate an operator with the same values, that one is called.
Resize and DeformConv are written as nodes: PyTorch has no deformable convolution, and its
translation of `interpolate` differs where an axis shrinks to one pixel.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyops._core.layout import spatial_size
from pyops._core.options import checked
from pyops._core.record import Arrays, Options, Pass

_MODES = {"linear": "bilinear", "trilinear": "bilinear", "cubic": "bicubic"}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Dynamo, which the exporter tries second, would answer no by itself."""
    return torch.onnx.is_in_onnx_export()


def _lacks(operator: str, what: str) -> NoReturn:
    raise NotImplementedError(f"{operator}: cannot be exported, since ONNX has no {what}")


def _node(
    name: str, inputs: Sequence[Tensor | None], shape: Sequence[int], **attributes: Any
) -> Tensor:
    """Emit a node whose result has the dtype of its first input."""
    first: Any = inputs[0]
    if not torch._C._is_tracing():
        return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=first.dtype, shape=shape)

    # The TorchScript exporter takes a node from a Function, with each attribute's type in its name.
    letters = {str: "s", float: "f"}
    typed = {f"{key}_{letters.get(type(v), 'i')}": v for key, v in attributes.items()}

    lengths = [int(n) for n in shape]

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Any) -> Any:
            return tensors[0].new_zeros(lengths)

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            return graph.op(name, *(absent if v is None else v for v in values), **typed)

    result: Tensor = Node.apply(*inputs)
    return result


def _as_batch(
    translation: Callable[..., Tensor], shape: Sequence[int], input: Tensor, layout: str | None
) -> Tensor:
    """Call translation(shape, input) in the layout (N, C, ...), the only one that runtimes have."""
    names = layout or "NC"
    last = layout is not None and layout.endswith("C")
    image = input.movedim(input.ndim - 1, int("N" in names)) if last else input
    planes = []
    for position, axis in enumerate("NC"):
        planes.append(shape[names.index(axis)] if axis in names else 1)
        image = image if axis in names else image.unsqueeze(position)
    result = translation((*planes, *spatial_size(tuple(shape), layout)), image)
    for position, axis in ((1, "C"), (0, "N")):
        result = result if axis in names else result.select(position, 0)
    return result.movedim(int("N" in names), input.ndim - 1) if last else result


def _shared_with(tensor: Tensor, other: Tensor) -> Tensor:
    """Repeat a batch of 1 for that of `other`. In the example, a dynamic batch may be 1 too."""
    own, theirs = tensor.shape[0], other.shape[0]
    if torch._C._is_tracing():  # ONNX's Expand keeps a batch that turns out to be the larger.
        return tensor.expand(theirs if own <= theirs else own, *tensor.shape[1:])
    return tensor.expand(torch.sym_max(own, theirs), *tensor.shape[1:])


def _grid_sample(
    shape: Sequence[int],
    input: Tensor,
    grid: Tensor,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    coords: str,
    fill_value: Any,
    fill_values: Sequence[float] | None = None,
    ties: str | None = None,
    caller: str = "grid_sample",
    **_: Any,
) -> Tensor:
    mode = _MODES.get(mode, mode)
    if mode == "spline":
        _lacks(caller, f"{mode=}")
    if padding_mode == "constant":
        zeros, fill_value = not any(fill_values or [fill_value]), fill_values or fill_value
        padding_mode = "zeros" if zeros else _lacks(caller, f"{fill_value=}")
    if mode == "nearest" and ties == "up":
        _lacks(caller, f"{ties=}")
    if padding_mode == "wrap" or coords != "normalized":
        _lacks(caller, f"{padding_mode=}" if padding_mode == "wrap" else f"{coords=}")
    if not input.is_floating_point():
        _lacks(caller, f"rounding of an input of {input.dtype}")
    images, points = _shared_with(input, grid), _shared_with(grid, input)
    if (mode, input.ndim) == ("bicubic", 5):  # PyTorch has no such kernel.
        options = {"padding_mode": padding_mode, "align_corners": int(align_corners)}
        shape = (images.shape[0], *shape[1:])
        return _node("GridSample", (images, points), shape, mode="cubic", **options)
    wider = torch.promote_types(input.dtype, grid.dtype)
    sampled = functional.grid_sample(
        images.to(wider), points.to(wider), mode, padding_mode, align_corners
    )
    return sampled.to(input.dtype)


def _grid_of(
    matrix: Tensor, old: Sequence[int], new: Sequence[int], coords: str, align_corners: bool
) -> Tensor:
    """Return the normalized grid of a warp from an image of size `old` to one of size `new`."""

    def normalized(pixels: Tensor, length: Any) -> Tensor:
        n = torch.full((), length, dtype=pixels.dtype, device=pixels.device)
        return (2 * pixels - (n - 1)) / ((n - 1).clamp(min=1) if align_corners else n)

    matrix = matrix.reshape(-1, *matrix.shape[-2:]).to(
        torch.promote_types(matrix.dtype, torch.float)
    )
    axes = [torch.arange(n, device=matrix.device).to(matrix.dtype) for n in new]
    if coords == "normalized":
        axes = list(map(normalized, axes, new))
    outputs = torch.meshgrid(*axes, indexing="ij")[::-1]
    points = torch.stack([*outputs, torch.ones_like(outputs[0])], -1).flatten(0, -2)
    inputs = list((matrix @ points.T).unbind(1))
    if len(inputs) > len(new):
        inputs = [numerator / inputs[-1] for numerator in inputs[:-1]]
    if coords == "pixel":
        inputs = list(map(normalized, inputs, old[::-1]))
    return torch.stack(inputs, -1).reshape(-1, *new, len(new))


def _warp(
    shape: Sequence[int],
    input: Tensor,
    matrix: Tensor,
    coords: str,
    align_corners: bool,
    layout: str | None,
    **options: Any,
) -> Tensor:
    # In pixels it only places the mirrors, and on an axis of one pixel it would lose the position.
    corners = align_corners and (coords == "normalized" or options["padding_mode"] == "reflection")

    def sample(shape: Sequence[int], image: Tensor) -> Tensor:
        grid = _grid_of(matrix, image.shape[2:], shape[2:], coords, corners)
        how = {**options, "coords": "normalized", "align_corners": corners, "caller": "warp"}
        return _grid_sample(shape, image, grid, **how)

    return _as_batch(sample, shape, input, layout)


def _deform_attention(
    shape: Sequence[int],
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Sequence[int],
    points: Sequence[int] | None,
    mode: str,
    softmax: bool,
    **_: Any,
) -> Tensor:
    """Sample each level, with the heads as a batch of images."""
    sizes = list(zip(shapes[::2], shapes[1::2], strict=True))
    if points is None:
        points = [int(weights.shape[4])] * len(sizes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in sizes], -1)
    places = locations.transpose(1, 2).flatten(0, 1).split(list(points), 2)
    samples = []
    for level, place, count, (height, width) in zip(levels, places, points, sizes, strict=True):
        if count == 0 and any(points):  # The exporters stumble over empty tensors.
            continue
        if mode == "discrete":
            x, y = (
                (place[..., axis] * n + 0.5).clamp(0, n - 1).long()
                for axis, n in enumerate((width, height))
            )
            pixels = (y * width + x).flatten(1)[:, None].expand(-1, level.shape[1], -1)
            samples.append(level.gather(2, pixels).reshape(*level.shape[:2], *x.shape[1:]))
        else:
            image = level.reshape(*level.shape[:2], height, width).to(place.dtype)
            samples.append(functional.grid_sample(image, 2 * place - 1, align_corners=False))
    weights = (weights.softmax(-1) if softmax else weights).transpose(1, 2).flatten(0, 1)
    sums = (torch.cat(samples, -1) * weights[:, None]).sum(-1).to(value.dtype)
    return sums.reshape(value.shape[0], shape[2], -1).transpose(1, 2)


def _deform_conv(
    shape: Sequence[int],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    **_: Any,
) -> Tensor:
    kernel = [int(size) for size in weight.shape[2:]]
    inputs = [t if t is None else t.to(input.dtype) for t in (input, weight, offset, bias, mask)]
    return _node(
        "DeformConv",
        inputs,
        shape,
        kernel_shape=kernel,
        strides=list(stride),
        pads=[*padding, *padding],
        dilations=list(dilation),
        group=int(input.shape[1]) // int(weight.shape[1]),
        offset_group=int(offset.shape[1]) // (len(kernel) * int(np.prod(kernel))),
    )


def _single_scale(scale: float, old: int, new: int) -> float:
    """Return a float32 scale that gives our size. The product is off by three roundings at most."""
    for ulps in (0, -1, 1, -2, 2, -3, 3):
        single = np.float32(scale) + ulps * np.spacing(np.float32(scale))
        if int(np.float32(old) * single) == new:
            return float(single)
    _lacks("resize", f"float32 scale that takes {old} pixels to {new}; give a size")


def _axis_scale(attributes: Options, scale: float, old: Any, new: Any) -> Tensor | float:
    """Follow the special cases of `resize`, in which an axis is copied or just doubled."""
    if isinstance(old, torch.SymInt):
        return scale
    single = _single_scale(scale, int(old), int(new))
    keeps_its_step = attributes["mode"] == "cubic" and "antialias" not in attributes and old > 1
    whole = 2 if attributes.get("nearest_mode") == "floor" and new > old else 1
    if keeps_its_step or single == whole or new != whole * old:
        return single
    # Traced sizes may be dynamic, and then need not be such a case.
    return torch.where(new == whole * old, whole, single) if torch.is_tensor(old) else whole


def _resize_node(
    shape: Sequence[int], input: Tensor, factors: Sequence[float] | None, **attributes: Any
) -> Tensor:
    if factors is None:
        lengths = [torch.full((1,), n, dtype=torch.int64) for n in shape]
        return _node("Resize", [input, None, None, torch.cat(lengths)], shape, **attributes)
    axes = [*zip(factors, input.shape[2:], shape[2:], strict=True)]
    scales = [1, 1, *(_axis_scale(attributes, *axis) for axis in axes)]
    # ONNX Runtime copies an image that keeps its size, whatever the scales.
    kept = all(not isinstance(old, torch.SymInt) and old == new for _, old, new in axes)
    if kept and any(scale != 1 for scale in scales):
        _lacks("resize", "cubic scale_factor that leaves every size as it was")
    if any(map(torch.is_tensor, scales)):
        given = torch.stack([torch.as_tensor(scale, dtype=torch.float32) for scale in scales])
    else:
        given = torch.tensor(scales, dtype=torch.float32)
    return _node("Resize", [input, None, given], shape, **attributes)


def _upsample(
    shape: Sequence[int],
    input: Tensor,
    scale_factor: Sequence[float] | None,
    scales: Sequence[float] | None,
    align_corners: bool,
    **_: Any,
) -> Tensor:
    factors = None if align_corners else scale_factor or scales
    return _resize_node(shape, input, factors, **_filter("linear", align_corners, False))


def _filter(mode: str, align_corners: bool, antialias: bool) -> dict[str, Any]:
    """Return the attributes of a Resize node."""
    rule = "align_corners" if align_corners else "asymmetric" if mode == "nearest" else "half_pixel"
    common = {"coordinate_transformation_mode": rule}
    if mode in ("nearest", "nearest-exact"):
        rounding = "floor" if mode == "nearest" else "round_prefer_ceil"
        return {"mode": "nearest", "nearest_mode": rounding, **common}
    if mode in ("area", "lanczos", "spline"):
        _lacks("resize", f"{mode=}")
    if antialias and align_corners:
        _lacks("resize", "antialiasing with align_corners")
    smooth = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5} if antialias else {}
    return {"mode": "cubic" if mode.endswith("cubic") else "linear", **common, **smooth}


def _resize(
    shape: Sequence[int],
    input: Tensor,
    scale_factor: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
    layout: str | None,
    **_: Any,
) -> Tensor:
    attributes = _filter(mode, align_corners, antialias)
    if not input.is_floating_point() and attributes["mode"] != "nearest":
        _lacks("resize", f"rounding of an input of {input.dtype}")
    factors = None if align_corners else scale_factor
    return _as_batch(partial(_resize_node, factors=factors, **attributes), shape, input, layout)


def _max_pool(shape: Sequence[int], input: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    if not input.is_floating_point():
        _lacks(f"max_pool{len(options['stride'])}d", f"pooling of {input.dtype}")
    names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    pool = functional.max_pool2d if len(options["stride"]) == 2 else functional.max_pool3d
    batched = input if input.ndim == len(options["stride"]) + 2 else input[None]
    values, indices = pool(batched, **{name: options[name] for name in names}, return_indices=True)
    return (values, indices) if batched is input else (values[0], indices[0])


def _max_unpool(
    shape: Sequence[int], input: Tensor, indices: Tensor, kernel_size: Sequence[int], **_: Any
) -> Tensor:
    first = len(shape) - len(kernel_size)
    planes = input.new_zeros(shape).flatten(first)
    return planes.scatter(first, indices.flatten(first).long(), input.flatten(first)).view(shape)


def _cross(shape: Sequence[int], x: Tensor, y: Tensor, axis: int, **_: Any) -> Tensor:
    result: Tensor = torch.linalg.cross(x, y, dim=axis)
    return result


_TRANSLATIONS: Mapping[str, Callable[..., Any]] = {
    "cross": _cross,
    "deform_attention": _deform_attention,
    "deform_conv": _deform_conv,
    "grid_sample": _grid_sample,
    "max_pool": _max_pool,
    "max_unpool": _max_unpool,
    "resize": _resize,
    "upsample": _upsample,
    "warp": _warp,
}


class _TracedSize(Tensor):
    """A size under the TorchScript exporter, which shape rules can scale.

    It is a float64 vector of length 1, because that exporter multiplies scalars in float32.
    """

    def __trunc__(self) -> Tensor:
        return self.long()


def _result_shape(step: Pass, tensors: Arrays, options: Options) -> Sequence[Any]:
    """Apply the shape rule so that dynamic axes stay dynamic."""

    def size(n: Any) -> Any:
        return n.double()[None].as_subclass(_TracedSize) if isinstance(n, Tensor) else n

    # A rule that broadcasts compares sizes with 1, and so would fix a dynamic one that is 1 in the
    # example. These translations do their own broadcasting.
    if step.name == "cross":
        return ()
    shapes = {name: None if t is None else tuple(map(size, t.shape)) for name, t in tensors.items()}
    if step.name in ("grid_sample", "warp") and (options.get("layout") or "N").startswith("N"):
        shapes["input"] = (1, *map(size, tensors["input"].shape[1:]))
    shape = step.operator.shape(**shapes, **options)
    return [n.as_subclass(Tensor).long()[0] if isinstance(n, Tensor) else n for n in shape]


def translate(step: Pass, tensors: Arrays, options: Options) -> tuple[Tensor, ...]:
    """Stand in for a pass while a model is exported, and return its results."""
    if step.name not in _TRANSLATIONS:
        _lacks(step.title(options), "such operator")
    for parameter in step.parameters:  # No call follows that would refuse an unknown word.
        if parameter.words and (word := options[parameter.name]) is not None:
            checked(step.title(options), parameter.name, parameter.converter(), word)
    if options.get("masked") is False:
        tensors = {**tensors, "mask": None}
    shape = _result_shape(step, tensors, options)
    results = _TRANSLATIONS[step.name](shape, **tensors, **options)
    return results if isinstance(results, tuple) else (results,)
