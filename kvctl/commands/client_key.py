"""Which API key a command may send to the server that it was pointed at."""

import os

from kvrelay.calls import is_key_list
from kvrelay.errors import StartupError

DEFAULT_URL = "http://127.0.0.1:8000"
_VARIABLE = "KVRELAY_API_KEY"


def key_for_router(flag: str | None) -> str | None:
    return _one_key(os.environ.get(_VARIABLE, ""), _VARIABLE) if flag is None else _one_key(flag, "--api-key")


def key_for_url(flag: str | None, url: str) -> str | None:
    """The variable's key is for the router at `KVRELAY_URL`, and a `--url` may be anybody's server."""
    from kvrelay.http_calls import is_same_server  # Late, so that the other commands start without httpx.

    is_for_it = flag is not None or is_same_server(url, os.environ.get("KVRELAY_URL") or DEFAULT_URL)
    return key_for_router(flag) if is_for_it else None


def _one_key(text: str, source: str) -> str | None:
    """A router reads the same variable, and there it holds every tenant's key."""
    if is_key_list(text):
        raise StartupError(
            f"{source} holds a list of keys or a tenant's name, as for a router; give a client one key"
        )
    return text.strip() or None
