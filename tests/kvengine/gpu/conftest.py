import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture
def poisoned_outputs():
    """In this mode torch fills each new tensor with NaN, so a value that no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
