"""The same requests twice: undisturbed, and then in waves, with a fault in each wave."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kvbench.chaos.cluster import Cluster, holds_within
from kvbench.chaos.faults import Saboteur
from kvbench.chaos.model import write_model
from kvbench.chaos.report import Report
from kvbench.chaos.schedule import ROUTERS, WORKERS, Fault, seeded_faults
from kvbench.chaos.sites import behind_relays, in_namespaces
from kvbench.chaos.workload import Outputs, Request, ask, difference, seeded_requests
from kvrelay import AsyncClient
from kvrelay.errors import KvrelayError

log = logging.getLogger(__name__)

# Few enough blocks that a wave fills a pool, and host memory too.
_WORKER_FLAGS = ("--num-kv-blocks", 384, "--kv-transport", "grpc", "--swap-space", 0.002)
_UNDISTURBED_AT_ONCE = 48
_RETRY_SECONDS = 60
_SETTLE_SECONDS = 15
# Between the requests that come once a fault has begun.
_TRICKLE_SECONDS = 0.15


def run_chaos(
    folder: Path,
    *,
    requests: int,
    faults: int,
    seed: int,
    namespaces: bool = False,
    tp_size: int = 1,
    worker_flags: Sequence[str] = (),
) -> Report:
    """Writes the model and the processes' logs to `folder`."""
    report = Report(requests)
    with (
        in_namespaces() if namespaces else behind_relays() as new_site,
        Cluster(write_model(folder / "model"), folder, new_site) as cluster,
    ):
        try:
            with _timed(report, "start"):
                for name in ROUTERS:
                    cluster.add_router(name)
                for name in WORKERS:
                    cluster.add_worker(
                        name,
                        name.partition("-")[0],
                        *_WORKER_FLAGS,
                        "--kv-disk-path",
                        folder / "kv",
                        "--tensor-parallel-size",
                        tp_size,
                        *worker_flags,
                    )
                cluster.wait_until_whole()
            asyncio.run(
                _Run(cluster, report, seeded_requests(requests, seed)).run(
                    seeded_faults(faults, seed, tp_size)
                )
            )
            with _timed(report, "recovery"):
                cluster.wait_until_whole()
                holds_within(_SETTLE_SECONDS, lambda: not cluster.leftovers())
            report.problems += cluster.leftovers()
        except KvrelayError as error:
            report.problems.append(str(error))
        report.failovers, report.migrations = cluster.total("failovers"), cluster.total("migrations")
        report.reused = {
            one: cluster.workers_total(f"prompt_tokens_from_{one}") for one in ("host", "disk", "peer")
        }
    crashed = [part.log.name for part in cluster.parts if b"Traceback" in part.log.read_bytes()]
    report.problems += [f"{name} has a traceback" for name in crashed]
    return report


class _Run:
    def __init__(self, cluster: Cluster, report: Report, requests: list[Request]) -> None:
        self._cluster, self._report, self._requests = cluster, report, requests
        self._saboteur, self._expected = Saboteur(cluster), list[Outputs]()
        self._in_flight: set[asyncio.Task[None]] = set()

    async def run(self, faults: list[Fault]) -> None:
        addresses, key = [router.address for router in self._cluster.routers], self._cluster.api_key
        numbers, report = range(len(self._requests)), self._report
        async with AsyncClient(addresses, api_key=key, retry_seconds=_RETRY_SECONDS) as self._client:
            with _timed(report, "undisturbed"):
                room = asyncio.Semaphore(_UNDISTURBED_AT_ONCE)
                self._expected = await asyncio.gather(*(self._ask_calmly(n, room) for n in numbers))
            replies = [[t for one in each.values() for t in one.token_ids] for each in self._expected]
            report.tokens, report.distinct_outputs = sum(map(len, replies)), len({*map(tuple, replies)})
            report.distinct_token_ids = len({token_id for reply in replies for token_id in reply})
            with _timed(report, "under faults"):
                for index, fault in enumerate(faults):
                    # Or on a slow machine, the backlog would grow until requests passed their deadlines.
                    earlier = [*self._in_flight]
                    await self._wave(fault, numbers[index :: len(faults)])
                    await asyncio.gather(*earlier)
                await asyncio.gather(*self._in_flight)

    async def _ask_calmly(self, number: int, room: asyncio.Semaphore) -> Outputs:
        async with room:
            return await ask(self._client, self._requests[number], f"calm-{number}", "calm")

    async def _wave(self, fault: Fault, numbers: range) -> None:
        report, saboteur, before = self._report, self._saboteur, len(numbers) - len(numbers) // 3
        await asyncio.to_thread(saboteur.wait_until_bearable, fault)
        for number in numbers[:before]:
            self._begin(number)
        report.busy_victims += await asyncio.to_thread(saboteur.wait_until_busy, fault)
        later = list(numbers[before:])
        if later and not self._in_flight:
            self._begin(later.pop())
        log.info("%s %s, with %d request(s) in flight", fault.kind, fault.victim, len(self._in_flight))
        report.faults[fault.target, fault.kind] += 1
        report.in_flight.append(len(self._in_flight))
        await asyncio.gather(asyncio.to_thread(saboteur.apply, fault), self._trickle(later))

    async def _trickle(self, numbers: list[int]) -> None:
        for number in numbers:
            await asyncio.sleep(_TRICKLE_SECONDS)
            self._begin(number)

    def _begin(self, number: int) -> None:
        self._in_flight.add(task := asyncio.create_task(self._check(number)))
        task.add_done_callback(self._in_flight.remove)

    async def _check(self, number: int) -> None:
        request, name = self._requests[number], f"chaos-{number}"
        try:
            # With the first salt, prompts would be cached and have no KV to transfer.
            problem = difference(self._expected[number], await ask(self._client, request, name, "chaos"))
        except Exception as error:  # Nothing else awaits this task.
            problem = repr(error)
        if problem:
            manner = "streamed" if request.is_streamed else "whole"
            self._report.problems.append(f"{name} ({request.sort}, {manner}): {problem}")
            log.warning("%s", self._report.problems[-1])
        else:
            self._report.identical += 1


@contextmanager
def _timed(report: Report, phase: str) -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        report.seconds[phase] = time.monotonic() - began
