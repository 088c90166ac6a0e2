"""Builds an engine from settings: loads the model, sizes the pool and names its numerics."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from kvengine.backends.base import Backend
from kvengine.backends.cpu.backend import CpuBackend
from kvengine.backends.oracle import TorchBackend
from kvengine.models.decoder import Decoder
from kvengine.models.spec import DTYPES, ModelSpec, read_config, spec_of
from kvengine.models.weights import Checkpoint, DummyWeights, Weights
from kvengine.plan import Chunk, Draw
from kvengine.runner import Runner
from kvengine.scheduler import Limits
from kvrelay.blocks import KvGeometry, KvRegion, blocks_for
from kvrelay.errors import StartupError
from kvrelay.settings import Settings

# Python, torch, the compiler and a step's activations.
_RUNTIME_BYTES = 600 << 20
# The prefix cache fills whatever pool it gets, so by default leave the machine half.
_POOL_SHARE = 0.5


@dataclass(frozen=True)
class Engine:
    runner: Runner[Any]
    limits: Limits
    geometry: KvGeometry
    vocab_size: int
    max_sequence_tokens: int
    kv_traits: dict[str, str]
    kv_id: str
    numerics_id: str


def build_engine(settings: Settings, folder: Path, *, memory_bytes: int, threads: int) -> Engine:
    config = read_config(folder)
    spec, dtype = spec_of(config), DTYPES.get(settings.dtype)
    weights: Weights
    if settings.load_format == "dummy":
        weights = DummyWeights(spec, dtype or config.dtype or torch.float32)
    else:
        weights = Checkpoint(folder, spec, dtype)
    kv_dtype = DTYPES.get(settings.kv_cache_dtype, weights.dtype)
    kernels = "cpu" if settings.kernels == "auto" else settings.kernels
    backend: Backend[Any] = CpuBackend(threads) if kernels == "cpu" else TorchBackend()

    block_size = settings.block_size
    block_bytes = backend.block_bytes(spec, kv_dtype, block_size)
    num_blocks = _pool_blocks(settings, memory_bytes, spec.parameters * weights.dtype.itemsize, block_bytes)
    max_sequence_tokens = _context_limit(settings, spec, num_blocks * block_size)

    cache = backend.cache(spec, kv_dtype, block_size, num_blocks)
    runner = Runner(backend, Decoder(spec, weights, backend), cache, block_size)
    _warm_up(runner)
    traits = {name: _brief(value) for name, value in asdict(spec).items() if name != "max_positions"} | {
        "weights": weights.fingerprint(),
        "dtype": str(weights.dtype),
        "kv_cache_dtype": str(kv_dtype),
        "block_size": str(block_size),
    }
    return Engine(
        runner=runner,
        limits=Limits(block_size, num_blocks, settings.max_num_seqs, settings.max_num_batched_tokens),
        geometry=KvGeometry(spec.layers, spec.kv_heads, spec.head_size, kv_dtype.itemsize),
        vocab_size=spec.vocab_size,
        max_sequence_tokens=max_sequence_tokens,
        kv_traits=traits,
        kv_id=_digest(traits),
        numerics_id=_digest([traits, kernels, "cpu"]),
    )


def _pool_blocks(settings: Settings, memory_bytes: int, weight_bytes: int, block_bytes: int) -> int:
    room = memory_bytes - weight_bytes - _RUNTIME_BYTES
    least = settings.num_kv_blocks or blocks_for(settings.max_model_len or 2, settings.block_size)
    if least * block_bytes > room:
        raise StartupError(
            f"too little memory: a worker needs {_mib(weight_bytes)} for weights, "
            f"{_mib(least * block_bytes)} for {least} KV block(s) and {_mib(_RUNTIME_BYTES)} to run, "
            f"but its share of free memory is {_mib(memory_bytes)}; use fewer workers, a smaller model, "
            "or a lower --num-kv-blocks or --max-model-len"
        )
    return settings.num_kv_blocks or max(least, int(room * _POOL_SHARE) // block_bytes)


def _context_limit(settings: Settings, spec: ModelSpec, pool_tokens: int) -> int:
    wanted = settings.max_model_len or 0
    if wanted > spec.max_positions:
        raise StartupError(f"--max-model-len {wanted} is beyond the model's {spec.max_positions} positions")
    if wanted > pool_tokens:
        raise StartupError(
            f"--max-model-len {wanted} is beyond the KV pool's {pool_tokens} tokens; raise --num-kv-blocks"
        )
    return wanted or min(spec.max_positions, pool_tokens)


def _warm_up(runner: Runner[Any]) -> None:
    """Runs every kernel once, so that no request waits for the compiler."""
    runner.run([Chunk("warm-up", 0, [0], [0], (Draw(0, 0, 1, 0, 0),))])
    runner.cache.read([0], KvRegion(range(1), range(1), range(1)))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _brief(value: object) -> str:
    return _digest(value) if isinstance(value, tuple) else str(value)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
