"""`pyops check`: does every backend of this installation give the same answers?

Each runs every operator in float32, and is compared with float64 on the CPU, whose kernels are
separate code. That reference is in turn held to the identity <f(x), g> = <x, backward(g)>.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pyops
from pyops._arrays.view import Array
from pyops._backends import BACKENDS

# Relative to the largest value. float32 coordinates account for most of it.
TOLERANCE = 1e-4


class Case(NamedTuple):
    name: str
    arrays: list[Array]
    """The forward pass is linear in the first of these, or for pooling homogeneous."""
    forward: Callable[..., Array]
    backward: Callable[..., Any]
    """Takes the gradient of the result, and then the arrays."""


def _only_gradient(backward: Callable[..., Array], grad: Array, input: Array) -> list[Array]:
    return [backward(grad, input.shape)]


def _cases(dims: int, rng: np.random.Generator) -> Iterator[Case]:
    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, dtype=np.float32)

    def pair(name: str, **options: Any) -> list[Callable[..., Any]]:
        return [partial(getattr(pyops, name + end), **options) for end in ("", "_backward")]

    size = (6, 10, 38)[-dims:]
    image = normal(2, 8, *size)

    # Fractions stay clear of 0 and 1/2, where rounding could choose other pixels.
    flow = np.round(2 * normal(2, *size, dims)) + np.float32(0.3)
    for mode in ("bilinear", "nearest", "bicubic", "spline"):
        passes = pair("grid_sample", mode=mode, coords="displacement")
        yield Case(f"grid_sample {dims}-D {mode}", [image, flow], *passes)

    yield Case(f"splat {dims}-D", [image, flow], *pair("splat", coords="displacement"))

    # A turn by atan(3 / 4) moves pixels by fifths, which the shift keeps clear of those too.
    matrix = np.eye(dims + 1, dtype=np.float32)
    matrix[:2, :2], matrix[:dims, dims] = [[0.8, 0.6], [-0.6, 0.8]], 1.05
    yield Case(f"warp {dims}-D affine", [image, matrix[:dims]], *pair("warp"))
    tilted = matrix + np.float32(0.002) * np.eye(dims + 1, k=-dims, dtype=np.float32)
    yield Case(f"warp {dims}-D projective", [image, tilted], *pair("warp", mode="bicubic"))
    quintic = pair("warp", mode="spline", order=5, padding_mode="reflection")
    yield Case(f"warp {dims}-D spline", [image[:1, :2], matrix[:dims]], *quintic)

    offset = np.round(normal(2, dims * 3**dims, *size)) + np.float32(0.3)
    name = f"deform_conv{dims}d"
    yield Case(name, [image, offset, normal(5, 8, *[3] * dims)], *pair(name, padding=1))

    name = "upsample_bilinear" if dims == 2 else "upsample_trilinear"
    up, down = pair(name, scale_factor=1.5)
    yield Case(name, [image], up, partial(_only_gradient, down))

    for mode in ("bicubic", "spline", "nearest"):
        shrink, grow = pair("resize", scale_factor=0.4, mode=mode)
        yield Case(f"resize {dims}-D {mode}", [image], shrink, partial(_only_gradient, grow))

    prefilter, adjoint = pair("spline_filter", order=dims + 1, align_corners=True)
    yield Case(f"spline_filter {dims}-D", [image], prefilter, lambda grad, x: [adjoint(grad)])

    pool, spread = pair(f"max_pool{dims}d", kernel_size=2)
    yield Case(
        f"max_pool{dims}d",
        [image],
        pool,
        lambda grad, x: [spread(grad, pool(x, return_indices=True)[1], x.shape)],
    )

    values, indices = pool(image, return_indices=True, backend="cpu")
    unpool, gather = pair(f"max_unpool{dims}d", indices=indices)
    yield Case(
        f"max_unpool{dims}d", [values], partial(unpool, kernel_size=2), lambda g, x: [gather(g)]
    )

    if dims == 2:
        shapes = np.array([(10, 38), (5, 19)])
        pixels = np.round(4 * normal(2, 50, 3, 2, 4, 2)) + np.float32(5.3)
        locations = (pixels / shapes[:, None, ::-1]).astype(np.float32)
        attend, distribute = pair("deform_attention", softmax=True)
        yield Case(
            "deform_attention",
            [normal(2, 475, 3, 8), locations, normal(2, 50, 3, 2, 4)],
            lambda value, *rest, **options: attend(value, shapes, *rest, **options),
            lambda grad, value, *rest: distribute(grad, value, shapes, *rest),
        )
        yield Case("cross", [normal(101, 3), normal(101, 3)], *pair("cross"))


def _results(case: Case, grad: Array, backend: str, dtype: type) -> list[Array]:
    arrays = [array.astype(dtype) for array in case.arrays]
    with pyops.use_backend(backend):
        results = [case.forward(*arrays), *case.backward(grad.astype(dtype), *arrays)]
    return [result for result in results if result is not None]


def _verdicts(
    case: Case, backends: list[str], rng: np.random.Generator
) -> Iterator[tuple[str, bool]]:
    """Yield a line for each backend, and whether it passes."""
    grad = rng.standard_normal(case.forward(*case.arrays, backend="cpu").shape, dtype=np.float32)
    expected = _results(case, grad, "cpu", np.float64)
    if not np.isclose(np.vdot(expected[0], grad), np.vdot(case.arrays[0], expected[1]), rtol=1e-9):
        yield "cpu   FAILED: backward is not the adjoint of forward", False
    for backend in backends:
        try:
            results = _results(case, grad, backend, np.float32)
        except NotImplementedError:
            yield f"{backend:5} not supported", backend == "xpu"
        except (pyops.BackendError, MemoryError) as error:
            yield f"{backend:5} FAILED: {error}", False
        else:
            pairs = zip(results, expected, strict=True)
            worst = np.max([np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in pairs])
            passed = bool(worst <= TOLERANCE)
            yield f"{backend:5} {'ok' if passed else 'FAILED'}, difference {worst:.1e}", passed


def check() -> int:
    """Print a line for each operator and backend, and return the exit status."""
    backends = pyops.available_backends()
    for name in BACKENDS:
        if name not in backends:
            print(f"{name} is unavailable: {pyops.backend_info(name).reason}")
    rng, failures = np.random.default_rng(0), 0
    for dims in (2, 3):
        for case in _cases(dims, rng):
            for line, passed in _verdicts(case, backends, rng):
                print(f"{case.name:25} {line}")
                failures += not passed
    print(f"{failures} FAILED" if failures else "all backends agree")
    return int(failures > 0)
