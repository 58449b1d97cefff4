"""pyops.paddle beside Paddle's own operators: where they agree, and where they do not."""

from functools import partial

import numpy as np
import pytest

from tests.integrations.cases import DrawArrays
from tests.support.backends import peer
from tests.support.processes import run_python

from .support import as_tensors, differentiate, ops, paddle

F = paddle.nn.functional
ROW = np.array([[[[1.0, 2.0, 4.0, 8.0, 16.0]]]])
on_each_rank = pytest.mark.parametrize("dims", [2, 3])
on_each_alignment = pytest.mark.parametrize("align_corners", [False, True])


def assert_agree(ours, theirs, arrays, tolerance=1e-12):
    (value, grads), (expected, expected_grads) = (differentiate(f, arrays) for f in (ours, theirs))
    np.testing.assert_allclose(value, expected, rtol=0, atol=tolerance, strict=True)
    for name, grad in expected_grads.items():
        np.testing.assert_allclose(grads[name], grad, rtol=0, atol=tolerance, strict=True)


def slopes(function, arrays, name):
    """Paddle's grid_sample would crash if it were asked for the grid's gradient alone."""
    tensors = as_tensors(arrays)
    function(*tensors.values()).sum().backward()
    return tensors[name].grad.numpy()


@on_each_rank
@on_each_alignment
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample(dims, align_corners, mode, padding_mode):
    draw, options = DrawArrays(), (mode, padding_mode, align_corners)
    image, grid = draw.uniform(2, 3, *(4, 5, 6)[:dims]), draw.uniform(2, *[5] * dims, dims, scale=3)
    assert_agree(
        lambda *tensors: ops.grid_sample(*tensors, *options),
        lambda *tensors: F.grid_sample(*tensors, *options),
        {"image": image, "grid": grid},
    )


@pytest.mark.parametrize("padding_mode", ["border", "reflection"])
def test_the_slope_differs_on_the_outermost_centres(padding_mode):
    arrays = {"image": ROW, "grid": np.array([[[[-1.0, 0], [0, 0], [1, 0]]]])}
    ours, theirs = (
        slopes(partial(f, padding_mode=padding_mode, align_corners=True), arrays, "grid")
        for f in (ops.grid_sample, F.grid_sample)
    )
    assert ours[0, 0, :, 0].tolist() == [0, 8, 0]
    assert theirs[0, 0, :, 0].tolist() == [2, 8, -32]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("offset_groups", [1, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv2d(groups, offset_groups, masked):
    draw, window = DrawArrays(), ((2, 1), 1, (1, 2))
    arrays = {
        "image": draw.uniform(2, 4, 6, 7),
        "offset": draw.uniform(2, 12 * offset_groups, 3, 7, scale=3),
        "weight": draw.uniform(6, 4 // groups, 3, 2),
        "bias": draw.uniform(6),
    } | ({"mask": draw.uniform(2, 6 * offset_groups, 3, 7)} if masked else {})
    assert_agree(
        lambda *t: ops.deform_conv2d(*t[:4], *window, *t[4:]),
        lambda *t: paddle.vision.ops.deform_conv2d(*t[:4], *window, offset_groups, groups, *t[4:]),
        arrays,
    )


def test_the_slope_differs_for_a_tap_at_minus_one():
    offset = np.zeros((1, 2, 1, 5))
    offset[0, 1, 0, 0] = -1
    arrays = {"image": ROW, "offset": offset, "weight": np.ones((1, 1, 1, 1))}
    functions = ops.deform_conv2d, paddle.vision.ops.deform_conv2d
    assert [slopes(f, arrays, "offset")[0, 1, 0, 0] for f in functions] == [1, 0]


@on_each_rank
@on_each_alignment
@pytest.mark.parametrize("scale_factor", [None, 0.6, 1.1, 1.7, 2])
def test_upsample(dims, align_corners, scale_factor):
    """Paddle's weights are float32, whatever the image's type."""
    mode, size = ("bilinear", "trilinear")[dims - 2], None if scale_factor else (9, 4, 7)[:dims]
    options = {"size": size, "scale_factor": scale_factor, "align_corners": align_corners}
    assert_agree(
        partial(getattr(ops, f"upsample_{mode}"), **options),
        partial(F.interpolate, mode=mode, **options),
        {"image": DrawArrays().uniform(2, 2, *(4, 5, 6)[:dims])},
        tolerance=4e-6,
    )


def test_upsample_differs_for_an_axis_of_one_pixel():
    row, options = paddle.to_tensor(ROW), {"size": (1, 1), "align_corners": False}
    assert ops.upsample_bilinear(row, **options).item() == 4
    assert F.interpolate(row, mode="bilinear", **options).item() == 1


@on_each_rank
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)])
def test_pooling_and_unpooling(dims, window):
    image = DrawArrays().uniform(2, 2, *(5, 7, 5)[:dims])
    pools, unpools = ([getattr(m, f"max_{n}{dims}d") for m in (ops, F)] for n in ("pool", "unpool"))
    assert_agree(*[lambda x, pool=pool: pool(x, *window) for pool in pools], {"image": image})
    values, indices = pools[1](paddle.to_tensor(image), *window, return_mask=True)
    ours = pools[0](paddle.to_tensor(image), *window, return_indices=True)[1]
    assert (ours.dtype, indices.dtype) == (paddle.int64, paddle.int32)
    assert ours.tolist() == indices.tolist()
    assert_agree(
        *[lambda x, f=f: f(x, indices, *window, output_size=image.shape[2:]) for f in unpools],
        {"values": DrawArrays().uniform(*values.shape)},
    )


def test_pooling_differs_for_a_window_that_starts_in_the_padding():
    image, options = paddle.ones([1, 1, 5, 5]), {"padding": 1, "ceil_mode": True}
    assert [module.max_pool2d(image, 2, **options).shape[-1] for module in (ops, F)] == [3, 4]


@pytest.mark.parametrize("parts", [[1], [1, 1j]], ids=["real", "complex"])
def test_cross(parts):
    x, y = DrawArrays().uniform(2, 3, 4, 3, len(parts)) @ parts
    assert_agree(partial(ops.cross, axis=None), paddle.cross, {"x": x, "y": y})


def test_the_frameworks_share_a_process():
    """Paddle brings Intel's OpenMP, and PyTorch a copy of GNU's. The suite loads pyops first."""
    for name in ("jax", "torch"):
        peer(name)
    script = """
import paddle, torch, jax, numpy as np, pyops.jax, pyops.paddle, pyops.torch
x = np.ones((4, 4, 256, 256), "float32")
images = paddle.to_tensor(x), torch.tensor(x), jax.numpy.array(x)
for ops, image in zip((pyops.paddle, pyops.torch, pyops.jax), images):
    print(float(ops.resize(image @ image, 300).max()))
"""
    result = run_python("-c", script, OMP_NUM_THREADS="2", JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    assert [round(float(line)) for line in result.stdout.split()] == [256] * 3
