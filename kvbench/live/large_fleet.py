"""`python -m kvbench.live.large_fleet`: a router's CPU for each token and request, by the size of its fleet.

Real router processes stream over HTTP from stand-in workers, each on a gRPC stream of its own. Every
stand-in has the same number of places, and the more they are the slower they step, so that every fleet
gives the same tokens a second and fits two cores. Pings and the pace of news are not slowed.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
import psutil
import uvloop
from huggingface_hub import snapshot_download

from kvbench.live.router_load import chat_request
from kvbench.live.router_process import cpu_seconds
from kvbench.live.stand_in import allow_many_sockets
from kvrelay.config import load_settings
from kvrelay.division import divide
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.figures import print_table
from kvrelay.vocabulary import read_model_json

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With an empty queue, this share of the places is taken.
_BUSY = 0.75
_SHORT_REPLY = 4
_CONNECTIONS_PER_SECOND = 400
_LOOK_SECONDS = 3  # The status of a large fleet is costly.


class _Load(NamedTuple):
    unit: str
    reply_tokens: int | None  # None for a reply that outlasts the run.
    places: int  # Of each worker.
    tokens_per_second: float  # Of the whole fleet, when it is full.


class _Cluster:
    def __init__(self, stack: AsyncExitStack, load: _Load) -> None:
        self._stack, self._load, self._rng = stack, load, random.Random(0)
        self._routers: list[tuple[psutil.Process, str]] = []
        self._clients: list[asyncio.Task[None]] = []
        self._replies = 0

    async def start(self, folder: Path, workers: int, routers: int) -> None:
        config = read_model_json(folder / "config.json")
        self.step_seconds = workers * self._load.places / self._load.tokens_per_second
        arguments = [config.get("text_config", config)["vocab_size"], self.step_seconds]
        arguments += ["--workers", workers, "--max-num-seqs", self._load.places]
        self._stand_ins = await self._spawn("kvbench.live.stand_in", *map(str, arguments))
        addresses = json.loads(await _ask(self._stand_ins, ""))
        roles = {address: ("prefill", "decode")[index % 2] for index, address in enumerate(addresses)}
        flags = {"port": 0, "grpc_port": 0, "api_server_count": 1, "max_queued_requests": 1 << 14}
        settings = load_settings({"model": str(folder), **flags}).model_dump(mode="json")
        launch = json.dumps({"settings": settings, "folder": str(folder)})
        for share in divide([*map(str, range(routers))], roles).values():
            process = await self._spawn("kvctl.child", "router")
            if "error" in (urls := json.loads(await _ask(process, f"{launch}\n{json.dumps([share, {}])}\n"))):
                raise StartupError(urls["error"])
            self._routers.append((psutil.Process(process.pid), urls["http"]))
        self._stack.callback(lambda: [client.cancel() for client in self._clients])

    async def fill(self, streams: int) -> None:
        while (count := len(self._clients)) < streams:
            self._clients.append(
                asyncio.create_task(self._ask_forever(self._routers[count % len(self._routers)][1]))
            )
            if not count % 10:
                await asyncio.sleep(10 / _CONNECTIONS_PER_SECOND)
        # Of short requests, some are always on their way.
        least = streams * (0.9 if self._load.reply_tokens else 1)
        while sum(status["requests"] for status in await self._statuses()) < least:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        await asyncio.sleep(1 + self.step_seconds)
        # The rush of requests leaves reports unread, and a first catching up takes time too.
        for _ in range(2):
            generated = int(await _ask(self._stand_ins, "\n"))
            while await self._tokens_heard_of() < generated:  # noqa: ASYNC110
                await asyncio.sleep(_LOOK_SECONDS)

    async def measure(self, seconds: float) -> tuple[float, float]:
        """The routers' cores in use, and the load's units a second."""

        async def totals() -> tuple[float, float, float]:
            tokens = int(await _ask(self._stand_ins, "\n"))
            cpu = sum(cpu_seconds(process) for process, _ in self._routers)
            return time.perf_counter(), cpu, self._replies if self._load.reply_tokens else tokens

        before = await totals()
        await asyncio.sleep(seconds)
        elapsed, cpu, units = (new - old for new, old in zip(await totals(), before, strict=True))
        return cpu / elapsed, units / elapsed

    async def queued(self) -> int:
        return sum(status["queued"] for status in await self._statuses())

    async def _tokens_heard_of(self) -> int:
        workers = {one["id"]: one for status in await self._statuses() for one in status["workers"]}
        return sum(one["tokens_generated"] for one in workers.values())

    async def _statuses(self) -> list[dict[str, Any]]:
        """It also checks that the run is undisturbed."""
        for client in self._clients:
            if client.done():
                client.result()
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            statuses = [(await http.get(f"{url}/status")).json() for _, url in self._routers]
        if any(status["failovers"] for status in statuses):
            raise KvrelayError("a link was lost, so the machine is too busy; lower --tokens-per-second")
        return statuses

    async def _spawn(self, *arguments: str) -> asyncio.subprocess.Process:
        command = [sys.executable, "-P", "-m", *arguments]
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        self._stack.push_async_callback(process.wait)
        self._stack.callback(process.kill)
        return process

    async def _ask_forever(self, url: str) -> None:
        """On a bare connection, since a real client costs several times what the router does."""
        reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
        usual = self._load.reply_tokens
        # So that replies end evenly from the start.
        tokens = self._rng.randint(1, usual) if usual else 1 << 17
        try:
            while True:
                writer.write(chat_request(tokens))
                if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                    raise KvrelayError(f"the router answered {head.splitlines()[0].decode()}")
                while not usual and await reader.read(1 << 16):
                    pass
                if not usual or b'"finish_reason":"length"' not in await reader.readuntil(b"\r\n0\r\n\r\n"):
                    raise KvrelayError("a stream ended early")
                self._replies, tokens = self._replies + 1, usual
        finally:
            writer.close()


async def _ask(process: asyncio.subprocess.Process, text: str) -> bytes:
    assert process.stdin
    assert process.stdout
    process.stdin.write(text.encode())
    return await process.stdout.readline()


async def _compare(options: argparse.Namespace, folder: Path) -> None:
    loads = [
        _Load("token", None, options.places, options.tokens_per_second),
        _Load(
            "request", _SHORT_REPLY, max(1, options.places // 4), options.requests_per_second * _SHORT_REPLY
        ),
    ]
    loads = [load for load in loads if options.only in (None, f"{load.unit}s")]
    rows, firsts = [], dict[tuple[str, str], float]()
    for load, workers in product(loads, options.workers):
        async with AsyncExitStack() as stack:
            await (cluster := _Cluster(stack, load)).start(folder, workers, options.routers)
            about, places = (str(workers), f"{cluster.step_seconds * 1e3:,.0f}"), workers * load.places
            if not load.reply_tokens:
                await cluster.fill(0)
                cores, _ = await cluster.measure(options.seconds / 2)
                rows.append(("no requests", *about, "0", "", f"{cores / options.routers:.1%}", "", ""))
            for queue, streams in (("empty", int(_BUSY * places)), ("full", places + options.queued)):
                await cluster.fill(streams)
                cores, rate = await cluster.measure(options.seconds)
                ratio = cores / rate / firsts.setdefault((load.unit, queue), cores / rate)
                figures = f"{rate:,.0f}", f"{cores / options.routers:.1%}", f"{cores / rate * 1e6:,.0f}"
                name, queued = f"{load.unit}s, {queue} queue", await cluster.queued()
                rows.append((name, *about, str(queued), *figures, f"{ratio:.2f}"))
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    headings = ["Load", "Workers", "Step, ms", "Queued", "A second", "A router's core", "CPU for each, µs"]
    print_table([*headings, "Ratio"], sorted(rows, key=lambda row: row[0]))
    print(f"A request has {_SHORT_REPLY} tokens. The stand-ins are slowed, as the steps show.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL, help="a name or folder; only its tokenizer and config")
    parser.add_argument("--workers", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--routers", type=int, default=2, help="up to two, each watches every worker")
    parser.add_argument("--tokens-per-second", type=float, default=8000, help="of a full fleet")
    parser.add_argument("--requests-per-second", type=float, default=300, help="likewise")
    parser.add_argument("--places", type=int, default=8, help="of a worker; a quarter as many for requests")
    parser.add_argument("--only", choices=["tokens", "requests"])
    parser.add_argument("--queued", type=int, default=1000, help="requests in a full queue")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement")
    options = parser.parse_args(arguments)
    if not (folder := Path(options.model)).is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["tokenizer.json", "*config.json"]))
    allow_many_sockets()
    uvloop.run(_compare(options, folder))


if __name__ == "__main__":
    main()
