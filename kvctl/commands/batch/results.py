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
import xxhash

from kvctl.commands.batch.rows import BadRow, Row
from kvctl.commands.batch.source import Source
from kvrelay.errors import KvrelayError, explained

Result = dict[str, Any]


def result_of(row: Row, response: dict[str, Any] | None, problem: str | None = None) -> Result:
    is_aborted = response and response.get("status_code") == 500
    code = "invalid_row" if isinstance(row, BadRow) else "aborted" if is_aborted else "invalid_request"
    error = None if problem is None else {"code": code, "message": f"line {row.line}: {problem}"}
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}


class Results:
    def __init__(self, file: FileIO, path: Path, source: Source, mixes_weights: bool) -> None:
        self._file, self._path, self._source, self._mixes_weights = file, path, source, mixes_weights
        self.missing = set(source.ids.values())
        self.total, self.failed = len(self.missing), 0
        # Of the replies so far. Those of older routers do not name their weights.
        self.model: str | None = None
        self._versions: dict[str, str] = {}
        # What the file must be, if nothing else touches it.
        self._inode, self._size, self._digest = os.fstat(file.fileno()).st_ino, 0, xxhash.xxh3_128()
        with explained(f"cannot resume {path}"):
            self._resume()
        self.resumed = self.done

    @property
    def done(self) -> int:
        return self.total - len(self.missing)

    def add(self, result: Result) -> None:
        self._check_files_quickly()
        self.require_model(_model_of(result))
        self._require_versions(_versions_of(result))
        try:
            self._append(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
        except (OSError, ValueError) as error:
            self._file.close()  # A torn line can be repaired only while it is the last.
            raise KvrelayError(f"cannot write {self._path}: {error}") from error
        self._count(result["id"], result)

    def require_model(self, served: str | None) -> None:
        if self.model and served and served != self.model:
            raise KvrelayError(
                f"{self._path} holds replies of {self.model!r}, but the router serves {served!r}; "
                "check --url, or choose another output file"
            )

    def _require_versions(self, served: dict[str, str]) -> None:
        for name, version in {} if self._mixes_weights else served.items():
            if (known := self._versions.get(name, version)) != version:
                raise KvrelayError(
                    f"{self._path} holds replies of {name} {known}, but the router answered with {version}; "
                    "serve the first again, choose another output file, or add --allow-weight-change"
                )

    def check_files(self) -> None:
        """Raises unless the counts are true of the files that now bear the two names."""
        self._check_files_quickly()
        digest = xxhash.xxh3_128()
        with explained(f"cannot read {self._path}"), self._path.open("rb") as lines:
            for line in lines:
                digest.update(line)
        if digest.digest() != self._digest.digest():
            raise _changed(self._path)

    def _check_files_quickly(self) -> None:
        if self._source.has_changed():
            raise _changed(self._source.path)
        try:
            status = self._path.stat()
        except OSError:
            raise _changed(self._path) from None
        if (status.st_ino, status.st_size) != (self._inode, self._size):
            raise _changed(self._path)

    def _append(self, unwritten: bytes) -> None:
        while unwritten:
            count = self._file.write(unwritten)
            self._expect(unwritten[:count])
            unwritten = unwritten[count:]

    def _expect(self, content: bytes) -> None:
        self._size += len(content)
        self._digest.update(content)

    def _count(self, row_id: str, result: Result) -> None:
        self.failed += result["error"] is not None
        self.model = self.model or _model_of(result)
        self._versions |= _versions_of(result)
        self.missing.remove(row_id)

    def _resume(self) -> None:
        """Changes nothing until every line is known to be this input's."""
        line = b"\n"
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if content := line.removeprefix(codecs.BOM_UTF8).strip():
                    try:
                        result = orjson.loads(content)
                    except orjson.JSONDecodeError:
                        if self._is_torn(line):
                            self._file.truncate(self._size)
                            return
                        result = None
                    self._count(self._row_of(result, number), result)
                self._expect(line)
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def _is_torn(self, line: bytes) -> bool:
        written = line.rstrip(b"\0")  # After a power cut, a file can end in zeros.
        ids = (one for pair in self._source.ids.items() if pair[1] in self.missing for one in pair)
        openings = (b'{"id":"%b"' % row_id.encode() for row_id in ids)
        return not line.endswith(b"\n") and any(
            opening.startswith(written[: len(opening)]) for opening in openings
        )

    def _row_of(self, result: object, number: int) -> str:
        match result:
            case {"id": str(result_id), "response": _, "error": _, **others}:
                for row_id in (result_id, self._source.ids.get(result_id, "")):
                    if row_id in self.missing:
                        return row_id
                raise ValueError(
                    f"line {number} (custom_id {others.get('custom_id')!r}) is a repeat, or its row is not "
                    f"in {self._source.path} or was edited since; delete that line, or choose another "
                    "output file"
                )
        raise ValueError(f"line {number} is not a batch result in UTF-8; choose another output file")


@contextmanager
def open_results(path: Path, input_path: Path, *, mixes_weights: bool = False) -> Iterator[Results]:
    source = Source(input_path)
    with explained(f"cannot write {path}"):
        if path.exists() and not path.is_file():
            raise ValueError("the output is read back to resume, so it must be a regular file")
        if path.exists() and path.samefile(input_path):
            raise ValueError("the input and the output are the same file")
        file = path.open("ab", buffering=0)
    with file:
        with explained(f"cannot write {path}"):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel drops it if the process dies.
            except BlockingIOError:
                raise ValueError("another run is writing to it") from None
        yield (results := Results(file, path, source, mixes_weights))
        with explained(f"cannot write {path}"):
            os.fsync(file)
        results.check_files()


def _said(result: Result, field: str) -> str | None:
    match result:
        case {"response": {"body": dict(body)}} if isinstance(value := body.get(field), str):
            return value
    return None


def _versions_of(result: Result) -> dict[str, str]:
    """The ids of its weights and of any adapter. The numerics id differs between workers of one model."""
    weights, *others = (_said(result, "system_fingerprint") or "").split("-")
    adapter = {f"the adapter {_said(result, 'model')}": one for one in others[1:]}
    return {"the weights": weights} | adapter if weights else {}


def _model_of(result: Result) -> str | None:
    """An adapter's reply does not name it."""
    return None if len(_versions_of(result)) > 1 else _said(result, "model")


def _changed(path: Path) -> KvrelayError:
    return KvrelayError(f"{path} was changed or removed during the run; check it, and run the command again")
