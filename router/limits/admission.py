"""What each tenant makes the router hold or spend: places in the queue, bytes, threads and tokens.

A request does all of that through its `Ticket`, which counts from before the request is read until
the reply has been sent and no thread works for it any longer. The counts cover all of a router's API
processes. Threads are each process's own.
"""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TypeVar, cast

from kvrelay.errors import OverloadedError, UnavailableError
from router.dispatch.workers import BATCH_SHARE
from router.lifecycle import Lifecycle
from router.limits.quotas import Quotas
from router.limits.refusals import CutOffError, UploadTimeoutError
from router.limits.tenant_threads import TenantThreads
from router.shared_numbers import SharedNumbers, Table

MAX_HELD_BYTES = 1 << 30
# A tenant with this much unsent is refused requests whose replies will not be small.
MAX_UNSENT_BYTES = 128 << 20
SMALL_BYTES = 64 << 10
# For a client to send a request's body, and to read the rest of a reply that has ended.
UPLOAD_SECONDS = READ_SECONDS = 60
SHUTTING_DOWN = "the router is shutting down"
# Of the queue and of the bytes. A tenant may have this much, whatever the others have.
_ASSURED_SHARE = 1 / 16
# At once, for each tenant.
_GRAMMAR_CHECKS, _UNSEEN_UPLOADS = 2, 16

# The columns of what is held. Only the router as a whole has the last.
_COMPLETIONS, _SIZE, _UNSENT, _QUEUED = range(4)

_Result = TypeVar("_Result")


class _Account:
    """One tenant's, while it has requests in this process."""

    def __init__(self, held: Table, has_rivals: Callable[[], bool]) -> None:
        self.users, self.held = 0, held
        self.threads = TenantThreads(has_rivals)
        self.grammar_turns = asyncio.Semaphore(_GRAMMAR_CHECKS)
        self.upload_turns = asyncio.Semaphore(_UNSEEN_UPLOADS)


class Admission:
    def __init__(
        self, max_queued: int, placed: Callable[[], int], quotas: Quotas, numbers: SharedNumbers
    ) -> None:
        """`placed` counts this process's completions that workers have. All others count as queued."""
        self.max_queued, self._placed, self.quotas, self._numbers = max_queued, placed, quotas, numbers
        self._held = numbers.table("held", _QUEUED + 1, is_transient=True)
        self._accounts: dict[str, _Account] = {}
        self._lifecycle = Lifecycle(numbers)

    @property
    def completions(self) -> int:
        return int(self._held.total(_COMPLETIONS))

    @property
    def size(self) -> int:
        return int(self._held.total(_SIZE))

    @property
    def queued(self) -> int:
        self.recount_queue()
        return int(self._held.total(_QUEUED))

    def recount_queue(self) -> None:
        """So that the other processes see what has been placed."""
        self._held.own[_QUEUED] = max(0, self._held.own[_COMPLETIONS] - self._placed())

    def tick(self) -> None:
        """An account's threads end with it."""
        self.recount_queue()
        for tenant, account in list(self._accounts.items()):
            if not account.users and account.threads.is_rested:
                del self._accounts[tenant]

    @asynccontextmanager
    async def ticket(self, tenant: str, *, resumes: bool = False) -> AsyncIterator["Ticket"]:
        """A stream that resumes was accepted once already, so it may overfill the queue."""
        self._check_room(account := self._account(tenant), resumes=resumes)
        self.quotas.begin(tenant, time.monotonic(), resumes=resumes)
        ticket = Ticket(self, tenant, account, clock := asyncio.timeout(None))
        try:
            async with clock:
                yield ticket
        except TimeoutError:
            if not clock.expired():
                raise
            raise CutOffError(f"the reply was not read within {READ_SECONDS} s of its end") from None
        finally:
            ticket.close()

    @asynccontextmanager
    async def unseen_upload(self, tenant: str) -> AsyncIterator[None]:
        """gRPC shows a message only once it is whole, so what is bounded is how many are on their way.

        Of one that waits for its turn, gRPC takes in only the start.
        """
        account = self._account(tenant)
        self.check_growth(account, size := SMALL_BYTES * account.upload_turns.locked())
        with self.holding(tenant, size):
            async with upload_deadline(), account.upload_turns:
                yield

    @contextmanager
    def holding(self, tenant: str, size: int) -> Iterator[None]:
        """For bytes that outlast their request."""
        account = self._account(tenant)
        account.users += 1
        self.count(account, unsent=size)
        try:
            yield
        finally:
            self.count(account, unsent=-size)
            account.users -= 1

    def count(self, account: _Account, *, completions: int = 0, size: int = 0, unsent: int = 0) -> None:
        for own in (self._held.own, account.held.own):
            own[_COMPLETIONS] += completions
            own[_SIZE] += size + unsent
            own[_UNSENT] += unsent
        if completions:
            self.recount_queue()

    def check_growth(self, account: _Account, size: int) -> None:
        is_full = size > 0 and self.size + size > MAX_HELD_BYTES
        if is_full and account.held.total(_SIZE) + size > MAX_HELD_BYTES * _ASSURED_SHARE:
            raise OverloadedError(
                f"the router holds {MAX_HELD_BYTES >> 20} MiB of requests and replies; try again later"
            )

    def _check_room(self, account: _Account, *, resumes: bool) -> None:
        if self._lifecycle.is_closed:
            raise UnavailableError(SHUTTING_DOWN)
        is_assured = account.held.total(_COMPLETIONS) < self.max_queued * _ASSURED_SHARE
        if self.queued >= self.max_queued * (2 if resumes else 1) and not is_assured:
            raise OverloadedError(f"{self.max_queued} requests are already queued; try again later")

    def _account(self, tenant: str) -> _Account:
        if tenant not in self._accounts:
            held = self._numbers.table(f"held by {tenant}", _UNSENT + 1, is_transient=True)
            self._accounts[tenant] = _Account(held, lambda: len(self._accounts) > 1)
        return self._accounts[tenant]


class Ticket:
    def __init__(self, admission: Admission, tenant: str, account: _Account, clock: asyncio.Timeout) -> None:
        self._admission, self._tenant, self._account, self._clock = admission, tenant, account, clock
        self.completions = self.size = self._unsent = self._abandoned_work = 0
        self._closed = threading.Event()
        self.grammar_turns = account.grammar_turns
        account.users += 1
        self.resize(1, 0)

    def resize(self, completions: int, size: int) -> None:
        """Refuses only to grow in bytes: a request that is let in may have all its completions."""
        self._admission.check_growth(self._account, size - self.size)
        self._admission.count(
            self._account, completions=completions - self.completions, size=size - self.size
        )
        self.completions, self.size = completions, size

    def release_one(self) -> None:
        """The last place is kept until the request is closed, and so are its bytes."""
        self.resize(max(1, self.completions - 1), self.size)

    def check_batch(self, *, resumes: bool) -> None:
        """Once it counts all of the request's completions. An empty queue takes any request."""
        most = math.ceil(self._admission.max_queued * BATCH_SHARE) * (2 if resumes else 1)
        if self._admission.queued > max(most, self.completions):
            raise OverloadedError("the queue's remaining room is for interactive requests; try again later")

    def expect_reply(self, size: int) -> None:
        """Before a reply is made that will have at least this many bytes."""
        if size > SMALL_BYTES and self._account.held.total(_UNSENT) >= MAX_UNSENT_BYTES:
            raise OverloadedError(
                f"your limit of {MAX_UNSENT_BYTES >> 20} MiB of unsent replies is reached; read them first"
            )
        self.hold_unsent(size)

    def hold_unsent(self, size: int) -> None:
        self._admission.check_growth(self._account, size - self._unsent)
        self._admission.count(self._account, unsent=size - self._unsent)
        self._unsent = size

    def spend(self, tokens: int) -> None:
        self._admission.quotas.spend(self._tenant, tokens, time.monotonic())

    def start_read_clock(self) -> None:
        if self._clock.when() is None and not self._closed.is_set():
            self._clock.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)

    async def run(self, work: Callable[[], _Result], *, is_large: bool) -> _Result:
        """On one of the tenant's threads. Work of many steps calls `stop_if_closed` between them."""
        running = self._account.threads.submit(work, is_large=is_large, unwanted=self._closed)
        try:
            return cast(_Result, await asyncio.wrap_future(running))  # Nobody waits for work that is skipped.
        except asyncio.CancelledError:
            loop = asyncio.get_running_loop()

            def on_done(_: object) -> None:
                with suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(self._end_abandoned_work)

            self._abandoned_work += 1
            running.add_done_callback(on_done)
            raise

    async def run_if_large(self, work: Callable[[], _Result]) -> _Result:
        return await self.run(work, is_large=True) if self.size > SMALL_BYTES else work()

    def stop_if_closed(self) -> None:
        if self._closed.is_set():
            raise asyncio.CancelledError

    def close(self) -> None:
        self._closed.set()
        if not self._abandoned_work:
            self.resize(0, 0)
            self.hold_unsent(0)
            self._admission.quotas.end(self._tenant)
            self._account.users -= 1

    def _end_abandoned_work(self) -> None:
        self._abandoned_work -= 1
        if self._closed.is_set():
            self.close()


@asynccontextmanager
async def upload_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            yield
    except TimeoutError:
        raise UploadTimeoutError(f"body: not sent within the limit of {UPLOAD_SECONDS} s") from None
