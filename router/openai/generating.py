"""Sends one reply over HTTP, whole or as a stream of events."""

from contextlib import suppress
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.errors import KvrelayError
from kvrelay.tasks import until_one_ends
from kvrelay.v1 import inference_pb2 as pb
from router.access import Caller
from router.admission import Ticket
from router.openai.replies import END_OF_STREAM, Shaper, as_event, error_json
from router.openai.requests import Generation
from router.reply import shaped
from router.router import Router

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds tokens back.
]


class Generating:
    """Sends nothing before the first token, so that until then a failure can set the status."""

    def __init__(
        self, router: Router, body: Generation, request: pb.GenerateRequest, caller: Caller, ticket: Ticket
    ) -> None:
        self._router, self._body, self._caller, self._ticket = router, body, caller, ticket
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TimeoutError):  # The client has stopped reading. Returning closes its connection.
            # After the body, the only message is that the client or the response is gone.
            await until_one_ends(self._answer(scope, receive, send), receive())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        try:
            async with self._router.serving(self._request, self._caller, self._ticket) as reply:
                shaper = Shaper(self._body, reply, self._router.model_name)
                if not self._body.stream:
                    whole = await reply.whole()
                    content = await shaped(partial(shaper.whole, whole), whole)
                    await Response(content, media_type="application/json")(scope, receive, send)
                    return
                async for part in reply.parts():
                    event = await shaped(partial(shaper.event, part), [part])
                    if not begun:
                        begun = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                await send({"type": "http.response.body", "body": shaper.last_events()})
        except KvrelayError as error:
            if not begun:
                raise
            await send({"type": "http.response.body", "body": as_event(error_json(error)) + END_OF_STREAM})
