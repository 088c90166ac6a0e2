import asyncio
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
# In one known place, so that a test can hand the compiled kernels to its Pods.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / "build/numba"))

from tests.support.models import save_tiny_model
from tests.support.processes import need_nixl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if "nixl" in item.name:
        need_nixl()


class Loop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, *arguments, **options):
        """gRPC may learn that a cancelled call has ended only during the next test, and would fail that."""
        return None if self.is_closed() else super().call_soon_threadsafe(*arguments, **options)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"loop_factory": Loop}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama in bf16, with a tokenizer of one token per byte."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keys and tokens that tests make stay out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
