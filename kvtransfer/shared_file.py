"""Host memory that other processes on this machine can map, and that does not outlive its owner."""

import mmap
import os
import secrets
import subprocess
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from kvtransfer.transfer import TransferError

_FOLDER = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
# Later peers need the file's name, and a killed owner cannot remove it. This does, once its input closes.
_REMOVER = 'exec 3<&0; (trap "" HUP INT TERM; read _ <&3; rm -f "$0"*) &'


def path_of(name: str) -> Path:
    # Parsing the name keeps a peer from pointing at any other file.
    return _FOLDER / f"kvrelay-{bytes.fromhex(name).hex()}"


class SharedFile:
    def __init__(self, size: int) -> None:
        self._name = secrets.token_hex(8)
        self.path = path_of(self._name)
        self.path.touch(0o600, exist_ok=False)
        try:
            self._remove_at_exit()
            with self.path.open("r+b") as file:
                file.write(bytes(size))  # If the folder is full, this fails now and not by SIGBUS.
            self.memory = _map(self.path)
        except OSError:
            self.path.unlink()
            raise

    def new_name(self) -> str:
        """For one peer, which removes it."""
        path_of(name := self._name + secrets.token_hex(8)).hardlink_to(self.path)
        return name

    def _remove_at_exit(self) -> None:
        reading, writing = os.pipe()
        weakref.finalize(self, os.close, writing)
        with os.fdopen(reading) as pipe:
            subprocess.run(
                ["/bin/sh", "-c", _REMOVER, self.path],
                stdin=pipe,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def open_shared(name: str) -> Tensor:
    if not (path := path_of(name)).exists():
        raise TransferError(f"the two workers do not share {_FOLDER}")
    memory = _map(path)
    path.unlink()
    return memory


def _map(path: Path) -> Tensor:
    with path.open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
