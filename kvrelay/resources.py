"""How much memory and how many cores this process may use, within a container's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups v2 and v1: the controller's folder, its limit, its use, and the page cache in that use.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def free_memory_bytes(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for controller, limit, usage, reclaimable in _MEMORY_FILES:
        for group in _groups(root, controller):
            with suppress(OSError, ValueError):  # No such file, or "max".
                stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                used = int((group / usage).read_text()) - sum(int(stats.get(name, 0)) for name in reclaimable)
                free = min(free, int((group / limit).read_text()) - used)
    return int(free)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since two threads on one core share its arithmetic units."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    cores = min(allowed, psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    for controller, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for group in _groups(root, controller):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, max(1, quota // period))
    return int(cores)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it; each may set a limit."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents))
