import os

import pytest

# JAX would take most of a GPU for itself, from the other libraries and the other workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def float64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import jax

    import pyops

    on_gpu = "cuda" in pyops.available_backends() and jax.default_backend() == "gpu"
    if request.param == "cuda" and not on_gpu:
        pytest.skip("no GPU")
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax.devices(request.param)[0]
