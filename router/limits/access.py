"""Who is calling: API keys and their tenants, and the ids that follow a request through the logs."""

import difflib
import hashlib
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple, NoReturn

from kvrelay.credentials import made_api_key
from kvrelay.errors import AuthenticationError, ForbiddenError, StartupError
from kvrelay.files import Reloading, read_text
from kvrelay.settings import Settings
from router.limits.origins import SiteCheck
from router.limits.quotas import EVERY_TENANT, read_quotas

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
# A second key on the line would be taken for a tenant, and logged.
_KEY_LINE = re.compile(r"([!-~]+)(?:\s+(?!sk-)([\w.@-]{1,64}))?((?:\s+lora=[\w./:@+*-]*)*)")
_KEY_FORM = (
    "expected a key of ASCII characters, and perhaps a space "
    "and a tenant's name of letters, digits and . _ @ -, not beginning with sk-, "
    "and then perhaps lora=NAME for each adapter that it may use"
)


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    request_id: str
    traceparent: str = ""
    arrived: float = field(default_factory=time.monotonic)
    adapters: tuple[str, ...] = ()  # Patterns of the names that it may use. With none, it may use all.

    def may_use(self, adapter: str) -> bool:
        return not self.adapters or any(fnmatchcase(adapter, one) for one in self.adapters)


class _Grant(NamedTuple):
    """What a key stands for."""

    tenant: str = ""
    adapters: tuple[str, ...] = ()


def request_id_of(headers: Mapping[str, str]) -> str:
    """The client's own, if it is fit for a header and a log line. Nothing relies on its being unique."""
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._made, path = settings, made_api_key(settings), settings.api_key_file
        self._are_given = bool(settings.api_key or path)
        self._required = self._are_given or self._made is not None
        self._last = _read_keys(settings, self._made)
        _check_limits(settings, self._last)
        self._grants, self._sites = Reloading(self._reread, *filter(None, [path])), SiteCheck(settings)

    def caller(self, headers: Mapping[str, str], request_id: str) -> Caller:
        if not self._required:
            self._sites.check(headers)
        tenant, adapters = self._grant(headers)
        return Caller(tenant, request_id, headers.get("traceparent", "")[:128], adapters=adapters)

    def require_admin(self, caller: Caller, *, is_local: bool) -> None:
        if self._settings.allow_unauthenticated and not self._are_given:  # A gateway here would seem local.
            raise ForbiddenError("with --allow-unauthenticated nobody is an admin; SIGTERM drains a worker")
        if not (caller.tenant == "admin" if self._are_given else is_local):
            raise ForbiddenError(
                "this needs a key of the tenant 'admin' or, with no keys, a call from the router's machine"
            )

    def _reread(self) -> dict[str, _Grant]:
        """A fault in the file must neither keep a removed key working nor lift a tenant's limit."""
        grants = _read_keys(self._settings, self._made, lambda error: log.error("%s; it is ignored", error))
        for name in read_quotas(self._settings.tenant_limit).keys() - {EVERY_TENANT, *_tenants(grants)}:
            if kept := [key for key in grants if self._last.get(key, _Grant()).tenant == name]:
                log.error("--tenant-limit names %r, so its keys keep that tenant until a restart", name)
                grants |= {key: grants[key]._replace(tenant=name) for key in kept}
        self._last = grants
        return grants

    def _grant(self, headers: Mapping[str, str]) -> _Grant:
        if not self._required:
            return _Grant()
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" and not (key := headers.get("x-api-key", "")):
            raise AuthenticationError(
                "an API key is needed; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            )
        # By digest, so that the time taken says nothing about a key.
        if (grant := self._grants.current().get(_digest(key.strip()))) is None:
            raise AuthenticationError("the API key is not valid")
        return grant


def check_keys(settings: Settings) -> None:
    """Refuses now what `Keys` would refuse after a long download. It makes no key."""
    _check_limits(settings, _read_keys(settings))


def _refuse(error: StartupError) -> NoReturn:
    raise error


def _read_keys(
    settings: Settings, made: str | None = None, on_fault: Callable[[StartupError], None] = _refuse
) -> dict[str, _Grant]:
    grants = _grants_by_digest([made] if made else settings.api_key, "--api-key number", _refuse)
    if settings.api_key and not grants:
        raise StartupError(
            "--api-key is empty, or its variable or its line in the config file is; "
            "give a key, or leave the setting out"
        )
    if path := settings.api_key_file:
        try:
            lines = read_text(path).splitlines()
        except StartupError as error:
            on_fault(error)
        else:
            grants |= _grants_by_digest(lines, f"{path}, line", on_fault)
    return grants


def _check_limits(settings: Settings, grants: Mapping[str, _Grant]) -> None:
    for name in sorted(read_quotas(settings.tenant_limit).keys() - {EVERY_TENANT, *_tenants(grants)}):
        if name.startswith("sk-") or _digest(name) in grants:
            raise StartupError("--tenant-limit names a key; give that key a tenant, and name the tenant")
        near = difflib.get_close_matches(name, _tenants(grants), 1)
        advice = f"did you mean {near[0]!r}?" if near else "give it a key, or remove the limit"
        raise StartupError(f"--tenant-limit names {name!r}, but no API key belongs to that tenant; {advice}")


def _grants_by_digest(
    lines: Iterable[str], place: str, on_fault: Callable[[StartupError], None]
) -> dict[str, _Grant]:
    grants: dict[str, _Grant] = {}
    for number, line in enumerate(lines, 1):
        if match := _KEY_LINE.fullmatch(entry := re.sub(r"(^|\s)#.*", "", line).strip()):
            digest = _digest(match[1])
            grant = _Grant(match[2] or f"key-{digest[:16]}", tuple(re.findall(r"lora=(\S*)", match[3])))
            if (first := grants.setdefault(digest, grant)) != grant:
                other = "belongs to another tenant" if first.tenant != grant.tenant else "has other adapters"
                on_fault(StartupError(f"{place} {number}: this key already {other}"))
        elif entry:
            on_fault(StartupError(f"{place} {number}: {_KEY_FORM}"))
    return grants


def _tenants(grants: Mapping[str, _Grant]) -> set[str]:
    return {one.tenant for one in grants.values()}


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
