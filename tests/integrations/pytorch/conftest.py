import pytest


@pytest.fixture
def deterministic():
    """Turn on PyTorch's deterministic algorithms."""
    import torch

    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
