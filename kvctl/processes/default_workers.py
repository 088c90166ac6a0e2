"""How many workers and API processes `kvrelay serve` starts when the user has not said."""

import ctypes
import logging
import subprocess
import sys
from collections.abc import Callable

from kvrelay.settings import POOLS, Settings

log = logging.getLogger(__name__)

_GPU_WORKERS_PER_API_PROCESS = 4
# GPU workers need cores too.
_CORES_PER_API_PROCESS = 4


def visible_gpus() -> int:
    """As a worker's torch will count them. In a process of its own, so that this one stays small."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = "import sys, torch; sys.stdout.write(str(torch.cuda.device_count()))"
    # If torch is broken this prints nothing, and the worker will say why.
    return int(subprocess.run([sys.executable, "-c", count], capture_output=True).stdout or 0)


def with_default_workers(settings: Settings, count_gpus: Callable[[], int] = visible_gpus) -> Settings:
    """One for both phases, if two would share a GPU: each would hold the weights, only to take turns."""
    given = settings.model_fields_set
    wants_pools = settings.placement == "strict" or any(
        name.endswith("_workers") or name.startswith("prefill_") for name in given
    )
    if wants_pools or not _may_use_gpus(settings):
        return settings
    if not 0 < (gpus := count_gpus()) < settings.tp_size_of("prefill") + settings.tp_size_of("decode"):
        return settings
    log.info(
        "two workers would share %d GPU(s), so one does both phases; --prefill-workers 1 adds the other", gpus
    )
    return settings.model_copy(update={"prefill_workers": 0})


def api_server_count(settings: Settings, cores: int, count_gpus: Callable[[], int] = visible_gpus) -> int:
    """One process keeps up with all the CPU workers that a machine can hold."""
    if settings.api_server_count:
        return settings.api_server_count
    workers = sum(map(settings.workers_in, POOLS))
    count = min(-(-workers // _GPU_WORKERS_PER_API_PROCESS), cores // _CORES_PER_API_PROCESS)
    return count if count > 1 and _may_use_gpus(settings) and count_gpus() else 1


def _may_use_gpus(settings: Settings) -> bool:
    return settings.device != "cpu" and settings.kernels not in ("cpu", "torch")
