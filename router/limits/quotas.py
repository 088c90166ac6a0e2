"""Each tenant's limits on requests and tokens.

A router's API processes keep one count, in shared memory. Routers share limits by telling each other their
running totals, so no request waits for Redis.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from kvrelay.errors import OverloadedError, StartupError
from router.shared_numbers import SharedNumbers

EVERY_TENANT = "*"
_ALLOWANCE = "allowance "


class Quota(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.replace("_", "-"))

    concurrent: PositiveInt | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None


class Use(NamedTuple):
    """One tenant's on one router."""

    open: int = 0
    # Since the router started.
    requests: int = 0
    tokens: int = 0


class _Bucket:
    """It holds a minute's allowance. Tokens are counted after the fact, so it can be overdrawn."""

    def __init__(self, per_minute: int, state: "memoryview[float]") -> None:
        """`state` has what is spent, and when that was."""
        self.per_minute, self._state = per_minute, state

    def spend(self, amount: float, now: float) -> float:
        """Returns all that is spent."""
        spent, at = self._state
        self._state[0] = spent = max(0, spent - max(0, now - at) * self.per_minute / 60) + amount
        self._state[1] = max(at, now)  # Another process may have read the clock later, and come first.
        return spent

    def seconds_until_full(self, now: float) -> float:
        return self.spend(0, now) * 60 / self.per_minute

    def owe_at_least(self, seconds: float, now: float) -> None:
        self._state[0] = max(self.spend(0, now), seconds * self.per_minute / 60)

    def seconds_until_room(self, now: float, leeway: int) -> float:
        return (self.spend(0, now) + 1 - leeway * self.per_minute) * 60 / self.per_minute


class _Allowance:
    """One tenant's. All but `open` is changed under the lock."""

    def __init__(self, tenant: str, quota: Quota, numbers: SharedNumbers) -> None:
        self.concurrent, self.open = quota.concurrent, numbers.table(f"open {tenant}", is_transient=True)
        state = numbers.table(f"{_ALLOWANCE}{tenant}", 7).row(0)
        self.open_elsewhere, self.totals = state[:1], state[1:3]
        rates = {"requests": quota.requests_per_minute, "tokens": quota.tokens_per_minute}
        self.buckets = {
            unit: _Bucket(rate, own)
            for (unit, rate), own in zip(rates.items(), (state[3:5], state[5:]), strict=True)
            if rate
        }

    def draw(self, use: Use, now: float) -> None:
        for unit, bucket in self.buckets.items():
            bucket.spend(getattr(use, unit), now)

    def add(self, use: Use, now: float) -> None:
        self.open.own[0] += use.open
        self.totals[0] += use.requests
        self.totals[1] += use.tokens
        self.draw(use, now)


class Quotas:
    def __init__(self, entries: Iterable[str], numbers: SharedNumbers) -> None:
        self._quotas, self._numbers = read_quotas(entries), numbers
        self._others: Mapping[str, Mapping[str, Use]] = {}  # By router, then by tenant.
        self._allowances: dict[str, _Allowance] = {}

    def __bool__(self) -> bool:
        return bool(self._quotas)

    @property
    def own(self) -> dict[str, Use]:
        """Of this router, by tenant."""
        return {tenant: Use(int(one.open.total()), *map(int, one.totals)) for tenant, one in self._all()}

    def begin(self, tenant: str, now: float, *, resumes: bool = False) -> None:
        """A stream that resumes was accepted once already, so it may go to twice the limits."""
        leeway, allowance = 1 + resumes, self._of(tenant)
        with self._numbers.locked():
            most = allowance.concurrent
            if most and allowance.open.total() + allowance.open_elsewhere[0] >= most * leeway:
                raise OverloadedError(f"your limit of {most} concurrent request(s) is reached")
            for unit, bucket in allowance.buckets.items():
                if (seconds := math.ceil(bucket.seconds_until_room(now, leeway))) > 0:
                    limit = f"your limit of {bucket.per_minute} {unit} a minute is reached"
                    raise OverloadedError(f"{limit}; try again in {seconds} s", retry_seconds=seconds)
            allowance.add(Use(open=1, requests=1), now)

    def spend(self, tenant: str, tokens: int, now: float) -> None:
        allowance = self._of(tenant)
        with self._numbers.locked():
            allowance.add(Use(tokens=tokens), now)

    def end(self, tenant: str) -> None:
        self._of(tenant).open.own[0] -= 1

    def hear(self, notes: Mapping[str, Mapping[str, Sequence[int]]], now: float) -> None:
        """Takes each other router's `own`. What one used before it was first heard of is in `assume`."""
        routers = {
            name: {tenant: Use(*use[:3]) for tenant, use in note.items()} for name, note in notes.items()
        }
        for tenant in {tenant for uses in (*routers.values(), *self._others.values()) for tenant in uses}:
            allowance = self._of(tenant)
            uses = {router: note[tenant] for router, note in routers.items() if tenant in note}
            with self._numbers.locked():
                allowance.open_elsewhere[0] = sum(use.open for use in uses.values())
                for router in uses.keys() & self._others.keys():
                    use, known = uses[router], self._others[router].get(tenant, Use())
                    allowance.draw(Use(0, use.requests - known.requests, use.tokens - known.tokens), now)
        self._others = routers

    def debts(self, now: float) -> dict[str, dict[str, float]]:
        """By tenant and then by unit, the seconds until its allowance is whole again."""
        debts = {}
        for tenant, allowance in self._all():
            with self._numbers.locked():
                debts[tenant] = {unit: one.seconds_until_full(now) for unit, one in allowance.buckets.items()}
        return {tenant: owed for tenant, owed in debts.items() if any(owed.values())}

    def assume(self, tenant: str, debts: Mapping[str, float], age: float, now: float) -> None:
        """Takes over what some router's `debts` gave for a tenant, `age` seconds ago."""
        for unit, bucket in self._of(tenant).buckets.items():
            with self._numbers.locked():
                bucket.owe_at_least(debts.get(unit, 0) - age, now)

    def _all(self) -> list[tuple[str, _Allowance]]:
        return [(tenant, self._of(tenant)) for tenant in self._numbers.named(_ALLOWANCE)]

    def _of(self, tenant: str) -> _Allowance:
        if tenant not in self._allowances:
            quota = self._quotas.get(tenant) or self._quotas.get(EVERY_TENANT) or _UNLIMITED
            self._allowances[tenant] = _Allowance(tenant, quota, self._numbers)
        return self._allowances[tenant]


_UNLIMITED = Quota()


def read_quotas(entries: Iterable[str]) -> dict[str, Quota]:
    quotas = {}
    for entry in entries:
        tenant, *words = entry.split() or ["="]
        try:
            if "=" in tenant or tenant in quotas:
                raise StartupError(
                    f"--tenant-limit {entry!r}: begin with * or a tenant's name, once for each"
                )
            if len(limits := dict(word.partition("=")[::2] for word in words)) < len(words):
                raise StartupError(f"--tenant-limit {entry!r}: give each limit only once")
            quotas[tenant] = Quota.model_validate(limits)
        except ValidationError as error:
            raise StartupError(
                f"--tenant-limit {entry!r}: {error.errors()[0]['loc'][0]} is wrong; the limits are "
                "concurrent=N, requests-per-minute=N and tokens-per-minute=N, with N above 0"
            ) from None
    return quotas
