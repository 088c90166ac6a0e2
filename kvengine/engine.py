"""Builds an engine from settings: loads the model, sizes the pool and names its numerics."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kvengine.cache.limits import Limits
from kvengine.cache.sizing import (
    HOST_RUNTIME_BYTES,
    Budget,
    GpuSpeed,
    Needs,
    TierBytes,
    context_limit,
    mib,
    step_limits,
)
from kvengine.distributed.group import Group
from kvengine.distributed.ranks import SOLE, Rank, check_tp_size
from kvengine.hardware import Hardware, Share, choose_hardware, has_fp8_activations, load_backend
from kvengine.ids import MTP_TRAIT, ids_of, override_traits, spec_traits
from kvengine.models.config import read_config
from kvengine.models.decoder import Decoder
from kvengine.models.holdings import Holdings
from kvengine.models.layers.lora import Lora
from kvengine.models.loader.lora_targets import AdapterLimits, most_values
from kvengine.models.loader.tensors import parameters, parameters_read
from kvengine.models.loader.weights import Destination, Weights, open_weights
from kvengine.models.ops import Backend
from kvengine.models.parts import Recurrent
from kvengine.models.spec import KV_DTYPES, ModelSpec, spec_of
from kvengine.plan import GREEDY, Chunk, Processing
from kvengine.platform.cores import Cores
from kvengine.runners.base import Runner
from kvengine.runners.drafter import Drafter
from kvengine.sampling.logits_processor import LogitsProcessor
from kvengine.sampling.params import Sampling
from kvrelay.errors import StartupError, explained
from kvrelay.settings import Settings, expanded
from kvrelay.tokenizer_id import tokenizer_id
from kvrelay.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    runner: Runner[Any]
    hardware: Hardware
    cores: Cores
    limits: Limits
    vocabulary: Vocabulary
    tokenizer_id: str
    vocab_size: int
    step_weight_bytes: int  # What every step reads, on all the ranks together.
    rank: Rank
    kv_heads: list[int]  # By cache group, of all the ranks together.
    max_sequence_tokens: int
    kv_traits: dict[str, str]
    weights_id: str
    kv_id: str
    numerics_id: str
    drafter: Drafter | None
    kv_disk_path: Path | None
    kv_disk_bytes: int
    settings: Settings
    folder: Path
    spec: ModelSpec
    # For new weights, and for sleep.
    backend: Backend[Any]
    holdings: Holdings
    dtype: torch.dtype
    numerics: list[object]
    step_bytes: int  # What the largest step takes of the device's own memory.


def checked_spec(
    folder: Path, hardware: Hardware, tp_size: int, overrides: dict[str, Any] | None = None
) -> ModelSpec:
    with explained(f"cannot use {folder / 'config.json'}"):
        spec = spec_of(read_config(folder, overrides))
    spec.check_tp_size(tp_size)
    if gpus := hardware.gpus:
        check_tp_size(
            tp_size, [one for one in spec.tp_sizes if one <= gpus], f"needs more than the {gpus} GPU(s) here"
        )
    return spec


def build_engine(settings: Settings, folder: Path, share: Share, draft_folder: Path | None = None) -> Engine:
    """All the ranks of a worker must call it at the same time. Only the first has a draft model."""
    hardware = choose_hardware(settings, share)
    if hardware.gpus and hardware.sharers > 1 and share.rank.tp_size > 1:
        log.warning(
            "%d ranks share this GPU; tensor parallelism is very slow unless each has its own",
            hardware.sharers,
        )
    try:
        with hardware.device.current():
            return _build(settings, folder, share, hardware, draft_folder)
    except torch.OutOfMemoryError:
        free, total = hardware.device.free_and_total_bytes()
        raise StartupError(
            f"{hardware.name} ran out of memory, with {mib(free)} of {mib(total)} free; stop other programs "
            "on it, or lower --gpu-memory-utilization or --max-num-batched-tokens"
        ) from None


def _build(
    settings: Settings, folder: Path, share: Share, hardware: Hardware, draft_folder: Path | None
) -> Engine:
    device, rank = hardware.device, share.rank
    checked_spec(folder, hardware, rank.tp_size, settings.hf_overrides)
    destination = Destination(device.torch, rank, settings.rounding)
    weights = open_weights(settings, folder, destination)
    spec = weights.spec
    draft: tuple[ModelSpec, Weights] | None = None
    if draft_folder:
        as_published = settings.for_draft_model()
        draft_weights = open_weights(as_published, draft_folder, destination._replace(rank=SOLE))
        if any(isinstance(one, Recurrent) for one in draft_weights.spec.mixers):
            raise StartupError(f"{draft_folder} has recurrent layers, which a draft model may not have")
        # Past its own positions its drafts only get worse.
        draft = replace(draft_weights.spec, max_positions=spec.max_positions), draft_weights
    kv_dtype = KV_DTYPES.get(settings.kv_cache_dtype, weights.dtype)
    fp8 = has_fp8_activations(hardware, settings, weights)
    backend, runner_kind = load_backend(
        hardware,
        weights.dtype,
        cores=share.cores,
        deterministic=settings.deterministic,
        fp8_activations=fp8,
    )

    if settings.kv_disk_space != Settings.model_fields["kv_disk_space"].default and not settings.kv_disk_path:
        log.warning("--kv-disk-space has no effect without --kv-disk-path")
    swap_bytes = settings.swap_bytes
    if swap_bytes and swap_bytes > share.memory_bytes - HOST_RUNTIME_BYTES:
        raise StartupError(
            f"--swap-space {swap_bytes / (1 << 30):g} GiB does not fit: this worker's share of free "
            f"memory is {mib(share.memory_bytes)}, and it needs {mib(HOST_RUNTIME_BYTES)} to run"
        )
    if device.has_own_memory:
        budget = Budget.of_gpu(
            device.free_and_total_bytes()[1], settings.gpu_memory_utilization, hardware.sharers
        )
    else:
        budget = Budget.of_host(share.memory_bytes - swap_bytes)

    def needs_of(spec: ModelSpec, weights: Weights, rank: Rank = SOLE) -> Needs:
        blocks = [
            backend.block_bytes(one, kv_dtype, 1 if isinstance(one.mixer, Recurrent) else settings.block_size)
            for one in spec.cache_groups(rank)
        ]
        return Needs(parameters(spec, rank, weights.bytes_per_value), *blocks)

    # The last rank gets what is left over. A draft model has every group in the blocks of the first.
    own = {tp_size: needs_of(spec, weights, Rank(tp_size - 1, tp_size)) for tp_size in spec.tp_sizes}
    more = needs_of(*draft) if draft else Needs(0, 0)
    lora_slots, lora_limits = settings.max_loras * settings.enable_lora, AdapterLimits.of(settings)
    adapters = lora_slots and lora_slots + settings.cpu_loras * (not device.has_own_memory)

    def lora_bytes(tp_size: int) -> int:
        rank = Rank(tp_size - 1, tp_size)
        return adapters and adapters * most_values(spec, rank, lora_limits) * weights.dtype.itemsize

    needs = {
        size: Needs(
            one.weights + more.weights + lora_bytes(size),
            one.block + more.block + more.bounded_block,
            one.bounded_block,
        )
        for size, one in own.items()
    }
    speed = None
    if rates := backend.rates():
        speed = GpuSpeed(
            own[rank.tp_size].weights / rates[0], 2 * parameters_read(spec) / rank.tp_size / rates[1]
        )
    sequences, step_tokens = step_limits(settings, speed)
    wanted = Limits(
        block_size=settings.block_size,
        num_blocks=0,
        max_sequences=sequences,
        max_step_tokens=step_tokens,
        tier_blocks=TierBytes(swap_bytes, settings.disk_bytes).blocks(own[rank.tp_size], rank.tp_size),
        window=min(spec.cache_groups()[-1].window, settings.max_model_len or spec.max_positions),
        speculates=settings.speculative != "none",
        lora_slots=lora_slots,
    )
    limits = budget.fit(settings, wanted, needs, rank.tp_size, 0)  # Refuses before a long load.
    context_limit(settings, spec.max_positions, limits.num_blocks * limits.block_size)

    vocabulary, tokenizer = Vocabulary(folder), tokenizer_id(folder)
    group = Group(rank, share.meeting_port, device, exact=settings.deterministic or not device.is_gpu)
    if len(set(group.collect(zlib.crc32(hardware.name.encode())))) > 1:
        raise StartupError("a worker's GPUs must all be of one kind; choose them with CUDA_VISIBLE_DEVICES")
    limits = _agreed(limits, group)
    lora = Lora(spec, backend, rank, device, lora_slots, lora_limits) if lora_slots else None
    model = Decoder(spec, weights, backend, group, lora, holdings := Holdings())
    make_runner = partial(runner_kind, backend, model, kv_dtype)
    draft_model = Decoder(*draft, backend, Group()) if draft else None
    step_bytes = 0
    if device.has_own_memory:
        largest_step = partial(_run_largest_step, make_runner, limits, spec.vocab_size)
        largest_step()  # The first time it tunes kernels, whose memory must not count.
        peak = device.peak_bytes(largest_step)
        step_bytes = max(0, peak - needs[rank.tp_size].weights)
        limits = _agreed(budget.fit(settings, limits, needs, rank.tp_size, step_bytes), group)
    runner = make_runner(limits)
    runner.warm_up()
    numerics = backend.numerics()  # Before the draft model's, which change no token.
    numerics += ["unfused FP8 inputs"] * (fp8 and bool(lora))  # LoRA needs them in 16 bits too.
    drafter = None
    if draft_model:
        vocab_size = min(spec.vocab_size, draft_model.spec.vocab_size)
        window = draft_model.spec.cache_groups()[-1].window
        draft_limits = replace(limits, window=window, bounded_blocks=limits.num_blocks * bool(window))
        drafter = Drafter(runner_kind(backend, draft_model, kv_dtype, draft_limits), vocab_size)
    elif model.mtp_head and settings.speculative == "mtp":
        head_limits = replace(limits, max_step_tokens=limits.max_sequences, bounded_blocks=0)
        head_runner = runner_kind(backend, model.mtp_head, kv_dtype, head_limits, runner.cache)
        drafter = Drafter(head_runner, spec.vocab_size, is_mtp_head=True)
    if drafter:
        drafter.runner.warm_up()
    backend.end_tuning()

    step_weight_bytes = parameters_read(replace(spec, has_mtp_head=False), 1, weights.bytes_per_value)
    traits = spec_traits(spec) | override_traits(settings.hf_overrides)
    traits |= {
        "weights": weights.fingerprint(group.collect),
        "dtype": str(weights.dtype),
        "quantization": settings.quantization,
        "kv_cache_dtype": str(kv_dtype),
        "block_size": str(limits.block_size),
    }
    if spec.has_mtp_head:
        traits[MTP_TRAIT] = "loaded"
    if not rank.number:
        log.info(
            "a step reads %s of weights; --quantization %s, KV in %s, --speculative %s; "
            "up to %d sequences and %d tokens a step",
            mib(step_weight_bytes),
            settings.quantization + " with FP8 activations" * fp8,
            str(kv_dtype).removeprefix("torch."),
            settings.speculative,
            limits.max_sequences,
            limits.max_step_tokens,
        )
        if limits.max_sequences < (settings.max_num_seqs or 0) <= step_tokens:
            log.warning(
                "--max-num-seqs is lowered to %d, as memory has no more windows or state",
                limits.max_sequences,
            )
    is_slowed_to_repeat = hardware.kernels == "triton" and settings.deterministic
    numerics = [hardware.kernels, hardware.name, is_slowed_to_repeat, rank.tp_size, *numerics]
    ids = ids_of(traits, numerics)
    return Engine(
        runner=runner,
        hardware=hardware,
        cores=share.cores,
        limits=limits,
        vocabulary=vocabulary,
        tokenizer_id=tokenizer,
        vocab_size=spec.vocab_size,
        step_weight_bytes=step_weight_bytes,
        rank=rank,
        kv_heads=[one.mixer.kv_heads for one in spec.cache_groups()],
        max_sequence_tokens=context_limit(
            settings, spec.max_positions, limits.num_blocks * limits.block_size
        ),
        kv_traits=traits,
        weights_id=ids.weights,
        kv_id=ids.kv,
        numerics_id=ids.numerics,
        drafter=drafter,
        kv_disk_path=settings.kv_disk_path and expanded(settings.kv_disk_path),
        kv_disk_bytes=settings.disk_bytes,
        settings=settings,
        folder=folder,
        spec=spec,
        backend=backend,
        holdings=holdings,
        dtype=weights.dtype,
        numerics=numerics,
        step_bytes=step_bytes,
    )


def _agreed(limits: Limits, group: Group) -> Limits:
    """The least of each among the ranks."""
    names = "num_blocks", "bounded_blocks", "max_sequences", "max_step_tokens"
    least: dict[str, Any] = {name: min(group.collect(getattr(limits, name))) for name in names}
    return replace(limits, **least)


def _run_largest_step(make_runner: Callable[[Limits], Runner[Any]], limits: Limits, vocab_size: int) -> None:
    """The most tokens and the most work on logits at once. All share one block: only the memory matters."""
    sequences = limits.max_sequences
    lengths = [(limits.max_step_tokens + index) // sequences for index in range(sequences)]
    params = Sampling(max_tokens=1, min_tokens=1, logit_bias={0: 1}, seed=0)
    processing = Processing(LogitsProcessor(params, [], vocab_size, None), [])
    plan = [
        Chunk(str(i), 0, [0] * n, [0] * (n // limits.block_size + 1), (GREEDY,), processing, 0, [0] * (n > 1))
        for i, n in enumerate(lengths)
    ]
    for index, chunk in enumerate(plan if limits.lora_slots else ()):
        chunk.lora_slot = index % limits.lora_slots
    make_runner(replace(limits, num_blocks=1, bounded_blocks=min(1, limits.bounded_blocks))).launch(plan)()
