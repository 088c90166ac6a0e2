"""Many requests through one API process: what each costs, and whether its memory grows."""

import argparse
import asyncio
import json
import random
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import httpx
import psutil

from kvbench.live.router_process import cpu_seconds, start_router
from kvrelay.errors import KvrelayError
from kvrelay.figures import Figure
from kvrelay.requests import pack_params, pack_prompt
from kvrelay.settings import Settings
from kvrelay.types import SamplingParams
from kvrelay.v1 import inference_pb2 as pb

_SHORT_REPLY_TOKENS, _MEMORY_SAMPLES = 4, 5
_LONG_PROMPTS, _LONG_PROMPT_WORDS = 50, 4000
_WORDS = (argparse.__doc__ or "").split()  # Some English, with some code.

# Streams a reply of so many tokens, and returns how many messages brought it.
_Ask = Callable[[int], Awaitable[int]]


async def measure(settings: Settings, folder: Path, streams: int, requests: int) -> list[Figure]:
    figures = []
    async with AsyncExitStack() as stack:
        router, urls = await start_router(settings, folder, stack)
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(urlsplit(urls["grpc"]).netloc))
        mixed = [await _http_client(urls["http"], stack) for _ in range(streams // 2)]
        mixed += [_grpc_client(channel)] * (streams - len(mixed))
        done = 0
        rounds = -(-requests // (_MEMORY_SAMPLES * streams))
        for _ in range(_MEMORY_SAMPLES):
            before = cpu_seconds(router)
            await _run(mixed, rounds, _SHORT_REPLY_TOKENS)
            each = (cpu_seconds(router) - before) / (rounds * streams)
            note = f"{each * 1e3:.2f} ms of CPU for each, half of them on gRPC"
            done, megabytes = done + rounds * streams, router.memory_info().rss / 1e6
            figures.append(Figure(f"memory after {done:,} requests", f"{megabytes:.0f} MB", note, megabytes))
        figures.append(await _long_prompts(router, urls["http"]))
    return figures


async def _long_prompts(router: psutil.Process, url: str) -> Figure:
    """Of text that no cache has seen."""
    tokens, before = 0, cpu_seconds(router)
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        for _ in range(_LONG_PROMPTS):
            text = " ".join(random.choices(_WORDS, k=_LONG_PROMPT_WORDS))
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
            reply = (await http.post("/v1/chat/completions", json=body)).raise_for_status()
            tokens += reply.json()["usage"]["prompt_tokens"]
    each = (cpu_seconds(router) - before) / tokens * 1e6
    return Figure(
        "long prompts", f"{each:.1f} µs a token", f"of {tokens // _LONG_PROMPTS:,} tokens each", each
    )


async def _run(asks: list[_Ask], rounds: int, tokens: int) -> int:
    async def one_after_another(ask: _Ask) -> int:
        return sum([await ask(tokens) for _ in range(rounds)])

    return sum(await asyncio.gather(*map(one_after_another, asks)))


def _messages() -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Tell me a long story about the number {secrets.randbits(40)}."}]


def chat_request(tokens: int) -> bytes:
    """For a streamed reply of that length, as it goes on the wire."""
    body = json.dumps({"messages": _messages(), "max_tokens": tokens, "ignore_eos": True, "stream": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


async def _http_client(url: str, stack: AsyncExitStack) -> _Ask:
    """A bare connection, since a real client costs several times what the router does."""
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port, limit=1 << 24)
    stack.callback(writer.close)

    async def ask(tokens: int) -> int:
        writer.write(chat_request(tokens))
        if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise KvrelayError(f"the router answered {head.splitlines()[0].decode()}")
        if b'"finish_reason":"length"' not in (events := await reader.readuntil(b"\r\n0\r\n\r\n")):
            raise KvrelayError("a stream ended early")
        return events.count(b"\r\ndata: {")

    return ask


def _grpc_client(channel: grpc.aio.Channel) -> _Ask:
    method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(
        "/kvrelay.v1.InferenceService/GenerateStream"
    )

    async def ask(tokens: int) -> int:
        sampling = pack_params(SamplingParams(max_tokens=tokens, ignore_eos=True))
        request = pb.GenerateStreamRequest(prompts=[pack_prompt(_messages())], sampling=sampling)
        return len([message async for message in method(request.SerializeToString())])

    return ask
