import pytest
import torch


@pytest.fixture(autouse=True)
def seed_rng():
    """Seeds torch for each test in a directory whose conftest.py imports this fixture."""
    torch.manual_seed(0)
