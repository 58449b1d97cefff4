"""Calls that are large enough to be cut up, which must still give what the CPU does.

Copies of awkward arrays count against the workspace that guides the cuts, so each layout is cut in
its own way.
"""

import math

import pytest

import pyops
from tests.support.accuracy import FLOAT64_ERROR
from tests.support.backends import peer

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
    variants = [options]
    if "deterministic" in function.__kwdefaults__ and "deterministic" not in options:
        variants.append(options | {"deterministic": True})

    for layout in dense, strided, transposed:
        arranged = [layout(a) for a in arguments]
        for variant in variants:
            label = f"{function.__name__}, {layout.__name__}, {variant}"
            out = {name: layout(torch.full_like(t, math.nan)) for name, t in expected.items()}
            function(*arranged, **variant, out=out.get("output", out))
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
        ((1, 64, 48, 48, 48), (64, 1, 3, 3, 3), 1),  # and with narrow slabs
        ((8, 7, 700, 700), (7, 1, 1, 1), 9),  # the direct kernels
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


def test_a_large_batch_goes_in_rounds(dtype):
    """Tiles need several times the size of the images, which must not all be held at once."""
    image, offset = integers((64, 64, 96, 96), dtype), integers((64, 2, 96, 96), dtype)
    arrays = image, image, offset, integers((64, 64, 1, 1), dtype)
    grad = image.clone()
    options = {"needs": ("input", "offset"), "out": {"input": grad, "offset": offset.clone()}}
    workspace = workspace_of(pyops.deform_conv2d_backward, *arrays, **options, deterministic=True)
    assert workspace <= 8 * 3 * (image.numel() + offset.numel()) + 64e6


def test_many_channels_last_weights_take_the_same_kernels(dtype):
    """Their dense copy leaves no workspace to spare. Other kernels would round differently."""
    torch = peer("torch")
    like = {"device": "cuda", "dtype": getattr(torch, dtype)}
    image, offset = torch.randn(2, 2048, 5, 5, **like), torch.randn(2, 18, 3, 3, **like)
    weight, upstream = torch.randn(2048, 2048, 3, 3, **like), torch.randn(2, 2048, 3, 3, **like)
    results = []
    for form in weight, weight.contiguous(memory_format=torch.channels_last):
        out = {"weight": torch.empty_like(form)}
        pyops.deform_conv2d_backward(upstream, image, offset, form, needs="weight", out=out)
        results.append((pyops.deform_conv2d(image, offset, form), out["weight"]))
    assert all(a.equal(b) for a, b in zip(*results, strict=True))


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
    """Many indices are duplicates, so the inputs bid for the outputs."""
    values = integers(shape, dtype, 1, 1000)
    indices = integers(shape, "int64", 0, math.prod(shape[2:]) * kernel**2)
    large = check(pyops.max_unpool2d, values, indices, kernel_size=kernel, deterministic=True)
    check(pyops.max_unpool2d_backward, large, indices)
    check(pyops.max_pool2d, large, kernel_size=kernel)
