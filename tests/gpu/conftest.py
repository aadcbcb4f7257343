import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("CUDA is not available")


@pytest.fixture
def exact_arithmetic():
    """Deterministic float32 convolutions, so that two runs differ only by the order of their sums."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
