"""How many tokens one API process streams, and how much later than the workers sent them they arrive.

Stand-in workers step as an H100 does with Llama-3-8B and 128 sequences. Each token is a word that says in
which millisecond it was sent.
"""

import asyncio
import random
import re
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from tokenizers import Tokenizer

from kvbench.live.bare_clients import BareClient, GrpcClient, HttpClient, Messages
from kvbench.live.router_process import cpu_seconds, start_router_process
from kvbench.live.stand_in import StandIn
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.figures import Figure, percentiles
from kvrelay.network import Network
from kvrelay.settings import Settings

_STREAMS_PER_WORKER, _STEP_SECONDS = 128, 0.0115  # A stand-in's own work makes that about 12.3 ms.
_REPLY_TOKENS = range(1000, 3000)
_WORD = re.compile(rb" [A-Za-z]{4,}")
_MOST_WORDS = 16_384
_START_SECONDS = 120
_PATHS = {"HTTP": "/v1/chat/completions", "Responses": "/v1/responses", "Messages": "/v1/messages"}


class _Clock:
    def __init__(self, folder: Path) -> None:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        texts = tokenizer.decode_batch([[token, token] for token in range(tokenizer.get_vocab_size())])
        # The second of the two, since some tokenizers drop a first space.
        words = {text[len(text) // 2 :].encode(): token for token, text in enumerate(texts)}
        self._words = [word for word in words if _WORD.fullmatch(word)][:_MOST_WORDS]
        if not self._words:
            raise StartupError("this benchmark needs a tokenizer that has whole words")
        self._tokens = [words[word] for word in self._words]
        self._milliseconds = {word: index for index, word in enumerate(self._words)}

    def token(self) -> int:
        return self._tokens[int(time.monotonic() * 1e3) % len(self._tokens)]

    def delays_ms(self, arrived_at: float, data: bytes) -> list[float]:
        if b"data: " in data:  # Events' names are words too, and some events repeat the whole text.
            data = b"".join(line for line in data.splitlines() if b'"delta":' in line)
        sent = (self._milliseconds.get(word) for word in _WORD.findall(data))
        return [(arrived_at * 1e3 - one) % len(self._words) for one in sent if one is not None]


async def measure(settings: Settings, folder: Path, streams: int, seconds: float) -> list[Figure]:
    clock, figures = _Clock(folder), []
    async with AsyncExitStack() as stack:
        router, urls = await _start(settings, folder, clock, streams, stack)
        for api in (*_PATHS, "gRPC"):
            delays, messages, [cpu] = await _stream(urls, api, streams, seconds, clock, [router])
            rate, (median, tail) = len(delays) / seconds, percentiles(delays, 50, 99)
            note = (
                f"delay {median:.0f} ms, p99 {tail:.0f} ms; {messages / seconds:,.0f} messages/s; "
                f"{cpu / seconds:.0%} of a core"
            )
            figures.append(Figure(f"{api}, {streams} streams", f"{rate:,.0f} tokens/s", note, rate))
    async with AsyncExitStack() as stack:
        two = settings.model_copy(update={"api_server_count": 2})
        parent, urls = await _start(two, folder, clock, streams, stack)
        # One gRPC connection goes to one process, and the other only watches the same workers.
        delays, _, (own, *apis) = await _stream(
            urls, "gRPC", streams, seconds, clock, [parent, *parent.children()]
        )
        each = (own + min(apis)) / len(delays) * 1e6
        figures.append(
            Figure("not spread", f"{each:.2f} µs a token", "in the parent and an idle process", each)
        )
    return figures


async def _start(
    settings: Settings, folder: Path, clock: _Clock, streams: int, stack: AsyncExitStack
) -> tuple[psutil.Process, dict[str, str]]:
    addresses = []
    for index in range(-(-streams // _STREAMS_PER_WORKER)):
        worker = StandIn("decode", 1 << 30, _STEP_SECONDS, name=str(index))
        worker.next_token = clock.token
        addresses.append(await worker.start(Network(settings)))
        stack.push_async_callback(worker.server.stop, None)
    colocated = settings.model_copy(update={"placement": "colocated"})
    return await start_router_process(colocated, folder, addresses, stack)


async def _stream(
    urls: dict[str, str], api: str, streams: int, seconds: float, clock: _Clock, watched: list[psutil.Process]
) -> tuple[list[float], int, list[float]]:
    """Each token's delay, the number of messages, and each watched process's CPU time."""
    url, rng = urlsplit(urls["grpc" if api == "gRPC" else "http"]), random.Random(0)

    def request() -> tuple[Messages, int]:
        return [{"role": "user", "content": f"Tell me about {rng.random()}."}], rng.choice(_REPLY_TOKENS)

    new: Callable[[], BareClient] = (
        (lambda: GrpcClient(streams, request))
        if api == "gRPC"
        else (lambda: HttpClient(_PATHS[api], request))
    )
    async with AsyncExitStack() as stack:
        clients = []
        for _ in range(1 if api == "gRPC" else streams):
            wire, client = await asyncio.get_running_loop().create_connection(
                new, url.hostname or "", url.port or 0
            )
            stack.callback(wire.abort)
            clients.append(client)
        await _until_begun(clients, streams)
        await asyncio.sleep(seconds)  # For the router to catch up with what came meanwhile.
        for client in clients:
            client.reads.clear()
        before = [*map(cpu_seconds, watched)]
        await asyncio.sleep(seconds)
        used = [cpu_seconds(process) - start for process, start in zip(watched, before, strict=True)]
    await asyncio.sleep(0)  # Lets the connections close before the long count.
    reads = [read for client in clients for read in client.reads]
    if not (delays := [delay for read in reads for delay in clock.delays_ms(*read)]):
        raise KvrelayError(f"no token came on {api}")
    return delays, len(reads), used


async def _until_begun(clients: list[BareClient], streams: int) -> None:
    try:
        async with asyncio.timeout(_START_SECONDS):
            while sum(client.begun for client in clients) < streams:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise KvrelayError(f"{streams} streams had not all begun after {_START_SECONDS} s") from None
