"""Workers and routers hold leases in Redis, and routers read them. No token ever waits for it.

Leases are in sorted sets, scored by when each ends on Redis's own clock. One set has the workers' addresses.
The other has what routers need to divide them: "router NAME", and "KIND ADDRESS" for a worker.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from redis.exceptions import RedisError

from kvrelay.division import divide, others_than
from kvrelay.redis_user import RedisUser, raise_if_cancelled

LEASE_SECONDS = 5.0
_ROUTER = "router"
# When Redis comes back empty, the first router to return would otherwise link to every worker.
_ROUTER_MEMORY_SECONDS = 2.0


class Registry(RedisUser):
    async def hold_lease(self, address: str, kind: str = "") -> NoReturn:
        """For a worker, whose `kind` is as `divide` takes it. Cancelling gives the lease up."""
        leases = {self.members_key: f"{kind} {address}", self.workers_key: address}

        async def renew() -> None:
            await self._renew(leases)

        async with self._giving_up(leases):
            await self.repeat(renew)

    async def watch(
        self, on_share: Callable[[list[str], dict[str, str]], None], is_draining: Callable[[], bool] = bool
    ) -> NoReturn:
        """Holds a router's lease. Keeps telling it its workers' addresses, and the other workers' roles.

        A router that drains keeps its share but lets its lease end, so that others use those workers too.
        """
        name = secrets.token_hex(8)
        leases, seen_at = {self.members_key: f"{_ROUTER} {name}"}, dict[str, float]()
        divided: object = None
        share: list[str] = []

        async def read() -> None:
            nonlocal seen_at, divided, share
            # The write also shows when this has become a replica, whose leases may be stale.
            routers, workers = await self._read(await self._renew({} if is_draining() else leases))
            now = time.monotonic()
            seen_at = {one: at for one, at in seen_at.items() if now - at < _ROUTER_MEMORY_SECONDS}
            seen_at |= dict.fromkeys([name, *routers], now)
            if (lists := (sorted(seen_at), workers)) != divided:
                divided, share = lists, (await asyncio.to_thread(divide, *lists))[name]
            on_share(share, others_than(share, workers))

        async with self._giving_up(leases):
            await self.repeat(read)

    async def _renew(self, leases: dict[str, str]) -> float:
        now = await self.now()
        async with self.redis.pipeline(transaction=False) as commands:
            for key, member in leases.items():
                commands.zadd(key, {member: now + LEASE_SECONDS})
                commands.zremrangebyscore(key, "-inf", now)
            await commands.execute()
        return now

    async def _read(self, now: float) -> tuple[list[str], dict[str, str]]:
        """The routers' names, and each worker's kind, which is empty if it gave none."""
        addresses, members = [
            [*map(str, await self.redis.zrangebyscore(key, now, "+inf"))]
            for key in (self.workers_key, self.members_key)
        ]
        # By the ends of their leases, so a restarted worker's new kind replaces its old one.
        kinds = {name: kind for kind, _, name in (member.rpartition(" ") for member in members)}
        routers = [name for name, kind in kinds.items() if kind == _ROUTER]
        return routers, {address: kinds.get(address, "") for address in addresses}

    @asynccontextmanager
    async def _giving_up(self, leases: dict[str, str]) -> AsyncIterator[None]:
        try:
            yield
        finally:
            with suppress(RedisError, OSError):
                for key, member in reversed(leases.items()):
                    await self.redis.zrem(key, member)

    async def model_names(self) -> list[str]:
        """Every name that a worker holds a lease under. Empty while Redis does not answer."""
        prefix = "kvrelay:workers:"
        try:
            now, keys = await self.now(), {key async for key in self.redis.scan_iter(f"{prefix}*", 1000)}
            return sorted(
                [key.removeprefix(prefix) for key in keys if await self.redis.zcount(key, now, "+inf")]
            )
        except (RedisError, OSError):
            return []
        finally:
            raise_if_cancelled()
