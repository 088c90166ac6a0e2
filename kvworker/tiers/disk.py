"""The disk tier's files. They are a stored format, which docs/kv-cache.md describes.

A block is used only if its checksum, which covers its hash and the ids, is right. So nothing needs syncing.
"""

import fcntl
import itertools
import os
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from kvrelay.blocks import BlockHash

FORMAT_VERSION = 1
_FOLDER_PREFIX = "kvrelay-kv-"
_ENTRY = struct.Struct("<32sQ")  # A block's hash, and when it was written.
_CHECKSUM_BYTES = 16


def claim_folder(root: Path, kv_id: str, numerics_id: str) -> tuple[Path, int]:
    """The first that no live worker has, and the descriptor that keeps it this worker's."""
    if root.is_file():
        raise NotADirectoryError(f"{root} is not a folder")
    root.mkdir(parents=True, exist_ok=True)
    of_model = _private(root / f"{_FOLDER_PREFIX}v{FORMAT_VERSION}-{kv_id}-{numerics_id}")
    for number in itertools.count():
        lock = _open(_private(of_model / str(number)) / "lock")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            break
    return of_model / str(number), lock


def other_folders(folder: Path) -> list[Path]:
    """Of other models, settings or versions."""
    return sorted(set(folder.parent.parent.glob(f"{_FOLDER_PREFIX}*")) - {folder.parent})


class DiskBlocks:
    """One rank's blocks of one cache group. Every call may raise `OSError`, or take any time."""

    def __init__(self, folder: Path, group: int, rank: int, block_bytes: int, count: int) -> None:
        name = f"group{group}-rank{rank}"
        self._key, self._stride = f"{folder.parent.name}/{name}".encode(), block_bytes + _CHECKSUM_BYTES
        self._blocks, self._index = _open(folder / f"{name}.blocks"), _open(folder / f"{name}.index")
        self.salt = b""  # Of the checksums.
        self.keep_only(count)

    def contents(self) -> list[tuple[int, BlockHash]]:
        """Each slot that has been written, oldest first."""
        whole = os.fstat(self._index).st_size // _ENTRY.size * _ENTRY.size
        entries = enumerate(_ENTRY.iter_unpack(os.pread(self._index, whole, 0)))
        return [
            (slot, hashed) for _, slot, hashed in sorted((at, slot, one) for slot, (one, at) in entries if at)
        ]

    def write(self, slots: list[int], hashes: list[BlockHash], blocks: list[memoryview]) -> Iterator[None]:
        """Yields after each."""
        if not os.fstat(self._blocks).st_nlink:
            self.keep_only(0)  # Or its space would stay taken.
            raise OSError("its files have been deleted; restart the worker to use the disk again")
        now = time.time_ns()
        for index, (slot, hashed, data) in enumerate(zip(slots, hashes, blocks, strict=True)):
            if (
                os.pwritev(self._blocks, [data, self._checksum(hashed, data)], slot * self._stride)
                < self._stride
            ):
                raise OSError("the disk is full")
            # A prefix's later blocks count as older, since they are of no use without the earlier ones.
            os.pwrite(self._index, _ENTRY.pack(hashed, now - index), slot * _ENTRY.size)
            yield

    def read(self, slot: int, hashed: BlockHash, into: memoryview) -> None:
        checksum = bytearray(_CHECKSUM_BYTES)
        size = os.preadv(self._blocks, [into, checksum], slot * self._stride)
        if size < self._stride or checksum != self._checksum(hashed, into):
            raise OSError(f"block {slot} is damaged")

    def keep_only(self, count: int) -> None:
        for descriptor, size in ((self._index, _ENTRY.size), (self._blocks, self._stride)):
            if os.fstat(descriptor).st_size > count * size:
                os.ftruncate(descriptor, count * size)

    def _checksum(self, hashed: BlockHash, data: memoryview) -> bytes:
        digest = xxhash.xxh3_128(self._key + self.salt + hashed)
        digest.update(data)
        return digest.digest()


def _private(folder: Path) -> Path:
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    folder.chmod(0o700)  # Kubernetes opens a volume's files to its group at each mount.
    return folder


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
