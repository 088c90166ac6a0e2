"""What routers and workers share in their use of Redis: the connection, its clock, and outages."""

import asyncio
import logging
import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from redis import asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AskError,
    AuthenticationError,
    ClusterDownError,
    MasterDownError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from kvrelay.errors import StartupError
from kvrelay.files import read_pem

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5
_TIMEOUT_SECONDS = 2.0
_OF_A_CLUSTER = (AskError, ClusterDownError)  # MOVED is a kind of ASK.
_NO_CLUSTER = (
    "--redis-url names a Redis Cluster, which kvrelay cannot use; name a Redis with cluster mode off"
)


class RedisUser:
    """The base of whatever keeps one model's state in Redis."""

    def __init__(self, url: str, model_name: str) -> None:
        try:
            # The client would take any other path for database 0, where another cluster may be.
            if (parts := urlsplit(url)).scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
                raise ValueError
            self.redis = redis.Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:  # Its text may quote the password.
            raise StartupError(
                "--redis-url must be like redis://:PASSWORD@HOST:6379/0, or rediss://"
            ) from None
        options = self.redis.connection_pool.connection_kwargs
        for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
            if name in options:  # The client would report a missing file as an outage.
                read_pem(Path(options[name]))
        self.workers_key, self.notes_key = f"kvrelay:workers:{model_name}", f"kvrelay:routers:{model_name}"
        self.members_key = f"kvrelay:members:{model_name}"

    async def check(self) -> None:
        """Redis may be down for now, but a wrong password, certificate or option will stay wrong."""
        try:
            # A node of a Redis Cluster would answer a ping.
            for key in (self.workers_key, self.members_key, self.notes_key):
                await self.redis.exists(key)
        except AuthenticationError:
            raise StartupError("Redis refuses the user name or password in --redis-url") from None
        except MasterDownError:
            pass  # A failover is under way.
        except _OF_A_CLUSTER:
            raise StartupError(_NO_CLUSTER) from None
        except ResponseError as error:
            raise StartupError(f"Redis refuses --redis-url: {error}") from None
        except TypeError as error:
            raise StartupError(f"--redis-url has an unknown option: {error}") from None
        except (RedisError, OSError) as error:
            if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
                raise StartupError(
                    f"Redis's certificate is not trusted ({cause.verify_message}); "
                    "name its authority in --redis-url, with ?ssl_ca_certs=FILE"
                ) from None
        await self.redis.connection_pool.disconnect()

    async def now(self) -> float:
        seconds, microseconds = await self.redis.time()
        return float(seconds + microseconds / 1e6)

    async def repeat(self, work: Callable[[], Awaitable[None]]) -> NoReturn:
        known_trouble = None
        while True:
            try:
                await work()
            except (RedisError, OSError) as error:
                if (trouble := _trouble(error)) != known_trouble:
                    log.warning("%s (%s); known workers serve on", trouble, error)
                known_trouble = trouble
                # After a failover the old primary may stay up. Only a new connection finds the new one.
                with suppress(RedisError, OSError):
                    await self.redis.connection_pool.disconnect(inuse_connections=False)
            else:
                if known_trouble:
                    log.info("Redis answers again")
                known_trouble = None
            raise_if_cancelled()
            await asyncio.sleep(_PERIOD_SECONDS)


def _trouble(error: Exception) -> str:
    if isinstance(error, ReadOnlyError | MasterDownError):
        return "Redis has become a read-only replica; connecting again, to find the primary"
    return _NO_CLUSTER if isinstance(error, _OF_A_CLUSTER) else "Redis does not answer"


def raise_if_cancelled() -> None:
    """redis-py sends under `wait_for`, which on Python 3.11 drops a cancel that comes as a send ends."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
