"""One HTTP connection: uvicorn's protocol, with the bounds that uvicorn has no setting for.

They cover a client from before it has shown a key: the size of a head, the time to send it, requests
sent ahead, and the number of connections. A request's task is cancelled when its connection is lost.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from kvrelay.errors import InvalidRequestError, KvrelayError, UnavailableError
from router.frontend.http_errors import error_body
from router.limits import admission
from router.limits.access import request_id_of
from router.limits.refusals import BodyTooLargeError, HeadTooLargeError, UploadTimeoutError
from router.outputs.request_log import Entry, RequestLog

MAX_HEAD_BYTES, MAX_HEADERS, MAX_CHUNKS = 64 << 10, 128, 1 << 16
# To send a head, or the rest of a request that has been refused.
HEAD_SECONDS = 30
# Google's load balancer reuses an idle connection for 600 s, the longest of the usual ones.
IDLE_SECONDS = 620
MAX_PARTIAL_HEADS = 1024
# The parser cannot stop between requests, so it is fed this much at a time.
_SLICE_BYTES = 4096
# Of pipelined requests. Past it the connection closes after the reply under way, and the client resends.
MAX_AHEAD_BYTES = 16 << 10
# After each read that is thrown away, so that a refused upload cannot take the core.
_DISCARD_PAUSE_SECONDS = 0.005

# What a connection with no request to answer is waiting for.
_Awaited = Literal["head", "rest", "next request"]


class Connections:
    """A server's. At a limit, the one that has waited longest with no request to answer makes way."""

    def __init__(self, limit: int, request_log: RequestLog) -> None:
        self.limit, self.request_log = limit, request_log
        self.open: set[HttpConnection] = set()
        self.waiting: dict[HttpConnection, None] = {}
        self.in_mid_head: dict[HttpConnection, None] = {}

    def admit(self, new: "HttpConnection") -> bool:
        if len(self.open) >= self.limit:
            if not self.waiting:
                return False
            next(iter(self.waiting)).cut_off()
        self.open.add(new)
        return True

    def note_partial_head(self, connection: "HttpConnection") -> None:
        self.in_mid_head[connection] = None
        if len(self.in_mid_head) > MAX_PARTIAL_HEADS:
            next(iter(self.in_mid_head)).cut_off()

    def stop_waiting(self, connection: "HttpConnection") -> None:
        self.waiting.pop(connection, None)
        self.in_mid_head.pop(connection, None)


class _Transport:
    """What uvicorn is given, so that whenever it closes the connection, it does so our way."""

    def __init__(self, real: asyncio.Transport, close: Callable[[], None]) -> None:
        self._real, self.write, self.close = real, real.write, close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class HttpConnection(HttpToolsProtocol):
    def __init__(self, connections: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._all, self._app, self.app = connections, self.app, self._answer
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._task: asyncio.Task[Any] | None = None
        self._unparsed = self.url = b""
        self._part: Literal["head", "body"] | None = None  # Of a request, that is arriving.
        self._framing = self._chunks = 0  # Bytes since the last of a body, and that body's chunks.
        self._has_served = self._is_closing = self._discards = False
        self._awaited: _Awaited | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._read_deadline: asyncio.TimerHandle | None = None

    def cut_off(self) -> None:
        """With a reset, so that the kernel drops what is unsent too."""
        with suppress(OSError, AttributeError):  # It is closed already.
            raw = self._wire.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._wire.abort()
        self._forget()

    def is_clear(self) -> bool:
        return not (self.flow.write_paused or self._is_closing)

    def write_chunk(self, data: bytes) -> None:
        """Of a chunked reply that has begun."""
        self._wire.write(b"%x\r\n%b\r\n" % (len(data), data))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._wire = transport
        super().connection_made(_Transport(transport, self._close))  # type: ignore[arg-type]
        if self._all.admit(self):
            self._update_wait()
        else:
            self._refuse(UnavailableError(f"the router's {self._all.limit} connections are all in use"))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._forget()
        self._unset_keepalive_if_required()

    def shutdown(self) -> None:
        if self._unanswered:
            super().shutdown()
        else:
            self._wire.close()

    def data_received(self, data: bytes) -> None:
        if not (self._is_closing or self._discards):
            self._unparsed += data
            self._parse()
        if len(self._unparsed) > MAX_AHEAD_BYTES:
            self._unparsed, self._discards, self._unanswered[0].keep_alive = b"", True, False
        elif self._awaited == "rest" or self._discards:
            self.flow.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self._resume_reading)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._part, self._chunks = "head", 0

    def on_headers_complete(self) -> None:
        self._check_headers()
        if self._is_closing:
            return
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._part, self._framing = "body", 0
        if self._read_deadline and not self._wire.get_write_buffer_size():
            self._read_deadline.cancel()
            self._read_deadline = None

    def on_chunk_header(self) -> None:
        self._chunks += 1

    def on_body(self, body: bytes) -> None:
        if not self._is_closing:
            self._framing = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_closing:
            super().on_message_complete()
            self._part, self._framing = None, 0
            self.flow.resume_reading()  # Only reading shows that the client has left.

    def on_response_complete(self) -> None:
        self._has_served, self._task = True, None
        if self._is_closing:
            return
        self._unanswered.popleft()
        self._start_read_clock()
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]
        self._parse()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidRequestError("request: not valid HTTP"))

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        if self._is_closing:
            return
        scope["connection"], self._task = self, asyncio.current_task()
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            if not self._is_closing:
                raise

    def _parse(self) -> None:
        """It stops at a request that was sent ahead, until those before it have been answered."""
        data, start = self._unparsed, 0
        while start < len(data) and len(self._unanswered) < 2 and not self._is_closing:
            piece = data[start : start + min(_SLICE_BYTES, MAX_HEAD_BYTES - self._framing)]
            start += len(piece)
            self._framing += len(piece)
            super().data_received(piece)
            self._check_headers()
            if self._chunks > MAX_CHUNKS + 1:  # The last only marks the end.
                self._refuse(BodyTooLargeError(f"body: more chunks than the limit of {MAX_CHUNKS}"))
            elif self._framing >= MAX_HEAD_BYTES:
                limit = f"{MAX_HEAD_BYTES >> 10} KiB"
                self._refuse(HeadTooLargeError(f"headers: with the URL, larger than the limit of {limit}"))
        if self._is_closing:
            return
        self._unparsed = data[start:]
        if len(self._unanswered) > 1:  # uvicorn has paused, and would not see the client leave.
            self.flow.resume_reading()
        self._update_wait()

    def _check_headers(self) -> None:
        if len(self.headers or ()) > MAX_HEADERS:
            self._refuse(HeadTooLargeError(f"headers: more than the limit of {MAX_HEADERS}"))

    def _update_wait(self) -> None:
        has_begun = bool(self._part or self._framing)
        if self._unanswered:
            self._wait_for(None)
        elif self._part == "body":
            self._wait_for("rest")
        elif has_begun or not self._has_served:
            self._wait_for("head")
            if has_begun:
                self._all.note_partial_head(self)
        else:  # uvicorn times this wait. It would also keep the last request's head.
            self._wait_for("next request")
            self.cycle = self.scope = self.headers = None  # type: ignore[assignment]
            self.url = b""
            self.timeout_keep_alive_task = self.timeout_keep_alive_task or self.loop.call_later(
                self.timeout_keep_alive, self._close
            )

    def _wait_for(self, awaited: _Awaited | None) -> None:
        if awaited == self._awaited:
            return
        self._awaited = awaited
        self._all.stop_waiting(self)
        if self._deadline:
            self._deadline.cancel()
        if awaited:
            self._all.waiting[self] = None
        if awaited in ("head", "rest"):
            on_time = self._refuse_late_head if awaited == "head" else self.cut_off
            self._deadline = self.loop.call_later(HEAD_SECONDS, on_time)

    def _refuse_late_head(self) -> None:
        self._refuse(UploadTimeoutError(f"headers: not sent within the limit of {HEAD_SECONDS} s"))
        self._wire.close()

    def _refuse(self, error: KvrelayError) -> None:
        if self._is_closing:
            return
        # An answer must not land inside another, or be a request's second.
        is_own_turn = (
            not (self.pipeline or self.cycle.response_started)
            if self._part == "body"
            else (not self._unanswered)
        )
        request_id, body = request_id_of({}), error_body(error, self.url.decode("latin-1"))
        if not self._unanswered and self._part != "body":  # Otherwise the request has an entry of its own.
            self._all.request_log.record(Entry(request_id, outcome=error.code))
        if is_own_turn:
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            head += f"\r\nx-request-id: {request_id}\r\n\r\n"
            self._wire.write(STATUS_LINE[error.http_status] + head.encode() + body)
        self._part = self._part or "head"
        self._close()

    def _close(self) -> None:
        """Closing on unread bytes sends a reset, which can destroy the answer. So they are read first."""
        if self._is_closing:
            return
        is_sending = bool(self._part or self._unparsed or self._discards) and self in self._all.open
        self._abandon_requests()
        self._wait_for("rest")
        if not is_sending:
            self._wire.close()
            return
        self._all.in_mid_head.pop(self, None)
        self._resume_reading()
        if self._wire.can_write_eof():
            with suppress(OSError):
                self._wire.write_eof()

    def _resume_reading(self) -> None:
        if not self._wire.is_closing():
            self.flow.resume_reading()

    def _start_read_clock(self) -> None:
        """For the end of a reply, which stays in the transport's buffer when its request is over."""

        def check() -> None:
            self._read_deadline = None
            if self._wire.get_write_buffer_size():
                self.cut_off()

        if not self._read_deadline and self._wire.get_write_buffer_size():
            self._read_deadline = self.loop.call_later(admission.READ_SECONDS, check)

    def _abandon_requests(self) -> None:
        self._is_closing, self._unparsed = True, b""
        for cycle in self._unanswered:
            cycle.disconnected = True
        self._unanswered.clear()
        if (task := self._task) and task is not asyncio.current_task(self.loop):
            task.cancel()
        self._task = None

    def _forget(self) -> None:
        self._abandon_requests()
        self._wait_for(None)
        self._all.open.discard(self)
        if self._read_deadline:
            self._read_deadline.cancel()
