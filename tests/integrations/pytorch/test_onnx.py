"""Exported models hold only ONNX's own operators, and give our values in ONNX Runtime."""

import re
from functools import partial

import pytest

from tests.support.backends import peer

from .support import Draw, ops, torch

onnx, onnxruntime = peer("onnx"), peer("onnxruntime")
peer("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Calls(torch.nn.Module):
    """Makes several calls on the same tensors, since each export takes a second or so."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.layers = torch.nn.ModuleList(f for f in functions if isinstance(f, torch.nn.Module))

    def forward(self, *tensors):
        results = [function(*tensors) for function in self.functions]
        return tuple(
            t for result in results for t in (result if type(result) is tuple else [result])
        )


def grid_sample(new):
    def shared(image, grid, *_):
        return ops.grid_sample(image[:1], grid), ops.grid_sample(image, grid[:1], "linear")

    calls = [
        lambda image, grid, *_, how=(mode, padding, corners): ops.grid_sample(image, grid, *how)
        for mode in ("bilinear", "nearest", "cubic")
        for padding, corners in (("zeros", True), ("constant", False), ("reflection", False))
    ]
    calls += [shared, lambda image, grid, *_: ops.grid_sample(image, grid, padding_mode="border")]
    calls += [lambda *tensors: ops.grid_sample(*tensors[2:], padding_mode="border")]
    return calls, (new(2, 3, 5, 6), new(2, 4, 3, 2), new(1, 2, 3, 4, 5), new(1, 2, 3, 2, 3))


def warp(new):
    def near_identity(offsets):
        return torch.eye(*offsets.shape[-2:]) + 0.05 * offsets

    def plane(image, offsets, rows=2, **options):
        return ops.warp(image, near_identity(offsets[:, :rows, :3]), **options)

    calls = [
        plane,
        partial(plane, rows=3, size=(4, 7), padding_mode="border"),
        partial(plane, coords="normalized", mode="bicubic"),
        partial(plane, coords="normalized", size=(1, 3), align_corners=True),
        partial(plane, padding_mode="reflection", align_corners=True),
        lambda image, offsets: plane(image[:1], offsets, mode="nearest", ties="even"),
        lambda image, offsets: plane(image[:, 0], offsets, layout="NHW"),
        lambda image, offsets: ops.warp(image[0], near_identity(offsets[0, :2, :3]), layout="HWC"),
        lambda image, offsets: ops.warp(image[0], near_identity(offsets[0]), layout="DHW"),
    ]
    return calls, (new(2, 3, 5, 6), new(2, 3, 4))


def deform_conv(new):
    layer = ops.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)
    calls = [
        layer,
        lambda image, offset, _: ops.deform_conv2d(
            image, offset, layer.weight, None, (2, 1), (1, 0), (1, 2)
        ),
    ]
    return calls, (new(2, 4, 7, 6), new(2, 24, 4, 4), new(2, 12, 4, 4))


def deform_attention(new):
    shapes = [(3, 4), (2, 2)]

    def by_point(value, locations, weights, points=(4, 2), **options):
        flat = locations.flatten(3, 4), weights.flatten(3)
        return ops.deform_attention(value, shapes, *flat, points=points, **options)

    calls = [
        lambda value, *rest: ops.deform_attention(value, shapes, *rest),
        partial(by_point, softmax=True),
        partial(by_point, mode="discrete"),
        partial(by_point, mode="discrete", points=(6, 0)),
        partial(by_point, points=(0, 6)),
    ]
    return calls, (new(2, 16, 2, 3), new(2, 5, 2, 2, 3, 2), new(2, 5, 2, 2, 3))


def upsample(new):
    rules = [{"size": (40, 1)}, {"scale_factor": (1.16, 1.1)}, {"scales": (1.16, 0.5)}]
    calls = [
        partial(ops.upsample_bilinear, **rule, align_corners=corners)
        for rule in rules
        for corners in (True, False)
    ]
    calls += [lambda image: ops.upsample_trilinear(image[None], None, 1.5, False)]
    return calls, (new(1, 2, 25, 6),)


def resize(new):
    calls = [
        partial(ops.resize, size=(7, 9), mode=mode, antialias=antialias)
        for mode in ("linear", "cubic")
        for antialias in (True, False)
    ]
    calls += [
        partial(ops.resize, size=(7, 9), mode="nearest"),
        partial(ops.resize, scale_factor=2, mode="nearest-exact"),
        partial(ops.resize, size=5, mode="cubic", align_corners=True, antialias=False),
        lambda image: ops.resize(image[0].movedim(0, -1), scale_factor=0.5, layout="HWC"),
        lambda image: ops.resize(image[0, 0], (11, 4), layout="HW"),
        # These factors double the width of 8, or leave it as it is.
        partial(ops.resize, scale_factor=2.0625, mode="nearest"),
        partial(ops.resize, scale_factor=2.0625, mode="nearest-exact"),
        *(
            partial(ops.resize, scale_factor=1.0625, mode=mode, antialias=antialias)
            for mode, antialias in (("cubic", False), ("cubic", True), ("linear", False))
        ),
    ]
    return calls, (new(1, 2, 25, 8),)


def pooling(new):
    def there_and_back(x, dims, *window):
        values, indices = getattr(ops, f"max_pool{dims}d")(x, *window, return_indices=True)
        unpool = getattr(ops, f"max_unpool{dims}d")
        return values, indices, unpool(values, indices, *window, output_size=(4, 7, 6)[-dims:])

    calls = [
        lambda x: there_and_back(x, 2, 3, 2, 1),
        lambda x: there_and_back(x[0], 2, 2),
        lambda x: there_and_back(x[None], 3, 2),
        lambda x: ops.max_pool2d(x, 2, 2, 0, 2, ceil_mode=True),
    ]
    return calls, (new(2, 4, 7, 6),)


def cross(new):
    calls = [ops.cross, partial(ops.cross, axis=None), lambda x, y: ops.cross(x, y[0, 0])]
    calls += [lambda x, y: ops.cross(x, y[0, 0], axis=0)]
    return calls, (new(3, 4, 3), new(3, 1, 3))


def export(calls, tensors, path, dynamo, **options):
    model = Calls(*calls).eval()
    torch.onnx.export(model, tensors, path, dynamo=dynamo, opset_version=20, **options)
    return model


def check(model, tensors, path):
    assert {node.domain for node in onnx.load(path).graph.node} <= {"", "ai.onnx"}
    session = onnxruntime.InferenceSession(path)
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    for actual, expected in zip(session.run(None, feed), model(*tensors), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=0, atol=2e-5)


def maker():
    draw = Draw(dtype=torch.float32)
    return lambda *shape: draw.uniform(*shape).detach()


@each_exporter
@pytest.mark.parametrize(
    "case", [grid_sample, warp, deform_attention, deform_conv, resize, upsample, pooling, cross]
)
def test_values(case, dynamo, tmp_path):
    new, path = maker(), tmp_path / "model.onnx"
    calls, tensors = case(new)
    model = export(calls, tensors, path, dynamo)
    check(model, [new(*tensor.shape) for tensor in tensors], path)


def test_dynamic_shapes(tmp_path):
    new, path = maker(), tmp_path / "model.onnx"
    calls = [
        ops.grid_sample,
        lambda image, grid: ops.upsample_bilinear(image, grid.shape[1:3]),
        lambda image, grid: ops.upsample_bilinear(image, None, 2, align_corners=False),
    ]
    free = torch.export.Dim.DYNAMIC
    axes = ({0: free, 2: free, 3: free}, {0: free, 1: free, 2: free})
    tensors = (new(2, 3, 5, 6), new(2, 7, 8, 2))
    model = export(calls, tensors, path, True, dynamic_shapes=(axes,))
    check(model, (new(3, 3, 9, 4), new(3, 5, 11, 2)), path)


@pytest.mark.parametrize("batch", [1, 2])
def test_dynamic_axes_of_the_torchscript_exporter(batch, tmp_path):
    new, path = maker(), tmp_path / "model.onnx"
    attention = ops.DeformAttention(6, 1, 2, 2).requires_grad_(False)
    convolution = ops.DeformConv2d(6, 2, 1).requires_grad_(False)

    def attend(image, grid):
        pixels = image.flatten(2).transpose(1, 2)
        return attention(pixels, pixels[:, :, None, :2], pixels[:, :6], [(2, 3)])

    calls = [
        ops.grid_sample,
        attend,
        lambda image, _: convolution(image, image[:, :2]),
        lambda image, _: ops.upsample_bilinear(image, 7),
        lambda image, _: ops.upsample_bilinear(image, None, 1.16),  # 25 gives 28, or 29 in float32
        lambda image, _: ops.upsample_bilinear(image, None, 2, align_corners=False),
        # These double the example's sizes, or keep them, but not the later height.
        lambda image, _: ops.resize(image, None, 2.0625, "nearest"),
        lambda image, _: ops.upsample_bilinear(image, None, (1.125, 1), align_corners=False),
        lambda image, _: ops.max_unpool2d(*ops.max_pool2d(image, 2, return_indices=True), 2),
    ]
    axes = {"image": [0, 2, 3], "grid": [0, 1, 2]}
    tensors = (new(batch, 6, 5, 6), new(batch, 7, 8, 2))
    model = export(calls, tensors, path, False, input_names=list(axes), dynamic_axes=axes)
    check(model, (new(3, 6, 25, 4), new(3, 5, 11, 2)), path)
    check(model, (new(3, 6, 5, 6), new(1, 5, 11, 2)), path)


@each_exporter
def test_an_example_of_one_image_does_not_hide_what_is_shared(dynamo, tmp_path):
    new, path = maker(), tmp_path / "model.onnx"
    calls = [
        lambda batch, one: ops.cross(batch[..., :3], one[..., 2:]),
        lambda batch, one: ops.warp(batch, one[:, 0, :2, :3]),
        lambda batch, one: ops.warp(one, batch[:, 0, :2, :3]),
        lambda batch, one: ops.grid_sample(batch, one[..., :2]),
        lambda batch, one: ops.grid_sample(one, batch[..., :2]),
        lambda batch, _: ops.grid_sample(batch, batch[..., :2]).reshape(batch.shape[0], -1),
    ]
    axes = {"input_names": ["batch", "one"], "dynamic_axes": {"batch": [0]}}
    if dynamo:
        axes = {"dynamic_shapes": (({0: torch.export.Dim.DYNAMIC}, None),)}
    model = export(calls, (new(1, 2, 4, 5), new(1, 2, 4, 5)), path, dynamo, **axes)
    check(model, (new(3, 2, 4, 5), new(1, 2, 4, 5)), path)


@each_exporter
def test_volumes_that_only_the_standard_has(dynamo, tmp_path):
    """ONNX Runtime has neither kernel, so the nodes are checked against the standard."""
    new, path = maker(), tmp_path / "model.onnx"
    layer = ops.DeformConv3d(2, 3, 2, padding=(1, 0, 0))
    calls = [lambda x, offset, grid: (layer(x, offset), ops.grid_sample(x, grid, "cubic"))]
    layer.requires_grad_(False)
    tensors = (new(1, 2, 3, 4, 5), new(1, 24, 4, 3, 4), new(1, 2, 2, 2, 3))
    model = export(calls, tensors, path, dynamo)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    assert {"DeformConv", "GridSample"} <= {node.op_type for node in graph.node}
    for output, expected in zip(graph.output, model(*tensors), strict=True):
        assert [d.dim_value for d in output.type.tensor_type.shape.dim] == list(expected.shape)


@each_exporter
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"padding_mode": "wrap"}, "padding_mode='wrap'"),
        ({"coords": "pixel"}, "coords='pixel'"),
        ({"padding_mode": "constant", "fill_value": 2}, "fill_value=2"),
        ({"padding_mode": "constant", "fill_value": [2]}, "fill_value=(2,)"),
        ({"mode": "nearest", "ties": "up"}, "ties='up'"),
        ({"mode": "spline"}, "mode='spline'"),
    ],
)
def test_an_option_that_onnx_lacks_is_named(options, named, dynamo, tmp_path):
    new = maker()
    tensors = (new(1, 1, 4, 4), new(1, 2, 2, 2))
    with pytest.raises(RuntimeError, match=f"ONNX has no {re.escape(named)}"):
        export([partial(ops.grid_sample, **options)], tensors, tmp_path / "model.onnx", dynamo)


@each_exporter
@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: ops.max_pool2d(x.int(), 2), "pooling of torch.int32"),
        (
            lambda x: ops.resize(x[0, :, :1, :1].expand(1, 1, 11_999_998), scale_factor=1.5),
            "float32 scale that takes 11999998 pixels to 17999997",
        ),
        (lambda x: ops.resize(x, None, 1.1, "cubic", antialias=False), "cubic scale_factor"),
    ],
    ids=["integers", "long", "same size"],
)
def test_a_call_that_onnx_lacks_is_named(call, named, dynamo, tmp_path):
    with pytest.raises(RuntimeError, match=f"ONNX has no {named}"):
        export([call], (maker()(1, 1, 4, 4),), tmp_path / "model.onnx", dynamo)


@each_exporter
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.resize(x, 3, mode="nearest_exact"), "resize: mode .*'nearest_exact'"),
        (lambda x: ops.warp(x, x[0, 0, :2, :3], coords="pixels"), "warp: coords .*'pixels'"),
    ],
    ids=["resize", "warp"],
)
def test_a_misspelt_option_is_not_exported_as_another(call, message, dynamo, tmp_path):
    with pytest.raises((RuntimeError, ValueError), match=message):
        export([call], (maker()(1, 1, 4, 4),), tmp_path / "model.onnx", dynamo)
