"""`python -m kvbench.noisy_tenant`: what one tenant's costliest inputs, all at once, do to another tenant.

It starts a router on loopback, before stand-in workers that take as long over a step as a GPU does.
"""

import argparse
import asyncio
import json
import random
import secrets
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from subprocess import PIPE
from typing import NoReturn

import psutil
import uvloop

from kvbench.chaos.model import write_model
from kvbench.live import noise
from kvbench.live.noise import Caller
from kvbench.live.router_process import start_router
from kvrelay.config import load_settings
from kvrelay.errors import KvrelayError
from kvrelay.figures import Figure, percentiles, print_table
from kvrelay.tasks import until_one_ends

_STEP_SECONDS, _REQUESTS_PER_SECOND = 0.025, 20
# They keep both workers stepping, so that the quiet value includes the wait for a step's end too.
_STEADY_STREAMS = 4
_SETTLING_SECONDS = 10


async def measure(seconds: float) -> list[Figure]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model"
        write_model(folder, vocab_size=noise.VOCABULARY)
        keys = {tenant: secrets.token_hex() for tenant in ("quiet", "noisy")}
        settings = load_settings(
            {"model": "tiny", "host": "127.0.0.1", "port": 0, "grpc_port": 0}
            | {"api_key": [f"{key} {tenant}" for tenant, key in keys.items()]}
        )
        router, urls = await start_router(settings, folder, stack, _STEP_SECONDS)
        quiet, noisy = (Caller(urls["http"], urls["grpc"], key) for key in keys.values())
        idle_bytes, idle_files = router.memory_info().rss, router.num_fds()

        calm, _ = await _watch(quiet, router, seconds / 4)
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", noise.__name__, stdin=PIPE, stdout=PIPE
        )
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(json.dumps(noisy).encode() + b"\n")
            await child.stdout.readline()
            loud, peak_bytes = await _watch(quiet, router, seconds)
        finally:
            child.stdin.close()
        if await child.wait():
            raise KvrelayError("the noisy tenant's process failed")
        left = await _files_left(router, idle_files)

        growth = (peak_bytes - idle_bytes) / (1 << 20)
        return [
            Figure("p99 first token, alone", f"{calm * 1e3:.0f} ms", "", calm),
            Figure(
                "p99 first token, beside the noise", f"{loud * 1e3:.0f} ms", f"{loud / calm:.2f} times", loud
            ),
            Figure("most memory above idle", f"{growth:.0f} MiB", "", growth),
            Figure("descriptors left after", str(left), "", left),
            *[await _at_two_sizes(name, noisy) for name in noise.SIZED],
        ]


async def _watch(quiet: Caller, router: psutil.Process, seconds: float) -> tuple[float, int]:
    """Returns the p99 time to a first token, and the most memory that the router had."""
    peak, rng, asked = 0, random.Random(0), []

    async def steady_stream() -> NoReturn:
        while True:
            await _first_token_seconds(quiet, 200)

    async def arrive() -> None:
        nonlocal peak
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:  # Whatever became of earlier requests.
            asked.append(asyncio.create_task(_first_token_seconds(quiet, 1)))
            peak = max(peak, router.memory_info().rss)
            await asyncio.sleep(rng.expovariate(_REQUESTS_PER_SECOND))

    await until_one_ends(arrive(), *(steady_stream() for _ in range(_STEADY_STREAMS)))
    return percentiles(await asyncio.gather(*asked), 99)[0], peak


async def _first_token_seconds(caller: Caller, tokens: int) -> float:
    started = time.perf_counter()
    async with caller.connection() as (reader, writer):
        writer.write(caller.completion(prompt="Once upon a time", max_tokens=tokens, stream=True))
        if b" 200 " not in (status := await reader.readline()):
            raise KvrelayError(f"the quiet tenant got {status!r}")
        await reader.readuntil(b"data: ")
        seconds = time.perf_counter() - started
        await reader.read()
        return seconds


async def _files_left(router: psutil.Process, idle: int) -> int:
    with suppress(TimeoutError):
        async with asyncio.timeout(_SETTLING_SECONDS):
            while router.num_fds() > idle:  # noqa: ASYNC110 (another process has no event to wait for)
                await asyncio.sleep(0.05)
    return max(0, router.num_fds() - idle)


async def _at_two_sizes(name: str, caller: Caller) -> Figure:
    results = []
    for scale in (1, 10):
        started = time.perf_counter()
        status = await noise.SIZED[name](caller, scale)
        results.append(f"{status} in {(time.perf_counter() - started) * 1e3:.0f} ms")
    return Figure(name, results[0], f"ten times the size: {results[1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=120, help="of noise, after a quarter as long without"
    )
    if not (duration := parser.parse_args().seconds) > 0:
        parser.error("--seconds must be above 0")
    print_table(["Measure", "Value", ""], [figure[:3] for figure in uvloop.run(measure(duration))])
