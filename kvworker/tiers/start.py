"""Readies a worker's tiers: times host memory, and takes over what an earlier worker left on the disk."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from kvengine.cache.sizing import mib
from kvengine.cache.tiers import Tiers
from kvengine.engine import Engine
from kvrelay.blocks import DISK, HOST
from kvworker.tensor_parallel.rank_link import RankLink
from kvworker.tiers.disk import claim_folder, other_folders
from kvworker.tiers.store import TierStore

log = logging.getLogger(__name__)


def start_tiers(engine: Engine, store: TierStore, tiers: Tiers, followers: Sequence[RankLink]) -> ExitStack:
    """Closing the result lets another worker have the disk's folder."""
    stack = ExitStack()
    for group, (blocks, seconds) in enumerate(store.time_loads() if tiers.is_on else ()):
        tiers.time_load(group, HOST, blocks, seconds)
    if root := engine.kv_disk_path:
        try:
            folder, lock = claim_folder(root, engine.kv_id, engine.numerics_id)
            stack.callback(os.close, lock)
            store.open_disk(folder)
            contents, others = [disk.contents() for disk in store.disk], other_folders(folder)
            room = shutil.disk_usage(folder).free + sum(one.stat().st_size for one in folder.iterdir())
        except OSError as error:
            log.warning("going on without --kv-disk-path: %s", error)
            tiers.give_up_disk()
        else:
            for link in followers:
                link.tell("open_disk", folder)
            for group, blocks_there in enumerate(contents):
                tiers.restore_disk(group, blocks_there)
            log.info("%s holds %d KV blocks", folder, tiers.pools(0)[DISK].cached)
            if room < engine.kv_disk_bytes:
                log.warning("%s has room for %s of KV, which is less than --kv-disk-space", root, mib(room))
            if others:
                names = ", ".join(one.name for one in others)
                log.warning(
                    "%s also holds KV of other models or settings, which is left alone: %s", root, names
                )
    stack.callback(store.close)
    return stack
