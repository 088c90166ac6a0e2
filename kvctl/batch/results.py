"""The output file, which is also the only record of how far a batch has come."""

import codecs
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import orjson

from kvctl.batch.rows import BadRow, Row, read_rows
from kvrelay.errors import KvrelayError, explained

Result = dict[str, Any]


def result_of(row: Row, response: dict[str, Any] | None, problem: str | None = None) -> Result:
    code = "invalid_row" if isinstance(row, BadRow) else "invalid_request"
    error = None if problem is None else {"code": code, "message": f"line {row.line}: {problem}"}
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}


class Results:
    def __init__(self, file: FileIO, path: Path, source: Path) -> None:
        self._file, self._path, self._source = file, path, source
        self.missing = {row.id for row in read_rows(source)}
        self.total, self.failed = len(self.missing), 0
        with explained(f"cannot resume {path}"):
            self._resume()
        self.resumed = self.done

    @property
    def done(self) -> int:
        return self.total - len(self.missing)

    def add(self, result: Result) -> None:
        unwritten = orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except (OSError, ValueError) as error:
            self._file.close()  # A torn line can be repaired only while it is the last.
            raise KvrelayError(f"cannot write {self._path}: {error}") from error
        self._count(result)

    def _count(self, result: Result) -> None:
        self.failed += result["error"] is not None
        self.missing.remove(result["id"])

    def _resume(self) -> None:
        """Changes nothing until every line is known to be this input's."""
        line = b"\n"
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not (content := line.removeprefix(codecs.BOM_UTF8).strip()):
                    continue
                try:
                    result = orjson.loads(content)
                except orjson.JSONDecodeError:
                    if self._is_torn(line):
                        self._file.truncate(lines.tell() - len(line))
                        return
                    result = None
                self._check(result, number)
                self._count(result)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _is_torn(self, line: bytes) -> bool:
        written = line.rstrip(b"\0")  # After a power cut, a file can end in zeros.
        openings = (b'{"id":"%b"' % row_id.encode() for row_id in self.missing)
        return not line.endswith(b"\n") and any(
            opening.startswith(written[: len(opening)]) for opening in openings
        )

    def _check(self, result: object, number: int) -> None:
        match result:
            case {"id": str(row_id), "response": _, "error": _} if row_id in self.missing:
                return
            case {"id": str(), "custom_id": custom_id, "response": _, "error": _}:
                raise ValueError(
                    f"line {number} (custom_id {custom_id!r}) is a repeat, or its row is not in "
                    f"{self._source} or was edited since; delete that line, or choose another output file"
                )
        raise ValueError(f"line {number} is not a batch result in UTF-8; choose another output file")


@contextmanager
def open_results(path: Path, source: Path) -> Iterator[Results]:
    with explained(f"cannot read {source}"):
        source.stat()
        if not source.is_file():
            raise ValueError("the input is read twice, so it must be a regular file")
    with explained(f"cannot write {path}"):
        if path.exists() and not path.is_file():
            raise ValueError("the output is read back to resume, so it must be a regular file")
        if path.exists() and path.samefile(source):
            raise ValueError("the input and the output are the same file")
        file = path.open("ab", buffering=0)
    with file:
        with explained(f"cannot write {path}"):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel drops it if the process dies.
            except BlockingIOError:
                raise ValueError("another run is writing to it") from None
        yield Results(file, path, source)
        with explained(f"cannot write {path}"):
            os.fsync(file)
