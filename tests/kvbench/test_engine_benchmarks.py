"""The benchmarks of one engine, on models with windows, state or latents."""

import json
import math
import random

import pytest
import torch

from kvbench import gpu_check
from kvbench.engine import kernels, perplexity, profiling
from kvbench.engine.steps import decode_plan
from kvengine.cache.sizing import HOST_RUNTIME_BYTES
from kvengine.hardware import Share
from kvengine.platform.cores import Cores
from kvplan.costs.shapes import model_folder
from kvrelay.errors import StartupError
from kvrelay.figures import Figure
from kvrelay.settings import Settings
from tests.support.models import FAMILIES, byte_ids, engine_for, load_reference, save_tiny_model

SHARE = Share(4 << 30, Cores(1))


@pytest.fixture(autouse=True)
def little_noise(monkeypatch):
    monkeypatch.setattr("kvbench.engine.pool._PIECE_BYTES", 1 << 20)


def places_of(chunk, limits):
    """The slot or the blocks that it reads and writes in the bounded group."""
    if limits.has_state:
        assert chunk.state.source == (chunk.state.target if chunk.position else -1)
        return [chunk.state.target]
    first, last = max(0, chunk.position - limits.window + 1), chunk.position + len(chunk) - 1
    return [chunk.window_blocks[index] for index in range(first // 16, last // 16 + 1)]


@pytest.mark.parametrize("shape", ["tiny-hybrid", "tiny-windowed"])
def test_every_timed_chunk_has_windows_or_state_of_its_own(shape, monkeypatch):
    def untimed(engine, plans, seconds):
        engines.append(engine)
        steps.extend(plans)
        assert torch.as_tensor(engine.runner.forward(plans[0])).isfinite().all()
        return 1

    engines, steps = [], []
    monkeypatch.setattr(kernels, "seconds_per_step", untimed)
    monkeypatch.setattr(kernels, "device_limits", lambda *_: (1e9, 1e9))
    list(kernels.measure(Settings(model=shape, device="cpu", kernels="torch"), SHARE, [8], 150))
    steps += [plan for plans in profiling._steps(engines[0], 8, 150) for plan in plans]
    assert len(steps) > 30
    for plan in steps:
        places = [one for chunk in plan for one in places_of(chunk, engines[0].limits)]
        assert len(set(places)) == len(places)
        assert max(places) < engines[0].limits.bounded_blocks


def test_each_streams_state_is_filled_with_ordinary_numbers():
    with model_folder("tiny-hybrid") as folder:
        engine = engine_for(folder, load_format="dummy", kernels="torch", max_num_seqs=4)
    slots = [chunk.state.source for chunk in decode_plan(engine, 4, 32)]
    states = engine.runner.caches[1].states[slots].flatten(1)
    assert states.abs().min() > 1e-6
    assert states.abs().max() < 2
    assert states.mean().abs() < 0.05
    assert len(states.unique(dim=0)) == 4


def test_a_batch_whose_state_does_not_fit_is_refused():
    with model_folder("tiny-hybrid") as folder:
        memory = HOST_RUNTIME_BYTES + (512 << 10)
        engine = engine_for(
            folder, load_format="dummy", kernels="torch", memory_bytes=memory, max_num_seqs=64
        )
    with pytest.raises(StartupError, match=r"the state of \d+ streams, not of 64; lower --batch"):
        decode_plan(engine, 64, 16)


@pytest.mark.parametrize(
    ("family", "last"), [("qwen3.5", "state of a sequence"), ("gemma3", "windows' KV of a token")]
)
def test_perplexity_is_that_of_transformers(tmp_path, family, last):
    folder = save_tiny_model(tmp_path, dtype=torch.float32, **FAMILIES[family])
    words = "".join(random.Random(0).choices("abcdefg ", k=1024))
    settings = Settings(model=str(folder), device="cpu", kernels="torch")
    figures = list(perplexity.measure(settings, SHARE, folder, words, 2))
    tokens = torch.tensor(byte_ids(words)).view(2, 512)
    with torch.no_grad():
        logits = load_reference(folder)(tokens).logits[:, 256:-1]
    loss = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 257:])
    assert figures[0].score == pytest.approx(math.exp(loss), rel=1e-4)
    assert figures[-1].name == last


def test_gpu_check_holds_the_other_caches_to_their_own_target():
    parts = {part.name: part for part in gpu_check.parts(rehearse=False)}

    def verdict(name, score):
        printed = [json.dumps(Figure("decode 1 x 1024", "", "", score)._asdict())]
        return next(gpu_check.rows_of(parts[name], printed, None))[3]

    assert verdict("steps", 1.38) == "MISSED: at most 1.35 x"
    for name in ("hybrid steps", "windowed steps", "latent steps"):
        assert (verdict(name, 1.38), verdict(name, 1.42)) == ("met: at most 1.4 x", "MISSED: at most 1.4 x")
