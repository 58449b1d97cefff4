"""A GPU call's workspace stays within twice its arguments and results in float32, plus 64 MB.

Copies of awkward arrays count, and leave so little that operators must work in pieces. The calls
here are large enough for that, and must still give what the CPU does with dense arrays.
"""

import math

import pytest

import pyops
from pyops._arrays import library_of
from pyops._backends import Context, Device
from pyops._core.plan import _Workspace
from pyops._library import lib, new_sized
from tests.support.accuracy import FLOAT64_ERROR
from tests.support.backends import peer
from tests.support.from_c import call_from_c

pytestmark = [
    pytest.mark.backends("cuda"),
    pytest.mark.usefixtures("backend", "gpu"),
    pytest.mark.parametrize("dtype", ["float16", "float32", "float64"]),
]


@pytest.fixture
def gpu():
    peer("torch").manual_seed(0)
    yield
    peer("torch").cuda.empty_cache()


def integers(shape, dtype, low=-1, high=2):
    """Small whole numbers, and halves of them as positions, make every sum exact."""
    torch = peer("torch")
    return torch.randint(low, high, shape, device="cuda").to(getattr(torch, dtype))


def dense(tensor):
    return tensor


def strided(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)


def transposed(tensor):
    backwards = list(range(tensor.ndim))[::-1]
    return tensor.permute(backwards).contiguous().permute(backwards)


def by_name(result):
    named = result._asdict() if hasattr(result, "_asdict") else {"output": result}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def bound_for(*tensors):
    return 2 * 4 * sum(t.numel() for t in tensors) + 64e6


def workspace_of(function, *arguments, **options):
    """Return the most that a call held at once from PyTorch's allocator."""
    cuda = peer("torch").cuda
    cuda.reset_peak_memory_stats()
    function(*arguments, **options)
    return cuda.max_memory_allocated() - cuda.memory_allocated()


def check(function, *arguments, exact=True, **options):
    """Call in each layout, with and without `deterministic`, and return the dense result."""
    torch = peer("torch")
    on_cpu = function(*(a.cpu() for a in arguments), **options, backend="cpu")
    expected = {name: tensor.cuda() for name, tensor in by_name(on_cpu).items()}
    bound = bound_for(*arguments, *expected.values())
    variants = [options]
    if "deterministic" in function.__kwdefaults__ and "deterministic" not in options:
        variants.append(options | {"deterministic": True})

    for layout in dense, strided, transposed:
        arranged = [layout(a) for a in arguments]
        for variant in variants:
            label = f"{function.__name__}, {layout.__name__}, {variant}"
            out = {name: layout(torch.full_like(t, math.nan)) for name, t in expected.items()}
            workspace = workspace_of(function, *arranged, **variant, out=out.get("output", out))
            assert workspace <= bound, label
            for name, right in expected.items():
                error = 0 if exact else FLOAT64_ERROR if right.dtype == torch.float64 else 1e-5
                rounding = 0 if exact else torch.finfo(right.dtype).eps
                close = out[name].isclose(right, rounding, error * right.abs().max().item())
                assert close.all(), f"{label}: {(~close).sum()} values of {name} are wrong"
    return expected.get("output")


@pytest.mark.parametrize("needs", [("input",), ("input", "grid")], ids="+".join)
@pytest.mark.parametrize(
    ("image", "grid"),
    [
        ((1, 1, 64, 64, 64), (1, 200, 200, 200, 3)),  # the points' lists in rounds
        ((1, 1, 160, 160, 160), (1, 240, 240, 240, 3)),  # and with no slices
        ((1, 1, 40, 40, 40), (16, 100, 100, 100, 3)),  # rounds that cut through grids
        ((5, 1, 40, 40, 40), (5, 110, 110, 110, 3)),  # the batch in halves
        ((33, 1, 40, 40, 40), (1, 100, 100, 100, 3)),  # a shared grid's gradient in groups
        ((3, 1, 40, 40, 40), (1, 200, 200, 200, 3)),  # and one image at a time
        ((3, 20, 64, 64), (1, 500, 500, 2)),
        ((48, 2, 64, 64), (1, 1000, 1000, 2)),
        ((4, 9, 1500, 1500), (4, 1, 400_000, 2)),  # copies that are padded to whole quads
        ((1, 9, 64, 64), (2, 1, 3_000_000, 2)),  # and of the upstream gradient
        ((4_000_000, 1, 2, 2), (4_000_000, 1, 1, 2)),  # more tiles than points
    ],
    ids=str,
)
def test_grid_sample(image, grid, needs, dtype):
    arrays = integers(image, dtype), integers(grid, dtype, -2, 2 * image[-1] + 2) / 2
    upstream = integers(check(pyops.grid_sample, *arrays, coords="pixel").shape, dtype)
    check(pyops.grid_sample_backward, upstream, *arrays, coords="pixel", needs=needs)


@pytest.mark.parametrize(
    ("image", "weight", "stride"),
    [
        ((7, 128, 128, 128), (128, 128, 3, 3), 1),  # some images at a time
        ((64, 64, 112, 112), (64, 1, 3, 3), 2),  # merged groups
        ((64, 3, 256, 256), (16, 3, 1, 1), 4),  # octets that are mostly padding
        ((4096, 256, 1, 1), (256, 256, 1, 1), 1),  # copies that are mostly border
        ((16, 32, 16, 32, 32), (8, 32, 3, 3, 3), 2),  # the gradients of offsets, in parts
        ((1, 64, 48, 48, 48), (64, 1, 3, 3, 3), 1),  # too many such parts for one pass
        ((8, 7, 700, 700), (7, 1, 1, 1), 9),  # the direct kernels, with some sums at a time
        ((1, 2048, 7, 7), (2048, 2048, 3, 3), 1),  # weights and little else
    ],
    ids=str,
)
def test_deform_conv(image, weight, stride, dtype):
    kernel, name = weight[2:], f"deform_conv{len(image) - 2}d"
    size = [(n - k) // stride + 1 for n, k in zip(image[2:], kernel, strict=True)]
    offset = integers((image[0], len(kernel) * math.prod(kernel), *size), dtype, -4, 5) / 2
    arrays = integers(image, dtype), offset, integers(weight, dtype)
    options = {"stride": stride, "exact": False}
    upstream = integers(check(getattr(pyops, name), *arrays, **options).shape, dtype)
    check(getattr(pyops, f"{name}_backward"), upstream, *arrays, **options)


@pytest.mark.parametrize(
    ("large", "small"),
    [
        ((2, 200, 200, 200), (190, 190, 190)),  # no room for any sums
        ((2, 3000, 2000), (2900, 2100)),
        ((1, 2, 3000, 3000), (2, 2900, 3100)),
        ((1, 300, 300, 300), (290, 20, 290)),  # room only if a certain axis goes first
        ((2, 300, 300, 300), (299, 299, 2)),
        ((1, 30, 3000, 300), (300, 2900, 2)),
        ((2, 300, 300, 300), (2, 2, 2)),
    ],
    ids=str,
)
def test_upsample(large, small, dtype):
    name = "upsample_bilinear" if len(small) == 2 else "upsample_trilinear"
    shape, options = (1, large[0], *small), {"align_corners": False, "exact": False}
    upstream = check(getattr(pyops, name), integers(shape, dtype), size=large[1:], **options)
    backward = getattr(pyops, f"{name}_backward")
    check(backward, integers(upstream.shape, dtype), input_shape=shape, **options)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((4, 32, 128, 128), 4), ((3, 7, 200, 200), 8), ((2, 2, 3_000_000, 1), 1)],
    ids=str,
)
def test_max_unpool(shape, kernel, dtype):
    """Many indices are duplicates, so the inputs bid for some of the outputs at a time."""
    values = integers(shape, dtype, 1, 1000)
    indices = integers(shape, "int64", 0, math.prod(shape[2:]) * kernel**2)
    large = check(pyops.max_unpool2d, values, indices, kernel_size=kernel, deterministic=True)
    check(pyops.max_unpool2d_backward, large, indices)
    check(pyops.max_pool2d, large, kernel_size=kernel)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5000, 1, 3), (4001, 3)),
        ((2, 3000, 1, 3), (1, 1, 3000, 3)),
        ((4, 2000, 2000, 3), (1, 2000, 1, 3)),
    ],
    ids=str,
)
def test_cross(shapes, dtype):
    x, y = (integers(shape, dtype) for shape in shapes)
    check(pyops.cross_backward, integers(check(pyops.cross, x, y).shape, dtype), x, y)


def check_from_host(function, *tensors):
    """Call `cross` or its backward pass as C does: only then can host arrays have an allocator."""
    library, device = library_of(tensors[0]), Device("cuda", 0)
    context = Context(device)
    allocator = _Workspace(context, library, device)
    given = [t for t in tensors if t is not None]
    options = new_sized("pyops_cross_options", False, 1)
    workspace = workspace_of(call_from_c, context, function, options, *tensors)
    allocator.settle()
    assert workspace <= bound_for(*given) + sum(t.nbytes for t in given)


def test_host_arrays_in_another_order(dtype):
    """The device turns them in what room the other copies leave."""
    torch = peer("torch")
    large, image, column, vector = (
        integers(shape, dtype).cpu()
        for shape in [(33, 3, 501, 500), (1, 3, 501, 500), (33, 3, 501, 1), (33, 3, 1, 1)]
    )
    large = large.contiguous(memory_format=torch.channels_last)
    expected = pyops.cross_backward(large, image, vector, axis=1, needs=("x",), backend="cpu").x
    grad = torch.full_like(image, math.nan)
    check_from_host(lib.pyops_cross_backward, large, image, vector, grad, None)
    assert grad.equal(expected)

    check_from_host(lib.pyops_cross, image, column, large)
    assert large.equal(pyops.cross(image, column, axis=1, backend="cpu"))
