"""A step of 3-D registration under jax.jit, beside jax.scipy.ndimage.map_coordinates.

The step warps a volume, and differentiates a squared error by the volume and by the transform.
"""

import os
from functools import lru_cache
from importlib.util import find_spec

import numpy as np

from .timing import stopwatch

# The other benchmarks need the GPU's memory too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SIDES = {"cpu": 128, "cuda": 256}
_SEEN = {}  # the first contender's loss and norms of gradients, which the second must match


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    cases = [
        (workload, device, contender)
        for workload in ("jax_affine", "jax_displacement")
        for device in option.devices
        for contender in ("pyops", "jax")
        if "jobs" in option.suites and find_spec("jax")
    ]
    metafunc.parametrize(("workload", "device", "contender"), cases)


def _by_pyops(volume, transform):
    import pyops.jax

    if transform.ndim == 2:
        return pyops.jax.warp(volume, transform, layout="DHW")
    return pyops.jax.grid_sample(volume[None, None], transform[None], coords="displacement")[0, 0]


def _by_jax(volume, transform):
    """Its positions are elementwise sums, which XLA fuses into the gathers."""
    import jax.numpy as jnp
    from jax.scipy.ndimage import map_coordinates

    z, y, x = jnp.indices(volume.shape, volume.dtype, sparse=True)
    if transform.ndim == 2:
        positions = [row[0] * x + row[1] * y + row[2] * z + row[3] for row in transform]
    else:
        positions = [own + transform[..., axis] for axis, own in enumerate((x, y, z))]
    return map_coordinates(volume, positions[::-1], order=1)


@lru_cache(maxsize=1)
def _arrays(workload, device):
    import jax

    side = SIDES[device]
    z, y, x = np.indices((side,) * 3, np.float32, sparse=True)
    wave = np.sin(x / 9) * np.cos(y / 11) * np.sin(z / 13 + 1)
    if workload == "jax_affine":
        transform = np.float32([[0.97, 0.11, 0.05, -3], [-0.1, 0.98, 0.07, 4], [0, -0.06, 1.01, 2]])
        transform += np.float32(np.pi / 1000)  # off the whole pixels, where slopes jump
    else:
        transform = np.stack([4 * wave + 0.3, 3 * wave.T + 0.2, 0.4 - 2 * wave], axis=-1)
    return jax.device_put((wave, transform, wave[::-1]), jax.devices(device)[0])


def test_warp_under_jit(workload, device, contender, record, pytestconfig):
    import jax

    arrays, warp = _arrays(workload, device), _by_pyops if contender == "pyops" else _by_jax

    def loss(volume, transform, target):
        return ((warp(volume, transform) - target) ** 2).mean()

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    value, grads = step(*arrays)
    found = [float(value), *[float(np.linalg.norm(grad)) for grad in grads]]
    np.testing.assert_allclose(found, _SEEN.setdefault((workload, device), found), rtol=1e-2)
    # Wall time on both devices: the GPU's stopwatch sees only PyTorch's stream.
    times = stopwatch("cpu").samples(
        lambda: jax.block_until_ready(step(*arrays)), pytestconfig.option.budget
    )
    record(
        times,
        row=f"{workload}-backward-{device}",
        device=device,
        contender=contender,
        suite="jobs",
        operator="pyops.jax",
        workload=workload,
        direction="backward",
    )
