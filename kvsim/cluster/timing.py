"""How long things take, in seconds."""

from collections.abc import Callable
from dataclasses import dataclass

from kvengine.cache.tiers import Copy
from kvengine.plan import Plan
from kvtransfer.transfer import Want


@dataclass(frozen=True)
class Timing:
    step: Callable[[str, Plan], float]  # On the worker at this address.
    link: Callable[[str, str], float]  # For a message from one address to another.
    piece: Callable[[str, str, Want, int], float]  # For this many tokens of a pull, likewise.
    report: Callable[[], float]  # From a change to its report. Changes in between share the report.
    copy: Callable[[str, Copy], float]  # Between the tiers of the worker at this address.
    tick: float = 0.1
    reconnect: float = 0.1
    ping_timeout: float = 0.2
