"""Clients that only keep what arrives, and when. A real client costs more than the router does."""

import asyncio
import json
import struct
import time
from collections.abc import Callable

from kvrelay.requests import pack_params, pack_prompt
from kvrelay.types import SamplingParams
from kvrelay.v1 import inference_pb2 as pb

Messages = list[dict[str, str]]
_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _INITIAL_WINDOW_SIZE, _WINDOW = 4, 4, 1 << 30


class BareClient(asyncio.Protocol):
    """A connection that streams one reply after another. `next_request` gives messages and a length."""

    def __init__(self, next_request: Callable[[], tuple[Messages, int]]) -> None:
        self.reads: list[tuple[float, bytes]] = []
        self.begun = 0  # Streams that have been answered.
        self._next_request = next_request

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert hasattr(transport, "write")
        self._write = transport.write
        self._begin()

    def _begin(self) -> None:
        raise NotImplementedError


class HttpClient(BareClient):
    def __init__(self, path: str, next_request: Callable[[], tuple[Messages, int]]) -> None:
        super().__init__(next_request)
        self._path = path

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.monotonic(), data))
        self.begun = 1
        if data.endswith(b"0\r\n\r\n"):
            self._begin()

    def _begin(self) -> None:
        messages, tokens = self._next_request()
        is_responses = self._path.endswith("responses")
        names = ("input", "max_output_tokens") if is_responses else ("messages", "max_tokens")
        body = json.dumps(dict(zip(names, (messages, tokens), strict=True)) | {"stream": True})
        head = f"POST {self._path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        self._write((head + body).encode())


class GrpcClient(BareClient):
    """Just enough of HTTP/2, for several streams at once."""

    def __init__(self, streams: int, next_request: Callable[[], tuple[Messages, int]]) -> None:
        super().__init__(next_request)
        self._streams, self._stream_id, self._unparsed = streams, -1, b""

    def data_received(self, data: bytes) -> None:
        now, data, start = time.monotonic(), self._unparsed + data, 0
        while len(data) - start >= 9:
            head, flags = struct.unpack_from(">IB", data, start)
            if (end := start + 9 + (head >> 8)) > len(data):
                break
            kind, payload, start = head & 0xFF, data[start + 9 : end], end
            if kind == _DATA:
                self.reads.append((now, payload))
            elif kind == _HEADERS and flags & _END_STREAM:
                self._call()
            elif kind == _HEADERS:
                self.begun += 1
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._write(_frame(kind, _ACK, 0, payload * (kind == _PING)))
        self._unparsed = data[start:]

    def _begin(self) -> None:
        self._write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._write(_frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW)))
        self._write(_frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WINDOW)))
        for _ in range(self._streams):
            self._call()

    def _call(self) -> None:
        messages, tokens = self._next_request()
        sampling = pack_params(SamplingParams(max_tokens=tokens))
        body = pb.GenerateStreamRequest(
            prompts=[pack_prompt(messages)], sampling=sampling
        ).SerializeToString()
        headers = {
            b":method": b"POST",
            b":scheme": b"http",
            b":path": b"/kvrelay.v1.InferenceService/GenerateStream",
            b":authority": b"localhost",
            b"content-type": b"application/grpc",
            b"te": b"trailers",
        }
        block = b"".join(b"\0%c%b%c%b" % (len(name), name, len(text), text) for name, text in headers.items())
        self._stream_id += 2
        self._write(_frame(_HEADERS, _END_HEADERS, self._stream_id, block))
        self._write(_frame(_DATA, _END_STREAM, self._stream_id, struct.pack(">BI", 0, len(body)) + body))


def _frame(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream_id) + payload
