"""Draws a small cluster and its load. Everything is tiny, so that limits are met all the time."""

import math
from dataclasses import dataclass, replace
from functools import cache
from random import Random

from kvengine.cache.limits import Limits
from kvengine.sampling.params import Sampling
from kvrelay.blocks import blocks_for
from kvrelay.settings import Placement
from kvrelay.v1.worker_pb2 import Targets
from kvsim.cluster.clients import Request
from kvsim.cluster.fake_device import expected_tokens
from kvsim.cluster.router import RouterSpec
from kvsim.cluster.timing import Timing
from kvsim.cluster.worker import WorkerSpec
from router.dispatch.dispatcher import Patience

_LONGEST_PROMPT, _LONGEST_REPLY = 8, 20
_PLACEMENTS: tuple[Placement, ...] = ("strict", "strict", "colocated", "adaptive", "adaptive")


@dataclass(frozen=True)
class Scenario:
    timing: Timing
    workers: list[WorkerSpec]
    routers: list[RouterSpec]
    requests: list[Request]


def draw_scenario(rng: Random) -> Scenario:
    block_size = rng.randint(1, 4)
    workers = [
        _draw_worker(rng, role, index, block_size)
        for role, counts in (("prefill", (1, 2)), ("decode", (1, 2, 3)), ("throughput", (0, 0, 0, 1)))
        for index in range(rng.choice(counts))
    ]
    addresses = tuple(worker.address for worker in workers)
    patience = Patience(for_its_turn=math.inf, for_a_worker=rng.choice([0.2, 10, 10]))
    targets = Targets(first_token_seconds=rng.choice([0.05, 2]), per_token_seconds=rng.choice([0.002, 0.03]))
    routers = [
        RouterSpec(f"router{index}", rng.choice(_PLACEMENTS), patience, addresses, targets)
        for index in range(rng.choice([1, 2, 2, 3]))
    ]
    spread = rng.choice([0.02, 0.2, 0.5])
    requests = [_draw_request(rng, f"r{index}", spread) for index in range(rng.randint(3, 8))]
    requests += [_next_turn(rng, one) for one in requests if rng.random() < 0.3]
    timing = _draw_timing(Random(rng.random()))
    if (window := rng.choice([None, None, 0, 0, 1, 3, 6])) is not None:
        workers = [_with_bounded_group(rng, worker, window) for worker in workers]
    return Scenario(timing, workers, routers, requests)


def _with_bounded_group(rng: Random, worker: WorkerSpec, window: int) -> WorkerSpec:
    """Of windows, or with no `window` of state. Its pool has little to spare, or nothing."""
    limits = replace(worker.limits, window=window, checkpoint_tokens=rng.choice([2, 4, 8]))
    least = limits.max_sequences * limits.blocks_per_place + limits.blocks_for_prompts
    tiers = (*limits.tier_blocks, _draw_tiers(rng))
    return replace(
        worker, limits=replace(limits, bounded_blocks=least + rng.choice([0, 1, 3, 12]), tier_blocks=tiers)
    )


def _draw_tiers(rng: Random) -> tuple[int, int]:
    return rng.choice([(0, 0), (4, 0), (30, 0), (2, 30), (6, 8), (30, 60)])


def _draw_worker(rng: Random, role: str, index: int, usual_block_size: int) -> WorkerSpec:
    # Another block size means another KV id, so that worker exchanges no KV with the rest.
    block_size = usual_block_size + (rng.random() < 0.05)
    limits = Limits(
        block_size,
        num_blocks=blocks_for(_LONGEST_PROMPT + _LONGEST_REPLY, block_size) + rng.choice([0, 0, 2, 8]),
        max_sequences=rng.randint(1, 5),
        max_step_tokens=rng.randint(2, 10),
        tier_blocks=(_draw_tiers(rng),),
    )
    spec = WorkerSpec(
        f"{role}{index}",
        role,
        limits,
        overlaps=rng.random() < 0.5,
        piece_tokens=rng.choice([2, 4, 16]),
        numerics_id="other" if rng.random() < 0.1 else "plain",
    )
    return replace(spec, limits=replace(limits, speculates=rng.random() < 0.5))


def _draw_request(rng: Random, name: str, spread: float) -> Request:
    params = Sampling(
        max_tokens=rng.choice([rng.randint(1, 4), rng.randint(5, _LONGEST_REPLY), _LONGEST_REPLY]),
        seed=rng.randrange(4),
        stop_token_ids=rng.choice([(), (), (), (0,)]),
    )
    return Request(
        name,
        arrives_at=rng.uniform(0, spread),
        prompt=tuple(rng.choices(range(2), k=rng.randint(1, _LONGEST_PROMPT))),  # So prefixes often match.
        params=params,
        n=rng.choice([1, 1, 1, 1, 2, 3]),
        router_index=rng.randrange(6),
        stop_after=rng.randint(1, 8) if rng.random() < 0.15 else None,
        batch=rng.random() < 0.2,
        tenant=rng.choice("aab"),
    )


def _next_turn(rng: Random, first: Request) -> Request:
    """Its prompt has much of the first one's reply, which has probably been evicted by then."""
    reply = expected_tokens(first.prompt, first.params)
    prompt = (*first.prompt, *reply)[: _LONGEST_PROMPT + _LONGEST_REPLY - 4]
    params, at = replace(first.params, max_tokens=rng.randint(1, 4)), first.arrives_at + rng.uniform(0.2, 1)
    return replace(first, name=f"{first.name}b", arrives_at=at, prompt=prompt, params=params, n=1)


def _draw_timing(rng: Random) -> Timing:
    """Each worker and each direction of a link has a pace of its own, so that any may outrun another."""

    @cache
    def step_seconds(address: str) -> float:
        return rng.choice([0.004, 0.01, 0.02])

    @cache
    def link_seconds(source: str, target: str) -> float:
        return rng.choice([0.0005, 0.002, 0.002, 0.02])

    def jitter() -> float:
        return 8 if (draw := rng.random()) < 0.02 else 0.5 + draw

    token_seconds, block_seconds = rng.choice([0.0002, 0.003]), rng.choice([0.00005, 0.0005, 0.005])
    return Timing(
        step=lambda address, plan: step_seconds(address) * (0.7 + 0.1 * sum(map(len, plan))) * jitter(),
        link=lambda source, target: link_seconds(source, target) * jitter(),
        piece=lambda source, target, want, tokens: tokens * token_seconds * jitter(),
        report=lambda: 0.002 * jitter(),
        copy=lambda address, copy: len(copy.sources) * block_seconds * jitter(),
    )
