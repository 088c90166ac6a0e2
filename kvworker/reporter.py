"""Writes a worker's reports to its routers' streams, as `Reports` decides."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable

from kvrelay.v1 import worker_pb2 as pb
from kvworker.reports import Reports

# A timer may fire a little early by this clock.
_TIMER_SLACK_SECONDS = 0.001


class Reporter:
    """A change wakes only the streams that have something to write."""

    def __init__(self, reports: Reports, count_load: Callable[[], pb.WorkerLoad]) -> None:
        self._reports, self._count_load = reports, count_load
        self._mail: dict[Hashable, asyncio.Queue[pb.AttachResponse]] = {}
        self._is_sending_soon = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def note_change(self) -> None:
        self._reports.note_change()
        self._send_soon()

    def attach(self, router: Hashable, info: pb.WorkerInfo, *gossip: pb.Gossip) -> None:
        self._reports.attach(router, load := self._count_load(), time.monotonic())
        self._mail[router] = asyncio.Queue()
        self._mail[router].put_nowait(pb.AttachResponse(info=info, load=load, gossip=gossip))

    def detach(self, router: Hashable) -> None:
        self._reports.detach(router)
        del self._mail[router]

    async def reports_for(
        self, router: Hashable, is_over: Callable[[], bool]
    ) -> AsyncIterator[pb.AttachResponse]:
        """The greeting comes first. Ask for the next only when the last has been written."""
        mail, reports = self._mail[router], self._reports
        while True:
            yield await mail.get()
            reports.note_written(router)
            if reports.owes(router) or reports.next_turn_at < self._timer_at:
                self._send_soon()
            if is_over() and not reports.owes(router):
                return

    def _send_soon(self) -> None:
        """Changes that come together share a report."""
        if not self._is_sending_soon:
            self._is_sending_soon = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._is_sending_soon, now = False, time.monotonic()
        for router, report in self._reports.take(now, self._count_load):
            report.sent_at = now
            self._mail[router].put_nowait(report)
        if (turn_at := self._reports.next_turn_at) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            delay, self._timer_at = turn_at - now + _TIMER_SLACK_SECONDS, turn_at
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._send()
