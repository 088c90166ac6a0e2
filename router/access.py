"""Who is calling: API keys and their tenants, and the ids that follow a request through the logs."""

import hashlib
import logging
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kvrelay.errors import AuthenticationError, ForbiddenError, StartupError
from kvrelay.files import Reloading, read_text
from kvrelay.settings import Settings
from router.quotas import EVERY_TENANT, read_quotas

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
# A second key on the line would be taken for a tenant, and logged.
_KEY_LINE = re.compile(r"([!-~]+)(?:\s+(?!sk-)([\w.@-]{1,64}))?")


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    request_id: str
    traceparent: str = ""
    arrived: float = field(default_factory=time.monotonic)


def request_id_of(headers: Mapping[str, str]) -> str:
    """The client's own, if it is fit for a header and a log line. Nothing relies on its being unique."""
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._required = bool(settings.api_key or settings.api_key_file)
        fixed = _tenants_by_digest(settings.api_key, "--api-key number")
        if settings.api_key and not fixed:
            raise StartupError("--api-key is empty; leave it out to serve without keys")
        path = settings.api_key_file

        def load() -> dict[str, str]:
            return fixed | (_tenants_by_digest(read_text(path).splitlines(), f"{path}, line") if path else {})

        self._tenants = Reloading(load, *filter(None, [path]))
        for name in read_quotas(settings.tenant_limit).keys() - {
            EVERY_TENANT,
            *self._tenants.current().values(),
        }:
            log.warning("--tenant-limit names %r, but no API key belongs to that tenant", name)

    def caller(self, headers: Mapping[str, str], request_id: str) -> Caller:
        return Caller(self._tenant(headers), request_id, headers.get("traceparent", "")[:128])

    def require_admin(self, caller: Caller, *, is_local: bool) -> None:
        if not (caller.tenant == "admin" if self._required else is_local):
            raise ForbiddenError(
                "this needs a key of the tenant 'admin' or, with no keys, a call from the router's machine"
            )

    def _tenant(self, headers: Mapping[str, str]) -> str:
        if not self._required:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("an API key is needed; send it as 'Authorization: Bearer KEY'")
        # By digest, so that the time taken says nothing about a key.
        if (tenant := self._tenants.current().get(_digest(key.strip()))) is None:
            raise AuthenticationError("the API key is not valid")
        return tenant


def _tenants_by_digest(lines: Iterable[str], place: str) -> dict[str, str]:
    tenants: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            if not (match := _KEY_LINE.fullmatch(entry)):
                raise StartupError(
                    f"{place} {number}: expected a key of ASCII characters, and perhaps a space "
                    "and a tenant's name of letters, digits and . _ @ -, not beginning with sk-"
                )
            digest = _digest(match[1])
            tenant = match[2] or f"key-{digest[:16]}"
            if tenants.setdefault(digest, tenant) != tenant:
                raise StartupError(f"{place} {number}: this key already belongs to another tenant")
    return tenants


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
