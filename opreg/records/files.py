"""Reading, appending to and replacing tuning logs."""

from __future__ import annotations

import codecs
import contextlib
import contextvars
import fcntl
import functools
import gc
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs
import msgspec
import xxhash

from opreg.errors import OpregError
from opreg.records.record import FORMAT, Record

_MOST_WARNINGS = 10
_MOST_BYTES = 1 << 30
_CONFLICT_MARKERS = (b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
_held: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("held", default=None)
_decode = msgspec.json.Decoder(Record).decode


class LogError(OpregError, OSError):
    """A tuning log cannot be read or written."""


class LogWarning(UserWarning):
    """A line of a tuning log cannot be used."""


@attrs.frozen(eq=False, slots=False)
class Log:
    """A file's records, and the line of each.

    Attributes:
        newer: The lines in a format later than this release's, which a rewrite must keep.
        digest: Names the file's content.
        foreign: It has text, but nothing like a record.
    """

    path: Path
    records: list[Record]
    lines: list[int]
    newer: list[bytes]
    digest: str
    foreign: bool = False

    @functools.cached_property
    def by_structure(self) -> dict[str, list[int]]:
        """The positions in `records` of each structure."""
        found: dict[str, list[int]] = {}
        for position, record in enumerate(self.records):
            found.setdefault(record.structure, []).append(position)
        return found

    @functools.cached_property
    def rules(self) -> set[str]:
        return {record.rule for record in self.records}


@contextlib.contextmanager
def _failing(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except LogError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise LogError(f"cannot {verb} the tuning log {str(path)!r}: {reason}") from None


def stamp(path: Path) -> tuple[int, ...]:
    """Return what changes whenever the file does."""
    with _failing("read", path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def read(path: Path) -> Log:
    """Return the usable records of a file, with a warning for each line that is not one."""
    with _failing("read", path), path.open("rb") as file:
        with contextlib.suppress(OSError):  # a read-only mount may have no locks
            fcntl.flock(file, fcntl.LOCK_SH)
        return _parse(path, file)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Records have no cycles, and each full collection would walk all that TVM has imported."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collections()
def _parse(path: Path, file: BinaryIO) -> Log:
    if os.fstat(file.fileno()).st_size > _MOST_BYTES:
        raise LogError(f"{str(path)!r} is over 1 GiB, which is too large for a tuning log")
    data = file.read(_MOST_BYTES)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes
        data = data.decode("utf-16", "replace").encode()
    log, faults = Log(path, [], [], [], xxhash.xxh3_128_hexdigest(data)), 0
    for number, line in enumerate(data.splitlines(), 1):
        line = line.removeprefix(codecs.BOM_UTF8)  # on any line, since logs get concatenated
        try:
            log.records.append(_decode(line))
            log.lines.append(number)
        except _UNREADABLE as error:
            if line.strip():
                faults += 1
                why = _fault(line, error, log.newer)
                if faults <= _MOST_WARNINGS:
                    warn(f"{path}:{number}: skipped {why}")
    if faults > _MOST_WARNINGS:
        warn(f"{path}: skipped {faults - _MOST_WARNINGS:,} more lines")
    begun = log.records or log.newer or data.lstrip().startswith(b'{"f')
    return attrs.evolve(log, foreign=bool(faults) and not begun)


def warn(message: str) -> None:
    if (held := _held.get()) is None:
        warnings.warn(message, LogWarning, stacklevel=2)
    else:
        held.append(message)


@contextlib.contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Gather the warnings about logs in place of giving them, so that a cache can repeat them."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def _fault(line: bytes, error: Exception, newer: list[bytes]) -> str:
    if line.startswith(_CONFLICT_MARKERS):
        return "a merge-conflict marker"
    try:
        fields = msgspec.json.decode(line)
    except _UNREADABLE:
        return "a line that is cut off, or is not JSON"
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT:
        newer.append(line)
        return f"a record in format {version}; this opreg reads format {FORMAT}"
    return f"a line that is not a record: {error}"


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """Hold the file at `path` alone. The lock is on the log itself, so no lock file is left."""
    while True:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # While we waited, another process may have put a new file in its place.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield file
                    file.flush()
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would keep it past `close`


def append(path: Path, records: Iterable[Record]) -> None:
    """Add records to a log, which is made if need be."""
    text = b"".join(record.line() for record in records)
    with _failing("write", path), _locked(path) as file:
        size = file.seek(0, os.SEEK_END)
        start = os.pread(file.fileno(), 1024, 0)
        if b"\0" in start:
            raise LogError(f"{str(path)!r} is not UTF-8 text, so records cannot be added to it")
        if text and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            text = b"\n" + text  # a line that was cut off must not spoil the next
        file.write(text)


@contextlib.contextmanager
def rewriting(path: Path) -> Iterator[tuple[Log, list[Record]]]:
    """Yield a log and a list to fill, which then replaces its records atomically.

    Appends wait meanwhile, so none is lost.
    """
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with _failing("write", path), _locked(path) as held:
        try:
            held.seek(0)
            log, kept = _parse(path, held), list[Record]()
            require_log(log)
            yield log, kept
            with temporary.open("xb") as file:
                file.writelines(record.line() for record in kept)
                file.writelines(line + b"\n" for line in log.newer)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def require_log(log: Log) -> None:
    """Refuse a file that has text but no record, which was probably named by mistake."""
    if log.foreign:
        raise LogError(f"{str(log.path)!r} is not a tuning log: no line of it is a record")
