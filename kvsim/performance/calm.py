"""A cluster in which nothing goes wrong, and each step takes the time that its work calls for."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvengine.cache.limits import Limits
from kvengine.cache.tiers import Copy
from kvengine.plan import work_of
from kvrelay.blocks import DISK
from kvrelay.settings import Placement
from kvrelay.step_time import Work
from kvrelay.v1.worker_pb2 import Targets
from kvsim.cluster.router import RouterSpec
from kvsim.cluster.timing import Timing
from kvsim.cluster.worker import Worker, WorkerSpec
from kvsim.cluster.world import World
from kvsim.performance.fast_worker import FastForwardWorker
from kvsim.performance.links import Link, Links
from router.dispatch.dispatcher import Patience

_MESSAGE_SECONDS = 0.0002
START_SECONDS = 0.001  # By then the router has all its workers.


class Machine(NamedTuple):
    role: str
    limits: Limits
    step_seconds: Callable[[Work], float]  # What its device really takes. The worker must find that out.
    link: Link = Link()
    # By cache group, the time to copy a block to or from host memory, and the disk.
    block_seconds: Sequence[tuple[float, float]] = ()

    def copy_seconds(self, copy: Copy) -> float:
        return len(copy.sources) * self.block_seconds[copy.group][DISK in (copy.source, copy.target)]


def calm_world(
    machines: Sequence[Machine],
    placement: Placement,
    targets: Targets,
    *,
    fast_forwards: bool = False,
    stride: int = 1,
) -> World:
    """If it `fast_forwards`, workers skip uneventful steps, and report a stream's tokens in bunches."""
    by_address = {f"{one.role}{index}": one for index, one in enumerate(machines)}
    links = Links({address: one.link for address, one in by_address.items()})
    world: World = World(
        Timing(
            step=lambda address, plan: by_address[address].step_seconds(work_of(plan)),
            link=lambda source, target: _MESSAGE_SECONDS,
            piece=lambda *piece: links.piece_seconds(world.clock.now, *piece),
            report=lambda: _MESSAGE_SECONDS,
            copy=lambda address, copy: by_address[address].copy_seconds(copy),
        )
    )
    for address, (role, limits, step_seconds, *_) in by_address.items():
        spec = WorkerSpec(address, role, limits, False, limits.max_step_tokens, checks_kv=False)
        FastForwardWorker(world, spec, step_seconds, stride) if fast_forwards else Worker(world, spec)
    for worker in world.workers:  # As a real worker does at its start.
        for power in range(int(math.log2(worker.spec.limits.max_step_tokens)) // 2 + 1):
            work = Work.of([(0, 4**power)])
            worker.state.scheduler.step_times.observe(work, by_address[worker.address].step_seconds(work))
    world.start(RouterSpec("router", placement, Patience(math.inf, math.inf), tuple(by_address), targets))
    return world
