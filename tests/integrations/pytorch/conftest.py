import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        from .support import HAS_CUDA

        if not HAS_CUDA:
            pytest.skip("no GPU")


@pytest.fixture
def deterministic():
    """Turn on PyTorch's deterministic algorithms."""
    import torch

    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def float64():
    """Make float64 the default type."""
    import torch

    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
