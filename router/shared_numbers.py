"""Numbers that a router's API processes keep in one piece of memory, so that they count as one router.

A table has a name, and a row of numbers for each process. A process writes its own row and reads them all.
"""

import fcntl
import mmap
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Self

from kvrelay.errors import OverloadedError, explained

# Only what is used takes memory. It is enough for 400,000 tenants.
_BYTES_PER_PROCESS = 128 << 20
_USED = struct.Struct("q")
_HEAD = struct.Struct("ih?x")  # The length of a table's name, its width, and whether it is transient.
_NUMBER_BYTES = 8


class Table:
    def __init__(self, numbers: "memoryview[float]", width: int, process: int, is_transient: bool) -> None:
        self._numbers, self._width, self.is_transient = numbers, width, is_transient
        self.own = self.row(process)

    def row(self, process: int) -> "memoryview[float]":
        return self._numbers[process * self._width : (process + 1) * self._width]

    def column(self, index: int = 0) -> "memoryview[float]":
        return self._numbers[index :: self._width]

    def total(self, index: int = 0) -> float:
        return sum(self._numbers[index :: self._width])


class SharedNumbers:
    def __init__(self, descriptor: int = -1, processes: int = 1, process: int = 0) -> None:
        """With no descriptor, they are this process's alone."""
        self.descriptor, self.processes, self.process = descriptor, processes, process
        flags = mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED
        self._memory = memoryview(mmap.mmap(descriptor, processes * _BYTES_PER_PROCESS, flags))
        self._tables: dict[str, Table] = {}
        self._known_bytes = 0
        self._file: IO[bytes] | None = None

    @classmethod
    def create(cls, processes: int) -> Self:
        with explained("--api-server-count needs a temporary folder"):
            file = tempfile.TemporaryFile()  # noqa: SIM115
            file.truncate(processes * _BYTES_PER_PROCESS)
        numbers = cls(file.fileno(), processes)
        numbers._file = file
        return numbers

    def table(self, name: str, width: int = 1, *, is_transient: bool = False) -> Table:
        """It begins at zero. A transient table's row goes back to zero when its process ends."""
        if name not in self._tables:
            with self.locked():
                self._read_new()
                if name not in self._tables:
                    self._append(name.encode(), width, is_transient)
                    self._read_new()
        return self._tables[name]

    def named(self, prefix: str) -> dict[str, Table]:
        """By the rest of their names."""
        with self.locked():
            self._read_new()
        return {name[len(prefix) :]: one for name, one in self._tables.items() if name.startswith(prefix)}

    def forget(self, process: int) -> None:
        """Once it has ended."""
        for table in self.named("").values():
            for index in range(len(table.own) if table.is_transient else 0):
                table.row(process)[index] = 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For a row that all processes write. It does not nest, and a process's end releases it."""
        if self.descriptor < 0:
            yield
            return
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _append(self, name: bytes, width: int, is_transient: bool) -> None:
        _, end = self._span(len(name), width)
        if end > len(self._memory):
            raise OverloadedError("this router has counted as many tenants as it can; restart it")
        head = _HEAD.pack(len(name), width, is_transient) + name
        self._memory[_USED.size + self._known_bytes :][: len(head)] = head
        _USED.pack_into(self._memory, 0, end - _USED.size)

    def _read_new(self) -> None:
        while self._known_bytes < _USED.unpack_from(self._memory)[0]:
            head = self._memory[_USED.size + self._known_bytes :]
            length, width, is_transient = _HEAD.unpack_from(head)
            start, end = self._span(length, width)
            name = str(head[_HEAD.size :][:length], "utf-8")
            self._tables[name] = Table(self._memory[start:end].cast("d"), width, self.process, is_transient)
            self._known_bytes = end - _USED.size

    def _span(self, name_bytes: int, width: int) -> tuple[int, int]:
        """Of the next table's numbers. They are aligned, so that none is ever read half written."""
        start = _USED.size + self._known_bytes + _HEAD.size + name_bytes + -name_bytes % _NUMBER_BYTES
        return start, start + self.processes * width * _NUMBER_BYTES
