"""Sends one reply over HTTP, whole or as a stream of events."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

import orjson
from starlette.types import Send

from kvrelay.errors import KvrelayError
from kvrelay.types import Completion
from router.limits.access import Caller
from router.limits.admission import SMALL_BYTES, Ticket
from router.outputs.reply import Reply
from router.outputs.request_log import Entry

# A stream is never silent for twice this. Proxies commonly cut one after 60 s.
KEEP_ALIVE_SECONDS = 15
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds tokens back.
]


class Shaping(Protocol):
    """Writes a reply in one API's shape."""

    def event(self, part: Completion) -> bytes: ...
    def last_events(self) -> bytes: ...
    def whole_start(self) -> bytes: ...
    def whole_choice(self, completion: Completion) -> bytes: ...
    def whole_end(self) -> bytes: ...


class Chunks(Protocol):
    """The body of a reply that has begun."""

    def is_clear(self) -> bool: ...
    def write_chunk(self, data: bytes) -> None: ...


class Exchange(NamedTuple):
    """A request that has been let in."""

    caller: Caller
    ticket: Ticket
    entry: Entry
    send: Send
    reply_headers: list[tuple[bytes, bytes]]  # They go with whatever answers it.
    chunks: Chunks

    async def answer(self, content: object) -> None:
        self.ticket.hold_unsent(len(body := orjson.dumps(content)))
        self.ticket.start_read_clock()
        await _send_json(self.send, body)

    async def fail_as_stream(self, error: KvrelayError, events: bytes) -> None:
        self.ticket.hold_unsent(len(events))
        self.ticket.start_read_clock()
        self.entry.outcome = error.code
        await _start(self.send, _STREAM_HEADERS)
        await _end(self.send, events)


class _Events:
    """A stream's `Outlet`."""

    def __init__(self, shaper: Shaping, chunks: Chunks) -> None:
        self._shaper, self._chunks, self.is_clear, self.is_quiet = shaper, chunks, chunks.is_clear, True

    def write(self, part: Completion) -> None:
        if event := self._shaper.event(part):
            self.is_quiet = False
            self._chunks.write_chunk(event)


async def send_stream(
    reply: Reply, shaper: Shaping, failure_events: Callable[[KvrelayError], bytes], exchange: Exchange
) -> None:
    """Sends nothing before the first token or keep-alive, so that until then a failure can set the status."""
    send, begun, events = exchange.send, False, _Events(shaper, exchange.chunks)

    async def keep_alive() -> None:
        nonlocal begun
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not begun:
                begun = True
                await _start(send, _STREAM_HEADERS)
            if events.is_quiet:
                await _more(send, b": keep-alive\n\n")
            events.is_quiet = True

    keeping_alive = asyncio.create_task(keep_alive())
    try:
        async for event in reply.parts(shaper.event, events):
            if not begun:
                begun = True
                await _start(send, _STREAM_HEADERS)
            if event:
                events.is_quiet = False
                await _more(send, event)
        last = shaper.last_events()
    except KvrelayError as error:
        if not begun:
            raise
        exchange.entry.outcome, last = error.code, failure_events(error)
    finally:
        keeping_alive.cancel()
    await _end(send, last)


async def send_whole(reply: Reply, shaper: Shaping, send: Send) -> None:
    """A large reply is made a choice at a time, and no faster than the client reads it."""
    await reply.wait_for_end()
    pending, separator, begun = bytearray(shaper.whole_start()), b"", False
    async for choice in reply.parts(shaper.whole_choice):
        pending += separator + choice
        separator = b","
        if len(pending) > SMALL_BYTES:
            if not begun:
                begun = True
                await _start(send, _JSON_HEADERS)
            await _more(send, bytes(pending))
            pending.clear()
    await (_end if begun else _send_json)(send, bytes(pending) + shaper.whole_end())


async def _send_json(send: Send, content: bytes) -> None:
    await _start(send, [*_JSON_HEADERS, (b"content-length", b"%d" % len(content))])
    await _end(send, content)


async def _start(send: Send, headers: list[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": headers})


def _more(send: Send, body: bytes) -> Awaitable[None]:
    """It first waits until little is left of what was sent before."""
    return send({"type": "http.response.body", "body": body, "more_body": True})


async def _end(send: Send, body: bytes) -> None:
    """Returns only once little is left unsent, so that the rest counts against its request until then."""
    if len(body) > SMALL_BYTES:
        await _more(send, body)
        body = b""
    await send({"type": "http.response.body", "body": body})
